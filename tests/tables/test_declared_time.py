"""`time` names every table that could leak, and an error offers what is missing."""

import datetime
from decimal import Decimal

import numpy as np
import pytest
import torch
from internals import columns_of
from typed_helpers import assert_equal, classifier, regressor
from untidy import DAY, START, offer_of, tidy_shop

from pyg_node2grids import Forecast, GridEncoder, from_tables, split_nodes
from pyg_node2grids.databases.streams.expressions import Field, Key, Stream, Window
from pyg_node2grids.graph.inheritance import inherit
from pyg_node2grids.graph.times import ALWAYS

pd = pytest.importorskip('pandas')
LINKS = {'orders': {'customer': 'customers'}, 'items': {'sale': 'orders'}}
TIME = {'orders': 'placed', 'items': None}
CHURN = Forecast('customers', 'orders', '30D')


def shop(**changes):
    tables = tidy_shop(0, size=60)
    return tables | {name: tables[name].assign(**changes[name]) for name in changes}


def graph(tables, links=None, time=None, y=CHURN):
    return from_tables(tables, LINKS | (links or {}), y=y, time=TIME | (time or {}))


def labels(data):
    return pd.Series(data['examples'].y.numpy(), data['examples'].node_names)


def offer(tables, links=None, time=None, y=CHURN):
    """The offer for these tables, which is shown to work."""
    with pytest.raises(ValueError, match='time=') as error:
        from_tables(tables, LINKS | (links or {}), y=y, time=time)
    from_tables(tables, LINKS | (links or {}), y=y, time=offer_of(error.value))
    return offer_of(error.value)


@pytest.mark.parametrize(
    'rows',
    [{'customer': [1], 'day': [3]}, {'customer': [1]}, {'customer': [], 'day': []}],
    ids=['numbers', 'bare', 'empty'],
)
def test_a_table_that_links_needs_an_entry_whatever_it_holds(rows):
    tables = shop() | {'refunds': pd.DataFrame(rows)}
    assert offer(tables, {'refunds': LINKS['orders']}, TIME) == TIME | {'refunds': None}


@pytest.mark.parametrize('is_key', [False, True])
def test_a_parent_with_a_date_needs_an_entry(is_key):
    sent = pd.date_range(START, periods=50, name='sent')
    campaigns = pd.DataFrame(index=sent) if is_key else pd.DataFrame({'sent': sent})
    mails = pd.DataFrame({'customer': range(50), 'campaign': campaigns.index})
    links = {'mails': {'customer': 'customers', 'campaign': 'campaigns'}}
    time = TIME | {'mails': None}
    found = offer(shop() | {'campaigns': campaigns, 'mails': mails}, links, time)
    assert found == time | {'campaigns': 'sent'}


def of_customers(how):
    return shop()['orders'].groupby('customer').placed.agg(how)


@pytest.mark.parametrize(
    ('changes', 'expected'),
    [
        (
            {'customers': {'loaded': START + 500 * DAY}, 'items': {'loaded': START + 500 * DAY}},
            None,
        ),
        ({'customers': {'seen': of_customers('max').reindex(range(60)).fillna(START)}}, None),
        ({'customers': {'first': of_customers('min')[::2]}}, None),
        ({'customers': {'born': START - DAY * np.arange(7000, 13_000, 100)}}, None),
        (
            {
                'customers': {
                    'born': START - 99 * DAY * np.arange(70, 130),
                    'signup': START - DAY * np.arange(60),
                }
            },
            'signup',
        ),
        (
            {'customers': {'born': '01/02/80'}, 'orders': {'due': lambda t: t.placed + 9 * DAY}},
            None,
        ),
    ],
)
def test_the_offer(changes, expected):
    assert offer(shop(**changes)) == TIME | {'customers': expected}


def test_a_later_event_is_offered_its_own_time_but_a_summary_none():
    tables = shop()
    tables['returns'] = (tables['orders'].placed[::3] + 9 * DAY).rename_axis('sale').to_frame('at')
    tables['summaries'] = of_customers('max').to_frame('last')
    links = {'returns': LINKS['items'], 'summaries': LINKS['orders']}
    assert offer(tables, links) == TIME | {'returns': 'at', 'summaries': None}


def test_events_of_one_day_are_no_stamp_of_loading():
    tables = shop(orders={'placed': lambda t: START + pd.to_timedelta(t.index, 'min')})
    assert offer(tables, y=Forecast('customers', 'orders', '30min')) == TIME


def test_events_take_their_parents_time_before_the_stamps_of_a_slow_job():
    tables = shop(items={'loaded': lambda t: START + 500 * DAY + pd.to_timedelta(t.index, 's')})
    assert offer(tables, y=Forecast('customers', 'items', '30D')) == TIME


def test_numbers_that_are_dates_only_beside_the_offered_times_get_an_entry():
    assert offer(shop(customers={'seen': 20240601 + np.arange(60) % 9})) == TIME | {
        'customers': None
    }


def test_one_error_lists_all_problems():
    tables = shop(orders={'weight': '1,100'}, items={'sale': -1})
    tables['orders'].loc[0, 'placed'] += 999 * DAY
    tables['returns'] = tables['orders'][['customer', 'placed']].set_axis(
        [7] * len(tables['orders'])
    )
    with pytest.raises(ValueError, match='have 5 problems') as error:
        graph(tables, {'returns': LINKS['orders']})
    for part in (
        "'weight' of 'orders'",
        "have a 'sale'",
        'duplicate ids',
        "as 'at'",
        "'returns' has the dates",
    ):
        assert part in str(error.value)


def test_two_timed_parents():
    tables = shop(items={'shipment': lambda t: t.sale})
    tables['shipments'] = (tables['orders'].placed + 10 * DAY).to_frame('sent')
    links = {'items': {'sale': 'orders', 'shipment': 'shipments'}}
    units = Forecast('customers', 'items', '30D', 'sum', 'n', at=START + 400 * DAY)
    time = TIME | {'shipments': 'sent'}
    assert offer(tables, links, time, units)['items'] == 'shipment'
    by_order, by_shipment = (
        graph(tables, links, time | {'items': link}, units) for link in links['items']
    )
    assert labels(by_order).equals(labels(graph(shop(), y=units)))
    assert not labels(by_shipment).equals(labels(by_order))
    # A model keeps to the link that it was trained with.
    model = regressor(epochs=1).fit(by_order)
    later = by_order.clone()
    later.time_links = by_shipment.time_links
    assert_equal(model.predict(later), model.predict(by_order))
    assert not torch.equal(regressor(epochs=1).fit(later).predict(later), model.predict(later))


def test_entities_that_are_dated_after_their_events():
    tables, time = shop(customers={'loaded': START + 500 * DAY}), {'customers': 'loaded'}
    message = "'customers.loaded' is later than most rows that link to it"
    with pytest.raises(ValueError, match=message):
        graph(tables, time=time)
    tables['asked'] = pd.DataFrame({'customer': range(60), 'at': START + 99 * DAY, 'y': 1})
    with pytest.raises(ValueError, match=message):
        graph(tables, {'asked': LINKS['orders']}, time | {'asked': 'at'}, ('asked', 'y'))


def counts_of(data, stream):
    column = Window(stream, 'count')
    return columns_of(GridEncoder().fit(data), data, [column])[column].tolist()


def test_a_row_whose_timed_parent_is_gone_is_never_read():
    tables = {
        'orders': pd.DataFrame({'placed': [1, 5]}),
        'items': pd.DataFrame({'sale': [0, 1, 7], 'product': 0}),
        'asked': pd.DataFrame({'product': 0, 'at': [0, 3, 9]}).assign(y=[0, 1, 0]),
        'products': None,
    }
    links = {'items': {'sale': 'orders', 'product': 'products'}, 'asked': {'product': 'products'}}
    data = from_tables(tables, links, y=('asked', 'y'), time=TIME | {'asked': 'at'})
    assert counts_of(data, Stream('items', (Key(('product',), ('product',)),))) == [0, 1, 2]


def test_a_reply_is_no_earlier_than_the_start_of_its_thread():
    notes = pd.DataFrame({'sale': [1] + [None] * 49, 'previous': [None, *range(49)], 'user': 0})
    tables = {'orders': pd.DataFrame({'placed': [1, 5]}), 'notes': notes, 'users': None}
    tables['asked'] = pd.DataFrame({'user': 0, 'at': [3, 9], 'y': [0, 1]})
    links = {
        'notes': {'sale': 'orders', 'previous': 'notes', 'user': 'users'},
        'asked': {'user': 'users'},
    }
    time = {'orders': 'placed', 'notes': None, 'asked': 'at'}
    data = from_tables(tables, links, y=('asked', 'y'), time=time)
    assert counts_of(data, Stream('notes', (Key(('user',), ('user',)),))) == [0, 50]


@pytest.mark.parametrize('seed', range(5))
def test_times_pass_along_any_cycles(seed):
    rng = np.random.default_rng(seed)
    own, sizes = {'t': rng.permutation(40) + 2**60}, dict.fromkeys('tab', 40)
    edges = {
        ('a', 'x', 't'): np.stack([rng.choice(40, 4, replace=False), range(4)]),
        ('a', 'x', 'b'): np.stack([np.arange(1, 40), np.arange(39)]),
        ('b', 'x', 'a'): np.stack([np.arange(40), np.arange(40)]),
        ('b', 'x', 'b'): rng.integers(40, size=(2, 2)),
    }
    expected = {'a': np.full(40, ALWAYS), 'b': np.full(40, ALWAYS)} | own
    for _ in range(100):
        for (child, _, parent), (children, parents) in edges.items():
            np.maximum.at(expected[child], children, expected[parent][parents])
    np.testing.assert_equal(inherit(own, edges, sizes), expected)


def test_one_timestamp_among_days_leaves_the_others_their_days():
    days = pd.DataFrame({'user': 0, 'day': START + DAY * np.arange(9)})
    days.loc[0, 'day'] += pd.Timedelta('5h')
    asked = pd.DataFrame({'user': 0, 'at': START + DAY * np.array([3.5, 8.5]), 'y': [0, 1]})
    tables, links = {'days': days, 'asked': asked}, {'user': 'users'}
    data = from_tables(
        tables | {'users': None},
        dict.fromkeys(tables, links),
        y=('asked', 'y'),
        time={'days': 'day', 'asked': 'at'},
    )
    assert counts_of(data, Stream('days', (Key(('user',), ('user',)),))) == [3, 8]


@pytest.mark.parametrize('zone', ['America/New_York', 'Asia/Kolkata', '-05:00'])
def test_hours_and_days_are_those_of_the_times_zone(zone):
    at = pd.to_datetime(['2024-01-05 23:30', '2024-07-05 23:30', '2024-07-06 00:30']).tz_localize(
        zone
    )
    asked = pd.DataFrame({'user': 0, 'at': at, 'y': [0, 1, 0]})
    users = pd.DataFrame({'born': [datetime.date(2024, 1, 4)]})
    days = pd.DataFrame({'user': 0, 'day': [datetime.date(2024, 7, 5)]})
    tables, links = {'asked': asked, 'days': days}, {'user': 'users'}
    time = {'asked': 'at', 'days': 'day', 'users': None}
    data = from_tables(
        tables | {'users': users}, dict.fromkeys(tables, links), y=('asked', 'y'), time=time
    )
    columns = [Field('hour'), Field('weekday'), Field('age', ('user',), 'born')]
    hour, weekday, age = columns_of(GridEncoder().fit(data), data, columns).values()
    assert (hour.tolist(), weekday.tolist()) == ([23, 23, 0], [4, 4, 5])
    assert age[0] == pytest.approx(23.5 / 24)  # A day is known when it ends.
    assert counts_of(data, Stream('days', (Key(('user',), ('user',)),))) == [0, 0, 1]


def test_a_model_keeps_the_zone_of_its_training():
    rng = np.random.default_rng(0)
    hours = rng.choice([16, 17], 900)
    at = pd.DatetimeIndex(START + DAY * np.arange(900) + hours * pd.Timedelta('1h'))
    asked = pd.DataFrame({'at': at.tz_localize('America/New_York'), 'y': hours == 17})

    def of(asked):
        return split_nodes(from_tables({'a': asked}, {}, y=('a', 'y'), time={'a': 'at'}))

    clf = classifier(epochs=12, epoch_steps=4).fit(of(asked))
    assert clf.score(of(asked.assign(at=asked['at'].dt.tz_convert('UTC')))) > 0.98


@pytest.mark.parametrize('late', [100, 365])
def test_a_mistyped_date_does_not_set_the_end(late):
    tables = tidy_shop(0)
    tables['orders'].iloc[-3:, 1] += late * DAY
    with pytest.raises(ValueError, match=r"'orders' ends by 2025-02-0.*as 'at'"):
        graph(tables)
    graph(tables, y=Forecast('customers', 'orders', '30D', at='2025-02-01'))


@pytest.mark.parametrize('duration', ['1MS', '2ME', 'P1M', 'P1Y2M', '1M 2D', '1M', '3 months'])
def test_months_are_no_duration_of_dates(duration):
    with pytest.raises(ValueError, match='month'):
        graph(shop(), y=Forecast('customers', 'orders', duration))
    with pytest.raises(ValueError, match='month'):
        split_nodes(graph(shop()), gap=duration)


def bills(horizon, period='M', **options):
    periods = pd.period_range('2019-01', periods=60, freq=period)
    rows = [(i, at, 100.0 * i + n) for i in range(8) for n, at in enumerate(periods)]
    orders = pd.DataFrame(rows, columns=['customer', 'placed', 'amount'])
    forecast = Forecast('customers', 'orders', horizon, 'sum', 'amount', **options)
    tables, links = {'customers': None, 'orders': orders}, {'orders': LINKS['orders']}
    return from_tables(tables, links, y=forecast, time={'orders': 'placed'})


@pytest.mark.parametrize('months', [1, 3])
def test_monthly_periods_count_months(months):
    data = bills(f'{months}M')
    found = labels(data).dropna()
    customer, at = (found.index.get_level_values(i) for i in (0, 1))
    first = 100 * customer + 12 * (at.year - 2019) + at.month - 1
    assert found.tolist() == (months * first + sum(range(months))).tolist()
    store = data['examples']
    times = store.node_names.get_level_values(1)
    assert (
        times[store.train_mask.numpy()].max() + pd.DateOffset(months=months)
        == times[store.val_mask.numpy()].min()
    )
    assert times[-1] == pd.Timestamp('2024-01-01')
    assert labels(bills(f'{months}M', at='2023-11-25')).index[-1][1] == pd.Timestamp('2023-11-01')
    assert regressor(epochs=5).fit(data).score(data) > 0.9


@pytest.mark.parametrize(('horizon', 'period'), [('30D', 'M'), ('2M', 'Q'), ('10D', 'W')])
def test_a_horizon_must_hold_whole_periods(horizon, period):
    with pytest.raises(ValueError, match="no whole number of the events' periods"):
        bills(horizon, period)


def test_parts_must_be_a_horizon_or_a_delay_apart():
    data = graph(shop())
    times, y = data['examples'].time.numpy(), data['examples'].y.numpy()
    cut = np.median(times)
    train, test = (np.flatnonzero(rows) for rows in (times <= cut, (times > cut) & (y >= 0)))
    bound = classifier(epochs=1).bind(data).fit(train[:, None], y[train])
    with pytest.raises(ValueError, match=r"nodes of 'X' follow .* by less than 30D.*'gap'"):
        bound.score(test[:, None], y[test])
    bound.predict(np.flatnonzero(times >= cut + 30 * 86_400)[:, None])
    events = graph(shop(orders={'y': lambda t: t.index % 2}), y=('orders', 'y'))
    with pytest.raises(ValueError, match=r"'val_mask' follow .* by less than 9D"):
        classifier(label_delay='9D').fit(split_nodes(events))
    classifier(epochs=1, label_delay='9D').fit(split_nodes(events, gap='9D'))


def test_amounts_as_text_are_added_and_a_decimal_matches_its_float():
    tables = shop(orders={'fee': lambda t: np.where(t.index % 2, 9.99, 1)})
    as_text = tables | {
        'orders': tables['orders'].assign(amount=lambda t: t.amount.map('${:,.2f}'.format))
    }
    plain, exact = (
        Forecast('customers', 'orders', '30D', 'sum', 'amount', where={'fee': fee})
        for fee in (9.99, Decimal('9.99'))
    )
    assert labels(graph(as_text, y=exact)).equals(labels(graph(tables, y=plain)))


def test_a_value_of_where_that_never_occurs_is_refused_in_training_only():
    tables = shop(orders={'status': lambda t: np.array(['paid', 'sent', 'open'])[t.index % 3]})

    def asking(*values):
        return Forecast('customers', 'orders', '30D', where={'status': iter(values)})

    with pytest.raises(ValueError, match=r"'where' names \['snet'\].*'sent'"):
        classifier().fit(graph(tables, y=asking('paid', 'snet')))
    forecast = asking('paid', 'sent')
    assert forecast.filters() == forecast.filters() == {'status': ['paid', 'sent']}
    clf = classifier(epochs=1).fit(data := graph(tables, y=forecast))
    later = graph(tables | {'orders': tables['orders'].replace('sent', 'paid')}, y=forecast)
    assert labels(later).equals(labels(data))
    assert len(clf.predict(later, 'latest_mask')) == data['examples'].latest_mask.sum()
