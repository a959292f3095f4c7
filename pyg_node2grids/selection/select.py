"""The one entry point to the selection back ends."""

import functools
import importlib
import warnings
from typing import Any

import torch
import torch_geometric.typing
from torch import Tensor

from ..checks import as_node_ids, check_choice, check_int, check_memory
from . import _torch, _torch_sparse
from ._ranks import rank_nodes
from .edges import Edges, as_edges

BACKENDS = ('auto', 'torch_sparse', 'numba', 'torch')
# Under this size, plain torch is done before numba is imported.
LARGE_GRAPH_EDGES = 500_000


def select_neighbors(
    edge_index: Any,
    k: int,
    num_nodes: int | None = None,
    *,
    nodes: Any = None,
    second_hop: bool = True,
    score: Tensor | None = None,
    flow: str = 'source_to_target',
    backend: str = 'auto',
) -> Tensor:
    r"""Selects the :math:`k` nodes that fill each node's grid.

    The neighbours of :math:`v` are the distinct :math:`u \neq v` with an edge
    :math:`u \to v`. Its row holds them by falling degree, then their
    neighbours by falling degree, then :obj:`-1`. Ties go to the smaller id.
    Every back end gives the same table, in :math:`O(E + N k^2)` memory.

    Args:
        edge_index: The edges, of shape :obj:`[2, E]`, or a sparse :obj:`adj_t`.
        k: The number of slots.
        num_nodes: The number of nodes. (default: inferred from the edges)
        nodes: The rows to select, as ids or a mask. (default: all)
        second_hop: Whether neighbours' neighbours fill the free slots.
        score: One value a node, which replaces the degree in the ranking.
        flow: :obj:`'source_to_target'` or :obj:`'target_to_source'`.
        backend: :obj:`'torch_sparse'`, :obj:`'numba'`, :obj:`'torch'`, or
            :obj:`'auto'` for torch_sparse on CUDA where it is installed, numba
            for a large graph on the CPU, and plain torch otherwise.

    Returns:
        Int64 ids of shape :obj:`[N, k]` or :obj:`[len(nodes), k]`, on the
        device of :obj:`edge_index`.
    """
    k = check_int('k', k, 1)
    check_choice('backend', backend, BACKENDS)
    if score is not None:
        score = torch.as_tensor(score)
        if num_nodes is None and score.dim() == 1:
            num_nodes = len(score)
    edges = as_edges(edge_index, num_nodes, flow)
    if nodes is not None:
        nodes = as_node_ids('nodes', nodes, edges.num_nodes)
    if score is not None:
        if score.shape != (edges.num_nodes,):
            raise ValueError(
                f"'score' must have shape [{edges.num_nodes}] (got {list(score.shape)})"
            )
        if score.isnan().any():
            raise ValueError(f"'score' is NaN for node {int(score.isnan().nonzero()[0])}")
    return select_rows(edges, k, nodes, second_hop, backend, score)


def select_rows(
    edges: Edges,
    k: int,
    nodes: Tensor | None,
    second_hop: bool,
    backend: str,
    score: Tensor | None = None,
    device: torch.device | None = None,
) -> Tensor:
    """:func:`select_neighbors` on checked input, run on `device` if one is given."""
    home = edges.source.device
    device = torch.device('cpu') if backend == 'numba' else device or home
    select = _load_backend(backend, device, len(edges.source))
    num_rows = edges.num_nodes if nodes is None else len(nodes)
    check_memory(
        f'A table of {num_rows:,} rows and {k:,} slots over {edges.num_nodes:,} nodes',
        12 * num_rows * k + 24 * edges.num_nodes,
        device,
        "Lower 'k', pass 'nodes', or number the nodes from 0 without gaps.",
    )
    if num_rows == 0:
        return torch.empty(0, k, dtype=torch.long, device=home)
    if nodes is None:
        nodes = torch.arange(edges.num_nodes)
    rank = None if score is None else rank_nodes(score.detach().to(device))
    return select(edges.to(device), k, nodes.to(device).contiguous(), second_hop, rank).to(home)


def selection_device(edges: Edges) -> torch.device:
    """The GPU, if the graph is large enough to gain and small enough to fit."""
    num_edges = len(edges.source)
    if (
        edges.source.is_cpu
        and num_edges >= LARGE_GRAPH_EDGES
        and torch.utils.data.get_worker_info() is None  # A forked worker cannot use CUDA.
        and torch.cuda.is_available()
        and 96 * num_edges < torch.cuda.mem_get_info()[0]
    ):
        return torch.device('cuda')
    return edges.source.device


def _load_backend(backend: str, device: torch.device, num_edges: int) -> Any:
    # PyG has already tried to import both, and has warned if a build is broken.
    has_sparse = (
        torch_geometric.typing.WITH_TORCH_SPARSE and torch_geometric.typing.WITH_TORCH_SCATTER
    )
    if backend == 'auto':
        if device.type == 'cuda' and has_sparse:
            backend = 'torch_sparse'
        elif device.type == 'cpu' and num_edges >= LARGE_GRAPH_EDGES and _has_numba():
            backend = 'numba'

    if backend == 'numba':
        return import_numba_backend().select
    if backend == 'torch_sparse':
        if not has_sparse:
            raise ImportError(
                "The 'torch_sparse' back end needs builds of torch_scatter and torch_sparse "
                "that match your torch: 'pip install torch_scatter torch_sparse' with the wheel "
                "index that PyG's installation guide names. Or pass backend='torch'."
            )
        return _torch_sparse.select
    return _torch.select


def import_numba_backend() -> Any:
    try:
        return importlib.import_module('._numba', __package__)
    except (ImportError, OSError) as error:
        raise ImportError(f"numba does not import ({error}): 'pip install -U numba'") from error


@functools.cache
def _has_numba() -> bool:
    try:
        import_numba_backend()
    except ImportError as error:
        warnings.warn(f'{error}. Selecting with plain torch, which is slower.', stacklevel=2)
        return False
    return True
