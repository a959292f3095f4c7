"""Tells the two directions apart, among the neighbours of a node that reads both."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch_geometric.index import ptr2index
from torch_geometric.utils import index_to_mask, scatter

from ...features.sums import row_sums
from ...graph import Edges
from ...selection.adjacency import sort
from ..request import Request
from .hops import Around


class Directions:
    """The first hop of the requested nodes, split into the incoming and the outgoing neighbours.

    A neighbour with edges both ways is in both parts. Of a hub, the parts are those of its sample.

    Attributes:
        counts: The `[n, 2]` number of neighbours in each part.
    """

    def __init__(self, request: Request, around: Around) -> None:
        self.ptr, self.col, share = around.hops.outer
        row, ids, n = ptr2index(self.ptr), around.nodes.to(around.device), len(around.centers)
        centers = ids[around.centers]
        incoming = Edges(around.hops.near.rows(ids)[self.col], centers[row], len(ids))
        contains = _edges_at(request, centers)
        flags = [contains(edges) for edges in (incoming, incoming.flipped())]
        are_in_part = torch.stack(flags, dim=1).float()
        weights = are_in_part if share is None else are_in_part * share[:, None]
        self.shares = weights / scatter(weights, row, 0, n)[row].clamp(min=1)
        self.counts = scatter(are_in_part, row, 0, n, 'mean') * around.degree[around.centers, None]

    def means(self, values: Tensor) -> Tensor:
        """Returns the `[n, 2, d]` means over each part, of the values of the `near` nodes."""
        parts = [row_sums(self.ptr, self.col, share, values) for share in self.shares.t()]
        return torch.stack(parts, dim=1)


def _edges_at(request: Request, centers: Tensor) -> Callable[[Edges], Tensor]:
    """Returns a test of whether the graph, or else the table, has edges to or from `centers`."""
    device, graph, table = centers.device, request.graph, request.table
    if table is not None:
        return lambda edges: table._contains(edges).to(device)
    edges = graph.edges('source_to_target')._replace(weight=None)
    is_center = index_to_mask(centers, graph.num_nodes).to(edges.source.device)
    found = [
        part.take(is_center[part.source] | is_center[part.target]).pairs() for part in edges.split()
    ]
    pairs = sort(torch.cat(found).to(device))

    def contains(edges: Edges) -> Tensor:
        wanted = edges.pairs()
        return pairs[torch.searchsorted(pairs, wanted).clamp_(max=len(pairs) - 1)] == wanted

    return contains
