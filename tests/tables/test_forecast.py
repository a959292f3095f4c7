"""`Forecast`: its labels against plain SQL, its split, its refusals, and tables of bare ids."""

import datetime
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from typed_helpers import classifier, regressor

from pyg_node2grids import Forecast, GridEncoder, Node2GridsClassifier, from_tables, split_nodes

pd = pytest.importorskip('pandas')

START = pd.Timestamp('2025-01-01')
LINKS = {'orders': {'user': 'users'}, 'lines': {'order_id': 'orders', 'product': 'products'}}
TIME = {'orders': 'placed', 'lines': None}
CHURN = Forecast('users', 'orders', '12D', active='40D')


def shop(seed=0, size=500, users=40, unit='D'):
    """Times tie, some users never order, and some keys and values are missing."""
    rng = np.random.default_rng(seed)

    def gappy(values):
        return pd.Series(values).mask(rng.random(len(values)) < 0.1)

    hours = rng.integers(200, size=size) * 24 + (unit == 'h') * rng.choice([0, 12], size)
    orders = {
        'user': gappy(rng.integers(users - 5, size=size)),
        'placed': START + pd.to_timedelta(hours, 'h'),
    }
    lines = {
        'order_id': gappy(rng.integers(size, size=2 * size)),
        'product': gappy(rng.integers(6, size=2 * size)),
    }
    return {
        'users': pd.DataFrame({'plan': rng.choice(['free', 'plus'], users)}).rename_axis('id'),
        'products': pd.DataFrame({'kind': ['toy', 'book', "it's"] * 2, 'price': rng.random(6)}),
        'orders': pd.DataFrame(orders | {'status': gappy(rng.choice(['paid', 'open'], size))}),
        'lines': pd.DataFrame(lines | {'units': gappy(rng.integers(-2, 9, 2 * size))}),
    }


def graph(forecast=CHURN, tables=None, links=LINKS):
    time = {name: TIME[name] for name in links}
    return from_tables(tables or shop(), links, y=forecast, time=time)


def labels(data):
    """By entity and time. Of 'any', whether there is an event."""
    store = data['examples']
    y = store.y if store.y.is_floating_point() else (1.0 - store.y).where(store.y >= 0, torch.nan)
    return pd.Series(y.double().numpy(), store.node_names)


def by_sql(tables, forecast, value, condition, at, every):
    """Times are hours since `START`."""
    horizon = pd.Timedelta(forecast.horizon) // pd.Timedelta('1h')
    active = pd.Timedelta(forecast.active or '999D') // pd.Timedelta('1h')
    joins = 'orders o'
    if forecast.events == 'lines':
        joins += ' join lines l on l.order_id = o.id left join products p on l.product = p.id'
    own = f'from {joins} where o.user = u.id'
    query = f"""select u.id, t, case when t < {at} then
        (select {value} {own} and {condition} and o.placed >= t and o.placed < t + {horizon}) end
        from users u, moments where (t = {at} or t + {horizon} <= {at})
        and exists (select 1 {own} and o.placed < t and o.placed >= t - {active})
        order by t, u.id"""
    hours = (tables['orders'].placed - START) // pd.Timedelta('1h')
    tables = tables | {'orders': tables['orders'].assign(placed=hours)}
    with closing(sqlite3.connect(':memory:')) as connection:
        for name, table in (
            tables | {'moments': pd.DataFrame({'t': range(at, -1, -every)})}
        ).items():
            table.to_sql(name, connection, index_label='id')
        connection.executescript(
            'create index a on orders (user); create index b on lines (order_id)'
        )
        return np.array(connection.execute(query).fetchall(), float)


VALUES = {
    ('any', None): 'count(*) > 0',
    ('count', None): 'count(*)',
    ('sum', 'units'): 'total(l.units)',
    ('mean', 'price'): 'avg(p.price)',
    ('min', 'lines.units'): 'min(l.units)',
    ('max', 'products.price'): 'max(p.price)',
}
FILTERS = [
    (None, '1'),
    ({'orders.status': 'paid', 'plan': 'plus'}, "o.status = 'paid' and u.plan = 'plus'"),
    ({'status': ['open', None]}, "(o.status = 'open' or o.status is null)"),
    (
        {'kind': ('toy', "it's"), 'status': 'paid'},
        "p.kind in ('toy', 'it''s') and o.status = 'paid'",
    ),
    ({'product': {1, 2}}, 'l.product in (1, 2)'),
]


@pytest.mark.parametrize('seed', range(30))
def test_labels_are_those_of_plain_sql(seed):
    rng = np.random.default_rng(seed)
    (aggregate, column), value = list(VALUES.items())[seed % len(VALUES)]
    where, condition = FILTERS[seed % len(FILTERS)]
    events = 'orders' if column is None and seed % len(FILTERS) < 3 else 'lines'
    tables, days = shop(seed, unit=rng.choice(['D', 'h'])), int(rng.integers(4, 20))
    at, every = int(rng.integers(150, 200)) * 24, [None, 36, 240][rng.integers(3)]
    forecast = Forecast(
        'users', events, f'{days}D', aggregate, column, where=where,
        active=[None, '9D', '30D'][rng.integers(3)], every=every and f'{every}h',
        at=START + pd.Timedelta(hours=at),
    )  # fmt: skip
    found = labels(graph(forecast, tables)).reset_index()
    found['time'] = (found.time - START) // pd.Timedelta('1h')
    expected = by_sql(tables, forecast, value, condition, at, every or days // 4 * 24)
    np.testing.assert_allclose(found.to_numpy(), expected, rtol=1e-6)


def moments(data, mask):
    return labels(data)[data['examples'][mask].numpy()].index.get_level_values('time')


@pytest.mark.parametrize(('unit', 'after'), [('D', '1D'), ('h', '1s')])
def test_the_split_and_the_latest_examples(unit, after):
    tables = shop(unit=unit)
    data, horizon = graph(tables=tables), pd.Timedelta('12D')
    train, val, test, latest = (
        moments(data, f'{part}_mask') for part in ('train', 'val', 'test', 'latest')
    )
    at = tables['orders'].placed.max() + pd.Timedelta(after)
    assert set(latest) == {at} and test.max() + horizon == at
    assert train.max() + horizon == val.min() and val.max() + horizon == test.min()
    orders = tables['orders']
    assert len(latest) == orders.user[orders.placed >= at - pd.Timedelta('40D')].nunique()
    assert labels(data)[data['examples'].latest_mask.numpy()].isna().all()


@pytest.mark.parametrize(
    'form', ['strings', 'dates', 'zoned', 'numbers', 'floats', 'shuffled', 'bare']
)
def test_tables_in_other_forms_give_the_same_labels(form):
    tables, forecast = shop(), CHURN
    expected, orders = labels(graph(tables=tables)), tables['orders']
    days = (orders.placed - START).dt.days
    if form in ('numbers', 'floats'):
        forecast = Forecast('users', 'orders', 12, active=40, at=200 if form == 'floats' else None)
    placed = {
        'strings': orders.placed.astype(str),
        'dates': orders.placed.dt.date,
        'zoned': orders.placed.dt.tz_localize('Europe/Paris'),  # The clocks change in March.
        'numbers': days,
        'floats': days + 0.25,
    }
    tables['orders'] = orders.assign(placed=placed.get(form, orders.placed))
    if form == 'shuffled':
        tables['orders'] = orders.sample(frac=1, random_state=0)
    if form == 'bare':
        tables['users'] = None
    found = labels(graph(forecast, tables))
    np.testing.assert_array_equal(found, expected)
    assert found.index.get_level_values(0).tolist() == expected.index.get_level_values(0).tolist()
    if form == 'zoned':
        assert (found.index.levels[1].hour == 0).all()


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        ({'horizon': '80D'}, 'history is too short'),
        ({'at': '2024-01-01'}, 'history is too short'),
        ({'where': {'status': 'Paid'}}, "matches no event.*'status'.*'paid'"),
        ({'where': {'colour': 'red'}}, "'colour' must be one column.*add a column"),
        ({'at': '2026-06-01', 'active': None}, "has the label 'none', and one class"),
        ({'entities': 'products'}, 'No chain'),
        ({'link': 'buyer'}, r"chains .* are \['user'\]"),
        ({'events': 'visits'}, "'y' names the tables"),
        ({'horizon': 12}, 'Name its unit'),
        ({'horizon': '0D'}, 'must be positive'),
        ({'horizon': '1M'}, 'no fixed length'),
        ({'at': 5}, "'at' must be a date"),
        ({'at': '2025-06-01T00:00Z'}, 'time zone'),
        ({'aggregate': 'sum'}, "needs a 'column'"),
        ({'aggregate': 'sum', 'column': 'status'}, 'must hold numbers'),
        ({'where': {'status': len}}, "'where' must be like"),
        ({'every': '1ms'}, "longer 'every'"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        graph(replace(CHURN, **changes))


def test_events_need_times_and_no_stray_one_sets_the_end():
    tables = shop()
    with pytest.raises(ValueError, match="'orders' have no times"):
        from_tables(tables, LINKS, y=CHURN, time={'orders': None, 'lines': None})
    tables['orders'].loc[0, 'placed'] = pd.Timestamp('2052-01-01')
    with pytest.raises(ValueError, match=r"last row is of 2052.*'at'"):
        graph(tables=tables)


def test_two_chains_and_two_columns_of_one_name():
    tables = shop()
    expected = labels(graph(replace(CHURN, events='lines'), tables))
    tables['orders']['seller'] = tables['orders'].user.to_numpy()[::-1]
    links = LINKS | {'orders': {'seller': 'users', 'user': 'users'}}
    with pytest.raises(ValueError, match=r"\['seller', 'user'\]. Pass .* 'link'"):
        graph(CHURN, tables, links)
    forecast = replace(CHURN, events='lines', link='order_id.user')
    assert labels(graph(forecast, tables, links)).equals(expected)
    with pytest.raises(
        ValueError, match=r"may be \['order_id.seller.plan', 'order_id.user.plan'\]"
    ):
        graph(replace(forecast, where={'plan': 'plus'}), tables, links)
    found = labels(graph(replace(forecast, where={'order_id.user.plan': 'plus'}), tables, links))
    assert set(tables['users'].plan[found[found == 1].index.get_level_values(0)]) == {'plus'}


def test_a_model_takes_its_settings_from_the_forecast_and_keeps_it(tmp_path):
    data = graph()
    clf = classifier(epochs=2).fit(data)
    assert (clf.settings['metric'], clf.settings['label_delay']) == ('roc_auc', '1036800.0s')
    clf.save(tmp_path / 'model.pt')
    loaded = Node2GridsClassifier.load(tmp_path / 'model.pt')
    same = replace(CHURN, horizon=datetime.timedelta(12), every='72h', at='2025-06-29')
    scores = loaded.predict_frame(graph(same), 'latest_mask')
    assert scores.index.names == ['id', 'time'] and list(scores) == ['prediction', 'any', 'none']
    # The latest examples of an earlier `at` are those that a later graph has labels for.
    np.testing.assert_allclose(
        scores['none'], clf.predict_frame(data, scores.index)['none'], rtol=1e-5
    )
    for changes in ({'horizon': '13D'}, {'active': None}, {'where': {'status': 'paid'}}):
        with pytest.raises(ValueError, match="Only 'at' may differ"):
            loaded.predict(graph(replace(CHURN, **changes)))


def test_no_setting_lets_a_label_leak():
    data = graph()
    for settings in ({'include_cutoff': True}, {'time_attr': None}, {'label_delay': '2D'}):
        with pytest.raises(ValueError, match=r'would read its label|at least as long'):
            classifier(**settings).fit(data)
    with pytest.raises(ValueError, match='shorter than the horizon'):
        split_nodes(data, gap=0)
    with pytest.raises(ValueError, match="use 'Node2GridsRegressor'"):
        classifier().fit(graph(replace(CHURN, aggregate='count')))


def test_random_events_cannot_be_forecast():
    """All rows lie exactly at examples' times, where a label starts."""
    rng = np.random.default_rng(0)
    user, week = np.nonzero(rng.random((300, 30)) < 0.5)
    orders = pd.DataFrame({'user': user, 'placed': START + pd.to_timedelta(7 * week, 'D')})
    forecast = Forecast('users', 'orders', '7D', every='7D', at=START + pd.Timedelta(weeks=30))
    data = graph(forecast, {'users': None, 'orders': orders}, {'orders': {'user': 'users'}})
    assert 0.45 < classifier(epochs=5).fit(data).score(data) < 0.55


def test_sampling_changes_no_past_label(monkeypatch):
    forecast = replace(CHURN, aggregate='count')
    whole = graph(forecast)
    monkeypatch.setattr('pyg_node2grids.databases.examples.MAX_EXAMPLES', 300)
    sampled = graph(forecast)
    assert whole['examples'].train_mask.sum() > sampled['examples'].train_mask.sum() == 300
    assert torch.equal(whole['examples'].test_mask, sampled['examples'].test_mask)
    model = regressor(epochs=2).fit(sampled)
    assert any('label' in name for name in model.reasons(sampled, 'latest_mask', top=None).column)
    assert torch.equal(model.predict(sampled), model.predict(whole))


def test_a_refit_an_own_loop_and_a_stored_graph(tmp_path):
    torch.save(graph(), tmp_path / 'graph.pt')
    data = split_nodes(torch.load(tmp_path / 'graph.pt', weights_only=False), val=0, test=0)
    assert torch.equal(data['examples'].train_mask, ~data['examples'].latest_mask)
    assert classifier().fit(data).predict_proba(data, 'latest_mask').shape[1] == 2
    assert GridEncoder().fit(data).settings.label_delay == '1036800.0s'


def test_a_table_of_none_has_the_ids_that_link_to_it():
    payments = pd.DataFrame(
        {'payer': pd.Categorical(['c', 'a', None], ['z', 'c', 'a']), 'payee': ['b', 'c', '']}
    )
    payments = payments.assign(shop=[2, 1, 2], till=[1, 1, 1])
    links = {'payments': {'payer': 'accounts', 'payee': 'accounts', ('shop', 'till'): 'tills'}}
    data = from_tables({'payments': payments, 'accounts': None, 'tills': None}, links)
    assert data['accounts'].node_names.tolist() == ['a', 'b', 'c']
    assert data['payments', 'payer', 'accounts'].edge_index.tolist() == [[0, 1], [2, 0]]
    assert data['payments', 'shop+till', 'tills'].edge_index[1].tolist() == [1, 0, 1]
    tables = {'payments': payments, 'accounts': None}
    with pytest.raises(ValueError, match='mix types'):
        from_tables(tables, {'payments': {'payee': 'accounts', 'shop': 'accounts'}})
    with pytest.raises(ValueError, match="nothing in 'links' refers"):
        from_tables(tables, {})
