"""Makes the examples of a `Forecast`: who is asked about when, their labels, and their split."""

import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch_geometric.data import HeteroData

from ..devices import CPU, check_memory
from ..graph.dates import MONTH, SECONDS_PER_DAY, Dates, months, nanoseconds, readable
from ..graph.ids import portable
from ..graph.splitting import split_nodes
from ..graph.times import ALWAYS, MONTH_SLACK, earlier, later, read_time_values
from ..tables.frames import named_nodes, time_attributes
from .events import Events, chain_to_entities
from .forecast import STEPS_PER_HORIZON, Forecast
from .parsed import ParsedTables
from .streams.loops import stream_loops
from .timeline import Timeline

EXAMPLE_TABLE = 'examples'
MAX_EXAMPLES = 250_000  # Training and validation each take at most this many examples.
BYTES_PER_EXAMPLE = 200
TAIL = 0.02  # At most this share of the events, at either end of the history, may be strays.
REDUCTIONS = {'sum': np.add, 'mean': np.add, 'min': np.minimum, 'max': np.maximum}


def with_examples(data: HeteroData, forecast: Forecast, parsed: ParsedTables) -> HeteroData:
    """Adds the examples of `forecast` to the graph of `parsed`, and returns that split by time."""
    import pandas as pd

    events = Events(forecast, data, parsed)
    calendar = Calendar(events)
    entity, step = _entities_and_steps(events, calendar)
    y = _labels(events, entity, calendar.moments[step], calendar.ends[step])
    is_latest = step == len(calendar.moments) - 1
    y[is_latest] = np.nan

    _, link, _ = events.chain[-1]
    moments = calendar.index(calendar.moments)
    ids = _example_ids(parsed.tables[forecast.entities].index, link, entity, moments, step)
    store = data.get_node_store(EXAMPLE_TABLE)
    store.update(named_nodes(ids).to_dict())
    store.update(time_attributes(read_time_values('time', moments[step])))
    store.x = torch.ones(len(y), 1)
    store.y = torch.from_numpy(y)
    if forecast.aggregate == 'any':
        store.y = (store.y == 0).long().masked_fill(store.y.isnan(), -1)
        store.class_names = portable(pd.Index(['any', 'none']))
    store.latest_mask = torch.from_numpy(is_latest)
    store.are_examples = True
    store.split_limit = MAX_EXAMPLES
    store.forecast = forecast.question()
    store.unmatched = '. '.join(events.unmatched) or None
    store.label_delay = forecast.durations()['horizon']
    edge_index = torch.stack([torch.arange(len(y)), torch.from_numpy(entity)])
    data[EXAMPLE_TABLE, link, forecast.entities].edge_index = edge_index
    data[forecast.entities, f'rev_{link}', EXAMPLE_TABLE].edge_index = edge_index.flip(0)
    return _split(data, y, moments[step])


def check_forecast(forecast: Forecast, timeline: Timeline) -> None:
    """Notes those problems of `forecast` that show before there is a graph.

    A few events may lie far ahead, as by a typo, and would move `at` there. They do if the pause
    before them is much longer than any other, and no small part of the horizon.
    """
    problems = timeline.parsed.problems
    with problems.noting():
        chain_to_entities(forecast, timeline.parsed)
    timeline.check_not_late(forecast.entities)
    if forecast.at is not None or forecast.events not in timeline.times:
        return
    times = timeline.times[forecast.events].at
    times = np.sort(times[~np.isnan(times)])
    pauses, count = np.diff(times), math.ceil(TAIL * len(times))
    usual = pauses[count:-count].max(initial=0)
    horizon = forecast.durations()['horizon']
    if isinstance(horizon, str):
        horizon = months(horizon) * MONTH or (nanoseconds(horizon) or 0) / 1e9
    is_long = pauses[-count:] > max(3 * usual, horizon / STEPS_PER_HORIZON)
    if usual > 0 and is_long.any():
        ends = times[[int(is_long.argmax()) - count - 1, -1]]
        bulk, last = ends if 'numbers' in timeline.forms() else ends.astype('datetime64[s]')
        problems.append(
            f'Nearly all of {forecast.events!r} ends by {bulk}, but the last row is of {last}. '
            "Pass the time up to which the data is complete as 'at'"
        )


class Calendar:
    """A calendar holds the times at which the entities are asked about, in ticks.

    Attributes:
        moments: The ascending `[steps]` times. The last is the forecast's `at`, and the label of
            no other reaches past that.
        ends: The `[steps]` time at which the window of each moment's label ends.
        starts: The `[steps]` time from which an event makes its entity `active` at each moment.
    """

    def __init__(self, events: Events) -> None:
        forecast = events.forecast
        self.times = events.times
        self.zone = self.times.zone
        durations = forecast.durations()
        lengths = {name: self.times.length(name, durations[name]) for name in durations}
        known = events.time[events.time > ALWAYS]
        span = events.span_at(known.max())
        # A day on which the clocks change is longer or shorter, but holds one day's events.
        self.counts_days = span != 0 and self.zone is not None
        self.counts_months = months(durations['horizon']) > 0
        if span < 0 or self.counts_months:
            lengths = self._in_periods(durations, lengths, -span)
        if forecast.at is None:
            at = known.max() + abs(span) if span != 0 else self._just_after(known)
        else:
            at = self._read_at(forecast.at)
        if known.dtype.kind == 'i' and all(length % 1 == 0 for length in lengths.values()):
            lengths = {name: int(length) for name, length in lengths.items()}

        num_steps = max(math.ceil((at - known.min()) / lengths['every']), 0) + 1
        _check_count(num_steps)
        # The moments count back from `at`. One whose label would reach past `at` is left out.
        before = np.arange(num_steps)[::-1] * lengths['every']
        before = before[(before >= lengths['horizon']) | (before == 0)]
        self.moments = self._shifted(at, -before)
        self.ends = self._shifted(at, lengths['horizon'] - before)
        self.starts = np.full_like(self.moments, ALWAYS)
        if 'active' in lengths:
            self.starts = self._shifted(at, -before - lengths['active'])

    def _in_periods(
        self, durations: dict[str, Any], lengths: dict[str, float], period: int
    ) -> dict[str, float]:
        """Returns the `lengths` with months of mean length, and refuses a part of a `period`."""
        per_second = self.times.per_second or 1
        month = MONTH * per_second
        counts = {name: months(duration) for name, duration in durations.items()}
        lengths = {name: counts[name] * month or lengths[name] for name in lengths}
        is_monthly = period >= month - MONTH_SLACK * per_second
        period = round(period / month) * month if is_monthly else period
        if period <= 0 or lengths['horizon'] % period or (is_monthly and not counts['every']):
            raise ValueError(
                f"The horizon {readable(durations['horizon'])} or its step 'every' is no whole "
                "number of the events' periods, so labels would differ in length. Give months as "
                "such, like '3M'"
            )
        return lengths

    def index(self, ticks: Any) -> Any:
        """Returns `ticks` as a pandas `Index` of dates or of numbers, as the user's times are."""
        import pandas as pd

        if self.times.per_second is None:
            return pd.Index(ticks)
        unit = 'us' if self.times.per_second == 10**6 else 'ns'
        dates = pd.DatetimeIndex(np.asarray(ticks).astype(f'datetime64[{unit}]'))
        return dates if self.zone is None else dates.tz_localize('UTC').tz_convert(self.zone)

    def _shifted(self, at: Any, offsets: ndarray) -> ndarray:
        """Returns `at + offsets`. If events are dated by day, whole days go by the local clock."""
        per_second = self.times.per_second or 1
        if self.counts_months:  # Each time goes to the start of the month that it is nearest to.
            start = at - (int(self.index([at]).day[0]) - 1) * SECONDS_PER_DAY * per_second
            middles = self.index(start + offsets + MONTH // 2 * per_second).tz_localize(None)
            starts = middles.to_period('M').start_time.as_unit(middles.unit)
            return starts.tz_localize(self.zone).asi8
        ticks_per_day = SECONDS_PER_DAY * per_second
        if not self.counts_days or (offsets % ticks_per_day).any():
            return at + offsets
        on_the_clock = self.index([at]).tz_localize(None).asi8 + offsets
        dates = self.index(on_the_clock).tz_convert(None)
        return dates.tz_localize(self.zone, ambiguous=False, nonexistent='shift_forward').asi8

    def _just_after(self, known: ndarray) -> Any:
        """Returns the time after the last `known` one: a second later if all are whole seconds."""
        second = self.times.per_second
        step = second if second is not None and not (known % second).any() else 0
        return later(known.max(keepdims=True), step)[0]

    def _read_at(self, at: Any) -> Any:
        """Returns the user's `at` in ticks, and refuses one in another form than the times."""
        given = read_time_values('at', np.array([at]))
        if isinstance(given, Dates) != (self.times.per_second is not None):
            form = 'a number' if isinstance(given, Dates) else "a date, such as '2025-01-31'"
            raise ValueError(f"'at' must be {form}, as the times are (got {at!r})")
        if not isinstance(given, Dates):
            return given.item()
        return self.times.of_dates('at', given).at[0]


def _check_count(count: int) -> None:
    """Refuses more examples than fit in memory."""
    cure = "Pass a longer 'every', or a shorter 'active'."
    check_memory(f'A table of {count:,} examples', BYTES_PER_EXAMPLE * count, CPU, cure)


def _entities_and_steps(events: Events, calendar: Calendar) -> tuple[ndarray, ndarray]:
    """Returns the `[n]` entity of each example, and its `[n]` position among the moments.

    The examples are sorted by time, and then by entity.
    """
    ptr, rows = events.by_entity(events.time > ALWAYS)
    time = events.time[rows]
    # Each event makes an example at the steps `first` to `end`: those after it, until the entity
    # has its next event or is no longer active.
    first = calendar.moments.searchsorted(time, 'right')
    end = np.append(first[1:], 0)
    last_events = ptr[1:][np.diff(ptr) > 0] - 1
    end[last_events] = len(calendar.moments)
    end = np.minimum(end, calendar.starts.searchsorted(time, 'right'))
    counts = (end - first).clip(min=0)
    _check_count(int(counts.sum()))

    event = np.repeat(np.flatnonzero(counts), counts[counts > 0])  # Each example has one event.
    entity = events.entity[rows[event]]
    step = first[event] + np.arange(len(event)) - (counts.cumsum() - counts)[event]
    if (entity_times := events.row_times.get(events.forecast.entities)) is not None:
        exists = entity_times[entity] <= calendar.moments[step]
        entity, step = entity[exists], step[exists]
    order = step.argsort(kind='stable')
    return entity[order], step[order]


def _labels(events: Events, entity: ndarray, start: ndarray, end: ndarray) -> ndarray:
    """Returns the float64 `[n]` aggregate of each `entity`'s counted events in `[start, end)`."""
    aggregate, is_counted = events.forecast.aggregate, events.is_counted
    if aggregate in REDUCTIONS:
        values = events.values()
        is_counted = is_counted & ~np.isnan(values)
    ptr, rows = events.by_entity(is_counted)
    time = events.time[rows]
    first = stream_loops().find_ends(time, ptr[entity], ptr[entity + 1], earlier(start))
    last = stream_loops().find_ends(time, ptr[entity], ptr[entity + 1], earlier(end))
    count = (last - first).astype(float)
    if aggregate not in REDUCTIONS:
        return count.clip(max=1) if aggregate == 'any' else count

    # `reduceat` also reduces the rows between two windows, so sorted windows keep it cheap.
    order = np.flatnonzero(count)[first[count > 0].argsort()]
    bounds = np.stack([first[order], last[order]], axis=1).reshape(-1)
    y = np.full(len(count), 0.0 if aggregate == 'sum' else np.nan)
    y[order] = REDUCTIONS[aggregate].reduceat(np.append(values[rows], 0), bounds)[::2]
    return y / count.clip(min=1) if aggregate == 'mean' else y


def _example_ids(ids: Any, link: str, entity: ndarray, moments: Any, step: ndarray) -> Any:
    """Returns a `MultiIndex` of each example's entity, which has one of `ids`, and its time."""
    import pandas as pd

    if ids.nlevels == 1:
        ids = pd.MultiIndex([ids], [np.arange(len(ids))], names=[ids.name or link])
    codes = [*(level_codes[entity] for level_codes in ids.codes), step]
    names = [*ids.names, 'as_of' if 'time' in ids.names else 'time']
    return pd.MultiIndex([*ids.levels, moments], codes, names=names, verify_integrity=False)


def _split(data: HeteroData, y: ndarray, times: Any) -> HeteroData:
    """Splits the examples by time. Refuses too short a history, and a part with only one label."""
    try:
        data = split_nodes(data, by='time')
    except ValueError:
        labelled = times[~np.isnan(y)]
        what = f'labels only from {labelled[0]} to {labelled[-1]}' if len(labelled) else 'no label'
        raise ValueError(
            f'The history is too short for this horizon: it gives {what}. Training, validation '
            'and the test each need a horizon of their own. Pass a shorter one, or more history'
        ) from None
    for part in ('train', 'val'):
        mask = data[EXAMPLE_TABLE][f'{part}_mask'].numpy()
        if y[mask].min() == y[mask].max():
            label = y[mask][0]
            if 'class_names' in data[EXAMPLE_TABLE]:
                label = 'any' if label else 'none'
            raise ValueError(
                f'Every example from {times[mask][0]} to {times[mask][-1]} has the label '
                f"'{label}', and one class or value teaches nothing. Change 'horizon', 'active', "
                "'where' or 'at'"
            )
    return data
