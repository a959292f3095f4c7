"""The part of a graph that the grids of some nodes read."""

from functools import cached_property

import torch
from torch import Tensor

from ..selection import Slots
from ..selection.adjacency import Neighbors, Rows
from .hops import Hops


class Neighborhood:
    """The `m` nodes within two hops of `nodes` or in their `slots`, numbered from 0.

    Args:
        has_means: Whether means are taken. Without them, only the slots are read.
        has_cards: Whether means are taken around the first-hop slots too.

    Attributes:
        ids: The sorted ids of those nodes in the graph, or `None` if all are taken.
        centers: `[n]`, the new numbers of `nodes`.
        slots: `[n, k]`, those of their slots, with -1 for an empty one.
        weights: `[n, 1 + k, 2]`, as from `Slots.pool_weights`.
        degree: `[m]`, in the whole graph.
    """

    def __init__(
        self, neighbors: Neighbors, nodes: Tensor, slots: Slots, has_means: bool, has_cards: bool
    ) -> None:
        self.device = neighbors.degree.device
        self.centers = nodes.to(self.device)
        self.slots = slots.ids.to(self.device)
        self.weights = slots.pool_weights().to(self.device)
        self.degree = neighbors.degree
        self.ids: Tensor | None = None
        self._edges: Rows | None = None

        if has_means:
            with_cards = self.slots[self.weights[:, 1:, 0] > 0] if has_cards else None
            self.ids, self._edges = neighbors.around(self.centers, self.slots, with_cards)
        elif len(nodes) + self.slots.numel() <= len(self.degree):
            self.ids = torch.cat([self.centers, self.slots[self.slots >= 0]]).unique()

        if self.ids is not None:
            is_empty = self.slots < 0
            self.centers = torch.searchsorted(self.ids, self.centers.contiguous())
            self.slots = torch.searchsorted(self.ids, self.slots.contiguous(), out_int32=True)
            self.slots.masked_fill_(is_empty, -1)
            self.degree = self.degree[self.ids]

    @property
    def nodes(self) -> Tensor:
        """`[m]`, the ids in the graph."""
        return torch.arange(len(self.degree)) if self.ids is None else self.ids

    @property
    def edges(self) -> Rows:
        """The neighbours of each node of the first hop. Other rows may be empty."""
        assert self._edges is not None
        return self._edges

    @cached_property
    def hops(self) -> Hops:
        return Hops(self.edges, self.centers)
