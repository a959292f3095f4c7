"""Each kind of column becomes features, and a model reads later tables by its own kinds."""

import pickle

import numpy as np
import pytest
import torch
from helpers import small_task
from torch.testing import assert_close
from typed_helpers import classifier

from pyg_node2grids import GridEncoder, Node2GridsClassifier, from_pandas, split_nodes
from pyg_node2grids.features.scaling import CATEGORY_SCALE

pd = pytest.importorskip('pandas')
pytestmark = pytest.mark.filterwarnings('error::UserWarning:pyg_node2grids', 'ignore:Sparse CSR')
NO_EDGES = pd.DataFrame({'source': [], 'target': []})
WORDS = np.array([f'word{i}' for i in range(100)])


def table_of_all_kinds(rng, size):
    nodes = pd.DataFrame(
        {
            'age': rng.normal(40, 10, size),
            'amount': np.exp(3 * rng.normal(size=size)),
            'flag': rng.random(size) < 0.3,
            'since': pd.Timestamp('2020') + pd.to_timedelta(rng.integers(999, size=size), 'D'),
            'plan': rng.choice(list('abc'), size),
            'shop': pd.Categorical(rng.integers(5, size=size)),
            'town': [f't{i}' for i in rng.integers(260, size=size)],
            'note': [' '.join(rng.choice(WORDS, 5)) for _ in range(size)],
            'tags': [list(rng.choice(WORDS[:9], count)) for count in rng.integers(3, size=size)],
        }
    )
    nodes = nodes.mask(rng.random(nodes.shape) < 0.1)
    return nodes.assign(y=np.where(nodes['age'] > 40, 'old', 'young'))


@pytest.mark.parametrize('seed', range(3))
def test_a_prediction_depends_on_nothing_but_the_rows_that_it_reads(seed, tmp_path):
    rng = np.random.default_rng(seed)
    nodes = table_of_all_kinds(rng, 700)
    edges = pd.DataFrame(rng.integers(200, size=(300, 2)), columns=['source', 'target'])
    data = split_nodes(from_pandas(nodes, edges, y='y'), seed=0)
    # Ties in degree are broken by row, so there are slots for all nodes within two hops.
    options = [{'net': 'mean'}, {'net': 'context'}, {'card_channels': 0}][seed]
    classifier(k=64, heads=0, rank='degree', **options).fit(data).save(tmp_path / 'model.pt')
    clf = Node2GridsClassifier.load(tmp_path / 'model.pt')
    nodes = nodes.drop(columns='y')
    expected = clf.predict_frame(from_pandas(nodes, edges))['old']

    for name in (lambda i: f'user {i}', lambda i: 2**60 + i):
        rows = rng.permutation([*range(200), *rng.choice(range(200, 700), 30, replace=False)])
        later = nodes.iloc[rows, rng.permutation(nodes.shape[1])].rename(index=name)
        found = clf.predict_frame(from_pandas(later, edges.sample(frac=1).map(name)))
        assert found['old'].tolist() == pytest.approx(expected[rows].tolist(), abs=1e-5)
    for size in (1, 1, 1, 3, 10):
        rows = rng.choice(range(200, 700), size, replace=False)
        batch = pd.DataFrame(nodes.iloc[rows].to_dict('list'))  # Without the declared types.
        found = clf.predict_frame(from_pandas(batch, NO_EDGES))
        assert found['old'].tolist() == pytest.approx(expected[rows].tolist(), abs=1e-5)


def scaled(encoder, nodes):
    x = encoder(from_pandas(nodes, NO_EDGES)).grid_x.to_dense()
    return pd.DataFrame(x.numpy(), columns=encoder.columns.names())


def test_tokens_by_hand():
    nodes = pd.DataFrame({'tags': [['a', 'b'], ['b', 'a', 'a'], ['b', 'once'], [], None]})
    encoder = GridEncoder(scaling='none').fit(from_pandas(nodes, NO_EDGES))
    found = scaled(encoder, nodes)
    assert found['tags has a'].tolist() == pytest.approx([0.5**0.5, 0.5**0.5, 0, 0, 0])
    assert found['tags has b'].tolist() == pytest.approx([0.5**0.5, 0.5**0.5, 1, 0, 0])
    assert 'tags has once' not in found


def test_only_the_commonest_tokens_are_kept(monkeypatch):
    monkeypatch.setattr('pyg_node2grids.features.tokens.MAX_TOKENS', 2)
    nodes = pd.DataFrame({'town': [f't{i}' for i in [*range(300), *range(300), 7, 9]]})
    encoder = GridEncoder().fit(from_pandas(nodes, NO_EDGES))
    assert encoder.columns.names()[1:] == ['town=t7', 'town=t9']


@pytest.mark.parametrize('is_alone', [True, False])
@pytest.mark.parametrize(
    'column',
    [
        lambda rng, y: [' '.join([*rng.choice(WORDS, 4), ('Bad!', 'good')[label]]) for label in y],
        lambda rng, y: [[*rng.choice(WORDS, 2), label] for label in y],
        lambda rng, y: [f'town {i}' for i in 2 * rng.integers(110, size=len(y)) + y],
    ],
    ids=['text', 'tags', 'large category'],
)
def test_the_label_is_learned_from(column, is_alone):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=2000)
    nodes = pd.DataFrame({'v': column(rng, y), 'y': y})
    if not is_alone:
        nodes['year'] = rng.integers(1990, 2020, 2000)
    data = split_nodes(from_pandas(nodes, NO_EDGES, y='y'), seed=0)
    assert classifier(epochs=20, k=2).fit(data).score(data, 'test_mask') > 0.95


@pytest.mark.parametrize(
    'options', [{'inductive': True}, {'net': 'paper'}, {'scaling': 'standard'}]
)
def test_every_entry_point_reads_tokens(options):
    rng = np.random.default_rng(0)
    nodes = table_of_all_kinds(rng, 700)
    edges = pd.DataFrame(rng.integers(700, size=(900, 2)), columns=['source', 'target'])
    data = split_nodes(from_pandas(nodes, edges, y='y'), seed=0)
    clf = classifier(**options).fit(data)
    expected = clf.predict_proba(data)
    assert_close(clf.predict_proba(data, [5]), expected[[5]])
    assert_close(clf.model(clf.transform(data).grid).softmax(1), expected)
    assert_close(clf.model(clf.encoder(data)).softmax(1), expected)
    assert_close(clf.predict_proba([data, data])[700:], expected)
    assert_close(pickle.loads(pickle.dumps(clf)).predict_proba(data), expected)
    explanation = clf.explain(data, 5)
    effects = dict(zip(explanation.feature_names, explanation.node_mask[5], strict=True))
    assert effects[f'note has {nodes["note"][5].split()[0]}'] != 0
    bound = clf.bind(data).fit(np.arange(700), nodes['y'])
    assert bound.estimator_.encoder.columns.names()[-1] == 'tags has word8'


def test_a_category_that_has_grown_is_read_as_in_training():
    nodes = pd.DataFrame({'age': np.arange(600.0), 'plan': ['a', 'b', None] * 200})
    encoder = GridEncoder().fit(from_pandas(nodes, NO_EDGES))
    later = pd.concat([nodes, pd.DataFrame({'age': 1.0, 'plan': [f'p{i}' for i in range(300)]})])
    found = scaled(encoder, later.reset_index(drop=True))[:600]
    pd.testing.assert_frame_equal(found, scaled(encoder, nodes))
    with pytest.raises(
        ValueError, match="'plan' held categories in training, but now holds numbers"
    ):
        scaled(encoder, nodes.assign(plan=1))


def test_a_category_counts_as_one_column():
    nodes = pd.DataFrame({'year': [2000, 2002] * 20, 'town': [f't{i}' for i in range(40)]})
    found = scaled(GridEncoder().fit(from_pandas(nodes, NO_EDGES)), nodes)
    assert found.var(ddof=0).sum() == pytest.approx(1)
    assert found['year'].var(ddof=0) == pytest.approx(1 / (1 + CATEGORY_SCALE**2 * 39 / 40))


def test_a_year_beside_dummies_is_no_bag_of_words():
    data = small_task()
    dummies = torch.eye(12)[torch.randint(12, (300, 8))].flatten(1)
    data.x = torch.cat([torch.randint(1990, 2020, (300, 1)), dummies], 1)
    year = GridEncoder().fit(data)(data).grid_x[:, 0]
    assert_close(year.std(correction=0), torch.tensor(97**-0.5))


def test_a_heavy_column_gets_its_rank():
    data = small_task()
    assert GridEncoder().fit(data).channels['center'].features == 10
    data.x[:, 2] = torch.linspace(-3, 3, 300).exp() ** 3
    encoder = GridEncoder().fit(data)
    assert encoder.columns.names()[10:] == ['rank of x[2]']
    expected = torch.special.ndtri((torch.arange(300) + 0.5) / 300)
    assert (encoder(data).grid_x[:, 10] * 11**0.5 - expected).abs().mean() < 0.02


@pytest.mark.parametrize('size', [100, 50_000])
def test_a_wild_value_is_a_gap(size):
    clean = pd.DataFrame({'a': np.linspace(-1, 1, size)})
    nodes = clean.mask(clean.index.to_series() % 9 == 0, axis=0)
    nodes.loc[7, 'a'] = 1e9
    found = scaled(GridEncoder().fit(from_pandas(nodes, NO_EDGES)), nodes)
    is_plain = nodes['a'] <= 1
    assert found['a'][is_plain].corr(clean['a']) == pytest.approx(1)
    assert abs(found['a'][7]) < 0.1 < found['a'].std()
    assert found['a is wild'][7] > 0 > found['a is wild'][is_plain].max()
