"""`read_graph`, the door: the user's graphs become one `Graph`, and only this folder reads them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.data import Data, HeteroData
from torch_geometric.typing import EdgeType
from torch_geometric.utils import index_to_mask

from ..checks import HETERO, MAX_NODES, warn
from ..features import Table, as_features
from ..typing import Graphs, Store
from .edges import Edges, edges_of, join_edges, typed_edges
from .nodes import Nodes
from .times import Times, read_times, time_keys_in

T = TypeVar('T')
AnyGraph: TypeAlias = Data | HeteroData

NODE = 'node'  # The one type of node of a `Data`. Its one type of edge is `None`.
LINKED = 'linked_tables'  # The attribute that marks a graph of `from_tables`, and its unit of time.


@dataclass(frozen=True)
class Graph:
    """A graph, or the disjoint union of a list or dataset of them.

    Edges, masks and labels are read when they are asked for, so a prediction for one node need
    not read them all.

    Attributes:
        nodes: By type.
        links: For each type of edge, its attributes in each graph.
        node_type: The type to predict, in a `HeteroData`.
        time_attr: The name of the times, if any are read.
        unit: In a graph of `from_tables`, that of its times.
        origin: In a subgraph, the sorted nodes to predict that it has kept. `table` and `edges`
            number those anew. All else keeps the numbers of the whole graph.
    """

    nodes: dict[str, Nodes]
    links: dict[EdgeType | None, list[Store]]
    node_type: str | None
    time_attr: str | None
    unit: str | None
    origin: Tensor | None = None
    memo: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """The result of `make`, which runs once for each `key`."""
        if key not in self.memo:
            self.memo[key] = make()
        return self.memo[key]

    @property
    def target_type(self) -> str:
        return self.node_type or NODE

    @property
    def target(self) -> Nodes:
        """The nodes to predict, with their labels and masks."""
        return self.nodes[self.target_type]

    @property
    def num_graphs(self) -> int:
        return len(self.target.sizes)

    @property
    def num_nodes(self) -> int:
        return len(self.target if self.origin is None else self.origin)

    @cached_property
    def table(self) -> Table:
        """The features of the nodes to predict."""
        return self.target.table if self.origin is None else self.target.table.take(self.origin)

    @cached_property
    def times(self) -> Times | None:
        return None if self.time_attr is None else read_times(self, self.time_attr)

    def of_type(self, node_type: str) -> Nodes:
        """A type that is absent has no nodes."""
        absent = Nodes([{}] * self.num_graphs, [0] * self.num_graphs, node_type)
        return self.nodes.get(node_type, absent)

    def stores(self, edge_type: EdgeType | None) -> list[Store]:
        """A type that is absent has no attributes."""
        return self.links.get(edge_type, [{}] * self.num_graphs)

    def ends(self, edge_type: EdgeType | None) -> tuple[str, str]:
        """The types of its sources and of its targets."""
        return (NODE, NODE) if edge_type is None else edge_type[::2]

    def subgraph(self, nodes: Tensor) -> 'Graph':
        return replace(self, origin=nodes, memo={})

    def in_whole(self, nodes: Tensor) -> Tensor:
        """The numbers that `nodes` have in the whole graph."""
        return nodes if self.origin is None else self.origin[nodes.cpu()]

    def rows_until(self, node_type: str, time: Tensor | None) -> Tensor:
        """The nodes of one type that are there at `time`, if there are times."""
        is_there = torch.ones(len(self.of_type(node_type)), dtype=torch.bool)
        if node_type == self.target_type and self.origin is not None:
            is_there = index_to_mask(self.origin, len(is_there))
        if self.times is not None and time is not None and node_type in self.times.nodes:
            is_there &= self.times.nodes[node_type] <= time
        return is_there.nonzero().view(-1)

    def edges_in_each(self, edge_type: EdgeType | None) -> list[Edges]:
        """The checked edges of one type, as each graph stores them."""

        def read(store: Store, num_sources: int, num_targets: int) -> Edges:
            if edge_type is None:
                return edges_of(store, num_targets, 'source_to_target')
            return typed_edges(store, edge_type, num_sources, num_targets)

        sizes = (self.of_type(name).sizes for name in self.ends(edge_type))
        return self.once(
            ('edges', edge_type), lambda: list(map(read, self.stores(edge_type), *sizes))
        )

    def stored_edges(self, edge_type: EdgeType | None) -> Edges:
        """Those of all graphs."""
        sources = self.of_type(self.ends(edge_type)[0])
        return join_edges(self.edges_in_each(edge_type), sources.starts)

    def edges(self, flow: str) -> Edges:
        """Those of a `Data`, turned so that each node reads its incoming ones."""
        edges = self.stored_edges(None)
        edges = edges if self.origin is None else edges.among(self.origin)
        if flow == 'both':
            return edges.both_ways()
        return edges.flipped() if flow == 'target_to_source' else edges

    def suitable_rank(self, flow: str) -> str:
        """What `rank='auto'` means."""
        return self.edges(flow).suitable_rank() if None in self.links else 'degree'


def read_graph(
    data: Graphs,
    node_type: str | None = None,
    time_attr: str | None = None,
    num_nodes: int | None = None,
) -> Graph:
    """Reads each graph of a list or dataset once, and copies none of its values.

    Args:
        node_type: The type of a `HeteroData` to predict. (default: the one with labels)
        time_attr: `'auto'` means the times of `from_tables`, and no others.
        num_nodes: For a `Data` that has neither features nor a number of nodes of its own.
    """
    graphs = as_graphs(data, typed=True)
    are_plain = [isinstance(each, Data) for each in graphs]
    if any(are_plain) != all(are_plain):
        raise TypeError("The graphs must be all 'Data' or all 'HeteroData'")
    if are_plain[0]:
        if node_type is not None:
            raise TypeError(f"Expected 'HeteroData' with the node type {node_type!r} (got 'Data')")
        stores = [each.to_dict() for each in graphs]
        sizes = [
            _count(store, num_nodes) or each.num_nodes or 0
            for store, each in zip(stores, graphs, strict=True)
        ]
        time_attr = None if time_attr == 'auto' else time_attr
        return Graph({NODE: Nodes(stores, sizes)}, {None: stores}, None, time_attr, None)

    unit = graphs[0]._global_store.get(LINKED)
    nodes, links = {}, {}
    for key in dict.fromkeys(key for each in graphs for key in each.edge_types):
        links[key] = [dict(each[key]) if key in each.edge_types else {} for each in graphs]
    for name in dict.fromkeys(name for each in graphs for name in _node_types(each)):
        stores = [_node_store(each, name, unit is not None) for each in graphs]
        sizes = [
            _count(store) or _count_linked(each, name)
            for store, each in zip(stores, graphs, strict=True)
        ]
        nodes[name] = Nodes(stores, sizes, name)
    graph = Graph(nodes, links, _target_type(graphs, node_type), time_attr, unit)
    if time_attr == 'auto':
        return replace(graph, time_attr='time' if unit and time_keys_in(graph) else None)
    return graph


def _node_types(data: HeteroData) -> list[str]:
    """Also those that only its edges name."""
    return [*data.node_types, *(name for key in data.edge_types for name in key[::2])]


def _node_store(data: HeteroData, node_type: str, is_of_tables: bool) -> Store:
    store = dict(data.get_node_store(node_type)) if node_type in data.node_types else {}
    x: Any = store.get('x')
    may_fill = is_of_tables and 'feature_names' not in store and isinstance(x, Tensor)
    if may_fill and x.shape[1:] == (1,) and (x == 1).all():  # Other models need some `x`.
        del store['x']
    return store


def _count(store: Store, default: int | None = None) -> int | None:
    """The number of nodes, if an attribute tells it."""
    if 'num_nodes' in store:
        return int(store['num_nodes'])
    if 'x' in store:
        x = store['x']
        return x.shape[0] if getattr(x, 'shape', ()) else as_features(x).num_rows
    return len(store['y']) if default is None and hasattr(store.get('y'), '__len__') else default


def _count_linked(data: HeteroData, node_type: str) -> int:
    """By the times, or else by the largest id that an edge has."""
    if node_type in data.node_types and 'time' in data.get_node_store(node_type):
        return len(data.get_node_store(node_type)['time'])
    count = 0
    for key, store in data.edge_items():
        edges = typed_edges(store, key, MAX_NODES, MAX_NODES)
        for name, ids in zip(key[::2], (edges.source, edges.target), strict=True):
            if name == node_type and len(ids) > 0:
                count = max(count, int(ids.max()) + 1)
    return count


def _target_type(graphs: list[HeteroData], node_type: str | None) -> str:
    types = graphs[0].node_types
    if node_type is not None:
        if any(node_type not in data.node_types for data in graphs):
            raise ValueError(f'The graph has no node type {node_type!r}. It has {types}')
        return node_type
    labelled = [name for name, store in graphs[0].node_items() if 'y' in store]
    if len(labelled) > 1:
        raise ValueError(f"The types {labelled} all have a 'y'. Choose one with 'node_type'")
    if not labelled and len(types) != 1:
        raise ValueError(
            f"No node type of this 'HeteroData' has labels 'y'. Give them to one of {types}, or "
            "name the type to encode with 'node_type'"
        )
    return (labelled or types)[0]


def target_store(data: AnyGraph, node_type: str | None) -> Any:
    """Where the attributes of the nodes to predict are written."""
    return data if node_type is None else data.get_node_store(node_type)


def check_graph(data: object, typed: bool = False) -> Data:
    """With `typed`, it may be a `HeteroData`."""
    if isinstance(data, HeteroData) and not typed:
        raise TypeError(HETERO)
    if not isinstance(data, (Data, HeteroData)):
        raise TypeError(f"Expected a 'Data' object (got '{type(data).__name__}')")
    return data


def as_graphs(data: Any, typed: bool = False) -> list[Data]:
    """Reads a graph, or each graph of a list or dataset, exactly once."""
    if isinstance(data, DataLoader):
        raise TypeError(
            "Pass the dataset, 'loader.dataset', and not a loader: batches are made here"
        )
    if not isinstance(data, (Data, HeteroData)) and hasattr(data, 'shape'):
        raise TypeError(
            f"Expected a graph (got '{type(data).__name__}'). 'from_pandas' makes one of tables. "
            "For scikit-learn's tools, pass them 'estimator.bind(data)', with node ids as 'X'"
        )
    if isinstance(data, (Data, HeteroData, dict)) or not hasattr(data, '__len__'):
        return [check_graph(data, typed)]
    if len(data) == 0:
        raise ValueError('Expected at least one graph (got an empty list or dataset)')
    return [check_graph(data[i], typed) for i in range(len(data))]


def warn_of_unread(graph: Graph, time_attr: str | None) -> None:
    """Of features and times that a training graph seems to have, and that would not be read."""
    if (
        graph.node_type is None
        and (part := graph.table.parts[0]).hint
        and not (part.x or part.strings)
    ):
        message = f"The graph has no node features 'x'. {part.hint}"
        if graph.target.has('node_type'):
            raise ValueError(message)
        warn(message)
    if time_attr == 'auto' and graph.time_attr is None and (keys := time_keys_in(graph)):
        name = next((key for key in keys if key != 'input_time'), 'time')
        warn(
            f'The times in {keys} are not used, so each node reads the whole graph, its future '
            f'too. Pass time_attr={name!r} to prevent that, or time_attr=None if it is meant'
        )


def read_later_graph(
    data: Graphs, node_type: str | None, time_attr: str | None, num_nodes: int | None = None
) -> Graph:
    """With the type and the times of a training graph."""
    graphs = as_graphs(data, typed=True)
    if node_type is None and isinstance(graphs[0], HeteroData):
        raise TypeError("The model is trained on 'Data', so it cannot read 'HeteroData'")
    return read_graph(graphs, node_type, time_attr, num_nodes)
