"""Gives each column a short name that a user can read, such as 'sum of orders.qty, last week'."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ...graph.dates import SECONDS_PER_DAY as DAY
from .expressions import CATEGORIES, Column, Field, JoinPath, Key, Pair, Stream, Window
from .layout import Links

UNITS = {'year': 365 * DAY, 'week': 7 * DAY, 'day': DAY, 'hour': 3600, 'minute': 60, 'second': 1}
MOST_NAMED = 2  # A name lists at most this many values of a category.


@dataclass(frozen=True)
class Namer:
    """A namer knows the `links` of a database, so it can leave out what goes without saying.

    Attributes:
        target: The labelled table.
    """

    links: Links
    target: str
    are_dates: bool

    def names(self, columns: Sequence[Column]) -> list[str]:
        """Returns a distinct name for each of an example's `columns`."""
        names, seen = [], Counter[str]()
        for column in columns:
            name = self._name(column, self.target, '')
            seen[name] += 1
            names.append(name if seen[name] == 1 else f'{name} ({seen[name]})')
        return names

    def _name(self, column: Column, table: str, row: str) -> str:
        """Returns the name of `column` at a row of `table`, which is called `row`."""
        if isinstance(column, Pair):
            first, second = (self._name(part, table, row) for part in (column.first, column.second))
            return f'({first}) {column.sign} ({second})'
        return (
            self._field(column, row) if isinstance(column, Field) else self._window(column, table)
        )

    def _field(self, field: Field, table: str) -> str:
        row = _dotted(table, *field.path)
        column = _dotted(row, field.column)
        values = [
            f'{value:g}' if isinstance(value, float) else str(value) for value in field.values
        ]
        if len(values) > MOST_NAMED:
            values[MOST_NAMED:] = [f'{len(values) - MOST_NAMED} more']
        if field.kind in CATEGORIES:
            return f'score of {column}' if field.weights else f'{column}={", ".join(values)}'
        label = 'earlier label' if row == self.target else _dotted(row, 'label')
        return {
            'number': column,
            'missing': f'{column} is missing',
            'age': f'{self._unit} since {column or "the row"}',
            'label': label + (f'={values[1]}' if values[1:] else ''),
            'gap': f'the gap between {row}',
            'new day': f'days with {row}',
            'new': f'new {row}',
            'hour': 'hour of the day',
            'weekday': 'weekday',
        }[field.kind]

    def _window(self, window: Window, table: str) -> str:
        stream, value = window.stream, window.value
        what = stream.table if value is None else self._name(value, stream.table, stream.table)
        what = f'({what})' if isinstance(value, Window) else what
        lead = {
            'count': 'number of',
            'age': f'{self._unit} since the {"latest" if window.latest == 1 else "first"} of',
            'since': f'{self._unit} since the latest',
            'first': f'{self._unit} since the first',
        }.get(window.statistic, f'{window.statistic} of')
        is_said = window.latest is None or (window.statistic, window.latest) == ('age', 1)
        extent = '' if is_said else f', latest {window.latest}'
        if window.span is not None:
            extent = f', last {_duration(window.span) if self.are_dates else f"{window.span:g}"}'
        is_of_label = isinstance(value, Field) and value.kind == 'label'
        return f'{lead} {what}{self._where(stream, table, is_of_label)}{extent}'

    def _where(self, stream: Stream, table: str, is_of_label: bool) -> str:
        """Returns the words that tell which rows of `stream` a row of `table` reads."""
        parts = [self._key(key, stream, table) for key in stream.keys]
        if (event := stream.event) is not None and not (is_of_label and stream.is_of_labels):
            parts.append(f'a known {_dotted(*event.path, event.column or "label")}')
        where = f' with {" and ".join(filter(None, parts))}' if any(parts) else ''
        return where if stream.keys else f'{where} overall'

    def _key(self, key: Key, stream: Stream, table: str) -> str:
        """Returns the words for `key`, or '' if it plainly leads to the row's own entity."""
        own, theirs = _dotted(*key.own, key.column), _dotted(*key.theirs, key.column)
        is_plain = self._is_only_way(stream.table, key.theirs)
        is_own = not key.own or (
            table == self.target and key.own == tuple(self.links[table]) and len(key.own) == 1
        )
        if is_own and not key.column:
            return '' if is_plain else f'this {theirs}'
        last = (*key.own, key.column)[-1] or key.own[-1]
        if (is_plain and self._is_only_way(table, key.own)) or (key.column and own == theirs):
            return f'the same {last}'
        return f'the same {own}' if f'.{theirs}'.endswith(f'.{own}') else f'{theirs}={own}'

    def _is_only_way(self, table: str, path: JoinPath) -> bool:
        """Whether no other path as short as `path` leads from `table` to the same table."""
        end, level, reached = table, [table], [table]
        for name in path:
            end = self.links[end][name].parent
            level = [link.parent for each in level for link in self.links[each].values()]
            reached += level
        return reached.count(end) == 1

    @property
    def _unit(self) -> str:
        return 'days' if self.are_dates else 'time'


def _dotted(*names: str) -> str:
    return '.'.join(filter(None, names))


def _duration(seconds: float) -> str:
    """Returns `seconds` in the largest unit that divides them, such as 'week' or '4 hours'."""
    unit = next((unit for unit, size in UNITS.items() if seconds % size == 0), 'second')
    return unit if seconds == UNITS[unit] else f'{seconds / UNITS[unit]:g} {unit}s'
