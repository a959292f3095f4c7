"""Builds a `HeteroData` from tables that refer to each other by foreign keys."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch_geometric.data import HeteroData
from torch_geometric.typing import EdgeType

from ..checks import check_bool
from ..features.schema import LEFT_OUT
from ..graph.dates import Dates
from ..graph.graph import LINKED
from ..graph.ids import portable_rows
from ..tables.attributes import label_values, named_nodes, store_columns, time_attributes
from ..tables.checks import as_columns, check_name, check_table
from ..tables.description import Role
from .declarations import Declarations
from .examples import EXAMPLE_TABLE, with_examples
from .forecast import Forecast
from .keys import key_parts, table_of_ids
from .leaks import leave_out_later_values
from .offer import declared_timeline
from .parsed import ParsedTables
from .schedule import check_forecast
from .timeline import MOST, Timeline

if TYPE_CHECKING:
    from pandas import DataFrame

LINK_FIELDS = ('table', 'link', 'parent')
ByTable = Mapping[str, Any]  # The arguments of `from_tables` are dicts by the names of tables.


def from_tables(
    tables: Mapping[str, 'DataFrame | None'],
    links: Mapping[str, Mapping[Hashable, str]],
    *,
    y: Forecast | tuple[str, Any] | None = None,
    time: Mapping[str, Any] | None = None,
    examples: bool | None = None,
    kinds: Mapping[str, str | None] | None = None,
) -> HeteroData:
    r"""Builds a typed graph from :class:`pandas.DataFrame` objects that refer to each other.

    Each table becomes a node type, with its index as the ids. Its columns become features as in
    :func:`from_pandas`, but for those named here. Each link becomes the edge types
    :obj:`(table, column, parent)` and :obj:`(parent, 'rev_' + column, table)`. With times, what may
    have been written later than its row is left out, as :func:`describe_tables` tells. One error
    lists all problems.

    Args:
        tables: The tables by their names. :obj:`None` stands for one that has no columns, and
            whose rows are the ids that link to it. A table that no link reaches is not read,
            unless it has the labels or a time.
        links: For a table, the columns that hold ids of another, and the name of that parent.
            A tuple of columns links to a :class:`~pandas.MultiIndex`, and a level of the
            table's own index links as a column does. A key that is missing or unknown is no
            edge, but if most are unknown, that is an error.
        y: A :class:`Forecast`, or the table with the labels and its column or list of columns.
            Leave it out for tables that have no labels yet.
        time: For a table, what says when each row became known: a column; a link, for the time of
            that parent; or :obj:`None`, for the time of the one timed parent or else for none.
            A list adds further dates that are written only once. Once any table has a time, each
            one that links to another or has a date needs an entry. Dates become seconds since
            1970 in the attribute :obj:`time`, and numbers stay as they are.
        examples: Whether the labelled rows only ask about entities, and are no part of their
            history. (default: if they have nothing but links, a time and the label)
        kinds: For a name like :obj:`'customers.zip'`, how that column is read, even if it would be
            left out: as :obj:`'number'`, :obj:`'date'`, :obj:`'category'`, :obj:`'text'`,
            :obj:`'tags'` or :obj:`'link'`. :obj:`None` leaves it out.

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
    kinds = {} if kinds is None else kinds
    _check_arguments(tables, links, y, time, kinds)
    if isinstance(y, Forecast) and (examples is False or EXAMPLE_TABLE in tables):
        raise ValueError(
            f"A 'Forecast' makes the table {EXAMPLE_TABLE!r}. Rename yours, and pass no 'examples'"
        )
    labels = {} if y is None or isinstance(y, Forecast) else {y[0]: as_columns(y[1])}
    events = y.events if isinstance(y, Forecast) else None
    entries = {name: as_columns(entry)[0] for name, entry in time.items()}
    used = _used_tables(tables, links, entries, labels, events)
    parsed = ParsedTables(used, links, kinds, entries, labels)
    _check_kinds(tables, parsed)
    timeline = declared_timeline(parsed, time, events)
    if isinstance(y, Forecast):
        check_forecast(y, timeline)
    elif y is not None and (examples or not parsed.columns[y[0]]):
        _check_examples(timeline, y[0])
    left_out_links = leave_out_later_values(timeline, time)
    parsed.problems.check()

    data = graph_of(timeline, left_out_links)
    data.column_roles = portable_rows(_roles(tables, timeline, left_out_links), Role._fields)
    if isinstance(y, Forecast):
        data.declarations = Declarations.of(tables, parsed, time, y).as_text()
        return with_examples(data, y, parsed)
    if y is not None:
        store = data.get_node_store(y[0])
        store.y, store.class_names = label_values(parsed.tables[y[0]][y[1]])
        store.are_examples = None if examples is None else check_bool('examples', examples)
    return data


def _check_arguments(tables: Any, links: Any, y: Any, time: Any, kinds: Any) -> None:
    """Refuses arguments of `from_tables` that have the wrong form, or name an unknown table."""
    if not isinstance(tables, Mapping) or not all(isinstance(name, str) for name in tables):
        raise TypeError("'tables' must be a dict from names to DataFrames")
    if not isinstance(links, Mapping) or not all(isinstance(v, Mapping) for v in links.values()):
        raise TypeError("'links' must be like {'orders': {'customer_id': 'customers'}}")
    if not isinstance(time, Mapping) or any(isinstance(v, list) and not v for v in time.values()):
        raise TypeError("'time' must be like {'orders': 'placed_at'}")
    if not isinstance(kinds, Mapping):
        raise TypeError("'kinds' must be like {'customers.zip': 'category'}")

    parents = [parent for columns in links.values() for parent in columns.values()]
    named = {'links': [*links, *parents], 'time': list(time)}
    if isinstance(y, Forecast):
        named['y'] = [y.entities, y.events, y.active_in or y.events]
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


def _used_tables(
    tables: ByTable, links: ByTable, entries: ByTable, labels: ByTable, events: str | None
) -> dict[str, 'DataFrame']:
    """Returns the tables that have a link, a time, the labels or the events, or all if none has."""
    names = {*labels, *filter(None, [events])}
    names |= {name for name in tables if entries.get(name) is not None or tables[name] is None}
    for child, parents in links.items():
        names |= {child, *parents.values()} if parents else set()
    used = {}
    for name in (name for name in tables if name in names or not names):
        used[name] = table_of_ids(name, tables, links) if tables[name] is None else tables[name]
        for column in (entries.get(name), *labels.get(name, ())):
            check_name('A time or a label', column, name)
        check_table(name, used[name], labels.get(name, []))
    return used


def _check_kinds(tables: ByTable, parsed: ParsedTables) -> None:
    """Notes a problem if `kinds` names something that is neither a feature nor a link."""
    known = {f'{table}.{link}' for table, link, _ in parsed.keys}
    for name, table in tables.items():
        columns = parsed.columns.get(name, getattr(table, 'columns', ()))
        known |= {f'{name}.{column}' for column in columns}
    if unknown := [name for name in parsed.kinds if name not in known]:
        parsed.problems.append(f"'kinds' names {unknown}, but needs a feature's 'table.column'")


def _check_examples(timeline: Timeline, table: str) -> None:
    """Notes a problem if most examples of `table` are earlier than their entities' own times."""
    for link in timeline.parsed.links_of(table) if table in timeline.times else ():
        is_later = timeline.of_parents(link).are_later(timeline.times[table], MOST)
        if is_later and not timeline.parsed.is_declared(table, link[1]):
            timeline.check_not_late(link[2])


def graph_of(timeline: Timeline, left_out: dict[EdgeType, str]) -> HeteroData:
    """Returns the graph without labels. A link that is `left_out` is no type of edge."""
    parsed, data = timeline.parsed, HeteroData()
    for name, table in parsed.tables.items():
        nodes = named_nodes(table.index)
        store_columns(nodes, parsed.columns[name])
        if nodes.x is None:  # PyG's heterogeneous models need an `x` for every type.
            nodes.x = torch.ones(len(table), 1)
        if name in timeline.given:
            nodes.update(time_attributes(timeline.given[name]))
        if hidden := [link for link in parsed.links_of(name) if link in left_out]:
            parents = [parsed.parents[link][:-1] for link in hidden]
            nodes.column_links = torch.from_numpy(np.stack(parents, 1))
            nodes.column_link_names = portable_rows(hidden, LINK_FIELDS)
        data.get_node_store(name).update(nodes.to_dict())
    data[LINKED] = 'numbers' if 'numbers' in timeline.forms() else 'seconds'
    data.time_links = portable_rows(timeline.time_links, LINK_FIELDS)
    for name, link, parent in (link for link in parsed.parents if link not in left_out):
        edge_index = torch.from_numpy(parsed.edges((name, link, parent)))
        data[name, link, parent].edge_index = edge_index
        data[parent, f'rev_{link}', name].edge_index = edge_index.flip(0)
    return data


def _roles(tables: ByTable, timeline: Timeline, left_out: dict[EdgeType, str]) -> list[Role]:
    """Returns the rows of `describe_tables`, in the order of the tables and of their columns."""
    parsed, roles = timeline.parsed, []
    # A column's last role counts, so only the labels keep the first.
    for name in tables:
        table: Any = parsed.tables.get(name, tables[name])
        is_used = name in parsed.tables
        first = ('label', '') if is_used else (LEFT_OUT, 'no link reaches its table')
        for level in filter(None, table.index.names if is_used else ()):
            roles.append(Role(name, str(level), '', 'key'))
        roles += [Role(name, str(column), '', *first) for column in getattr(table, 'columns', ())]
        roles += [Role.of(name, column) for column in parsed.columns.get(name, {}).values()]
    for link, key in parsed.keys.items():
        role = 'link', ('gives its time' if link in timeline.time_links else '')
        if link in left_out or link not in parsed.parents:
            role = LEFT_OUT, left_out.get(link, "'kinds' says so")
        for part in key_parts(parsed.tables[link[0]], key):
            roles.append(Role(link[0], str(part), 'link', *role, parsed.orphans.get(link, 0)))
    for name, times in timeline.given.items():
        kind = 'date' if isinstance(times, Dates) else 'number'
        roles.append(Role(name, str(timeline.columns[name]), kind, 'time'))
    return list({role[:2]: role for role in roles}.values())
