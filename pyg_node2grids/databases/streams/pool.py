"""Holds candidate columns of a sample, and picks those that together explain its targets."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ...encoding.relevance import RIDGE, ForwardSelection
from .expressions import Column
from .loops import stream_loops

PERIODS = 8
GROUP_EXAMPLES = 50  # With so many at each time on average, each time is a group.
MAX_TARGETS = 16
MAX_POOL = 2**12
ROUND, SHORTLIST = 16, 256  # So many columns are picked at a time, from so many.
LUCK = 0.7  # By chance, a column explains about `1 / n` of the variance.


class Entry(NamedTuple):
    column: Column
    values: Tensor  # [n]
    prior: float
    merit: float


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
        self.entries: dict[Column, Entry] = {}
        self.steadiness: dict[Column, float] = {}

    def judge(
        self, made: Iterable[tuple[Column, ndarray]], prior: Callable[[Column], float], most: int
    ) -> list[Entry]:
        """The `most` that say most about the `residual`, the best first. Threads may call it."""
        found = {
            column: squashed(_with_absence(column, values), self.groups) for column, values in made
        }
        self.steadiness.update({column: share for column, (_, share) in found.items()})
        columns = [column for column, (_, share) in found.items() if share > 0]
        if not columns:
            return []
        x = torch.from_numpy(np.stack([found[column][0] for column in columns]))
        priors = torch.tensor([prior(column) * found[column][1] for column in columns])
        products = self._products(x, torch.from_numpy(self.residual))
        merits = priors * _merit(products, torch.ones(len(x)))
        best = _rounded(merits).argsort(descending=True, stable=True)[:most].tolist()
        return [Entry(columns[i], x[i].clone(), float(priors[i]), float(merits[i])) for i in best]

    def add(self, entries: list[Entry]) -> None:
        self.entries |= {entry.column: entry for entry in entries}
        if len(self.entries) > MAX_POOL:
            for entry in sorted(self.entries.values(), key=attrgetter('merit'))[:-MAX_POOL]:
                del self.entries[entry.column]

    def _products(self, x: Tensor, others: Tensor) -> Tensor:
        """`[periods, p, c]`: of the rows of `x` with the `[n, c]` others, in each period."""
        return torch.stack([x[:, a:b] @ others[a:b] for a, b in pairwise(self.periods)])

    def select(self, count: int) -> list[Column]:
        """Forward selection in a linear model, afresh. It stops at what luck would explain."""
        columns = list(self.entries)
        if not columns:
            return []
        x = torch.stack([entry.values for entry in self.entries.values()])
        priors = torch.tensor([entry.prior for entry in self.entries.values()])
        selection = ForwardSelection(self.target, count)
        free = torch.linalg.vector_norm(x, dim=1).square()  # What lies outside its basis.
        chosen: list[Column] = []
        for start in range(0, count, ROUND):
            products = self._products(x, selection.residual)
            short = _rounded(priors * _merit(products, free)).argsort(descending=True, stable=True)
            short = short[:SHORTLIST]
            rows, left, products = x[short], free[short], products[:, short]
            for i in range(start, min(start + ROUND, count)):
                merit, at = _rounded(priors[short] * _merit(products, left)).max(0)
                by_luck = LUCK * selection.residual.square().sum() / x.size(1)
                if merit < (0 if i < ROUND else by_luck):
                    return chosen
                unit, of_target = selection.add(rows[at])
                of_rows = self._products(rows, unit[:, None])
                products = products - of_rows * of_target
                left = left - of_rows.sum(0)[:, 0].square()
                chosen.append(columns[int(short[at])])
                self.residual = selection.residual.numpy()
            free = free - (x @ selection.basis[start:].t()).square().sum(1)
        return chosen


def _merit(products: Tensor, free: Tensor) -> Tensor:
    """`[p]`: the variance that each column would explain, less what varies by period."""
    steady = products.sum(0).square()
    if len(products) > 1:
        steady -= len(products) * products.var(0) / 2
    return (steady.sum(1).clamp(min=1e-12) / (free + RIDGE)).masked_fill(free < 1e-3, -1)


def squashed(values: ndarray, groups: ndarray) -> tuple[ndarray, float]:
    """As the loop `squash` has them, with its result."""
    out = np.empty(len(values), np.float32)
    return out, stream_loops().squash(np.ascontiguousarray(values, float), groups, out)


def _rounded(merits: Tensor) -> Tensor:
    """So that equal columns tie, however their sums were rounded, and the first is taken."""
    return merits.bfloat16().float()


def _with_absence(column: Column, values: ndarray) -> ndarray:
    """What has never happened counts as long ago."""
    is_age = getattr(column, 'kind', None) == 'age' or getattr(column, 'statistic', None) == 'since'
    return (
        np.nan_to_num(values, nan=2 * np.fmax.reduce(values, initial=0) + 1) if is_age else values
    )
