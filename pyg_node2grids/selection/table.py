"""A neighbour table that follows a changing graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .. import files
from ..checks import as_node_ids, check_int
from ..compat.states import upgrade_table
from ..devices import CPU, if_present
from ..graph import LOW, Edges, as_edges
from ..typing import Matrix, NodeSet, Stored
from .adjacency import Slots
from .live_graph import LiveGraph

WEIGHT_TOLERANCE = 1e-4  # A graph may hold the same sums in less precision.


class NeighborTable:
    r"""The table of :func:`select_neighbors`, kept current as edges come and go.

    An update reads only the rows around its edges, and one that fails or is interrupted changes
    nothing. Edges are directed, and self-loops are ignored. The table is kept and updated on the
    CPU; results are on the device of :obj:`edge_index`.

    The rows that it shows are always ranked by degree. Weights are for the estimators, which read
    them through :obj:`table=` as they read :obj:`data.edge_weight`.

    Args:
        edge_index: The edges, of shape :obj:`[2, E]`, or a sparse matrix.
        k: The number of slots.
        num_nodes: The number of nodes. (default: inferred from the edges)
        edge_weight: One value an edge, at least 0. (default: the values of a sparse matrix)
        flow: :obj:`'source_to_target'` or :obj:`'target_to_source'`, for the rows that it shows.
            An estimator reads the table by its own flow.

    Example:
        >>> from pyg_node2grids import NeighborTable
        >>> table = NeighborTable(torch.tensor([[1], [0]]), k=2)  # 1 -> 0
        >>> table.add_edges(torch.tensor([[2], [1]])).tolist()  # 2 -> 1 changes these rows.
        [0, 1, 2]
        >>> table.neighbors.tolist()
        [[1, 2], [2, -1], [-1, -1]]
        >>> table.remove_edges(torch.tensor([[1], [0]])).tolist()
        [0]
    """

    def __init__(
        self,
        edge_index: Matrix,
        k: int,
        num_nodes: int | None = None,
        *,
        edge_weight: Matrix | None = None,
        flow: str = 'source_to_target',
    ) -> None:
        check_int('k', k, 1)
        # Models with any of these flows may read the table, which reads edges by the first.
        self._flows = (flow,)
        edges = self._read(edge_index, num_nodes, edge_weight)
        # If no weights were ever given, the table's weights only count repeated edges.
        self._is_weighed = edges.weight is not None
        self._device = edges.source.device
        self._graph = LiveGraph(*_pairs(edges), int(k), edges.num_nodes)
        self._graph.given = _widened(self._graph.given, edges)
        self._revision = 0  # Each update raises the revision.
        self._views: dict[
            str, LiveGraph
        ] = {}  # The same edges, as models of other flows read them.

    @property
    def k(self) -> int:
        """The number of slots."""
        return self._graph.k

    @property
    def num_nodes(self) -> int:
        """The number of nodes. Removing edges never lowers it."""
        return self._graph.num_nodes

    @property
    def neighbors(self) -> Tensor:
        """A copy of the whole table, of shape :obj:`[num_nodes, k]`."""
        return torch.from_numpy(self._graph.table[: self.num_nodes]).to(self._device, torch.long)

    def __getitem__(self, nodes: NodeSet) -> Tensor:
        """Returns a copy of the rows of :obj:`nodes` alone, of shape :obj:`[len(nodes), k]`."""
        return self._slots(nodes, self.k, self._flows[0]).ids.to(self._device, torch.long)

    def add_edges(
        self, edge_index: Matrix, num_nodes: int | None = None, *, edge_weight: Matrix | None = None
    ) -> Tensor:
        """Adds directed edges, and the nodes up to :obj:`num_nodes` or the largest new id.

        Adding an edge again adds to its weight, and an edge that comes without one weighs 1.

        Returns:
            The sorted ids of the rows that changed or are new.
        """
        if num_nodes is not None:
            check_int('num_nodes', num_nodes, self.num_nodes)
        graph = self._graph
        edges = self._read(edge_index, num_nodes, edge_weight)
        pairs, weights = _pairs(edges)
        if weights is None and (graph.incoming.has_weights or graph.outgoing.contains(pairs).any()):
            weights = np.ones(len(pairs))

        with self._updating(pairs):
            graph.given = _widened(graph.given, edges)
            first_new = self.num_nodes
            graph.grow(max(edges.num_nodes, first_new))  # This checks the memory first.
            new_nodes = np.arange(first_new, self.num_nodes)
            changed = np.union1d(graph.add(pairs, weights), new_nodes)
            self._is_weighed |= edges.weight is not None
            return torch.from_numpy(changed).to(self._device)

    def remove_edges(self, edge_index: Matrix) -> Tensor:
        """Removes directed edges, each with all of its weight. Their nodes stay.

        If any of the edges is not in the table, none is removed.

        Returns:
            The sorted ids of the rows that changed.
        """
        graph = self._graph
        pairs, _ = _pairs(as_edges(edge_index, flow=self._flows[0])._replace(weight=None))
        if len(lacking := pairs[~graph.outgoing.contains(pairs)]) > 0:
            raise ValueError(
                f'The table lacks {len(lacking):,} of the edges to remove, such as '
                f'{_named(lacking)}. Edges are directed. Nothing was removed'
            )
        with self._updating(pairs):
            return torch.from_numpy(graph.remove(pairs)).to(self._device)

    @contextmanager
    def _updating(self, pairs: ndarray) -> Iterator[None]:
        """Surrounds a change of the edges `pairs`, and then brings the views up to date.

        If anything fails, the change is undone, and the views are made anew when they are needed.
        """
        self._revision += 1
        graph, views, self._views = self._graph, self._views, {}
        with graph.all_or_nothing():
            yield
            for flow, view in views.items():
                touched = np.union1d(pairs, _flipped(pairs))
                present = touched[graph.outgoing.contains(touched)]
                with view.all_or_nothing():
                    view.grow(graph.num_nodes)
                    view.remove(touched[view.outgoing.contains(touched)])
                    view.add(*_turned(present, graph.weights_of(present), flow))
        self._views = views

    def save(self, path: files.PathLike) -> None:
        """Writes the edges, their weights and :obj:`k`, atomically and with a checksum."""
        files.write(path, {'kind': 'table', **self._content()})

    @classmethod
    def load(cls, path: files.PathLike) -> 'NeighborTable':
        """Opens a saved table, on the CPU. No code in the file is run."""
        table = cls.__new__(cls)
        table._restore(files.read(path, 'table'), CPU)
        return table

    def _read(self, edge_index: Matrix, num_nodes: int | None, weight: Matrix | None) -> Edges:
        edges = as_edges(edge_index, num_nodes, self._flows[0], weight)
        edges.check_weights()
        return edges

    def _content(self) -> Stored:
        """Returns what a file or a pickle of the table holds."""
        pairs, weights = self._graph.items()
        return {
            'k': self.k,
            'num_nodes': self.num_nodes,
            'keys': torch.from_numpy(pairs),
            'weights': None if weights is None else torch.from_numpy(weights),
            'given_weights': self._graph.given,
            'is_weighed': self._is_weighed,
            'flows': self._flows,
        }

    def _restore(self, saved: Stored, device: torch.device) -> None:
        saved = upgrade_table(saved)
        pairs = saved['keys'].cpu().numpy()
        weights = None if saved['weights'] is None else saved['weights'].cpu().numpy()
        self._graph = LiveGraph(pairs, weights, saved['k'], saved['num_nodes'])
        self._graph.given = saved['given_weights']
        self._is_weighed = saved['is_weighed']
        self._flows = saved['flows']
        self._device = device
        self._revision = 0
        self._views = {}

    def __getstate__(self) -> Stored:
        """Returns what a file holds, so that a pickle outlives changes of the code."""
        return self._content() | {'_device': self._device}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._restore(state, state['_device'] if if_present(state['_device']) else CPU)

    def __repr__(self) -> str:
        return f'{self.__class__.__name__}(num_nodes={self.num_nodes}, k={self.k})'

    # The estimators read the table through the methods below.

    def _view(self, flow: str) -> LiveGraph:
        """Returns the edges as a model with this `flow` reads them."""
        if flow not in (*self._flows, *self._views):
            pairs, weights = self._graph.items()
            weights = np.ones(len(pairs)) if weights is None else weights
            self._views[flow] = LiveGraph(*_turned(pairs, weights, flow), self.k, self.num_nodes)
        return self._views.get(flow, self._graph)

    def _slots(self, nodes: NodeSet, k: int, flow: str) -> Slots:
        """Returns a copy of the first `k` slots of `nodes`, on the CPU."""
        ids, graph = as_node_ids('nodes', nodes, self.num_nodes).cpu(), self._view(flow)
        degree = torch.from_numpy(graph.degree)[ids]
        return Slots(torch.from_numpy(graph.table)[ids, :k], degree.clamp(max=k))

    def _contains(self, edges: Edges) -> Tensor:
        """Returns whether the table was given each of `edges`."""
        edges = edges if self._flows[0] == 'source_to_target' else edges.flipped()
        return torch.from_numpy(self._graph.outgoing.contains(edges.pairs().cpu().numpy()))

    def _has_weights(self, are_expected: bool) -> bool:
        """Returns whether the weights say more than that each edge exists.

        Sums of equal weights, as from repeated edges, count only where weights `are_expected`.
        """
        least, largest = self._graph.given
        were_equal = 0 < least == largest
        return (are_expected or not were_equal) and self._graph.incoming.weights_vary

    def _difference(self, edges: Edges) -> str | None:
        """Returns words for how the table differs from `edges`, or `None` if it does not."""
        pairs, weights = _pairs(edges)
        held = self._graph.weights_of(pairs)
        if len(lacking := pairs[np.isnan(held)]) > 0:
            return f"lacks {len(lacking):,} of the graph's edges, such as {_named(lacking)}"
        if (more := int(self._graph.degree.sum()) - len(pairs)) > 0:
            return f'has {more:,} edges that the graph lacks'
        if edges.weight is None or weights is None:
            return None
        wrong = pairs[~np.isclose(held, weights, WEIGHT_TOLERANCE, 0)]
        if len(wrong) == 0:
            return None
        return f"lacks the weights of {len(wrong):,} of the graph's edges, such as {_named(wrong)}"


def _pairs(edges: Edges) -> tuple[ndarray, ndarray | None]:
    """Returns the sorted, distinct pairs without self-loops, and the summed weight of each.

    The weights are `None` if the edges have none and no edge is repeated.
    """
    edges = edges.to(CPU)
    source, target = edges.source.long().numpy(), edges.target.long().numpy()
    is_kept = source != target
    pairs = (source << 32 | target)[is_kept]
    if edges.weight is None:
        pairs, counts = np.unique(pairs, return_counts=True)
        return pairs, counts.astype(np.float64) if counts.max(initial=1) > 1 else None
    pairs, at = np.unique(pairs, return_inverse=True)
    return pairs, np.bincount(at, edges.weight.double().numpy()[is_kept]).astype(np.float64)


def _flipped(pairs: ndarray) -> ndarray:
    return (pairs & LOW) << 32 | pairs >> 32


def _turned(pairs: ndarray, weights: ndarray, flow: str) -> tuple[ndarray, ndarray]:
    """Returns sorted pairs and their weights: those in reverse, and under 'both' also the given."""
    turned = _flipped(pairs)
    if flow == 'both':
        turned, weights = np.concatenate([pairs, turned]), np.tile(weights, 2)
    turned, at = np.unique(turned, return_inverse=True)
    return turned, np.bincount(at, weights).astype(np.float64)


def _widened(given: tuple[float, float], edges: Edges) -> tuple[float, float]:
    """Returns the range of weights `given`, widened to take in the weights of `edges`."""
    if len(edges.source) == 0:
        return given
    weight = torch.ones(1) if edges.weight is None else edges.weight
    return min(given[0], float(weight.min())), max(given[1], float(weight.max()))


def _named(pairs: ndarray) -> str:
    """Returns the first three `pairs` as text, for an error message."""
    return ', '.join(f'{pair >> 32} -> {pair & LOW}' for pair in pairs[:3].tolist())
