"""Leaves out the columns and the links that may have been written later than their rows."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
from torch_geometric.typing import EdgeType

from ..features.numerals import parse_numerals
from ..features.schema import LEFT_OUT
from ..features.tokens import Strings
from ..graph.dates import SAMPLE_VALUES
from ..graph.times import SAMPLE_TIMES, lies_among
from ..tables.checks import as_columns
from ..tables.kinds import MIN_ROWS_OF_IDS, UNREAD_DATE, ParsedColumn
from .overwritten import explained_columns
from .parsed import ByColumn, ParsedTables
from .timeline import STRAYS, Moments, Timeline, form_of

IN_ORDER = 0.95  # A serial number has a higher rank correlation with the times.


def leave_out_numeric_dates(timeline: Timeline) -> None:
    """Marks the numbers that lie among the times as dates that cannot be read."""
    parsed, own = timeline.parsed, [timeline.times[table].at for table in timeline.given]
    stride = sum(map(len, own)) // SAMPLE_TIMES + 1
    times = np.concatenate([[], *(at[::stride] for at in own)])
    why = 'its numbers lie among the times, and may be later dates'
    for table in parsed.tables if len(times) > 0 else ():
        for name, column in _undecided(parsed, table).items():
            numbers = column.numbers
            if numbers is None and column.strings is not None:  # Few digits make a category.
                numbers, _ = parse_numerals(column.strings.distinct[:SAMPLE_VALUES])
            if numbers is None or column.kind == 'date':
                continue
            if lies_among(numbers, times, are_seconds='numbers' not in timeline.forms()):
                parsed.columns[table][name] = column._replace(kind=UNREAD_DATE).left_out(why)


def leave_out_later_values(timeline: Timeline, time: Mapping[str, Any]) -> dict[EdgeType, str]:
    """Leaves out the later dates and the overwritten columns of all tables.

    Returns:
        The links that are left out too, each with the reason.
    """
    parsed = timeline.parsed
    links = dict.fromkeys(parsed.parents.keys() - timeline.links, 'it leads to later rows')
    for table in parsed.tables if timeline.forms() else ():
        listed = as_columns(time.get(table))[1:]
        _leave_out_later_dates(timeline, table, listed)
        _leave_out_serials(timeline, table)
        columns = _undecided(parsed, table) | _links_to_lists(timeline, table)
        columns = {name: column for name, column in columns.items() if name not in listed}
        explained = {} if parsed.problems else explained_columns(timeline, table, columns)
        for name, events in explained.items():
            why = f'later rows of {events!r} explain it, so it may have been overwritten'
            if name in parsed.parents:
                links[name] = why
            else:
                parsed.columns[table][name] = columns[name].left_out(why)
    return links


def _leave_out_later_dates(timeline: Timeline, table: str, listed: Collection[Hashable]) -> None:
    """Leaves out each date of `table` that is later than its row, unless it is `listed`.

    One that cannot be compared with the times is left out too. If the user has asked for it, that
    is a problem.
    """
    parsed, columns = timeline.parsed, timeline.parsed.columns[table]
    dated = {name: column.dates for name, column in columns.items() if column.dates is not None}
    empty = [name for name, column in columns.items() if column.is_missing.all()]
    if others := [name for name in listed if name not in (*dated, *empty)]:
        parsed.problems.append(f"'time' lists {others}, which are no readable dates of {table!r}")
    ages = timeline.ages(table) if dated else None
    for name in dated.keys() - empty:
        dates = dated[name].in_zone(timeline.zone)
        is_wanted = name in listed or parsed.is_declared(table, name)
        if form_of(dates) not in timeline.forms():
            why = f'it has {form_of(dates)}, but the times are {next(iter(timeline.forms()))}'
            columns[name] = columns[name].left_out(why)
            if is_wanted:
                parsed.problems.append(f"'{table}.{name}' cannot be read: {why}. Convert it")
        elif not is_wanted and (ages is None or Moments.of(dates).are_later(ages, STRAYS)):
            why = "it is later than its row. If it is written only once, list it in 'time'"
            columns[name] = columns[name].left_out(why)


def _leave_out_serials(timeline: Timeline, table: str) -> None:
    """Leaves out the serial numbers of `table`: whole ones, all different, in the order of time.

    They tell only the date, and a model would take their trend for that of the labels.
    """
    from scipy.stats import spearmanr

    if table not in timeline.times or len(timeline.times[table].at) < MIN_ROWS_OF_IDS:
        return
    rows = np.s_[:: len(timeline.times[table].at) // SAMPLE_TIMES + 1]
    times = np.nan_to_num(timeline.times[table].at[rows])
    for name, column in _undecided(timeline.parsed, table).items():
        if column.kind != 'number' or column.numbers is None:
            continue
        numbers = column.numbers[rows]
        is_serial = len(np.unique(numbers)) == len(times) and not (numbers % 1).any()
        if is_serial and np.ptp(times) > 0 and spearmanr(numbers, times).statistic > IN_ORDER:
            why = 'it numbers the rows in the order of their times'
            timeline.parsed.columns[table][name] = column._replace(kind='id').left_out(why)


def _undecided(parsed: ParsedTables, table: str) -> ByColumn:
    """Returns the columns of `table` that are read so far, and of which `kinds` says nothing."""
    read = {name: c for name, c in parsed.columns[table].items() if c.note != LEFT_OUT}
    return {name: read[name] for name in read if not parsed.is_declared(table, name)}


def _links_to_lists(timeline: Timeline, table: str) -> ByColumn:
    """Returns as a category each link whose parent only lists its values, such as statuses."""
    parsed, columns = timeline.parsed, {}
    for link in parsed.links_of(table):
        _, name, parent = link
        is_list = parsed.links_to(parent) == [link] and not parsed.links_of(parent)
        if is_list and parent not in timeline.times and not parsed.is_declared(table, name):
            rows = parsed.parents[link][:-1]
            strings = Strings(rows, parsed.tables[parent].index.to_numpy())
            columns[link] = ParsedColumn(name, 'category', rows < 0, strings=strings)
    return columns
