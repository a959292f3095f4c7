"""What a column of an example is made from, and its name.

A path is a chain of links from a row to another, by their names. The empty one stays at the row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...files import stored_as

JoinPath = tuple[str, ...]

UNITS = {
    'year': 31_536_000,
    'week': 604_800,
    'day': 86_400,
    'hour': 3600,
    'minute': 60,
    'second': 1,
}
CATEGORIES = ('tokens', 'codes', 'ids')  # Kinds of `Field` that have `values`,
DERIVED = ('gap', 'new day', 'new')  # and kinds that only the rows of a stream have.
MOST_NAMED = 3  # Of the values of a category.


@stored_as('field')
@dataclass(frozen=True)
class Field:
    """A value of the row that `path` leads to.

    Attributes:
        kind: A 'number', or whether it is 'missing'. The 'age' of a date, or without a `column` of
            the row. How many of the `values` it has: as 'tokens' of a string, 'codes' that are
            numbers, or 'ids' of the row. Its 'label', of which `values` are the place and the
            name of an output. The 'hour' or 'weekday' of the
            time at which it is read. In a stream also the 'gap' since the row before, and whether
            it is on a 'new day', or has a 'new' row at the end of `path`.
        weights: What each of the `values` counts, if not 1.
    """

    kind: str
    path: JoinPath = ()
    column: str = ''
    values: tuple[str | float, ...] = ()
    weights: tuple[float, ...] = ()

    def name(self, table: str, are_dates: bool) -> str:
        """`table` is that of the row, or '' for an example's own."""
        row = _dotted(table, *self.path)
        column = _dotted(row, self.column)
        values = [f'{value:g}' if isinstance(value, float) else value for value in self.values]
        if len(values) > MOST_NAMED:
            values[MOST_NAMED:] = [f'{len(values) - MOST_NAMED} more']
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
        }.get(
            self.kind,
            f'{column}{" scored by " if self.weights else "="}{", ".join(map(str, values))}',
        )


@stored_as('key')
@dataclass(frozen=True)
class Key:
    """A row is in a stream if its path `theirs` leads where the asking row's path `own` does.

    With a `column`, the two ends need only have the same value in that.
    """

    own: JoinPath
    theirs: JoinPath
    column: str = ''


@stored_as('stream')
@dataclass(frozen=True)
class Stream:
    """The rows of `table` that match all `keys`. With an `event`, each is known once that is."""

    table: str
    keys: tuple[Key, ...]
    event: Field | None = None

    @property
    def length(self) -> int:
        """The links that it follows, or 2 for each column that it compares."""
        steps = sum(len(key.own) + len(key.theirs) + 2 * bool(key.column) for key in self.keys)
        return steps + (0 if self.event is None else len(self.event.path))

    def where(self) -> str:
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
    """A statistic of a `value` over the latest rows of a stream.

    Attributes:
        statistic: Without a `value`, the 'count' of the rows or the 'age' of the earliest. Else
            'mean', 'smoothed mean' of labels, 'sum', 'spread', 'largest', 'least', or the
            time 'since' the last value above 0 or since the 'first'.
        value: A further `Window` is read as of each row's time.
        span: The length of the window, in seconds or the unit of the times,
        latest: or else its number of rows. Equal times stay together. Without both, it has all.
    """

    stream: Stream
    statistic: str
    value: 'Column | None' = None
    span: float | None = None
    latest: int | None = None

    def name(self, table: str, are_dates: bool) -> str:
        stream, unit = self.stream, 'days' if are_dates else 'time'
        what = stream.table if self.value is None else self.value.name(stream.table, are_dates)
        what = f'({what})' if isinstance(self.value, Window) else what
        lead = {
            'count': 'number of',
            'age': f'{unit} since the {"latest" if self.latest == 1 else "first"} of',
            'since': f'{unit} since the latest',
            'first': f'{unit} since the first',
        }.get(self.statistic, f'{self.statistic} of')
        is_said = self.latest is None or (self.statistic, self.latest) == ('age', 1)
        window = '' if is_said else f', latest {self.latest}'
        if self.span is not None:
            window = f', last {_duration(self.span) if are_dates else f"{self.span:g}"}'
        return f'{lead} {what}{stream.where()}{window}'


@stored_as('pair')
@dataclass(frozen=True)
class Pair:
    """The difference or the ratio of two columns."""

    first: 'Column'
    second: 'Column'
    sign: str  # '-' or '/'.

    def name(self, table: str, are_dates: bool) -> str:
        first, second = (part.name(table, are_dates) for part in (self.first, self.second))
        return f'({first}) {self.sign} ({second})'


Column = Field | Window | Pair


def _dotted(*names: str) -> str:
    return '.'.join(filter(None, names))


def _duration(seconds: float) -> str:
    unit = next((unit for unit, size in UNITS.items() if seconds % size == 0), 'second')
    return unit if seconds == UNITS[unit] else f'{seconds / UNITS[unit]:g} {unit}s'


def parts_of(column: Column, table: str) -> Iterator[tuple[str, Field | Stream]]:
    """Each field and stream that `column` reads, with the table at which its paths start."""
    if isinstance(column, Field):
        yield table, column
    elif isinstance(column, Pair):
        yield from (*parts_of(column.first, table), *parts_of(column.second, table))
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
