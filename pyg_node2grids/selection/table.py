"""A neighbour table that follows a growing graph."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .. import files
from ..data.checks import as_node_ids, check_int
from ..data.edges import LOW, Edges, as_edges
from ..memory import check_memory
from ..typing import Matrix, Nodes
from .adjacency import CAP, UNMIX, Neighbors, Rows, scramble
from .backends import import_numba_backend
from .select import Selection, select_slots
from .slots import Slots


class NeighborTable:
    r"""The table of :func:`select_neighbors`, kept current as nodes and edges arrive.

    An update reads only the rows around the new edges. The table is kept and
    updated on the CPU; results are on the device of :obj:`edge_index`.

    Args:
        edge_index: The edges, of shape :obj:`[2, E]`, or a sparse matrix.
        k: The number of slots.
        num_nodes: The number of nodes. (default: inferred from the edges)

    Example:
        >>> from pyg_node2grids import NeighborTable
        >>> table = NeighborTable(torch.tensor([[1], [0]]), k=2)  # 1 -> 0
        >>> table.add_edges(torch.tensor([[2], [1]])).tolist()  # 2 -> 1 changes these rows.
        [0, 1, 2]
        >>> table.neighbors.tolist()
        [[1, 2], [2, -1], [-1, -1]]
    """

    def __init__(self, edge_index: Matrix, k: int, num_nodes: int | None = None) -> None:
        self.k = check_int('k', k, 1)
        edges = as_edges(edge_index, num_nodes)._replace(weight=None)
        self.num_nodes = edges.num_nodes
        self._device = edges.source.device
        edges = edges.to(torch.device('cpu'))

        # These arrays may have spare rows past `num_nodes`.
        self._table = select_slots(edges, Selection(self.k, backend='numba')).ids.numpy()
        keys = _edge_keys(edges)
        self._degree = np.bincount(keys & LOW, minlength=self.num_nodes).astype(np.int32)
        self._census = np.bincount(self._degree, minlength=self.num_nodes)  # Nodes by degree.
        self._first = np.where(np.arange(self.k) < self._degree[:, None], self._table, -1)
        self._row_of = np.arange(self.num_nodes, dtype=np.int32)

        self._edges, self._edges_in = _EdgeSet(keys), _EdgeSet(_by_target(keys))
        self._edges_to_short = _EdgeSet(keys[self._degree[keys & LOW] < self.k])

    @property
    def neighbors(self) -> Tensor:
        """A copy of the whole table, of shape :obj:`[num_nodes, k]`."""
        return torch.from_numpy(self._table[: self.num_nodes]).to(self._device, torch.long)

    def __getitem__(self, nodes: Nodes) -> Tensor:
        """A copy of the rows of :obj:`nodes` alone, of shape :obj:`[len(nodes), k]`."""
        return self._slots(nodes).ids.to(self._device, torch.long)

    def _slots(self, nodes: Nodes) -> Slots:
        ids = as_node_ids('nodes', nodes, self.num_nodes).cpu()
        return Slots(*map(torch.from_numpy, (self._table, self._degree)))[ids].narrow(self.k)

    def _adjacency(self) -> Neighbors:
        return _TableNeighbors(self)

    def save(self, path: files.PathLike) -> None:
        """Writes the edges and :obj:`k`, atomically and with a checksum."""
        keys = torch.from_numpy(np.concatenate(self._edges.runs))
        files.write(path, {'kind': 'table', 'k': self.k, 'num_nodes': self.num_nodes, 'keys': keys})

    @classmethod
    def load(cls, path: files.PathLike) -> 'NeighborTable':
        """Opens a saved table, on the CPU. No code in the file is run."""
        saved = files.read(path, 'table')
        edge_index = torch.stack([(saved['keys'] >> 32).int(), (saved['keys'] & LOW).int()])
        return cls(edge_index, saved['k'], saved['num_nodes'])

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if '_edges_in' not in state:  # As release 0.1.0 pickled it.
            self._edges_in = _EdgeSet(_by_target(np.concatenate(self._edges.runs)))

    def add_edges(self, edge_index: Matrix, num_nodes: int | None = None) -> Tensor:
        """Adds directed edges, and the nodes up to :obj:`num_nodes` or the largest new id.

        An update that fails leaves the table as it was.

        Returns:
            The sorted ids of the rows that changed or are new.
        """
        if num_nodes is not None:
            check_int('num_nodes', num_nodes, self.num_nodes)
        edges = as_edges(edge_index, num_nodes).to(torch.device('cpu'))
        num_nodes = max(edges.num_nodes, self.num_nodes)
        self._reserve(num_nodes)
        keys = _edge_keys(edges)
        keys = keys[~self._edges.contains(keys)]

        state = self.__dict__.copy()
        undo: list[tuple[ndarray, ndarray, ndarray]] = []
        try:
            changed = np.union1d(self._update(keys, undo), np.arange(self.num_nodes, num_nodes))
            self.num_nodes = num_nodes
            return torch.from_numpy(changed).to(self._device)
        except BaseException:
            for array, rows, values in undo:
                array[rows] = values
            self.__dict__.update(state)
            raise

    def _update(self, keys: ndarray, undo: list[tuple[ndarray, ndarray, ndarray]]) -> ndarray:
        kernels = import_numba_backend().kernels
        degree, census, first, table = self._degree, self._census, self._first, self._table

        def write(array: ndarray, rows: ndarray, values: ndarray) -> None:
            undo.append((array, rows, array[rows]))
            array[rows] = values

        source, target = keys >> 32, keys & LOW
        promoted, gain = np.unique(target, return_counts=True)
        old, new = degree[promoted], degree[promoted] + gain
        # A hub tends to be alone at its degree. Then one more edge takes it past nobody.
        climbers = promoted[(gain > 1) | (census[old] + census[new] > 1)]
        levels, at = np.unique(np.concatenate([old, new]), return_inverse=True)
        shift = np.bincount(at, np.repeat([-1, 1], len(old))).astype(np.int32)
        write(census, levels, census[levels] + shift)
        write(degree, promoted, new)
        self._edges = self._edges.adding(keys)
        self._edges_in = self._edges_in.adding(_by_target(keys))
        self._edges_to_short = self._edges_to_short.adding(keys[degree[target] < self.k])

        # Degrees only rise, so only a climber or a new source can move up in a row.
        index, readers = self._edges.targets_of(climbers)
        offers = np.sort(np.concatenate([readers << 32 | climbers[index], target << 32 | source]))
        ptr = np.flatnonzero(np.diff(offers >> 32, prepend=-1, append=-1))
        rows = offers[ptr[:-1]] >> 32
        before = first[rows]
        after = before.copy()
        top = kernels.rerank(after, degree, ptr, offers & LOW)
        moved = (after != before).any(1)
        write(first, rows[moved], after[moved])

        # A short row reads those rows. It can change only if what moved reaches its last slot.
        index, short = self._edges_to_short.targets_of(rows[top > 0])
        short = short[kernels.within_reach(table, degree, short, top[top > 0][index])]
        rows = _distinct(np.concatenate([rows[moved], short]))
        fresh = np.empty((len(rows), self.k), np.int32)
        kernels.fill_rows(rows, first, self._row_of, degree, True, fresh)
        changed = (fresh != table[rows]).any(1)
        write(table, rows[changed], fresh[changed])
        return rows[changed]

    def _reserve(self, num_nodes: int) -> None:
        if num_nodes <= len(self._table):
            return
        size = max(num_nodes, len(self._table) * 5 // 4)
        check_memory(
            f'A table of {num_nodes:,} nodes',
            8 * size * (self.k + 2),
            torch.device('cpu'),
            'Number the nodes from 0 without gaps.',
        )
        extra = (0, size - len(self._table))
        census = np.pad(self._census, extra)
        census[0] += extra[1]
        self._table, self._first, self._degree, self._census, self._row_of = (
            np.pad(self._table, (extra, (0, 0)), constant_values=-1),
            np.pad(self._first, (extra, (0, 0)), constant_values=-1),
            np.pad(self._degree, extra),
            census,
            np.arange(size, dtype=np.int32),
        )

    def __repr__(self) -> str:
        return f'{self.__class__.__name__}(num_nodes={self.num_nodes}, k={self.k})'


class _TableNeighbors(Neighbors):
    def __init__(self, table: NeighborTable) -> None:
        self.degree, self.edges = (
            torch.from_numpy(table._degree[: table.num_nodes]),
            table._edges_in,
        )

    def rows(self, nodes: Tensor, limit: int = CAP) -> Rows:
        index, scrambled = self.edges.targets_of(nodes.long().numpy(), limit)
        keys = np.sort(index << 32 | scrambled)  # Each run of the set gave up to `limit` of a row.
        starts = keys.searchsorted(np.arange(len(nodes) + 1) << 32)
        keys = keys[np.arange(len(keys)) - starts[keys >> 32] < limit]
        col = (keys & LOW) * UNMIX + nodes.numpy()[keys >> 32] & LOW
        ptr = keys.searchsorted(np.arange(len(nodes) + 1) << 32)
        return Rows(torch.from_numpy(ptr), torch.from_numpy(col.astype(np.int32)))


class _EdgeSet:
    """An immutable set of keys `source << 32 | target`, as sorted runs of falling length."""

    def __init__(self, *runs: ndarray) -> None:
        self.runs = runs

    def adding(self, keys: ndarray) -> '_EdgeSet':
        runs = list(self.runs)
        while runs and len(runs[-1]) <= 4 * len(keys):  # Each key is merged O(log E) times.
            keys = np.sort(np.concatenate([runs.pop(), keys]), kind='stable')
        return _EdgeSet(*runs, keys) if len(keys) or not runs else _EdgeSet(*runs)

    def contains(self, keys: ndarray) -> ndarray:
        hits = [run.searchsorted(keys, 'right') > run.searchsorted(keys) for run in self.runs]
        return np.any(hits, axis=0)

    def targets_of(self, sources: ndarray, limit: int = LOW) -> tuple[ndarray, ndarray]:
        """For each edge out of `sources`: the position of its source there, and its target.

        Each run gives at most `limit` edges of one source.
        """
        indices, targets = [], []
        for run in self.runs:
            begin = run.searchsorted(sources << 32)
            count = np.minimum(run.searchsorted(sources + 1 << 32) - begin, limit)
            index = np.repeat(np.arange(len(sources)), count)
            indices.append(index)
            targets.append(run[np.arange(len(index)) + (begin - count.cumsum() + count)[index]])
        return np.concatenate(indices), np.concatenate(targets) & LOW


def _edge_keys(edges: Edges) -> ndarray:
    source, target = edges.source.long().numpy(), edges.target.long().numpy()
    return _distinct((source << 32 | target)[source != target])


def _by_target(keys: ndarray) -> ndarray:
    """In the order of `Adjacency`."""
    target = keys & LOW
    return np.sort(target << 32 | scramble(keys >> 32, target))


def _distinct(values: ndarray) -> ndarray:
    """`np.unique` of non-negative values by sorting, where NumPy's own hashes more slowly."""
    values = np.sort(values)
    return values[np.diff(values, prepend=-1) != 0]
