"""`reasons` finds a planted cause in every kind of graph, and `report` has the right scores."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from helpers import REPO, classifier, regressor, small_task
from sklearn import metrics

from pyg_node2grids import Forecast, Node2GridsClassifier, from_pandas, from_tables, split_nodes

pd = pytest.importorskip('pandas')
SIZE = 800


def people(rng, noise=3):
    table = pd.DataFrame({f'noise{i}': rng.normal(size=SIZE) for i in range(noise)})
    table = table.assign(income=rng.lognormal(8, 0.6, SIZE), plan=rng.choice(['a', 'b'], SIZE))
    return table.set_axis([f'p{i}' for i in range(SIZE)]).rename_axis('person')


def friends(rng, table):
    ids = table.index.to_numpy()
    return (
        pd.DataFrame({'source': rng.choice(ids, 3 * SIZE), 'target': np.repeat(ids, 3)})
        .query('source != target')
        .drop_duplicates()
    )


def plain(cause, noise=3):
    rng = np.random.default_rng(0)
    table = people(rng, noise)
    edges = friends(rng, table)
    if cause == 'degree':
        edges = edges.sample(frac=0.6, random_state=0)
    around = edges.assign(income=edges.source.map(table.income), closeness=rng.random(len(edges)))
    name, values = {
        'own': ('income', table.income),
        'neighbours': ('mean of income among neighbours', around.groupby('target').income.mean()),
        'degree': (
            'number of neighbours',
            edges.groupby('target').size().reindex(table.index, fill_value=0),
        ),
        'edges': (
            'mean of closeness on the links to incoming',
            around.groupby('target').closeness.mean(),
        ),
    }[cause]
    edges = around.drop(columns='income') if cause == 'edges' else edges
    y = 2.0 * (values.round(-2) if cause == 'own' else values)  # An exact copy would be refused.
    return from_pandas(table.assign(y=y), edges, y='y', directed=True), name, values


def linked(cause, noise=3):
    rng = np.random.default_rng(0)
    users, products = people(rng), people(rng, noise).iloc[:300]
    orders = pd.DataFrame({'user': np.repeat(users.index, 4), 'price': rng.gamma(4, 50, 4 * SIZE)})
    orders['product'] = rng.choice(products.index, len(orders))
    time = {}
    name, values = 'mean of price among orders', orders.groupby('user').price.mean()
    if cause == 'far':
        name = 'mean of income among orders > products'
        values = orders['product'].map(products.income).groupby(orders.user).mean()
    if cause == 'timed':
        users['day'], orders['day'] = 100 + np.arange(SIZE), rng.integers(100, size=len(orders))
        name, time = 'of orders.price', {'orders': 'day'}
    tables = {
        'users': users.assign(y=2.0 * values).drop(columns='day', errors='ignore'),
        'orders': orders,
        'products': products,
    }
    data = from_tables(
        tables, {'orders': {'user': 'users', 'product': 'products'}}, y=('users', 'y'), time=time
    )
    if cause == 'timed':
        data['users'].input_time = 100
    return data, name, values


def incoming(*args):
    data, name, values = plain(*args)
    return data, name.replace('neighbours', 'incoming neighbours'), values


ONE_WAY = {'flow': 'source_to_target'}
CASES = {
    'own': (lambda: plain('own'), {}),
    "the paper's net": (lambda: plain('own'), {'net': 'paper', 'consistency': 0}),
    'the mean net': (lambda: plain('own'), {'net': 'mean', 'theta': 0.5, 'consistency': 0}),
    'neighbours': (lambda: incoming('neighbours'), ONE_WAY),
    'neighbours, by components': (lambda: incoming('neighbours', 12), ONE_WAY),
    'degree': (lambda: incoming('degree'), ONE_WAY),
    'neighbours, under both flows': (lambda: incoming('neighbours'), {'flow': 'both'}),
    'degree, under both flows': (lambda: incoming('degree'), {'flow': 'both'}),
    'neighbours, under the chosen flow': (lambda: incoming('neighbours'), {}),
    'degree, under the chosen flow': (lambda: incoming('degree'), {}),
    'edge features': (lambda: plain('edges'), {}),
    'typed': (lambda: linked('near'), {}),
    'typed, two links away': (lambda: linked('far'), {}),
    'timed': (lambda: linked('timed'), {'k': 'auto'}),
}


@pytest.mark.parametrize('case', CASES)
def test_a_planted_cause_comes_first_in_the_users_units(case):
    build, settings = CASES[case]
    data, name, values = build()
    data = split_nodes(data, seed=0)
    model = regressor(epochs=30, **settings).fit(data)
    largest = values.nlargest(10)
    found = model.reasons(data, largest.index, top=None)
    first = found.groupby(level=0).head(1)
    assert first.index.equals(largest.index) and all(name in column for column in first.column)
    times = np.where(first.column.str.startswith('sum'), 4, 1)
    np.testing.assert_allclose(first.value, largest * times, rtol=1e-4)
    np.testing.assert_allclose(first.typical, values.median() * times, rtol=0.1)
    # The effects add up to the distance from a typical node's prediction.
    above = model.predict_frame(data, largest.index).prediction - 2 * values.mean()
    assert found.effect.sum() == pytest.approx(above.sum(), rel=0.25)


def test_effects_on_a_class_are_chances(tmp_path):
    rng = np.random.default_rng(0)
    table = people(rng)
    table['y'] = np.where(table.plan == 'a', 'gone', 'stays')
    data = split_nodes(from_pandas(table, friends(rng, table), y='y'), seed=0)
    data.y[data.train_mask.nonzero()[0]] ^= 1  # An exact copy would be refused.
    clf = classifier(epochs=40).fit(data)
    found = clf.reasons(data, 'test_mask', top=None, target='gone')
    first = found.groupby(level=0).head(1)
    assert first.column.tolist() == ('plan=' + table.plan[first.index]).tolist()
    assert ((first.effect > 0) == (table.plan[first.index] == 'a')).all()
    assert 0.2 < found.groupby(level=0).effect.sum().abs().mean() < 0.8
    assert first.typical.between(0.4, 0.6).all()
    assert (clf.reasons(data, 'test_mask', top=1).effect > 0).all()
    assert len(clf.reasons(data, [])) == 0

    pytest.importorskip('pyarrow')
    with closing(sqlite3.connect(':memory:')) as connection:
        for i, result in enumerate([found, clf.report(data), clf.predict_frame(data)]):
            result.to_parquet(tmp_path / 'result.parquet')
            assert pd.read_parquet(tmp_path / 'result.parquet').equals(result)
            result.to_sql(f'result{i}', connection)
            assert (
                pd.read_sql(f'select * from result{i}', connection).shape
                == result.reset_index().shape
            )

    pytest.importorskip('matplotlib')
    from pyg_node2grids.plot import plot_explanation

    drawn = plot_explanation(found, top=2).axes[0].get_yticklabels()
    assert {label.get_text() for label in drawn} == {'plan=a', 'plan=b'}


@pytest.mark.parametrize('typed', [False, True])
def test_the_labels_of_others_as_a_cause(typed):
    group = np.arange(SIZE) // 8
    table = pd.DataFrame({'group': group, 'y': np.array(list('abc'))[group % 3]})
    edges = table.reset_index().merge(table.reset_index(), on='group')
    data = from_pandas(
        table[['y']], edges[['index_x', 'index_y']], source='index_x', target='index_y', y='y'
    )
    if typed:
        data = from_tables(
            {'rows': table, 'groups': None}, {'rows': {'group': 'groups'}}, y=('rows', 'y')
        )
        data['groups'].x = torch.randn(SIZE // 8, 1)
    data = split_nodes(data, seed=0)
    found = classifier(epochs=20).fit(data).reasons(data, 'test_mask', top=1)
    is_right = [
        f'label={y} ' in name for name, y in zip(found.column, table.y[found.index], strict=True)
    ]
    assert found.column.str.contains('label').mean() > 0.9 and np.mean(is_right) > 0.5
    np.testing.assert_allclose(found.value[is_right], 1, atol=0.01)


@pytest.mark.parametrize(
    'name', ['shop', 'typed', 'relations', 'weighted', 'tables', 'best', 'bare']
)
def test_stored_models_give_reasons(name):
    folder = REPO / 'tests/fixtures/format_3'
    data = torch.load(
        folder / f'{"plain" if name == "best" else name}_graph.pt', weights_only=False
    )
    clf = Node2GridsClassifier.load(folder / f'{name}_model.pt')
    found = clf.reasons(data, torch.arange(4), top=2)
    assert len(found) == 8 and found.effect.between(-1, 1).all() and found.effect.any()
    assert clf.report(data, 'val_mask').notna().all(axis=None)


def test_the_report_of_a_plain_graph():
    data = small_task()
    clf = classifier(epochs=5).fit(data)
    found, y = clf.report(data), data.y[data.test_mask]
    assert list(found.index) == ['model', 'constant']
    assert found.accuracy['model'] == clf.score(data)
    prior = data.y[data.train_mask].bincount() / data.train_mask.sum()
    assert found.accuracy['constant'] == pytest.approx((y == prior.argmax()).double().mean().item())
    assert found.log_loss['constant'] == pytest.approx(-prior[y].log().mean().item(), rel=1e-5)


@pytest.mark.parametrize('aggregate', ['sum', 'any'])
def test_the_rules_read_the_labels_that_are_known(aggregate):
    rng = np.random.default_rng(0)
    orders = pd.DataFrame({'user': rng.geometric(0.04, 1500), 'day': rng.integers(200, size=1500)})
    orders['price'] = rng.lognormal(3, 2, len(orders))
    forecast = Forecast(
        'users', 'orders', 10, aggregate, 'price' if aggregate == 'sum' else None, every=3
    )
    data = from_tables(
        {'users': None, 'orders': orders},
        {'orders': {'user': 'users'}},
        y=forecast,
        time={'orders': 'day'},
    )
    store = data['examples']
    y = pd.Series(store.y.double().numpy(), store.node_names)
    train, test = y[store.train_mask.numpy()], y[store.test_mask.numpy()]
    usual = train.quantile(0.5, 'lower') if aggregate == 'sum' else train.mean()
    known = [y[user].loc[: day - 10] for user, day in test.index]
    rules = {
        'constant': [usual] * len(test),
        'last label': [past.iloc[-1] if len(past) else usual for past in known],
        'mean label': [past.mean() if len(past) else usual for past in known],
    }
    options = {'epochs': 2, 'k': 'auto'}
    is_sum = aggregate == 'sum'
    model = regressor(loss='absolute_error', **options) if is_sum else classifier(**options)
    found = model.fit(data).report(data)
    metric = 'mean_absolute_error' if aggregate == 'sum' else 'roc_auc'
    score = metrics.mean_absolute_error if aggregate == 'sum' else metrics.roc_auc_score
    expected = [abs(model.score(data)), *(score(test, rule) for rule in rules.values())]
    assert list(found.index) == ['model', *rules]
    np.testing.assert_allclose(found[metric], expected, rtol=1e-5)

    if aggregate == 'sum':  # A net reads past labels scaled and clipped.
        reasons = model.reasons(data, 'test_mask', top=None)
        past = reasons[reasons.column.str.match('[a-z ]+ of earlier label')]
        assert past.value.min() >= -1e-3 and past.value.max() > 1000
