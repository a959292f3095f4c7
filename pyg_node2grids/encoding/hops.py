"""Means over the first and the second hop, in time linear in the edges."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.edges import LOW
from ..selection.adjacency import CHUNK_SIZE, Rows, chunks, row_of_entries, sort

UNIT = 2**16  # Shares are whole multiples of `1 / UNIT`. 256 sums of them are exact in float32.


class Hops:
    """The hops around the rows `at` of a graph. Its other rows need only be right one hop away."""

    def __init__(self, graph: Rows, at: Tensor) -> None:
        self.count = graph.ptr.diff()
        self.at = at
        if graph.share is not None:
            row = torch.repeat_interleave(self.count)
            total = torch.zeros_like(self.count).index_add_(0, row, graph.share.long())
            graph = graph._replace(share=graph.share.long() * UNIT // total[row].clamp_(min=1))
        self.inner = graph
        self.outer = graph.take(at)

    def means(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The means of `values`, `[m, d]`: over one hop for each row, and over two for `at`."""
        if self.inner.share is None:
            size = self.count.clamp(min=1)
        else:
            size = torch.full_like(self.count, UNIT)
        one = row_sums(self.inner, values).div_(size[:, None])
        return one, row_sums(self.outer, one).div_(size[self.at, None])

    def label_sums(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The means times the number of neighbours, without the paths that return to their start.

        The sums are of integers, or of a coarse lattice, so not even a rounding error depends on a
        node's own label.
        """
        is_weighted = self.inner.share is not None
        if is_weighted or any(part.frac().any() for part in labels.split(CHUNK_SIZE // 64)):
            labels = labels.double()
        returns = self._returns()[self.at, None].to(labels.dtype)
        one = row_sums(self.inner, labels)
        if is_weighted:
            factor = (self.count[self.at, None] / UNIT).double()
            first = one[self.at] * factor
        else:
            factor = one.new_ones(())
            first = one[self.at]
            one *= self._unit_shares()[:, None]
        two = row_sums(self.outer, one)
        del one
        two.addcmul_(returns, labels[self.at], value=-1)
        return first.float(), two.mul_(factor / UNIT).float()

    def _unit_shares(self) -> Tensor:
        return UNIT // self.count.clamp(min=1)

    def _returns(self) -> Tensor:
        """For each node, the weight in `label_sums` of the paths `v -> u -> v`."""
        ptr, col, share = self.inner
        pairs = torch.empty_like(col, dtype=torch.long)
        out = torch.zeros_like(self.count)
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
        for left, right in zip(
            pairs[:-1].split(CHUNK_SIZE), pairs[1:].split(CHUNK_SIZE), strict=True
        ):
            twice = left[left == right]
            low, high = twice >> 32, twice & LOW
            out.scatter_add_(0, low, unit.gather(0, high)).scatter_add_(
                0, high, unit.gather(0, low)
            )
        return out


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
