"""Predictions from a `NeighborTable`, beside those on the whole graph."""

import pytest
import torch
from helpers import classifier, small_task
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.utils import coalesce

from pyg_node2grids import NeighborTable
from pyg_node2grids.datasets import simulated_graph

pytestmark = pytest.mark.filterwarnings('error:The table lacks', 'error:.*edge_weight')


def without_edges(data):
    return Data(x=data.x, y=data.y, train_mask=data.train_mask)


@pytest.mark.parametrize('has_weights', [False, True])
@pytest.mark.parametrize('net', ['context', 'mean'])
def test_after_any_updates_a_table_predicts_as_the_whole_graph(net, has_weights):
    torch.manual_seed(0)
    data = simulated_graph(500, num_features=10, num_train=250)
    spokes = torch.stack([torch.zeros(400, dtype=torch.long), torch.arange(100, 500)])
    data.edge_index = torch.cat([data.edge_index, spokes, spokes.flip(0), spokes[:, :9]], dim=1)

    def draw(count):
        return (torch.rand(count) * 9 - 1).relu() ** 2 if has_weights else None  # Some are 0.

    data.edge_weight = draw(data.num_edges)
    clf = classifier(net=net).fit(data)
    table = NeighborTable(data.edge_index, 6, 500, edge_weight=data.edge_weight)
    for step in range(4):
        edges = data.edge_index
        new = torch.cat([(torch.rand(2, 40) ** 3 * 500).long(), edges[:, -5:]], dim=1)
        gone = edges[:, (torch.rand(edges.size(1)) < 0.03) | (edges == 7 + step).any(0)]
        stays = ~torch.isin(edges[0] << 32 | edges[1], gone[0] << 32 | gone[1])
        more = draw(45)
        table.remove_edges(gone)
        table.add_edges(new, edge_weight=more)
        data.edge_index = torch.cat([edges[:, stays], new], dim=1)
        if has_weights:
            data.edge_weight = torch.cat([data.edge_weight[stays], more])

        expected = clf.predict_proba(data)
        assert_close(clf.predict_proba(data, table=table), expected)
        for nodes in ([0], [7 + step, 100, 100], []):
            assert_close(
                clf.predict_proba(without_edges(data), nodes, table=table), expected[nodes]
            )


def test_equal_weights_are_none_until_a_weighted_model_reads_their_sums():
    data = small_task()
    data.edge_index = torch.cat([data.edge_index, data.edge_index[:, :200]], dim=1)
    ones = torch.ones(data.num_edges)
    table = NeighborTable(data.edge_index, 6, 300, edge_weight=ones)
    clf = classifier(net='mean').fit(data)
    assert_close(clf.predict_proba(data, table=table), clf.predict_proba(data))

    data.edge_weight = torch.rand(data.num_edges)
    clf = classifier().fit(data)
    data.edge_index, data.edge_weight = coalesce(data.edge_index, ones)
    assert data.edge_weight.max() > 1
    assert_close(clf.predict_proba(data, table=table), clf.predict_proba(data))


def test_weights_on_one_side_only_are_named():
    data, weight = small_task(), torch.rand(small_task().num_edges)
    plain = NeighborTable(data.edge_index, 6, 300)
    weighted = NeighborTable(data.edge_index, 6, 300, edge_weight=weight)
    clf = classifier(epochs=1, rank='degree').fit(data)
    with pytest.warns(UserWarning, match='weights are ignored, as neighbours are ranked by degree'):
        assert_close(clf.predict_proba(data, table=weighted), clf.predict_proba(data))
    data.edge_weight = weight
    clf = classifier(epochs=1).fit(data)
    with pytest.raises(ValueError, match=r"trained with 'edge_weight'.*the table"):
        clf.predict(without_edges(data), table=plain)


def test_a_stale_table_is_named(monkeypatch):
    data = small_task().coalesce()
    data.edge_index = data.edge_index[:, (data.edge_index[0] != data.edge_index[1])]
    data.edge_weight = torch.rand(data.num_edges)
    clf = classifier(epochs=1).fit(data)
    table = NeighborTable(data.edge_index, 6, 300, edge_weight=data.edge_weight)
    edge = data.edge_index[:, :1]
    named = f"1 of the graph's edges, such as {int(edge[0])} -> {int(edge[1])}"
    clf.predict(data, [3], table=table)

    table.remove_edges(edge)
    with pytest.raises(ValueError, match=f'lacks {named}'):
        clf.predict(data, [3], table=table)
    clf.predict(without_edges(data), [3], table=table)
    table.add_edges(edge, edge_weight=data.edge_weight[:1])
    clf.predict(data, [3], table=table)

    with monkeypatch.context() as patch:  # An unchanged graph is not compared again.
        patch.delattr(NeighborTable, '_difference')
        clf.predict(data, [4], table=table)
    data.edge_weight[0] += 1
    with pytest.raises(ValueError, match=f'lacks the weights of {named}'):
        clf.transform(data, nodes=[3], table=table)


def test_each_misfit_of_a_table_is_named():
    data = small_task()
    with pytest.raises(ValueError, match='more nodes than the 300 of the graph'):
        classifier(epochs=1).fit(data).predict(data, table=NeighborTable(data.edge_index, 6, 301))
    clf = classifier(epochs=1, second_hop=False, rank='degree').fit(data)
    with pytest.raises(ValueError, match="needs 'second_hop=True'"):
        clf.predict(data, table=NeighborTable(data.edge_index, 6, 300))


def test_a_table_may_have_more_slots_than_the_model():
    data = small_task(avg_degree=4)
    clf = classifier(net='context').fit(data)
    table = NeighborTable(data.edge_index, 16, data.num_nodes)
    assert_close(clf.predict_proba(data, table=table), clf.predict_proba(data))
