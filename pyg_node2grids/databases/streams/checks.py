"""Refuses a database whose times would leak the future, or do not match those of training."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from ...files import stored_as
from ...graph.splitting import gap_of
from ...graph.times import NEVER, are_units_apart, lies_among
from .database import Database
from .expressions import Column, Stream, fields_of
from .history import RowsAsOf

SAMPLE_ROWS = 2**12
MIN_TIES = 5  # Up to this many rows may share an example's time by chance.


def check_columns(db: Database) -> None:
    """Refuses a column that tells a time but cannot be compared with the times, and may leak.

    `from_tables` leaves such columns out. This is for graphs that got their times afterwards.
    """
    for table, schema in db.rules.schemas.items():
        for column in db.date_columns(table):
            db.date_stamps(table, column)
        for column in schema.values() if schema.names and db.graph.time_links is None else ():
            if lies_among(db.numbers(table, column), db.asked / db.per_unit, db.has_dates):
                raise ValueError(
                    f'The column {column!r} of {table!r} seems to hold times as numbers, and later '
                    "ones would leak. Convert it and the times with 'to_datetime', or drop it"
                )


def check_delay(db: Database) -> None:
    """Refuses a `label_delay` that is shorter than the gap of the split."""
    if (delay := db.settings.label_delay) is None:
        return
    gap = gap_of(db.graph)
    if db.times.length('label_delay', delay) < db.times.length('gap', gap or 0):
        raise ValueError(
            f"'label_delay' is {delay}, but the split's 'gap' says that a label takes {gap} to "
            'be known. Pass a delay at least as long'
        )


def check_cutoff(db: Database, streams: Sequence[Stream]) -> None:
    """Asks for `include_cutoff` if most rows of a table lie exactly at their entities' examples."""
    for stream in streams:
        table, key = stream.table, stream.keys[0]
        if len(stream.keys) > 1 or stream.event or table == db.target or not db.is_timed(table):
            continue
        # Rows that inherit their time from the examples are bound to tie with them.
        links_to_target = not key.own or db.target in db.tables_along(table, key.theirs)
        if links_to_target and db.own_stamps(table) is None:
            continue
        rows = np.arange(0, db.size(table), db.size(table) // SAMPLE_ROWS + 1)
        time, known = (part[rows] for part in db.timing(table))
        is_tied = np.isin(time, db.asked) & (known > time)
        if is_tied.sum() <= max(len(rows) / 2, MIN_TIES):
            continue
        end = np.full(1, NEVER - 1, time.dtype)  # At the end of time, every joined row is known.
        examples = np.flatnonzero(np.isin(db.asked, time))
        entities = RowsAsOf(db, db.target, examples, end, are_examples=True).follow(key.own)
        owners = RowsAsOf(db, table, rows, end, are_examples=True).follow(key.theirs)
        asked = set(zip(entities, db.asked[examples], strict=True))
        is_asked = [pair in asked for pair in zip(owners, time, strict=True)]
        if np.mean(is_tied & is_asked & (owners >= 0)) > 0.5:
            raise ValueError(
                f'Most rows of {table!r} have exactly the time of an example of their entity. Pass '
                'include_cutoff=True if they are known by then, or False if they may tell its label'
            )


def check_some_history(db: Database, read: Sequence[Stream], empty: Sequence[Stream]) -> None:
    """Refuses entities that are asked about when they appear, since nothing is known of them yet.

    Args:
        read: The streams of which some example reads a row.
        empty: The other streams.
    """
    if db.graph.has_examples or db.graph.target.has('input_time') or db.graph.node_type is None:
        return
    tables = {stream.table for stream in read if stream.keys} - {db.target}
    children = [stream.table for stream in empty if stream.links_to_asker]
    children = [table for table in children if db.size(table) > 0]
    if children and not any(map(db.is_timed, tables)):
        raise ValueError(
            f'Each row of {db.target!r} is asked about at its own time, when it has no row of '
            f"{children[0]!r} yet. Set 'data[{db.target!r}].input_time' to the time at which the "
            "labels are asked for, or to its 'time' if that is meant"
        )


@stored_as('extent')
@dataclass(frozen=True)
class Extent:
    """The extent holds what a later graph's times must have in common with those of training.

    Its times are in seconds for dates, and else in their own unit.

    Attributes:
        until: The time of the last training example.
        timed: The tables that the columns read, and that had times of their own.
    """

    are_dates: bool
    is_zoned: bool
    until: float
    timed: tuple[str, ...]

    @classmethod
    def of(cls, db: Database, columns: Sequence[Column], until: float) -> 'Extent':
        """Returns the extent of the training database, as far as the kept `columns` read it."""
        fields = fields_of(columns, db.target)
        read = {table for start, field in fields for table in db.tables_along(start, field.path)}
        timed = tuple(table for table in sorted(read) if db.own_stamps(table) is not None)
        return cls(db.has_dates, db.times.is_zoned, float(until / db.per_unit), timed)

    def check(self, db: Database, nodes: ndarray) -> None:
        """Refuses a later database that does not match, in which `nodes` are asked about."""
        db.times.check()
        timeless = [table for table in self.timed if db.own_stamps(table) is None]
        if lost := [table for table in timeless if db.size(table) > 0]:
            raise ValueError(f'{lost} had times in training, but have none here')
        before = _form(self.are_dates, self.is_zoned)
        now = _form(db.has_dates, db.times.is_zoned)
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
        daily = db.rules.tables_by_day(db.target if db.graph.has_examples else None)
        if daily and not db.is_daily(db.times.asked, nodes):
            raise ValueError(
                f'In training, the examples and {daily[0]!r} were dated by day. Here '
                "examples have a time of day, at which that day's rows may not be known. Round "
                "them down, as with '.dt.normalize()'"
            )


def _form(are_dates: bool, is_zoned: bool) -> str:
    """Returns what an error calls the form of some times."""
    return 'dates with a time zone' if is_zoned else 'dates' if are_dates else 'numbers'
