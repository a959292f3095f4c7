"""From a database, a folder or other libraries' frames to pandas, with the declared keys."""

import importlib
import os
import sqlite3
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tqdm.auto import tqdm

from ..checks import is_frame
from ..devices import CPU, check_memory
from .frames import check_index, check_table, rows_of

if TYPE_CHECKING:
    from pandas import DataFrame

SAMPLE_ROWS, CHUNK_ROWS = 256, 2**15
PROGRESS_DELAY = 2  # Seconds. A quicker read shows no bar.
COPIES = 2  # A table stands in memory in parts, and once more as they are joined.
SQLITE_HEADER, DUCKDB_HEADER = b'SQLite format 3', b'DUCK'
Links = dict[str, dict[Hashable, str]]


class ForeignKey(NamedTuple):
    columns: Sequence[str]
    parent: str
    referred: Sequence[str]  # Without any, it is the parent's key.


class Stored(NamedTuple):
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


def read_tables(
    source: Any, *, keys: Mapping[str, Any] | None = None
) -> tuple[dict[str, 'DataFrame'], Links]:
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
    _module('pandas', 'pandas')
    keys = {} if keys is None else keys
    if not isinstance(keys, Mapping):
        raise TypeError("'keys' must be like {'users': 'id'}")
    with _open(source) as stored:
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
    links: Links = {}
    for name, key in references:
        links.setdefault(name, {})[_link(tables, name, key)] = key.parent
    return tables, links


def _check_sizes(stored: dict[str, Stored]) -> None:
    total = 0
    for name, table in stored.items():
        head = table.head()
        size = int(head.memory_usage(deep=True).sum()) * table.size // max(len(head), 1)
        what = f'With those before it, the table {name!r} of {table.size:,} rows'
        cure = 'Select fewer rows or columns yourself, and pass the frames.'
        check_memory(what, total + COPIES * size, CPU, cure)
        total += size


def _read(stored: dict[str, Stored]) -> dict[str, 'DataFrame']:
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
                parts[0] if len(parts) == 1 else _typed(pd.concat(parts, ignore_index=True))
            )
    return tables


def _typed(table: 'DataFrame') -> 'DataFrame':
    """Numbers are objects where some of them are missing, which keeps large ids exact."""
    import pandas as pd

    for name, column in table.items():
        if column.dtype == object:
            table[name] = pd.array(column.to_numpy())
    return table


def _references(
    stored: dict[str, Stored], tables: dict[str, 'DataFrame']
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


def _module(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition('.')[0]
        raise ImportError(f"This needs the '{extra}' extra: 'pip install {package}'") from error


def _open(source: Any) -> AbstractContextManager[dict[str, Stored]]:
    if isinstance(source, Mapping):
        return nullcontext({name: _of_frame(name, frame) for name, frame in source.items()})
    if isinstance(source, os.PathLike) or (isinstance(source, str) and '://' not in source):
        return _open_path(source)

    sqlalchemy = _module('sqlalchemy', 'sql')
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


def _open_path(source: Any) -> AbstractContextManager[dict[str, Stored]]:
    path = Path(source).expanduser().resolve(strict=True)
    if path.is_dir():
        entries = [each for each in sorted(path.iterdir()) if each.name[0] not in '._']
        entries = [e for e in entries if e.suffix == '.parquet' or any(e.glob('**/*.parquet'))]
        return nullcontext({e.name.removesuffix('.parquet'): _of_parquet(e) for e in entries})
    with path.open('rb') as file:
        header = file.read(len(SQLITE_HEADER))
    if header == SQLITE_HEADER:
        connect = partial(sqlite3.connect, f'{path.as_uri()}?mode=ro', uri=True)
        engine = _module('sqlalchemy', 'sql').create_engine('sqlite://', creator=connect)
        return _open_engine(engine, is_own=True)
    if DUCKDB_HEADER in header:
        return _open_duckdb(path)
    raise ValueError(
        f"'{source}' is no SQLite or DuckDB file. For Parquet files, pass their folder. Read CSV "
        "files with 'pandas.read_csv'"
    )


def _of_frame(name: str, frame: Any) -> Stored:
    if is_frame(frame):  # It takes no more memory.
        return Stored(0, frame.head, lambda: [frame])
    pyarrow = _module('pyarrow', 'parquet')
    frame = frame.collect() if hasattr(frame, 'collect') else frame
    if not hasattr(frame, '__arrow_c_stream__'):
        raise TypeError(
            f"{name!r} must be a pandas, polars or Arrow frame (got '{type(frame).__name__}')"
        )
    table = frame.to_arrow() if hasattr(frame, 'to_arrow') else pyarrow.table(frame)
    return Stored(len(table), lambda: _of_arrow(table[:SAMPLE_ROWS]), lambda: [_of_arrow(table)])


def _of_parquet(path: Path) -> Stored:
    files = _module('pyarrow.dataset', 'parquet').dataset(path, partitioning='hive')
    return Stored(
        files.count_rows(),
        lambda: _of_arrow(files.head(SAMPLE_ROWS)),
        lambda: [_of_arrow(files.to_table())],
    )


def _of_arrow(table: Any) -> 'DataFrame':
    return _typed(table.to_pandas(date_as_object=False, integer_object_nulls=True))


@contextmanager
def _open_duckdb(path: Path) -> Iterator[dict[str, Stored]]:
    with _module('duckdb', 'duckdb').connect(path, read_only=True) as connection:
        here = 'database_name = current_database() and schema_name = current_schema()'

        def stored(name: str) -> Stored:
            constraints = connection.execute(
                'select constraint_type, constraint_column_names, referenced_table, '
                'referenced_column_names from duckdb_constraints() '
                f'where {here} and table_name = ?',
                [name],
            ).fetchall()
            key = next((row[1] for row in constraints if row[0] == 'PRIMARY KEY'), ())
            foreign_keys = [ForeignKey(*row[1:]) for row in constraints if row[0] == 'FOREIGN KEY']
            table = connection.table('"' + name.replace('"', '""') + '"')
            return Stored(
                len(table), table.limit(SAMPLE_ROWS).df, lambda: [table.df()], key, foreign_keys
            )

        names = connection.execute(
            f'select table_name from duckdb_tables() where {here}'
        ).fetchall()
        yield {name: stored(name) for (name,) in sorted(names)}


@contextmanager
def _open_engine(engine: Any, is_own: bool) -> Iterator[dict[str, Stored]]:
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


def _of_sql(connection: Any, inspector: Any, name: str) -> Stored:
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
    return Stored(size, lambda: pd.concat(parts(head)), partial(parts, query), key, foreign_keys)


def _as_dates(column: Any) -> Any:
    """Numbers, whose unit no type tells, and strings in other forms stay as they are."""
    import pandas as pd

    if column.dtype.kind in 'iufM':
        return column
    try:
        return pd.to_datetime(column, format='ISO8601')
    except ValueError:
        return column
