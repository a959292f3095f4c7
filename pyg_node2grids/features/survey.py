"""One pass over all of `x`, which finds NaN, and takes the statistics of each column and a hash."""

from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from ..files import as_bytes
from .matrix import Features, SparseFeatures


class Survey(NamedTuple):
    """The statistics are float64 vectors on the CPU."""

    num_rows: int
    num_nonzero: Tensor
    mean: Tensor
    spread: Tensor
    low: Tensor
    high: Tensor
    digest: str | None = None


class NotFiniteError(ValueError):
    def __init__(self, row: int) -> None:
        super().__init__(row)
        self.row = row

    def __str__(self) -> str:
        return f"'x' has a NaN or infinite value in row {self.row}"


@torch.no_grad()
def survey(x: Features, with_digest: bool = False) -> Survey:
    count, digests = 0, [xxhash.xxh3_128() for _ in range(3)]
    mean, squares, nonzero = torch.zeros(3, x.width, dtype=torch.double, device=x.device)
    low, high = torch.full_like(mean, torch.inf), torch.full_like(mean, -torch.inf)
    for rows, part in x.chunks():
        _check_finite(part, rows.start)
        if with_digest:
            for digest, tensor in zip(digests, _stored(part), strict=False):
                digest.update(as_bytes(tensor))
        found = _of_sparse(part) if isinstance(part, SparseFeatures) else _of_dense(part.dense())
        # Chan's update, which stays exact for a column that is far from zero.
        share, step = part.num_rows / (count + part.num_rows), found.mean - mean
        squares += found.squares + step.square() * (count * share)
        mean += step * share
        low, high = low.minimum(found.low), high.maximum(found.high)
        count, nonzero = count + part.num_rows, nonzero + found.num_nonzero
    spread = (squares / max(count, 1)).sqrt()
    statistics = [t.cpu() for t in (nonzero, mean, spread, low, high)]
    joined = ''.join(digest.hexdigest() for digest in digests) if with_digest else None
    return Survey._make([count, *statistics, joined])


class _Moments(NamedTuple):
    num_nonzero: Tensor
    mean: Tensor
    squares: Tensor  # About the mean.
    low: Tensor
    high: Tensor


def _of_dense(x: Tensor) -> _Moments:
    low, high = x.amin(0).double(), x.amax(0).double()
    x = x.to(torch.double, copy=True)
    nonzero = x.sign().square_().sum(0)
    mean = x.mean(0)
    return _Moments(nonzero, mean, x.sub_(mean).square_().sum(0), low, high)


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


def _stored(x: Features) -> list[Tensor]:
    return [x.value, x.col, x.ptr.diff()] if isinstance(x, SparseFeatures) else [x.dense()]


def _check_finite(x: Features, first_row: int) -> None:
    values = x.value if isinstance(x, SparseFeatures) else x.dense()
    if not values.is_floating_point() or values.numel() == 0:
        return
    if not torch.stack(values.aminmax()).isfinite().all():  # One pass, and no copy.
        at = (~values.isfinite()).nonzero()[0, 0]
        raise NotFiniteError(first_row + int(x.rows()[at] if isinstance(x, SparseFeatures) else at))
