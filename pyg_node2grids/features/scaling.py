"""A scaling that applies to any rows on their own."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import scatter

from ..files import stored_as
from .matrix import DenseFeatures, Features, LazyFeatures, SparseFeatures
from .statistics import ColumnStatistics

SCALINGS = ('auto', 'none', 'l1', 'l2', 'standard')
MIN_BAG_WIDTH = 32  # With fewer features, the length of a row is too valuable to lose.
MAX_TABLE_WIDTH = 4096  # A wider matrix is never taken for a table.
MAX_TABLE_COLUMNS = 24  # A row of a table has at most this many values that are not zero.
# A category gets this scale, where a number gets 1. With more, a net memorises rows by them.
CATEGORY_SCALE = 0.1
# A shift longer than this many scaled rows is not folded into a bias, as digits would cancel.
MAX_FOLDED_SHIFT = 16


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
