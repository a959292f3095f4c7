"""From tables that refer to each other to a typed graph."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from ..checks import check_bool
from ..graph.dates import Dates
from ..graph.graph import LINKED
from ..graph.ids import EXAMPLES
from ..graph.times import check_complete, read_time_values
from ..tables.frames import (
    check_ids_in_columns,
    check_index,
    check_name,
    check_table,
    label_values,
    named_nodes,
    rows_of,
    store_columns,
    time_attributes,
)
from .examples import EXAMPLES as EXAMPLE_TABLE
from .examples import with_examples
from .forecast import Forecast

if TYPE_CHECKING:
    from pandas import DataFrame


def from_tables(
    tables: Mapping[str, 'DataFrame | None'],
    links: Mapping[str, Mapping[Hashable, str]],
    *,
    y: Forecast | tuple[str, Any] | None = None,
    time: Mapping[str, Hashable | None] | None = None,
    examples: bool | None = None,
) -> HeteroData:
    r"""Builds a typed graph from :class:`pandas.DataFrame` objects that refer to each other.

    Each table becomes a node type, with its index as the ids. Its columns become features as in
    :func:`from_pandas`, but for those named here. Each link becomes the edge types
    :obj:`(table, column, parent)` and :obj:`(parent, 'rev_' + column, table)`.

    Args:
        tables: The tables by their names. :obj:`None` stands for one that has no columns, and
            whose rows are the ids that link to it.
        links: For a table, the columns that hold ids of another, and the name of that parent.
            A tuple of columns links to a :class:`~pandas.MultiIndex`, and a level of the
            table's own index links as a column does. A missing key is no edge, and an unknown
            one is an error.
        y: A :class:`Forecast`, or the table with the labels and its column or list of columns.
            Leave it out for tables that have no labels yet.
        time: For a table, the column that says when each row became known. Dates become seconds
            since 1970 in the attribute :obj:`time`, and numbers stay as they are. A table that
            links to another and has dates must be named, with :obj:`None` if none is its time.
        examples: Whether the labelled rows only ask about entities, and are no part of their
            history. (default: if they have nothing but links, a time and the label)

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
    frames = {name: _of_ids(name, tables, links) if t is None else t for name, t in tables.items()}
    if not isinstance(y, Forecast):
        return _linked(frames, links, y, time, examples)
    if examples is False or EXAMPLE_TABLE in tables:
        raise ValueError(
            f"A 'Forecast' makes the table {EXAMPLE_TABLE!r}. Rename yours, and pass no 'examples'"
        )
    data = _linked(frames, links, None, time, None)
    dated = sorted((name for name in time if time[name] is not None), key=lambda n: n != y.events)
    zones = (getattr(_values(name, frames[name], time[name]).dtype, 'tz', None) for name in dated)
    return with_examples(data, y, frames, next(zones, None))


def _of_ids(name: str, tables: Mapping[str, Any], links: Mapping[str, Any]) -> 'DataFrame':
    """A table of the sorted ids that link to `name`."""
    import pandas as pd

    found = []
    for child, parents in links.items():
        for column in (column for column in parents if parents[column] == name):
            check_table(child, tables[child], [])
            keys = _values(child, tables[child], column)
            ids = (
                keys.unique().dropna()
                if isinstance(keys, pd.MultiIndex)
                else pd.Index(keys).dropna().unique()
            )
            found.append(ids.astype(ids.categories.dtype) if hasattr(ids, 'categories') else ids)
    if not found:
        raise ValueError(f"The table {name!r} is None, but nothing in 'links' refers to it")
    ids = found[0].append(found[1:]).unique()
    try:
        return pd.DataFrame(index=ids.sort_values().set_names([n or name for n in ids.names]))
    except TypeError:
        raise ValueError(
            f'The ids that link to {name!r} mix types, such as numbers and strings. Convert them '
            'with .astype'
        ) from None


def _linked(
    tables: Mapping[str, 'DataFrame'],
    links: Mapping[str, Mapping[Hashable, str]],
    y: tuple[str, Any] | None,
    time: Mapping[str, Hashable | None],
    examples: bool | None,
) -> HeteroData:
    data = HeteroData()
    keys, features, times = {}, {}, {}
    for name, table in tables.items():
        labels = [] if y is None or y[0] != name else y[1] if isinstance(y[1], list) else [y[1]]
        named = [*links.get(name, ()), *([] if time.get(name) is None else [time[name]])]
        for column in (*named, *labels):
            check_name('A link, a time or a label', column, name)
        check_table(name, table, labels)
        check_index(name, table.index)
        keys[name] = {column: _values(name, table, column) for column in named}
        used = [part for column in named for part in _parts(table, column) if part in table.columns]
        features[name] = table.drop(columns=[*used, *labels])
        data.get_node_store(name).update(_node_attributes(name, features[name]))
        if time.get(name) is not None:
            where = f'{name}.{time[name]}'
            times[name] = read_time_values(where, keys[name][time[name]])
            check_complete(where, times[name])
            data.get_node_store(name).update(time_attributes(times[name]))
    data[LINKED] = _unit_of_times({name: each for name, each in times.items() if len(tables[name])})
    _check_for_dates(data, links, time)
    if y is not None:
        store = data.get_node_store(y[0])
        store.y, store.class_names = label_values(tables[y[0]][y[1]])
        store.are_examples = None if examples is None else check_bool('examples', examples)

    for name, parents in links.items():
        for column, parent in parents.items():
            edge_index = _edges(name, keys[name][column], parent, features[parent])
            link = '+'.join(map(str, _parts(tables[name], column)))
            data[name, link, parent].edge_index = edge_index
            data[parent, f'rev_{link}', name].edge_index = edge_index.flip(0)
    return data


def _parts(table: 'DataFrame', column: Hashable) -> tuple[Hashable, ...]:
    """The columns of a key."""
    return column if isinstance(column, tuple) and column not in list(table.columns) else (column,)


def _values(name: str, table: 'DataFrame', column: Hashable) -> Any:
    """A column or a level of the index as a `Series`, or several as a `MultiIndex`."""
    import pandas as pd

    found = []
    for part in _parts(table, column):
        if part not in table.columns and part in table.index.names:
            found.append(pd.Series(table.index.get_level_values(part)))
        else:
            check_table(name, table, [part])
            found.append(table[part])
    return found[0] if len(found) == 1 else pd.MultiIndex.from_arrays(found)


def _check_arguments(tables: Any, links: Any, y: Any, time: Any) -> None:
    if not isinstance(tables, Mapping) or not all(isinstance(name, str) for name in tables):
        raise TypeError("'tables' must be a dict from names to DataFrames")
    if not isinstance(links, Mapping) or not all(isinstance(v, Mapping) for v in links.values()):
        raise TypeError("'links' must be like {'orders': {'customer_id': 'customers'}}")
    if not isinstance(time, Mapping):
        raise TypeError("'time' must be like {'orders': 'placed_at'}")
    is_pair = isinstance(y, (tuple, list)) and len(y) == 2
    if not (y is None or is_pair or isinstance(y, Forecast)):
        raise TypeError(
            f"'y' must be a 'Forecast', or a table and its column, like ('users', 'left') "
            f'(got {y!r:.60})'
        )

    parents = [parent for columns in links.values() for parent in columns.values()]
    of_y = [y.entities, y.events] if isinstance(y, Forecast) else [] if y is None else [y[0]]
    named = {'links': [*links, *parents], 'time': list(time), 'y': of_y}
    for argument, names in named.items():
        if unknown := [name for name in names if not isinstance(name, str) or name not in tables]:
            raise ValueError(
                f"'{argument}' names the tables {unknown}, but there are {list(tables)}"
            )


def _node_attributes(name: str, features: 'DataFrame') -> dict[str, Any]:
    nodes = named_nodes(features.index)
    store_columns(nodes, name, features)
    if nodes.x is None:
        nodes.x = torch.ones(len(features), 1)
    return nodes.to_dict()


def _check_for_dates(data: HeteroData, links: Mapping[str, Any], time: Mapping[str, Any]) -> None:
    """Without its time, a table of events would be read whole, its future too."""
    lacking = {}
    for name in (name for name in links if links[name] and name not in time):
        kinds = data.get_node_store(name).get('column_kinds', ())
        if dates := [column for column, kind in kinds if kind == 'date']:
            lacking[name] = dates[0]
    if lacking:
        raise ValueError(
            f"The tables {list(lacking)} have dates, but are not in 'time', so their later rows "
            f'would be read too. Name the column that says when a row became known, as in '
            f'time={ {**time, **lacking} }, or None where no column does'
        )


def _unit_of_times(times: dict[str, Dates | Tensor]) -> str:
    """`'seconds'` for dates, or `'numbers'`. All times must be comparable."""
    kinds = {}
    for name, each in times.items():
        if isinstance(each, Dates):
            kinds['dates with a time zone' if each.is_zoned else 'dates without a time zone'] = name
        else:
            kinds['numbers'] = name
    if len(kinds) > 1:
        found = ', and '.join(f'{name!r} has {kind}' for kind, name in kinds.items())
        raise ValueError(
            f'The times cannot be compared: {found}. Give all in one form, as with '
            "'pandas.to_datetime' or '.dt.tz_localize'"
        )
    return 'numbers' if 'numbers' in kinds else 'seconds'


def _edges(name: str, keys: Any, parent_name: str, parent: 'DataFrame') -> Tensor:
    """`[2, E]`: each row that has a key, and the row of its parent."""
    if getattr(keys, 'nlevels', 1) == 1:
        has_key = keys.notna().to_numpy()
        known = keys if has_key.all() else keys[has_key]
        parents = rows_of(parent, known, parent_name, f'rows of {name!r}')
        check_ids_in_columns(parent, parent_name, known)
        return torch.stack([torch.from_numpy(np.flatnonzero(has_key)), parents])

    if parent.index.nlevels != keys.nlevels:
        raise ValueError(
            f'The key {tuple(keys.names)} of {name!r} needs an index of as many levels: pass '
            f"'{parent_name}.set_index([...])'"
        )
    if set(keys.names) == set(parent.index.names):
        keys = keys.reorder_levels(parent.index.names)
    rows = np.flatnonzero((np.array(keys.codes) >= 0).all(0))
    found = parent.index.get_indexer(keys[rows])
    if (found < 0).any():
        raise ValueError(
            f'{(found < 0).sum():,} rows of {name!r} have a {tuple(keys.names)} that is not in the '
            f'index of {parent_name!r}, such as {keys[rows[found < 0]][:EXAMPLES].tolist()}'
        )
    return torch.from_numpy(np.stack([rows, found])).long()
