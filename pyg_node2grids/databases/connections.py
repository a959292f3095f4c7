"""Tells which kind of source `read_tables` was given, and opens it."""

import os
import sqlite3
import subprocess
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from .arrow import frame_table, parquet_catalog
from .catalog import Catalog, require
from .duck import open_duckdb

SQLITE_HEADER, DUCKDB_HEADER = b'SQLite format 3', b'DUCK'


def open_catalog(source: Any) -> AbstractContextManager[Catalog]:
    """Returns a context that holds `source` open, and gives its catalog."""
    if isinstance(source, Mapping):
        tables = {name: partial(frame_table, frame) for name, frame in source.items()}
        return nullcontext(Catalog(tables, list(tables)))
    if isinstance(source, os.PathLike) or (isinstance(source, str) and '://' not in source):
        return _open_path(source)
    if type(source).__name__ == 'DuckDBPyConnection':
        return open_duckdb(source)

    sqlalchemy = require('sqlalchemy', 'sql')
    from .sql import open_sql

    if not isinstance(source, (str, sqlalchemy.URL, sqlalchemy.Engine)):
        return open_sql(source)
    is_engine = isinstance(source, sqlalchemy.Engine)
    url = sqlalchemy.make_url(getattr(source, 'url', source))
    is_embedded = url.get_backend_name() in ('sqlite', 'duckdb')
    if is_embedded and url.database not in (None, '', ':memory:'):
        path = url.database.removeprefix('file:') if url.query.get('uri') else url.database
        if not is_engine:
            return _open_path(path)
        if url.query.get('mode') != 'memory':
            Path(path).resolve(strict=True)  # Connecting would create a file that is missing.
    try:
        return open_sql(source if is_engine else sqlalchemy.create_engine(url), not is_engine)
    except ImportError as error:
        raise ImportError(
            f"'{url.drivername}' needs the driver '{error.name}': install it, or name another in "
            "the URL, as in 'postgresql+psycopg://'"
        ) from error


def _open_path(source: Any) -> AbstractContextManager[Catalog]:
    """Opens a folder of Parquet files, or a SQLite or DuckDB file, for reading only."""
    path = Path(source).expanduser().resolve(strict=True)
    if path.is_dir():
        return nullcontext(parquet_catalog(path))
    if not os.access(path, os.R_OK):
        raise PermissionError(f"'{source}' cannot be read")
    header = _header(path)
    if header.startswith(SQLITE_HEADER):
        connect = partial(sqlite3.connect, f'{path.as_uri()}?mode=ro', uri=True)
        engine = require('sqlalchemy', 'sql').create_engine('sqlite://', creator=connect)
        from .sql import open_sql

        return open_sql(engine, is_own=True)
    if DUCKDB_HEADER in header:
        return open_duckdb(path)
    raise ValueError(
        f"'{source}' is no SQLite or DuckDB file. For Parquet files, pass their folder. Read CSV "
        "files with 'pandas.read_csv'"
    )


def _header(path: Path) -> bytes:
    """Returns the first bytes of a database's file, which another process reads.

    Under POSIX, a process that closes a file loses all its locks on it. The locks of the user's
    own connections would be gone, and a commit could be lost.
    """
    script = 'import sys; sys.stdout.buffer.write(open(sys.argv[1], "rb").read(16))'
    return subprocess.check_output([sys.executable, '-I', '-S', '-c', script, path])
