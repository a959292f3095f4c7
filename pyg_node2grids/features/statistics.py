"""What one pass over all rows finds: the statistics of each column, a hash, or a bad value."""

from collections.abc import Iterable
from types import ModuleType
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from .. import compiled
from ..devices import CPU
from ..files import VERSION, as_bytes, checksum
from ..workspace import Workspace, row_pieces
from .matrix import Features, SparseFeatures

STATISTICS_SAVING = 8 * compiled.ONCE  # torch is quick too, so numba pays only on a larger `x`.


class ColumnStatistics(NamedTuple):
    """The statistics of each column, as float64 tensors of shape `[f]` on the CPU.

    `spread` is the standard deviation, and `low` and `high` are the minimum and the maximum.
    """

    num_rows: int
    num_nonzero: Tensor
    mean: Tensor
    spread: Tensor
    low: Tensor
    high: Tensor

    def of(self, columns: Tensor | slice) -> 'ColumnStatistics':
        """Returns the statistics of some of the columns."""
        return ColumnStatistics(self.num_rows, *(values[columns] for values in self[1:]))

    @property
    def is_finite(self) -> bool:
        """Whether all values are finite. A NaN shows in the `low` and `high` of its column."""
        return self.num_rows == 0 or bool((self.low.isfinite() & self.high.isfinite()).all())


class _Moments(NamedTuple):
    """The statistics `[f]` of some rows. `squares` sums the squared distances from `mean`."""

    num_nonzero: Tensor
    mean: Tensor
    squares: Tensor
    low: Tensor
    high: Tensor

    def statistics(self, num_rows: int) -> ColumnStatistics:
        spread = (self.squares / max(num_rows, 1)).sqrt()
        values = self.num_nonzero, self.mean, spread, self.low, self.high
        return ColumnStatistics(num_rows, *(t.cpu() for t in values))


def column_statistics(x: Features, device: torch.device | None = None) -> ColumnStatistics:
    """Returns the statistics of `x`, from one pass on `device`, which by default is that of `x`."""
    return _of_rows(x, slice(None), device or x.device).statistics(x.num_rows)


def stored_statistics(x: Features, x_digest: str, workspace: Workspace) -> ColumnStatistics:
    """Returns the statistics of `x` from pieces, which `workspace` may keep and share."""
    spans = row_pieces(x.num_rows)
    first_row = x.take(torch.arange(1)).dense()  # It tells the type and the width.
    name = f'statistics-{checksum([VERSION, x_digest, first_row, spans[0].stop])}'
    pieces = workspace.pieces(name, len(spans), lambda i: _of_rows(x, spans[i], CPU), torch.double)
    counts = [span.stop - span.start for span in spans]
    moments = [_Moments(*piece.view(-1, x.width)) for piece in pieces]
    return _merged(zip(counts, moments, strict=True), x.width, CPU).statistics(x.num_rows)


@torch.no_grad()
def _of_rows(x: Features, rows: slice, device: torch.device) -> _Moments:
    """Returns the moments of some `rows`, which are read in chunks."""
    chunks = (chunk for _, chunk in x.chunks(device, rows))
    parts = ((chunk.num_rows, _moments(chunk, x.num_rows * x.width)) for chunk in chunks)
    return _merged(parts, x.width, device)


def _merged(parts: Iterable[tuple[int, _Moments]], width: int, device: torch.device) -> _Moments:
    """Returns the moments of all rows, from the number of rows and the moments of each part.

    This is the pairwise update of Chan, Golub and LeVeque ("Updating formulae and a pairwise
    algorithm for computing sample variances", 1979), which stays accurate for a column that is far
    from zero.
    """
    count = 0
    mean, squares, nonzero = torch.zeros(3, width, dtype=torch.double, device=device)
    low = torch.full_like(mean, torch.inf)
    high = torch.full_like(mean, -torch.inf)
    for num_rows, moments in parts:
        share = num_rows / (count + num_rows)
        step = moments.mean - mean
        squares += moments.squares + step.square() * (count * share)
        mean += step * share
        low = low.minimum(moments.low)
        high = high.maximum(moments.high)
        nonzero += moments.num_nonzero
        count += num_rows
    return _Moments(nonzero, mean, squares, low, high)


def _moments(part: Features, elements_in_all: int) -> _Moments:
    """Returns the moments of one chunk.

    `elements_in_all` decides whether numba is worth loading.
    """
    if isinstance(part, SparseFeatures):
        return _of_sparse(part)
    rows = part.dense()
    if rows.dtype in (torch.half, torch.bfloat16):
        rows = rows.float()
    loops = compiled.load(elements_in_all // STATISTICS_SAVING, rows)
    if loops is None or not rows.is_floating_point():
        return _of_dense(rows)
    return _of_floats(loops, rows)


def _of_dense(x: Tensor) -> _Moments:
    """Returns the moments of a dense chunk, in plain torch."""
    low = x.amin(0).double()
    high = x.amax(0).double()
    x = x.to(torch.double, copy=True)
    nonzero = x.sign().square_().sum(0)
    mean = x.mean(0)
    return _Moments(nonzero, mean, x.sub_(mean).square_().sum(0), low, high)


def _of_floats(loops: ModuleType, x: Tensor) -> _Moments:
    """Returns the moments of a dense chunk of float32, from one compiled loop."""
    nonzero = x.new_zeros(x.size(1))  # A part has too few rows for float32 to miscount.
    low = x[0].clone()
    high = x[0].clone()
    total, squares = x.new_zeros(2, x.size(1), dtype=torch.double)
    loops.add_rows(*compiled.arrays(x, nonzero, low, high, total, squares))
    low.masked_fill_(total.isnan(), torch.nan)
    squares = (squares - total.square() / len(x)).clamp_(min=0)
    return _Moments(nonzero, x[0] + total / len(x), squares, low.double(), high.double())


def _of_sparse(x: SparseFeatures) -> _Moments:
    """Returns the moments of a sparse chunk, whose implicit zeros count too."""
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
    """Returns a hash of all values. Checkpoints hold it, so it must not change."""
    hashers = [xxhash.xxh3_128() for _ in range(3)]
    for _, part in x.chunks():
        if isinstance(part, SparseFeatures):
            tensors = [part.value, part.col, part.ptr.diff()]
        else:
            tensors = [part.dense()]
        for hasher, tensor in zip(hashers, tensors, strict=False):
            hasher.update(as_bytes(tensor))
    return ''.join(hasher.hexdigest() for hasher in hashers)


def first_row_not_finite(x: Features) -> int | None:
    """Returns the first row that has a NaN or an infinite value, or `None`."""
    for rows, part in x.chunks():
        values = part.value if isinstance(part, SparseFeatures) else part.dense()
        if not values.is_floating_point() or values.numel() == 0:
            continue
        if not torch.stack(values.detach().aminmax()).isfinite().all():  # This makes no copy.
            at = (~values.isfinite()).nonzero()[0, 0]
            return rows.start + int(part.rows()[at] if isinstance(part, SparseFeatures) else at)
    return None
