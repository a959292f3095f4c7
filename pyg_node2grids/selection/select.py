"""The one entry point to selection, and the choice of its back end and its device."""

import importlib
import importlib.util
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch_geometric.typing
from torch import Tensor

from .. import compiled, devices
from ..checks import as_node_ids, as_tensor, check_bool, check_choice, check_int
from ..devices import CPU, check_memory, free_memory
from ..graph import Edges, as_edges
from ..typing import Matrix, NodeSet
from . import _torch, _torch_sparse
from ._torch import rank_nodes
from .adjacency import Adjacency, Slots
from .walk import import_numba_backend, walk_slots

RANKS = ('degree', 'walk')
BACKENDS = ('auto', 'torch_sparse', 'triton', 'numba', 'torch')
# Under this size, plain torch is done before numba is imported or a kernel compiled.
LARGE_GRAPH_EDGES = 500_000
MAX_TRITON_SLOTS = 256
TRITON_BYTES_PER_EDGE = 32

# A back end's `select` takes the edges, `k`, the nodes, `second_hop`, and each node's rank, which
# is `None` for a ranking by degree.
Select = Callable[[Edges, int, Tensor, bool, Tensor | None], Slots]


class Selection(NamedTuple):
    """The settings that decide which nodes fill the slots. `select_neighbors` explains them."""

    k: int
    second_hop: bool = True
    flow: str = 'source_to_target'
    backend: str = 'auto'
    rank: str = 'degree'


def select_neighbors(
    edge_index: Matrix,
    k: int,
    num_nodes: int | None = None,
    *,
    nodes: NodeSet | None = None,
    second_hop: bool = True,
    score: Tensor | None = None,
    flow: str = 'source_to_target',
    backend: str = 'auto',
    rank: str = 'degree',
    edge_weight: Matrix | None = None,
) -> Tensor:
    r"""Selects the :math:`k` nodes that fill each node's grid.

    The neighbours of :math:`v` are the distinct :math:`u \neq v` with an edge
    :math:`u \to v`. Its row holds them by falling degree, then their
    neighbours by falling degree, then :obj:`-1`. Ties go to the smaller id.
    Every back end gives the same table, in :math:`O(E + N k^2)` memory.

    With :obj:`rank='walk'`, the row holds instead the nodes with the most weight
    under a short lazy random walk from :math:`v`, the heaviest first.

    Args:
        edge_index: The edges, of shape :obj:`[2, E]`, or a sparse matrix.
        k: The number of slots.
        num_nodes: The number of nodes. (default: inferred from the edges)
        nodes: The rows to select, as ids or a mask. (default: all)
        second_hop: Whether neighbours' neighbours fill the free slots.
        score: One value a node, which replaces the degree in the ranking.
        flow: :obj:`'source_to_target'` or :obj:`'target_to_source'`.
        backend: :obj:`'torch_sparse'`, :obj:`'triton'`, :obj:`'numba'`,
            :obj:`'torch'` or :obj:`'auto'`. On a GPU, that is torch_sparse where
            it is installed, else Triton. On the CPU, it is numba for a large
            graph, else plain torch.
        rank: :obj:`'degree'` or :obj:`'walk'`.
        edge_weight: One value an edge, at least 0, which the walk follows.

    Returns:
        Int64 ids of shape :obj:`[N, k]` or :obj:`[len(nodes), k]`, on the
        device of :obj:`edge_index`.

    Example:
        >>> from pyg_node2grids import select_neighbors
        >>> edge_index = torch.tensor([[1, 2, 3], [0, 1, 1]])  # 1 -> 0, 2 -> 1, 3 -> 1
        >>> select_neighbors(edge_index, k=3, nodes=[0, 1]).tolist()
        [[1, 2, 3], [2, 3, -1]]
    """
    k = check_int('k', k, 1)
    check_choice('backend', backend, BACKENDS)
    check_choice('rank', rank, RANKS)
    selection = Selection(k, check_bool('second_hop', second_hop), flow, backend, rank)
    edges = as_edges(edge_index, num_nodes, flow, edge_weight).ranked_by(rank)
    if score is not None:
        score = as_tensor('score', score)
        is_by_edge = score.shape == edges.source.shape and len(score) != edges.num_nodes
        if is_by_edge or rank == 'walk':
            raise ValueError(
                "'score' takes one value a node, in place of the degree. For one value an edge, "
                "pass 'edge_weight' and rank='walk' instead"
            )
        if num_nodes is None and score.dim() == 1:
            edges = as_edges(edge_index, len(score), flow)._replace(weight=None)
    if nodes is not None:
        nodes = as_node_ids('nodes', nodes, edges.num_nodes)
    if score is not None:
        if score.shape != (edges.num_nodes,):
            raise ValueError(
                f"'score' must have shape [{edges.num_nodes}] (got {list(score.shape)})"
            )
        if score.isnan().any():
            raise ValueError(f"'score' is NaN for node {int(score.isnan().nonzero()[0])}")
    slots = select_slots(edges, selection, nodes, score)
    return slots.ids.to(edges.source.device, torch.long)


@devices.retrying
def select_slots(
    edges: Edges,
    selection: Selection,
    nodes: Tensor | None = None,
    score: Tensor | None = None,
    device: torch.device | None = None,
) -> Slots:
    """Does the work of :func:`select_neighbors` on checked input.

    The work runs on `device`, or else where the edges are, and the result stays there.
    """
    k, second_hop, _, backend, ranking = selection
    device = CPU if backend == 'numba' else device or edges.source.device
    num_rows = edges.num_nodes if nodes is None else len(nodes)
    check_memory(
        f'A table of {num_rows:,} rows and {k:,} slots over {edges.num_nodes:,} nodes',
        12 * num_rows * k + 24 * edges.num_nodes,
        device,
        "Lower 'k', pass 'nodes', or number the nodes from 0 without gaps.",
    )
    nodes = torch.arange(edges.num_nodes, device=device) if nodes is None else nodes.to(device)
    if ranking == 'walk':
        return walk_slots(Adjacency(edges.to(device)), nodes, k, second_hop, backend)
    select = load_backend(backend, device, len(edges.source), k)
    if num_rows == 0:
        ids = torch.empty(0, k, dtype=torch.int32, device=device)
        return Slots(ids, ids[:, 0])
    rank = None if score is None else rank_nodes(score.detach().to(device))
    return select(edges.to(device), k, nodes.contiguous(), second_hop, rank)


def selection_device(edges: Edges, gpu: torch.device | None = None) -> torch.device:
    """Returns the device on which selection should run.

    That is `gpu` or the current GPU if the graph is large enough to gain and small enough to fit,
    and otherwise the device of the edges.
    """
    num_edges = len(edges.source)
    in_worker = torch.utils.data.get_worker_info() is not None
    if edges.source.is_cpu and num_edges >= LARGE_GRAPH_EDGES and not in_worker:
        device = gpu or (torch.device('cuda') if devices.has_cuda() else CPU)
        if device.type == 'cuda' and 96 * num_edges < free_memory(device):
            return device
    return edges.source.device


def load_backend(backend: str, device: torch.device, num_edges: int, k: int) -> Select:
    """Returns the `select` of `backend`, or plain torch's where Triton's cannot serve."""
    if backend == 'auto':
        backend = choose_backend(device, num_edges, k)
        select = load_backend(backend, device, num_edges, k)
        if select is _torch.select:
            return select
        # A back end can fail on a large graph, though it passed the check on a small one.
        name = compiled.NUMBA if backend == 'numba' else f'Selection with {backend}'
        return devices.blaming(name, device)(select)
    if backend == 'numba':
        return import_numba_backend().select
    if backend == 'torch_sparse':
        if not _has_torch_sparse():
            raise ImportError(
                "The 'torch_sparse' back end needs builds of torch_scatter and torch_sparse "
                "that match your torch: 'pip install --no-build-isolation torch_scatter "
                "torch_sparse', or the wheels of PyG's installation guide. Or pass backend='torch'"
            )
        return _torch_sparse.select
    if backend == 'triton':
        if not _has_triton():
            raise ImportError("The 'triton' back end needs Triton, as in torch's CUDA builds")
        if not devices.is_gpu(device) and os.environ.get('TRITON_INTERPRET') != '1':
            raise ValueError(
                f"The 'triton' back end runs on a GPU, but selection is on '{device}': move the "
                "edges there, or pass backend='auto'"
            )
        is_old = devices.is_gpu(device) and not devices.runs_kernels(device)
        if k <= MAX_TRITON_SLOTS and not is_old and _works('triton', device, k):
            return _import('triton').select
    return _torch.select


def choose_backend(device: torch.device, num_edges: int, k: int) -> str:
    """Returns the back end that `'auto'` stands for."""
    if not devices.is_gpu(device):
        return 'numba' if num_edges >= LARGE_GRAPH_EDGES and compiled.is_usable() else 'torch'
    if _has_torch_sparse() and _works('torch_sparse', device, k):
        return 'torch_sparse'
    # The Triton back end sorts all edges at once, where plain torch takes them in parts.
    fits = num_edges < 2**31 and TRITON_BYTES_PER_EDGE * num_edges < free_memory(device)
    return 'triton' if fits and devices.runs_kernels(device) and _has_triton() else 'torch'


def _works(backend: str, device: torch.device, k: int) -> bool:
    """Returns whether `backend` agrees with plain torch on a small graph on `device`.

    An installed torch_sparse may be a build for the CPU alone.
    """

    def check() -> None:
        generator = torch.Generator().manual_seed(0)
        n = 2 * k + 9
        ends = (torch.rand(2, 3 * n, generator=generator, device='cpu') ** 2 * n).long().to(device)
        arguments = Edges(ends[0], ends[1], n), k, torch.arange(n, device=device), True, None
        if not torch.equal(_import(backend).select(*arguments).ids, _torch.select(*arguments).ids):
            raise ArithmeticError('Its table differs from that of plain torch')

    return devices.works(f'Selection with {backend}', device, check, k)


def _import(backend: str) -> Any:
    return importlib.import_module(f'._{backend}', __package__)


def _has_torch_sparse() -> bool:
    # PyG has already tried to import both, and has warned if a build is broken.
    return torch_geometric.typing.WITH_TORCH_SPARSE and torch_geometric.typing.WITH_TORCH_SCATTER


def _has_triton() -> bool:
    return importlib.util.find_spec('triton') is not None
