"""Builds a graph from a table of nodes and a table of edges."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import coalesce, to_undirected

from ..checks import as_tensor, check_bool
from ..graph.edges import OTHER_WEIGHT_KEYS
from ..graph.ids import portable_rows
from .attributes import label_values, named_nodes, store_columns, store_edge_attr
from .checks import (
    as_columns,
    check_ids_in_columns,
    check_index,
    check_name,
    check_table,
    rows_of,
    unknown_ids,
)
from .description import Role
from .kinds import read_columns
from .problems import Problems

if TYPE_CHECKING:
    from pandas import DataFrame, Series


def from_pandas(
    nodes: 'DataFrame',
    edges: 'DataFrame',
    *,
    source: Hashable = 'source',
    target: Hashable = 'target',
    y: Any = None,
    weight: Hashable | None = None,
    directed: bool = False,
) -> Data:
    r"""Builds a graph from two :class:`pandas.DataFrame` objects.

    Every column of :obj:`nodes` but :obj:`y` becomes features. :obj:`x` has numbers and booleans
    as they are, dates as days, and categories or strings one-hot. A missing value is zero, beside
    an indicator. Text, lists of tags and large categories travel beside :obj:`x`, where the
    estimators and :class:`GridEncoder` read them. :func:`describe_tables` tells what is left out.

    Args:
        nodes: One row a node. Its index holds the ids, of any type.
        edges: One row an edge. Its other numbers, dates and categories become :obj:`edge_attr`.
            Where rows repeat an edge, it has their mean.
        source: The column of :obj:`edges` with the id at which an edge starts.
        target: The column with the id at which it ends.
        y: The column of :obj:`nodes` with the labels, or a list of columns.
        weight: The column of :obj:`edges` with the weights. Those of repeated rows add up.
        directed: If :obj:`False`, each edge goes both ways, with the larger of two weights.

    Returns:
        :obj:`x`, :obj:`edge_index`, and if asked for :obj:`y` and :obj:`edge_weight`, with
        :obj:`node_names`, :obj:`feature_names`, :obj:`column_kinds` and :obj:`class_names`.

    Example:
        >>> import pandas as pd
        >>> from pyg_node2grids import from_pandas
        >>> nodes = pd.DataFrame({'age': [30, 40], 'plan': ['a', 'b']}, index=['ann', 'bob'])
        >>> data = from_pandas(nodes, pd.DataFrame({'source': ['ann'], 'target': ['bob']}))
        >>> data.feature_names.tolist(), data.x.tolist()
        (['age', 'plan=a', 'plan=b'], [[30.0, 1.0, 0.0], [40.0, 0.0, 1.0]])
    """
    labels = [] if y is None else as_columns(y)
    for argument, column in {'source': source, 'target': target, 'weight': weight}.items():
        check_name(argument, column, 'edges')
    for column in labels:
        check_name('y', column, 'nodes')
    edge_columns = [source, target] if weight is None else [source, target, weight]
    check_table('nodes', nodes, labels)
    check_table('edges', edges, edge_columns)
    check_index('nodes', nodes.index)
    data = named_nodes(nodes.index)

    ends = {column: rows_of(nodes, edges[column]) for column in (source, target)}
    for column, rows in ends.items():
        if (rows < 0).any():
            raise unknown_ids(nodes, edges[column][rows < 0], 'nodes', 'edges')
    edge_index = torch.from_numpy(np.stack([ends[source], ends[target]])).long()
    # Where columns have several levels, a label's name drops all the columns under it.
    features = nodes.drop(columns=labels)
    check_ids_in_columns(features, 'nodes', edges[source], edges[target])
    if weight is None:
        _check_for_weights(edges)
    edge_weight = None if weight is None else _read_weights(edges[weight])
    directed = check_bool('directed', directed)
    problems = Problems()
    of_nodes = read_columns('nodes', features, problems, {})
    of_edges = read_columns('edges', edges.drop(columns=edge_columns), problems, {})
    problems.check()
    store_edge_attr(data, of_edges, edge_index, directed)
    if edge_weight is not None or directed:
        edge_index, edge_weight = coalesce(edge_index, edge_weight, len(nodes))
    if not directed:
        edge_index, edge_weight = to_undirected(edge_index, edge_weight, len(nodes), reduce='max')
    data.edge_index, data.edge_weight = edge_index, edge_weight

    store_columns(data, of_nodes)
    roles = [Role.of('nodes', column) for column in of_nodes.values()]
    roles += [Role('nodes', str(column), '', 'label') for column in labels]
    roles += [Role('edges', str(column), '', 'link') for column in (source, target)]
    roles += [] if weight is None else [Role('edges', str(weight), 'number', 'feature')]
    roles += [Role.of('edges', column) for column in of_edges.values()]
    data.column_roles = portable_rows(roles, Role._fields)
    if y is not None:
        data.y, data.class_names = label_values(nodes[y])
    return data


def _check_for_weights(edges: 'DataFrame') -> None:
    """Refuses a column that is named like weights, though the user has not passed it as such."""
    for name, column in edges.items():
        if str(name).lower() in ('edge_weight', *OTHER_WEIGHT_KEYS) and column.nunique() > 1:
            raise ValueError(
                f"The column {name!r} of 'edges' may hold their weights. Pass weight={name!r}, or "
                'else rename or drop it'
            )


def _read_weights(column: 'Series') -> Tensor:
    """Returns a float32 copy of the `[E]` weights, which must be finite and at least 0."""
    weights = as_tensor(str(column.name), column).float()
    if (is_bad := ~(weights.isfinite() & (weights >= 0))).any():
        row = int(is_bad.nonzero()[0])
        raise ValueError(
            f"The weights in '{column.name}' must be finite and at least 0 "
            f'(got {weights[row].item()} in the row {column.index[row]!r})'
        )
    return weights.clone()
