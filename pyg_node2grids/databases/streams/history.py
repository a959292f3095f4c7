"""Makes columns for some rows, each as of its own time. Each stream is sorted once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ...devices import CPU, CURE, check_memory
from ...graph.dates import SECONDS_PER_DAY
from ...graph.times import ALWAYS, NEVER
from .database import Database
from .expressions import DERIVED, Column, Field, JoinPath, Pair, Stream, Window
from .loops import stream_loops

STATISTICS = (
    'mean',
    'smoothed mean',
    'sum',
    'spread',
    'largest',
    'least',
    'since',
    'first',
)  # As the loops count.
MAX_LOOKUP = 2**24  # With more possible keys, they are searched for.
MAX_FOLLOWED = 64  # Of rows without times, those beyond which an example reads what has times.


class RowsAsOf:
    """Some rows of a table, and the time as of which each is read.

    Args:
        asks: Whether they are examples.
    """

    def __init__(
        self, db: Database, table: str, rows: ndarray, now: ndarray, asks: bool = False
    ) -> None:
        self.db, self.table, self.rows, self.now, self.asks = db, table, rows, now, asks
        self._ends: dict[JoinPath, ndarray] = {(): rows}

    @classmethod
    def examples(cls, db: Database, nodes: ndarray) -> 'RowsAsOf':
        """Returns some rows of the labelled table, each as of the time at which it is asked."""
        return cls(db, db.target, nodes, db.asked[nodes], asks=True)

    def follow(self, path: JoinPath) -> ndarray:
        if path not in self._ends:
            start, before = self.db.end(self.table, path[:-1]), self.follow(path[:-1])
            self._ends[path] = self.db.follow(start, path[-1:], before, self.now, self.asks)
        return self._ends[path]

    def make(self, columns: Iterable[Column]) -> Iterator[tuple[Column, ndarray]]:
        """Each column with its `[n]` values, in no order. NaN is no value."""
        columns = dict.fromkeys(columns)
        pairs = [column for column in columns if isinstance(column, Pair)]
        parts: dict[Column, ndarray] = dict.fromkeys(
            (p for pair in pairs for p in (pair.first, pair.second)), self.now
        )
        by_stream: dict[Stream | None, list] = defaultdict(list)
        for column in columns | parts:
            if not isinstance(column, Pair):
                by_stream[column.stream if isinstance(column, Window) else None].append(column)
        for stream, wanted in by_stream.items():
            made = (
                zip(wanted, map(self.field, wanted), strict=True)
                if stream is None
                else History(self, stream).make(wanted)
            )
            for column, values in made:
                if column in parts:
                    parts[column] = values
                if column in columns:
                    yield column, values
        for pair in pairs:
            yield pair, combined(parts[pair.first], parts[pair.second], pair.sign)

    def field(self, field: Field) -> ndarray:
        db, kind, column = self.db, field.kind, field.column
        if kind in ('hour', 'weekday'):
            hours = self.now // (3600 * db.per_unit)
            return (hours % 24 if kind == 'hour' else (hours // 24 + 3) % 7).astype(float)
        table, rows = db.end(self.table, field.path), self.follow(field.path)
        if kind == 'age':
            time, known = db.timing(table) if column == '' else db.dates(table, column)
            ages = db.ages(self.now, time[rows])
            return ages if column == '' else np.where(known[rows] <= self.now, ages, np.nan)
        if kind == 'label':
            values = db.labels()[rows, int(field.values[0]) if field.values else 0]
            return np.where(db.label_times()[rows] <= self.now, values, np.nan)
        if kind in ('number', 'missing'):
            numbers = db.numbers(table, column)[rows]
            return numbers if kind == 'number' else np.isnan(numbers).astype(float)
        found = db.categories(table, kind, column)
        weights = dict(zip(field.values, field.weights or [1.0] * len(field.values), strict=True))
        of_values = np.array([weights.get(value, 0.0) for value in found.values])
        return (found.matrix @ of_values)[found.codes[rows]]


def combined(first: ndarray, second: ndarray, sign: str) -> ndarray:
    first = first.astype(float)
    return first - second if sign == '-' else first / np.where(second > 0, second, np.nan)


class Owners(NamedTuple):
    """Those of a stream, numbered from 0. -1 is none, or one that no row asks for."""

    of_asking: ndarray
    of_rows: ndarray
    size: int


class History:
    """The rows of a stream that some `asking` rows may read, sorted by their owner and their time.

    Attributes:
        rows: Those rows. A row's `now` is the time at which it became known.
        first, end: For each asking row, where its own begin and end among those.
    """

    def __init__(self, asking: RowsAsOf, stream: Stream) -> None:
        db, self.loops = asking.db, stream_loops()
        self.asking, self.stream, self.db = asking, stream, db
        size = db.size(stream.table)
        check_memory(f'Sorting the {size:,} rows of {stream.table!r}', 64 * size, CPU, CURE)
        is_own = asking.asks and [key.own for key in stream.keys] == [()]
        ends, known = self._ends_and_times(is_own)
        owners = self._owners(ends)
        np.putmask(owners.of_rows, known > asking.now.max(initial=ALWAYS), -1)
        self.ptr, rows = self.loops.sort_rows(owners.of_rows, known, owners.size)
        self.time = known[rows]
        ptr = np.append(self.ptr, 0)  # Owner -1 has no rows.
        self.first = ptr[owners.of_asking]
        self.end = self.loops.find_ends(
            self.time, self.first, ptr[owners.of_asking + (owners.of_asking >= 0)], asking.now
        )
        # A row of the example itself is read by no other, so all beyond it is read as of now.
        self.rows = RowsAsOf(
            db, stream.table, rows, db.asked[ends[0][rows]] if is_own else self.time
        )
        self.is_own = is_own

    def _ends_and_times(self, is_own: bool) -> tuple[list[ndarray], ndarray]:
        """For all rows: where each key leads, and when all along those paths is known."""
        db, stream = self.db, self.stream
        known = np.full(db.size(stream.table), ALWAYS, db.asked.dtype)

        def walk(path: JoinPath, is_end_known: bool) -> ndarray:
            table = stream.table
            rows: Any = slice(None, -1)
            for name in path:  # What takes its time from the example is known with it.
                timing = (
                    db.timing(table, name) if is_own and db.takes_time(table) else db.timing(table)
                )
                np.maximum(known, timing.known[rows], out=known)
                table, rows = db.links[table][name].parent, db.parents(table, name)[rows]
            if is_end_known:
                np.maximum(known, db.timing(table).known[rows], out=known)
            return np.arange(len(known)) if isinstance(rows, slice) else rows

        ends = [walk(key.theirs, key.column != '') for key in stream.keys]
        if not stream.keys:
            walk((), True)
        if (event := stream.event) is not None:
            rows, table = walk(event.path, True), db.end(stream.table, event.path)
            times = db.label_times() if event.column == '' else db.dates(table, event.column).known
            np.maximum(known, times[rows], out=known)
        return ends, known

    def _owners(self, ends: list[ndarray]) -> Owners:
        db, asking, stream = self.db, self.asking, self.stream
        keys = []
        for key, theirs in zip(stream.keys, ends, strict=True):
            own = asking.follow(key.own)
            if key.column != '':
                codes = db.codes(db.end(stream.table, key.theirs), key.column)
                own, theirs = codes[own], codes[theirs]
            keys.append((own, theirs))
        if all(key.column != '' for key in stream.keys):  # Nothing else keeps graphs apart.
            keys.append((db.graphs(asking.table)[asking.rows], db.graphs(stream.table)[:-1]))

        own, theirs = keys[0]
        for more_own, more_theirs in keys[1:]:
            size = max(more_own.max(initial=0), more_theirs.max(initial=0)) + 1
            own = np.where((own < 0) | (more_own < 0), -1, own * size + more_own)
            theirs = np.where((theirs < 0) | (more_theirs < 0), -1, theirs * size + more_theirs)
        size = max(own.max(initial=0), theirs.max(initial=0)) + 1
        if size > max(MAX_LOOKUP, len(theirs)):
            distinct = np.append(np.unique(own[own >= 0]), NEVER)
            found = distinct.searchsorted(own), distinct.searchsorted(theirs)
            own, theirs = (
                np.where(distinct[at] == ids, at, -1)
                for at, ids in zip(found, (own, theirs), strict=True)
            )
            return Owners(own, theirs, len(distinct) - 1)
        is_asked = np.zeros(size + 1, bool)
        is_asked[own], is_asked[-1] = True, False
        places = np.where(is_asked, is_asked.cumsum() - 1, -1)
        return Owners(places[own], places[theirs], int(is_asked.sum()))

    @cached_property
    def is_first(self) -> ndarray:
        """`[m]`: whether a row is the first of its owner."""
        is_first = np.zeros(len(self.time) + 1, bool)
        is_first[self.ptr] = True
        return is_first[:-1]

    @cached_property
    def tie_starts(self) -> ndarray:
        """`[m]`: the first row of the same owner and time."""
        is_new = self.is_first | (np.diff(self.time, prepend=self.time[:1]) != 0)
        return np.maximum.accumulate(np.arange(len(is_new)) * is_new)

    def start(self, span: float | None, latest: int | None) -> ndarray:
        """`[n]`: where the window of each asking row starts."""
        if span is not None:
            length = np.ceil(span * self.db.per_unit) if self.time.dtype.kind == 'i' else span
            moments = self.asking.now - self.time.dtype.type(min(length, NEVER))
            return self.loops.find_ends(self.time, self.first, self.end, moments)
        if latest is None or len(self.time) == 0:
            return self.first
        starts = self.tie_starts[(self.end - latest).clip(min=0)]
        return np.where(self.end - self.first > latest, starts, self.first)

    def values(self, wanted: Sequence[Column]) -> Iterator[tuple[Column, ndarray]]:
        """Each with a value for each of `rows`."""
        derived = [v for v in wanted if isinstance(v, Field) and v.kind in DERIVED]
        for field in derived:
            yield field, self.derived(field)
        yield from self.rows.make(value for value in wanted if value not in derived)

    def derived(self, field: Field) -> ndarray:
        """The sum of what is 'new' counts distinct days or rows."""
        db, time = self.db, self.time
        if field.kind == 'gap':
            gaps = db.ages(time, np.roll(time, 1))
            return np.where(self.is_first | (gaps == 0), np.nan, gaps)
        if field.kind == 'new day':
            days = time // (db.per_unit * SECONDS_PER_DAY)
            return (self.is_first | (days != np.roll(days, 1))).astype(float)
        return self.loops.are_new(self.rows.follow(field.path), self.ptr)

    def make(self, windows: Sequence[Window]) -> Iterator[tuple[Column, ndarray]]:
        """As `RowsAsOf.make`."""
        shapes = list(dict.fromkeys((window.span, window.latest) for window in windows))
        bounds = np.stack([self.first, self.end, *(self.start(*shape) for shape in shapes)])
        by_value: dict[Column, list[Window]] = defaultdict(list)
        for window in windows:
            start = bounds[2 + shapes.index((window.span, window.latest))]
            if isinstance(window.value, Window) and not (self.is_own or self.has_times):
                yield window, self._through(window.value)
            elif window.value is not None:
                by_value[window.value].append(window)
            elif window.statistic == 'count':
                yield window, (self.end - start).astype(float)
            else:
                yield window, self._ages(np.where(self.end > start, start, np.nan))

        for value, values in self.values(list(by_value)):
            group = by_value[value]
            wanted = [
                (STATISTICS.index(w.statistic), 2 + shapes.index((w.span, w.latest))) for w in group
            ]
            typical = 0.0
            if isinstance(value, Field) and value.kind == 'label':
                typical = float(
                    self.db.typical_labels()[int(value.values[0]) if value.values else 0]
                )
            out = np.empty((len(group), len(self.end)))
            self.loops.statistics(
                values.astype(float, copy=False), self.ptr, bounds, np.array(wanted), typical, out
            )
            for window, found in zip(group, out, strict=True):
                yield window, self._ages(found) if window.statistic in ('since', 'first') else found

    @cached_property
    def has_times(self) -> bool:
        db, stream = self.db, self.stream
        paths = [key.theirs[:n] for key in stream.keys for n in range(len(key.theirs))]
        return stream.event is not None or any(
            db.is_timed(db.end(stream.table, p)) for p in [(), *paths]
        )

    def _ages(self, positions: ndarray) -> ndarray:
        times = np.append(self.time, ALWAYS)[np.nan_to_num(positions, nan=-1).astype(np.int64)]
        return self.db.ages(self.asking.now, times)

    def _through(self, inner: Window) -> ndarray:
        """The mean over rows that have no time, so that each is read as of the asking row's."""
        sizes = (self.end - self.first).clip(max=MAX_FOLLOWED)
        asker = np.repeat(np.arange(len(sizes)), sizes)
        at = np.arange(len(asker)) - (sizes.cumsum() - sizes - self.first)[asker]
        rows = RowsAsOf(self.db, self.stream.table, self.rows.rows[at], self.asking.now[asker])
        ((_, values),) = rows.make([inner])
        total = np.bincount(asker, np.nan_to_num(values), len(sizes))
        return combined(total, np.bincount(asker, ~np.isnan(values), len(sizes)), '/')
