"""Finds the tables whose time is not declared, and works out a `time` to offer for them."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch_geometric.typing import EdgeType

from ..graph.dates import MONTH, NO_DATE, SECONDS_PER_DAY
from ..graph.times import ALWAYS
from ..tables.checks import as_columns
from ..tables.kinds import DATE_KINDS
from .leaks import leave_out_numeric_dates
from .parsed import ParsedTables
from .timeline import MOST, STRAYS, Moments, Timeline

ADULT = 120 * MONTH  # A date that lies so much before a row's other dates is a birth.


def declared_timeline(
    parsed: ParsedTables, time: Mapping[str, Any], events: str | None
) -> Timeline:
    """Returns the timeline of `time`. If that is incomplete, it notes a problem with an offer.

    The timeline is then that of the offer, so its own problems are noted too.

    Args:
        events: The events of a `Forecast`, which need times.
    """
    entries = {table: as_columns(time[table])[0] for table in time if table in parsed.tables}
    lacking = [table for table in parsed.tables if table not in time]
    has_times = events is not None or any(entry is not None for entry in entries.values())
    if not has_times and not any(parsed.links_of(t) and _dates(parsed, t) for t in lacking):
        return Timeline(parsed, entries)

    columns = {table: _best_column(parsed, table, SECONDS_PER_DAY) for table in lacking}
    timeline = Timeline(parsed, entries | columns)
    for table in lacking:
        is_needed = table in (events, *parsed.labels)
        if is_needed and table not in timeline.times:  # Its whole history may be of one day.
            columns[table] = _best_column(parsed, table, least_spread=1)
        elif table != events and table in timeline.columns and not _is_plausible(timeline, table):
            columns[table] = None
        if columns[table] != timeline.entries[table]:
            timeline = Timeline(parsed, entries | columns)
    leave_out_numeric_dates(timeline)
    reasons = {table: reason for table in lacking if (reason := _reason(parsed, table))}
    offer: dict[str, Any] = {table: columns[table] for table in reasons}
    for table in parsed.tables:
        if len(links := timeline.timed_parents(table)) > 1:
            latest = parsed.keys[max(links, key=partial(_median_time, timeline))]
            further = as_columns(time.get(table))[1:]
            offer[table] = [latest, *further] if further else latest
            reasons[table] = f'has times by each of the links {[link[1] for link in links]}'
    parsed.problems += timeline.problems
    if offer:
        listed = '; '.join(f'{table!r} {reason}' for table, reason in reasons.items())
        parsed.problems.append(
            f"'time' must say when the rows of these tables became known, or their future would "
            f'be read: {listed}. An entry is a column; a link, for the time of that parent; or '
            'None, for that of the one timed parent or, without one, for rows that have always '
            f'been there. Check this, and pass it: time={dict(time) | offer}'
        )
    return timeline


def _dates(parsed: ParsedTables, table: str) -> dict[Hashable, Any]:
    """Returns each column of dates of `table` with its `Dates`, or `None` if they are unread."""
    columns = parsed.columns[table] | parsed.dated_keys[table]
    return {name: column.dates for name, column in columns.items() if column.kind in DATE_KINDS}


def _reason(parsed: ParsedTables, table: str) -> str:
    """Returns why `table` needs an entry, or '' if it needs none."""
    dates, links = _dates(parsed, table), parsed.links_of(table)
    if unread := [name for name in dates if dates[name] is None]:
        return f'has the dates {list(dates)}, of which {unread} must be converted to be a time'
    if dates:
        return f'has the dates {list(dates)}'
    return f'links to {links[0][2]!r}' if links else ''


def _best_column(parsed: ParsedTables, table: str, least_spread: int) -> Hashable | None:
    """Returns the earliest of the most complete dates, but no stamp of loading and no birth.

    A job that loads a table stamps most of its rows within fewer seconds than `least_spread`.
    """
    medians, gaps = {}, {}
    for name, dates in _dates(parsed, table).items():
        seconds = np.zeros(0) if dates is None else dates.seconds[dates.seconds != NO_DATE]
        if 2 * len(seconds) > len(parsed.tables[table]):
            first, median, last = np.quantile(seconds, [0.1, 0.5, 0.9])
            if last - first >= least_spread:
                medians[name], gaps[name] = median, 1 - len(seconds) / len(parsed.tables[table])
    recent = [name for name in medians if medians[name] > max(medians.values()) - ADULT]
    return min(recent, key=lambda name: (gaps[name] > STRAYS, medians[name]), default=None)


def _is_plausible(timeline: Timeline, table: str) -> bool:
    """Whether the column that is offered for `table` may say when its rows became known.

    It does not if it is later than the rows that link to them, or a birth, or if such rows do
    without it.
    """
    parsed, first = timeline.parsed, timeline.first_linked(table, timeline.times)
    if table not in timeline.given:  # It has gaps.
        dates = _dates(parsed, table)[timeline.columns[table]]
        has_few = np.mean(dates.seconds == NO_DATE) <= STRAYS
        return first is None or (has_few and bool(parsed.links_of(table)))
    grown_up = Moments(timeline.times[table].at + ADULT)
    is_birth = first is not None and first.are_later(grown_up, MOST)
    return not (is_birth or timeline.is_late(table) or _is_summary(timeline, table))


def _is_summary(timeline: Timeline, table: str) -> bool:
    """Whether the times of `table` mostly repeat the last of several events of a row's parent."""
    parsed = timeline.parsed
    for link in parsed.links_of(table):
        for parents, events in timeline.linked(link[2], timeline.times, seen=[table]):
            last = np.full(len(parsed.tables[link[2]]) + 1, np.nan)
            np.fmax.at(last, parents, events.at)
            is_last = last[parsed.parents[link][:-1]] == timeline.times[table].at
            if len(parents) > len(is_last) and is_last.mean() > 1 - STRAYS:
                return True
    return False


def _median_time(timeline: Timeline, link: EdgeType) -> float:
    """Returns the median time of the parents that the rows have by `link`. None is earliest."""
    return float(np.median(np.nan_to_num(np.append(timeline.of_parents(link).at, 0), nan=ALWAYS)))
