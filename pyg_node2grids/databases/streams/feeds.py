"""Compares how the rows of a later database arrive with how they did in training.

Times are in seconds for dates here, and else in their own unit.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from ...files import stored_as
from ...graph.dates import SECONDS_PER_DAY
from ...graph.splitting import gap_of
from ...graph.times import ALWAYS, NEVER
from .database import Database
from .expressions import Column, Stream, fields_of, windows_of
from .questions import question_of

LABELS = None  # This stands for the labels, in place of a table's name.
MIN_GAPS = 9  # Fewer pauses between rows do not tell how long one may be.
STRAYS = 10  # This many of a table's last rows may have mistyped times.
# A table whose rows have paused for longer than holidays, and for `SEASON` times its median pause,
# has seasons. It may pause for a year.
HOLIDAYS, SEASON, YEAR = 14 * SECONDS_PER_DAY, 5, 366 * SECONDS_PER_DAY
RECENT = 1 / 4  # An extract is told by the rows of this last share of the training period.


@stored_as('feed')
@dataclass(frozen=True)
class Feed:
    """A feed says how the rows of one table arrived in training. Its defaults ask for nothing.

    Attributes:
        first: The time of its first row.
        reach: How long a history the model's windows need.
        pause: The longest time without a row that is still usual, if rows came until the end.
        tested: The time of the last held-out example, if the table had stopped before it. Scores up
            to then are those of the training graph, and so are no change.
        lead: How much later it ended than another such table, as a schedule does.
        recent: A period, and how many rows it had then, if entities read each other's rows.
    """

    first: float = math.inf
    reach: float = 0.0
    pause: float = math.inf
    tested: float = -math.inf
    lead: float = 0.0
    recent: tuple[float, float, int] = (0.0, 0.0, 0)


Feeds = dict[str | None, Feed]


def fit_feeds(db: Database, columns: Sequence[Column], until: float) -> Feeds:
    """Returns the feed of each table that `columns` stream, for training examples up to `until`."""
    until /= db.per_unit
    windows = windows_of(columns, db.target)
    is_shared = not all(_is_own(db, table, window.stream) for table, window in windows)
    spans: dict[str | None, list[float | None]] = {}
    for _, window in windows:
        spans.setdefault(window.stream.table, []).append(window.span)
    if any(field.kind == 'label' for _, field in fields_of(columns, db.target)):
        spans[LABELS] = [None]

    all_times = {table: _times(db, table) for table in spans}
    pauses = {table: _usual_pause(db, table, times, until) for table, times in all_times.items()}
    ends = [all_times[table][-1] for table in spans if pauses[table] < math.inf]
    masks = [key for key in ('val_mask', 'test_mask') if db.graph.target.has(key)]
    held_out = [db.graph.target.under(key, db.settings.split).numpy() for key in masks]
    last = max([until, *(db.asked[rows].max() / db.per_unit for rows in held_out if len(rows))])
    feeds = {}
    for table, times in all_times.items():
        if len(times) == 0 or times[0] > until:
            continue
        length = until - times[0]
        # Without a span, a window holds all rows. A training example had half of them on average.
        reach = max(length / 2 if span is None else min(span, length) for span in spans[table])
        lead = max(_end(times) - min(ends, default=math.inf), 0)
        start = until - RECENT * length
        are_asked = table is LABELS or (table == db.target and db.graph.has_examples)
        count = _count(times, start, until) if is_shared and not are_asked else 0
        tested = last if last - times[-1] > pauses[table] else -math.inf
        feeds[table] = Feed(times[0], reach, pauses[table], tested, lead, (start, until, count))
    return feeds


def changed_feeds(db: Database, feeds: Feeds, nodes: ndarray) -> Iterator[str]:
    """Yields a sentence for each table that has stopped, has lost its history, or is an extract."""
    if question_of(db.graph) is not None:  # A `Forecast` makes its examples from the events.
        feeds = {table: feed for table, feed in feeds.items() if table not in (LABELS, db.target)}
    all_times = {table: _times(db, table) for table in feeds}
    asked, last = db.asked[nodes].max() / db.per_unit, db.asked.max() / db.per_unit
    now = asked
    if asked == last and db.graph.target.has('ends_with_events'):  # Other tables may have gone on.
        steady = [table for table in feeds if feeds[table].pause < math.inf]
        now = max([asked, *(_end(all_times[table]) - feeds[table].lead for table in steady)])

    for table, feed in feeds.items():
        times, (start, until, count) = all_times[table], feed.recent
        first = min(times[0], last) if len(times) > 0 else last
        latest = times[: times.searchsorted(now, 'right')].max(initial=-math.inf)
        if (len(times) == 0 or first > feed.first + feed.reach / 10) and last - first < feed.reach:
            yield _too_short(db, table, last - first, feed.reach)
        elif feed.pause < now - latest < math.inf and now > feed.tested:
            yield (
                f'The rows of {table!r} seem to have stopped: there is none in the '
                f'{_length(db, now - latest)} before {_moment(db, now)}'
            )
        elif first <= until <= last and _is_extract(times, max(start, first), feed):
            yield (
                f'{table!r} seems to be an extract, with few of the {count:,} rows that it had '
                f'from {_moment(db, start)} to {_moment(db, until)}. The model reads those of '
                'other entities too, so pass the whole table'
            )


def _is_own(db: Database, table: str, stream: Stream) -> bool:
    """Whether a row of `table` reads only its own entity's rows of `stream`."""
    parents = [link.parent for link in db.links[db.target].values()]
    entity = parents[0] if len(parents) == 1 else db.target
    keys = [key for key in stream.keys if not key.column]
    return any(not key.own or db.end(table, key.own) == entity for key in keys)


def _times(db: Database, table: str | None) -> ndarray:
    """Returns the sorted times of a table's rows, or for `LABELS` those of the known labels."""
    if table is LABELS and not db.graph.target.has('y'):
        return np.zeros(0)
    times = np.sort(db.label_times() if table is LABELS else db.timing(table).time)
    return times[(times > ALWAYS) & (times < NEVER)] / db.per_unit


def _usual_pause(db: Database, table: str | None, times: ndarray, until: float) -> float:
    """Returns `Feed.pause`: which is at least twice the longest pause so far."""
    if table in (LABELS, db.target) or len(times) == 0:
        return math.inf
    gaps = np.diff(times, append=max(until, times[-1]))
    count = np.count_nonzero(gaps[:-1])
    if count < MIN_GAPS or gaps[-1] > (until - times[0]) / 10:
        return math.inf
    inner = gaps[STRAYS:-STRAYS] if count > 4 * STRAYS else gaps  # A typo leaves a long pause.
    longest = float(max(inner.max(), gaps[-1]))
    # A pause that training has not shown may last half the horizon.
    unseen = (
        db.times.length('gap', gap_of(db.graph) or db.settings.label_delay or 0) / db.per_unit / 2
    )
    if db.has_dates:
        has_seasons = longest > max(HOLIDAYS, SEASON * np.median(gaps[gaps > 0]))
        unseen = YEAR if has_seasons else min(unseen, HOLIDAYS)
    return max((2 + 10 / count) * longest, unseen)


def _end(times: ndarray) -> float:
    """Returns the time of the last row, but for a few strays."""
    return times[-STRAYS] if len(times) >= STRAYS else -math.inf


def _count(times: ndarray, start: float, end: float) -> int:
    return int(times.searchsorted(end, 'right') - times.searchsorted(start))


def _is_extract(times: ndarray, first: float, feed: Feed) -> bool:
    """Whether a table has under half of its `recent` rows, as far as it still has their period."""
    start, until, count = feed.recent
    share = (until - first) / (until - start) if until > start else 0
    return share > 1 / 2 and _count(times, first, until) < share * count / 2


def _too_short(db: Database, table: str | None, length: float, reach: float) -> str:
    """Returns the sentence for a history of some `length`, of which the model needs `reach`."""
    if table is LABELS:
        return (
            f'The model reads the earlier labels of {db.target!r}, but this graph has few or '
            "none. Keep the labelled rows beside the new ones, and pass their labels as 'y'"
        )
    cure = ". If they are no events, train with 'examples=True'" if table == db.target else ''
    return (
        f'The model reads the earlier rows of {table!r} over {_length(db, reach)}, but their '
        f'history here is {_length(db, length)} long. Keep the earlier rows{cure}'
    )


def _length(db: Database, length: float) -> str:
    return f'{length / SECONDS_PER_DAY:,.1f} days' if db.has_dates else f'{length:g} units of time'


def _moment(db: Database, time: float) -> str:
    if not db.has_dates:
        return f'{time:g}'
    return str(np.datetime64(int(time), 's')) + ' UTC' * db.times.is_zoned
