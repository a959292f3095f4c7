import random
import sys

import pytest
import torch
import torch_geometric.transforms as T
import torch_geometric.typing
from helpers import oracle
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid
from torch_geometric.utils import to_undirected

from pyg_node2grids import compiled, select_neighbors
from pyg_node2grids.selection import _torch, select

CHAIN = torch.tensor([[1, 2, 3], [0, 1, 1]])
CHAIN_TABLE = [[1, 2, 3], [2, 3, -1], [-1, -1, -1], [-1, -1, -1]]


def test_figure_2(backend, device):
    # The caption has first hop {0, 1, 2, 4} and second hop {5} for node 3. With the further
    # edges 4-5, 2-4 and 1-2, nodes 2 and 4 have degree 3, node 1 has 2, and node 0 has 1.
    edges = to_undirected(torch.tensor([[3, 3, 3, 3, 4, 2, 1], [0, 1, 2, 4, 5, 4, 2]]))
    table = select_neighbors(edges.to(device), 8, backend=backend)
    assert table.dtype == torch.long and table.device.type == device
    assert table[3].tolist() == [2, 4, 1, 0, 5, -1, -1, -1]
    assert table[5].tolist() == [4, 3, 2, -1, -1, -1, -1, -1]


@pytest.mark.parametrize('chunk_size', [2**24, 16])
def test_equals_oracle(backend, device, chunk_size, monkeypatch):
    monkeypatch.setattr(_torch, 'CHUNK_SIZE', chunk_size)
    rng = random.Random(chunk_size)
    for _ in range(150):
        n, k, hop = rng.randint(1, 40), rng.randint(1, 12), rng.random() < 0.8
        edges = (torch.rand(2, rng.randint(0, 5 * n)) ** rng.choice([1, 3]) * n).long()
        score = rng.choice([None, None, torch.randint(-2, 3, (n,)), torch.randn(n)])
        nodes = rng.choice([None, torch.randint(n, (rng.randint(0, 9),)), torch.rand(n) < 0.5])
        flow = rng.choice(['source_to_target', 'target_to_source'])
        given = (edges if flow == 'source_to_target' else edges.flip(0)).to(device)
        before = given.clone()
        table = select_neighbors(
            given, k, n, nodes=nodes, second_hop=hop, score=score, flow=flow, backend=backend
        )
        expected = oracle(edges, k, n, hop, score)
        assert torch.equal(table.cpu(), expected if nodes is None else expected[nodes])
        assert torch.equal(given, before)


@pytest.mark.parametrize('threads', [1, 3])
def test_numba_over_many_buckets_and_threads(threads, monkeypatch):
    monkeypatch.setattr(torch, 'get_num_threads', lambda: threads)
    edges = (torch.rand(2, 200_000) ** 3 * 40_000).long()
    tables = [select_neighbors(edges, 7, 40_960, backend=name) for name in ('numba', 'torch')]
    assert torch.equal(*tables)


def test_cora(backend, root):
    edges = Planetoid(root, 'Cora')[0].edge_index
    assert torch.equal(select_neighbors(edges, 16, backend=backend), oracle(edges, 16, 2708))


@pytest.mark.parametrize('hubs', [1, 2])
def test_a_million_leaves(backend, hubs):
    leaves = torch.arange(hubs, hubs + 1_000_000)
    edges = torch.cartesian_prod(torch.arange(hubs), leaves).t()
    table = select_neighbors(torch.cat([edges, edges.flip(0)], 1), 4, backend=backend)
    assert table[0].tolist() == leaves[:4].tolist()
    assert table[-1].tolist() == [0, 1, 2, 3]
    assert table[hubs].tolist() == [u for u in range(5) if u != hubs]


def test_duplicates_and_loops(backend):
    triangle = to_undirected(torch.tensor([[0, 1, 2], [1, 2, 0]]))
    edges = torch.cat([triangle.repeat(1, 3), torch.arange(3).repeat(2, 1)], dim=1)
    table = select_neighbors(edges[:, torch.randperm(21)], 3, backend=backend)
    assert table.tolist() == [[1, 2, -1], [0, 2, -1], [0, 1, -1]]


def test_int32_and_strided(backend):
    edges = torch.tensor([[0, 49_999], [49_999, 0]], dtype=torch.int32).t()
    table = select_neighbors(edges, 2, backend=backend)
    assert table[[0, -1]].tolist() == [[49_999, -1], [0, -1]]
    assert (table[1:-1] == -1).all()


@pytest.mark.parametrize('num_nodes', [0, 2])
def test_no_edges(backend, num_nodes):
    table = select_neighbors(torch.empty(2, 0), 3, num_nodes, backend=backend)
    assert torch.equal(table, torch.full((num_nodes, 3), -1))


@pytest.mark.parametrize(
    'layout',
    [
        torch.sparse_coo,
        torch.sparse_csr,
        torch.sparse_csc,
        pytest.param(None, marks=pytest.mark.torch_sparse),
    ],
)
def test_adj_t(layout, backend):
    made = torch.sparse_coo if layout == torch.sparse_csc else layout
    adj_t = T.ToSparseTensor(layout=made)(Data(edge_index=CHAIN, num_nodes=4)).adj_t
    adj_t = adj_t.to_sparse_csc() if layout == torch.sparse_csc else adj_t
    assert select_neighbors(adj_t, 3, backend=backend).tolist() == CHAIN_TABLE


def test_uncoalesced_adj_t_stays_so():
    index = CHAIN.flip(0).repeat(1, 2)
    adj_t = torch.sparse_coo_tensor(index, torch.ones(6), (4, 4), check_invariants=True)
    assert select_neighbors(adj_t, 3).tolist() == CHAIN_TABLE
    assert not adj_t.is_coalesced()


def test_edge_index_class_gives_its_size():
    table = select_neighbors(EdgeIndex(CHAIN, sparse_size=(5, 5)), 3)
    assert table.tolist() == [*CHAIN_TABLE, [-1, -1, -1]]


def select_in_worker(edges):
    return select_neighbors(edges[0], 4, 50, backend='numba')


def test_numba_in_forked_workers():
    edges = torch.randint(50, (2, 200))
    expected = select_in_worker([edges])  # The parent has run threads before the fork.
    loader = torch.utils.data.DataLoader(
        [edges] * 2,
        collate_fn=select_in_worker,
        num_workers=2,
        multiprocessing_context='fork',
        timeout=120,
    )
    assert [torch.equal(table, expected) for table in loader] == [True, True]


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ({'edge_index': CHAIN.float()}, 'integer node ids .got torch.float32'),
        ({'edge_index': -CHAIN}, 'node id -3'),
        ({'edge_index': CHAIN.t()}, r'got \[3, 2\]'),
        ({'edge_index': CHAIN + 2**40}, 'less than 2147483647'),
        ({'edge_index': torch.ones(2, 3).to_sparse()}, 'must be square'),
        ({'num_nodes': 3}, 'node id 3'),
        ({'k': 0}, 'at least 1'),
        ({'k': 2.0}, 'integer'),
        ({'nodes': [4]}, 'node id 4'),
        ({'nodes': [True]}, 'each of 4 nodes'),
        ({'score': torch.ones(5), 'num_nodes': 4}, r'shape \[4\]'),
        ({'score': torch.tensor([0, torch.nan, 0, 0])}, 'NaN for node 1'),
        ({'flow': 'up'}, 'source_to_target'),
        ({'backend': 'cuda'}, 'torch_sparse'),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        select_neighbors(**{'edge_index': CHAIN, 'k': 2} | arguments)


def test_heterogeneous_edges():
    with pytest.raises(TypeError, match='to_homogeneous'):
        select_neighbors({('a', 'to', 'b'): CHAIN}, 2)


def test_huge_table_is_refused():
    with pytest.raises(MemoryError, match='2,000,000,000 rows'):
        select_neighbors(CHAIN, 10_000, 2_000_000_000)


def test_missing_torch_sparse(monkeypatch):
    monkeypatch.setattr(torch_geometric.typing, 'WITH_TORCH_SPARSE', False)
    with pytest.raises(ImportError, match='--no-build-isolation torch_scatter torch_sparse'):
        select_neighbors(CHAIN, 3, backend='torch_sparse')


def test_broken_numba_warns_once(monkeypatch, recwarn):
    monkeypatch.setitem(sys.modules, 'numba', None)
    monkeypatch.setattr(select, 'LARGE_GRAPH_EDGES', 0)
    compiled.has_numba.cache_clear()
    try:
        assert [select_neighbors(CHAIN, 3).tolist() for _ in range(2)] == [CHAIN_TABLE] * 2
    finally:
        compiled.has_numba.cache_clear()
    assert ['numba does not import' in str(w.message) for w in recwarn] == [True]
