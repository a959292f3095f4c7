"""Labels are input, so each way in which one could reach the wrong place has a test."""

import copy

import pytest
import torch
from helpers import classifier, regressor, small_task
from torch.testing import assert_close
from torch_geometric.data import Data

from pyg_node2grids import NeighborTable, files
from pyg_node2grids.datasets import simulated_graph

EXACT = {'atol': 0, 'rtol': 0}


def changed(data, **values):
    return copy.copy(data).update(values)


def test_no_label_outside_train_mask_reaches_a_prediction(kind):
    data = small_task()
    clf = classifier(**kind).fit(data)
    for junk in ((data.y + 1) % 3, -1, 99.5):
        other = changed(data, y=torch.where(data.train_mask, data.y, junk))
        assert_close(clf.predict_proba(other), clf.predict_proba(data), **EXACT)


@pytest.mark.parametrize('task', ['classes', 'labels', 'values'])
@pytest.mark.parametrize('ranking', ['degree', 'walk', 'weighted walk'])
def test_a_nodes_own_label_never_reaches_it(task, ranking):
    data = small_task()
    hub, loops = int(data.train_mask.nonzero()[0]), torch.arange(300).repeat(2, 1)
    spokes = torch.stack([torch.full((300,), hub), torch.arange(300)])
    parts = [data.edge_index, data.edge_index[:, ::3], loops, spokes, spokes.flip(0)]
    data.edge_index = torch.cat([*parts, torch.randint(300, (2, 300))], dim=1)
    if ranking == 'weighted walk':
        data.edge_weight = torch.rand(data.num_edges)
    data.y = {
        'classes': data.y,
        'labels': (data.x[:, :3] > 0).long(),
        'values': data.x[:, 0].exp(),
    }[task]
    estimator = (regressor if task == 'values' else classifier)(rank=ranking.split()[-1]).fit(data)
    assert estimator.settings['use_labels']

    before = estimator.transform(data).grid
    for node in data.train_mask.nonzero().view(-1)[:6].tolist():
        y = data.y.clone()
        y[node] = (y[node] + 1) % (2 if task == 'labels' else 3)
        other = changed(data, y=y)
        after = estimator.transform(other).grid
        assert_close(after[node], before[node], **EXACT)
        assert not torch.equal(after, before)
        assert_close(estimator.embed(other, [node]), estimator.embed(data, [node]), **EXACT)


@pytest.mark.parametrize('rank', ['degree', 'walk'])
def test_random_labels_give_chance(rank):
    data = simulated_graph(3000, num_features=5, num_train=1500, avg_degree=3)
    data.y, data.val_mask = torch.randint(2, (3000,)), ~data.train_mask
    del data.test_mask
    history = classifier(epochs=15, rank=rank).fit(data).history
    assert max(entry['val_score'] for entry in history) < 0.54
    assert history[-1]['loss'] > 0.55  # A label that leaked would be learned at once.


@pytest.mark.parametrize('is_bag', [False, True])
def test_inductive_reads_nothing_of_held_out_nodes(kind, is_bag):
    data = small_task(num_features=80, avg_degree=20)
    data.x = (data.x > 1.9).float() if is_bag else data.x
    del data.val_mask
    held = (~data.train_mask).nonzero().view(-1)
    more = torch.stack([held[torch.randint(len(held), (900,))], torch.randint(300, (900,))])
    other = changed(
        data,
        x=torch.where(data.train_mask[:, None], data.x, 1e3 * torch.randn(300, 80)),
        y=torch.where(data.train_mask, data.y, 7),
        edge_index=torch.cat([data.edge_index, more, more.flip(0)], dim=1),
    )
    fits = [classifier(inductive=True, **kind).fit(graph) for graph in (data, other)]
    assert_close(*(clf.predict_proba(data) for clf in fits), **EXACT)


def test_a_saved_model_holds_nothing_that_grows_with_the_labels(tmp_path):
    sizes = []
    for count in (1200, 6000):
        data = simulated_graph(count, num_features=10, num_train=count // 2)
        classifier().fit(data).save(tmp_path / 'model.pt')
        saved = files.read(tmp_path / 'model.pt', 'model')
        # Validation chooses which linear maps are kept. Each has a row for each of its inputs.
        assert all(len(values) < 30 for values in saved.pop('mix')[1].values())
        leaves = torch.utils._pytree.tree_leaves(saved)
        sizes.append([getattr(leaf, 'shape', ()) for leaf in leaves])
    assert sizes[0] == sizes[1]


def test_new_labels_help_without_retraining_and_none_do_no_harm():
    data = simulated_graph(3000, num_features=5, num_train=600, homophily=0.75, avg_degree=6)
    data.x = 0.15 * data.x + torch.randn(3000, 5)
    data.test_mask[1500:] = False
    clf, blind = (classifier(epochs=40, use_labels=use).fit(data) for use in (True, False))

    def accuracy(model, nodes, **values):
        graph = Data(x=data.x, edge_index=data.edge_index, **values)
        return float((model.predict(graph) == data.y)[nodes].float().mean())

    assert accuracy(clf, ~data.train_mask) > accuracy(blind, ~data.train_mask) - 0.03
    test = data.test_mask
    some, more = (accuracy(clf, test, y=data.y, train_mask=m) for m in (data.train_mask, ~test))
    assert accuracy(clf, test) == accuracy(clf, test, y=data.y) < some - 0.1 < more - 0.13


def test_with_a_table_only_nearby_labels_and_rows_are_read():
    data = small_task(avg_degree=2)
    clf, table = classifier().fit(data), NeighborTable(data.edge_index, 6, 300)
    near = torch.zeros(300, dtype=torch.bool).index_fill(0, torch.tensor([5]), True)
    for _ in range(2):
        near[data.edge_index[0, near[data.edge_index[1]]]] = True
    x, y = data.x.masked_fill(~near[:, None], torch.nan), torch.where(near, data.y, 0.5)
    found = clf.predict_proba(Data(x=x, y=y, train_mask=data.train_mask), [5], table=table)
    assert_close(found, clf.predict_proba(data, [5]))
