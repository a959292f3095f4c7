"""What may be wrong with a database's times, in training and beside what training had."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from ...checks import warn
from ...files import stored_as
from ...graph.splitting import gap_of
from ...graph.times import ALWAYS, NEVER, UNIX, are_units_apart, mixed_zones
from .database import Database
from .expressions import Column, Field, Stream, parts_of

SAMPLE_ROWS = 2**12
MIN_TIES = 5  # Fewer may be chance.
LABELS = None  # In place of a table's name.


def check_columns(db: Database) -> None:
    """Each column that tells a time must be comparable with the times, or it could leak."""
    db.times.check()
    times = db.asked[db.asked > ALWAYS] / db.per_unit
    for table, schema in db.rules.schemas.items():
        for column in db.date_columns(table):
            if db.times.per_second is None:
                raise ValueError(
                    f'The column {column!r} of {table!r} holds dates, but the times are numbers, '
                    'so it cannot be told which lie in the future. Give the times as dates, or '
                    'drop the column'
                )
            dates = db.graph.of_type(table).dates(column)[0]
            if dates.is_zoned != db.times.is_zoned and not np.isnan(dates.days).all():
                names = ['the times', f'{table}.{column}']
                raise ValueError(mixed_zones(*(names[::-1] if dates.is_zoned else names)))
        if len(times) == 0 or times.min() < UNIX or not schema.names:
            continue
        reach = 0.2 * times.max()
        least, most = max(times.min() - reach, UNIX), times.max() + reach
        for column in schema.values():
            values = db.numbers(table, column)
            values = values[:: len(values) // SAMPLE_ROWS + 1]
            values = values[values > 0]
            if len(np.unique(values)) > 10 and least < values.min() and values.max() < most:
                raise ValueError(
                    f'The column {column!r} of {table!r} seems to hold times as numbers, and later '
                    "ones would leak. Convert it and the times with 'to_datetime', or drop it"
                )


def check_delay(db: Database) -> None:
    if db.delay is None:
        return
    gap = gap_of(db.graph)
    if db.times.length('label_delay', db.delay) < db.times.length('gap', gap or 0):
        raise ValueError(
            f"'label_delay' is {db.delay}, but the split's 'gap' says that a label takes {gap} to "
            'be known. Pass a delay at least as long'
        )


def check_cutoff(db: Database, streams: Sequence[Stream]) -> None:
    """Asks for `include_cutoff` if most rows of a table lie exactly at their entities' examples."""
    for stream in streams:
        table, key = stream.table, stream.keys[0]
        stamps = db.own_stamps(table)
        if len(stream.keys) > 1 or stream.event or table == db.target or not db.is_timed(table):
            continue
        if (not key.own and stamps is None) or db.target in (
            db.end(table, key.theirs[:n]) for n in range(1, len(key.theirs) + 1) if stamps is None
        ):
            continue
        rows = np.arange(0, db.size(table), db.size(table) // SAMPLE_ROWS + 1)
        time, known = (each[rows] for each in db.timing(table))
        is_tied = np.isin(time, db.asked) & (known > time)
        if is_tied.sum() <= max(len(rows) / 2, MIN_TIES):
            continue
        never = np.full(1, NEVER - 1, time.dtype)
        examples = np.flatnonzero(np.isin(db.asked, time))
        asked = set(
            zip(
                db.follow(db.target, key.own, examples, never, True),
                db.asked[examples],
                strict=True,
            )
        )
        pairs = zip(db.follow(table, key.theirs, rows, never, True), time, strict=True)
        if np.mean(is_tied & [pair in asked and pair[0] >= 0 for pair in pairs]) > 0.5:
            raise ValueError(
                f'Most rows of {table!r} have exactly the time of an example of their entity. Pass '
                'include_cutoff=True if they are known by then, or False if they may tell its label'
            )


def check_some_history(db: Database, read: Sequence[Stream], empty: Sequence[Stream]) -> None:
    """Of entities that are asked about when they appear, nothing is known yet."""
    if db.graph.has_examples or db.graph.target.has('input_time'):
        return
    children = [
        s.table for s in empty if [key.own for key in s.keys] == [()] and db.size(s.table) > 0
    ]
    tables = {s.table for s in read if s.keys and s.table != db.target and db.is_timed(s.table)}
    if children and not tables and db.graph.node_type is not None:
        raise ValueError(
            f'Each row of {db.target!r} is asked about at its own time, when it has no row of '
            f"{children[0]!r} yet. Set 'data[{db.target!r}].input_time' to the time at which the "
            "labels are asked for, or to its 'time' if that is meant"
        )


@stored_as('extent')
@dataclass(frozen=True)
class Extent:
    """The times of training, in seconds or their own unit, as far as a later graph must match them.

    Attributes:
        first: For the labelled table and for `LABELS`, if a column reads them, their first time.
        quiet: For each table that was current, the longest time that passed without a row.
    """

    are_dates: bool
    is_zoned: bool
    until: float
    timed: tuple[str, ...]
    first: dict[str | None, float]
    quiet: dict[str, float]

    @classmethod
    def of(cls, db: Database, columns: Sequence[Column], until: float) -> 'Extent':
        parts = [pair for column in columns for pair in parts_of(column, db.target)]
        streams = [part for _, part in parts if isinstance(part, Stream)]
        read = {
            db.end(table, part.path[:n])
            for table, part in parts
            if isinstance(part, Field)
            for n in range(len(part.path) + 1)
        }
        first: dict[str | None, float] = {}
        if db.target in {stream.table for stream in streams} and db.is_timed(db.target):
            first[db.target] = _first(db, db.target)
        if any(isinstance(part, Field) and part.kind == 'label' for _, part in parts):
            first[LABELS] = _first(db, LABELS)
        quiet = {}
        for table in sorted({stream.table for stream in streams} - {db.target}):
            times = np.append(np.sort(_times(db, table, until)), until)
            gaps, extent = np.diff(times), until - times[0]
            if np.count_nonzero(gaps[:-1]) >= 9 and gaps[-1] < 0.1 * extent:
                quiet[table] = float(max(gaps.max(), 0.02 * extent) / db.per_unit)
        timed = tuple(table for table in sorted(read) if db.own_stamps(table) is not None)
        return cls(
            db.times.per_second is not None,
            db.times.is_zoned,
            float(until / db.per_unit),
            timed,
            first,
            quiet,
        )

    def check(self, db: Database, nodes: ndarray) -> None:
        """Of a later graph, in which `nodes` are asked about."""
        db.times.check()
        if lost := [t for t in self.timed if db.own_stamps(t) is None and db.size(t) > 0]:
            raise ValueError(f'{lost} had times in training, but have none here')
        forms = [
            (self.are_dates, self.is_zoned),
            (db.times.per_second is not None, db.times.is_zoned),
        ]
        before, now = (['numbers', 'dates', 'dates with a time zone'][sum(form)] for form in forms)
        if before != now:
            raise ValueError(f'The times were {before} in training, but are {now} here')
        if len(nodes) == 0:
            return
        last = db.asked.max() / db.per_unit
        if not self.are_dates and are_units_apart(self.until, last):
            raise ValueError(
                f'The times reached {self.until:.3g} in training, and {last:.3g} here, so they '
                'seem to be in another unit. Give them as in training'
            )
        if db.rules.asks_by_day and db.rules.daily and not db.is_daily(db.times.asked, nodes):
            raise ValueError(
                f'In training, the examples and {db.rules.daily[0][0]!r} were dated by day. Here '
                "examples have a time of day, at which that day's rows may not be known. Round "
                "them down, as with '.dt.normalize()'"
            )
        latest = db.asked[nodes].max()
        for table, first in self.first.items():
            self._check_history(db, table, first, latest)
        for table, quiet in self.quiet.items():
            times = _times(db, table, latest)
            if len(times) > 0 and (latest - times.max()) / db.per_unit > 3 * quiet:
                warn(
                    f'{table!r} was current in training, but here it ends long before the '
                    'examples. If it is an old export, they seem less active than they are'
                )

    def _check_history(self, db: Database, table: str | None, first: float, latest: float) -> None:
        """It is cut if it starts later than in training, and is not half as long."""
        start = min(_first(db, table), latest / db.per_unit)
        if table is LABELS and not db.graph.target.has('y'):
            start = np.inf
        if start <= first or db.asked.max() / db.per_unit - start >= (self.until - first) / 2:
            return
        if table is LABELS:
            raise ValueError(
                f'The model reads the earlier labels of {db.target!r}, but this graph has few or '
                "none. Keep the labelled rows beside the new ones, and pass their labels as 'y'"
            )
        raise ValueError(
            f'The model reads the earlier rows of {db.target!r}, but this graph has few or none. '
            "Keep them beside the new ones. If they are no events, train with 'examples=True'"
        )


def _times(db: Database, table: str, until: float) -> ndarray:
    times = db.timing(table).time
    return times[(times > ALWAYS) & (times <= until)]


def _first(db: Database, table: str | None) -> float:
    """The first time of a table, or the first at which a label is known."""
    if table is LABELS:
        return float(db.label_times().min() / db.per_unit)
    return float(_times(db, table, NEVER).min() / db.per_unit)
