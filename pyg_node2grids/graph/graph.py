"""`read_graph` turns the user's graph, or list of graphs, into one `Graph`."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.data import Data, HeteroData
from torch_geometric.typing import EdgeType

from ..checks import HETERO, MAX_NODES, as_array, as_tensor, naming
from ..features import RawFeatures, as_features
from ..typing import Graphs, Store
from .edges import Edges, check_for_weights, edges_of, join_edges, typed_edges
from .nodes import SPLIT_KEY, Nodes, node_attributes
from .times import OTHER_TIME_KEYS, TIME_KEYS, Times, read_times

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
    def raw(self) -> RawFeatures:
        """The features of the nodes to predict."""
        return self.target.raw if self.origin is None else self.target.raw.take(self.origin)

    @cached_property
    def times(self) -> Times | None:
        return None if self.time_attr is None else read_times(self, self.time_attr)

    @property
    def declared_links(self) -> list[EdgeType]:
        """In a graph of `from_tables`, the types of edge from a row to its parent."""
        keys = [key for key in self.links if key is not None and self.unit is not None]
        reverses = {(parent, f'rev_{name}', child) for child, name, parent in keys}
        return [
            key for key in keys if key not in reverses and (key[2], f'rev_{key[1]}', key[0]) in keys
        ]

    @property
    def has_examples(self) -> bool:
        """Whether the rows to predict only ask about entities, and are no part of their history."""
        store, links = self.target.stores[0], self.declared_links
        is_bare = 'time' in store and 'column_kinds' not in store
        is_leaf = self.target_type in {key[0] for key in links} - {key[2] for key in links}
        return bool(store.get('are_examples', is_bare and is_leaf))

    @property
    def label_delay(self) -> float | str | None:
        """How long a label takes to be known, if a graph of `from_tables` says so."""
        return None if self.unit is None else self.target.stores[0].get('label_delay')

    def has_attribute(self, keys: Collection[str]) -> bool:
        """Whether any type of node or edge has one of `keys`."""
        stores = [*(each.stores for each in self.nodes.values()), *self.links.values()]
        return any(key in store for each in stores for store in each for key in keys)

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

    def rows(self, node_type: str) -> Tensor:
        """The nodes of one type that a subgraph has."""
        is_cut = node_type == self.target_type and self.origin is not None
        return (
            self.origin
            if is_cut and self.origin is not None
            else torch.arange(len(self.of_type(node_type)))
        )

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
        time_attr: `'auto'` means 'time' and 'edge_time', if the graph has them.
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
        return _with_times(
            Graph({NODE: Nodes(stores, sizes)}, {None: stores}, None, time_attr, None)
        )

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
    return _with_times(Graph(nodes, links, _target_type(graphs, node_type), time_attr, unit))


def _with_times(graph: Graph) -> Graph:
    if graph.time_attr != 'auto':
        return graph
    has_times = graph.has_attribute(TIME_KEYS) or (graph.unit and graph.target.has('input_time'))
    return replace(graph, time_attr='time' if has_times else None)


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


def check_for_unread(graph: Graph, time_attr: str | None, reads_weights: bool) -> None:
    """Refuses features, weights and times that a training graph seems to have by other names."""
    for nodes in graph.nodes.values():
        part, store = nodes.raw.parts[0], nodes.stores[0]
        others = [
            key
            for key in node_attributes(store, part.size)
            if key not in (graph.time_attr, *OTHER_TIME_KEYS)
        ]
        is_lost = 'node_type' in store or any(_may_be_features(store, key) for key in others)
        if is_lost and not (part.x or part.strings):
            with naming(nodes.name):
                raise ValueError(f"The graph has no node features 'x'. {part.hint}")
    for edge_type, stores in graph.links.items() if reads_weights else ():
        with naming(edge_type):
            check_for_weights(stores[0], graph.edges_in_each(edge_type)[0])
    if time_attr is not None:
        _check_for_times(graph)


def _check_for_times(graph: Graph) -> None:
    read = TIME_KEYS if graph.time_attr in TIME_KEYS else (graph.time_attr,)
    owners = {name: nodes.stores[0] for name, nodes in graph.nodes.items()}
    for owner, store in (
        owners | {key: each[0] for key, each in graph.links.items() if key}
    ).items():
        unread = [key for key in (*TIME_KEYS, *OTHER_TIME_KEYS) if np.ndim(store.get(key)) > 0]
        if unread and not any(key in store for key in read):
            with naming(None if owner == NODE else owner):
                raise ValueError(
                    f"'{unread[0]}' seems to hold times. Unread, they let each node read its "
                    f"future. Give all times one name, and pass it as 'time_attr'. If they "
                    'are no times, rename them or pass time_attr=None'
                )


def read_later_graph(
    data: Graphs, node_type: str | None, time_attr: str | None, num_nodes: int | None = None
) -> Graph:
    """With the type and the times of a training graph."""
    graphs = as_graphs(data, typed=True)
    if node_type is None and isinstance(graphs[0], HeteroData):
        raise TypeError("The model is trained on 'Data', so it cannot read 'HeteroData'")
    graph = read_graph(graphs, node_type, time_attr, num_nodes)
    keys = TIME_KEYS if time_attr in TIME_KEYS else (time_attr,)
    if time_attr is not None and not graph.has_attribute([*map(str, keys), 'input_time']):
        raise ValueError(
            f'The model was trained with the times {time_attr!r}, but this graph has none. For '
            "tables, pass the same 'time' to 'from_tables'"
        )
    return graph


def _may_be_features(store: Store, key: str) -> bool:
    """Not so names, ids, the labels, or a split."""
    values = store[key]
    if not isinstance(values, Tensor) and as_array(values).dtype.kind not in 'biuf':
        return False
    values = as_tensor(key, values)
    if values is store.get('y') or SPLIT_KEY.fullmatch(key):
        return False
    return values.is_floating_point() or values.dim() > 1 or len(values.unique()) < len(values)
