"""Computes columns for some rows, each as of its own time. Each stream is sorted only once.

In the shapes, `n` counts the rows that ask, and `m` the rows of a stream that they may read.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy import ndarray

from ...devices import CPU, CURE, check_memory
from ...graph.times import ALWAYS, NEVER
from .database import Database
from .expressions import DERIVED, Column, Field, JoinPath, Pair, Stream, Window
from .loops import stream_loops

# The compiled loops number the statistics in this order.
STATISTICS = ('mean', 'smoothed mean', 'sum', 'spread', 'largest', 'least', 'since', 'first')
MAX_LOOKUP = 2**24  # With more possible keys, a binary search replaces the lookup table.
MAX_FOLLOWED = 64  # A second hop follows at most this many rows without times, for each example.


class RowsAsOf:
    """A `RowsAsOf` holds `[n]` `rows` of a `table`, and reads each as of its own time `now`.

    Args:
        are_examples: Whether the rows are examples, and not the rows of a stream.
    """

    def __init__(
        self, db: Database, table: str, rows: ndarray, now: ndarray, are_examples: bool = False
    ) -> None:
        self.db, self.table, self.rows, self.now = db, table, rows, now
        self.are_examples = are_examples
        self._joined: dict[JoinPath, ndarray] = {(): rows}

    @classmethod
    def examples(cls, db: Database, nodes: ndarray) -> 'RowsAsOf':
        """Returns some rows of the labelled table, each as of the time at which it is asked."""
        return cls(db, db.target, nodes, db.asked[nodes], are_examples=True)

    def take(self, index: ndarray | slice) -> 'RowsAsOf':
        """Returns some of the rows, with their times."""
        return RowsAsOf(self.db, self.table, self.rows[index], self.now[index], self.are_examples)

    def follow(self, path: JoinPath) -> ndarray:
        """Returns the `[n]` rows that `path` leads to, with -1 where none is known yet.

        An example also reads a joined row of exactly its own time, unless that is another example.
        """
        if path not in self._joined:
            db = self.db
            *_, child, table = db.tables_along(self.table, path)
            rows = db.parents(child, path[-1])[self.follow(path[:-1])]
            if db.is_timed(table) or (table == db.target and db.graph.origin is not None):
                time, known = db.timing(table)
                readable_from = time if self.are_examples and table != db.target else known
                rows = np.where(readable_from[rows] <= self.now, rows, -1)
            self._joined[path] = rows
        return self._joined[path]

    def make(self, columns: Iterable[Column]) -> Iterator[tuple[Column, ndarray]]:
        """Yields each of `columns` with its `[n]` values, in which NaN is no value.

        They come stream by stream, and not in the given order.
        """
        wanted = dict.fromkeys(columns)
        pairs = [column for column in wanted if isinstance(column, Pair)]
        operands = dict.fromkeys(part for pair in pairs for part in (pair.first, pair.second))
        held = {}
        for column, values in self._fields_and_windows(wanted | operands):
            if column in operands:
                held[column] = values
            if column in wanted:
                yield column, values
        for pair in pairs:
            yield pair, combine(held[pair.first], held[pair.second], pair.sign)

    def _fields_and_windows(self, columns: Iterable[Column]) -> Iterator[tuple[Column, ndarray]]:
        """Yields those `columns` that are no pairs. Only one stream is in memory at a time."""
        by_stream: dict[Stream | None, list] = defaultdict(list)
        for column in columns:
            if not isinstance(column, Pair):
                by_stream[column.stream if isinstance(column, Window) else None].append(column)
        for stream, group in by_stream.items():
            if stream is None:
                yield from ((field, self._field(field)) for field in group)
            else:
                yield from History(self, stream).make(group)

    def _field(self, field: Field) -> ndarray:
        """Returns the `[n]` values of a field that is not `DERIVED`."""
        db, kind, column = self.db, field.kind, field.column
        if kind in ('hour', 'weekday'):
            hours = db.on_the_clock(self.now) // (3600 * db.per_unit)
            # Monday is 0, and the first day of 1970 was a Thursday.
            return (hours % 24 if kind == 'hour' else (hours // 24 + 3) % 7).astype(float)
        table, rows = db.end(self.table, field.path), self.follow(field.path)
        if kind == 'age' and column == '':
            return db.ages(self.now, db.timing(table).time[rows])
        if kind == 'age':
            time, known = db.date_timing(table, column)
            return np.where(known[rows] <= self.now, db.ages(self.now, time[rows]), np.nan)
        if kind == 'label':
            labels = db.labels()[rows, field.output]
            return np.where(db.label_times()[rows] <= self.now, labels, np.nan)
        if kind in ('number', 'missing'):
            numbers = db.numbers(table, column)[rows]
            return numbers if kind == 'number' else np.isnan(numbers).astype(float)
        categories = db.categories(table, kind, column)
        weight_of = dict(zip(field.values, field.weights or [1.0] * len(field.values), strict=True))
        weights = np.array([weight_of.get(value, 0.0) for value in categories.values])
        return (categories.matrix @ weights)[categories.codes[rows]]


def combine(first: ndarray, second: ndarray, sign: str) -> ndarray:
    """Returns the difference or the ratio of two columns. Only a positive number may divide."""
    first = first.astype(float)
    return first - second if sign == '-' else first / np.where(second > 0, second, np.nan)


class History:
    """A history holds the rows of a `stream` that some `asking` rows may read, in CSR form.

    The rows are grouped by their owner and sorted by time, so each window is a range of them.

    Attributes:
        is_own: Whether the rows link to the asking examples themselves, as an order's items do.
        ptr: The `[owners + 1]` position at which each owner's rows start.
        time: The `[m]` time at which each row became known.
        rows: The `[m]` rows, each as of that time.
        first: The `[n]` position of the first row of each asking row's owner.
        end: The `[n]` position after the last row that each asking row may read.
    """

    def __init__(self, asking: RowsAsOf, stream: Stream) -> None:
        db = asking.db
        self.asking, self.stream, self.db = asking, stream, db
        self.loops = stream_loops()
        size = db.size(stream.table)
        check_memory(f'Sorting the {size:,} rows of {stream.table!r}', 64 * size, CPU, CURE)
        self.is_own = asking.are_examples and stream.links_to_asker
        ends, known = self._ends_and_times()
        asking_owners, row_owners, num_owners = _number_owners(*self._keys(ends))
        np.putmask(row_owners, known > asking.now.max(initial=ALWAYS), -1)  # These are never read.
        self.ptr, rows = self.loops.sort_rows(row_owners, known, num_owners)
        self.time = known[rows]
        self.first, last = owner_ranges(self.ptr, asking_owners)
        self.end = self.loops.find_ends(self.time, self.first, last, asking.now)
        # Only one example reads its own rows, so all beyond them is read as of that example's time.
        now = db.asked[ends[0][rows]] if self.is_own else self.time
        self.rows = RowsAsOf(db, stream.table, rows, now)

    def _ends_and_times(self) -> tuple[list[ndarray], ndarray]:
        """Returns where each key's path leads from every row of the table, and when each is known.

        A row is known once all rows along those paths are, and its stream's `event` too.
        """
        db, stream = self.db, self.stream
        known = np.full(db.size(stream.table), ALWAYS, db.asked.dtype)

        def walk(path: JoinPath, waits_for_end: bool) -> ndarray:
            """Returns the rows that `path` leads to, and delays `known` by each row on the way."""
            table = stream.table
            rows: Any = slice(None, -1)  # A slice of all rows saves a copy.
            for name in path:
                # A row that inherits its time from the example is known together with it.
                skips_link = self.is_own and db.inherits_time(table)
                timing = db.timing(table, name) if skips_link else db.timing(table)
                np.maximum(known, timing.known[rows], out=known)
                rows = db.parents(table, name)[rows]
                table = db.links[table][name].parent
            if waits_for_end:
                np.maximum(known, db.timing(table).known[rows], out=known)
            return rows if path else np.arange(len(known))

        ends = [walk(key.theirs, waits_for_end=key.column != '') for key in stream.keys]
        if not stream.keys:
            walk((), waits_for_end=True)
        if db.rules.time_links is not None and db.is_timed(stream.table):
            # A row whose parent is gone has no time, and may be of any.
            np.putmask(known, db.timing(stream.table).time[:-1] == ALWAYS, NEVER)
        if (event := stream.event) is not None:
            rows = walk(event.path, waits_for_end=True)
            if stream.is_of_labels:
                event_times = db.label_times()
            else:
                event_times = db.date_timing(db.end(stream.table, event.path), event.column).known
            np.maximum(known, event_times[rows], out=known)
        return ends, known

    def _keys(self, ends: list[ndarray]) -> tuple[ndarray, ndarray]:
        """Returns one integer for each asking row, and one for each row of the stream's table.

        Two rows have the same integer if they match in all keys. A row that lacks a key has -1.
        """
        db, asking, stream = self.db, self.asking, self.stream
        keys = []
        for key, theirs in zip(stream.keys, ends, strict=True):
            own = asking.follow(key.own)
            if key.column != '':
                codes = db.codes(db.end(stream.table, key.theirs), key.column)
                own, theirs = codes[own], codes[theirs]
            keys.append((own, theirs))
        if all(key.column != '' for key in stream.keys):  # Only a link would keep graphs apart.
            keys.append((db.graph_ids(asking.table)[asking.rows], db.graph_ids(stream.table)[:-1]))

        own, theirs = keys[0]
        for next_own, next_theirs in keys[1:]:
            radix = max(next_own.max(initial=0), next_theirs.max(initial=0)) + 1
            own = np.where((own < 0) | (next_own < 0), -1, own * radix + next_own)
            theirs = np.where((theirs < 0) | (next_theirs < 0), -1, theirs * radix + next_theirs)
        return own, theirs

    @cached_property
    def has_times(self) -> bool:
        """Whether the rows become known over time, and have not all been there always."""
        db, stream = self.db, self.stream
        tables = [stream.table]
        for key in stream.keys:
            tables += db.tables_along(stream.table, key.theirs[:-1])
        return stream.event is not None or any(map(db.is_timed, tables))

    @cached_property
    def is_first(self) -> ndarray:
        """Returns the `[m]` mask of the rows that are the first of their owner."""
        is_first = np.zeros(len(self.time) + 1, bool)
        is_first[self.ptr] = True
        return is_first[:-1]

    @cached_property
    def tie_starts(self) -> ndarray:
        """Returns the `[m]` position of the first row that has the same owner and the same time."""
        is_new = self.is_first | (np.diff(self.time, prepend=self.time[:1]) != 0)
        return np.maximum.accumulate(np.arange(len(is_new)) * is_new)

    def start(self, span: float | None, latest: int | None) -> ndarray:
        """Returns the `[n]` position at which each window starts. See `Window` for its extent."""
        if span is not None:
            length = np.ceil(span * self.db.per_unit) if self.time.dtype.kind == 'i' else span
            moments = self.asking.now - self.time.dtype.type(min(length, NEVER))
            return self.loops.find_ends(self.time, self.first, self.end, moments)
        if latest is None or len(self.time) == 0:
            return self.first
        starts = self.tie_starts[(self.end - latest).clip(min=0)]
        return np.where(self.end - self.first > latest, starts, self.first)

    def values(self, columns: list[Column], stride: int = 1) -> Iterator[tuple[Column, ndarray]]:
        """Yields each of `columns` with its values at every `stride`-th row of the stream."""
        rows = self.rows if stride == 1 else self.rows.take(np.s_[::stride])
        others = []
        for column in columns:
            if isinstance(column, Field) and column.kind in DERIVED:
                yield column, self._derived(column)[::stride]
            else:
                others.append(column)
        yield from rows.make(others)

    def _derived(self, field: Field) -> ndarray:
        """Returns the `[m]` values of a field that compares a row with its owner's earlier ones.

        The sum of 'new day' counts distinct days, and that of 'new' counts distinct parents.
        """
        if field.kind == 'gap':
            gaps = self.db.ages(self.time, np.roll(self.time, 1))
            return np.where(self.is_first | (gaps == 0), np.nan, gaps)
        if field.kind == 'new day':
            days = self.db.on_the_clock(self.time) // self.db.per_age
            return (self.is_first | (days != np.roll(days, 1))).astype(float)
        return self.loops.are_new(self.rows.follow(field.path), self.ptr)

    def make(self, windows: Sequence[Window]) -> Iterator[tuple[Column, ndarray]]:
        """Yields each of the stream's `windows` with its `[n]` values, in which NaN is none."""
        extents = list(dict.fromkeys((window.span, window.latest) for window in windows))
        bounds = np.stack([self.first, self.end, *(self.start(*extent) for extent in extents)])
        by_value: dict[Column, list[tuple[Window, int]]] = defaultdict(list)
        for window in windows:
            row = 2 + extents.index((window.span, window.latest))  # This indexes `bounds`.
            if isinstance(window.value, Window) and not (self.is_own or self.has_times):
                yield window, self._mean_as_of_now(window.value)
            elif window.value is not None:
                by_value[window.value].append((window, row))
            elif window.statistic == 'count':
                yield window, (self.end - bounds[row]).astype(float)
            else:
                yield window, self._ages(np.where(self.end > bounds[row], bounds[row], np.nan))

        # One pass over a value serves all of its windows.
        for value, values in self.values(list(by_value)):
            group = by_value[value]
            wanted = np.array([(STATISTICS.index(window.statistic), row) for window, row in group])
            typical = 0.0
            if isinstance(value, Field) and value.kind == 'label':
                typical = float(self.db.typical_labels()[value.output])
            values = values.astype(float, copy=False)
            out = np.empty((len(group), len(self.end)))
            self.loops.statistics(values, self.ptr, bounds, wanted, typical, out)
            for (window, _), result in zip(group, out, strict=True):
                are_positions = window.statistic in ('since', 'first')
                yield window, self._ages(result) if are_positions else result

    def _ages(self, positions: ndarray) -> ndarray:
        """Returns the age of the row at each of the `[n]` `positions`, in which NaN is no row."""
        positions = np.nan_to_num(positions, nan=-1).astype(np.int64)
        return self.db.ages(self.asking.now, np.append(self.time, ALWAYS)[positions])

    def _mean_as_of_now(self, inner: Window) -> ndarray:
        """Returns the `[n]` mean of `inner` over rows that have no time.

        Each row is read as of the asking row's time, so it is computed anew for each that asks.
        """
        sizes = (self.end - self.first).clip(max=MAX_FOLLOWED)
        asker = np.repeat(np.arange(len(sizes)), sizes)
        positions = np.arange(len(asker)) - (sizes.cumsum() - sizes - self.first)[asker]
        now = self.asking.now[asker]
        rows = RowsAsOf(self.db, self.stream.table, self.rows.rows[positions], now)
        ((_, values),) = rows.make([inner])
        total = np.bincount(asker, np.nan_to_num(values), len(sizes))
        return combine(total, np.bincount(asker, ~np.isnan(values), len(sizes)), '/')


def owner_ranges(ptr: ndarray, owners: ndarray) -> tuple[ndarray, ndarray]:
    """Returns where the rows of each of `owners` start and end in CSR form. Owner -1 has none."""
    return np.append(ptr[:-1], 0)[owners], np.append(ptr[1:], 0)[owners]


def _number_owners(own: ndarray, theirs: ndarray) -> tuple[ndarray, ndarray, int]:
    """Numbers the distinct keys in `own` from 0, as the owners of a stream.

    Returns:
        The owner of each of `own`, the owner of each of `theirs`, and the number of owners. A key
        that is -1, or that is not in `own`, gets the owner -1.
    """
    size = max(own.max(initial=0), theirs.max(initial=0)) + 1
    if size > max(MAX_LOOKUP, len(theirs)):
        distinct = np.append(np.unique(own[own >= 0]), NEVER)  # `NEVER` is larger than any key.
        return _search(distinct, own), _search(distinct, theirs), len(distinct) - 1
    is_asked = np.zeros(size + 1, bool)
    is_asked[own] = True
    is_asked[-1] = False
    owners = np.where(is_asked, is_asked.cumsum() - 1, -1)
    return owners[own], owners[theirs], int(is_asked.sum())


def _search(distinct: ndarray, keys: ndarray) -> ndarray:
    """Returns the position of each of `keys` among the sorted `distinct` ones, or -1."""
    positions = distinct.searchsorted(keys)
    return np.where(distinct[positions] == keys, positions, -1)
