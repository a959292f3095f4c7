"""An example's block is, bit for bit, that of the database as it was known before its time."""

import numpy as np
import pytest
import torch
from internals import typed_blocks
from typed_helpers import assert_equal

from pyg_node2grids import GridEncoder, from_tables, split_nodes

pd = pytest.importorskip('pandas')
START = pd.Timestamp('2024-03-01')
LINKS = {
    'users': {'boss': 'users'},
    'orders': {'user': 'users'},
    'lines': {'order': 'orders', 'product': 'products'},
    'totals': {'user': 'users'},
    'asked': {'user': 'users', 'product': 'products'},
}
TIME = {'orders': ['at', 'paid'], 'products': 'at', 'totals': 'at', 'asked': 'at'}
TIME |= {'users': [None, 'left'], 'lines': 'order'}
# The unit of the examples' times, that of the other times, and their zone.
FORMS = [
    *((unit, unit, None) for unit in ('D', 'h', 's', 'ms', 'us', 'ns')),
    ('h', 'D', None),
    ('h', 'D', 'Europe/Berlin'),
    ('h', 'h', 'Asia/Tokyo'),
    ('D', 'D', 'period'),
]


def database(rng, asked_in, rows_in, zone):
    """There are about 40 different times, so many rows tie."""
    scale = 24 if asked_in != rows_in else 1

    def times(count, unit=rows_in, most=40):
        found = pd.Series(START + pd.to_timedelta(rng.integers(most, size=count), unit))
        return (
            found
            if zone in (None, 'period')
            else found.dt.tz_localize(zone, nonexistent='shift_forward')
        )

    def ids(high, count):
        return rng.integers(high, size=count)

    totals = times(60).dt.to_period('W') if zone == 'period' else times(60)
    tables = {
        'users': {'boss': ids(8, 8), 'left': times(8), 'age': rng.random(8)},
        'products': {'at': times(6, most=10), 'kind': rng.choice(['a', 'b'], 6)},
        'orders': {'user': ids(8, 150), 'at': times(150), 'paid': times(150)},
        'lines': {'order': ids(150, 300), 'product': ids(6, 300), 'price': rng.normal(size=300)},
        'totals': {'user': ids(8, 60), 'at': totals, 'sum': rng.normal(size=60)},
        'asked': {
            'user': ids(8, 400),
            'product': ids(6, 400),
            'at': times(400, asked_in, 40 * scale),
        },
    }
    tables['asked']['y'] = ids(2, 400).astype(float)
    return {name: pd.DataFrame(table).rename_axis('id') for name, table in tables.items()}


def as_known(tables, now, delay, is_known, rng):
    """Without any row, date or label that an example at `now` may not read, and shuffled."""
    users, orders, lines, asked = (tables[name] for name in ('users', 'orders', 'lines', 'asked'))
    products, totals = tables['products'], tables['totals']
    orders = orders[is_known(orders['at'])]
    asked = asked[asked['at'] <= now]
    cut = {
        'users': users.assign(left=users.left.where(is_known(users.left))),
        'products': products.assign(kind=products.kind.where(products['at'] <= now, 'a')),
        'orders': orders.assign(paid=orders.paid.where(is_known(orders.paid))),
        'lines': lines[lines.order.isin(orders.index)],
        'totals': totals[is_known(totals['at'])],
        'asked': asked.assign(y=asked.y.where(asked['at'] + delay <= now)),
    }
    return {name: table.sample(frac=1, random_state=rng) for name, table in cut.items()}


@pytest.mark.filterwarnings('ignore:.*was current in training')
@pytest.mark.parametrize('include_cutoff', [False, True])
@pytest.mark.parametrize(('asked_in', 'rows_in', 'zone'), FORMS)
def test_equals_encoding_the_tables_as_they_were(asked_in, rows_in, zone, include_cutoff):
    rng = np.random.default_rng(FORMS.index((asked_in, rows_in, zone)))
    tables, delay = database(rng, asked_in, rows_in, zone), pd.Timedelta(3, rows_in)
    data = split_nodes(from_tables(tables, LINKS, y=('asked', 'y'), time=TIME), gap=delay)
    encoder = GridEncoder(label_delay=delay, include_cutoff=include_cutoff).fit(data)
    whole = typed_blocks(encoder, data)['streams']
    assert whole.size(2) > 20

    for now in tables['asked']['at'].sample(4, random_state=rng):

        def is_known(times, now=now):
            if isinstance(times.dtype, pd.PeriodDtype):
                return (times + 1).dt.start_time <= now
            if asked_in != rows_in:
                return times + pd.DateOffset(days=1) <= now
            return times <= now if include_cutoff else times < now

        cut = as_known(tables, now, delay, is_known, rng)
        rows = np.flatnonzero(cut['asked']['at'] == now)
        kinds = {'asked.product': 'link'}  # Early on, most products are still to come.
        data = from_tables(cut, LINKS, y=('asked', 'y'), time=TIME, kinds=kinds)
        found = typed_blocks(encoder, data, rows)
        assert_equal(found['streams'], whole[torch.tensor(cut['asked'].index[rows])])
