"""Fits the level of a quantity: a linear model of the few columns that are in its units.

A net that reads ranks cannot follow a value past all that training saw, as last month's sales may
grow. So the net predicts only the distance from this level.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ...files import stored_as

MAX_COLUMNS = 3
MIN_EXAMPLES = 50
SHORTLIST = 8  # Each step of the selection fits this many columns.
# The first column, and each further one, must leave less than this share of the error.
FIRST_RATIO, FURTHER_RATIO = 0.75, 0.97
REWEIGHTINGS = 8
REACH = 3  # A column is followed this many times its range beyond the values of training.
FAR, WIDER = 2, 2  # Errors widen if, beyond `FAR` standard units, they are `WIDER` times as large.


@stored_as('level')
@dataclass(frozen=True)
class Level:
    """A level is a linear function of a few kept columns, in the standard units of the task.

    Attributes:
        places: The positions of its columns among the kept ones.
        bounds: The `[3, columns]` values that replace a missing one, a too small one and a too
            large one.
        weights: The `[1 + columns, outputs]` coefficients, with the intercept first.
    """

    places: tuple[int, ...]
    bounds: Tensor
    weights: Tensor

    @classmethod
    def fit(cls, columns: list[ndarray], targets: ndarray) -> 'Level | None':
        """Chooses columns by forward stepwise selection, with the least absolute deviations.

        The result is `None` if no column tells much about the `[n, outputs]` targets.
        """
        is_known = ~np.isnan(targets).any(1)
        if not columns or is_known.sum() < MIN_EXAMPLES:
            return None
        y = targets[is_known]
        x = np.stack(columns)[:, is_known].astype(float)
        fill = np.nan_to_num(np.ma.median(np.ma.masked_invalid(x), axis=1).filled(0))
        x = np.where(np.isnan(x), fill[:, None], x)
        chosen: list[int] = []
        weights, residual = _fit_line(x[chosen], y)
        while len(chosen) < MAX_COLUMNS:
            shortlist = np.argsort(-_correlations(x, residual), kind='stable')[:SHORTLIST].tolist()
            lines = {i: _fit_line(x[[*chosen, i]], y) for i in shortlist}
            errors = {i: np.abs(rest).mean() for i, (_, rest) in lines.items()}
            best = min(errors, key=lambda i: round(errors[i], 9))  # Equal columns must tie.
            if errors[best] >= (FURTHER_RATIO if chosen else FIRST_RATIO) * np.abs(residual).mean():
                break
            chosen.append(best)
            weights, residual = lines[best]
        if not chosen:
            return None
        low, high = x[chosen].min(1), x[chosen].max(1)
        bounds = np.stack([fill[chosen], low - REACH * (high - low), high + REACH * (high - low)])
        return cls(tuple(chosen), torch.from_numpy(bounds), torch.from_numpy(weights))

    def terms(self, columns: list[ndarray]) -> Tensor:
        """Returns the `[n, columns, outputs]` amount that each of its `columns` adds."""
        x = torch.from_numpy(np.stack(columns, axis=1)).double()
        fill, low, high = self.bounds
        return x.where(~x.isnan(), fill).clamp(low, high)[..., None] * self.weights[1:]

    def __call__(self, columns: list[ndarray]) -> Tensor:
        """Returns the `[n, outputs]` level, from the `[n]` values of each of its `columns`."""
        return (self.weights[0] + self.terms(columns).sum(1)).float()

    def baseline(self) -> list[ndarray]:
        """Returns its columns for one example that has no values, and so gets their medians."""
        return [np.full(1, np.nan) for _ in self.places]


def errors_widen(level: Tensor, targets: Tensor) -> bool:
    """Whether the errors grow with the level, as those of sales do. Both are `[n, outputs]`."""
    errors = (targets - level).abs()
    is_far = level.abs() > FAR
    return bool(errors[is_far].nanmean() > WIDER * errors[~is_far].nanmean())


def _correlations(x: ndarray, residual: ndarray) -> ndarray:
    """Returns the `[d]` absolute correlation of `[d, n]` `x` with `residual`, up to a factor.

    Both go through a signed square root first, so that a few outliers do not decide.
    """
    x = _signed_root(x - np.median(x[:, :1024], axis=1)[:, None])
    x = x - x.mean(1, keepdims=True)
    return np.abs(x @ _signed_root(residual)).sum(1) / (np.linalg.norm(x, axis=1) + 1e-300)


def _signed_root(values: ndarray) -> ndarray:
    return np.sign(values) * np.sqrt(np.abs(values))


def _fit_line(x: ndarray, y: ndarray) -> tuple[ndarray, ndarray]:
    """Fits `y` to `[d, n]` `x` with the least absolute deviations.

    The method is iteratively reweighted least squares.

    Returns:
        The `[1 + d, outputs]` coefficients, and the `[n, outputs]` residual.
    """
    shift, scale = x.mean(1), x.std(1) + 1e-300
    design = np.column_stack([np.ones(len(y)), (x.T - shift) / scale])
    row_weights = 1 / (1 + np.abs(y).mean(1, keepdims=True))
    for _ in range(REWEIGHTINGS):
        weighted = (design * row_weights).T
        coefficients = np.linalg.lstsq(weighted @ design, weighted @ y, rcond=None)[0]
        residual = y - design @ coefficients
        errors = np.abs(residual).mean(1, keepdims=True)
        row_weights = 1 / np.maximum(errors, 0.05 * errors.mean() + 1e-12)
    coefficients[1:] /= scale[:, None]
    coefficients[0] -= shift @ coefficients[1:]
    return coefficients, residual
