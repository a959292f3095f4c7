"""Says what a column of an example is made from, and gives it a name that a user can read.

A column is a `Field`, a `Window` or a `Pair`. Each is an immutable expression, which models store
and `history` computes. A path is a chain of links from one row to another, by their names. The
empty path stays at the row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...files import stored_as
from ...graph.dates import SECONDS_PER_DAY as DAY

JoinPath = tuple[str, ...]

UNITS = {'year': 365 * DAY, 'week': 7 * DAY, 'day': DAY, 'hour': 3600, 'minute': 60, 'second': 1}
CATEGORIES = ('tokens', 'codes', 'ids')  # These kinds of `Field` count some `values`.
DERIVED = ('gap', 'new day', 'new')  # Only the rows of a stream have these kinds of `Field`.
MOST_NAMED = 3  # A name lists at most this many values of a category.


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

    def name(self, table: str, are_dates: bool) -> str:
        """Returns the field's name at a row of `table`, which is '' for the example itself."""
        row = _dotted(table, *self.path)
        column = _dotted(row, self.column)
        values = [f'{value:g}' if isinstance(value, float) else str(value) for value in self.values]
        if len(values) > MOST_NAMED:
            values[MOST_NAMED:] = [f'{len(values) - MOST_NAMED} more']
        if self.kind in CATEGORIES:
            return f'{column}{" scored by " if self.weights else "="}{", ".join(values)}'
        return {
            'number': column,
            'missing': f'{column} is missing',
            'age': f'{"days" if are_dates else "time"} since {column or "the row"}',
            'label': _dotted(row, 'label') + (f'={values[1]}' if values[1:] else ''),
            'gap': f'the gap between {row}',
            'new day': f'days with {row}',
            'new': f'new {row}',
            'hour': 'hour of the day',
            'weekday': 'weekday',
        }[self.kind]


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

    def where(self) -> str:
        """Returns the words that tell the stream's rows, such as ' with the same customer'."""
        parts = []
        for key in self.keys:
            own, theirs = _dotted(*key.own, key.column), _dotted(*key.theirs, key.column)
            is_same = f'.{theirs}'.endswith(f'.{own}') and own != ''
            chain = '' if own == theirs else f' through {theirs.removesuffix(f".{own}")}'
            parts.append(f'the same {own}{chain}' if is_same else f'{theirs}={own or "this"}')
        if (event := self.event) is not None:
            parts.append(f'a known {_dotted(*event.path, event.column or "label")}')
        return f' with {" and ".join(parts)}' if parts else ''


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

    def name(self, table: str, are_dates: bool) -> str:
        """Returns the window's name, such as 'mean of orders.price with the same customer'."""
        stream = self.stream
        unit = 'days' if are_dates else 'time'
        what = stream.table if self.value is None else self.value.name(stream.table, are_dates)
        what = f'({what})' if isinstance(self.value, Window) else what
        lead = {
            'count': 'number of',
            'age': f'{unit} since the {"latest" if self.latest == 1 else "first"} of',
            'since': f'{unit} since the latest',
            'first': f'{unit} since the first',
        }.get(self.statistic, f'{self.statistic} of')
        is_said = self.latest is None or (self.statistic, self.latest) == ('age', 1)
        extent = '' if is_said else f', latest {self.latest}'
        if self.span is not None:
            extent = f', last {_duration(self.span) if are_dates else f"{self.span:g}"}'
        return f'{lead} {what}{stream.where()}{extent}'


@stored_as('pair')
@dataclass(frozen=True)
class Pair:
    """A pair is the difference of two columns, with the `sign` '-', or their ratio, with '/'."""

    first: 'Column'
    second: 'Column'
    sign: str

    def name(self, table: str, are_dates: bool) -> str:
        first, second = (part.name(table, are_dates) for part in (self.first, self.second))
        return f'({first}) {self.sign} ({second})'


Column = Field | Window | Pair


def _dotted(*names: str) -> str:
    return '.'.join(filter(None, names))


def _duration(seconds: float) -> str:
    """Returns `seconds` in the largest unit that divides them, such as 'week' or '4 hours'."""
    unit = next((unit for unit, size in UNITS.items() if seconds % size == 0), 'second')
    return unit if seconds == UNITS[unit] else f'{seconds / UNITS[unit]:g} {unit}s'


def parts_of(column: Column, table: str) -> Iterator[tuple[str, Field | Stream]]:
    """Yields each field and stream that `column` reads, with the table at which its paths start."""
    if isinstance(column, Field):
        yield table, column
    elif isinstance(column, Pair):
        yield from parts_of(column.first, table)
        yield from parts_of(column.second, table)
    else:
        stream = column.stream
        yield table, stream
        for key in stream.keys:
            yield table, Field('codes', key.own, key.column)
            yield stream.table, Field('codes', key.theirs, key.column)
        for inner in filter(None, (stream.event, column.value)):
            yield from parts_of(inner, stream.table)


def fields_of(columns: Sequence[Column], table: str) -> list[tuple[str, Field]]:
    """Returns each field that `columns` read, with the table at which its path starts."""
    parts = (pair for column in columns for pair in parts_of(column, table))
    return [(start, part) for start, part in parts if isinstance(part, Field)]
