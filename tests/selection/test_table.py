import copy
import gc
import pickle
import random
import tracemalloc

import pytest
import torch
from helpers import oracle

from pyg_node2grids import NeighborTable
from pyg_node2grids.graph.edges import as_edges
from pyg_node2grids.selection.adjacency import Adjacency
from pyg_node2grids.selection.live_graph import LiveGraph
from pyg_node2grids.selection.topology import PlainRows, WeightedRows


def without(edges, gone):
    """Which of `edges` stay."""
    return ~torch.isin(edges[0] << 32 | edges[1], gone[0] << 32 | gone[1])


def assert_same_rows(found, edges, n, weight, limit):
    fresh, nodes = Adjacency(as_edges(edges, n, weight=weight)), torch.arange(n).repeat(2)
    assert torch.equal(found.degree, fresh.degree)
    for ours, theirs in zip(found.rows(nodes, limit), fresh.rows(nodes, limit), strict=True):
        assert ours is theirs is None or torch.equal(ours, theirs)


@pytest.mark.parametrize('seed', range(60))
def test_equals_a_fresh_selection(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    n, k, skew = rng.randint(0, 40), rng.randint(1, 8), rng.choice([1, 2, 4])  # 4 makes hubs.

    def draw(most):
        edges = (torch.rand(2, rng.randint(0, most)) ** skew * n).long()
        return edges, torch.randint(4, edges.shape[1:]) / 2 if seed % 2 else None

    edges, weight = draw(rng.choice([3, 12]) * n)
    table = NeighborTable(edges, k, n, edge_weight=weight)
    for _ in range(25):
        before = table.neighbors
        if n == 0 or rng.random() < 0.5:
            n += rng.choice([0, 0, 1, 3])
            new, more = draw(min(n, 12))
            changed = table.add_edges(new, n, edge_weight=more)
            edges = torch.cat([edges, new], dim=1)
            weight = None if more is None else torch.cat([weight, more])
        else:
            gone = edges[:, torch.randperm(edges.size(1))[: rng.choice([1, 2, 6])]]
            if rng.random() < 0.2:  # A node loses all its edges.
                gone = edges[:, (edges == rng.randrange(n)).any(0)]
            changed = table.remove_edges(gone)
            weight = None if weight is None else weight[without(edges, gone)]
            edges = edges[:, without(edges, gone)]
        if rng.random() < 0.05:
            table = pickle.loads(pickle.dumps(table))

        after = oracle(edges, k, n)
        assert torch.equal(table.neighbors, after)
        differs = (after[: len(before)] != before).any(1).nonzero().view(-1).tolist()
        assert changed.tolist() == differs + list(range(len(before), n))
        assert_same_rows(PlainRows(table._graph), edges, n, None, k)
        if weight is not None:
            assert_same_rows(WeightedRows(table._graph), edges, n, weight, k)


def test_grows_to_the_largest_id(device):
    table = NeighborTable(torch.tensor([[0], [1]], device=device), 2)
    assert table.add_edges(torch.tensor([[1], [3]])).tolist() == [2, 3]
    assert table[[3, 0]].tolist() == [[1, 0], [-1, -1]]
    assert table.neighbors.device.type == device
    assert torch.equal(pickle.loads(pickle.dumps(table)).neighbors, table.neighbors)


def content(table):
    found = table._content() | {'neighbors': table.neighbors}
    return {key: v.tolist() if torch.is_tensor(v) else v for key, v in found.items()}


def test_weights_add_up_and_an_edge_without_one_weighs_one(tmp_path):
    table = NeighborTable([[0, 1, 1], [1, 2, 2]], 2)
    table.add_edges([[0, 2, 2, 2], [1, 0, 0, 2]], edge_weight=[0.5, 2, 3, 9])
    table.add_edges([[2], [0]])
    table.save(tmp_path / 'table.pt')
    table = NeighborTable.load(tmp_path / 'table.pt')
    assert content(table)['weights'] == [1.5, 2, 6]
    table.remove_edges([[2, 2, 1], [0, 0, 1]])  # Twice is once, and a loop is ignored.
    table.add_edges([[2], [0]], edge_weight=[0.25])
    assert content(table)['weights'] == [1.5, 2, 0.25]


def test_the_values_of_a_matrix_are_weights():
    matrix = torch.tensor([[0, 2.0], [3, 0]])
    assert content(NeighborTable(matrix.to_sparse(), 2))['weights'] == [3, 2]
    with pytest.raises(ValueError, match='at least 0'):
        NeighborTable(-matrix.to_sparse(), 2)


def test_a_rejected_update_changes_nothing():
    table, new = NeighborTable([[0, 1], [1, 2]], 2), torch.tensor([[0, 4, 2], [1, 0, 3]])
    before = content(table)
    for bad, num_nodes in [(new.float(), None), (-new, None), (new.t(), None), (new[:, :0], 2)]:
        with pytest.raises(ValueError, match=r'edge_index|num_nodes'):
            table.add_edges(bad, num_nodes)
    for weight in ([1, 2], [1, -1, 1], [1, torch.nan, 1], [1, torch.inf, 1]):
        with pytest.raises(ValueError, match="'edge_weight' must"):
            table.add_edges(new, edge_weight=weight)
    with pytest.raises(ValueError, match='lacks 2 of the edges to remove, such as 2 -> 3, 4 -> 0'):
        table.remove_edges(new)
    assert content(table) == before


def test_a_huge_id_is_refused_before_anything_is_allocated():
    table = NeighborTable([[0], [1]], 4096)
    tracemalloc.start()
    try:
        with pytest.raises(MemoryError, match='without gaps'):
            table.add_edges([[0], [2**28]])
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    assert table.num_nodes == 2


@pytest.mark.parametrize('removes', [False, True])
def test_an_update_can_be_interrupted_at_any_write(removes, monkeypatch):
    edges, weight = torch.randint(20, (2, 90)), torch.randint(3, (90,))
    new = torch.cat([edges[:, :4], torch.randint(25, (2, 10))], dim=1)
    table = NeighborTable(edges, 4, 20, edge_weight=weight)

    def update(table):
        if removes:
            return table.remove_edges(edges[:, :6])
        return table.add_edges(new, 25, edge_weight=torch.arange(14))

    def write(*args):
        real(*args)
        if next(countdown, None) is None:
            raise KeyboardInterrupt

    before, real, expected = content(table), LiveGraph._write, copy.deepcopy(table)
    update(expected)
    monkeypatch.setattr(LiveGraph, '_write', write)
    for writes in range(100):
        countdown = iter(range(writes))
        try:
            update(table)
            break
        except KeyboardInterrupt:
            assert content(table) == before
    assert writes > 5 and content(table) == content(expected)
    for name in ('first', 'degree', 'census', 'num_zeros'):
        assert (getattr(table._graph, name) == getattr(expected._graph, name)).all()


def test_memory_does_not_grow_while_edges_come_and_go():
    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    batches = torch.randperm(500 * 500)[: 200 * 330].view(330, 200)
    batches = [torch.stack([batch // 500, batch % 500]) for batch in batches]
    NeighborTable(batches[0], 8).remove_edges(batches[0])  # Loads the compiled loops.
    tracemalloc.start()
    try:
        table = NeighborTable(torch.cat(batches[:30], 1), 8, 500, edge_weight=torch.rand(6000))
        at_first = held()
        for old, new in zip(batches, batches[30:], strict=False):  # Ten times all the edges.
            table.add_edges(new, edge_weight=torch.rand(200))
            table.remove_edges(old)
        assert held() < 1.5 * at_first
    finally:
        tracemalloc.stop()
