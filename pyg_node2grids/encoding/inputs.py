"""From the features that a graph has to those that are scaled: gaps, ranks and tokens."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..features import Features
from ..features.matrix import View
from ..features.scaling import (
    ColumnStatistics,
    Scaler,
    column_statistics,
    first_row_not_finite,
    is_bag,
)
from ..features.tails import Tails
from ..features.tokens import Joined
from ..files import checksum
from ..graph.graph import Graph
from ..typing import Stored
from .placement import cheaper_form

TAILS_KEYS = ('columns', 'knots', 'scores', 'reach', 'flagged')


@dataclass(frozen=True)
class Gaps:
    """Fills NaN with the column's mean. Columns that had gaps in training get an indicator."""

    mean: Tensor  # float64 [f]
    flagged: Tensor  # The columns with an indicator.

    @classmethod
    def fit(cls, x: Features) -> 'Gaps':
        total, count = torch.zeros(2, x.width, dtype=torch.double, device=x.device)
        for _, part in x.chunks():
            rows = part.dense().detach().double()
            total += rows.nan_to_num(0, 0, 0).sum(0)
            count += (~rows.isnan()).sum(0)
        flagged = (count < x.num_rows).nonzero().view(-1)
        return cls((total / count.clamp(min=1)).cpu(), flagged.cpu())

    def __call__(self, x: Features) -> Features:
        fill = partial(_fill, self.mean.to(x.device), self.flagged.to(x.device))
        return View(x, None, fill, x.width + len(self.flagged))


def _fill(mean: Tensor, flagged: Tensor, rows: Tensor) -> Tensor:
    if rows.dtype not in (torch.float, torch.double):
        rows = rows.double()
    is_gap = rows.isnan()
    return torch.cat([torch.where(is_gap, mean.to(rows.dtype), rows), is_gap[:, flagged]], dim=1)


@dataclass(frozen=True)
class InputSteps:
    """Each step appends its features to those before it. A table's tokens come last."""

    gaps: Gaps | None = None
    tails: Tails | None = None
    center: Tensor | None = None  # Beside tokens. A scaler that shifts would fill in their zeros.

    @property
    def num_added(self) -> int:
        num_flags = 0 if self.gaps is None else len(self.gaps.flagged)
        return num_flags + (0 if self.tails is None else self.tails.num_added)

    def __call__(self, graph: Graph, may_convert: bool = True) -> Features:
        """The features, and if it `may_convert`, sparse or dense as is cheaper."""
        x = self.narrow(graph)
        if graph.tokens:
            x = Joined(x, graph.tokens, graph.origin)
        if not may_convert:
            return x
        key = None if self.gaps is self.tails is self.center is None else checksum(self.to_dict())
        return graph.once(('x', key), lambda: cheaper_form(x))

    def narrow(self, graph: Graph) -> Features:
        """All but the tokens."""
        x = graph.x
        if self.gaps is not None:
            x = self.gaps(x)
        if self.tails is not None:
            x = self.tails(x)
        if self.center is not None:
            x = View(x, None, partial(_subtract, self.center.to(x.device)))
        return x

    def check_finite(self, graph: Graph) -> None:
        if (row := first_row_not_finite(self(graph))) is not None:
            raise graph.not_finite(row)

    def to_dict(self) -> Stored:
        saved: Stored = {'gaps': None, 'tails': None, 'center': self.center}
        if self.gaps is not None:
            saved['gaps'] = {'mean': self.gaps.mean, 'flagged': self.gaps.flagged}
        if self.tails is not None:
            saved['tails'] = {key: getattr(self.tails, key) for key in TAILS_KEYS}
        return saved

    @classmethod
    def from_dict(cls, saved: Stored) -> 'InputSteps':
        gaps = tails = None
        if saved['gaps'] is not None:
            gaps = Gaps(saved['gaps']['mean'], saved['gaps']['flagged'])
        if saved['tails'] is not None:
            tails = Tails(*(saved['tails'][key] for key in TAILS_KEYS))
        return cls(gaps, tails, saved['center'])


def _subtract(center: Tensor, rows: Tensor) -> Tensor:
    return (rows - center).to(torch.promote_types(rows.dtype, torch.float))


def fit_inputs(
    graph: Graph, scaling: str, missing: str, adds_ranks: bool, device: torch.device
) -> tuple[InputSteps, Scaler]:
    """The steps, and the scaler of their result."""

    def measure(steps: InputSteps) -> ColumnStatistics:
        statistics = column_statistics(steps(graph), device)
        if not statistics.is_finite:
            steps.check_finite(graph)
        return statistics

    fills_gaps = missing == 'mean' or (missing == 'auto' and graph.is_table)
    steps = InputSteps(Gaps.fit(graph.x) if fills_gaps else None)
    statistics = measure(steps)
    is_number = _is_number(graph, statistics, len(statistics.mean))
    numbers = statistics.of(is_number)
    if scaling != 'auto' or not (numbers.low < numbers.high).any() or is_bag(numbers):
        return steps, Scaler.fit(scaling, statistics)

    tails = Tails.fit(graph.x, statistics.of(slice(graph.x.width))) if adds_ranks else None
    if tails is not None:
        first_rank = graph.x.width + steps.num_added
        is_number = _is_number(graph, statistics, len(statistics.mean) + tails.num_added)
        is_number[first_rank : first_rank + len(tails.columns)] = True
        steps = replace(steps, tails=tails)
        statistics = measure(steps)
    if is_number.all():
        return steps, Scaler.standard(statistics, unit_rows=True)

    scaler = Scaler.by_kind(statistics, is_number)
    if not graph.tokens:
        return steps, scaler
    center = (statistics.mean * is_number)[: graph.x.width + steps.num_added]
    return replace(steps, center=center), replace(scaler, shift=None)


def _is_number(graph: Graph, statistics: ColumnStatistics, width: int) -> Tensor:
    """`[width]`: which features are quantities of `x`, and not categories, flags or tokens."""
    is_number = torch.arange(width) < graph.x.width
    if graph.inputs.schema is not None:
        is_changed = ((statistics.low < 0) | (statistics.high > 1)).tolist()  # By the user, in `x`.
        for i, (name, column) in enumerate(graph.inputs.schema.values()):
            is_number[i] = name == column or is_changed[i]
    return is_number
