"""The user's graphs as one `Graph`. Past this file, nothing reads a `Data` object's attributes."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch_geometric.data import Data

from ..checks import warn
from ..features import Features, as_features, concatenate, subset
from ..features.schema import Schema, Table
from ..features.tokens import Vocabulary
from ..tasks import Labels
from ..typing import Graphs, Nodes, Stored
from .edges import Edges, edges_of, join_edges
from .ids import aligned, has_ids, ids_of, node_names, read_nodes
from .labels import join_labels, read_labels
from .stores import HOMOGENEOUS, as_graphs, features_of, lost_features, node_view, target_type

T = TypeVar('T')

MEMO = '_node2grids_memo'  # A dict of this name on a `Data` keeps label-free work between fits.


class Inputs(NamedTuple):
    """The features that a model was trained on."""

    width: int  # Of `x`, or 0 without one.
    schema: Schema | None = None

    @property
    def has_features(self) -> bool:
        return self.width > 0 or (self.schema is not None and len(self.schema.vocabularies) > 0)

    def to_dict(self) -> Stored:
        schema = self.schema
        return {
            'width': self.width,
            'schema': None if schema is None else (schema.names, schema.columns),
            'vocabularies': [] if schema is None else list(map(tuple, schema.vocabularies)),
        }

    @classmethod
    def from_dict(cls, saved: Stored) -> 'Inputs':
        if saved['schema'] is None:
            return cls(saved['width'])
        names, columns = saved['schema']
        vocabularies = tuple(Vocabulary(*each) for each in saved['vocabularies'])
        return cls(saved['width'], Schema(names, columns, vocabularies))


class Graph:
    """A graph, or the disjoint union of a list or dataset of them.

    Edges, masks and labels are read when they are asked for, so a prediction for one node need
    not read them all.

    Args:
        data: What the user gave.
        inputs: The features of an earlier fit, which `x` then has too.
        num_nodes: For a graph that has neither features nor a number of nodes of its own.
        node_type: Of a `HeteroData`, the type whose nodes this is. (default: the one with labels)

    Attributes:
        wholes: The user's graphs. `TypedGraph` reads their other types, and their times.
        parts: The same graphs, or of each `HeteroData` the nodes of `node_type` without edges.
        x: The features, `[N, f]`. A graph without any gets one column of zeros.
        tokens: The features that a table has beside `x`, for each column that has some.
    """

    origin: Tensor | None = None  # Of a subgraph: each node's id in the whole graph.

    def __init__(
        self,
        data: Graphs,
        inputs: Inputs | None = None,
        num_nodes: int | None = None,
        node_type: str | None = None,
    ) -> None:
        self.wholes = as_graphs(data, typed=True)
        if inputs is not None and node_type is None and not isinstance(self.wholes[0], Data):
            raise TypeError("The model is trained on 'Data', so it cannot read 'HeteroData'")
        self.node_type = target_type(self.wholes, node_type)
        self.parts = [node_view(whole, self.node_type) for whole in self.wholes]
        self.is_reused = hasattr(self.parts[0], MEMO)
        self._memo: dict[Hashable, Any] = getattr(self.parts[0], MEMO, {})
        self._own_memo: dict[Hashable, Any] = {}

        has_x = _has_x(self) if inputs is None else inputs.width > 0
        by_name = inputs is None or inputs.schema is not None
        tables = []
        for part in self.parts:
            # Whether a table has an `x` depends on what its own rows look like.
            is_read = 'x' in part if by_name and 'column_values' in part else has_x
            x = features_of(part) if is_read else _no_features(part, num_nodes)
            tables.append(Table(part, x, Schema.of(part, x.width)))
        self.tables = tables
        self.sizes = [table.x.num_rows for table in tables]
        self.starts = list(accumulate(self.sizes, initial=0))[:-1]

        self.inputs = inputs or _joint_inputs(tables, has_x)
        if inputs is None and not self.inputs.has_features and self.node_type is None:
            self._check_for_lost_features()
        self.x = concatenate([self._aligned(table) for table in tables])
        self.tokens = [] if self.inputs.schema is None else self.inputs.schema.tokens(tables)

    @property
    def num_nodes(self) -> int:
        return self.x.num_rows

    @property
    def is_table(self) -> bool:
        """Whether the features are those of `from_pandas`."""
        return self.inputs.width > 0 and any(
            'feature_columns' in part or 'column_kinds' in part for part in self.parts
        )

    @property
    def has_ids(self) -> bool:
        return all(map(has_ids, self.parts))

    def _check_for_lost_features(self) -> None:
        hint = lost_features(self.parts[0], self.sizes[0])
        if hint is None:
            return
        message = f"The graph has no node features 'x'. {hint}"
        if 'node_type' in self.parts[0]:
            raise ValueError(message)
        warn(message)

    def _aligned(self, table: Table) -> Features:
        width, schema = self.inputs
        if width and table.x.width != width and (schema is None or table.schema is None):
            raise ValueError(f"'x' has {table.x.width} features, but training has {width}")
        return table.x if schema is None else schema.align(table)

    def once(self, key: Hashable, make: Callable[[], T], is_shared: bool = True) -> T:
        """The result of `make`, which runs once for each `key`. It must read no label.

        If it `is_shared`, the later fits of a reused graph get it too.
        """
        memo = self._memo if is_shared else self._own_memo
        if key not in memo:
            memo[key] = make()
        return memo[key]

    def has(self, key: str) -> bool:
        """Whether the graphs have the attribute `key`. Either all must, or none."""
        found = [key in part for part in self.parts]
        if any(found) and not all(found):
            raise ValueError(f"Graph {found.index(False)} has no '{key}', but others do")
        return all(found)

    def _each(self) -> Iterator[tuple[Data, int, int]]:
        return zip(self.parts, self.sizes, self.starts, strict=True)

    def edges(self, flow: str) -> Edges:
        if flow == 'both':
            return self.edges('source_to_target').both_ways()

        def read() -> Edges:
            return join_edges([edges_of(part, size, flow) for part, size, _ in self._each()])

        return self.once(('edges', flow), read, is_shared=False)

    def in_whole(self, nodes: Tensor) -> Tensor:
        """The ids that `nodes` have in the whole graph, if this is a subgraph."""
        return nodes if self.origin is None else self.origin[nodes]

    def suitable_rank(self, flow: str) -> str:
        """What `rank='auto'` means."""
        return self.edges(flow).suitable_rank() if self.node_type is None else 'degree'

    def masked(self, key: str, split: int) -> Tensor:
        """The sorted nodes under the attribute `key`."""
        if not self.has(key):
            raise ValueError(f"No attribute '{key}' among {sorted(self.parts[0].keys())}")
        found = [
            read_nodes(key, part[key], part, size, split).cpu().unique() + start
            for part, size, start in self._each()
        ]
        return torch.cat(found)

    def nodes(self, nodes: Nodes | None, split: int) -> Tensor:
        """The ids that the argument `nodes` of an estimator stands for."""
        if nodes is None:
            return torch.arange(self.num_nodes)
        if isinstance(nodes, str) and (self.has(nodes) or not self.has_ids):
            return self.masked(nodes, split)
        return read_nodes('nodes', nodes, ids_of(self.parts), self.num_nodes, split).cpu()

    def aligned(self, name: str, values: Any) -> Any:
        """A Series in the order of the nodes' ids. Other `values` stay as they are."""
        return aligned(name, values, ids_of(self.parts))

    def names(self, nodes: Tensor) -> Any:
        """The user's names of `nodes`, or else their ids, as a pandas `Index`."""
        import pandas

        if not self.has_ids:
            return pandas.Index(nodes.numpy(), name='node')
        return node_names(ids_of(self.parts), nodes)

    def labels(self, nodes: Tensor) -> Labels:
        """The labels of the sorted `nodes`. No other label is read."""
        cuts = torch.searchsorted(nodes, torch.tensor(self.starts[1:], dtype=torch.long))
        pieces = list(zip(self._each(), nodes.tensor_split(cuts), strict=True))
        asked = [(where, ids) for where, ids in pieces if len(ids) > 0]
        found = [
            read_labels(part, size, ids - start)._replace(nodes=ids)
            for (part, size, start), ids in asked or pieces[:1]
        ]
        return join_labels(found)

    def not_finite(self, row: int) -> ValueError:
        """The error for a NaN or an infinite value in a `row` of `x`."""
        where = f'row {row}'
        if len(self.parts) > 1:
            i = bisect_right(self.starts, row) - 1
            where = f'row {row - self.starts[i]} of graph {i}'
        message = f"'x' has a NaN or infinite value in {where}. missing='mean' fills NaN."
        if 'node_type' in self.parts[0]:
            message += f' {HOMOGENEOUS}'
        return ValueError(message)


class Subgraph(Graph):
    """The sorted nodes `origin` of a graph, numbered anew, and the edges among them."""

    origin: Tensor

    def __init__(self, whole: Graph, origin: Tensor) -> None:
        self.whole = whole
        self.origin = origin
        self.wholes = whole.wholes
        self.node_type = whole.node_type
        self.parts = whole.parts
        self.inputs = whole.inputs
        self.tokens = whole.tokens
        self.x = subset(whole.x, origin)
        self.is_reused = False
        self._memo = {}
        self._own_memo = {}

    def edges(self, flow: str) -> Edges:
        return self.whole.edges(flow).among(self.origin)

    def not_finite(self, row: int) -> ValueError:
        return self.whole.not_finite(int(self.origin[row]))


def _has_x(graph: Graph) -> bool:
    if all('column_values' in part for part in graph.parts):
        return any('x' in part for part in graph.parts)
    return graph.has('x')


def _joint_inputs(tables: list[Table], has_x: bool) -> Inputs:
    if all(table.schema is None for table in tables):
        return Inputs(tables[0].x.width if has_x else 0)
    schema = Schema.fit(tables)
    return Inputs(len(schema.names), schema)


def _no_features(data: Data, num_nodes: int | None) -> Features:
    if data.x is not None:
        raise ValueError("The model was trained without features, but this graph has an 'x'")
    if 'num_nodes' in data:
        num_nodes = data.num_nodes
    elif num_nodes is None:
        num_nodes = len(data.y) if hasattr(data.y, '__len__') else data.num_nodes
    return as_features(torch.zeros(1, 1).expand(num_nodes or 0, 1))
