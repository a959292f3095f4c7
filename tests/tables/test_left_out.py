"""What may have been written later is left out and described, and what is honest is read."""

import ast

import numpy as np
import pytest
import torch
from typed_helpers import assert_equal, classifier
from untidy import DAY, START, tidy_shop

from pyg_node2grids import (
    Forecast,
    GridEncoder,
    Node2GridsClassifier,
    describe_tables,
    from_pandas,
    from_tables,
    split_nodes,
)

pd = pytest.importorskip('pandas')
LINKS = {'orders': {'customer': 'customers'}, 'items': {'sale': 'orders'}}
TIME = {'orders': 'placed', 'items': None, 'customers': None}
CHURN = Forecast('customers', 'orders', '30D')
SECOND = pd.Timedelta('1s')


def graph(tables, links=None, time=None, y=None, **options):
    return from_tables(tables, LINKS | (links or {}), y=y, time=TIME | (time or {}), **options)


def left_out(data):
    rows = describe_tables(data).query("role == 'left out'")
    return dict(zip(rows.table + '.' + rows.column, rows.why, strict=True))


def history(tables):
    """The orders with their units, by customer."""
    orders, items = tables['orders'], tables['items']
    return orders.assign(units=items.groupby('sale').n.sum()).groupby('customer')


def shop_with(column, size=500, **options):
    tables = tidy_shop(0, size=size, **options)
    tables['customers']['v'] = column(history(tables))
    return tables


OVERWRITTEN = {
    'count': lambda each: each.size(),
    'total': lambda each: each.amount.sum(),
    'total as text': lambda each: each.amount.sum().map('{:,.2f} €'.format),
    'total of items': lambda each: each.units.sum(),
    'mean': lambda each: each.amount.mean(),
    'items an order': lambda each: each.units.mean().reindex(range(500)).fillna(5),
    'last amount': lambda each: each.amount.last(),
    'tier': lambda each: pd.qcut(each.amount.sum(), 3, labels=[*'abc']),
    'recent': lambda each: each.placed.agg(lambda at: (at > START + 300 * DAY).sum()),
    'idle days': lambda each: (START + 400 * DAY - each.placed.max()).dt.days,
    'status': lambda each: each.placed.max() < START + 300 * DAY,
    'reason': lambda each: (each.placed.max() < START + 300 * DAY).map({True: 'moved'}),
}


@pytest.mark.parametrize('time', [None, 'signup'])
@pytest.mark.parametrize('name', OVERWRITTEN)
def test_a_column_that_later_events_explain(name, time):
    tables = shop_with(OVERWRITTEN[name])
    tables['customers']['signup'] = history(tables).placed.min() - DAY
    tables['customers'] = tables['customers'].fillna({'signup': START})
    data = graph(tables, time={'customers': time})
    assert list(left_out(data)) == ['customers.v']
    assert 'may have been overwritten' in left_out(data)['customers.v']
    assert 'v' not in data['customers'].feature_columns


def test_a_total_of_30_customers():
    tables = shop_with(OVERWRITTEN['total'], size=30, has_signal=False)
    assert list(left_out(graph(tables))) == ['customers.v']


def test_a_total_of_steady_customers_and_of_short_lives():
    rng = np.random.default_rng(0)
    steady = rng.random(30_000) * 400
    customer = rng.integers(3000, size=9000)
    short = rng.integers(400, size=3000)[customer]
    for days, who, noise in (
        (steady, rng.choice(300, 30_000, p=rng.dirichlet([3] * 300)), 0),
        (short + rng.random(9000) * 30, customer, 0.3),
    ):
        orders = pd.DataFrame({'customer': who, 'placed': START + pd.to_timedelta(days, 'D')})
        counts = orders.groupby('customer').size()
        customers = (counts + rng.normal(0, noise, len(counts))).to_frame('n')
        tables = {'orders': orders, 'customers': customers}
        data = from_tables(tables, {'orders': LINKS['orders']}, time={'orders': 'placed'})
        assert list(left_out(data)) == ['customers.n']


def test_a_summary_in_a_table_of_its_own_and_a_status_in_a_list():
    tables = shop_with(OVERWRITTEN['status'])
    tables['customers']['v'] = tables['customers'].v.astype('Int64')
    tables['summaries'] = history(tables).size().to_frame('n').assign(shoe=lambda t: t.index % 9)
    links = {'summaries': {'customer': 'customers'}, 'customers': {'v': 'statuses'}}
    data = graph(tables | {'statuses': None}, links, {'summaries': None})
    assert set(left_out(data)) == {'summaries.n', 'customers.v'}


def test_a_flag_of_one_later_event_and_a_count_of_labels():
    tables, rng = tidy_shop(0, size=500), np.random.default_rng(1)
    gone = rng.choice(500, 150, replace=False)
    tables['exits'] = pd.DataFrame(
        {'customer': gone, 'at': START + DAY * rng.integers(100, 400, 150)}
    )
    tables['orders']['fraud'] = rng.random(len(tables['orders'])) < 0.2
    tables['customers'] = tables['customers'].assign(
        gone=lambda t: t.index.isin(gone), frauds=history(tables).fraud.sum()
    )
    data = graph(tables, {'exits': LINKS['orders']}, {'exits': 'at'}, y=('orders', 'fraud'))
    assert set(left_out(data)) == {'customers.gone', 'customers.frauds'}


def test_honest_columns_are_read():
    tables, rng = tidy_shop(0, size=500), np.random.default_rng(1)
    first = history(tables).first()
    tables['customers'] = tables['customers'].assign(
        signup=first.placed.dt.normalize(),
        cohort=(first.placed - START).dt.days,
        first_amount=first.amount,
        born=START - DAY * rng.integers(7000, 20_000, 500),
        phone=rng.integers(10**9, 10**10, 500),
        rare=np.arange(500) == 7,
    )
    tables['customers'].loc[3, 'signup'] = START + 999 * DAY  # One typo changes nothing.
    tables['orders']['ticket'] = 2_100_000_000 + rng.permutation(len(tables['orders']))
    assert left_out(graph(tables)) == {}


def test_a_serial_number():
    tables = tidy_shop(0, size=60)
    tables['orders']['invoice'] = 5000 + tables['orders'].index
    assert left_out(graph(tables)) == {
        'orders.invoice': 'it numbers the rows in the order of their times'
    }


def since_1970(dates, unit):
    return (dates - pd.Timestamp(0)) / pd.Timedelta(1, unit)


@pytest.mark.parametrize(
    ('form', 'why'),
    [
        (lambda at: at, 'later than its row'),
        (lambda at: at.dt.strftime('%Y/%m/%d'), 'later than its row'),
        (lambda at: at.dt.tz_localize('UTC'), 'with a time zone'),
        (lambda at: at.astype(str).mask(at.index == 5, 'never'), r"but also \['never'\]"),
        *((lambda at, u=u: since_1970(at, u), 'lie among') for u in ('s', 'ms', 'us', 'ns', 'D')),
        (lambda at: since_1970(at, 'D') + 2_440_587.5, 'lie among'),
        (lambda at: since_1970(at, 'D') + 25_569, 'lie among'),
        (lambda at: since_1970(at, 's').where(at.index % 3 == 0, 0), 'lie among'),
        (lambda at: at.dt.strftime('%Y%m%d').astype(int), 'lie among'),
        (lambda at: at.dt.strftime('%Y%m'), 'lie among'),
        *(
            (lambda at, spelling=spelling: at.dt.strftime(spelling), 'no certain order')
            for spelling in ('%d/%m/%y', '%d.%m.%Y %H:%M', '%d-%b-%y', '%B %d, %Y', '%m/%Y', '%c')
        ),
    ],
)
def test_a_later_date_in_any_form(form, why):
    tables = tidy_shop(0, size=60)
    tables['orders']['shipped'] = form(tables['orders'].placed + 5 * DAY)
    assert pd.Series(left_out(graph(tables))).str.contains(why).to_dict() == {
        'orders.shipped': True
    }


def test_a_stamp_that_is_later_in_a_few_rows_and_dates_beside_numbers():
    tables = tidy_shop(0, size=500)
    orders = tables['orders']
    orders['changed'] = orders.placed + SECOND * (orders.index % 200 == 0).astype(int)
    assert list(left_out(graph(tables))) == ['orders.changed']
    orders['placed'] = since_1970(orders.placed, 's')
    orders['paid'] = 1000 * (orders.placed + 60)
    assert list(left_out(graph(tables))) == ['orders.changed', 'orders.paid']


def test_dates_that_are_listed_or_declared_are_read():
    tables = tidy_shop(0, size=60)
    tables['orders']['shipped'] = tables['orders'].placed + 5 * DAY
    tables['customers']['left'] = START + 500 * DAY
    data = graph(tables, time={'orders': ['placed', 'shipped']}, kinds={'customers.left': 'date'})
    assert left_out(data) == {} and 'shipped' in data['orders'].feature_names
    with pytest.raises(ValueError, match=r"'time' lists \['amount'\], which are no readable dates"):
        graph(tables, time={'orders': ['placed', 'amount']})


def with_latest_order():
    tables = tidy_shop(0, has_signal=False, size=500)
    latest = tables['orders'].reset_index().groupby('customer')['index'].max()
    tables['customers'] = tables['customers'].assign(latest=latest[::2], signup=START - DAY)
    return tables, {'customers': {'latest': 'orders'}}


@pytest.mark.parametrize('time', [None, 'signup'])
def test_a_link_to_the_latest_order(time):
    tables, links = with_latest_order()
    data = graph(tables, links, {'customers': time}, CHURN)
    assert left_out(data) == {'customers.latest': 'it leads to later rows'}
    plain = graph(tables, time={'customers': time}, y=CHURN, kinds={'customers.latest': None})
    assert data.edge_types == plain.edge_types
    assert_equal(*(classifier(epochs=1).fit(g).predict_proba(g) for g in (data, plain)))


def test_a_model_reads_later_tables_by_its_own_decisions(tmp_path):
    """It was told to read what a later graph leaves out, and to leave out what that one reads."""
    tables, links = with_latest_order()
    each = history(tables)
    tables['customers'] = tables['customers'].assign(
        n=each.size(), last=each.placed.max(), status=OVERWRITTEN['status'](each).map(str), zip=7
    )
    tables['customers'].loc[::3, 'zip'] = 2**40 + 1
    kinds = {'n': 'number', 'last': 'date', 'status': 'category', 'latest': 'link'}
    kinds = {
        f'customers.{c}': kind for c, kind in (kinds | {'zip': 'category', 'age': None}).items()
    }
    time = {'customers': 'signup'}
    told, later = graph(tables, links, time, CHURN, kinds=kinds), graph(tables, links, time, CHURN)
    assert len(left_out(later)) == 4 and list(left_out(told)) == ['customers.age']
    classifier(epochs=2).fit(told).save(tmp_path / 'model.pt')
    clf = Node2GridsClassifier.load(tmp_path / 'model.pt', device='cpu')
    names = ' '.join(clf.reasons(told, 'latest_mask', top=None).column.unique())
    assert all(f'customer.{name}' in names for name in ('n', 'last', 'status', 'latest'))
    assert_equal(clf.predict_proba(later), clf.predict_proba(told))
    stored = ast.literal_eval(clf.encoder.sources[0].declarations)
    assert (stored['links'], stored['time'], stored['kinds']) == (LINKS | links, TIME | time, kinds)
    assert Forecast(**stored['y']).question() == CHURN.question()


def test_the_description_and_the_line_of_fit(capsys):
    tables = shop_with(OVERWRITTEN['count'])
    tables['customers'] = tables['customers'][3:].rename_axis('id').assign(zip=1000)
    tables['log'] = pd.DataFrame({'day': ['01/02/24', {}]}, [0, 0])
    tables['orders']['y'] = tables['orders'].index % 2
    data = graph(tables, y=('orders', 'y'), kinds={'customers.zip': 'category', 'items.n': None})
    found = describe_tables(data).set_index(['table', 'column'])
    assert dict(zip(found.index.map('.'.join), found.kind + ' ' + found.role, strict=True)) == {
        'customers.id': ' key',
        'customers.age': 'number feature',
        'customers.plan': 'category feature',
        'customers.v': 'number left out',
        'customers.zip': 'category feature',
        'orders.customer': 'link link',
        'orders.placed': 'date time',
        'orders.amount': 'number feature',
        'orders.y': ' label',
        'items.sale': 'link link',
        'items.n': ' left out',
        'log.day': ' left out',
    }
    assert (
        found.orphans.sum()
        == found.orphans['orders', 'customer']
        == (tables['orders'].customer < 3).sum()
        > 0
    )
    assert 'log' not in data.node_types
    data = split_nodes(data, val=0, test=0)
    classifier(epochs=1).fit(data)
    assert capsys.readouterr().err == ''
    classifier(epochs='auto', patience=1, progress=True).fit(data)
    assert capsys.readouterr().err.count('explains: customers.v, items.n, log.day\n') == 1
    with pytest.raises(ValueError, match=r"'kinds' names \['customers.zap'\]"):
        graph(tables, kinds={'customers.zap': 'category'})


def test_a_graph_that_got_its_times_afterwards_refuses_dates_as_numbers():
    seconds = 1_700_000_000 + 86_400 * np.arange(100)
    data = from_pandas(
        pd.DataFrame({'left': seconds + 99}), pd.DataFrame(columns=['source', 'target'])
    )
    data.time = torch.from_numpy(seconds)
    with pytest.raises(ValueError, match="'left' of 'node' seems to hold times"):
        GridEncoder().fit(data)
