"""From the features of one type of node or edge to the narrow columns that means and cards hold."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...devices import CPU
from ...features import Features, subset
from ...features.scaling import Scaler, column_statistics
from ...graph.graph import Graph, Inputs, Subgraph
from ...typing import Stored
from ..columns import leading_components, sample_rows
from ..inputs import InputSteps, fit_inputs
from .hops import allocate

WIDTH, BAG_WIDTH = 64, 128  # The most columns, of a table and of a bag of words.
MIN_COMPONENTS = 16  # If there are more features, so many columns are left for what is no number.
FIT_ROWS, FIT_ELEMENTS = 2**17, 2**27
LIMIT = 16  # In spreads of a column.
RARE_SHARE = 0.05
RARE_SPREAD = 0.25  # A rare category or token is not blown up to the spread of a number.
CALENDAR = 0.95  # A feature that is so correlated with its row's time only tells the date.


@dataclass(frozen=True)
class Columns:
    """Numbers stay columns of their own while there is room. The rest become components."""

    inputs: Inputs
    steps: InputSteps
    scaler: Scaler
    basis: Tensor  # [width, f]
    offset: Tensor  # [width]

    @property
    def width(self) -> int:
        return len(self.basis)

    def __call__(self, table: Graph, rows: Tensor) -> Tensor:
        """float16 `[n, width]`. No bit of a row depends on which others are read with it."""
        x = subset(self.steps(table, may_convert=False), rows)
        out = allocate((len(rows), self.width), torch.half)
        basis = self.basis.double()
        for part, features in x.chunks(CPU):
            values = self.scaler(features).project(basis) - self.offset
            if not (is_finite := values.sum(1).isfinite()).all():
                raise table.not_finite(int(rows[part][~is_finite][0]))
            out[part] = values.clamp_(-LIMIT, LIMIT)
        return out

    def to_dict(self) -> Stored:
        return self.inputs.to_dict() | {
            'steps': self.steps.to_dict(),
            'scaler': (self.scaler.shift, self.scaler.scale, self.scaler.norm),
            'basis': self.basis,
            'offset': self.offset,
        }

    @classmethod
    def from_dict(cls, saved: Stored) -> 'Columns':
        steps = InputSteps.from_dict(saved['steps'])
        scaler = Scaler(*saved['scaler'])
        return cls(Inputs.from_dict(saved), steps, scaler, saved['basis'], saved['offset'])


def fit_columns(
    table: Graph, rows: Tensor, times: Tensor | None, scaling: str, missing: str
) -> tuple[Columns, Scaler]:
    """Learns from `rows` alone. Also returns the scaler for reading the features at full width.

    Args:
        times: Those of all rows, if they have any.
    """
    most = FIT_ROWS if table.x.is_sparse else min(FIT_ROWS, FIT_ELEMENTS // table.x.width)
    rows = rows[:: max(math.ceil(len(rows) / most), 1)]
    sample = table if len(rows) == table.num_nodes else Subgraph(table, rows)
    steps, whole = fit_inputs(sample, scaling, missing, True, CPU)
    x = steps(sample).apply(Tensor.cpu)
    if whole.norm > 0:
        return _with_basis(
            table, steps, whole, x, leading_components(x, whole, BAG_WIDTH, 0), True
        ), whole

    statistics = column_statistics(x)
    is_live = statistics.low < statistics.high
    if times is not None:
        is_date = _tells_the_date(steps.narrow(sample), times[rows])
        is_live[: len(is_date)] &= ~is_date
        scale = torch.ones(x.width).double() if whole.scale is None else whole.scale
        whole = replace(whole, scale=scale * is_live)
    is_flag = (statistics.low == 0) & (statistics.high == 1)
    is_flag &= (statistics.mean * statistics.num_rows).isclose(statistics.num_nonzero)
    is_flag |= torch.arange(x.width) >= steps.narrow(sample).width  # The tokens.
    is_rare = is_live & ~is_flag & (statistics.num_nonzero < RARE_SHARE * statistics.num_rows)
    if is_rare.sum() > WIDTH - MIN_COMPONENTS:  # So many are counts of words, and no measurements.
        is_flag |= is_rare
    spread = torch.where(is_flag, statistics.spread.clamp(min=RARE_SPREAD), statistics.spread)
    scaler = Scaler(None if x.is_sparse else statistics.mean, torch.where(is_live, 1 / spread, 0))

    numbers = (is_live & ~is_flag).nonzero().view(-1)
    if is_live.sum() > WIDTH and len(numbers) > WIDTH - MIN_COMPONENTS:
        return _with_basis(
            table, steps, scaler, x, leading_components(x, scaler, WIDTH, 0), True
        ), whole
    assert scaler.scale is not None
    others = replace(scaler, scale=scaler.scale * is_flag)
    rank = WIDTH - len(numbers)
    components = leading_components(x, others, rank, rank if is_live.sum() <= WIDTH else 0)
    basis = torch.cat([(numbers[:, None] == torch.arange(x.width)).float(), components])
    return _with_basis(table, steps, scaler, x, basis, False), whole


def _with_basis(
    table: Graph, steps: InputSteps, scaler: Scaler, x: Features, basis: Tensor, rescales: bool
) -> Columns:
    """Centres the columns. If it `rescales`, their mean square becomes 1 as well."""
    values = scaler(sample_rows(x, torch.Generator().manual_seed(0))).project(basis.double())
    offset = values.mean(0)
    size = 1.0
    if rescales and len(basis) > 0:
        size = max(float((values - offset).square().mean().sqrt()), 1e-6)
    return Columns(table.inputs, steps, scaler, basis / size, offset / size)


def _tells_the_date(x: Features, times: Tensor) -> Tensor:
    """`[f]`: the features that rise or fall with the time, as a year or a serial number does."""
    stride = max(x.num_rows * x.width // 2**22, 1)
    values = x.take(torch.arange(0, x.num_rows, stride)).dense().detach().cpu().double()
    times = times[::stride].double()
    if len(times.unique()) < 3:
        return torch.zeros(x.width, dtype=torch.bool)
    return (
        torch.cosine_similarity(values - values.mean(0), (times - times.mean())[:, None], 0).abs()
        > CALENDAR
    )
