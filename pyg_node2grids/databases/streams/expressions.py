"""Says what a column of an example is made from.

A column is a `Field`, a `Window` or a `Pair`. Each is an immutable expression, which models store
and `history` computes. A path is a chain of links from one row to another, by their names. The
empty path stays at the row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...files import stored_as

JoinPath = tuple[str, ...]

CATEGORIES = ('tokens', 'codes', 'ids')  # These kinds of `Field` count some `values`.
DERIVED = ('gap', 'new day', 'new')  # Only the rows of a stream have these kinds of `Field`.


@stored_as('field')
@dataclass(frozen=True)
class Field:
    """A field is one value of the row that `path` leads to.

    Its `kind` is one of these:

    - 'number' is the number in `column`, and 'missing' is 1 where there is none.
    - 'age' is the time since the date in `column`, or without a `column` since the row itself.
    - 'tokens', 'codes' and 'ids' count how many of the `values` the row has: as tokens of the
      string in `column`, as the number in `column`, or as its id.
    - 'label' is the row's label. With several outputs, `values` holds one's position and its name.
    - 'hour' and 'weekday' are those of the time at which the row is read.
    - 'gap' is the time since the row before it in a stream. 'new day' is 1 for an owner's first row
      of a day, and 'new' for its first row whose `path` leads to a certain row.

    Attributes:
        weights: What each of the `values` counts, if not 1. They make the field a target encoding.
    """

    kind: str
    path: JoinPath = ()
    column: str = ''
    values: tuple[str | float, ...] = ()
    weights: tuple[float, ...] = ()

    @property
    def output(self) -> int:
        """Returns the position of the output that a 'label' reads."""
        return int(self.values[0]) if self.values else 0


@stored_as('key')
@dataclass(frozen=True)
class Key:
    """A key matches a row if its path `theirs` leads where the asking row's path `own` does.

    If there is a `column`, the two ends need only have the same value in that column.
    """

    own: JoinPath
    theirs: JoinPath
    column: str = ''


@stored_as('stream')
@dataclass(frozen=True)
class Stream:
    """A stream holds the rows of `table` that match all `keys`.

    Attributes:
        event: A field of the kind 'age' or 'label'. If there is one, a row enters the stream only
            once that date or that label is known.
    """

    table: str
    keys: tuple[Key, ...]
    event: Field | None = None

    @property
    def is_of_labels(self) -> bool:
        """Whether the rows enter the stream when their labels are known."""
        return self.event is not None and self.event.kind == 'label'

    @property
    def links_to_asker(self) -> bool:
        """Whether the only key starts at the asking row itself, and not at one of its parents."""
        return [key.own for key in self.keys] == [()]

    @property
    def length(self) -> int:
        """Returns the number of links that the stream follows, plus 2 for each compared column."""
        steps = sum(len(key.own) + len(key.theirs) + 2 * bool(key.column) for key in self.keys)
        return steps + (0 if self.event is None else len(self.event.path))


@stored_as('window')
@dataclass(frozen=True)
class Window:
    """A window is a statistic of a `value` over the latest rows of a stream.

    Its extent is a `span` or a number of `latest` rows. Without either, it holds all known rows.

    Attributes:
        statistic: Without a `value`, it is the 'count' of the rows, or the 'age' of the earliest.
            With one, it is the 'mean', 'sum', 'largest' or 'least', the standard deviation
            'spread', a 'smoothed mean' that is shrunk towards the typical label, or the time
            'since' the last value above 0 or since the 'first'.
        value: A field, or for a second hop another `Window`, which is read as of each row's time.
        span: The length of the window, in seconds or the unit of the times.
        latest: The number of its rows. It holds more if they tie, as equal times stay together.
    """

    stream: Stream
    statistic: str
    value: 'Column | None' = None
    span: float | None = None
    latest: int | None = None


@stored_as('pair')
@dataclass(frozen=True)
class Pair:
    """A pair is the difference of two columns, with the `sign` '-', or their ratio, with '/'."""

    first: 'Column'
    second: 'Column'
    sign: str


Column = Field | Window | Pair


def parts_of(column: Column, table: str) -> Iterator[tuple[str, Field | Window]]:
    """Yields each field and window that `column` reads, with the table at which its paths start."""
    if isinstance(column, Field):
        yield table, column
    elif isinstance(column, Pair):
        yield from parts_of(column.first, table)
        yield from parts_of(column.second, table)
    else:
        stream = column.stream
        yield table, column
        for key in stream.keys:
            yield table, Field('codes', key.own, key.column)
            yield stream.table, Field('codes', key.theirs, key.column)
        for inner in filter(None, (stream.event, column.value)):
            yield from parts_of(inner, stream.table)


def fields_of(columns: Sequence[Column], table: str) -> list[tuple[str, Field]]:
    """Returns each field that `columns` read, with the table at which its path starts."""
    parts = (pair for column in columns for pair in parts_of(column, table))
    return [(start, part) for start, part in parts if isinstance(part, Field)]


def windows_of(columns: Sequence[Column], table: str) -> list[tuple[str, Window]]:
    """Returns each window that `columns` read, with the table whose rows ask for it."""
    parts = (pair for column in columns for pair in parts_of(column, table))
    return [(start, part) for start, part in parts if isinstance(part, Window)]
