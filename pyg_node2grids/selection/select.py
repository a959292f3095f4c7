"""The one entry point to the selection back ends."""

from typing import Any

import torch
from torch import Tensor

from ..checks import as_node_ids, check_choice, check_int, check_memory
from ..devices import CPU
from ._ranks import rank_nodes
from .backends import BACKENDS, load_backend
from .edges import Edges, as_edges
from .slots import Slots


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
        backend: :obj:`'torch_sparse'`, :obj:`'triton'`, :obj:`'numba'`,
            :obj:`'torch'` or :obj:`'auto'`. On a GPU, that is torch_sparse where
            it is installed, else Triton. On the CPU, it is numba for a large
            graph, else plain torch.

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
    slots = select_slots(edges, k, nodes, second_hop, backend, score)
    return slots.ids.to(edges.source.device, torch.long)


def select_slots(
    edges: Edges,
    k: int,
    nodes: Tensor | None,
    second_hop: bool,
    backend: str,
    score: Tensor | None = None,
    device: torch.device | None = None,
) -> Slots:
    """:func:`select_neighbors` on checked input. It runs on `device`, and its result is there."""
    device = CPU if backend == 'numba' else device or edges.source.device
    select = load_backend(backend, device, len(edges.source), k)
    num_rows = edges.num_nodes if nodes is None else len(nodes)
    check_memory(
        f'A table of {num_rows:,} rows and {k:,} slots over {edges.num_nodes:,} nodes',
        12 * num_rows * k + 24 * edges.num_nodes,
        device,
        "Lower 'k', pass 'nodes', or number the nodes from 0 without gaps.",
    )
    if num_rows == 0:
        ids = torch.empty(0, k, dtype=torch.int32, device=device)
        return Slots(ids, ids[:, 0])
    nodes = torch.arange(edges.num_nodes, device=device) if nodes is None else nodes.to(device)
    rank = None if score is None else rank_nodes(score.detach().to(device))
    return select(edges.to(device), k, nodes.contiguous(), second_hop, rank)
