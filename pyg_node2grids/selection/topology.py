"""A graph as the estimators read it: from its edges, or from a table that follows them."""

import weakref
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .. import compiled
from ..devices import CPU
from ..files import PathLike
from ..graph import LOW, Edges, Graph
from ..graph.edges import connectivity, connectivity_key, warn_of_unread_weights
from ..workspace import Workspace, choose_workspace
from .adjacency import CAP, PART_ROWS, Adjacency, Csr, Neighbors, Slots, by_share, unscramble
from .live_graph import LiveGraph
from .select import Selection, select_slots, selection_device
from .stored import StoredAdjacency, checked_key
from .table import NeighborTable
from .walk import import_numba_backend, walk_slots

BYTES_PER_EDGE = 16  # Sorting edges without weights takes this much memory.

# Comparing a table with a graph reads all edges, so each table's last match is remembered: weak
# references to the graph's tensors, and the versions of both sides.
_compared: 'weakref.WeakKeyDictionary[NeighborTable, tuple[list[Any], list[Any]]]'
_compared = weakref.WeakKeyDictionary()


class Topology(ABC):
    """The neighbours and the slots of a graph's nodes, under one `Selection`."""

    selection: Selection
    device = CPU  # The edges are read on this device.
    is_weighted = False
    workspace = Workspace()  # What is as large as the graph lies here.

    @property
    @abstractmethod
    def neighbors(self) -> Neighbors:
        """The neighbours of all nodes, which are made on first use."""

    def slots(self, nodes: Tensor, k: int) -> Slots:
        """Returns the `k` slots of each of `nodes`."""
        selection = self.selection
        if selection.rank == 'walk':
            return walk_slots(self.neighbors, nodes, k, selection.second_hop, selection.backend)
        return self._by_degree(nodes, k)

    @abstractmethod
    def _by_degree(self, nodes: Tensor, k: int) -> Slots:
        """Returns the slots of `nodes` when neighbours are ranked by degree."""


class OfEdges(Topology):
    """The topology of a graph's own edges, which go to `device` if that pays."""

    def __init__(self, edges: Edges, selection: Selection, device: torch.device) -> None:
        edges = edges.ranked_by(selection.rank)
        self.is_weighted = edges.weight is not None
        if selection.backend != 'triton':
            device = selection_device(edges, device)
        self.device = CPU if selection.backend == 'numba' else device
        self.edges = edges.to(self.device)
        self.selection = selection

    @cached_property
    def neighbors(self) -> Neighbors:
        return Adjacency(self.edges)

    def _by_degree(self, nodes: Tensor, k: int) -> Slots:
        return select_slots(self.edges, self.selection._replace(k=k), nodes)


class OfFiles(Topology):
    """The topology of a graph's own edges, which are sorted into a file and never copied whole.

    Args:
        edges: The edges in the direction of the flow. For the flow 'both', they go one way.
        bytes_per_node: The room that the blocks will need on the disk.
    """

    def __init__(
        self, edges: Edges, selection: Selection, workspace: Workspace, bytes_per_node: int
    ) -> None:
        self.edges = edges.ranked_by(selection.rank).to(CPU)
        self.is_weighted = self.edges.weight is not None
        self.is_both = selection.flow == 'both'
        self.selection, self.workspace = selection, workspace
        self.key = checked_key(self.edges, self.is_both, workspace, bytes_per_node)

    @cached_property
    def neighbors(self) -> StoredAdjacency:
        return StoredAdjacency(self.edges, self.is_both, self.workspace, self.key)

    def _by_degree(self, nodes: Tensor, k: int) -> Slots:
        start, degree, sources = compiled.arrays(*self.neighbors.uncut_rows())
        adjacency, second_hop = (start, degree, sources.view(np.uint32)), self.selection.second_hop
        select_in = import_numba_backend().select_in
        return select_in(adjacency, k, nodes.cpu().contiguous(), second_hop, None, self.workspace)

    def table(self) -> Tensor:
        """Returns the slots of all nodes, as int32 `[N, k]`. Walks are taken a part at a time."""
        nodes, k = torch.arange(self.edges.num_nodes), self.selection.k
        if self.selection.rank != 'walk':
            return self.slots(nodes, k).ids
        ids = ([self.slots(part, k).ids.view(-1)] for part in nodes.split(PART_ROWS))
        return self.workspace.joined(ids)[0].view(-1, k)


def in_files(
    graph: Graph,
    selection: Selection,
    work_dir: PathLike | None,
    bytes_per_node: int,
    progress: bool,
) -> OfFiles | None:
    """Returns the topology of `graph` in files, if there is a `work_dir` or too little memory.

    Args:
        bytes_per_node: The room that the blocks take, in memory or on the disk.
    """
    is_both = selection.flow == 'both'
    edges = graph.edges('source_to_target' if is_both else selection.flow)
    per_edge = BYTES_PER_EDGE * (1 + 2 * is_both) * (1 if edges.weight is None else 4)
    num_bytes = per_edge * len(edges.source) + bytes_per_node * edges.num_nodes
    workspace = choose_workspace(work_dir, num_bytes, progress)
    return OfFiles(edges, selection, workspace, bytes_per_node) if workspace.is_on_disk else None


class OfTable(Topology):
    """The topology of a `NeighborTable`, which is checked against the model and the graph.

    Args:
        num_nodes: The number of nodes that the graph has features for.
        expects_weights: Whether the model was trained on weighted edges.
    """

    def __init__(
        self, table: NeighborTable, selection: Selection, num_nodes: int, expects_weights: bool
    ) -> None:
        if not isinstance(table, NeighborTable):
            raise TypeError(f"'table' must be a 'NeighborTable' (got '{type(table).__name__}')")
        if selection.rank != 'walk' and not selection.second_hop:
            raise ValueError("A table fills its slots from two hops, so it needs 'second_hop=True'")
        if selection.rank != 'walk' and table.k < selection.k:
            raise ValueError(f"{table} must have at least the estimator's k={selection.k}")
        if expects_weights and not table._is_weighed and table._graph.degree.any():
            raise ValueError("The model was trained with 'edge_weight': give it to the table too")
        if table.num_nodes > num_nodes:
            raise ValueError(
                f"{table} has more nodes than the {num_nodes:,} of the graph. Give 'x' a row for "
                "each new node, and 'y' and 'train_mask' too"
            )
        self.table = table
        self.selection = selection
        has_weights = table._has_weights(expects_weights)
        self.is_weighted = has_weights and selection.rank == 'walk'
        if has_weights and not self.is_weighted:
            warn_of_unread_weights()

    @cached_property
    def neighbors(self) -> Neighbors:
        return (WeightedRows if self.is_weighted else PlainRows)(
            self.table._view(self.selection.flow)
        )

    def _by_degree(self, nodes: Tensor, k: int) -> Slots:
        return self.table._slots(nodes, k, self.selection.flow)


class PlainRows(Neighbors):
    """The neighbours in a `LiveGraph`, as `Adjacency` gives them for edges without weights."""

    def __init__(self, graph: LiveGraph) -> None:
        self.degree = torch.from_numpy(graph.degree[: graph.num_nodes])
        self.edges = graph.incoming

    def rows(self, nodes: Tensor, limit: int = CAP) -> Csr:
        targets = nodes.long().numpy()
        reach: ndarray | int = limit
        if any(run.num_dead for run in self.edges.runs):  # Removed keys still take up places.
            reach = limit + self.edges.room_of(targets) - self.degree.numpy()[targets]
        index, scrambled = self.edges.columns_of(targets, reach)
        keys = np.sort(index << 32 | scrambled)  # Each run of the set gave some of a row.
        starts = keys.searchsorted(np.arange(len(nodes) + 1) << 32)
        keys = keys[np.arange(len(keys)) - starts[keys >> 32] < limit]
        return _rows(keys, targets)


class WeightedRows(Neighbors):
    """The neighbours in a `LiveGraph`, as `Adjacency` gives them for edges with weights.

    Each row is read whole, since any of its edges may be the heaviest.
    """

    def __init__(self, graph: LiveGraph) -> None:
        self.degree = torch.from_numpy(graph.degree[: graph.num_nodes])
        if graph.num_zeros.any():
            self.degree = self.degree - torch.from_numpy(graph.num_zeros[: graph.num_nodes])
        self.edges = graph.incoming

    def rows(self, nodes: Tensor, limit: int = CAP) -> Csr:
        targets, at = np.unique(nodes.long().numpy(), return_inverse=True)
        index, scrambled = self.edges.columns_of(targets)
        keys, weights = index << 32 | scrambled, self.edges.weights_in(targets)
        kept = np.flatnonzero(weights > 0)
        kept = kept[keys[kept].argsort(kind='stable')]
        ranked, share = by_share(torch.from_numpy(keys[kept]), torch.from_numpy(weights[kept]))
        whole = _rows(ranked.numpy(), targets)._replace(share=share)
        return whole.take(torch.from_numpy(at), limit)


def _rows(keys: ndarray, targets: ndarray) -> Csr:
    """Returns the CSR form of keys `position in targets << 32 | scrambled source`.

    The keys must be sorted by that position.
    """
    index = keys >> 32
    ptr = index.searchsorted(np.arange(len(targets) + 1))
    sources = unscramble(keys & LOW, targets[index]).astype(np.int32)
    return Csr(torch.from_numpy(ptr), torch.from_numpy(sources))


def check_table(table: NeighborTable, graph: Graph, flow: str, reads_weights: bool) -> None:
    """Raises an error if `graph` has edges, and they differ from those of `table`."""
    stores = graph.stores(None)
    if not all(map(connectivity_key, stores)):
        return
    sources = [connectivity(store) for store in stores]
    sources += [store['edge_weight'] for store in stores if 'edge_weight' in store]
    state = [table._revision, flow, reads_weights, *map(_version, sources)]
    references, compared = _compared.get(table, ([], []))
    if state == compared and all(a() is b for a, b in zip(references, sources, strict=True)):
        return

    edges = graph.edges(flow if flow in table._flows else table._flows[0])
    if len(edges.source) == 0:
        return
    if not reads_weights or edges.suitable_rank() != 'walk':
        edges = edges._replace(weight=None)
    if (difference := table._difference(edges)) is not None:
        raise ValueError(
            f'The table {difference}. Update it, or if it is the one that is right, pass a graph '
            'without edges'
        )
    if all(type(source).__weakrefoffset__ for source in sources):  # A list has no weak references.
        _compared[table] = [weakref.ref(source) for source in sources], state


def _version(source: Any) -> int | None:
    """Returns a tensor's count of changes in place, or `None` if `source` keeps none."""
    is_counted = isinstance(source, torch.Tensor) and not source.is_inference()
    return source._version if is_counted else None
