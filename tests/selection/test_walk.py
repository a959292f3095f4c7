import random

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.transforms import ToSparseTensor

from pyg_node2grids import NeighborTable, Node2GridsTransform, select_neighbors, to_grid
from pyg_node2grids.graph.edges import as_edges
from pyg_node2grids.selection import adjacency
from pyg_node2grids.selection.adjacency import Adjacency
from pyg_node2grids.selection.topology import PlainRows
from pyg_node2grids.selection.walk import STEPS, walk_slots


def dense_walk(edge_index, weight, n, width):
    """Each row's mass, by the definition. It holds if no node has more than `width` neighbours."""
    adj = torch.zeros(n, n, dtype=torch.double)
    values = torch.ones(edge_index.size(1)) if weight is None else weight
    adj.index_put_(tuple(edge_index.flip(0)), values.double(), accumulate=weight is not None)
    adj.fill_diagonal_(0)
    degree = (adj > 0).sum(1, keepdim=True)
    assert degree.max() <= width
    eye = torch.eye(n, dtype=torch.double)
    step = (eye + degree * adj / adj.sum(1, keepdim=True).clamp(min=1e-30)) / (degree + 1)
    mass = eye
    for _ in range(STEPS):
        mass = eye / 5 + 0.8 * mass @ step
        mass = mass.scatter(1, mass.argsort(dim=1, descending=True, stable=True)[:, width:], 0)
    return mass


def slots_of(edge_index, weight, n, k, backend, nodes=None):
    neighbors = Adjacency(as_edges(edge_index, n, weight=weight))
    nodes = torch.arange(n) if nodes is None else nodes
    return walk_slots(neighbors, nodes, k, backend=backend)


@pytest.mark.parametrize('backend', ['torch', 'numba'])
@pytest.mark.parametrize(('n', 'k', 'is_weighted'), [(12, 6, False), (12, 7, True), (80, 6, True)])
def test_equals_the_dense_oracle(n, k, is_weighted, backend):
    edge_index = torch.randint(n, (2, 3 * n))
    weight = torch.rand(3 * n).masked_fill(torch.arange(3 * n) < 3, 0) if is_weighted else None
    mass, slots = (
        dense_walk(edge_index, weight, n, 2 * k),
        slots_of(edge_index, weight, n, k, backend),
    )
    own = mass.diagonal().clone()
    expected = mass.fill_diagonal_(0).topk(k).values
    assert_close(
        mass.gather(1, slots.ids.clamp(min=0).long()) * (slots.ids >= 0),
        expected,
        atol=1e-6,
        rtol=0,
    )
    shares = expected / expected.sum(1, keepdim=True).clamp(min=1e-30) * (1 - own[:, None])
    assert_close(slots.weight, shares.float(), atol=1e-5, rtol=0)
    edges = {
        (u, v)
        for (u, v), w in zip(
            edge_index.t().tolist(), torch.ones(3 * n) if weight is None else weight, strict=True
        )
        if w > 0
    }
    assert slots.near.tolist() == [
        [(u, v) in edges for u in row] for v, row in enumerate(slots.ids.tolist())
    ]


def test_by_hand():
    path = torch.tensor([[1, 2, 3, 4], [0, 1, 2, 3]])
    assert select_neighbors(path, 5, rank='walk')[0].tolist() == [1, 2, 3, 4, -1]
    assert select_neighbors(path, 2, rank='walk', second_hop=False)[0].tolist() == [1, -1]
    star, weight = torch.tensor([[1, 2, 3, 0], [0, 0, 0, 0]]), torch.tensor([1.0, 9, 3, 99])
    assert select_neighbors(star, 3, rank='walk')[0].tolist() == [1, 2, 3]
    assert select_neighbors(star, 3, rank='walk', edge_weight=weight)[0].tolist() == [2, 3, 1]


@pytest.mark.parametrize('seed', range(6))
def test_back_ends_tables_and_batches_agree_beside_hubs(seed, device, monkeypatch):
    monkeypatch.setattr(adjacency, 'CHUNK_SIZE', 500)
    rng, n = random.Random(seed), 400
    torch.manual_seed(seed)
    edge_index, k = (torch.rand(2, 3000) ** rng.choice([1, 6]) * n).long(), rng.choice([1, 3, 16])
    weight = torch.rand(3000) ** 4 if seed % 2 else None
    options = {'rank': 'walk', 'edge_weight': weight}
    expected = select_neighbors(edge_index, k, n, backend='numba', **options)
    found = select_neighbors(edge_index.to(device), k, n, backend='torch', **options)
    assert torch.equal(found.cpu(), expected) and (expected != torch.arange(n)[:, None]).all()
    shifted = select_neighbors(edge_index + 7, k, n + 7, nodes=[9, 7], **options)
    assert torch.equal(torch.where(shifted < 0, -1, shifted - 7), expected[[2, 0]])
    if weight is None:
        table = NeighborTable(edge_index[:, :2000], 2, n)
        for part in edge_index[:, 2000:].split([900, 90, 10], dim=1):
            table.add_edges(part)
        assert torch.equal(walk_slots(PlainRows(table._graph), torch.arange(n), k).ids, expected)


def test_sorting_in_threads(monkeypatch):
    monkeypatch.setattr(adjacency, 'CHUNK_SIZE', 10)
    monkeypatch.setattr(torch, 'get_num_threads', lambda: 5)
    keys = torch.randint(-1, 50, (1001,))
    assert adjacency.sort(keys.clone()).tolist() == sorted(keys.tolist())


def test_a_hubs_sample_does_not_follow_the_ids():
    star = torch.stack([torch.arange(1, 10_001), torch.zeros(10_000, dtype=torch.long)])
    sample = Adjacency(as_edges(star)).rows(torch.tensor([0])).col
    assert len(sample.unique()) == 256 and (sample > 5000).sum() == pytest.approx(128, abs=10)


def test_the_transform_reads_weights_and_says_so():
    edge_index = torch.randint(30, (2, 90)).unique(dim=1)
    data = Data(
        x=torch.randn(30, 2), edge_index=edge_index, edge_weight=torch.rand(edge_index.size(1))
    )
    table = select_neighbors(edge_index, 4, 30, rank='walk', edge_weight=data.edge_weight)
    transform = Node2GridsTransform(4, rank='walk')
    for graph in (data, ToSparseTensor(layout=torch.sparse_csr)(data)):
        assert_close(transform(graph).grid, to_grid(data.x, table))
        with pytest.warns(UserWarning, match="rank='walk'"):
            Node2GridsTransform(4)(graph)
    assert "rank='walk'" in repr(transform) and 'rank' not in repr(Node2GridsTransform())


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'edge_weight': [1.0, -1.0]}, 'at least 0.*edge 1'),
        ({'edge_weight': [float('nan'), 1.0]}, 'finite.*edge 0'),
        ({'edge_weight': [1.0]}, r'shape \[2\]'),
        ({'score': [1, 2, 3]}, 'one value a node'),
        ({'score': [1, 2], 'rank': 'degree'}, "'edge_weight' and rank='walk'"),
        ({'rank': 'pagerank'}, "'rank' must be"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        select_neighbors(torch.tensor([[0, 1], [1, 2]]), 2, **{'rank': 'walk'} | options)
