"""A set of edges that takes additions and removals without being sorted again.

The set is a log-structured merge tree in memory (O'Neil et al., "The Log-Structured Merge-Tree",
1996): new keys form a sorted run, runs of similar length are merged, and a removed key is only
marked until its run is written anew.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ..graph import LOW

# A `Write` does `array[at] = values` in a way that can be undone.
Write = Callable[[ndarray, ndarray, ndarray | float], None]

GROWTH = 4  # Each run is at least so many times as long as the next.
DEAD_SHARE = 1 / 8  # A run with more removed keys than this is written anew without them.
SAMPLE = 256  # This many weights of each run are compared before all are.


class SortedRun(NamedTuple):
    """Some sorted keys, with their weights if the set has any."""

    keys: ndarray
    is_live: ndarray  # A removed key keeps its place for a while.
    weights: ndarray | None
    num_dead: int = 0

    def find(self, keys: ndarray) -> tuple[ndarray, ndarray]:
        """Returns which of `keys` the run has, live or not, and the places of those."""
        at = self.keys.searchsorted(keys)
        is_found = self.keys[np.minimum(at, len(self.keys) - 1)] == keys
        return is_found, at[is_found]


class EdgeSet:
    """A set of keys `row << 32 | column`, with or without a weight each.

    The keys lie in sorted runs of falling length, and no key is in two runs. An update takes sorted
    keys without duplicates, and returns a new set. It changes the arrays that the two sets share
    only through `write`.
    """

    def __init__(self, runs: list[SortedRun], has_weights: bool) -> None:
        self.runs = [run for run in runs if len(run.keys) > 0]
        self.has_weights = has_weights

    @classmethod
    def of(cls, keys: ndarray, weights: ndarray | None = None) -> 'EdgeSet':
        """Returns the set of the sorted, distinct `keys`."""
        return cls([SortedRun(keys, np.ones(len(keys), bool), weights)], weights is not None)

    def with_weights(self) -> 'EdgeSet':
        """Returns the same set with weights, where keys that had none get 1."""
        if self.has_weights:
            return self
        return EdgeSet([run._replace(weights=np.ones(len(run.keys))) for run in self.runs], True)

    def items(self) -> tuple[ndarray, ndarray | None]:
        """Returns all keys in order, and their weights."""
        run = self._merged(self.runs)
        return run.keys, run.weights

    def weights_of(self, keys: ndarray) -> ndarray:
        """Returns the weight of each key: 1 in a set without weights, and NaN if it is absent."""
        weights = np.full(len(keys), np.nan)
        for run in self.runs:
            is_found, at = run.find(keys)
            held = 1.0 if run.weights is None else run.weights[at]
            weights[is_found] = np.where(run.is_live[at], held, np.nan)
        return weights

    def contains(self, keys: ndarray) -> ndarray:
        return ~np.isnan(self.weights_of(keys))

    @cached_property
    def weights_vary(self) -> bool:
        """Whether the weights say more than that each edge exists."""
        runs = [(run.weights, run.is_live) for run in self.runs if run.weights is not None]
        for part in (slice(SAMPLE), slice(None)):  # A sample mostly settles the question.
            live = [weights[part][is_live[part]] for weights, is_live in runs]
            weights = np.concatenate([np.zeros(0), *live])
            if len(weights) > 0 and (weights[0] == 0 or (weights != weights[0]).any()):
                return True
        return False

    def adding(self, keys: ndarray, write: Write, weights: ndarray | None = None) -> 'EdgeSet':
        """Returns the set with `keys` added. A key that is there already takes its new weight."""
        runs = []
        for run in self.runs:
            is_found, at = run.find(keys)
            runs.append(run._replace(num_dead=run.num_dead - int((~run.is_live[at]).sum())))
            write(run.is_live, at, True)
            if run.weights is not None and weights is not None:
                write(run.weights, at, weights[is_found])
                weights = weights[~is_found]
            keys = keys[~is_found]

        last = SortedRun(keys, np.ones(len(keys), bool), weights)
        while runs and len(runs[-1].keys) <= GROWTH * len(last.keys):
            last = self._merged([runs.pop(), last])  # Each key is merged O(log E) times.
        return EdgeSet([*runs, last], self.has_weights)

    def removing(self, keys: ndarray, write: Write) -> 'EdgeSet':
        """Returns the set without `keys`. Keys that are not there are passed over."""
        runs = []
        for run in self.runs:
            at = run.find(keys)[1]
            run = run._replace(num_dead=run.num_dead + int(run.is_live[at].sum()))
            write(run.is_live, at, False)
            runs.append(self._merged([run]) if run.num_dead > DEAD_SHARE * len(run.keys) else run)
        return EdgeSet(runs, self.has_weights)

    def _merged(self, runs: list[SortedRun]) -> SortedRun:
        """Returns one run with the live keys of `runs`."""
        keys = np.concatenate([np.zeros(0, np.int64), *(run.keys[run.is_live] for run in runs)])
        is_live = np.ones(len(keys), bool)
        if not self.has_weights:
            keys.sort(kind='stable')
            return SortedRun(keys, is_live, None)
        parts = [run.weights[run.is_live] for run in runs if run.weights is not None]
        order = keys.argsort(kind='stable')
        return SortedRun(keys[order], is_live, np.concatenate([np.zeros(0), *parts])[order])

    def columns_of(self, rows: ndarray, limit: ndarray | int = LOW) -> tuple[ndarray, ndarray]:
        """Returns, for each key in `rows`, the position of its row in `rows`, and its column.

        Each run gives the live keys among its first `limit` of a row.
        """
        indices, keys = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for run, index, at in self._entries(rows, limit):
            indices.append(index)
            keys.append(run.keys[at])
        return np.concatenate(indices), np.concatenate(keys) & LOW

    def weights_in(self, rows: ndarray) -> ndarray:
        """Returns the weights of the keys in `rows`, in the order of `columns_of`."""
        entries = self._entries(rows, LOW)
        weights = [run.weights[at] for run, _, at in entries if run.weights is not None]
        return np.concatenate([np.zeros(0), *weights])

    def room_of(self, rows: ndarray) -> ndarray:
        """Returns how many places each of `rows` takes, for live keys and removed ones."""
        counts = (_bounds(run, rows)[1] for run in self.runs)
        return sum(counts, np.zeros(len(rows), np.int64))

    def _entries(
        self, rows: ndarray, limit: ndarray | int
    ) -> Iterator[tuple[SortedRun, ndarray, ndarray]]:
        """Yields each run, and for its live keys in `rows` their row's position and their place."""
        for run in self.runs:
            begin, count = _bounds(run, rows)
            count = np.minimum(count, limit)
            index = np.repeat(np.arange(len(rows)), count)
            at = np.arange(len(index)) + (begin - count.cumsum() + count)[index]
            if run.num_dead > 0:
                is_live = run.is_live[at]
                index, at = index[is_live], at[is_live]
            yield run, index, at


def _bounds(run: SortedRun, rows: ndarray) -> tuple[ndarray, ndarray]:
    """Returns where each of `rows` begins in `run`, and its length."""
    begin = run.keys.searchsorted(rows << 32)
    return begin, run.keys.searchsorted(rows + 1 << 32) - begin


def sorted_unique(values: ndarray) -> ndarray:
    """Returns `np.unique` of non-negative values, by a sort, which beats NumPy's hashing."""
    values = np.sort(values)
    return values[np.diff(values, prepend=-1) != 0]
