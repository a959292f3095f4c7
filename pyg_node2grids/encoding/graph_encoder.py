"""The work behind `GridEncoder`: it fits on a `Graph`, and encodes only the nodes asked for."""

from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import files
from ..checks import as_node_ids, warn
from ..features import cost
from ..features.scaling import digest
from ..graph.graph import Graph
from ..graph.typed_graph import TypedGraph
from ..selection import NeighborTable
from ..selection.topology import OfEdges, OfTable, Topology, warn_if_stale
from ..tasks import Task
from ..typing import Graphs
from .block_scales import block_scales
from .columns import (
    MAX_SUMMARIES,
    ColumnTransform,
    degree_statistics,
    leading_components,
)
from .dense import HOPS
from .grids import NodeGrids
from .inputs import fit_inputs
from .placement import ScaledFeatures
from .plain_graph import plain_grids
from .relations.fit import fit_typed
from .relations.grids import centers_only, exact_inputs, with_typed_blocks
from .relations.indexes import Indexes
from .relations.reading import how_to_read, warn_of_unused_times
from .relations.scales import with_typed_scales
from .scale_check import ScaleCheck
from .state import Options, State

SCALE_NODES = 2**16  # The most training nodes that the blocks' scales are taken from.
HALF_PRECISION_ELEMENTS = 2**26  # Training keeps more means than this in float16.

Self = TypeVar('Self', bound='GraphEncoder')


class GraphEncoder:
    """The estimators call these methods. They are private, as users hold the subclass."""

    def __init__(self, options: Options, device: torch.device) -> None:
        self._options = options
        self._device = device
        self._progress = False
        self._task_name = 'auto'
        self._fitted: State | None = None

    @classmethod
    def _of(
        cls: type[Self], options: Options, device: torch.device, fitted: State | None = None
    ) -> Self:
        encoder = cls.__new__(cls)
        GraphEncoder.__init__(encoder, options, device)
        if fitted is not None:
            encoder._fitted = replace(fitted, options=options)
        return encoder

    @property
    def _state(self) -> State:
        if self._fitted is None:
            raise RuntimeError("The encoder is not fitted: call 'fit' or 'load_state_dict' first")
        return self._fitted

    def _read(self, data: Graphs, table: NeighborTable | None = None) -> Graph:
        """The graph, with the features that the encoder was fitted on."""
        state = self._state
        if table is not None and (not state.is_plain or state.options.flow == 'both'):
            raise ValueError(
                "A 'NeighborTable' has no types, times or directions, so this model cannot use "
                "one. Leave out 'table': only the graph near 'nodes' is encoded"
            )
        graph = Graph(data, state.inputs, getattr(table, 'num_nodes', None), state.node_type)
        graph.is_reused &= table is None  # What was kept follows from the graph's own edges.
        return graph

    def _fit(
        self,
        graph: Graph,
        task: Task | None,
        nodes: Tensor,
        num_training: int,
        k: int | None = None,
        y: Tensor | None = None,
        may_tie: bool = True,
    ) -> NodeGrids:
        """Fits, and returns the grids of `nodes`, of which the first `num_training` set scales.

        Args:
            y: The labels of those.
            may_tie: Whether the model may know nodes of this graph by their identity.
        """
        options = self._options.for_graph(graph, task)
        reading = how_to_read(graph, options)
        warn_of_unused_times(graph, options.time_attr)
        state = None if reading.is_alone else self._fit_plain(graph, options, task)
        indexes = None
        if reading.is_typed:
            indexes = Indexes(TypedGraph(graph, reading.time_attr))
            training = graph.in_whole(nodes[:num_training])
            typed, inputs, columns = fit_typed(indexes, reading, options, training, may_tie)
            state = replace(state or State(options, inputs, columns, task, False), typed=typed)
        assert state is not None

        encoder = self._of(options, self._device, state)
        encoder._progress = self._progress
        if reading.is_alone:
            encoder._check_finite(graph, indexes)
        grids = encoder._encode(graph, nodes, k=k, training=True, indexes=indexes)
        sample = grids[: num_training : sample_stride(num_training)]
        state = replace(state, block_scales=block_scales(sample, state))
        self._fitted = with_typed_scales(state, grids[:num_training], y)
        return grids

    def _fit_plain(self, graph: Graph, options: Options, task: Task | None) -> State:
        topology = self._topology(graph, options)
        key = 'columns', files.checksum(replace(options, use_labels=False).to_dict())
        learned = graph.once(key, lambda: _fit_columns(graph, topology, options).to_dict())
        columns = ColumnTransform.from_dict(learned)
        state = State(options, graph.inputs, columns, task, topology.is_weighted)
        if options.fusion is None:
            return state
        return replace(state, scale_check=ScaleCheck.fit(columns.inputs(graph), columns.scaler))

    def _encode(
        self,
        graph: Graph,
        nodes: Tensor,
        table: NeighborTable | None = None,
        *,
        k: int | None = None,
        training: bool = False,
        indexes: Indexes | None = None,
    ) -> NodeGrids:
        """The grids of `nodes`, with `k` slots if that is given. A `table` supplies the edges."""
        state = self._state
        if state.typed is None:
            return self._encode_plain(graph, nodes, table, k, training)
        if table is None:
            indexes = indexes or self._indexes(graph)
        ids = graph.in_whole(nodes)
        if indexes is None or state.is_plain:
            grids = self._encode_plain(graph, nodes, table, k, training)
        else:
            grids = centers_only(state, indexes, ids)
        return with_typed_blocks(grids, state, indexes, ids, self._progress)

    def _indexes(self, graph: Graph) -> Indexes:
        assert self._state.typed is not None
        return Indexes(TypedGraph(graph, self._state.typed.time_attr))

    def _encode_plain(
        self,
        graph: Graph,
        nodes: Tensor,
        table: NeighborTable | None,
        k: int | None,
        training: bool,
    ) -> NodeGrids:
        state = self._state
        k = k or state.options.k
        topology = self._topology(graph, state.options, table)
        if table is not None:
            as_node_ids('nodes', nodes[nodes >= table.num_nodes], table.num_nodes)
            warn_if_stale(table, graph, state.options.flow, state.options.rank == 'walk')
        if state.is_weighted and not topology.is_weighted:
            warn(
                "The model was trained with 'edge_weight', but all edges weigh the same here. "
                "Pass 'edge_weight' with the graph, or to the 'NeighborTable' if you use one"
            )

        reads_few = not training and cost.reads_few(graph.x, len(nodes) * (k + 1))
        x = state.columns.inputs(graph, may_convert=not reads_few)
        scaled = ScaledFeatures(x, state.columns.scaler, torch.float)
        num_means = len(nodes) * HOPS * (state.layout.labels + state.layout.summaries)
        dtype = torch.float
        if training and num_means > HALF_PRECISION_ELEMENTS and state.options.scaling != 'none':
            dtype = torch.half
        return plain_grids(state, graph, scaled, topology, nodes, k, dtype)

    def _topology(
        self, graph: Graph, options: Options, table: NeighborTable | None = None
    ) -> Topology:
        how = options.selection
        if table is not None:
            return OfTable(table, how, graph.num_nodes, self._state.is_weighted)
        key = 'topology', how, self._device
        return graph.once(key, lambda: OfEdges(graph.edges(how.flow), how, self._device))

    def _check_finite(self, graph: Graph, indexes: Indexes | None = None) -> None:
        if self._state.is_plain:
            self._state.columns.inputs.check_finite(graph)
            return
        typed = TypedGraph(graph, None) if indexes is None else indexes.graph
        with typed.naming(typed.target):
            self._state.columns.inputs.check_finite(typed.table(typed.target, self._state.inputs))

    def _exact_inputs(self, graph: Graph, grids: NodeGrids) -> list[Any]:
        """The values that `grids` follow from. Their sums would differ between devices."""
        typed = []
        if self._state.typed is not None:
            typed = exact_inputs(self._state, self._indexes(graph))
        if not self._state.is_plain:
            return typed
        found = [digest(self._state.columns.inputs(graph)), grids.slots, *typed]
        if 'slots' not in grids.cards:
            return found
        neighbors = self._topology(graph, self._state.options).neighbors
        cards = grids.plain_slots.cards
        labels = cards.columns[:, :0] if cards.labels is None else cards.labels
        return [*found, neighbors.whole, neighbors.degree, labels]


def sample_stride(count: int) -> int:
    return max(-(-count // SCALE_NODES), 1)


def _fit_columns(graph: Graph, topology: Topology, options: Options) -> ColumnTransform:
    adds_ranks = options.fusion is None  # The paper's grid has the features that it is given.
    inputs, scaler = fit_inputs(
        graph, options.scaling, options.missing, adds_ranks, topology.device
    )
    if options.fusion is not None:
        return ColumnTransform(inputs, scaler)
    columns = ColumnTransform(inputs, scaler, None, *degree_statistics(topology.neighbors.degree))
    if not options.summaries:
        return columns

    has_cards = options.card_channels > 0
    columns = replace(columns, counts_words=has_cards and scaler.norm > 0)
    on_cards = max(options.card_channels - columns.num_counts, 0) if has_cards else MAX_SUMMARIES
    basis = leading_components(inputs(graph), scaler, MAX_SUMMARIES - columns.num_counts, on_cards)
    return replace(columns, basis=basis, counts_words=columns.counts_words and len(basis) > 0)
