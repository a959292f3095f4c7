"""The level of a quantity: a straight line through the few columns that are in its units.

A net that reads ranks cannot follow a value past all that training saw, as last month's sales may
grow. So it predicts only the distance from this level.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ...files import stored_as

MAX_COLUMNS = 3
SHORTLIST = 8
FIRST_GAIN, FURTHER_GAIN = 0.75, 0.97  # The share of the error that may be left with a column.
REWEIGHTINGS = 8
REACH = 3  # A column is followed for so many times its range in training.
FAR, WIDER = 2, 2  # Errors widen if, so many spreads out, they are so many times as large.


@stored_as('level')
@dataclass(frozen=True)
class Level:
    """All in the standard units of the task.

    Attributes:
        places: Of its columns among the kept ones.
        bounds: `[3, columns]`: the value that stands for a missing one, the least and the largest.
        weights: `[1 + columns, outputs]`, the intercept first.
    """

    places: tuple[int, ...]
    bounds: Tensor
    weights: Tensor

    @classmethod
    def fit(cls, columns: list[ndarray], targets: ndarray) -> 'Level | None':
        """By the least absolute error. `None` if no column tells much of the `[n, t]` targets."""
        is_known = ~np.isnan(targets).any(1)
        if not columns or is_known.sum() < 50:
            return None
        y, x = targets[is_known], np.stack(columns)[:, is_known].astype(float)
        fill = np.nan_to_num(np.ma.median(np.ma.masked_invalid(x), axis=1).filled(0))
        x = np.where(np.isnan(x), fill[:, None], x)
        chosen: list[int] = []
        weights, residual = _line(x[chosen], y)
        while len(chosen) < MAX_COLUMNS:
            short = np.argsort(-_likeness(x, residual), kind='stable')[:SHORTLIST].tolist()
            lines = {i: _line(x[[*chosen, i]], y) for i in short}
            best = min(lines, key=lambda i: round(np.abs(lines[i][1]).mean(), 9))
            if (
                np.abs(lines[best][1]).mean()
                >= (FURTHER_GAIN if chosen else FIRST_GAIN) * np.abs(residual).mean()
            ):
                break
            chosen.append(best)
            weights, residual = lines[best]
        if not chosen:
            return None
        low, high = x[chosen].min(1), x[chosen].max(1)
        bounds = np.stack([fill[chosen], low - REACH * (high - low), high + REACH * (high - low)])
        return cls(tuple(chosen), *map(torch.from_numpy, (bounds, weights)))

    def terms(self, columns: list[ndarray]) -> Tensor:
        """`[n, columns, outputs]`: what each of its `columns` adds to the level."""
        x = torch.from_numpy(np.stack(columns, axis=1)).double()
        fill, low, high = self.bounds
        return x.where(~x.isnan(), fill).clamp(low, high)[..., None] * self.weights[1:]

    def __call__(self, columns: list[ndarray]) -> Tensor:
        """`[n, outputs]`."""
        return (self.weights[0] + self.terms(columns).sum(1)).float()


def errors_widen(level: Tensor, targets: Tensor) -> bool:
    """Whether the errors grow with the level, as those of sales do. Both are `[n, outputs]`."""
    errors, is_far = (targets - level).abs(), level.abs() > FAR
    return bool(errors[is_far].nanmean() > WIDER * errors[~is_far].nanmean())


def _likeness(x: ndarray, residual: ndarray) -> ndarray:
    """`[d]`: how far each row of `x` goes with the `[n, t]` residual, by their signed roots."""
    x, residual = (
        np.sign(v) * np.sqrt(np.abs(v))
        for v in (x - np.median(x[:, :1024], axis=1)[:, None], residual)
    )
    x = x - x.mean(1, keepdims=True)
    return np.abs(x @ residual).sum(1) / (np.linalg.norm(x, axis=1) + 1e-300)


def _line(x: ndarray, y: ndarray) -> tuple[ndarray, ndarray]:
    """The weights and the residual, by least squares that are weighed anew each time."""
    shift, scale = x.mean(1), x.std(1) + 1e-300
    design = np.column_stack([np.ones(len(y)), (x.T - shift) / scale])
    share = 1 / (1 + np.abs(y).mean(1, keepdims=True))
    for _ in range(REWEIGHTINGS):
        weighed = (design * share).T
        weights = np.linalg.lstsq(weighed @ design, weighed @ y, rcond=None)[0]
        residual = y - design @ weights
        errors = np.abs(residual).mean(1, keepdims=True)
        share = 1 / np.maximum(errors, 0.05 * errors.mean() + 1e-12)
    weights[1:] /= scale[:, None]
    weights[0] -= shift @ weights[1:]
    return weights, residual
