"""Holds candidate columns of a sample, and picks those that together explain its targets."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from ... import compiled
from .columns import Column

PERIODS = 8
GROUP_EXAMPLES = 50  # With so many at each time on average, each time is a group.
MAX_TARGETS = 16
MAX_POOL = 2**12
ROUND, SHORTLIST = 16, 256  # So many columns are picked at a time, from so many.
RIDGE = 0.05  # Keeps out a column that the chosen ones all but determine.
LUCK = 0.7  # By chance, a column explains about `1 / n` of the variance.


class Pool:
    """All values have the mean 0 in each group of times, so no column counts for telling the date.

    Args:
        times: `[n]`, in order.
        targets: `[n, c]`, with NaN where unknown.

    Attributes:
        residual: `[n, c]`, what the last `select` has left to explain.
        steadiness: The share of each column's variance that is not the calendar's.
    """

    def __init__(self, times: ndarray, targets: ndarray) -> None:
        n = len(times)
        count = max(min(PERIODS, n // GROUP_EXAMPLES), 1)
        self.periods = np.unique([*times.searchsorted(times[np.arange(count) * n // count]), n])
        self.groups = np.append(np.unique(times, return_index=True)[1], n)
        if len(self.groups) * GROUP_EXAMPLES > n:
            self.groups = self.periods
        target = torch.from_numpy(targets).float()
        parts = [part - part.nanmean(0) for part in target.tensor_split(self.groups[1:-1].tolist())]
        target = torch.cat(parts).nan_to_num(0)
        target = target[
            :, target.square().sum(0).argsort(descending=True, stable=True)[:MAX_TARGETS]
        ]
        self.target = target / target.norm().clamp(min=1e-12)
        self.residual, self.num_targets = self.target.numpy(), target.size(1)
        self.values: dict[Column, Tensor] = {}
        self.priors: dict[Column, float] = {}
        self.merits: dict[Column, float] = {}
        self.steadiness: dict[Column, float] = {}

    def add(
        self, made: Iterable[tuple[Column, ndarray]], prior: Callable[[Column], float], most: int
    ) -> list[Column]:
        """Keeps the `most` that say most about the `residual`, and returns them, the best first."""
        found = {
            column: squashed(_with_absence(column, values), self.groups) for column, values in made
        }
        self.steadiness |= {column: share for column, (_, share) in found.items()}
        columns = [column for column in found if self.steadiness[column] > 0]
        if not columns:
            return []
        x = torch.from_numpy(np.stack([found[column][0] for column in columns]))
        priors = torch.tensor([prior(column) * self.steadiness[column] for column in columns])
        merits = priors * self._merit(x, torch.from_numpy(self.residual), torch.ones(len(x)))
        best = _rounded(merits).argsort(descending=True, stable=True)[:most].tolist()
        for i in best:
            column = columns[i]
            self.values[column], self.priors[column], self.merits[column] = (
                x[i].clone(),
                float(priors[i]),
                float(merits[i]),
            )
        for column in sorted(self.values, key=self.merits.__getitem__)[:-MAX_POOL]:
            del self.values[column]
        return [columns[i] for i in best]

    def _merit(self, x: Tensor, target: Tensor, free: Tensor) -> Tensor:
        """`[p]`: the variance that each row of `x` would explain, less what varies by period."""
        parts = zip(self.periods, self.periods[1:], strict=False)
        covariance = torch.stack([x[:, a:b] @ target[a:b] for a, b in parts])
        steady = covariance.sum(0).square()
        if len(covariance) > 1:
            steady -= len(covariance) * covariance.var(0) / 2
        return (steady.sum(1).clamp(min=1e-12) / (free + RIDGE)).masked_fill(free < 1e-3, -1)

    def select(self, count: int) -> list[Column]:
        """Forward selection in a linear model, afresh."""
        columns, target = list(self.values), self.target
        if not columns:
            return []
        x = torch.stack(list(self.values.values()))
        priors = torch.tensor([self.priors[column] for column in columns])
        basis, free = x[:0], x.square().sum(1)  # `free` is what lies outside the orthonormal basis.
        chosen: list[Column] = []
        for start in range(0, count, ROUND):
            merits = _rounded(priors * self._merit(x, target, free))
            short = merits.argsort(descending=True, stable=True)[:SHORTLIST]
            rows = x[short]
            left = free[short]
            for _ in range(min(ROUND, count - start)):
                merit, at = _rounded(priors[short] * self._merit(rows, target, left)).max(0)
                is_luck = merit < LUCK * target.square().sum() / len(target)
                if merit < 0 or (is_luck and len(chosen) >= ROUND):
                    count = 0
                    break
                unit = F.normalize(rows[at] - (basis @ rows[at]) @ basis, dim=0)
                target = target - unit[:, None] * (unit @ target)
                left = left - (rows @ unit).square()
                basis = torch.cat([basis, unit[None]])
                chosen.append(columns[int(short[at])])
            if count == 0:
                break
            free = free - (x @ basis[start:].t()).square().sum(1)
        self.residual = target.numpy()
        return chosen


def squashed(values: ndarray, groups: ndarray) -> tuple[ndarray, float]:
    """As the loop `squash` has them, with its result."""
    out = np.empty(len(values), np.float32)
    return out, compiled.stream_loops().squash(np.ascontiguousarray(values, float), groups, out)


def _rounded(merits: Tensor) -> Tensor:
    """So that equal columns tie, however their sums were rounded, and the first is taken."""
    return merits.bfloat16().float()


def _with_absence(column: Column, values: ndarray) -> ndarray:
    """What has never happened counts as long ago."""
    is_age = getattr(column, 'kind', None) == 'age' or getattr(column, 'statistic', None) == 'since'
    return (
        np.nan_to_num(values, nan=2 * np.fmax.reduce(values, initial=0) + 1) if is_age else values
    )
