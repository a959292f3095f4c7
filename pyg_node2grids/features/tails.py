"""Mends columns that have gaps, or heavy tails.

Standardising would squeeze all but a few large values of a heavy tail to a point. So such a column
gets a second feature, each value's rank. The column itself stays, as a target may grow in
proportion to it. A few values that lie far beyond all others count as gaps, with a flag.
"""

from dataclasses import dataclass, fields
from functools import partial

import torch
from torch import Tensor

from ..files import stored_as
from .matrix import Features, map_rows
from .scaling import ColumnStatistics

MAX_WIDTH = 4096  # A wider matrix is no table of measurements.
TEST_ROWS, KNOT_ROWS = 512, 2**14
KNOTS = 65
LARGEST_SCORE = 3.0
HEAVY = 1.5  # The spread, in spreads of the middle values. A log-normal column has 1.7.
MIDDLE = 2.56  # From the 10th to the 90th percentile of a normal distribution.
WILD_SHARE = 0.03  # At most so many values are wild,
WILD_JUMP = 10  # and they lie so many times as far from the median as any other.


@stored_as('gaps')
@dataclass(frozen=True, eq=False)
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
        return map_rows(x, fill, x.width + len(self.flagged))


def _fill(mean: Tensor, flagged: Tensor, rows: Tensor) -> Tensor:
    if rows.dtype not in (torch.float, torch.double):
        rows = rows.double()
    is_gap = rows.isnan()
    return torch.cat([torch.where(is_gap, mean.to(rows.dtype), rows), is_gap[:, flagged]], dim=1)


@stored_as('tails')
@dataclass(frozen=True, eq=False)
class Tails:
    """Maps each of `columns` to normal scores, linearly between knots and flat beyond them."""

    columns: Tensor  # [h]
    knots: Tensor  # float64 [h, KNOTS], ascending. The middle one is the median.
    scores: Tensor  # float64 [h, KNOTS]. Equal knots have equal scores.
    reach: Tensor  # float64 [h]. A value that is farther from the median is wild.
    flagged: Tensor  # The places in `columns` of those with wild values.

    @classmethod
    def fit(cls, x: Features, statistics: ColumnStatistics) -> 'Tails | None':
        """`None` if no column needs it. `x` may have NaN, which are filled in `statistics`."""
        if x.width > MAX_WIDTH or x.num_rows < KNOTS:
            return None
        columns = _is_heavy(_sample(x, TEST_ROWS), statistics).nonzero().view(-1)
        if len(columns) == 0:
            return None
        samples = _sample(x, KNOT_ROWS, columns).unbind(1)
        extremes = torch.stack([statistics.low, statistics.high], 1)[columns]
        found = [_fit_column(*pair) for pair in zip(samples, extremes, strict=True)]
        knots, scores, reach = (torch.stack(parts) for parts in zip(*found, strict=True))
        return cls(columns, knots, scores, reach, reach.isfinite().nonzero().view(-1))

    def __call__(self, x: Features) -> Features:
        """`x` with the median for each wild value, then the scores, then the flags."""
        here = Tails(*(getattr(self, field.name).to(x.device) for field in fields(self)))
        return map_rows(x, here._map_rows, x.width + len(self.columns) + len(self.flagged))

    def _map_rows(self, rows: Tensor) -> Tensor:
        if rows.dtype not in (torch.float, torch.double):
            rows = rows.double()
        values = rows[:, self.columns].t().double().contiguous()
        median = self.knots[:, KNOTS // 2, None]
        is_wild = ((values - median).abs() > self.reach[:, None]) & values.isfinite()
        values = torch.where(is_wild, median, values)

        above = torch.searchsorted(self.knots, values).clamp(1, KNOTS - 1)
        start = self.knots.gather(1, above - 1)
        length = self.knots.gather(1, above) - start
        share = ((values - start) / length.where(length > 0, 1)).clamp(0, 1)
        scores = self.scores.gather(1, above - 1).lerp(self.scores.gather(1, above), share)

        rows = rows.index_copy(1, self.columns, values.t().to(rows.dtype))
        return torch.cat([rows, scores.t().to(rows.dtype), is_wild[self.flagged].t()], dim=1)


def _sample(x: Features, size: int, columns: Tensor | slice = slice(None)) -> Tensor:
    ids = torch.arange(x.num_rows)
    if x.num_rows > size:
        ids = torch.randint(x.num_rows, (size,), generator=torch.Generator().manual_seed(0))
    parts = [x.take(part).dense().detach().cpu()[:, columns] for part in ids.split(TEST_ROWS)]
    return torch.cat(parts).double()


def _is_heavy(sample: Tensor, statistics: ColumnStatistics) -> Tensor:
    """`[f]`. Zeros are left aside, so that an amount that is mostly zero is judged by the rest."""
    values = sample.where(sample != 0, torch.nan).t().sort().values
    count = (~values.isnan()).sum(1, keepdim=True)
    low, median, high = values.gather(1, (torch.tensor([0.1, 0.5, 0.9]) * count).long()).unbind(1)
    density = statistics.num_nonzero / statistics.num_rows
    usual = (high - low) / MIDDLE
    usual = torch.where((density < 1) | (usual == 0), usual.maximum(median.abs()), usual)
    return statistics.spread / density.sqrt() > HEAVY * usual


def _fit_column(sample: Tensor, extremes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The knots, their scores and the reach. `extremes` are the least and largest of all rows."""
    values = sample[~sample.isnan()].sort().values
    if len(values) == 0:
        values = extremes
    median = values[len(values) // 2]
    distances = (torch.cat([values, extremes]) - median).abs().sort().values
    far = distances[max(int((1 - WILD_SHARE) * len(values)) - 1, 0) :]
    is_jump = (far[1:] > WILD_JUMP * far[:-1]) & (far[:-1] > 0)
    reach = median.new_tensor(torch.inf)
    if is_jump.any():
        reach = WILD_JUMP * far[:-1][is_jump][0]

    values = values[(values - median).abs() <= reach]
    return *rank_knots(values, KNOTS), reach


def rank_knots(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Fits the rank-based inverse normal transform of the sorted `values`.

    Returns:
        `count` of the values, whose normal scores are about evenly spaced, and those scores.
    """
    levels = torch.special.ndtr(torch.linspace(-LARGEST_SCORE, LARGEST_SCORE, count).double())
    knots = values[(levels * len(values)).long()]
    ranks = torch.searchsorted(values, knots) + torch.searchsorted(values, knots, right=True)
    return knots, torch.special.ndtri(ranks.double() / (2 * len(values)))
