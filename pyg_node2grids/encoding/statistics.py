"""Passes over all of `x`: the statistics of each column, the search for NaN, and a hash."""

from types import ModuleType
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from .. import compiled
from ..data.features.matrix import Features, SparseFeatures
from ..files import as_bytes

STATISTICS_SAVING = 8 * compiled.ONCE  # torch's own passes are quick too.


class ColumnStatistics(NamedTuple):
    """The tensors are float64 `[f]`, on the CPU."""

    num_rows: int
    num_nonzero: Tensor
    mean: Tensor
    spread: Tensor
    low: Tensor
    high: Tensor

    def of(self, columns: Tensor | slice) -> 'ColumnStatistics':
        return ColumnStatistics(self.num_rows, *(values[columns] for values in self[1:]))

    @property
    def is_finite(self) -> bool:
        """Whether all of `x` is. A NaN shows in its column's least and largest value."""
        return self.num_rows == 0 or bool((self.low.isfinite() & self.high.isfinite()).all())


@torch.no_grad()
def column_statistics(x: Features, device: torch.device | None = None) -> ColumnStatistics:
    """The sums are taken on `device`, by default that of `x`."""
    device = device or x.device
    count = 0
    mean, squares, nonzero = torch.zeros(3, x.width, dtype=torch.double, device=device)
    low = torch.full_like(mean, torch.inf)
    high = torch.full_like(mean, -torch.inf)
    for _, part in x.chunks(device):
        found = _moments(part, x.num_rows * x.width)
        # Chan's update, which stays exact for a column that is far from zero.
        share = part.num_rows / (count + part.num_rows)
        step = found.mean - mean
        squares += found.squares + step.square() * (count * share)
        mean += step * share
        low = low.minimum(found.low)
        high = high.maximum(found.high)
        nonzero += found.num_nonzero
        count += part.num_rows
    spread = (squares / max(count, 1)).sqrt()
    return ColumnStatistics(count, *(t.cpu() for t in (nonzero, mean, spread, low, high)))


class _Moments(NamedTuple):
    num_nonzero: Tensor
    mean: Tensor
    squares: Tensor  # About the mean.
    low: Tensor
    high: Tensor


def _moments(part: Features, elements_in_all: int) -> _Moments:
    if isinstance(part, SparseFeatures):
        return _of_sparse(part)
    rows = part.dense()
    loops = compiled.load('statistics', elements_in_all // STATISTICS_SAVING, rows)
    if loops is None or not rows.is_floating_point():
        return _of_dense(rows)
    return _of_floats(loops, rows)


def _of_dense(x: Tensor) -> _Moments:
    low = x.amin(0).double()
    high = x.amax(0).double()
    x = x.to(torch.double, copy=True)
    nonzero = x.sign().square_().sum(0)
    mean = x.mean(0)
    return _Moments(nonzero, mean, x.sub_(mean).square_().sum(0), low, high)


def _of_floats(loops: ModuleType, x: Tensor) -> _Moments:
    nonzero = x.new_zeros(x.size(1))  # A part has too few rows for float32 to miscount.
    low = x[0].clone()
    high = x[0].clone()
    total, squares = x.new_zeros(2, x.size(1), dtype=torch.double)
    loops.add_rows(*compiled.arrays(x, nonzero, low, high, total, squares))
    low.masked_fill_(total.isnan(), torch.nan)
    squares = (squares - total.square() / len(x)).clamp_(min=0)
    return _Moments(nonzero, x[0] + total / len(x), squares, low.double(), high.double())


def _of_sparse(x: SparseFeatures) -> _Moments:
    value = x.value.double()
    zeros = x.num_rows - x.col.bincount(minlength=x.width)
    mean = x.col.bincount(value, x.width) / x.num_rows
    squares = x.col.bincount((value - mean[x.col]).square(), x.width) + zeros * mean.square()
    start = value.new_zeros(x.width).masked_fill_(zeros == 0, torch.inf)
    low = start.scatter_reduce(0, x.col, value, 'amin')
    high = start.neg().scatter_reduce(0, x.col, value, 'amax')
    nonzero = x.col[value != 0].bincount(minlength=x.width)
    return _Moments(nonzero, mean.double(), squares.double(), low, high)


def digest(x: Features) -> str:
    """A hash of all values. Checkpoints hold it, so it must not change."""
    digests = [xxhash.xxh3_128() for _ in range(3)]
    for _, part in x.chunks():
        if isinstance(part, SparseFeatures):
            tensors = [part.value, part.col, part.ptr.diff()]
        else:
            tensors = [part.dense()]
        for each, tensor in zip(digests, tensors, strict=False):
            each.update(as_bytes(tensor))
    return ''.join(each.hexdigest() for each in digests)


def first_row_not_finite(x: Features) -> int | None:
    for rows, part in x.chunks():
        values = part.value if isinstance(part, SparseFeatures) else part.dense()
        if not values.is_floating_point() or values.numel() == 0:
            continue
        if not torch.stack(values.detach().aminmax()).isfinite().all():  # One pass, and no copy.
            at = (~values.isfinite()).nonzero()[0, 0]
            return rows.start + int(part.rows()[at] if isinstance(part, SparseFeatures) else at)
    return None
