"""The statistics of each column, and a scaling that applies to any rows on their own."""

from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor
from torch_geometric.utils import scatter

from .. import compiled
from ..files import as_bytes, stored_as
from .matrix import DenseFeatures, Features, LazyFeatures, SparseFeatures

STATISTICS_SAVING = 8 * compiled.ONCE  # torch is quick too, so numba pays only on a larger `x`.
SCALINGS = ('auto', 'none', 'l1', 'l2', 'standard')
MIN_BAG_WIDTH = 32  # With fewer features, the length of a row is too valuable to lose.
MAX_TABLE_WIDTH = 4096  # A wider matrix is never taken for a table.
MAX_TABLE_COLUMNS = 24  # A row of a table has at most this many values that are not zero.
# A category gets this scale, where a number gets 1. With more, a net memorises rows by them.
CATEGORY_SCALE = 0.1
# A shift longer than this many scaled rows is not folded into a bias, as digits would cancel.
MAX_FOLDED_SHIFT = 16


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


@torch.no_grad()
def column_statistics(x: Features, device: torch.device | None = None) -> ColumnStatistics:
    """Returns the statistics of `x`, from one pass on `device`, which by default is that of `x`.

    The moments of the chunks are merged by the pairwise update of Chan, Golub and LeVeque
    ("Updating formulae and a pairwise algorithm for computing sample variances", 1979), which stays
    accurate for a column that is far from zero.
    """
    device = device or x.device
    count = 0
    mean, squares, nonzero = torch.zeros(3, x.width, dtype=torch.double, device=device)
    low = torch.full_like(mean, torch.inf)
    high = torch.full_like(mean, -torch.inf)
    for _, part in x.chunks(device):
        moments = _moments(part, x.num_rows * x.width)
        share = part.num_rows / (count + part.num_rows)
        step = moments.mean - mean
        squares += moments.squares + step.square() * (count * share)
        mean += step * share
        low = low.minimum(moments.low)
        high = high.maximum(moments.high)
        nonzero += moments.num_nonzero
        count += part.num_rows
    spread = (squares / max(count, 1)).sqrt()
    return ColumnStatistics(count, *(t.cpu() for t in (nonzero, mean, spread, low, high)))


class _Moments(NamedTuple):
    """The statistics `[f]` of one chunk. `squares` sums the squared distances from `mean`."""

    num_nonzero: Tensor
    mean: Tensor
    squares: Tensor
    low: Tensor
    high: Tensor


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


@stored_as('scaler')
@dataclass(frozen=True)
class Scaler:
    """Computes `(x - shift) * scale`, and then divides each row by its p-norm, with p = `norm`.

    A step is skipped if its field is `None` or 0.
    """

    shift: Tensor | None = None
    scale: Tensor | None = None
    norm: int = 0

    @classmethod
    def fit(cls, scaling: str, columns: ColumnStatistics) -> 'Scaler':
        """Returns the scaler for one of `SCALINGS`.

        `'auto'` gives the rows of a bag of words an L2 norm of one, and standardises other
        features.
        """
        if scaling == 'none':
            return cls()
        peak = columns.high.maximum(-columns.low)
        varies = columns.low < columns.high
        if scaling in ('l1', 'l2'):
            return cls(scale=_unless_ones(_unit(peak).expand_as(peak)), norm=int(scaling[1]))

        if scaling == 'standard' or not is_bag(columns):
            return cls.standard(columns, unit_rows=scaling == 'auto')

        # A bag keeps its zeros. A stray column in large units must not take over the row.
        limit = 10 * peak[varies].median() if varies.any() else 1
        scale = torch.where(peak > limit, limit / peak, 1).masked_fill(~varies & (peak > 0), 0)
        return cls(scale=_unless_ones(scale * _unit(peak * scale)), norm=2)

    @classmethod
    def standard(cls, columns: ColumnStatistics, unit_rows: bool) -> 'Scaler':
        """Returns the scaler that standardises each column, and zeroes the constant ones.

        With `unit_rows`, rows get a length of about one, so that the learning rate for a bag of
        words fits them too.
        """
        varies = columns.low < columns.high
        scale = torch.where(varies, 1 / columns.spread, 0)
        if not (fits := scale.float().isfinite() & (scale.float() > 0) | ~varies).all():
            column = int((~fits).nonzero()[0])
            peak = max(columns.high[column], -columns.low[column])
            raise ValueError(
                f"Column {column} of 'x' has values up to {float(peak):.0e}, which are "
                'too large or too small for float32: change its unit'
            )
        return cls(columns.mean, scale / max(int(varies.sum()), 1) ** 0.5 if unit_rows else scale)

    @classmethod
    def by_kind(cls, columns: ColumnStatistics, is_number: Tensor) -> 'Scaler':
        """Returns the scaler that standardises numbers, and gives the rest `CATEGORY_SCALE`.

        So a category or a text counts as one column, however many features it has.
        """
        numbers = cls.standard(columns, unit_rows=False).scale
        assert numbers is not None
        scale = torch.where(is_number, numbers, CATEGORY_SCALE * (numbers > 0))
        return cls(columns.mean, scale / (scale * columns.spread).norm())

    def live_columns(self, width: int) -> Tensor:
        """Returns the columns whose scale is not zero."""
        return torch.arange(width) if self.scale is None else self.scale.nonzero().view(-1).cpu()

    def to(self, device: torch.device) -> 'Scaler':
        if all(t is None or t.device == device for t in (self.shift, self.scale)):
            return self
        shift, scale = (None if t is None else t.to(device) for t in (self.shift, self.scale))
        return Scaler(shift, scale, self.norm)

    def try_project(self, x: Features, weight: Tensor) -> Tensor | None:
        """Returns `self(x).project(weight)` in one pass, by folding the scaler into `weight`.

        The result is `None` where that would be inexact, or no faster.
        """
        if not isinstance(x, DenseFeatures) or x.num_rows < len(weight) or self.norm:
            return None
        is_float = x.dense().dtype == weight.dtype == torch.float32
        if not (is_float and x.dense().is_cpu) or torch.is_autocast_enabled('cpu'):
            return None
        if self.shift is None or self.scale is None:
            return None
        if (self.shift * self.scale).norm() > MAX_FOLDED_SHIFT:
            return None
        weight = weight * self.scale.float()
        return F.linear(x.dense().detach(), weight, -(weight @ self.shift.float()))

    @torch.no_grad()
    def __call__(
        self, x: Features, dtype: torch.dtype = torch.float32, inplace: bool = False
    ) -> Features:
        """Returns `x` scaled, as `dtype`. With `inplace`, a dense `x` may be overwritten."""
        if isinstance(x, SparseFeatures) and self.shift is None:
            value = x.value.to(_exact_dtype(x.value))
            if self.scale is not None:
                value = value * self.scale.to(value.dtype)[x.col]
            if self.norm:
                row = x.rows()
                length = scatter(value.abs() ** self.norm, row, 0, x.num_rows) ** (1 / self.norm)
                value = value / length.masked_fill_(length == 0, 1)[row]
            return SparseFeatures(x.ptr, x.col, value.to(dtype), x.width)

        rows = x.dense()
        out = rows.to(_exact_dtype(rows))
        target = out if inplace or out is not rows else torch.empty_like(out)
        if self.shift is not None:
            out = torch.sub(out, self.shift.to(out.dtype), out=target)
        if self.scale is not None:
            out = torch.mul(out, self.scale.to(out.dtype), out=target)
        if self.norm:
            length = torch.linalg.vector_norm(out, self.norm, dim=1, keepdim=True)
            out = torch.div(out, length.masked_fill_(length == 0, 1), out=target)
        return DenseFeatures(out.detach().to(dtype).contiguous())


def is_bag(columns: ColumnStatistics) -> bool:
    """Returns whether the features are mostly zeros, as a bag of words is.

    A table is not a bag, even if it has only a few measurements beside many one-hot categories.
    """
    is_counted = (columns.low < columns.high) | (columns.high == 0)
    density = columns.num_nonzero[is_counted] / columns.num_rows
    is_full = density > 0.9
    is_flag = ((columns.low == 0) & (columns.high == 1))[is_counted]
    has_measurement = bool((is_full & ~is_flag).any()) and density.sum() <= MAX_TABLE_COLUMNS
    has_many_full = 5 * is_full.sum() > density.sum()
    is_table = len(density) <= MAX_TABLE_WIDTH and (has_measurement or has_many_full)
    return len(density) >= MIN_BAG_WIDTH and bool(density.mean() < 0.5) and not is_table


def _exact_dtype(x: Tensor) -> torch.dtype:
    """Returns the type to scale `x` in. A timestamp must keep its digits until it is shifted."""
    return torch.double if x.dtype in (torch.double, torch.long, torch.int) else torch.float


def _unit(peak: Tensor) -> Tensor:
    """Returns a factor that keeps the squares of values up to `peak` within float32."""
    top = peak.max()
    return 1 / top if top > 1e9 or 0 < top < 1e-9 else torch.ones_like(top)


def _unless_ones(scale: Tensor) -> Tensor | None:
    """Returns `scale`, or `None` if it would change nothing."""
    return None if (scale == 1).all() else scale.contiguous()


class ScaledFeatures(LazyFeatures):
    """A view of `x` that scales rows as they are read, and leaves `x` as it is."""

    def __init__(self, x: Features, scaler: Scaler, dtype: torch.dtype = torch.float) -> None:
        super().__init__(x.take, x)
        self.x = x
        self.scaler = scaler.to(x.device)
        self.dtype = dtype
        self.num_bytes = x.num_bytes
        self.is_large = True
        self.is_sparse = x.is_sparse and scaler.shift is None

    def take(self, ids: Tensor) -> Features:
        return self.scaler(self.x.take(ids), self.dtype, inplace=True)

    def narrow(self, start: int, end: int) -> Features:
        return self.scaler(self.x.narrow(start, end), self.dtype)

    def project(self, weight: Tensor) -> Tensor:
        out = self.scaler.try_project(self.x, weight)
        return super().project(weight) if out is None else out

    def project_rows(self, ids: Tensor, weight: Tensor) -> Tensor:
        rows = self.x.take(ids)
        if (out := self.scaler.try_project(rows, weight)) is not None:
            return out
        return self.scaler(rows, self.dtype, inplace=True).project(weight)
