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

SAMPLE_ROWS, CHUNK_ROWS = 256, 2**15
SQLITE_HEADER, DUCKDB_HEADER = b'SQLite format 3', b'DUCK'


class ForeignKey(NamedTuple):
    columns: Sequence[str]
    parent: str
    referred: Sequence[str]  # Without any, it is the parent's key.


class UnreadTable(NamedTuple):
    """A table that is not read yet.

    Attributes:
        head: Reads a few rows, by which its size in memory is told.
        parts: Reads all rows, in one part or more.
    """

    size: int
    head: Callable[[], 'DataFrame']
    parts: Callable[[], Iterable['DataFrame']]
    key: Sequence[Hashable] = ()
    foreign_keys: Sequence[ForeignKey] = ()


def with_types(table: 'DataFrame') -> 'DataFrame':
    """Numbers are objects where some of them are missing, which keeps large ids exact."""
    import pandas as pd

    for name, column in table.items():
        if column.dtype == object:
            table[name] = pd.array(column.to_numpy())
    return table


def require(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition('.')[0]
        raise ImportError(f"This needs the '{extra}' extra: 'pip install {package}'") from error


def open_tables(source: Any) -> AbstractContextManager[dict[str, UnreadTable]]:
    if isinstance(source, Mapping):
        return nullcontext({name: _of_frame(name, frame) for name, frame in source.items()})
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
    if url.get_backend_name() in ('sqlite', 'duckdb') and url.database not in (
        None,
        '',
        ':memory:',
    ):
        path = url.database.removeprefix('file:') if url.query.get('uri') else url.database
        if not is_engine:
            return _open_path(path)
        if url.query.get('mode') != 'memory':
            Path(path).resolve(strict=True)  # To connect would create it.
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
    path = Path(source).expanduser().resolve(strict=True)
    if path.is_dir():
        entries = [each for each in sorted(path.iterdir()) if each.name[0] not in '._']
        entries = [e for e in entries if e.suffix == '.parquet' or any(e.glob('**/*.parquet'))]
        return nullcontext({e.name.removesuffix('.parquet'): _of_parquet(e) for e in entries})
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


def _header(path: Path) -> bytes:
    """Returns the first bytes of a database's file, which another process reads.

    Under POSIX, a process that closes a file loses all its locks on it. Those of the user's own
    connections would be gone, and a commit could be lost.
    """
    script = 'import sys; sys.stdout.buffer.write(open(sys.argv[1], "rb").read(16))'
    return subprocess.check_output([sys.executable, '-I', '-S', '-c', script, path])


def _of_frame(name: str, frame: Any) -> UnreadTable:
    if is_frame(frame):  # It takes no more memory.
        return UnreadTable(0, frame.head, lambda: [frame])
    pyarrow = require('pyarrow', 'parquet')
    frame = frame.collect() if hasattr(frame, 'collect') else frame
    if not hasattr(frame, '__arrow_c_stream__'):
        raise TypeError(
            f"{name!r} must be a pandas, polars or Arrow frame (got '{type(frame).__name__}')"
        )
    table = frame.to_arrow() if hasattr(frame, 'to_arrow') else pyarrow.table(frame)
    return UnreadTable(
        len(table), lambda: _of_arrow(table[:SAMPLE_ROWS]), lambda: [_of_arrow(table)]
    )


def _of_parquet(path: Path) -> UnreadTable:
    files = require('pyarrow.dataset', 'parquet').dataset(path, partitioning='hive')
    return UnreadTable(
        files.count_rows(),
        lambda: _of_arrow(files.head(SAMPLE_ROWS)),
        lambda: [_of_arrow(files.to_table())],
    )


def _of_arrow(table: Any) -> 'DataFrame':
    return with_types(table.to_pandas(date_as_object=False, integer_object_nulls=True))


@contextmanager
def _open_duckdb(path: Path) -> Iterator[dict[str, UnreadTable]]:
    with require('duckdb', 'duckdb').connect(path, read_only=True) as connection:
        here = 'database_name = current_database() and schema_name = current_schema()'

        def stored(name: str) -> UnreadTable:
            constraints = connection.execute(
                'select constraint_type, constraint_column_names, referenced_table, '
                'referenced_column_names from duckdb_constraints() '
                f'where {here} and table_name = ?',
                [name],
            ).fetchall()
            key = next((row[1] for row in constraints if row[0] == 'PRIMARY KEY'), ())
            foreign_keys = [ForeignKey(*row[1:]) for row in constraints if row[0] == 'FOREIGN KEY']
            table = connection.table('"' + name.replace('"', '""') + '"')
            return UnreadTable(
                len(table), table.limit(SAMPLE_ROWS).df, lambda: [table.df()], key, foreign_keys
            )

        names = connection.execute(
            f'select table_name from duckdb_tables() where {here}'
        ).fetchall()
        yield {name: stored(name) for (name,) in sorted(names)}


@contextmanager
def _open_engine(engine: Any, is_own: bool) -> Iterator[dict[str, UnreadTable]]:
    """All tables are read in one transaction, so no row refers to one that came too late."""
    import sqlalchemy

    with ExitStack() as stack:
        if is_own:
            stack.callback(engine.dispose)
        connection = stack.enter_context(engine.connect())
        partitions = []  # Their rows are those of their parent table.
        if engine.dialect.name == 'postgresql':
            connection.execution_options(
                isolation_level='REPEATABLE READ', postgresql_readonly=True
            )
            query = 'select relname from pg_class where relispartition and pg_table_is_visible(oid)'
            partitions = connection.exec_driver_sql(query).scalars().all()
        elif engine.dialect.name == 'sqlite' and is_own:
            connection.exec_driver_sql('begin')
        inspector = sqlalchemy.inspect(connection)
        names = sorted(set(inspector.get_table_names()).difference(partitions))
        yield {name: _of_sql(connection, inspector, name) for name in names}


def _of_sql(connection: Any, inspector: Any, name: str) -> UnreadTable:
    """Values come as the driver has them, as in SQLite a declared type binds no value."""
    import pandas as pd
    import sqlalchemy as sql

    types = {each['name']: each['type'] for each in inspector.get_columns(name)}
    key = inspector.get_pk_constraint(name)['constrained_columns']
    table = sql.table(name, *map(sql.column, types))
    query = sql.select(table).order_by(*(table.c[column] for column in key))
    dates = [c for c, kind in types.items() if isinstance(kind, (sql.Date, sql.DateTime))]

    def parts(query: Any) -> Iterator['DataFrame']:
        query = query.execution_options(stream_results=True)
        how = {'chunksize': CHUNK_ROWS, 'dtype_backend': 'numpy_nullable'}
        for part in pd.read_sql_query(query, connection, **how):
            yield part.rename(columns=str).assign(**{str(c): _as_dates(part[c]) for c in dates})

    foreign_keys = [
        ForeignKey(each['constrained_columns'], each['referred_table'], each['referred_columns'])
        for each in inspector.get_foreign_keys(name)
        if each['referred_schema'] in (None, inspector.default_schema_name)
    ]
    size = connection.scalar(sql.select(sql.func.count()).select_from(table))
    head = sql.select(table).limit(SAMPLE_ROWS)
    return UnreadTable(
        size, lambda: pd.concat(parts(head)), partial(parts, query), key, foreign_keys
    )


def _as_dates(column: Any) -> Any:
    """Numbers, whose unit no type tells, and strings in other forms stay as they are."""
    import pandas as pd

    if column.dtype.kind in 'iufM':
        return column
    try:
        return pd.to_datetime(column, format='ISO8601')
    except ValueError:
        return column
