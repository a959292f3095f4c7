"""Imputes missing values, and adds ranks for columns with heavy tails.

Standardising would squeeze all but a few large values of a heavy-tailed column to a point. So such
a column gets a second feature, its rank-based inverse normal transform. The column itself stays, as
a target may grow in proportion to it. Outliers, which are a few values far beyond all others, are
replaced by the median and flagged.
"""

from dataclasses import dataclass, fields
from functools import partial

import torch
from torch import Tensor

from ..files import stored_as
from .matrix import Features, map_rows
from .statistics import ColumnStatistics

MAX_WIDTH = 4096  # A wider matrix is not a table of measurements.
TEST_ROWS, KNOT_ROWS = 512, 2**14  # Tails are tested, and knots fitted, on samples of these sizes.
KNOTS = 65
LARGEST_SCORE = 3.0
# A tail is heavy if the standard deviation is this many times its robust estimate, which comes from
# the interdecile range. A log-normal column has a ratio of 1.7.
HEAVY_RATIO = 1.5
NORMAL_INTERDECILE_RANGE = 2.56
OUTLIER_SHARE = 0.03  # At most this share of a column's values are outliers.
OUTLIER_JUMP = 10  # Outliers lie this many times as far from the median as any other value.


@stored_as('gaps')
@dataclass(frozen=True, eq=False)
class Gaps:
    """Mean imputation, with a missing-value indicator for each column that had NaN in training.

    Attributes:
        mean: The mean of each column, as float64 `[f]`.
        flagged: The columns that get an indicator.
    """

    mean: Tensor
    flagged: Tensor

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
        """Returns `x` with the mean in place of each NaN, followed by the indicators."""
        fill = partial(_fill, self.mean.to(x.device), self.flagged.to(x.device))
        return map_rows(x, fill, x.width + len(self.flagged))


def _fill(mean: Tensor, flagged: Tensor, rows: Tensor) -> Tensor:
    """Applies `Gaps` to dense `rows`."""
    if rows.dtype not in (torch.float, torch.double):
        rows = rows.double()
    is_gap = rows.isnan()
    return torch.cat([torch.where(is_gap, mean.to(rows.dtype), rows), is_gap[:, flagged]], dim=1)


@stored_as('tails')
@dataclass(frozen=True, eq=False)
class Tails:
    """Maps each heavy-tailed column to normal scores, linearly between knots and flat beyond them.

    Attributes:
        columns: The `[h]` heavy-tailed columns.
        knots: Their ascending quantiles, as float64 `[h, KNOTS]`. The middle one is the median.
        scores: The normal score of each knot, as float64 `[h, KNOTS]`. Equal knots have equal
            scores.
        reach: The distance from the median beyond which a value is an outlier, as float64 `[h]`.
        flagged: The positions in `columns` of the columns that had outliers.
    """

    columns: Tensor
    knots: Tensor
    scores: Tensor
    reach: Tensor
    flagged: Tensor

    @classmethod
    def fit(cls, x: Features, statistics: ColumnStatistics) -> 'Tails | None':
        """Returns the transform of the heavy-tailed columns of `x`, or `None` if there are none.

        `x` may have NaN, while `statistics` are those of `x` with its gaps filled.
        """
        if x.width > MAX_WIDTH or x.num_rows < KNOTS:
            return None
        columns = _is_heavy(_sample(x, TEST_ROWS), statistics).nonzero().view(-1)
        if len(columns) == 0:
            return None
        samples = _sample(x, KNOT_ROWS, columns).unbind(1)
        extremes = torch.stack([statistics.low, statistics.high], 1)[columns]
        fitted = [_fit_column(*pair) for pair in zip(samples, extremes, strict=True)]
        knots, scores, reach = (torch.stack(parts) for parts in zip(*fitted, strict=True))
        return cls(columns, knots, scores, reach, reach.isfinite().nonzero().view(-1))

    def __call__(self, x: Features) -> Features:
        """Returns `x` with the median for each outlier, followed by the scores and the flags."""
        on_device = Tails(*(getattr(self, field.name).to(x.device) for field in fields(self)))
        return map_rows(x, on_device._map_rows, x.width + len(self.columns) + len(self.flagged))

    def _map_rows(self, rows: Tensor) -> Tensor:
        """Applies the transform to dense `rows`, which may be NaN or infinite."""
        if rows.dtype not in (torch.float, torch.double):
            rows = rows.double()
        values = rows[:, self.columns].t().double().contiguous()
        median = self.knots[:, KNOTS // 2, None]
        is_outlier = ((values - median).abs() > self.reach[:, None]) & values.isfinite()
        values = torch.where(is_outlier, median, values)

        above = torch.searchsorted(self.knots, values).clamp(1, KNOTS - 1)
        start = self.knots.gather(1, above - 1)
        length = self.knots.gather(1, above) - start
        share = ((values - start) / length.where(length > 0, 1)).clamp(0, 1)
        scores = self.scores.gather(1, above - 1).lerp(self.scores.gather(1, above), share)

        rows = rows.index_copy(1, self.columns, values.t().to(rows.dtype))
        return torch.cat([rows, scores.t().to(rows.dtype), is_outlier[self.flagged].t()], dim=1)


def _sample(x: Features, size: int, columns: Tensor | slice = slice(None)) -> Tensor:
    """Returns `columns` of at most `size` rows, in a fixed random sample, as float64 on the CPU."""
    ids = torch.arange(x.num_rows)
    if x.num_rows > size:
        ids = torch.randint(x.num_rows, (size,), generator=torch.Generator().manual_seed(0))
    parts = [x.take(part).dense().detach().cpu()[:, columns] for part in ids.split(TEST_ROWS)]
    return torch.cat(parts).double()


def _is_heavy(sample: Tensor, statistics: ColumnStatistics) -> Tensor:
    """Returns a mask `[f]` of the heavy-tailed columns.

    Zeros are ignored, so an amount that is mostly zero is tested on its other values.
    """
    values = sample.where(sample != 0, torch.nan).t().sort().values
    count = (~values.isnan()).sum(1, keepdim=True)
    low, median, high = values.gather(1, (torch.tensor([0.1, 0.5, 0.9]) * count).long()).unbind(1)
    density = statistics.num_nonzero / statistics.num_rows
    robust = (high - low) / NORMAL_INTERDECILE_RANGE
    robust = torch.where((density < 1) | (robust == 0), robust.maximum(median.abs()), robust)
    return statistics.spread / density.sqrt() > HEAVY_RATIO * robust


def _fit_column(sample: Tensor, extremes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the knots, the scores and the reach of one column.

    `extremes` holds its minimum and its maximum over all rows, which `sample` may lack.
    """
    values = sample[~sample.isnan()].sort().values
    if len(values) == 0:
        values = extremes
    median = values[len(values) // 2]
    distances = (torch.cat([values, extremes]) - median).abs().sort().values
    far = distances[max(int((1 - OUTLIER_SHARE) * len(values)) - 1, 0) :]
    is_jump = (far[1:] > OUTLIER_JUMP * far[:-1]) & (far[:-1] > 0)
    reach = median.new_tensor(torch.inf)
    if is_jump.any():
        reach = OUTLIER_JUMP * far[:-1][is_jump][0]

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
