"""`read_tables`: all tables of a source as DataFrames, with the declared keys and links."""

from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from ..devices import CPU, check_memory
from ..tables.frames import check_index, check_table, rows_of
from .connections import ForeignKey, UnreadTable, open_tables, require, with_types

if TYPE_CHECKING:
    from pandas import DataFrame

PROGRESS_DELAY = 2  # Seconds. A quicker read shows no bar.
COPIES = 2  # A table stands in memory in parts, and once more as they are joined.
Parents = dict[str, dict[Hashable, str]]  # For each table, the parent of each link.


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
    with open_tables(source) as stored:
        if not stored:
            raise ValueError("'source' holds no tables. Read CSV files with 'pandas.read_csv'")
        if unknown := [name for name in keys if name not in stored]:
            raise ValueError(f"'keys' names the tables {unknown}, but there are {list(stored)}")
        _check_sizes(stored)
        tables = _read(stored)

    references = _references(stored, tables)
    for name, table in tables.items():
        referred = [key.referred for _, key in references if key.parent == name]
        key = keys.get(name, stored[name].key or next(iter(referred), ()))
        tables[name] = _indexed(name, table, list(key) if isinstance(key, (list, tuple)) else [key])
    links: Parents = {}
    for name, key in references:
        links.setdefault(name, {})[_link(tables, name, key)] = key.parent
    return tables, links


def _check_sizes(stored: dict[str, UnreadTable]) -> None:
    total = 0
    for name, table in stored.items():
        head = table.head()
        size = int(head.memory_usage(deep=True).sum()) * table.size // max(len(head), 1)
        what = f'With those before it, the table {name!r} of {table.size:,} rows'
        cure = 'Select fewer rows or columns yourself, and pass the frames.'
        check_memory(what, total + COPIES * size, CPU, cure)
        total += size


def _read(stored: dict[str, UnreadTable]) -> dict[str, 'DataFrame']:
    import pandas as pd

    tables = {}
    total = sum(table.size for table in stored.values())
    with tqdm(total=total, unit='row', unit_scale=True, delay=PROGRESS_DELAY, leave=False) as bar:
        for name, table in stored.items():
            bar.set_description(f'Reading {name}', refresh=False)
            parts = []
            for part in table.parts():
                parts.append(part)
                bar.update(len(part))
            tables[name] = (
                parts[0] if len(parts) == 1 else with_types(pd.concat(parts, ignore_index=True))
            )
    return tables


def _references(
    stored: dict[str, UnreadTable], tables: dict[str, 'DataFrame']
) -> list[tuple[str, ForeignKey]]:
    """Each table's foreign keys that lead to a table that was read. SQL ignores case."""

    def spelt(name: str, among: Iterable[str]) -> str:
        return (
            name
            if name in among
            else {each.lower(): each for each in among}.get(name.lower(), name)
        )

    found = []
    for name, table in stored.items():
        for columns, parent, referred in table.foreign_keys:
            if (parent := spelt(parent, tables)) in tables:
                columns = [spelt(column, tables[name].columns) for column in columns]
                referred = [spelt(column, tables[parent].columns) for column in referred]
                found.append((name, ForeignKey(columns, parent, referred)))
    return found


def _indexed(name: str, table: 'DataFrame', key: list[Hashable]) -> 'DataFrame':
    if not key or key == list(table.index.names):
        return table
    check_table(name, table, key)
    table = table.set_index(key)
    check_index(name, table.index)
    return table


def _link(tables: dict[str, 'DataFrame'], name: str, key: ForeignKey) -> Hashable:
    """The columns of a link. If they hold another unique column of the parent, they get its ids."""
    parent, ids = tables[key.parent], list(tables[key.parent].index.names)
    columns = dict(zip(key.referred or ids, key.columns, strict=False))
    if set(columns) == set(ids):
        return columns[ids[0]] if len(ids) == 1 else tuple(columns[each] for each in ids)
    column, referred = key.columns[0], next(iter(columns))
    if len(columns) > 1 or len(ids) > 1 or column not in tables[name] or referred not in parent:
        raise ValueError(
            f'{name!r} refers to the columns {list(columns)} of {key.parent!r}, whose key is '
            f'{ids}. Pass keys={ {key.parent: tuple(columns)} }'
        )
    values = tables[name][column].dropna()
    parent = parent.dropna(subset=referred)
    rows = rows_of(parent.set_index(referred), values, key.parent, f'rows of {name!r}')
    tables[name][column] = (
        parent.index.to_series().convert_dtypes().iloc[rows].set_axis(values.index)
    )
    return column
