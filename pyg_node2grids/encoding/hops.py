"""Means over the first and the second hop, in time linear in the edges."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import compiled
from ..graph.edges import LOW
from ..selection.adjacency import CHUNK_SIZE, Rows, chunks, row_of_entries, sort

UNIT = 2**16  # Shares are whole multiples of `1 / UNIT`. 256 sums of them are exact in float32.

Part = tuple[slice, Tensor]  # Some of the rows `at`, and their values `[rows, 2, d]` in each hop.


class Hops:
    """The hops around the rows `at` of a graph. Its other rows need only be right one hop away.

    Results come in parts, so that the caller can store them in less memory.
    """

    def __init__(self, graph: Rows, at: Tensor) -> None:
        self.count = graph.ptr.diff()
        self.at = at
        self.size = self.count.clamp(min=1)  # What each row's sum is divided by.
        if graph.share is not None:
            row = torch.repeat_interleave(self.count)
            total = torch.zeros_like(self.count).index_add_(0, row, graph.share.long())
            graph = graph._replace(share=graph.share.long() * UNIT // total[row].clamp_(min=1))
            self.size = torch.full_like(self.count, UNIT)
        self.inner = graph
        self.outer = graph.take(at)

    def first_means(self, values: Tensor) -> Tensor:
        """The means of `values`, `[m, d]`, over one hop from each row."""
        return row_sums(self.inner, values).div_(self.size[:, None])

    def means(self, first_means: Tensor) -> Iterator[Part]:
        """The means over one hop and over two."""
        for part, rows in self._parts():
            at = self.at[part]
            second = row_sums(rows, first_means).div_(self.size[at, None])
            yield part, torch.stack([first_means[at], second], dim=1)

    def label_sums(
        self, labels: Tensor, returns: Tensor, plain_sums: Tensor | None = None
    ) -> Iterator[Part]:
        """The means times the number of neighbours, without the paths that return to their start.

        The sums are of integers, or of a coarse lattice, so not even a rounding error depends on a
        node's own label. Without weights, `plain_sums` saves working out the first hop again.
        """
        is_weighted = self.inner.share is not None
        if is_weighted or any(part.frac().any() for part in labels.split(CHUNK_SIZE // 64)):
            labels = labels.double()
        if is_weighted or plain_sums is None:
            one = row_sums(self.inner, labels)
        else:
            one = plain_sums.to(labels.dtype)
        unit = self._unit_shares().to(labels.dtype)

        for part, rows in self._parts():
            at = self.at[part]
            if not is_weighted:
                rows = rows._replace(share=unit.index_select(0, rows.col))
            two = row_sums(rows, one) - returns[at, None] * labels[at]
            sums = torch.stack([one[at], two / UNIT], dim=1)
            if is_weighted:
                sums *= (self.count[at, None, None] / UNIT).double()
            yield part, sums.float()

    def _parts(self) -> Iterator[tuple[slice, Rows]]:
        ptr, col, share = self.outer
        if len(col) <= CHUNK_SIZE:
            yield slice(None), self.outer
            return
        for part in chunks(ptr):
            bounds = ptr[part.start : part.stop + 1]
            entries = slice(int(bounds[0]), int(bounds[-1]))
            shares = None if share is None else share[entries]
            yield part, Rows(bounds - bounds[0], col[entries], shares)

    def _unit_shares(self) -> Tensor:
        return UNIT // self.count.clamp(min=1)

    def returns(self, labels: Tensor) -> Tensor:
        """For each node, the weight in `label_sums` of the paths `v -> u -> v`."""
        ptr, col, share = self.inner
        out = torch.zeros_like(self.count)
        if not labels[self.at, -1].any():  # Then they bring nothing back.
            return out
        pairs = torch.empty_like(col, dtype=torch.long)
        loops = compiled.load('preparation', len(col) // compiled.ONCE, col)
        if loops is not None and share is None:
            starts, ends, keys = compiled.arrays(ptr, col, pairs)
            compiled.in_threads(
                lambda part: loops.write_pairs(part.start, part.stop, starts, ends, keys),
                chunks(ptr),
            )
            loops.add_twice(*compiled.arrays(sort(pairs), self._unit_shares().int(), out))
            return out

        for part in chunks(ptr):
            entries, row = row_of_entries(ptr, part)
            pairs[entries] = row.minimum(col[entries]) << 32 | row.maximum(col[entries])
        if share is not None:  # A pair that stands twice is an edge in both directions.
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


def row_sums(rows: Rows, values: Tensor) -> Tensor:
    """The product of the sparse matrix `rows` and `values`."""
    dtype = torch.int32 if len(rows.col) < 2**31 else torch.long
    return F.embedding_bag(
        rows.col.to(dtype),
        values,
        rows.ptr.to(dtype),
        mode='sum',
        per_sample_weights=None if rows.share is None else rows.share.to(values.dtype),
        include_last_offset=True,
    )
