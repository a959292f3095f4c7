"""Holds the candidate columns of a sample, and picks those that together explain its targets.

In the shapes, `n` counts the examples, `c` the targets and `p` the candidates.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ...encoding.relevance import RIDGE, ForwardSelection
from .expressions import Column, Field, Pair, Window
from .loops import stream_loops

PERIODS = 8  # A column's effect is compared across this many periods of time.
GROUP_EXAMPLES = 50  # With this many examples at each time on average, each time is a group.
MAX_TARGETS = 16
MAX_POOL = 2**12
ROUND, SHORTLIST = 16, 256  # A round of selection picks `ROUND` of the `SHORTLIST` best columns.
MIN_GAIN = 0.7  # A column must explain this much of the `1 / n` that one explains by chance.
# Far columns are many, so one of them may win by chance. Each link multiplies a gain by this.
LINK_DISCOUNT = 0.7


class Entry(NamedTuple):
    """An entry is a candidate in the pool.

    Attributes:
        values: The `[n]` values, as `standardize` gives them.
        prior: The factor by which its gain is discounted.
        gain: The discounted variance of the residual that it explained when it was ranked.
    """

    column: Column
    values: Tensor
    prior: float
    gain: float


class Pool:
    """A pool ranks candidates one by one, and chooses among them by forward stepwise selection.

    Targets and values have the mean 0 within each group of times, as in a model with time fixed
    effects. So no column gets credit for telling the date.

    Args:
        times: The ascending `[n]` times of the examples.
        targets: The `[n, c]` targets, with NaN for an unknown one.

    Attributes:
        periods, groups: The position at which each period and each group starts, and then `n`.
        residual: The `[n, c]` part of the targets that the last `select` has left to explain.
        within_share: The share of each ranked column's variance that lies within the groups.
    """

    def __init__(self, times: ndarray, targets: ndarray) -> None:
        n = len(times)
        num_periods = max(min(PERIODS, n // GROUP_EXAMPLES), 1)
        cuts = times[np.arange(num_periods) * n // num_periods]
        self.periods = np.unique([*times.searchsorted(cuts), n])  # Equal times stay together.
        self.groups = np.append(np.unique(times, return_index=True)[1], n)
        if len(self.groups) * GROUP_EXAMPLES > n:
            self.groups = self.periods
        parts = torch.from_numpy(targets).float().tensor_split(self.groups[1:-1].tolist())
        centred = torch.cat([part - part.nanmean(0) for part in parts]).nan_to_num(0)
        by_variance = centred.square().sum(0).argsort(descending=True, stable=True)
        centred = centred[:, by_variance[:MAX_TARGETS]]
        self.targets = centred / centred.norm().clamp(min=1e-12)
        self.residual = self.targets.numpy()
        self.entries: dict[Column, Entry] = {}
        self.within_share: dict[Column, float] = {}

    def rank(
        self, made: Iterable[tuple[Column, ndarray]], most: int, discount: float = 1.0
    ) -> list[Entry]:
        """Returns the `most` columns that each explain most of the `residual`, the best first.

        A column's gain is discounted by its distance, by its `within_share` and by `discount`. The
        entries are not added to the pool, so several threads may rank at once.
        """
        vectors, prior = {}, {}
        for column, values in made:
            vector, share = standardize(_fill_ages(column, values), self.groups)
            self.within_share[column] = share
            if share > 0:
                vectors[column] = vector
                prior[column] = discount * LINK_DISCOUNT ** _distance(column) * share
        if not vectors:
            return []
        columns = list(vectors)
        x = torch.from_numpy(np.stack(list(vectors.values())))
        priors = torch.tensor(list(prior.values()))
        products = self._products(x, torch.from_numpy(self.residual))
        gains = priors * _gains(products, torch.ones(len(x)))
        best = _rounded(gains).argsort(descending=True, stable=True)[:most].tolist()
        return [Entry(columns[i], x[i].clone(), float(priors[i]), float(gains[i])) for i in best]

    def add(self, entries: list[Entry]) -> None:
        """Adds `entries`. If the pool is then too large, it drops those with the least gain."""
        self.entries |= {entry.column: entry for entry in entries}
        if len(self.entries) > MAX_POOL:
            for entry in sorted(self.entries.values(), key=lambda entry: entry.gain)[:-MAX_POOL]:
                del self.entries[entry.column]

    def _products(self, x: Tensor, others: Tensor) -> Tensor:
        """Returns the `[periods, p, c]` products of `[p, n]` `x` with `[n, c]` `others`."""
        periods = pairwise(self.periods)
        return torch.stack([x[:, start:end] @ others[start:end] for start, end in periods])

    def select(self, count: int) -> list[Column]:
        """Returns up to `count` columns by forward stepwise selection, and updates `residual`.

        Each call starts afresh. Each round ranks the whole pool once, and then picks from a
        shortlist. After the first round, it stops at a gain that chance would give.
        """
        columns = list(self.entries)
        if not columns:
            return []
        x = torch.stack([entry.values for entry in self.entries.values()])
        priors = torch.tensor([entry.prior for entry in self.entries.values()])
        selection = ForwardSelection(self.targets, count)
        # This is each column's squared length outside the span of the chosen ones.
        outside = torch.linalg.vector_norm(x, dim=1).square()
        chosen: list[Column] = []
        for start in range(0, count, ROUND):
            products = self._products(x, selection.residual)
            gains = _rounded(priors * _gains(products, outside))
            shortlist = gains.argsort(descending=True, stable=True)[:SHORTLIST]
            short_x, short_outside = x[shortlist], outside[shortlist]
            products = products[:, shortlist]
            for i in range(start, min(start + ROUND, count)):
                gain, best = _rounded(priors[shortlist] * _gains(products, short_outside)).max(0)
                by_chance = MIN_GAIN * selection.residual.square().sum() / x.size(1)
                if gain < (0 if i < ROUND else by_chance):
                    return chosen
                direction, coefficients = selection.add(short_x[best])
                overlaps = self._products(short_x, direction[:, None])
                products = products - overlaps * coefficients
                short_outside = short_outside - overlaps.sum(0)[:, 0].square()
                chosen.append(columns[int(shortlist[best])])
                self.residual = selection.residual.numpy()
            outside = outside - (x @ selection.basis[start:].t()).square().sum(1)
        return chosen


def _distance(column: Column) -> float:
    """Returns how far `column` is from the example, roughly in links and steps of aggregation."""
    if isinstance(column, Pair):
        return max(_distance(column.first), _distance(column.second)) + 0.5
    if isinstance(column, Field):
        return len(column.path) + bool(column.weights)
    keys, value = column.stream.keys, column.value
    own = max((max(len(key.own) - 1, 0) for key in keys), default=1)
    theirs = max((len(key.theirs) + bool(key.column) for key in keys), default=1)
    distance = own + theirs + (len(keys) > 1)
    if value is None:
        return distance
    return distance + 1 + _distance(value) / (2 if isinstance(value, Window) else 1)


def _gains(products: Tensor, outside: Tensor) -> Tensor:
    """Returns the `[p]` variance that each column would explain, less what varies by period.

    Args:
        products: The `[periods, p, c]` products of the columns with the residual.
        outside: The `[p]` squared length of each column outside the span of the chosen ones. A
            column that lies within that span gets the gain -1.
    """
    steady = products.sum(0).square()
    if len(products) > 1:
        steady -= len(products) * products.var(0) / 2
    return (steady.sum(1).clamp(min=1e-12) / (outside + RIDGE)).masked_fill(outside < 1e-3, -1)


def standardize(values: ndarray, groups: ndarray) -> tuple[ndarray, float]:
    """Returns the float32 `[n]` output of the compiled loop `standardize`, and its result."""
    out = np.empty(len(values), np.float32)
    within_share = stream_loops().standardize(np.ascontiguousarray(values, float), groups, out)
    return out, within_share


def _rounded(gains: Tensor) -> Tensor:
    """Rounds `gains`, so that equal columns tie however they were summed, and the first wins."""
    return gains.bfloat16().float()


def _fill_ages(column: Column, values: ndarray) -> ndarray:
    """Fills the missing `values` of an age, so that what has never happened counts as long ago."""
    if getattr(column, 'kind', None) == 'age' or getattr(column, 'statistic', None) == 'since':
        return np.nan_to_num(values, nan=2 * np.fmax.reduce(values, initial=0) + 1)
    return values
