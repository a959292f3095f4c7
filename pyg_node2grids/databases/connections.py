"""Opens each kind of source of `read_tables`, and says what it holds without reading it."""

import importlib
import os
import sqlite3
import subprocess
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..checks import is_frame

if TYPE_CHECKING:
    from pandas import DataFrame

SAMPLE_ROWS = 256  # A table's size in memory is estimated from this many rows.
CHUNK_ROWS = 2**15  # A SQL query is fetched in parts of this many rows.
SQLITE_HEADER, DUCKDB_HEADER = b'SQLite format 3', b'DUCK'
IN_DEFAULT_SCHEMA = 'database_name = current_database() and schema_name = current_schema()'


class ForeignKey(NamedTuple):
    """A foreign key says that some `columns` hold values of the `referred` columns of `parent`.

    Without any `referred` columns, it refers to the parent's primary key.
    """

    columns: Sequence[str]
    parent: str
    referred: Sequence[str]


class UnreadTable(NamedTuple):
    """An unread table tells its size and its keys, and reads its rows when it is asked to.

    Attributes:
        size: The number of rows that must be read.
        head: Reads a few rows, from which the table's size in memory is estimated.
        parts: Reads all rows, in one part or more.
        key: The columns of the primary key, if one is declared.
    """

    size: int
    head: Callable[[], 'DataFrame']
    parts: Callable[[], Iterable['DataFrame']]
    key: Sequence[Hashable] = ()
    foreign_keys: Sequence[ForeignKey] = ()


def with_nullable_types(table: 'DataFrame') -> 'DataFrame':
    """Gives each column of objects the nullable type of its values, in place, and returns `table`.

    Integers with missing values are read as objects, since floats would round large ids.
    """
    import pandas as pd

    for name, column in table.items():
        if column.dtype == object:
            table[name] = pd.array(column.to_numpy())
    return table


def require(name: str, extra: str) -> Any:
    """Imports the optional module `name`, or raises an error that names the `extra` to install."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition('.')[0]
        raise ImportError(f"This needs the '{extra}' extra: 'pip install {package}'") from error


def open_tables(source: Any) -> AbstractContextManager[dict[str, UnreadTable]]:
    """Returns a context that holds `source` open, and gives its unread tables by their names."""
    if isinstance(source, Mapping):
        return nullcontext({name: _frame_table(name, frame) for name, frame in source.items()})
    if isinstance(source, os.PathLike) or (isinstance(source, str) and '://' not in source):
        return _open_path(source)

    sqlalchemy = require('sqlalchemy', 'sql')
    if not isinstance(source, (str, sqlalchemy.URL, sqlalchemy.Engine)):
        raise TypeError(
            "'source' must be a path, a SQLAlchemy URL or engine, or a dict of frames "
            f"(got '{type(source).__name__}')"
        )
    is_engine = isinstance(source, sqlalchemy.Engine)
    url = sqlalchemy.make_url(getattr(source, 'url', source))
    is_embedded = url.get_backend_name() in ('sqlite', 'duckdb')
    if is_embedded and url.database not in (None, '', ':memory:'):
        path = url.database.removeprefix('file:') if url.query.get('uri') else url.database
        if not is_engine:
            return _open_path(path)
        if url.query.get('mode') != 'memory':
            Path(path).resolve(strict=True)  # Connecting would create a file that is missing.
    if is_engine:
        return _open_engine(source, is_own=False)
    try:
        return _open_engine(sqlalchemy.create_engine(url), is_own=True)
    except ImportError as error:
        raise ImportError(
            f"'{url.drivername}' needs the driver '{error.name}': install it, or name another in "
            "the URL, as in 'postgresql+psycopg://'"
        ) from error


def _open_path(source: Any) -> AbstractContextManager[dict[str, UnreadTable]]:
    """Opens a folder of Parquet files, or a SQLite or DuckDB file, for reading only."""
    path = Path(source).expanduser().resolve(strict=True)
    if path.is_dir():
        return nullcontext(_parquet_tables(path))
    if not os.access(path, os.R_OK):
        raise PermissionError(f"'{source}' cannot be read")
    header = _header(path)
    if header.startswith(SQLITE_HEADER):
        connect = partial(sqlite3.connect, f'{path.as_uri()}?mode=ro', uri=True)
        engine = require('sqlalchemy', 'sql').create_engine('sqlite://', creator=connect)
        return _open_engine(engine, is_own=True)
    if DUCKDB_HEADER in header:
        return _open_duckdb(path)
    raise ValueError(
        f"'{source}' is no SQLite or DuckDB file. For Parquet files, pass their folder. Read CSV "
        "files with 'pandas.read_csv'"
    )


def _parquet_tables(folder: Path) -> dict[str, UnreadTable]:
    """Returns a table for each Parquet file in `folder`, and for each subfolder that has some."""
    visible = [path for path in sorted(folder.iterdir()) if path.name[0] not in '._']
    paths = [path for path in visible if path.suffix == '.parquet' or any(path.rglob('*.parquet'))]
    return {path.name.removesuffix('.parquet'): _parquet_table(path) for path in paths}


def _header(path: Path) -> bytes:
    """Returns the first bytes of a database's file, which another process reads.

    Under POSIX, a process that closes a file loses all its locks on it. The locks of the user's
    own connections would be gone, and a commit could be lost.
    """
    script = 'import sys; sys.stdout.buffer.write(open(sys.argv[1], "rb").read(16))'
    return subprocess.check_output([sys.executable, '-I', '-S', '-c', script, path])


def _frame_table(name: str, frame: Any) -> UnreadTable:
    """Returns a pandas, polars or Arrow frame as an unread table."""
    if is_frame(frame):  # A pandas frame takes no more memory, so it has no rows to read.
        return UnreadTable(0, frame.head, lambda: [frame])
    pyarrow = require('pyarrow', 'parquet')
    frame = frame.collect() if hasattr(frame, 'collect') else frame
    if not hasattr(frame, '__arrow_c_stream__'):
        raise TypeError(
            f"{name!r} must be a pandas, polars or Arrow frame (got '{type(frame).__name__}')"
        )
    table = frame.to_arrow() if hasattr(frame, 'to_arrow') else pyarrow.table(frame)
    head = partial(_from_arrow, table[:SAMPLE_ROWS])
    return UnreadTable(len(table), head, lambda: [_from_arrow(table)])


def _parquet_table(path: Path) -> UnreadTable:
    """Returns a Parquet file, or a folder of them with Hive's partitions, as an unread table."""
    files = require('pyarrow.dataset', 'parquet').dataset(path, partitioning='hive')
    return UnreadTable(
        size=files.count_rows(),
        head=lambda: _from_arrow(files.head(SAMPLE_ROWS)),
        parts=lambda: [_from_arrow(files.to_table())],
    )


def _from_arrow(table: Any) -> 'DataFrame':
    return with_nullable_types(table.to_pandas(date_as_object=False, integer_object_nulls=True))


@contextmanager
def _open_duckdb(path: Path) -> Iterator[dict[str, UnreadTable]]:
    with require('duckdb', 'duckdb').connect(path, read_only=True) as connection:
        query = f'select table_name from duckdb_tables() where {IN_DEFAULT_SCHEMA}'
        names = sorted(name for (name,) in connection.execute(query).fetchall())
        yield {name: _duckdb_table(connection, name) for name in names}


def _duckdb_table(connection: Any, name: str) -> UnreadTable:
    """Returns a table of DuckDB as an unread one, with the keys that its catalogue declares."""
    query = (
        'select constraint_type, constraint_column_names, referenced_table, referenced_column_names'
        f' from duckdb_constraints() where {IN_DEFAULT_SCHEMA} and table_name = ?'
    )
    constraints = connection.execute(query, [name]).fetchall()
    key = next((columns for kind, columns, *_ in constraints if kind == 'PRIMARY KEY'), ())
    foreign_keys = [ForeignKey(*fields) for kind, *fields in constraints if kind == 'FOREIGN KEY']
    table = connection.table('"' + name.replace('"', '""') + '"')
    head = table.limit(SAMPLE_ROWS).df
    return UnreadTable(len(table), head, lambda: [table.df()], key, foreign_keys)


@contextmanager
def _open_engine(engine: Any, is_own: bool) -> Iterator[dict[str, UnreadTable]]:
    """Opens a SQLAlchemy engine, and disposes of it afterwards if it `is_own` and not the user's.

    On PostgreSQL and on an own SQLite engine, all tables are read from one snapshot, so that no
    row refers to one that was written too late to be read.
    """
    import sqlalchemy

    with ExitStack() as stack:
        if is_own:
            stack.callback(engine.dispose)
        connection = stack.enter_context(engine.connect())
        partitions = []  # The rows of a partition are read with its parent table.
        if engine.dialect.name == 'postgresql':
            options = {'isolation_level': 'REPEATABLE READ', 'postgresql_readonly': True}
            connection.execution_options(**options)
            query = 'select relname from pg_class where relispartition and pg_table_is_visible(oid)'
            partitions = connection.exec_driver_sql(query).scalars().all()
        elif engine.dialect.name == 'sqlite' and is_own:
            connection.exec_driver_sql('begin')
        inspector = sqlalchemy.inspect(connection)
        names = sorted(set(inspector.get_table_names()).difference(partitions))
        yield {name: _sql_table(connection, inspector, name) for name in names}


def _sql_table(connection: Any, inspector: Any, name: str) -> UnreadTable:
    """Returns a table of a SQLAlchemy connection as an unread one, in the order of its key.

    Values come as the driver has them, since SQLite does not enforce a column's declared type.
    """
    import pandas as pd
    import sqlalchemy as sql

    types = {column['name']: column['type'] for column in inspector.get_columns(name)}
    dates = [column for column, kind in types.items() if isinstance(kind, (sql.Date, sql.DateTime))]
    key = inspector.get_pk_constraint(name)['constrained_columns']
    table = sql.table(name, *map(sql.column, types))

    def read(query: Any) -> Iterator['DataFrame']:
        query = query.execution_options(stream_results=True)
        options = {'chunksize': CHUNK_ROWS, 'dtype_backend': 'numpy_nullable'}
        for part in pd.read_sql_query(query, connection, **options):
            parsed = {str(column): _as_dates(part[column]) for column in dates}
            yield part.rename(columns=str).assign(**parsed)

    foreign_keys = [
        ForeignKey(spec['constrained_columns'], spec['referred_table'], spec['referred_columns'])
        for spec in inspector.get_foreign_keys(name)
        if spec['referred_schema'] in (None, inspector.default_schema_name)
    ]
    size = connection.scalar(sql.select(sql.func.count()).select_from(table))
    head = sql.select(table).limit(SAMPLE_ROWS)
    whole = sql.select(table).order_by(*(table.c[column] for column in key))
    return UnreadTable(size, lambda: pd.concat(read(head)), lambda: read(whole), key, foreign_keys)


def _as_dates(column: Any) -> Any:
    """Parses a column that is declared to hold dates, if its values are in the form of ISO 8601.

    Numbers stay as they are, since no type tells their unit, and so do strings in other forms.
    """
    import pandas as pd

    if column.dtype.kind in 'iufM':
        return column
    try:
        return pd.to_datetime(column, format='ISO8601')
    except ValueError:
        return column
