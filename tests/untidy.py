"""A generator of small shops: each as a tidy SQLite file, and as people really keep it."""

import ast
import sqlite3
from contextlib import closing

import numpy as np
import pytest

pd = pytest.importorskip('pandas')
START, DAY = pd.Timestamp('2024-01-01'), pd.Timedelta('1D')
KEYS = {
    'id': 'integer primary key',
    'customer': 'references customers',
    'sale': 'references orders',
}


def tidy_shop(seed, has_signal=True, size=1000):
    """Customers order at rates of their own, and some leave. Without a signal, all are alike."""
    rng, count = np.random.default_rng(seed), 6 * size
    shares = rng.dirichlet([2] * size) if has_signal else None
    orders = pd.DataFrame({'customer': rng.choice(size, count, p=shares)})
    orders['placed'] = START + pd.to_timedelta(np.sort(rng.integers(400 * 86_400, size=count)), 's')
    orders['amount'] = rng.integers(100, 300_000, count) / 100
    if has_signal:
        leaves = START + DAY * rng.integers(100, 900, size)
        orders = orders[orders.placed < leaves[orders.customer]]
    customers = pd.DataFrame(
        {'age': rng.integers(18, 80, size), 'plan': rng.choice([*'abc'], size)}
    )
    items = pd.DataFrame({'sale': rng.choice(orders.index, count), 'n': rng.integers(1, 5, count)})
    return {'customers': customers, 'orders': orders, 'items': items}


def audit_columns(tables, rng):
    customers, orders, items = (tables[name] for name in ('customers', 'orders', 'items'))
    last = orders.groupby('customer').placed.max()
    customers['updated_at'] = last + pd.Timedelta('1h')
    customers['last_seen'] = (last - pd.Timestamp(0)) // pd.Timedelta('1ms')
    orders['updated_at'] = orders.placed + DAY * rng.integers(30, size=len(orders))
    customers['loaded_at'] = items['loaded_at'] = START + 500 * DAY


def totals(tables, rng):
    customers, each = tables['customers'], tables['orders'].groupby('customer')
    customers['orders'] = each.size()
    customers['status'] = (each.placed.max() < START + 300 * DAY).map({True: 'gone', False: 'here'})
    customers['last_order'] = each.placed.max().dt.strftime('%d/%m/%y')


def side_tables(tables, rng):
    each = tables['orders'].groupby('customer')
    tables['summaries'] = each.amount.agg(['sum', 'size']).join(each.placed.max()).reset_index()
    tables['log'] = pd.DataFrame({'at': ['1/2/24', 'never'] * 30, 'size': '1,100'})


def orphans(tables, rng):
    gone = tables['orders'].sample(30, random_state=rng)
    gone = gone.assign(customer=10**6).set_axis(range(10**6, 10**6 + 30))
    tables['orders'] = pd.concat([tables['orders'], gone])
    tables['items'].loc[::100, 'sale'] = -1


def pictures(tables, rng):
    tables['customers']['photo'] = [b'\xff\xd8' + rng.bytes(300) for _ in tables['customers'].index]


def codes(tables, rng):
    customers, orders = tables['customers'], tables['orders']
    customers['zip'] = rng.choice(['02134', '94110', 'WA1 1DP', 'S-958 22'], len(customers))
    orders['invoice'] = 1_800_000_000 + np.arange(len(orders))
    orders['amount'] = orders.amount.map('${:,.2f}'.format)


def blanks(tables, rng):
    for name, column in (('customers', 'age'), ('items', 'n'), ('items', 'sale')):
        values = tables[name][column].astype(object)
        tables[name][column] = values.mask(rng.random(len(values)) < 0.01, '')


def zones(tables, rng):
    for table in tables.values():
        for name in table.select_dtypes('datetime'):
            table[name] = table[name].dt.tz_localize('Asia/Tokyo')
    customers = tables['customers']
    customers['born'] = START - pd.to_timedelta(rng.integers(7000, 25_000, len(customers)), 'D')


HABITS = [audit_columns, totals, side_tables, orphans, pictures, codes, blanks, zones]


def untidy(tables, seed):
    """The same shop with most of the `HABITS`."""
    rng, tables = np.random.default_rng(seed), {name: t.copy() for name, t in tables.items()}
    for habit in HABITS:
        if rng.random() < 0.75:
            habit(tables, rng)
    return tables


def written(tables, path):
    """Writes a SQLite file with declared keys, and with dates as text."""
    with closing(sqlite3.connect(path)) as connection, connection:
        for name, table in tables.items():
            table = table.rename_axis('id').reset_index()
            dates = [column for column in table if table[column].dtype.kind == 'M']
            types = KEYS | dict.fromkeys(dates, 'timestamp')
            columns = ', '.join(f'"{column}" {types.get(column, "")}' for column in table)
            values = (
                table.astype(dict.fromkeys(dates, str)).astype(object).where(table.notna(), None)
            )
            connection.execute(f'create table {name} ({columns})')
            marks = ', '.join('?' * table.shape[1])
            connection.executemany(f'insert into {name} values ({marks})', values.values.tolist())
    return path


def offer_of(error):
    """The `time` that an error offers."""
    return ast.literal_eval(str(error).rpartition('time=')[2].splitlines()[0])
