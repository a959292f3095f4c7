"""Reads the catalog and the tables of a database through SQLAlchemy, all from one snapshot.

A name becomes part of a statement only through SQLAlchemy, which quotes it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import pandas as pd
import sqlalchemy as sql
from sqlalchemy.dialects.postgresql import MONEY

from ..tables.values import with_dtypes
from .catalog import SAMPLE_ROWS, Catalog, ForeignKey, UnreadTable, spelt_as_in

CHUNK_ROWS = 2**15  # A query is fetched in parts of this many rows.
# SQLite stores any bytes as text. Those that are not UTF-8 are spelt out, and so stay different.
SQLITE_FACTORIES = {
    'text_factory': partial(str, encoding='utf-8', errors='backslashreplace'),
    'row_factory': None,
}
# This lists each partition or heir of a PostgreSQL table, and whether it or a sibling is wider.
HEIRS = """
    select heir.relnamespace, heir.relname, parent.relnamespace, parent.relname,
        bool_or(heir.relnatts > parent.relnatts and not heir.relispartition)
            over (partition by inhparent)
    from pg_inherits
    join pg_class heir on heir.oid = inhrelid join pg_class parent on parent.oid = inhparent"""


class Borrowed:
    """A driver's open connection, which SQLAlchemy may read by, but neither close nor roll back."""

    def __init__(self, connection: Any) -> None:
        self.cursor, self.info = connection.cursor, getattr(connection, 'info', None)

    def close(self) -> None:
        """Leaves the connection and its transaction to the user."""

    rollback = close


@contextmanager
def open_sql(source: Any, is_own: bool = False) -> Iterator[Catalog]:
    """Opens an engine, or reads by an open connection, which is left as it was.

    Args:
        source: An engine or a connection of SQLAlchemy, or a connection of sqlite3 or psycopg.
        is_own: Whether `source` is an engine that the user does not hold, and is disposed of.
    """
    with ExitStack() as stack:
        if is_own:
            stack.callback(source.dispose)
        if isinstance(source, sql.Engine):
            source = stack.enter_context(source.connect())
        if isinstance(source, sql.Connection):
            connection, driver = source, source.connection.driver_connection
            if not connection.in_transaction():
                stack.callback(connection.rollback)
        else:
            connection, driver = stack.enter_context(_engine_of(source).connect()), source
        stack.enter_context(_snapshot(connection.dialect.name, driver))
        if driver is source:
            connection.dialect.initialize(connection)
        yield SqlReader(connection, getattr(driver, 'autocommit', False) is not True).catalog()


def _engine_of(driver: Any) -> sql.Engine:
    """Returns an engine on a driver's open connection. Its pool registers nothing with that."""
    name = type(driver).__module__.partition('.')[0]
    if name.startswith('psycopg'):
        engine = sql.create_engine(f'postgresql+{name}://', use_native_hstore=False)
    elif hasattr(driver, 'text_factory'):
        engine = sql.create_engine('sqlite://')
    else:
        raise TypeError(
            "'source' must be a path, a SQLAlchemy URL or engine, an open connection of SQLAlchemy,"
            f" sqlite3, psycopg or DuckDB, or a dict of frames (got '{type(driver).__name__}')"
        )
    borrowed: Any = Borrowed(driver)
    engine.pool = sql.StaticPool(lambda: borrowed)
    return engine


@contextmanager
def _snapshot(dialect: str, driver: Any) -> Iterator[None]:
    """Holds a transaction, so that no row refers to one that was written too late to be read.

    A transaction that the user has begun goes on. Other databases isolate as their engine says.
    """
    with ExitStack() as stack:
        if dialect == 'sqlite':
            for name, factory in SQLITE_FACTORIES.items():
                stack.callback(setattr, driver, name, getattr(driver, name))
                setattr(driver, name, factory)
            driver.execute('savepoint read_tables')
            stack.callback(driver.execute, 'release read_tables')
        elif dialect == 'postgresql' and not _is_in_transaction(driver):
            driver.cursor().execute('begin isolation level repeatable read, read only')
            stack.callback(driver.rollback)
            stack.callback(driver.cursor().execute, 'rollback')  # Autocommit may skip the other.
        yield


def _is_in_transaction(driver: Any) -> bool:
    """Whether a connection of psycopg has a transaction open. Other drivers do not tell."""
    return hasattr(driver, 'info') and bool(driver.info.transaction_status)


class SqlReader:
    """Looks up and reads the tables of one connection.

    Args:
        streams: Whether the server may hold a query's rows, and hand them over in parts.

    Attributes:
        places: The schema and the own name of each table or view. The default schema is `None`.
        ancestors: The tables that are read without the rows of their heirs.
    """

    def __init__(self, connection: sql.Connection, streams: bool) -> None:
        self.connection, self.streams = connection, streams
        self.inspector = sql.inspect(connection)
        self.places: dict[str, tuple[str | None, str]] = {}
        self.ancestors: set[str] = set()

    def name_of(self, schema: str | None, table: str) -> str:
        """Returns the name by which `read_tables` knows a table."""
        is_default = schema in (None, self.inspector.default_schema_name)
        return str(table) if is_default else f'{schema}.{table}'

    def catalog(self) -> Catalog:
        """Lists the tables and views of all schemas."""
        inspector, default = self.inspector, self.inspector.default_schema_name
        others = set(inspector.get_schema_names()) - {default, 'information_schema'}
        for schema in (*sorted(others), None):
            names = inspector.get_table_names(schema) + inspector.get_view_names(schema)
            with suppress(NotImplementedError):
                names += inspector.get_materialized_view_names(schema)
            self.places |= {self.name_of(schema, name): (schema, name) for name in names}
        defaults = set(inspector.get_table_names())
        if self.connection.dialect.name == 'postgresql':
            defaults -= self._parts_of_others()
        tables = {name: partial(self.table, name) for name in self.places}
        return Catalog(tables, sorted(defaults), default)

    def _parts_of_others(self) -> set[str]:
        """Returns the partitions and heirs whose rows are read with their parent table's.

        Where an heir has further columns, each table of the family is read alone.
        """
        run = self.connection.exec_driver_sql
        schemas = dict(map(tuple, run('select oid, nspname from pg_namespace')))
        parts = set()
        for schema, heir, parent_schema, parent, is_wider in run(HEIRS):
            if is_wider:
                self.ancestors.add(self.name_of(schemas[parent_schema], parent))
            elif schema == parent_schema:
                parts.add(self.name_of(schemas[schema], heir))
        return parts

    def table(self, name: str) -> UnreadTable:
        """Returns a table as an unread one, in the order of its key."""
        schema, own_name = self.places[name]
        types = {c['name']: c['type'] for c in self.inspector.get_columns(own_name, schema)}
        table = sql.table(own_name, *map(sql.column, types), schema=schema)
        values = {column: self._readable(table.c[column], kind) for column, kind in types.items()}
        foreign_keys = []
        for spec in self.inspector.get_foreign_keys(own_name, schema):
            parent = self.name_of(spec['referred_schema'], spec['referred_table'])
            parent = spelt_as_in(self.places, parent)
            key = ForeignKey(spec['constrained_columns'], parent, spec['referred_columns'])
            foreign_keys.append(key)
            values |= self._as_in_parent(table, types, key)

        def select(*columns: Any) -> Any:
            query = sql.select(*columns).select_from(table)
            return query.with_hint(table, 'ONLY') if name in self.ancestors else query

        def read(query: Any) -> Iterator[pd.DataFrame]:
            columns = list(map(str, types))
            result = self.connection.execute(query.execution_options(stream_results=self.streams))
            with result:
                for rows in result.partitions(CHUNK_ROWS):
                    yield with_dtypes(pd.DataFrame(map(tuple, rows), None, columns, object))
            if size == 0:
                yield pd.DataFrame(columns=columns)

        primary = self.inspector.get_pk_constraint(own_name, schema)['constrained_columns']
        size = self.connection.scalar(select(sql.func.count()))
        rows = select(*(value.label(f'c{i}') for i, value in enumerate(values.values())))
        head = partial(read, rows.limit(SAMPLE_ROWS))
        whole = partial(read, rows.order_by(*(table.c[column] for column in primary)))
        dates = [str(c) for c, kind in types.items() if isinstance(kind, (sql.Date, sql.DateTime))]
        return UnreadTable(size, lambda: next(head()), whole, primary, foreign_keys, dates)

    def _readable(self, column: Any, kind: Any) -> Any:
        """Returns an expression for a column of PostgreSQL that its drivers would misread."""
        if self.connection.dialect.name != 'postgresql':
            return column
        if isinstance(kind, (sql.Date, sql.DateTime)):  # The date 'infinity' is none.
            return sql.case((sql.func.isfinite(column), column))
        if isinstance(kind, MONEY):
            return sql.type_coerce(sql.cast(column, sql.Numeric), sql.types.NullType)
        return sql.cast(column, sql.Text) if isinstance(kind, sql.Uuid) else column

    def _as_in_parent(self, table: Any, types: dict[str, Any], key: ForeignKey) -> dict[str, Any]:
        """Returns expressions that spell the values of a foreign key as its parent does.

        The database matches them by the collation and the type of the parent's columns, so 'ann'
        may refer to 'Ann', and '1' to 1. It does so only by an index, and integers need no help.
        """
        if key.parent not in self.places or not key.referred:
            return {}
        schema, name = self.places[key.parent]
        theirs = {c['name']: c['type'] for c in self.inspector.get_columns(name, schema)}
        referred = [spelt_as_in(theirs, column) for column in key.referred]
        kinds = [*map(types.get, key.columns), *map(theirs.get, referred)]
        indexes = self.inspector.get_indexes(name, schema, include_auto_indexes=True)
        keys: list[Any] = [index['column_names'] for index in indexes if index['unique']]
        keys.append(self.inspector.get_pk_constraint(name, schema)['constrained_columns'])
        is_indexed = set(referred) in map(set, keys)
        is_loose = any(isinstance(kind, (sql.String, sql.types.NullType)) for kind in kinds)
        if not (is_indexed and is_loose):
            return {}
        parent = sql.table(name, *map(sql.column, referred), schema=schema).alias()
        pairs = dict(zip(key.columns, parent.c, strict=True))
        # Inside a function, the child's column has no type that SQLite would convert to.
        matches = [pairs[own] == sql.func.coalesce(table.c[own], None) for own in pairs]
        found = {own: sql.select(pairs[own]).where(*matches).limit(1) for own in pairs}
        return {own: sql.func.coalesce(found[own].scalar_subquery(), table.c[own]) for own in pairs}
