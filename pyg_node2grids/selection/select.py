"""The one entry point to the selection back ends."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..data.arrays import as_tensor
from ..data.checks import as_node_ids, check_bool, check_choice, check_int
from ..data.edges import Edges, as_edges
from ..devices import CPU
from ..memory import check_memory
from ..typing import Matrix, Nodes
from ._ranks import rank_nodes
from .adjacency import Adjacency
from .backends import BACKENDS, load_backend
from .slots import Slots
from .walk import walk_slots

RANKS = ('degree', 'walk')


class Selection(NamedTuple):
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
    nodes: Nodes | None = None,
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
    how = Selection(k, check_bool('second_hop', second_hop), flow, backend, rank)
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
    slots = select_slots(edges, how, nodes, score)
    return slots.ids.to(edges.source.device, torch.long)


def select_slots(
    edges: Edges,
    how: Selection,
    nodes: Tensor | None = None,
    score: Tensor | None = None,
    device: torch.device | None = None,
) -> Slots:
    """:func:`select_neighbors` on checked input. It runs on `device`, and its result is there."""
    k, device = how.k, CPU if how.backend == 'numba' else device or edges.source.device
    num_rows = edges.num_nodes if nodes is None else len(nodes)
    check_memory(
        f'A table of {num_rows:,} rows and {k:,} slots over {edges.num_nodes:,} nodes',
        12 * num_rows * k + 24 * edges.num_nodes,
        device,
        "Lower 'k', pass 'nodes', or number the nodes from 0 without gaps.",
    )
    nodes = torch.arange(edges.num_nodes, device=device) if nodes is None else nodes.to(device)
    if how.rank == 'walk':
        return walk_slots(Adjacency(edges.to(device)), nodes, k, how.second_hop, how.backend)
    select = load_backend(how.backend, device, len(edges.source), k)
    if num_rows == 0:
        ids = torch.empty(0, k, dtype=torch.int32, device=device)
        return Slots(ids, ids[:, 0])
    rank = None if score is None else rank_nodes(score.detach().to(device))
    return select(edges.to(device), k, nodes.contiguous(), how.second_hop, rank)
