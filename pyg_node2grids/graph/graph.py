"""The `Graph` that the rest of the package reads, and `read_graph`, which makes one."""

import sys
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
from ..features.schema import LEFT_OUT
from ..typing import Graphs, Store
from .dates import CheckedDuration
from .edges import Edges, as_edges, check_for_weights, connectivity, join_edges, typed_edges
from .nodes import SPLIT_KEY, Nodes, node_attributes
from .time_attributes import OTHER_TIME_KEYS, TIME_KEYS, read_times, time_keys
from .times import Times

T = TypeVar('T')
AnyGraph: TypeAlias = Data | HeteroData

NODE = 'node'  # A `Data` has one type of node, with this name, and one type of edge, `None`.
LINKED = 'linked_tables'  # This attribute marks a graph of `from_tables`, and has its unit of time.
MOST_NAMED = 12  # One line names at most this many columns.


@dataclass(frozen=True)
class Graph:
    """A graph, or the disjoint union of a list or dataset of graphs.

    Edges, masks and labels are read when they are asked for, so a prediction for one node need not
    read them all.

    Attributes:
        nodes: The nodes of each type.
        links: The attributes of each type of edge, with one store for each graph.
        node_type: The type of node to predict, or `None` for a `Data`.
        time_attr: The name of the attribute that holds the times, or `None` if no times are read.
        unit: The unit of the times in a graph of `from_tables`, and `None` in any other graph.
        origin: In a subgraph, the sorted nodes to predict that it has kept. `raw` and `edges`
            renumber them. Everything else keeps the numbers of the whole graph.
        about: What `from_pandas` or `from_tables` has noted of the whole graph, or of the first.
        left_out_links: The links that `from_tables` has left out. They are read only by name,
            as a model does that was trained with them.
        time_links: The links by which a table without times takes those of its parents. `None`
            stands for all.
        memo: The results that `once` has computed.
    """

    nodes: dict[str, Nodes]
    links: dict[EdgeType | None, list[Store]]
    node_type: str | None = None
    time_attr: str | None = None
    unit: str | None = None
    origin: Tensor | None = None
    about: Store = field(default_factory=dict)
    left_out_links: dict[EdgeType | None, list[Store]] = field(default_factory=dict)
    time_links: tuple[EdgeType, ...] | None = None
    memo: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Returns the result of `make`, which runs only once for each `key`."""
        if key not in self.memo:
            self.memo[key] = make()
        return self.memo[key]

    @property
    def target_type(self) -> str:
        """The key of the nodes to predict in `nodes`."""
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
        """The number of nodes to predict."""
        return len(self.target if self.origin is None else self.origin)

    @cached_property
    def raw(self) -> RawFeatures:
        """The features of the nodes to predict."""
        return self.target.raw if self.origin is None else self.target.raw.take(self.origin)

    @cached_property
    def times(self) -> Times | None:
        """The times of the nodes and edges, or `None` if no times are read."""
        return None if self.time_attr is None else read_times(self, self.time_attr)

    @property
    def declared_links(self) -> list[EdgeType]:
        """The types of edge from a row to its parent. Only a graph of `from_tables` has any."""
        keys = [key for key in self.links if key is not None and self.unit is not None]
        reverse = {key: (key[2], f'rev_{key[1]}', key[0]) for key in keys}
        return [key for key in keys if reverse[key] in keys and key not in reverse.values()]

    @property
    def inheriting_links(self) -> list[EdgeType]:
        """Those of the `time_links` that the graph has."""
        links = [*self.declared_links, *filter(None, self.left_out_links)]
        return [link for link in links if self.time_links is None or link in self.time_links]

    def timed_by(self, time_links: tuple[EdgeType, ...] | None) -> 'Graph':
        """Returns the graph with other `time_links`, such as those of a fitted model."""
        other = replace(self, time_links=time_links)
        return self if other.inheriting_links == self.inheriting_links else other

    @property
    def has_examples(self) -> bool:
        """Whether the rows to predict are questions about entities, and not part of their history.

        Unless the graph says so itself, they are if they have a time but no other column, link to
        a parent, and are no row's parent.
        """
        store = self.target.stores[0]
        links = self.declared_links
        is_bare = 'time' in store and 'column_kinds' not in store
        is_leaf = self.target_type in {key[0] for key in links} - {key[2] for key in links}
        return bool(store.get('are_examples', is_bare and is_leaf))

    @property
    def label_delay(self) -> CheckedDuration:
        """The time that a label takes to be known, if a graph of `from_tables` states it."""
        return None if self.unit is None else self.target.stores[0].get('label_delay')

    def tell_left_out(self) -> None:
        """Prints one line with the columns that `describe_tables` calls left out, if any are."""
        roles = self.about.get('column_roles', ())
        names = [f'{table}.{column}' for table, column, _, role, *_ in roles if role == LEFT_OUT]
        if len(names) > MOST_NAMED:
            names[MOST_NAMED:] = [f'and {len(names) - MOST_NAMED} more']
        if names:
            print(f"Left out, as 'describe_tables' explains: {', '.join(names)}", file=sys.stderr)

    def has_attribute(self, keys: Collection[str]) -> bool:
        """Returns whether any type of node or edge, in any graph, has one of `keys`."""
        by_type = [*(nodes.stores for nodes in self.nodes.values()), *self.links.values()]
        return any(key in store for stores in by_type for store in stores for key in keys)

    def of_type(self, node_type: str) -> Nodes:
        """Returns the nodes of one type. A type that is absent has no nodes."""
        absent = Nodes([{}] * self.num_graphs, [0] * self.num_graphs, node_type)
        return self.nodes.get(node_type, absent)

    def stores(self, edge_type: EdgeType | None) -> list[Store]:
        """Returns the attributes of one type of edge in each graph. An absent type has none."""
        return (self.left_out_links | self.links).get(edge_type, [{}] * self.num_graphs)

    def ends(self, edge_type: EdgeType | None) -> tuple[str, str]:
        """Returns the types of the sources and of the targets of one type of edge."""
        return (NODE, NODE) if edge_type is None else edge_type[::2]

    def subgraph(self, nodes: Tensor) -> 'Graph':
        """Returns the graph that keeps only the sorted `nodes` among those to predict."""
        return replace(self, origin=nodes, memo={})

    def in_whole(self, nodes: Tensor) -> Tensor:
        """Returns the numbers that `nodes` of a subgraph have in the whole graph."""
        return nodes if self.origin is None else self.origin[nodes.cpu()]

    def rows(self, node_type: str) -> Tensor:
        """Returns the nodes of one type that a subgraph has kept, or else all of that type."""
        if node_type == self.target_type and self.origin is not None:
            return self.origin
        return torch.arange(len(self.of_type(node_type)))

    def edges_in_each(self, edge_type: EdgeType | None) -> list[Edges]:
        """Returns the checked edges of one type in each graph, with that graph's own node ids."""

        def read(store: Store, num_sources: int, num_targets: int) -> Edges:
            if edge_type is None:
                return as_edges(connectivity(store), num_targets, weight=store.get('edge_weight'))
            return typed_edges(store, edge_type, num_sources, num_targets)

        stores = self.stores(edge_type)
        sizes = (self.of_type(name).sizes for name in self.ends(edge_type))
        return self.once(('edges', edge_type), lambda: list(map(read, stores, *sizes)))

    def stored_edges(self, edge_type: EdgeType | None) -> Edges:
        """Returns the edges of one type in the union of all graphs, in their stored direction."""
        sources, targets = map(self.of_type, self.ends(edge_type))
        return join_edges(self.edges_in_each(edge_type), sources.starts, targets.starts)

    def edges(self, flow: str) -> Edges:
        """Returns the edges of a `Data`, directed so that each node reads its incoming edges."""
        edges = self.stored_edges(None)
        edges = edges if self.origin is None else edges.among(self.origin)
        if flow == 'both':
            return edges.both_ways()
        return edges.flipped() if flow == 'target_to_source' else edges

    def is_directed(self) -> bool:
        """Whether this is a `Data` in which some edge lacks its reverse."""
        if None not in self.links:
            return False
        return self.once('is_directed', lambda: not self.stored_edges(None).is_symmetric())

    def suitable_flow(self) -> str:
        """Returns what `flow='auto'` means: both directions, unless those are the same."""
        return 'both' if self.is_directed() else 'source_to_target'

    def suitable_rank(self) -> str:
        """Returns what `rank='auto'` means for this graph."""
        return self.edges('source_to_target').suitable_rank() if None in self.links else 'degree'


def read_graph(
    data: Graphs,
    node_type: str | None = None,
    time_attr: str | None = None,
    num_nodes: int | None = None,
) -> Graph:
    """Reads a graph, or each graph of a list or dataset once, and copies none of its values.

    Args:
        node_type: The type of a `HeteroData` to predict. (default: the one with labels)
        time_attr: The name of the times. `'auto'` means 'time' and 'edge_time', if the graph has
            them.
        num_nodes: The number of nodes of a `Data` that has neither features nor such a number.
    """
    graphs = as_graphs(data, typed=True)
    if len({isinstance(part, Data) for part in graphs}) > 1:
        raise TypeError("The graphs must be all 'Data' or all 'HeteroData'")
    if not isinstance(graphs[0], Data):
        graph = _read_typed(graphs, node_type)
    elif node_type is not None:
        raise TypeError(f"Expected 'HeteroData' with the node type {node_type!r} (got 'Data')")
    else:
        stores = [part.to_dict() for part in graphs]
        pairs = zip(stores, graphs, strict=True)
        sizes = [_count(store, num_nodes) or part.num_nodes or 0 for store, part in pairs]
        graph = Graph({NODE: Nodes(stores, sizes)}, {None: stores}, about=stores[0])
    if time_attr == 'auto':
        is_timed = graph.has_attribute(TIME_KEYS) or (graph.unit and graph.target.has('input_time'))
        time_attr = 'time' if is_timed else None
    return replace(graph, time_attr=time_attr)


def read_about(data: AnyGraph) -> Store:
    """Returns the attributes of a whole graph, which are of no one type of node or edge."""
    return dict(data.stores[0])


def _read_typed(graphs: list[HeteroData], node_type: str | None) -> Graph:
    """Reads `HeteroData`s, of which each may lack types that the others have."""
    about = read_about(graphs[0])
    unit = about.get(LINKED)
    nodes, links = {}, {}
    for key in dict.fromkeys(key for data in graphs for key in data.edge_types):
        links[key] = [dict(data[key]) if key in data.edge_types else {} for data in graphs]
    for name in dict.fromkeys(name for data in graphs for name in _node_types(data)):
        stores = [_node_store(data, name, unit is not None) for data in graphs]
        pairs = zip(stores, graphs, strict=True)
        sizes = [_count(store) or _count_linked(data, name) for store, data in pairs]
        nodes[name] = Nodes(stores, sizes, name)
    hidden = list(map(_left_out_links, graphs))
    left_out = {key: [part.get(key, {}) for part in hidden] for key in hidden[0]}
    time_links = tuple(about['time_links']) if 'time_links' in about else None
    noted = {'unit': unit, 'about': about, 'left_out_links': left_out, 'time_links': time_links}
    return Graph(nodes, links, _target_type(graphs, node_type), **noted)


def _left_out_links(data: HeteroData) -> dict[EdgeType, Store]:
    """Returns the edges of each link that `from_tables` has kept only in `column_links`.

    That attribute has the parent's row in its table, which `node_row` finds in a subgraph too.
    """
    links = {}
    for child, store in data.node_items():
        for i, (_, name, parent) in enumerate(store.get('column_link_names', ())):
            if parent not in data.node_types:
                continue
            parents = data.get_node_store(parent)
            rows = torch.full((len(parents.node_names) + 1,), -1)
            rows[parents.node_row.cpu()] = torch.arange(len(parents.node_row))
            rows = rows[store.column_links[:, i].cpu()]
            children = (rows >= 0).nonzero().view(-1)
            links[child, name, parent] = {'edge_index': torch.stack([children, rows[children]])}
    return links


def _node_types(data: HeteroData) -> list[str]:
    """Returns the types of node, with those that only a type of edge names. Some repeat."""
    return [*data.node_types, *(name for key in data.edge_types for name in key[::2])]


def _node_store(data: HeteroData, node_type: str, is_of_tables: bool) -> Store:
    """Returns the attributes of one type of node, without the filler `x` of `from_tables`.

    A table that has no features gets a column of ones there, because other models need some `x`.
    """
    store = dict(data.get_node_store(node_type)) if node_type in data.node_types else {}
    x: Any = store.get('x')
    may_fill = is_of_tables and 'feature_names' not in store and isinstance(x, Tensor)
    if may_fill and x.shape[1:] == (1,) and (x == 1).all():
        del store['x']
    return store


def _count(store: Store, default: int | None = None) -> int | None:
    """Returns the number of nodes by `num_nodes` or `x`, or else `default`, or else by `y`."""
    if 'num_nodes' in store:
        return int(store['num_nodes'])
    if 'x' in store:
        x = store['x']
        return x.shape[0] if getattr(x, 'shape', ()) else as_features(x).num_rows
    return len(store['y']) if default is None and hasattr(store.get('y'), '__len__') else default


def _count_linked(data: HeteroData, node_type: str) -> int:
    """Returns the number of nodes of one type by their times, or else by the ids in the edges."""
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
    """Returns the type to predict: `node_type`, or else the one with labels, or the only one."""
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
    """Returns the store that holds the attributes of the nodes to predict."""
    return data if node_type is None else data.get_node_store(node_type)


def check_graph(data: object, typed: bool = False) -> Data:
    """Returns `data` if it is a `Data`, or with `typed` a `HeteroData`, and raises otherwise."""
    if isinstance(data, HeteroData) and not typed:
        raise TypeError(HETERO)
    if not isinstance(data, (Data, HeteroData)):
        raise TypeError(f"Expected a 'Data' object (got '{type(data).__name__}')")
    return data


def as_graphs(data: Any, typed: bool = False) -> list[Data]:
    """Returns a graph, or the graphs of a list or dataset, as a list. Each is fetched once."""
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
    """Raises if a training graph seems to have features, weights or times under other names.

    Args:
        time_attr: The user's own setting. `None` turns off the check for times.
        reads_weights: Whether the model would read weights of edges.
    """
    times = (graph.time_attr, *OTHER_TIME_KEYS)
    for nodes in graph.nodes.values():
        part, store = nodes.raw.parts[0], nodes.stores[0]
        others = [key for key in node_attributes(store, part.size) if key not in times]
        is_lost = 'node_type' in store or any(_may_be_features(store, key) for key in others)
        if is_lost and not (part.x or part.strings):
            with naming(nodes.name):
                raise ValueError(f"The graph has no node features 'x'. {part.hint}")
    if reads_weights:
        for edge_type, stores in graph.links.items():
            with naming(edge_type):
                check_for_weights(stores[0], graph.edges_in_each(edge_type)[0])
    if time_attr is not None:
        _check_for_times(graph)


def _check_for_times(graph: Graph) -> None:
    """Raises if a type of node or edge has no times that are read, but seems to have others."""
    stores = [(name, nodes.stores[0]) for name, nodes in graph.nodes.items()]
    stores += [(key, parts[0]) for key, parts in graph.links.items() if key is not None]
    for owner, store in stores:
        unread = [key for key in (*TIME_KEYS, *OTHER_TIME_KEYS) if np.ndim(store.get(key)) > 0]
        if unread and not any(key in store for key in time_keys(graph.time_attr)):
            with naming(None if owner == NODE else owner):
                raise ValueError(
                    f"'{unread[0]}' seems to hold times. Unread, they let each node read its "
                    f"future. Give all times one name, and pass it as 'time_attr'. If they "
                    'are no times, rename them or pass time_attr=None'
                )


def read_later_graph(
    data: Graphs, node_type: str | None, time_attr: str | None, num_nodes: int | None = None
) -> Graph:
    """Reads a graph for a fitted model, with the `node_type` and `time_attr` of its training."""
    graphs = as_graphs(data, typed=True)
    if node_type is None and isinstance(graphs[0], HeteroData):
        raise TypeError("The model is trained on 'Data', so it cannot read 'HeteroData'")
    graph = read_graph(graphs, node_type, time_attr, num_nodes)
    if time_attr is not None and not graph.has_attribute([*time_keys(time_attr), 'input_time']):
        raise ValueError(
            f'The model was trained with the times {time_attr!r}, but this graph has none. For '
            "tables, pass the same 'time' to 'from_tables'"
        )
    return graph


def _may_be_features(store: Store, key: str) -> bool:
    """Returns whether an attribute holds numbers that are neither ids, labels nor a split."""
    values = store[key]
    if not isinstance(values, Tensor) and as_array(values).dtype.kind not in 'biuf':
        return False
    values = as_tensor(key, values)
    if values is store.get('y') or SPLIT_KEY.fullmatch(key):
        return False
    return values.is_floating_point() or values.dim() > 1 or len(values.unique()) < len(values)
