"""Reads the catalog and the tables of DuckDB, all from one snapshot."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..tables.values import with_dtypes
from .catalog import SAMPLE_ROWS, Catalog, ForeignKey, UnreadTable, require

if TYPE_CHECKING:
    from pandas import DataFrame

TABLES = """select table_schema, table_name, table_type = 'BASE TABLE'
    from information_schema.tables where table_catalog in (current_database(), 'temp')"""
CONSTRAINTS = """
    select constraint_type, constraint_column_names, referenced_table, referenced_column_names
    from duckdb_constraints()
    where database_name = current_database() and schema_name = ? and table_name = ?"""
# DuckDB would round or refuse these types on their way to pandas, so they come as text.
LONG_NUMBERS = ('decimal', 'hugeint', 'uhugeint')
AS_TEXT = (*LONG_NUMBERS, 'time with time zone', 'bit')


@contextmanager
def open_duckdb(source: Any) -> Iterator[Catalog]:
    """Opens a file for reading only, or reads by an open connection, which is left as it was."""
    with ExitStack() as stack:
        if isinstance(source, Path):
            source = stack.enter_context(
                require('duckdb', 'duckdb').connect(source, read_only=True)
            )
        # Outside a transaction, each statement has one of its own. A second 'begin' would abort.
        first, second = (source.execute('select txid_current()').fetchone() for _ in range(2))
        if first != second:
            source.begin()
            stack.callback(source.rollback)
        (default,) = source.execute('select current_schema()').fetchone()
        tables, defaults = {}, []
        for schema, name, is_table in source.execute(TABLES).fetchall():
            prefix = '' if schema == default else f'{schema}.'
            tables[prefix + name] = partial(_table, source, schema, name, prefix)
            if is_table and not prefix:
                defaults.append(name)
        yield Catalog(tables, sorted(defaults), default)


def _table(connection: Any, schema: str, name: str, prefix: str) -> UnreadTable:
    """Returns a table as an unread one. The names of its parents start with its own `prefix`."""
    key, foreign_keys = (), []
    for kind, columns, parent, referred in connection.execute(
        CONSTRAINTS, [schema, name]
    ).fetchall():
        if kind == 'PRIMARY KEY':
            key = columns
        elif kind == 'FOREIGN KEY':
            foreign_keys.append(ForeignKey(columns, prefix + parent, referred))
    table = connection.sql(f'from {_quoted(schema)}.{_quoted(name)}')
    head = partial(_read, table.limit(SAMPLE_ROWS))
    return UnreadTable(len(table), head, lambda: [_read(table)], key, foreign_keys)


def _read(table: Any) -> 'DataFrame':
    """Returns the rows of a relation, with exact decimals, and no date for 'infinity'."""
    expressions, long_numbers = [], []
    for name, kind in zip(table.columns, table.types, strict=True):
        value = _quoted(name)
        fits_float = kind.id == 'decimal' and 0 < kind.children[1][1] <= kind.children[0][1] <= 15
        if kind.id.startswith(('date', 'timestamp')):
            value = f'case when isfinite({value}) then {value} end'
        elif kind.id in AS_TEXT and not fits_float:
            value = f'{value}::varchar'
            long_numbers += [name] if kind.id in LONG_NUMBERS else []
        expressions.append(f'{value} as {_quoted(name)}')
    frame = table.project(', '.join(expressions)).df()
    for name in long_numbers:
        frame[name] = frame[name].astype(object).map(Decimal, na_action='ignore')
    return with_dtypes(frame)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
