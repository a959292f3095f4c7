"""From tables that refer to each other to a typed graph."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from ..graph.graph import LINKED
from ..graph.times import as_times, holds_dates, seconds_of
from .frames import (
    check_index,
    check_name,
    check_table,
    label_values,
    named_nodes,
    rows_of,
    store_columns,
    warn_of_ids_in_a_column,
)
from .kinds import read_column

if TYPE_CHECKING:
    from pandas import DataFrame, Series


def from_tables(
    tables: Mapping[str, 'DataFrame'],
    links: Mapping[str, Mapping[Hashable, str]],
    *,
    y: tuple[str, Any] | None = None,
    time: Mapping[str, Hashable] | None = None,
) -> HeteroData:
    r"""Builds a typed graph from :class:`pandas.DataFrame` objects that refer to each other.

    Each table becomes a node type, with its index as the ids. Its columns become features as in
    :func:`from_pandas`, but for those named here. Each link becomes the edge types
    :obj:`(table, column, parent)` and :obj:`(parent, 'rev_' + column, table)`.

    Args:
        tables: The tables by their names.
        links: For a table, the columns that hold ids of another, and the name of that parent.
            A missing key is no edge, and an unknown one is an error.
        y: The table with the labels, and its column or list of columns. Leave it out for
            tables that have no labels yet.
        time: For a table, the column that says when each row became known. Dates become seconds
            since 1970 in the attribute :obj:`time`, and numbers stay as they are.

    Example:
        >>> import pandas as pd
        >>> from pyg_node2grids import from_tables
        >>> users = pd.DataFrame({'age': [30, 40]}, index=['ann', 'bob'])
        >>> orders = pd.DataFrame({'user': ['bob', 'bob'], 'day': [3, 5], 'price': [9.0, 2.0]})
        >>> data = from_tables({'users': users, 'orders': orders},
        ...                    links={'orders': {'user': 'users'}}, time={'orders': 'day'})
        >>> data['orders', 'user', 'users'].edge_index.tolist(), data['orders'].time.tolist()
        ([[0, 1], [1, 1]], [3, 5])
    """
    time = {} if time is None else time
    _check_arguments(tables, links, y, time)
    targets = {}
    if y is not None:
        targets[y[0]] = y[1] if isinstance(y[1], list) else [y[1]]
    special = {name: [*links.get(name, ()), *targets.get(name, ())] for name in tables}
    for name, column in time.items():
        special[name].append(column)
    for name, table in tables.items():
        for column in special[name]:
            check_name('A link, a time or a label', column, name)
        check_table(name, table, special[name])
        check_index(name, table.index)

    data = HeteroData()
    data[LINKED] = _unit_of_times({name: tables[name][column] for name, column in time.items()})
    features = {name: table.drop(columns=special[name]) for name, table in tables.items()}
    for name, table in tables.items():
        data.get_node_store(name).update(_node_attributes(features[name]))
        if name in time:
            data.get_node_store(name).time = as_times(f'{name}.{time[name]}', table[time[name]])
    if y is not None:
        store = data.get_node_store(y[0])
        store.y, store.class_names = label_values(tables[y[0]][y[1]])

    for name, parents in links.items():
        for column, parent in parents.items():
            edge_index = _edges(name, tables[name][column], parent, features[parent])
            data[name, str(column), parent].edge_index = edge_index
            data[parent, f'rev_{column}', name].edge_index = edge_index.flip(0)
    return data


def _check_arguments(tables: Any, links: Any, y: Any, time: Any) -> None:
    if not isinstance(tables, Mapping) or not all(isinstance(name, str) for name in tables):
        raise TypeError("'tables' must be a dict from names to DataFrames")
    if not isinstance(links, Mapping) or not all(isinstance(v, Mapping) for v in links.values()):
        raise TypeError("'links' must be like {'orders': {'customer_id': 'customers'}}")
    if not isinstance(time, Mapping):
        raise TypeError("'time' must be like {'orders': 'placed_at'}")
    if y is not None and not (isinstance(y, (tuple, list)) and len(y) == 2):
        raise TypeError(
            f"'y' must be a table and its column, like ('users', 'left') (got {y!r:.60})"
        )

    parents = [parent for columns in links.values() for parent in columns.values()]
    named = {'links': [*links, *parents], 'time': list(time), 'y': [] if y is None else [y[0]]}
    for argument, names in named.items():
        if unknown := [name for name in names if not isinstance(name, str) or name not in tables]:
            raise ValueError(
                f"'{argument}' names the tables {unknown}, but there are {list(tables)}"
            )


def _node_attributes(features: 'DataFrame') -> dict[str, Any]:
    nodes = named_nodes(features.index)
    columns = [read_column(str(name), column) for name, column in features.items()]
    store_columns(nodes, columns)
    if nodes.x is None:
        nodes.x = torch.ones(len(features), 1)
    # `x` has dates in float32, which is too coarse to compare with a time.
    days = [np.where(c.is_missing, np.nan, c.numbers) for c in columns if c.kind == 'date']  # type: ignore[arg-type]
    if days:
        nodes.column_dates = seconds_of(np.stack(days, axis=1))
    return nodes.to_dict()


def _unit_of_times(columns: dict[str, 'Series']) -> str:
    """`'seconds'` for dates, or `'numbers'`. All times must be comparable."""
    kinds: dict[str, str] = {}
    for name, column in columns.items():
        known = column.dropna()
        if len(known) == 0:
            continue
        if not holds_dates(known):
            as_times(f'{name}.{column.name}', known.iloc[:1])  # It names strings as the cause.
            kinds['numbers'] = name
            continue
        for value in known.unique() if known.dtype == object else known.iloc[:1]:
            has_zone = getattr(value, 'tzinfo', None) is not None
            kinds['dates with a time zone' if has_zone else 'dates without a time zone'] = name
    if len(kinds) > 1:
        found = ', and '.join(f'{name!r} has {kind}' for kind, name in kinds.items())
        raise ValueError(
            f'The times cannot be compared: {found}. Give all in one form, as with '
            "'pandas.to_datetime' or '.dt.tz_localize'"
        )
    return 'numbers' if 'numbers' in kinds else 'seconds'


def _edges(name: str, keys: 'Series', parent_name: str, parent: 'DataFrame') -> Tensor:
    """`[2, E]`: each row that has a key, and the row of its parent."""
    has_key = keys.notna().to_numpy()
    known = keys if has_key.all() else keys[has_key]
    parents = rows_of(parent, known, parent_name, f'rows of {name!r}')
    warn_of_ids_in_a_column(parent, parent_name, known)
    return torch.stack([torch.from_numpy(np.flatnonzero(has_key)), parents])
