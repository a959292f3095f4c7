"""Reads all tables of a database as DataFrames, with their declared keys and links."""

from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from ..devices import CPU, check_memory
from ..tables.frames import check_index, check_table, rows_of
from .connections import ForeignKey, UnreadTable, open_tables, require, with_nullable_types

if TYPE_CHECKING:
    from pandas import DataFrame

PROGRESS_DELAY = 2  # A read that takes fewer seconds shows no bar.
COPIES = 2  # A table stands in memory in parts, and once more as they are joined.
Parents = dict[str, dict[Hashable, str]]  # Each table's links name their parents.


def read_tables(
    source: Any, *, keys: Mapping[str, Any] | None = None
) -> tuple[dict[str, 'DataFrame'], Parents]:
    r"""Reads all tables of a database, and returns the first two arguments of :func:`from_tables`.

    Each table is indexed by its primary key, and the links are the declared foreign keys. Nothing
    is guessed, and nothing is written. Only the default schema is read, without its views.

    Args:
        source: A SQLite or DuckDB file, a SQLAlchemy URL or engine, a folder with a Parquet file
            or subfolder for each table, or a dict of pandas, polars or Arrow frames.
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
    with open_tables(source) as unread:
        if not unread:
            raise ValueError("'source' holds no tables. Read CSV files with 'pandas.read_csv'")
        if unknown := [name for name in keys if name not in unread]:
            raise ValueError(f"'keys' names the tables {unknown}, but there are {list(unread)}")
        _check_sizes(unread)
        tables = _read(unread)

    foreign_keys = _foreign_keys(unread, tables)
    for name, table in tables.items():
        # A table without a primary key is indexed by the columns that others refer to.
        referred = next((key.referred for _, key in foreign_keys if key.parent == name), ())
        tables[name] = _indexed(name, table, keys.get(name, unread[name].key or referred))
    links: Parents = {}
    for name, key in foreign_keys:
        links.setdefault(name, {})[_link(tables, name, key)] = key.parent
    return tables, links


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
            if len(parts) == 1:
                tables[name] = parts[0]
            else:
                tables[name] = with_nullable_types(pd.concat(parts, ignore_index=True))
    return tables


def _foreign_keys(
    unread: dict[str, UnreadTable], tables: dict[str, 'DataFrame']
) -> list[tuple[str, ForeignKey]]:
    """Returns each foreign key whose parent was read, with the name of the table that has it."""
    foreign_keys = []
    for name, table in unread.items():
        for columns, parent, referred in table.foreign_keys:
            if (parent := _spelt_as_in(tables, parent)) in tables:
                columns = [_spelt_as_in(tables[name].columns, column) for column in columns]
                referred = [_spelt_as_in(tables[parent].columns, column) for column in referred]
                foreign_keys.append((name, ForeignKey(columns, parent, referred)))
    return foreign_keys


def _spelt_as_in(names: Iterable[str], name: str) -> str:
    """Returns the one of `names` that `name` means, as SQL ignores case, or else `name` itself."""
    if name in names:
        return name
    return {other.lower(): other for other in names}.get(name.lower(), name)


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
    column are replaced by those ids.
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
    values = tables[name][column].dropna()
    parent = parent.dropna(subset=referred)
    rows = rows_of(parent.set_index(referred), values, key.parent, f'rows of {name!r}')
    ids = parent.index.to_series().convert_dtypes()
    tables[name][column] = ids.iloc[rows].set_axis(values.index)
    return column
