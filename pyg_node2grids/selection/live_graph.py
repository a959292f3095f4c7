"""The edges of a graph that changes, and the slots that follow from them.

An edge is a pair `source << 32 | target`. Updates take sorted pairs without duplicates or
self-loops. A node is short if it has fewer than `k` neighbours, so that a second hop fills its row.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from ..devices import CPU, check_memory
from ..graph import LOW, Edges
from .adjacency import scramble, unscramble
from .edge_set import EdgeSet, sorted_unique
from .select import Selection, select_slots
from .walk import import_numba_backend


class LiveGraph:
    """A graph that keeps its slots by degree current, and reads only the rows around a change.

    The arrays have a row for each node, and may have spare ones past `num_nodes`.

    Attributes:
        table: The slots by degree, of shape `[N, k]`.
        first: The slots of the first hop alone, of shape `[N, k]`.
        row_of: Each node's row in `first`, as `fill_rows` asks for it. Here that is its id.
        census: The number of nodes with each degree.
        num_zeros: The number of edges of weight 0 into each node.
        outgoing: The pairs.
        incoming: The same edges by target, in the order of `Adjacency`, and with their weights.
        to_short: The pairs whose target is short, and perhaps some whose target once was.
        given: The least and the largest weight that an edge came with, before any were summed.
    """

    def __init__(self, pairs: ndarray, weights: ndarray | None, k: int, num_nodes: int) -> None:
        self.k = k
        self.num_nodes = num_nodes
        source, target = (pairs >> 32).astype(np.int32), (pairs & LOW).astype(np.int32)
        edges = Edges(torch.from_numpy(source), torch.from_numpy(target), num_nodes)
        self.table = select_slots(edges, Selection(k, backend='numba')).ids.numpy()
        self.degree = np.bincount(target, minlength=num_nodes).astype(np.int32)
        self.census = np.bincount(self.degree, minlength=num_nodes)
        self.first = np.where(np.arange(k) < self.degree[:, None], self.table, -1)
        self.row_of = np.arange(num_nodes, dtype=np.int32)
        zeros = target[:0] if weights is None else target[weights == 0]
        self.num_zeros = np.bincount(zeros, minlength=num_nodes).astype(np.int32)

        self.outgoing = EdgeSet.of(pairs)
        self.incoming = EdgeSet.of(*_by_target(pairs, weights))
        self.to_short = EdgeSet.of(pairs[self.degree[target] < k])
        self.given = (np.inf, -np.inf)
        self._undo: list[tuple[ndarray, ndarray, ndarray]] = []

    def items(self) -> tuple[ndarray, ndarray | None]:
        """Returns the sorted pairs, and their weights."""
        if not self.incoming.has_weights:
            return self.outgoing.items()
        keys, weights = self.incoming.items()
        target = keys >> 32
        return _sorted(unscramble(keys & LOW, target) << 32 | target, weights)

    def weights_of(self, pairs: ndarray) -> ndarray:
        """Returns the weight of each pair: 1 without weights, and NaN if it is absent."""
        if not self.incoming.has_weights:
            return self.outgoing.weights_of(pairs)
        keys, order = _by_target(pairs, np.arange(len(pairs)))  # Sorted keys are found faster.
        weights = np.empty(len(pairs))
        weights[order] = self.incoming.weights_of(keys)
        return weights

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Makes the updates inside it one transaction, which any exception rolls back."""
        before = vars(self).copy()
        undo: list[tuple[ndarray, ndarray, ndarray]] = []
        try:
            self._undo = undo
            yield
            self._undo = []
        except BaseException:
            for array, at, values in reversed(undo):
                array[at] = values
            vars(self).update(before)
            raise

    def _write(self, array: ndarray, at: ndarray, values: ndarray | float) -> None:
        """Does `array[at] = values`, and logs the old values for a rollback."""
        self._undo.append((array, at, array[at]))
        array[at] = values

    def grow(self, num_nodes: int) -> None:
        """Raises the number of nodes. The arrays grow by a quarter or more, and so seldom."""
        if num_nodes > len(self.table):
            size = max(num_nodes, len(self.table) * 5 // 4)
            cure = 'Number the nodes from 0 without gaps.'
            check_memory(f'A table of {num_nodes:,} nodes', 8 * size * (self.k + 3), CPU, cure)
            extra = (0, size - len(self.table))
            self.table = np.pad(self.table, (extra, (0, 0)), constant_values=-1)
            self.first = np.pad(self.first, (extra, (0, 0)), constant_values=-1)
            self.degree = np.pad(self.degree, extra)
            self.num_zeros = np.pad(self.num_zeros, extra)
            self.census = np.pad(self.census, extra)
            self.census[0] += extra[1]
            self.row_of = np.arange(size, dtype=np.int32)
        self.num_nodes = num_nodes

    def add(self, pairs: ndarray, weights: ndarray | None) -> ndarray:
        """Adds `pairs`, and adds `weights` to those that they have. Returns the changed rows."""
        if weights is not None:
            self.incoming = self.incoming.with_weights()
        before = self.weights_of(pairs)
        if weights is not None:
            weights = weights + np.where(np.isnan(before), 0, before)
            self._count_zeros(pairs, (weights == 0).astype(int) - (before == 0))
        keys, weights = _by_target(pairs, weights)
        self.incoming = self.incoming.adding(keys, self._write, weights)

        pairs = pairs[np.isnan(before)]
        source, target = pairs >> 32, pairs & LOW
        promoted, gain = np.unique(target, return_counts=True)
        climbers = self._passers(promoted, gain)
        self._change_degrees(promoted, gain)
        self.outgoing = self.outgoing.adding(pairs, self._write)
        self.to_short = self.to_short.adding(pairs[self.degree[target] < self.k], self._write)

        # Only a climber or a new source can move up in a row, so only those are offered to it.
        index, readers = self.outgoing.columns_of(climbers)
        offers = np.sort(np.concatenate([readers << 32 | climbers[index], target << 32 | source]))
        ptr = np.flatnonzero(np.diff(offers >> 32, prepend=-1, append=-1))
        rows = offers[ptr[:-1]] >> 32
        first = self.first[rows]
        top = _kernels().rerank(first, self.degree, ptr, offers & LOW)
        return self._refill(rows, first, self._short_readers(rows[top > 0], top[top > 0]))

    def remove(self, pairs: ndarray) -> ndarray:
        """Removes `pairs`, which must all be there. Returns the rows that changed."""
        source, target = pairs >> 32, pairs & LOW
        self._count_zeros(pairs, -(self.weights_of(pairs) == 0).astype(int))
        self.outgoing = self.outgoing.removing(pairs, self._write)
        self.incoming = self.incoming.removing(_by_target(pairs)[0], self._write)
        self.to_short = self.to_short.removing(pairs, self._write)
        demoted, loss = np.unique(target, return_counts=True)
        sinkers = self._passers(demoted, -loss)

        # A row changes only if it holds a sinker or a lost source. Their old ranks tell which do.
        index, readers = self.outgoing.columns_of(sinkers)
        holders = np.concatenate([target, readers])
        held = np.concatenate([source, sinkers[index]])
        holds = _kernels().holds(self.first, holders, held)
        emptied = target[holds[: len(target)]]
        held = held[holds]
        rows, at = np.unique(holders[holds], return_inverse=True)
        top = np.zeros(len(rows), np.int64)
        np.maximum.at(top, at, self.degree[held].astype(np.int64) << 32 | LOW - held)
        short = self._short_readers(rows, top)

        was_full = self.degree[demoted] >= self.k
        self._change_degrees(demoted, -loss)
        now_short = demoted[was_full & (self.degree[demoted] < self.k)]
        index, sources = self._sources_of(now_short)
        self.to_short = self.to_short.adding(np.sort(sources << 32 | now_short[index]), self._write)

        first = self.first[rows]
        _kernels().rerank(first, self.degree, np.zeros(len(rows) + 1, np.int64), rows[:0])
        # A neighbour outside a row may now belong in it. Then all its neighbours are ranked.
        is_open = np.isin(first[:, -1], sinkers) & (self.degree[rows] > self.k)
        is_open[rows.searchsorted(emptied)] = True
        first[is_open] = self._first_hop(rows[is_open])
        return self._refill(rows, first, short)

    def _count_zeros(self, pairs: ndarray, change: ndarray) -> None:
        """Adds the `change` of each pair to the `num_zeros` of its target."""
        targets, at = np.unique((pairs & LOW)[change != 0], return_inverse=True)
        change = np.bincount(at, change[change != 0]).astype(np.int32)
        self._write(self.num_zeros, targets, self.num_zeros[targets] + change)

    def _passers(self, nodes: ndarray, change: ndarray) -> ndarray:
        """Returns the `nodes` that a `change` of their degrees may take past another node.

        Such a node is a climber if its degree rises, and a sinker if it falls. A hub tends to be
        alone at its degree, and then one edge more or less takes it past nobody.
        """
        old = self.degree[nodes]
        return nodes[(abs(change) > 1) | (self.census[old] + self.census[old + change] > 1)]

    def _change_degrees(self, nodes: ndarray, change: ndarray) -> None:
        """Adds `change` to the degrees of `nodes`, and keeps the census current."""
        old = self.degree[nodes]
        levels, at = np.unique(np.concatenate([old, old + change]), return_inverse=True)
        shift = np.bincount(at, np.repeat([-1, 1], len(old))).astype(np.int32)
        self._write(self.census, levels, self.census[levels] + shift)
        self._write(self.degree, nodes, old + change)

    def _short_readers(self, rows: ndarray, keys: ndarray) -> ndarray:
        """Returns the short nodes whose second hop reads `rows` down to the rank of `keys`."""
        index, short = self.to_short.columns_of(rows)
        return short[_kernels().within_reach(self.table, self.degree, short, keys[index])]

    def _sources_of(self, nodes: ndarray) -> tuple[ndarray, ndarray]:
        """Returns, for each edge into `nodes`, its target's position there, and its source."""
        index, scrambled = self.incoming.columns_of(nodes)
        return index, unscramble(scrambled, nodes[index])

    def _first_hop(self, nodes: ndarray) -> ndarray:
        """Returns the first hop of `nodes`, `[n, k]`, ranked anew from all their edges."""
        index, sources = self._sources_of(nodes)
        offers = np.sort(index << 32 | sources)
        ptr = offers.searchsorted(np.arange(len(nodes) + 1) << 32)
        first = np.full((len(nodes), self.k), -1, np.int32)
        _kernels().rerank(first, self.degree, ptr, offers & LOW)
        return first

    def _refill(self, rows: ndarray, first: ndarray, short: ndarray) -> ndarray:
        """Gives `rows` their `first` hop, and fills them and the `short` rows with the second.

        Returns the rows of the table that changed.
        """
        moved = (first != self.first[rows]).any(1)
        self._write(self.first, rows[moved], first[moved])
        rows = sorted_unique(np.concatenate([rows[moved], short]))
        fresh = np.empty((len(rows), self.k), np.int32)
        _kernels().fill_rows(rows, self.first, self.row_of, self.degree, fresh)
        changed = (fresh != self.table[rows]).any(1)
        self._write(self.table, rows[changed], fresh[changed])
        return rows[changed]


def _kernels() -> Any:
    """Returns the compiled loops. They are imported late, since importing numba is slow."""
    return import_numba_backend().kernels


def _by_target(pairs: ndarray, values: ndarray | None = None) -> tuple[ndarray, ndarray | None]:
    """Returns the keys that `incoming` has for `pairs`, sorted, and the `values` in that order."""
    target = pairs & LOW
    return _sorted(target << 32 | scramble(pairs >> 32, target), values)


def _sorted(keys: ndarray, values: ndarray | None) -> tuple[ndarray, ndarray | None]:
    if values is None:
        return np.sort(keys), None
    order = keys.argsort()
    return keys[order], values[order]
