"""Directions, edge types, edge features and node types on a `Data`."""

import copy

import pytest
import torch
from helpers import classifier
from sklearn.linear_model import LogisticRegression
from torch_geometric.data import Data
from torch_geometric.utils import scatter
from typed_helpers import assert_equal

from pyg_node2grids import GridDataset, NeighborTable, split_nodes

KINDS = ['direction', 'edge_type', 'edge_attr', 'node_type']


def told_by(kind, n=1500):
    """A graph whose classes follow from two sums that only `kind` tells apart, and those sums.

    For directions, they are multiples of the two means.
    """
    data = Data(x=torch.randn(n, 3), edge_index=torch.randint(n, (2, 6 * n)))
    source, target = data.edge_index
    share = torch.randint(2, (6 * n,)).float()
    if kind == 'edge_type':
        data.edge_type = share.long()
    elif kind == 'edge_attr':
        share = torch.rand(6 * n)
        data.edge_attr = torch.stack([torch.randn(6 * n), 2 * share - 1], 1)
    elif kind == 'node_type':
        data.node_type = torch.randint(2, (n,))
        share = data.node_type[source].float()
    sums = [scatter(data.x[source, 0] * w, target, dim_size=n) for w in (share, 1 - share)]
    if kind == 'direction':
        ends = data.edge_index, data.edge_index.flip(0)
        sums = [6 * scatter(data.x[a, 0], b, dim_size=n, reduce='mean') for a, b in ends]
    data.y = (sums[0] - sums[1] + 0.5 * torch.randn(n) > 0).long()
    return split_nodes(data, seed=0), torch.stack(sums, 1)


@pytest.mark.parametrize('kind', KINDS)
def test_is_near_a_logistic_regression_on_the_right_sums(kind):
    data, sums = told_by(kind)
    train, test = data.train_mask, data.test_mask
    best = LogisticRegression().fit(sums[train], data.y[train]).score(sums[test], data.y[test])
    assert classifier(epochs=40, k=16).fit(data).score(data, test) > best - 0.03
    blind = classifier(epochs=10, flow='source_to_target', use_edge_attr=False, use_edge_type=False)
    assert blind.fit(data).score(data, test) < best - 0.15


@pytest.mark.parametrize('kind', KINDS[1:])
def test_released_ways_to_predict_still_run(kind):
    data, _ = told_by(kind, 200)
    clf = classifier().fit(data)
    expected = clf.predict_proba(data)
    t = clf.transform(data)
    light = clf.transform(data, materialize=False)
    inputs = [
        (t.grid,),
        (light,),
        (clf.encoder(data),),
        (GridDataset(light).__getitems__(range(200))[0].grid,),
    ]
    for arguments in inputs:
        torch.testing.assert_close(clf.model(*arguments).softmax(1), expected)
    exported = torch.export.export(clf.model, (t.grid,)).module()
    torch.testing.assert_close(exported(t.grid).softmax(1), expected)

    with pytest.raises(ValueError, match="'NeighborTable' has no types, times or 'edge_attr'"):
        clf.predict(data, [3], table=NeighborTable(data.edge_index, 6, 200))
    del data[kind]
    with pytest.raises(ValueError, match=f'{kind}.*lacks them'):
        clf.predict(data)


def test_attributes_that_tell_nothing_change_nothing():
    data, _ = told_by('direction', 200)
    expected = classifier().fit(data).predict_proba(data)
    constant = copy.copy(data).update(
        {'edge_attr': torch.ones(1200, 2), 'edge_type': torch.zeros(1200)}
    )
    assert_equal(classifier().fit(constant).predict_proba(constant), expected)
    data.edge_attr = torch.randn(7, 2)
    with pytest.raises(ValueError, match="'edge_attr' has 7 rows, but needs 1200"):
        classifier().fit(data)


def test_attributes_can_be_left_unread():
    data, _ = told_by('edge_attr', 200)
    assert list(classifier(use_edge_attr=False).fit(data).encoder.channels) == [
        'center',
        'slots',
        'labels',
        'summaries',
    ]


def test_with_few_labels_both_nets_train_beside_edge_features():
    data, _ = told_by('edge_attr', 600)
    data.train_mask[20:] = False
    clf = classifier(flow='source_to_target').fit(data)
    assert [member.settings.net for member in clf._fitted.members] == ['context', 'mean']


def test_rare_edge_types_share_a_relation():
    data, _ = told_by('edge_type', 200)
    data.edge_type = torch.arange(1200) % 40
    names = classifier(epochs=1, flow='source_to_target').fit(data).encoder.sources[-1].relations
    assert len(names) == 16 and names[-1].edge_types == tuple(range(15, 40))


def test_attributes_that_no_longer_fit_stop_a_prediction():
    data, _ = told_by('edge_type', 200)
    clf = classifier().fit(data)
    data.edge_type[0] = 7
    with pytest.raises(ValueError, match=r"'edge_type' \[7\]"):
        clf.predict(data)
    data.edge_index = data.edge_index[:, 1:]
    with pytest.raises(ValueError, match='1200 rows, but needs 1199'):
        clf.predict(data)
    del data.edge_type
    with pytest.raises(ValueError, match='lacks them'):
        clf.predict(data)


def test_a_bound_estimator_reads_the_attributes():
    data, _ = told_by('edge_attr')
    nodes = torch.arange(1500)[:, None]
    bound = classifier(epochs=30).bind(data).fit(nodes[:1200], data.y[:1200])
    assert bound.score(nodes[1200:], data.y[1200:]) > 0.75
