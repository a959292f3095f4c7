"""Builds a `HeteroData` from tables that refer to each other by foreign keys."""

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
from ..tables import frames
from .examples import EXAMPLE_TABLE, with_examples
from .forecast import Forecast

if TYPE_CHECKING:
    from pandas import DataFrame

ByTable = Mapping[str, Any]  # The arguments of `from_tables` are dicts by the names of tables.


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
    complete = {}
    for name, table in tables.items():
        complete[name] = _table_of_ids(name, tables, links) if table is None else table
    if not isinstance(y, Forecast):
        return _graph_of(complete, links, y, time, examples)
    if examples is False or EXAMPLE_TABLE in tables:
        raise ValueError(
            f"A 'Forecast' makes the table {EXAMPLE_TABLE!r}. Rename yours, and pass no 'examples'"
        )
    data = _graph_of(complete, links, None, time, None)
    return with_examples(data, y, complete, _time_zone(complete, time, y.events))


def _check_arguments(tables: Any, links: Any, y: Any, time: Any) -> None:
    """Refuses arguments of `from_tables` that have the wrong form, or name an unknown table."""
    if not isinstance(tables, Mapping) or not all(isinstance(name, str) for name in tables):
        raise TypeError("'tables' must be a dict from names to DataFrames")
    if not isinstance(links, Mapping) or not all(isinstance(v, Mapping) for v in links.values()):
        raise TypeError("'links' must be like {'orders': {'customer_id': 'customers'}}")
    if not isinstance(time, Mapping):
        raise TypeError("'time' must be like {'orders': 'placed_at'}")

    parents = [parent for columns in links.values() for parent in columns.values()]
    named = {'links': [*links, *parents], 'time': list(time)}
    if isinstance(y, Forecast):
        named['y'] = [y.entities, y.events]
    elif isinstance(y, (tuple, list)) and len(y) == 2:
        named['y'] = [y[0]]
    elif y is not None:
        raise TypeError(
            f"'y' must be a 'Forecast', or a table and its column, like ('users', 'left') "
            f'(got {y!r:.60})'
        )
    for argument, names in named.items():
        if unknown := [name for name in names if not isinstance(name, str) or name not in tables]:
            raise ValueError(
                f"'{argument}' names the tables {unknown}, but there are {list(tables)}"
            )


def _table_of_ids(name: str, tables: ByTable, links: ByTable) -> 'DataFrame':
    """Returns a table without columns, whose index holds the sorted ids that link to `name`."""
    import pandas as pd

    parts = []
    for child, parents in links.items():
        for column in (column for column in parents if parents[column] == name):
            frames.check_table(child, tables[child], [])
            keys = _key_values(child, tables[child], column)
            ids = (keys if isinstance(keys, pd.MultiIndex) else pd.Index(keys)).dropna().unique()
            parts.append(ids.astype(ids.categories.dtype) if hasattr(ids, 'categories') else ids)
    if not parts:
        raise ValueError(f"The table {name!r} is None, but nothing in 'links' refers to it")
    ids = parts[0].append(parts[1:]).unique()
    level_names = [level or name for level in ids.names]
    try:
        return pd.DataFrame(index=ids.sort_values().set_names(level_names))
    except TypeError:
        raise ValueError(
            f'The ids that link to {name!r} mix types, such as numbers and strings. Convert them '
            'with .astype'
        ) from None


def _time_zone(tables: ByTable, time: ByTable, events: str) -> Any:
    """Returns the time zone of the `events`, or else of the first table that has times."""
    for name in (events, *time):
        if time.get(name) is not None:
            return getattr(_key_values(name, tables[name], time[name]).dtype, 'tz', None)
    return None


def _graph_of(tables: ByTable, links: ByTable, y: Any, time: ByTable, examples: Any) -> HeteroData:
    """Returns the graph of `from_tables`. No table is `None` here, and `y` is no `Forecast`."""
    data = HeteroData()
    keys, features, times = {}, {}, {}
    for name, table in tables.items():
        labels = frames.as_columns(y[1]) if y is not None and y[0] == name else []
        named = list(links.get(name, ()))
        if time.get(name) is not None:
            named.append(time[name])
        for column in (*named, *labels):
            frames.check_name('A link, a time or a label', column, name)
        frames.check_table(name, table, labels)
        frames.check_index(name, table.index)
        keys[name] = {column: _key_values(name, table, column) for column in named}
        parts = [part for column in named for part in _key_parts(table, column)]
        used = [part for part in parts if part in table.columns]  # The others are in the index.
        features[name] = table.drop(columns=[*used, *labels])
        data.get_node_store(name).update(_node_attributes(name, features[name]))
        if time.get(name) is not None:
            where = f'{name}.{time[name]}'
            times[name] = read_time_values(where, keys[name][time[name]])
            check_complete(where, times[name])
            data.get_node_store(name).update(frames.time_attributes(times[name]))
    data[LINKED] = _unit_of_times({name: times[name] for name in times if len(tables[name]) > 0})
    _check_for_dates(data, links, time)
    if y is not None:
        store = data.get_node_store(y[0])
        store.y, store.class_names = frames.label_values(tables[y[0]][y[1]])
        store.are_examples = None if examples is None else check_bool('examples', examples)

    for name, parents in links.items():
        for column, parent in parents.items():
            edge_index = _edge_index(name, keys[name][column], parent, features[parent])
            link = '+'.join(map(str, _key_parts(tables[name], column)))
            data[name, link, parent].edge_index = edge_index
            data[parent, f'rev_{link}', name].edge_index = edge_index.flip(0)
    return data


def _key_parts(table: 'DataFrame', key: Hashable) -> tuple[Hashable, ...]:
    """Returns the columns of `key`. A tuple is a composite key, unless it names one column."""
    return key if isinstance(key, tuple) and key not in list(table.columns) else (key,)


def _key_values(name: str, table: 'DataFrame', key: Hashable) -> Any:
    """Returns a column or a level of the index as a `Series`, or several as a `MultiIndex`."""
    import pandas as pd

    columns = []
    for part in _key_parts(table, key):
        if part not in table.columns and part in table.index.names:
            columns.append(pd.Series(table.index.get_level_values(part)))
        else:
            frames.check_table(name, table, [part])
            columns.append(table[part])
    return columns[0] if len(columns) == 1 else pd.MultiIndex.from_arrays(columns)


def _node_attributes(name: str, features: 'DataFrame') -> dict[str, Any]:
    """Returns the ids and the features of one table's nodes."""
    nodes = frames.named_nodes(features.index)
    frames.store_columns(nodes, name, features)
    if nodes.x is None:  # PyG's heterogeneous models need an `x` for every type.
        nodes.x = torch.ones(len(features), 1)
    return nodes.to_dict()


def _check_for_dates(data: HeteroData, links: ByTable, time: ByTable) -> None:
    """Refuses a table that links to another and has dates, but is not named in `time`.

    Without its time, a table of events would be read whole, and so would leak the future.
    """
    lacking = {}
    for name, parents in links.items():
        kinds = data.get_node_store(name).get('column_kinds', ())
        dates = [column for column, kind in kinds if kind == 'date']
        if parents and dates and name not in time:
            lacking[name] = dates[0]
    if lacking:
        raise ValueError(
            f"The tables {list(lacking)} have dates, but are not in 'time', so their later rows "
            f'would be read too. Name the column that says when a row became known, as in '
            f'time={ {**time, **lacking} }, or None where no column does'
        )


def _unit_of_times(times: dict[str, Dates | Tensor]) -> str:
    """Returns 'seconds' for dates, or else 'numbers'. Refuses times that cannot be compared."""
    forms = {}  # Each form of time names a table that has it.
    for name, values in times.items():
        if isinstance(values, Dates):
            forms[f'dates {"with" if values.is_zoned else "without"} a time zone'] = name
        else:
            forms['numbers'] = name
    if len(forms) > 1:
        listed = ', and '.join(f'{name!r} has {form}' for form, name in forms.items())
        raise ValueError(
            f'The times cannot be compared: {listed}. Give all in one form, as with '
            "'pandas.to_datetime' or '.dt.tz_localize'"
        )
    return 'numbers' if 'numbers' in forms else 'seconds'


def _edge_index(name: str, keys: Any, parent_name: str, parent: 'DataFrame') -> Tensor:
    """Returns the `[2, E]` edges from each row that has a key to the row of its parent."""
    if getattr(keys, 'nlevels', 1) == 1:
        has_key = keys.notna().to_numpy()
        known = keys if has_key.all() else keys[has_key]
        parents = frames.rows_of(parent, known, parent_name, f'rows of {name!r}')
        frames.check_ids_in_columns(parent, parent_name, known)
        return torch.stack([torch.from_numpy(np.flatnonzero(has_key)), parents])

    if parent.index.nlevels != keys.nlevels:
        raise ValueError(
            f'The key {tuple(keys.names)} of {name!r} needs an index of as many levels: pass '
            f"'{parent_name}.set_index([...])'"
        )
    if set(keys.names) == set(parent.index.names):
        keys = keys.reorder_levels(parent.index.names)
    rows = np.flatnonzero((np.array(keys.codes) >= 0).all(0))  # A key with a gap is no edge.
    parents = parent.index.get_indexer(keys[rows])
    if len(unknown := rows[parents < 0]) > 0:
        raise ValueError(
            f'{len(unknown):,} rows of {name!r} have a {tuple(keys.names)} that is not in the '
            f'index of {parent_name!r}, such as {keys[unknown][:EXAMPLES].tolist()}'
        )
    return torch.from_numpy(np.stack([rows, parents])).long()
