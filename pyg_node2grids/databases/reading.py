"""Reads all tables of a database as DataFrames, with their declared keys and links."""

from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from ..checks import naming
from ..devices import CPU, check_memory
from ..tables.checks import check_index, check_table
from ..tables.kinds import DECLARED_DATES
from ..tables.values import with_dtypes
from .catalog import Catalog, ForeignKey, UnreadTable, require, spelt_as_in
from .connections import open_catalog
from .keys import ORPHANS, parent_rows

if TYPE_CHECKING:
    from pandas import DataFrame, Series

PROGRESS_DELAY = 2  # A read that takes fewer seconds shows no bar.
COPIES = 2  # A table stands in memory in parts, and once more as they are joined.
Parents = dict[str, dict[Hashable, str]]  # Each table's links name their parents.


def read_tables(
    source: Any, *, tables: Iterable[str] | None = None, keys: Mapping[str, Any] | None = None
) -> tuple[dict[str, 'DataFrame'], Parents]:
    r"""Reads the tables of a database, and returns the first two arguments of :func:`from_tables`.

    Each table is indexed by its primary key, and the links are the declared foreign keys. Nothing
    is guessed, and nothing is written.

    Args:
        source: A SQLite or DuckDB file, a SQLAlchemy URL or engine, an open connection, a folder
            with a Parquet file or subfolder for each table, or a dict of pandas, polars or Arrow
            frames.
        tables: The tables or views to read, also as :obj:`'schema.name'`. They keep these names.
            (default: the tables of the default schema, and those that they refer to)
        keys: For a table, the column or columns with its ids, in place of the declared ones.

    Example:
        >>> import pandas as pd
        >>> from pyg_node2grids import read_tables
        >>> users = pd.DataFrame({'id': [7, 9], 'age': [30, 40]})
        >>> tables, links = read_tables({'users': users}, keys={'users': 'id'})
        >>> tables['users'].index.tolist(), links
        ([7, 9], {})
    """
    require('pandas', 'pandas')
    keys = {} if keys is None else keys
    if not isinstance(keys, Mapping):
        raise TypeError("'keys' must be like {'users': 'id'}")
    with open_catalog(source) as catalog:
        unread = _look_up(catalog, tables)
        if unknown := [name for name in keys if name not in unread]:
            raise ValueError(f"'keys' names the tables {unknown}, but there are {list(unread)}")
        _check_sizes(unread)
        frames = _read(unread)

    foreign_keys = _foreign_keys(catalog, unread, frames)
    for name, table in frames.items():
        # A table without a primary key is indexed by the columns that others refer to.
        referred = next((key.referred for _, key in foreign_keys if key.parent == name), ())
        frames[name] = _indexed(name, table, keys.get(name, unread[name].key or referred))
    links: Parents = {}
    for name, key in foreign_keys:
        links.setdefault(name, {})[_link(frames, name, key)] = key.parent
    return frames, links


def _look_up(catalog: Catalog, tables: Iterable[str] | None) -> dict[str, UnreadTable]:
    """Returns the `tables` that the user names, or else the default ones and their parents."""
    tables = [tables] if isinstance(tables, str) else tables
    names = list(catalog.defaults if tables is None else tables)
    if not catalog.tables:
        raise ValueError("'source' holds no tables. Read CSV files with 'pandas.read_csv'")
    unknown = [name for name in names if _own_name(catalog, name) not in catalog.tables]
    if unknown or not names:
        problem = f'There is no table {unknown}' if unknown else 'There is no table to read'
        raise ValueError(f"{problem}. Name some of {list(catalog.tables)[:50]} as 'tables'")
    unread = {}
    for name in names:  # The list grows as it is read.
        with naming(name):
            unread[name] = catalog.tables[_own_name(catalog, name)]()
        for key in unread[name].foreign_keys:
            if tables is None and key.parent in catalog.tables and key.parent not in names:
                names.append(key.parent)
    return unread


def _own_name(catalog: Catalog, name: str) -> str:
    """Returns the name that `catalog` has for a table, which leaves out the default schema."""
    return name if name in catalog.tables else name.removeprefix(f'{catalog.schema}.')


def _check_sizes(unread: dict[str, UnreadTable]) -> None:
    """Refuses tables that would not fit in memory, by an estimate from their first rows."""
    total = 0
    for name, table in unread.items():
        head = table.head()
        num_bytes = int(head.memory_usage(deep=True).sum()) * table.size // max(len(head), 1)
        what = f'With those before it, the table {name!r} of {table.size:,} rows'
        cure = 'Select fewer rows or columns yourself, and pass the frames.'
        check_memory(what, total + COPIES * num_bytes, CPU, cure)
        total += num_bytes


def _read(unread: dict[str, UnreadTable]) -> dict[str, 'DataFrame']:
    """Reads all rows of each table, with a progress bar if that takes long."""
    import pandas as pd

    tables = {}
    total = sum(table.size for table in unread.values())
    with tqdm(total=total, unit='row', unit_scale=True, delay=PROGRESS_DELAY, leave=False) as bar:
        for name, table in unread.items():
            bar.set_description(f'Reading {name}', refresh=False)
            parts = []
            for part in table.parts():
                parts.append(part)
                bar.update(len(part))
            frame = parts[0]
            if len(parts) > 1:
                # A part without any value in a column has no say in its dtype.
                whole = pd.concat([part.dropna(axis=1, how='all') for part in parts])
                frame = with_dtypes(whole.reindex(columns=frame.columns).reset_index(drop=True))
            for column in table.dates:
                frame[column] = _as_dates(frame[column])
                if frame[column].dtype.kind != 'M':
                    frame.attrs.setdefault(DECLARED_DATES, []).append(column)
            tables[name] = frame
    return tables


def _as_dates(column: 'Series') -> 'Series':
    """Converts a column that is declared to hold dates, if all its values are dates or ISO 8601.

    Numbers stay as they are, since no type tells their unit, and so do strings in other forms.
    """
    import pandas as pd

    kind = pd.api.types.infer_dtype(column)
    # A driver may give each time its own offset, and then only UTC holds them all.
    zones = {value.tzinfo for value in column.dropna()} if kind == 'datetime' else set()
    if kind in ('string', 'date', 'datetime') or column.isna().all():
        with suppress(ValueError):
            return pd.to_datetime(column, format='ISO8601', utc=len(zones - {None}) > 1)
    return column


def _foreign_keys(
    catalog: Catalog, unread: dict[str, UnreadTable], tables: dict[str, 'DataFrame']
) -> list[tuple[str, ForeignKey]]:
    """Returns each foreign key whose parent was read, with the name of the table that has it."""
    given = {_own_name(catalog, name): name for name in tables}
    foreign_keys = []
    for name, table in unread.items():
        for columns, parent, referred in table.foreign_keys:
            if (parent := given.get(spelt_as_in(catalog.tables, parent), '')) in tables:
                columns = [spelt_as_in(tables[name].columns, column) for column in columns]
                referred = [spelt_as_in(tables[parent].columns, column) for column in referred]
                foreign_keys.append((name, ForeignKey(columns, parent, referred)))
    return foreign_keys


def _indexed(name: str, table: 'DataFrame', key: Any) -> 'DataFrame':
    """Returns `table` with the column or columns `key`, if there are any, as its index."""
    columns = list(key) if isinstance(key, (list, tuple)) else [key]
    if not columns or columns == list(table.index.names):
        return table
    check_table(name, table, columns)
    table = table.set_index(columns)
    check_index(name, table.index)
    return table


def _link(tables: dict[str, 'DataFrame'], name: str, key: ForeignKey) -> Hashable:
    """Returns the column, or the tuple of columns, by which the table `name` links to its parent.

    If `key` refers to another unique column than the parent's ids, the values of the table's own
    column are replaced by those ids. A value without a parent has no id, and becomes missing.
    """
    parent = tables[key.parent]
    levels = list(parent.index.names)
    columns = dict(zip(key.referred or levels, key.columns, strict=False))
    if set(columns) == set(levels):
        return columns[levels[0]] if len(levels) == 1 else tuple(columns[level] for level in levels)
    column, referred = key.columns[0], next(iter(columns))
    if len(columns) > 1 or len(levels) > 1 or column not in tables[name] or referred not in parent:
        raise ValueError(
            f'{name!r} refers to the columns {list(columns)} of {key.parent!r}, whose key is '
            f'{levels}. Pass keys={ {key.parent: tuple(columns)} }'
        )
    values = tables[name][column]
    parent = parent.dropna(subset=referred)
    rows = parent_rows(name, values, key.parent, parent.set_index(referred))
    ids = parent.index.to_series().convert_dtypes().array
    tables[name][column] = ids.take(rows, allow_fill=True)
    tables[name].attrs.setdefault(ORPHANS, {})[column] = int(values[rows < 0].count())
    return column
