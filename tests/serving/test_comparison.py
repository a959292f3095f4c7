"""Later data beside training: broken data is refused by name, and honest change is not."""

from dataclasses import replace

import numpy as np
import pytest
from served import CHURN, DAY, END, START, graph, served, shop, until
from typed_helpers import classifier

from pyg_node2grids import GridEncoder, Node2GridsClassifier, from_pandas, split_nodes

pd = pytest.importorskip('pandas')


def lately(visits, values):
    return visits.assign(minutes=visits.minutes.where(visits.placed < END - 7 * DAY, values))


BROKEN = {
    'stopped': (lambda v: v[v.placed < END - 30 * DAY], "'visits' seem to have stopped"),
    'stopped but for a typo': (
        lambda v: pd.concat([v[v.placed < END - 30 * DAY], v[-1:].assign(placed=END + 365 * DAY)]),
        "'visits' seem to have stopped",
    ),
    'purged': (lambda v: v[v.placed > END - 20 * DAY], "earlier rows of 'visits'"),
    'without rows': (lambda v: v[:0], "earlier rows of 'visits'"),
    'emptied': (lambda v: v.assign(minutes=np.nan), "'minutes' of 'visits' has gone empty"),
    'blanked': (lambda v: v.assign(minutes=''), "'minutes' of 'visits' has gone empty"),
    'emptied lately': (
        lambda v: lately(v, np.nan),
        'has gone empty: 0% have a value in its latest',
    ),
    'in seconds': (lambda v: v.assign(minutes=60 * v.minutes), "'minutes' of 'visits' .* unit"),
    'in hours': (lambda v: v.assign(minutes=v.minutes / 60), "'minutes' of 'visits' .* unit"),
    'in seconds lately': (lambda v: lately(v, 60 * v.minutes), 'another unit.* in its latest'),
}


@pytest.mark.parametrize(('change', 'message'), BROKEN.values(), ids=BROKEN)
def test_a_broken_table_is_refused_unless_it_is_meant(change, message):
    tables, _, clf = served()
    later = tables | {'visits': change(tables['visits'])}
    with pytest.raises(ValueError, match=message):
        clf.forecast(later)
    with pytest.raises(ValueError, match=message):
        clf.predict(graph(later), 'latest_mask')
    assert len(clf.forecast(later, check=False)) == 199


def test_events_that_stopped_while_other_tables_went_on():
    tables, _, clf = served()
    later = tables | {'orders': until(tables, END - 30 * DAY)['orders']}
    with pytest.raises(ValueError, match="'orders' seem to have stopped"):
        clf.forecast(later)
    assert len(clf.forecast(later, at=END - 30 * DAY)) == 199


def test_a_table_that_had_stopped_in_the_training_graph_can_be_tested_but_not_served():
    tables = shop()
    data = graph(tables | {'visits': until(tables, END - 80 * DAY)['visits']})
    clf = classifier(epochs=1).fit(data)
    assert 0 < clf.score(data) < 1
    with pytest.raises(ValueError, match="'visits' seem to have stopped"):
        clf.predict(data, 'latest_mask')


def test_one_error_names_all_changes_and_every_method_can_go_on(tmp_path):
    tables, _, clf = served()
    clf.save(tmp_path / 'model.pt')
    clf = Node2GridsClassifier.load(tmp_path / 'model.pt')
    visits = until(tables, END - 99 * DAY)['visits']
    data = graph(tables | {'visits': visits.assign(minutes=60 * visits.minutes)})
    names = ['predict', 'predict_proba', 'predict_frame', 'embed', 'score', 'report', 'reasons']
    for name in [*names, 'feature_frame', 'transform']:
        with pytest.raises(ValueError, match=r'(?s)stopped.*another unit.*check=False'):
            getattr(clf, name)(data, nodes='test_mask')
        assert getattr(clf, name)(data, nodes='test_mask', check=False) is not None
    for call in (
        lambda **how: clf.explain(data, (1007, END), **how),
        lambda **how: clf.encoder(data, **how),
    ):
        with pytest.raises(ValueError, match='stopped'):
            call()
        call(check=False)


def test_growth_prices_holidays_and_a_rolling_history_are_no_errors():
    clf, later = served()[2], shop(days=900, size=600)
    later['visits']['minutes'] *= 1 + 2 * np.linspace(0, 1, len(later['visits'])) ** 4
    for name in ('orders', 'visits'):
        days = (later[name].placed - START).dt.days
        later[name] = later[name][(days > 300) & ((days < 700) | (days > 709))]
    for day in (650, 709, 720, 900):
        at = START + day * DAY
        assert len(clf.forecast(until(later, at), at=at, entities=[1000])) == 1


def test_a_table_with_seasons_may_pause():
    tables = shop()
    is_in_season = (tables['visits'].placed - START).dt.days % 100 < 70
    tables['visits'] = tables['visits'][is_in_season]
    clf = classifier(epochs=1).fit(graph(tables))
    later = tables | {'visits': until(tables, END - 120 * DAY)['visits']}
    assert clf.encoder.sources[0].feeds['visits'].pause < np.inf
    assert len(clf.forecast(later)) == 199


def test_a_schedule_does_not_make_the_events_seem_stopped():
    tables = shop()
    tables['orders'] = until(tables, END - 60 * DAY)['orders']
    question = replace(CHURN, at=None)
    clf = classifier(epochs=1).fit(graph(tables, question))
    assert len(clf.forecast(tables)) == 199


def users(size=1000, seed=0):
    rng = np.random.default_rng(seed)
    nodes = pd.DataFrame({'income': rng.lognormal(3, 2, size), 'age': rng.normal(40, 9, size)})
    nodes['age'] = nodes.age.mask(rng.random(size) < 0.1)
    nodes['plan'] = rng.choice(['Free', 'Plus'], size)
    nodes['y'] = nodes.income > 20
    edges = pd.DataFrame(rng.integers(size, size=(2 * size, 2)), columns=['source', 'target'])
    return nodes.rename_axis('id'), edges.assign(km=rng.uniform(1, 2, 2 * size))


@pytest.fixture(scope='module')
def of_users():
    return classifier(epochs=1).fit(split_nodes(from_pandas(*users(), y='y'), seed=0))


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        ({'income': lambda t: 100 * t.income}, "'income' seems to be in another unit"),
        ({'age': np.nan}, "'age' has gone empty"),
        ({'plan': None}, "'plan' has gone empty"),
        ({'plan': 'Gold'}, "'plan' held categories such as"),
        ({'plan': lambda t: t.plan.replace('Free', 'free')}, "'free' in place of 'Free'"),
    ],
)
def test_a_table_of_nodes(change, message, of_users):
    nodes, edges = users(seed=1)
    later = from_pandas(nodes.assign(**change), edges, y='y')
    with pytest.raises(ValueError, match=message):
        of_users.predict(later)
    assert len(of_users.predict(later, check=False)) == 1000


def test_a_table_of_edges_and_the_encoder_alone():
    nodes, edges = users()
    encoder = GridEncoder().fit(from_pandas(nodes, edges, y='y'))
    with pytest.raises(ValueError, match=r"'km' .*another unit"):
        encoder(from_pandas(nodes, edges.assign(km=1000 * edges.km), y='y'))


def test_any_part_of_the_training_rows_passes(of_users):
    nodes, edges = users()
    parts = nodes.nlargest(30, 'income'), nodes.nsmallest(30, 'income'), nodes[nodes.age.isna()]
    for part in (*parts, nodes[:1], nodes.assign(plan=nodes.plan.replace('Plus', 'Gold'))):
        assert len(of_users.predict(from_pandas(part, edges[:0], y='y'))) == len(part)
    with pytest.raises(ValueError, match="'age' seems to be in another unit"):
        of_users.predict(from_pandas(nodes[:50].assign(age=12 * nodes.age), edges[:0], y='y'))
