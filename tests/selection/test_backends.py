"""Selection with Triton, and what 'auto' picks on a GPU."""

import random

import pytest
import torch
from helpers import HAS_SPARSE, oracle

from pyg_node2grids import devices, select_neighbors
from pyg_node2grids.graph.edges import as_edges
from pyg_node2grids.selection import _torch, _torch_sparse, select
from pyg_node2grids.selection.select import Selection, select_slots

CHAIN = torch.tensor([[1, 2, 3], [0, 1, 1]])


@pytest.mark.parametrize('k', [1, 3, 4, 9])
def test_triton_equals_oracle(k, gpu):
    rng = random.Random(k)
    for case in range(6):
        n, hop = rng.randint(1, 30), case != 1
        edges = (torch.rand(rng.randint(0, 4 * n) * (case > 0), 2) ** 2 * n).long().t()
        score = torch.randint(-2, 3, (n,)) if case % 3 == 2 else None
        nodes = torch.randint(n, (5,)) if case > 3 else torch.arange(n)
        given = edges.to(gpu, rng.choice([torch.int32, torch.long]))
        table = select_neighbors(
            given, k, n, nodes=nodes, second_hop=hop, score=score, backend='triton'
        )
        assert torch.equal(table.cpu(), oracle(edges, k, n, hop, score)[nodes])


def test_triton_beside_a_hub_and_in_a_clique(gpu):
    # Node 1 must refuse itself and both of its neighbours before it finds node 4.
    leaves = torch.arange(5, 45)
    clique = torch.tensor([[1, 1, 2, 3], [2, 3, 3, 4]])
    edges = torch.cat([clique, torch.stack([0 * leaves, leaves])], 1)
    edges = torch.cat([edges, edges.flip(0)], 1)
    table = select_neighbors(edges.to(gpu), 4, backend='triton')
    assert torch.equal(table.cpu(), oracle(edges, 4, 45))


def test_first_hop_counts(backend):
    slots = select_slots(as_edges(CHAIN), Selection(3, backend=backend), torch.tensor([1, 0, 3]))
    assert slots.first.tolist() == [2, 1, 0] and slots.ids.dtype == torch.int32


def test_auto_on_a_gpu(gpu, monkeypatch):
    device = devices.resolve(gpu)
    assert select.choose_backend(device, 100, 4) == ('torch_sparse' if HAS_SPARSE else 'triton')
    monkeypatch.setattr(select, '_has_torch_sparse', lambda: False)
    assert select.choose_backend(device, 2**31, 4) == 'torch'


@pytest.mark.torch_sparse
def test_auto_prefers_torch_sparse_on_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, 'is_gpu', lambda device: True)
    assert select.choose_backend(torch.device('cpu'), 100, 4) == 'torch_sparse'


def test_auto_passes_over_a_cpu_build_of_torch_sparse(gpu, monkeypatch):
    def fail(*_):
        raise RuntimeError('Not compiled with CUDA support')

    monkeypatch.setattr(devices, '_passed', set())
    monkeypatch.setattr(select, '_has_torch_sparse', lambda: True)
    monkeypatch.setattr(_torch_sparse, 'select', fail)
    with pytest.warns(UserWarning, match='torch_sparse.*Not compiled with CUDA') as warned:
        tables = [select_neighbors(CHAIN.to(gpu), 3).cpu() for _ in range(2)]
    assert len(warned) == 1 and torch.equal(tables[1], oracle(CHAIN, 3, 4))


def test_a_kernel_that_disagrees_is_given_up(gpu, monkeypatch):
    from pyg_node2grids.selection import _triton

    monkeypatch.setattr(devices, '_passed', set())
    monkeypatch.setattr(_triton, 'select', lambda *a: _torch.select(*a[:3], False, None))
    with pytest.warns(UserWarning, match='triton.*differs'):
        table = select_neighbors(CHAIN.to(gpu), 3, backend='triton')
    assert torch.equal(table.cpu(), oracle(CHAIN, 3, 4))


@pytest.mark.triton
def test_triton_needs_a_gpu(monkeypatch):
    monkeypatch.delenv('TRITON_INTERPRET', raising=False)
    with pytest.raises(ValueError, match="runs on a GPU, but selection is on 'cpu'"):
        select_neighbors(CHAIN, 3, backend='triton')
