"""The attributes of one type of node or of edge. A `Data` has one of each, and is its own store."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.data import Data, HeteroData
from torch_geometric.typing import EdgeType

from ..checks import HETERO, MAX_NODES, node_attributes
from ..features import Features, as_features
from ..features.read import NO_FEATURES
from .edges import Edges, connectivity, read_connectivity
from .ids import aligned

AnyGraph: TypeAlias = Data | HeteroData
Store = Any  # A mapping from the names of attributes to their values.

NODE = 'node'  # The one type of a `Data`.
LINKED = 'linked_tables'  # The attribute that marks a graph of `from_tables`.


def node_store(data: AnyGraph, node_type: str) -> Store:
    if isinstance(data, Data):
        return data
    return data.get_node_store(node_type) if node_type in data.node_types else {}


def edge_store(data: AnyGraph, edge_type: EdgeType | None) -> Store:
    if isinstance(data, Data):
        return data
    return data[edge_type] if edge_type in data.edge_types else {}


def is_of_tables(data: AnyGraph) -> bool:
    return isinstance(data, HeteroData) and LINKED in data._global_store


def typed_edges(data: HeteroData, edge_type: EdgeType) -> Edges:
    """The edges of one type, whose ids are not checked yet. A type that is absent has none."""
    store = edge_store(data, edge_type)
    if not {'edge_index', 'adj_t', 'adj'} & set(store):
        return Edges(torch.arange(0), torch.arange(0), MAX_NODES)
    source, target, values, _ = read_connectivity(connectivity(store))
    return Edges(source, target, MAX_NODES, store.get('edge_weight', values))


def count_nodes(data: HeteroData, node_type: str) -> int:
    """As the type says, or else by the largest id that an edge has."""
    store = node_store(data, node_type)
    if 'num_nodes' in store:
        return int(store['num_nodes'])
    for key in ('x', 'y', 'time'):
        if key in store:
            value = store[key]
            return value.shape[0] if hasattr(value, 'shape') else len(value)
    count = 0
    for edge_type in data.edge_types:
        edges = typed_edges(data, edge_type)
        for name, ids in zip(edge_type[::2], edges[:2], strict=True):
            if name == node_type and len(ids) > 0:
                count = max(count, int(ids.max()) + 1)
    return count


def node_view(data: AnyGraph, node_type: str | None) -> Data:
    """One type's nodes as a graph without edges. It shares their attributes."""
    if isinstance(data, Data) or node_type is None:
        return data
    values = dict(node_store(data, node_type)) | {'num_nodes': count_nodes(data, node_type)}
    if is_of_tables(data) and 'feature_names' not in values and _is_filler(values.get('x')):
        del values['x']
    return Data(**values)


def _is_filler(x: object) -> bool:
    """`from_tables` gives ones to a table without features, as other models need an `x`."""
    return isinstance(x, Tensor) and x.shape[1:] == (1,) and bool((x == 1).all())


def target_type(graphs: Sequence[AnyGraph], node_type: str | None) -> str | None:
    """The type to predict: `node_type`, or else the one with labels. `None` for `Data`."""
    is_typed = [isinstance(data, HeteroData) for data in graphs]
    if any(is_typed) != all(is_typed):
        raise TypeError("The graphs must be all 'Data' or all 'HeteroData'")
    if not is_typed[0]:
        if node_type is not None:
            raise TypeError(f"Expected 'HeteroData' with the node type {node_type!r} (got 'Data')")
        return None

    types = graphs[0].node_types
    if node_type is not None:
        if any(node_type not in data.node_types for data in graphs):
            raise ValueError(f'The graph has no node type {node_type!r}. It has {types}')
        return node_type
    labelled = [name for name in types if 'y' in node_store(graphs[0], name)]
    if len(labelled) > 1:
        raise ValueError(f"The types {labelled} all have a 'y'. Choose one with 'node_type'")
    if not labelled and len(types) != 1:
        raise ValueError(
            f"No node type of this 'HeteroData' has labels 'y'. Give them to one of {types}, or "
            "name the type to encode with 'node_type'"
        )
    return (labelled or types)[0]


def encoded_view(data: AnyGraph) -> Data:
    """The nodes to which a `GridEncoder` has given grids."""
    if isinstance(data, Data):
        return data
    encoded = [name for name, store in data.node_items() if 'grid_offset' in store]
    if len(encoded) != 1:
        raise TypeError(f'One node type must have grids (got {encoded}). {HETERO}')
    return node_view(data, encoded[0])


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


HOMOGENEOUS = (
    "'to_homogeneous()' drops 'x', or pads it with NaN, unless every node type has a matrix 'x': "
    "pass the 'HeteroData' itself, or give each type one first."
)


def features_of(graph: Data) -> Features:
    if graph.x is None:
        hint = lost_features(graph, graph.num_nodes if 'num_nodes' in graph else -1)
        raise ValueError(f"The graph has no node features 'x'. {hint or NO_FEATURES}")
    x = as_features(aligned('x', graph.x, graph))
    if 'num_nodes' in graph and graph.num_nodes != x.num_rows:
        raise ValueError(f"'x' has {x.num_rows} rows, but there are {graph.num_nodes} nodes")
    return x


def lost_features(graph: Data, num_nodes: int) -> str | None:
    """Where the features of a graph without `x` seem to have gone."""
    if 'node_type' in graph:
        return f"{HOMOGENEOUS} To go on without features, delete 'data.node_type'"
    if others := node_attributes(graph, num_nodes):
        return (
            f"If {others} are features, stack them into 'data.x', or pass 'group_node_attrs' to "
            "'from_networkx'"
        )
    return None
