"""The two hops around some nodes, and the means over them.

A mean takes at most `CAP` neighbours of a node. Rows are read a part at a time and in order, so the
edges may lie in a file.
"""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor
from torch_geometric.index import ptr2index

from ...features import distinct
from ...features.sums import row_sums
from ...selection import Slots
from ...selection.adjacency import Csr, Neighbors

UNIT = 2**16  # Shares are whole multiples of `1 / UNIT`. 256 sums of them are exact in float32.
FEW_NODES = 2**16  # Among fewer nodes, it does not pay to pick those that are needed.


class Around:
    """The `m` nodes within two hops of `nodes` or in their `slots`, numbered from 0.

    Args:
        has_means: Whether means are taken. Without them, only the slots are read.
        has_cards: Whether means are taken around the first-hop slots too.

    Attributes:
        ids: The sorted ids of the `m` nodes in the graph, or `None` if all nodes are taken.
        centers: The new numbers of `nodes`, of shape `[n]`.
        slots: The new numbers of their slots, of shape `[n, k]`, with -1 for an empty one.
        weights: The result of `Slots.pool_weights`, of shape `[n, 1 + k, 2]`.
        degree: The degree of each node in the whole graph, of shape `[m]`.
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
        self._edges: Csr | None = None

        if has_means:
            with_cards = self.slots[self.weights[:, 1:, 0] > 0] if has_cards else None
            self.ids, self._edges = neighbors.around(self.centers, self.slots, with_cards)
        elif len(nodes) + self.slots.numel() <= len(self.degree):
            self.ids = torch.cat([self.centers, self.slots[self.slots >= 0]]).unique()

        if self.ids is not None:
            subset = Subset(self.ids)
            self.centers, self.slots = subset.places(self.centers), subset.places(self.slots)
            self.degree = self.degree[self.ids]

    @property
    def nodes(self) -> Tensor:
        """The ids of the `m` nodes in the graph."""
        return torch.arange(len(self.degree)) if self.ids is None else self.ids

    @property
    def is_dense(self) -> bool:
        """Whether so many of the `m` nodes are read that it is best to take them all."""
        return len(self.degree) <= max(FEW_NODES, 4 * len(self.centers))

    @cached_property
    def with_cards(self) -> 'Subset':
        """The nodes that need a card: the centres and their slots."""
        if self.is_dense:
            return Subset(None)
        return Subset(
            distinct(torch.cat([self.centers, self.slots[self.slots >= 0]]), len(self.degree))[0]
        )

    @cached_property
    def hops(self) -> 'Hops':
        """The two hops around the centres."""
        assert self._edges is not None
        return Hops(self._edges, self.centers, self.with_cards)


class Subset:
    """Some nodes, which are numbered anew in the order of their sorted `ids`. `None` takes all."""

    def __init__(self, ids: Tensor | None) -> None:
        self.ids = ids

    def rows(self, values: Tensor) -> Tensor:
        """Returns those rows of `values` that belong to the nodes. They are read in order."""
        return values if self.ids is None else values.index_select(0, self.ids)

    def within(self, span: slice) -> 'Subset':
        """Returns those of the nodes that lie in a `span` of ids, counted from its start."""
        if self.ids is None:
            return self
        start, end = torch.searchsorted(self.ids, self.ids.new_tensor([span.start, span.stop]))
        return Subset(self.ids[start:end] - span.start)

    def places(self, nodes: Tensor) -> Tensor:
        """Returns the new numbers of `nodes`, in their type. A -1 stays."""
        if self.ids is None:
            return nodes
        places = torch.searchsorted(self.ids, nodes.contiguous()).to(nodes.dtype)
        return places.masked_fill_(nodes < 0, -1)


class Hops:
    """The first and the second hop around the rows `at` of a `graph` of `m` nodes.

    Of the graph's other rows, only those one hop from `at` need to be right. Results come in
    parts, so that the caller can store them in less memory.

    Args:
        with_cards: Further nodes that count as `near`.

    Attributes:
        near: The nodes at most one hop from `at`.
        outer: The rows `at`, with the numbers that their entries have among `near`.
        at: The numbers of those rows among `near`, of shape `[n]`.
    """

    def __init__(self, graph: Csr, at: Tensor, with_cards: Subset) -> None:
        self.graph = graph
        self.outer, self.near = graph.take(at), Subset(None)
        if with_cards.ids is not None:
            nodes = torch.cat([self.outer.col, with_cards.ids])
            ids, places = distinct(nodes, len(graph.ptr) - 1)
            self.outer = self.outer._replace(col=places[: len(self.outer.col)].int())
            self.near = Subset(ids)
        self.at = self.near.places(at)

    def first_means(self, values: Tensor) -> Iterator[Tensor]:
        """Yields the means of the `[m, d]` values over one hop from each of the `m` rows."""
        return (_means(rows, values) for _, rows in self.graph.parts())

    def means(self, first_means: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yields slices of `at` with their `[rows, 2, d]` means over one hop and over two.

        Args:
            first_means: The `first_means` of the `near` nodes.
        """
        for part, rows in self.outer.parts():
            yield part, torch.stack([first_means[self.at[part]], _means(rows, first_means)], dim=1)


def in_units(rows: Csr) -> Csr:
    """Returns `rows` with any shares as whole numbers of `1 / UNIT` of their row."""
    if rows.share is None:
        return rows
    return rows._replace(share=rows.share.long() * UNIT // row_totals(rows))


def row_totals(rows: Csr) -> Tensor:
    """Returns for each entry the sum of the shares in its row, which is at least 1."""
    assert rows.share is not None
    row = ptr2index(rows.ptr)
    totals = rows.ptr.new_zeros(len(rows.ptr) - 1).index_add_(0, row, rows.share.long())
    return totals[row].clamp_(min=1)


def _means(rows: Csr, values: Tensor) -> Tensor:
    """Returns the weighted mean of the `[m, d]` values over each of `rows`."""
    size = rows.ptr.diff().clamp(min=1).float()[:, None] if rows.share is None else UNIT
    return row_sums(*in_units(rows), values).div_(size)
