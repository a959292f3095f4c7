"""Offers frames and Parquet files as tables, which Arrow converts to pandas."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checks import is_frame
from ..tables.values import with_dtypes
from .catalog import SAMPLE_ROWS, Catalog, UnreadTable, require

if TYPE_CHECKING:
    from pandas import DataFrame

PARQUET = re.compile(r'\.(parquet|parq|pq)(\.(gzip|gz|snappy|zstd|zst|lz4|brotli|br))?$', re.I)
# These formats keep the files of deleted rows, and only their log tells which files count.
LOGS = {'Delta': '_delta_log', 'Iceberg': 'metadata/*.metadata.json', 'Hudi': '.hoodie'}


def frame_table(frame: Any) -> UnreadTable:
    """Returns a pandas, polars or Arrow frame as an unread table."""
    if is_frame(frame):  # A pandas frame takes no more memory, so it has no rows to read.
        return UnreadTable(0, frame.head, lambda: [frame])
    pyarrow = require('pyarrow', 'parquet')
    frame = frame.collect() if hasattr(frame, 'collect') else frame
    if not hasattr(frame, '__arrow_c_stream__'):
        raise TypeError(f"Expected a pandas, polars or Arrow frame (got '{type(frame).__name__}')")
    table = frame.to_arrow() if hasattr(frame, 'to_arrow') else pyarrow.table(frame)
    head = partial(_from_arrow, table[:SAMPLE_ROWS])
    return UnreadTable(len(table), head, lambda: [_from_arrow(table)])


def parquet_catalog(folder: Path) -> Catalog:
    """Lists a table for each Parquet file in `folder`, and for each subfolder that has some."""
    _check_for_logs(folder)
    tables: dict[str, Callable[[], UnreadTable]] = {}
    for path in sorted(folder.iterdir()):
        has_parquet = any(PARQUET.search(part.name) for part in (path, *path.rglob('*')))
        if has_parquet and path.name[0] not in '._':
            name = PARQUET.sub('', path.name)
            tables[path.name if name in tables else name] = partial(_parquet_table, path)
    return Catalog(tables, list(tables))


def _check_for_logs(folder: Path) -> None:
    """Refuses a table of a format whose Parquet files hold more than its rows."""
    for name, pattern in LOGS.items():
        if any(folder.glob(pattern)):
            raise ValueError(
                f"'{folder}' is a table of {name}, whose files also hold deleted rows. Read it "
                f"with {name}'s own library, and pass the frame"
            )


def _parquet_table(path: Path) -> UnreadTable:
    """Returns a Parquet file, or a folder of them with Hive's partitions, as an unread table.

    It has the columns of all its files, where Arrow would take those of the first.
    """
    pyarrow, datasets = require('pyarrow', 'parquet'), require('pyarrow.dataset', 'parquet')
    _check_for_logs(path)
    files = datasets.dataset(path, partitioning='hive')
    parts = [fragment.physical_schema for fragment in files.get_fragments()]
    for column in files.schema.names:
        if column not in parts[0].names:  # The names of the folders hold its values.
            has_zeros = re.search(rf'/{re.escape(column)}=0\d', '\n'.join(files.files))
            kind = pyarrow.string() if has_zeros else files.schema.field(column).type
            parts.append(pyarrow.schema({column: kind}))
    schema = pyarrow.unify_schemas(parts, promote_options='permissive')
    files = datasets.dataset(path, schema, partitioning='hive')
    return UnreadTable(
        size=files.count_rows(),
        head=lambda: _from_arrow(files.head(SAMPLE_ROWS)),
        parts=lambda: [_from_arrow(files.to_table())],
    )


def _from_arrow(table: Any) -> 'DataFrame':
    return with_dtypes(table.to_pandas(date_as_object=False, integer_object_nulls=True))
