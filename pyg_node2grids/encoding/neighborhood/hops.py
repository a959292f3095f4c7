"""Means over the first and the second hop, in time linear in the edges.

A node's own label is subtracted, in exact arithmetic, from every sum that it would come back in.
"""

from collections.abc import Iterator
from functools import cached_property, partial

import torch
from torch import Tensor
from torch_geometric.index import ptr2index

from ... import compiled
from ...features.sums import row_sums
from ...graph import LOW
from ...selection import Slots
from ...selection.adjacency import CHUNK_SIZE, Csr, Neighbors, chunks, row_of_entries, sort
from ..blocks import WEIGHT_BITS

UNIT = 2**16  # Shares are whole multiples of `1 / UNIT`. 256 sums of them are exact in float32.

Piece = tuple[slice, Tensor]  # A slice of the centres, and their `[rows, 2, d]` values by hop.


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
            is_empty = self.slots < 0
            self.centers = torch.searchsorted(self.ids, self.centers.contiguous())
            self.slots = torch.searchsorted(self.ids, self.slots.contiguous(), out_int32=True)
            self.slots.masked_fill_(is_empty, -1)
            self.degree = self.degree[self.ids]

    @property
    def nodes(self) -> Tensor:
        """The ids of the `m` nodes in the graph."""
        return torch.arange(len(self.degree)) if self.ids is None else self.ids

    @property
    def edges(self) -> Csr:
        """The neighbours of the centres and of the first hop. Other rows may be empty."""
        assert self._edges is not None
        return self._edges

    @cached_property
    def hops(self) -> 'Hops':
        """The two hops around the centres."""
        return Hops(self.edges, self.centers)


class Hops:
    """The first and the second hop around the rows `at` of a graph in CSR form.

    Of the graph's other rows, only those one hop from `at` need to be right. Results come in
    pieces, so that the caller can store them in less memory.

    Attributes:
        count: The number of neighbours of each row.
        size: What each row's sum is divided by to give its mean.
        inner: The whole graph, with any weights as whole numbers of `1 / UNIT`.
        outer: The rows `at` of that graph.
    """

    def __init__(self, graph: Csr, at: Tensor) -> None:
        self.count = graph.ptr.diff()
        self.at = at
        self.size = self.count.clamp(min=1)
        if graph.share is not None:
            row = torch.repeat_interleave(self.count)
            total = torch.zeros_like(self.count).index_add_(0, row, graph.share.long())
            graph = graph._replace(share=graph.share.long() * UNIT // total[row].clamp_(min=1))
            self.size = torch.full_like(self.count, UNIT)
        self.inner = graph
        self.outer = graph.take(at)

    def first_means(self, values: Tensor) -> Tensor:
        """Returns the means of the `[m, d]` values over one hop from each row."""
        return row_sums(*self.inner, values).div_(self.size[:, None])

    def means(self, first_means: Tensor) -> Iterator[Piece]:
        """Yields the means over one hop and over two, from the result of `first_means`."""
        for part, rows in self._parts():
            at = self.at[part]
            second = row_sums(*rows, first_means).div_(self.size[at, None])
            yield part, torch.stack([first_means[at], second], dim=1)

    def label_sums(
        self, labels: Tensor, returns: Tensor, plain_sums: Tensor | None = None
    ) -> Iterator[Piece]:
        """Yields the mean labels times the degree, without the paths that return to their start.

        The sums are of integers, or of a coarse lattice, so not even a rounding error depends on a
        node's own label.

        Args:
            labels: The known labels, of shape `[m, c + 1]`.
            returns: The result of the method `returns`.
            plain_sums: The sums of the labels over one hop, if they are at hand. They are of no use
                on a weighted graph.
        """
        is_weighted = self.inner.share is not None
        if is_weighted or any(part.frac().any() for part in labels.split(CHUNK_SIZE // 64)):
            labels = labels.double()
        if is_weighted or plain_sums is None:
            one_hop = row_sums(*self.inner, labels)
        else:
            one_hop = plain_sums.to(labels.dtype)
        unit = self._unit_shares().to(labels.dtype)

        for part, rows in self._parts():
            at = self.at[part]
            if not is_weighted:
                rows = rows._replace(share=unit.index_select(0, rows.col))
            two_hops = row_sums(*rows, one_hop) - returns[at, None] * labels[at]
            sums = torch.stack([one_hop[at], two_hops / UNIT], dim=1)
            if is_weighted:
                sums *= (self.count[at, None, None] / UNIT).double()
            yield part, sums.float()

    def _parts(self) -> Iterator[tuple[slice, Csr]]:
        """Yields slices of `at` with their rows, each with about `CHUNK_SIZE` entries at most."""
        ptr, col, share = self.outer
        if len(col) <= CHUNK_SIZE:
            yield slice(None), self.outer
            return
        for part in chunks(ptr):
            bounds = ptr[part.start : part.stop + 1]
            entries = slice(int(bounds[0]), int(bounds[-1]))
            shares = None if share is None else share[entries]
            yield part, Csr(bounds - bounds[0], col[entries], shares)

    def _unit_shares(self) -> Tensor:
        """Returns the weight of one neighbour in each unweighted row, in units of `1 / UNIT`."""
        return UNIT // self.count.clamp(min=1)

    def returns(self, labels: Tensor) -> Tensor:
        """Returns the weight in `label_sums` of the paths `v -> u -> v`, for each node `v`.

        Such a path is an edge in both directions, and so stands twice among the sorted pairs.
        """
        ptr, col, share = self.inner
        out = torch.zeros_like(self.count)
        if not labels[self.at, -1].any():  # No centre has a label that could come back.
            return out
        pairs = torch.empty_like(col, dtype=torch.long)
        loops = compiled.load(len(col) // compiled.ONCE, col)
        if loops is not None and share is None:
            arrays = compiled.arrays(ptr, col, pairs)
            compiled.in_threads(lambda s: loops.write_pairs(s.start, s.stop, *arrays), chunks(ptr))
            loops.add_twice(*compiled.arrays(sort(pairs), self._unit_shares().int(), out))
            return out

        for part in chunks(ptr):
            entries, row = row_of_entries(ptr, part)
            pairs[entries] = row.minimum(col[entries]) << 32 | row.maximum(col[entries])
        if share is not None:
            pairs, order = pairs.sort()
            twice = (pairs[1:] == pairs[:-1]).nonzero().view(-1)
            weight = share[order[twice]] * share[order[twice + 1]]
            pairs = pairs[twice]
            return out.index_add_(0, pairs >> 32, weight).index_add_(0, pairs & LOW, weight)
        pairs = sort(pairs)
        unit = self._unit_shares()
        twice = pairs[1:][pairs[1:] == pairs[:-1]]
        low = twice >> 32
        high = twice & LOW
        return out.index_add_(0, low, unit[high]).index_add_(0, high, unit[low])


def label_weights(graph: Csr) -> Csr:
    """Returns the edges with their weights in `Cards.label_sums`, which are 1 on average.

    The weights are rounded to so few bits that taking a label out of a sum leaves no trace of it.
    """
    if graph.share is None:
        return graph
    count = graph.ptr.diff()
    row = ptr2index(graph.ptr)
    total = torch.zeros_like(count).index_add_(0, row, graph.share.long())
    bits_of_count = torch.frexp((count - 1).float()).exponent.long()
    unit = 2 ** (WEIGHT_BITS - bits_of_count)
    whole_units = graph.share.long() * (count * unit)[row] // total[row].clamp_(min=1)
    return graph._replace(share=whole_units / unit[row])


def center_weights(graph: Csr, centers: Tensor, slots: Tensor, labels: Tensor) -> Tensor:
    """Returns the weight of each labelled centre among each slot's neighbours, as `[n, k]`."""
    out = torch.zeros(slots.shape, dtype=torch.float, device=slots.device)
    labelled = labels[centers, -1].nonzero().view(-1)
    if len(labelled) == 0 or len(graph.col) == 0:
        return out

    loops = compiled.load(len(graph.col) // compiled.ONCE, graph.col)
    if loops is not None and graph.share is None:
        ptr, col, ids, rows, hits = compiled.arrays(graph.ptr, graph.col, centers, slots, out)
        find = partial(loops.find_centers, ptr, col)
        compiled.over_rows(len(ids), 2**14, lambda part: find(ids[part], rows[part], hits[part]))
        return out.mul_(labels[centers, -1:])

    edges = torch.empty_like(graph.col, dtype=torch.long)
    for part in chunks(graph.ptr):
        entries, row = row_of_entries(graph.ptr, part)
        edges[entries] = row << 32 | graph.col[entries]
    weight = None
    if graph.share is None:
        edges = sort(edges)
    else:
        edges, order = edges.sort()
        weight = graph.share[order].float()

    for chunk in labelled.split(2**18):
        wanted = slots[chunk].long() << 32 | centers[chunk, None]
        at = torch.searchsorted(edges, wanted).clamp_(max=len(edges) - 1)
        is_edge = (edges[at] == wanted).float()
        out[chunk] = is_edge if weight is None else is_edge * weight[at]
    return out
