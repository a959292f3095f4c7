"""Says what each source of `read_tables` offers: a catalog of tables that are not yet read."""

import importlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from pandas import DataFrame

SAMPLE_ROWS = 256  # A table's size in memory is estimated from this many rows.


class ForeignKey(NamedTuple):
    """A foreign key says that some `columns` hold values of the `referred` columns of `parent`.

    Without any `referred` columns, it refers to the parent's primary key.
    """

    columns: Sequence[str]
    parent: str
    referred: Sequence[str]


class UnreadTable(NamedTuple):
    """An unread table tells its size and its declarations, and reads its rows when it is asked to.

    Attributes:
        size: The number of rows that must be read.
        head: Reads a few rows, from which the table's size in memory is estimated.
        parts: Reads all rows, in one part or more.
        key: The columns of the primary key, if one is declared.
        dates: The columns that are declared to hold dates, whatever their values are.
    """

    size: int
    head: Callable[[], 'DataFrame']
    parts: Callable[[], Iterable['DataFrame']]
    key: Sequence[Hashable] = ()
    foreign_keys: Sequence[ForeignKey] = ()
    dates: Sequence[str] = ()


class Catalog(NamedTuple):
    """A catalog lists the tables and views of a source.

    Attributes:
        tables: For each name, a function that looks the table up. One outside the default schema
            is named 'schema.name'.
        defaults: The names of those that are read unless the user names others.
        schema: The name of the default schema, if the source has schemas.
    """

    tables: Mapping[str, Callable[[], UnreadTable]]
    defaults: Sequence[str]
    schema: str | None = None


def spelt_as_in(names: Iterable[str], name: str) -> str:
    """Returns the one of `names` that `name` means, as SQL ignores case, or else `name` itself."""
    if name in names:
        return name
    return {other.lower(): other for other in names}.get(name.lower(), name)


def require(name: str, extra: str) -> Any:
    """Imports the optional module `name`, or raises an error that names the `extra` to install."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition('.')[0]
        raise ImportError(f"This needs the '{extra}' extra: 'pip install {package}'") from error
