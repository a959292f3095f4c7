"""Ids are never taken for rows without a word, and what has ids of its own is aligned."""

import numpy as np
import pytest
import torch
from helpers import classifier, small_task
from sklearn.model_selection import cross_val_score
from torch.testing import assert_close
from torch_geometric.transforms import VirtualNode

from pyg_node2grids import GridLoader, from_pandas, split_nodes

pd = pytest.importorskip('pandas')
pytestmark = pytest.mark.filterwarnings('error::UserWarning:pyg_node2grids')
SHUFFLED = np.random.default_rng(0).permutation(300)
NAMES = pd.Index([f'u{i}' for i in SHUFFLED])
PAIRS = pd.MultiIndex.from_arrays([SHUFFLED // 10, SHUFFLED % 10])


def tables(ids):
    data = small_task()
    nodes = pd.DataFrame(data.x.numpy(), ids).add_prefix('f').assign(y=data.y.numpy())
    source, target = (list(nodes.index[ends]) for ends in data.edge_index.numpy())
    return nodes, pd.DataFrame({'source': source, 'target': target})


def graph(ids):
    return split_nodes(from_pandas(*tables(ids), y='y'), seed=0)


@pytest.fixture(scope='module')
def clf():
    return classifier(epochs=10).fit(graph(NAMES))


@pytest.mark.parametrize('form', [list, np.array, pd.Series])
def test_integers_that_may_be_rows_or_ids_are_refused(clf, form):
    data = graph(SHUFFLED)
    with pytest.raises(ValueError, match=f'row of that with the id {SHUFFLED[7]}.*pandas.Index'):
        clf.predict(data, form([7, 9]))
    rows = torch.tensor([7, 9])
    assert clf.predict_frame(data, rows).index.tolist() == SHUFFLED[[7, 9]].tolist()
    assert clf.predict_frame(data, pd.Index([7, 9])).index.tolist() == [7, 9]
    assert clf.predict_frame(graph(range(300)), form([7, 9])).index.tolist() == [7, 9]
    with pytest.raises(ValueError, match=r'pandas\.Index'):
        clf.predict(graph(SHUFFLED + 1000), form([1007]))


def test_explain_takes_ids(clf):
    data = graph(SHUFFLED)
    with pytest.raises(ValueError, match=r'pandas\.Index'):
        clf.explain(data, 7)
    assert clf.explain(data, torch.tensor(7)).index == 7
    assert clf.explain(data, pd.Index([SHUFFLED[5]])).index == 5
    assert clf.explain(graph(PAIRS), PAIRS[5]).index == 5
    assert clf.predict_frame(graph(PAIRS), [PAIRS[5], PAIRS[2]]).index.equals(PAIRS[[5, 2]])


def test_ids_in_several_graphs(clf):
    graphs = [graph(SHUFFLED), graph(SHUFFLED + 300)]
    found = clf.predict_proba(graphs, pd.Index([307]))
    assert_close(found, clf.predict_proba(graphs[0], pd.Index([7])))
    with pytest.raises(ValueError, match='the graphs share some'):
        clf.predict(graphs[:1] * 2, pd.Index([7]))


@pytest.mark.parametrize('ids', [pd.Index(SHUFFLED), NAMES.astype(object), PAIRS])
def test_a_bound_estimator_takes_an_index(ids):
    y = small_task().y.numpy()
    by_row = classifier().bind(graph(range(300)))
    expected = cross_val_score(by_row, np.arange(300), y, cv=2, scoring='neg_log_loss')
    found = cross_val_score(classifier().bind(graph(ids)), ids, y, cv=2, scoring='neg_log_loss')
    assert found.tolist() == expected.tolist()


@pytest.mark.parametrize('ids', [pd.Index(SHUFFLED, name='id'), NAMES])
def test_a_series_is_aligned_by_id(clf, ids):
    data = graph(ids)
    other = data.clone()
    for key in ('y', 'train_mask', 'val_mask'):
        other[key] = pd.Series(data[key].numpy(), ids).sort_index()
    other.y = other.y[other.train_mask | other.val_mask]  # The other ids have no label.
    assert_close(classifier(epochs=10).fit(other).predict_proba(other), clf.predict_proba(data))
    assert clf.predict_frame(data, other.val_mask).index.equals(ids[data.val_mask.numpy()])
    (batch,) = GridLoader(clf.encoder(other), 300, input_nodes='val_mask')
    assert batch.y.tolist() == data.y[data.val_mask].tolist()


def test_a_series_without_ids_is_in_the_order_of_the_rows(clf):
    data = graph(NAMES)
    expected = clf.score(data)
    data.y = pd.Series(data.y.numpy())
    assert clf.score(data) == expected
    data = graph(SHUFFLED).update({'y': data.y})
    with pytest.raises(ValueError, match=r'another order.*to_numpy'):
        clf.score(data)


def test_ids_left_in_a_column():
    nodes, edges = tables(pd.Index(SHUFFLED, name='user'))
    with pytest.raises(ValueError, match=r"set_index\('user'\)"):
        from_pandas(nodes.reset_index(), edges)
    from_pandas(nodes.assign(place=np.arange(300)), edges)


@pytest.mark.parametrize('dtype', ['UInt64', 'uint64', object, 'category'])
def test_large_ids_match_exactly(dtype):
    nodes, edges = tables(2**60 + SHUFFLED)
    expected = graph(SHUFFLED).edge_index
    assert torch.equal(
        from_pandas(nodes, edges.astype('uint64').astype(dtype)).edge_index, expected
    )
    with pytest.raises(ValueError, match=r"'source' are floats.*Int64"):
        from_pandas(nodes, edges.astype(float))


def test_an_added_node_has_no_id(clf):
    data = VirtualNode()(graph(NAMES).subgraph(torch.arange(1, 300)))
    index = clf.predict_frame(data).index
    assert index[:-1].tolist() == NAMES[1:].tolist() and pd.isna(index[-1])
    with pytest.raises(ValueError, match='unknown ids'):
        clf.predict(data, NAMES[:1])


def test_a_users_own_list_of_names_is_left_alone():
    data = small_task()
    expected = classifier(epochs=10).fit(data).predict_frame(data, [3])
    data.node_names = list(NAMES)
    assert classifier(epochs=10).fit(data).predict_frame(data, [3]).equals(expected)
