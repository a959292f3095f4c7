"""Works out the times at which a `Forecast` asks about its entities."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from ..devices import CPU, check_memory
from ..graph.dates import MONTH, SECONDS_PER_DAY, Dates, months, nanoseconds, readable
from ..graph.times import ALWAYS, MONTH_SLACK, later, read_time_values
from .events import Events, activity_of, chain_to_entities
from .forecast import STEPS_PER_HORIZON, Forecast
from .timeline import Timeline

BYTES_PER_EXAMPLE = 200
TAIL = 0.02  # At most this share of the events, at either end of the history, may be strays.


def check_forecast(forecast: Forecast, timeline: Timeline) -> None:
    """Notes those problems of `forecast` that show before there is a graph."""
    timeline.check_not_late(forecast.entities)
    forecasts = [forecast]
    if forecast.active_in not in (None, forecast.entities):
        forecasts.append(activity_of(forecast, timeline.parsed))
    for each in forecasts:
        with timeline.parsed.problems.noting():
            chain_to_entities(each, timeline.parsed)
        if forecast.at is None and each.events in timeline.times:
            _check_for_strays(each, timeline)


def _check_for_strays(forecast: Forecast, timeline: Timeline) -> None:
    """Notes a problem if a few events lie far ahead, as by a typo, and would move `at` there.

    They do if the pause before them is much longer than any other, and a good part of the horizon.
    """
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
        timeline.parsed.problems.append(
            f'Nearly all of {forecast.events!r} ends by {bulk}, but the last row is of {last}. '
            "Pass the time up to which the data is complete as 'at'"
        )


class Calendar:
    """A calendar holds the times at which the entities are asked about, in ticks.

    Args:
        by_day: Whether to round `at` down to midnight.

    Attributes:
        moments: The ascending `[steps]` times. The last is the forecast's `at`, and the label of
            no other reaches past that.
        ends: The `[steps]` time at which the window of each moment's label ends.
        starts: The `[steps]` time from which an event makes its entity `active` at each moment.
    """

    def __init__(self, events: Events, by_day: bool = False) -> None:
        forecast = events.forecast
        self.times = events.times
        self.zone = self.times.zone
        durations = forecast.durations()
        lengths = {name: self.times.length(name, durations[name]) for name in durations}
        known = np.concatenate(
            [each.time[each.time > ALWAYS] for each in {events, events.activity}]
        )
        if len(known) == 0:
            raise ValueError(f'No row of {forecast.events!r} has a time and an entity')
        span = events.span_at(known.max()) or events.activity.span_at(known.max())
        # A day on which the clocks change is longer or shorter, but holds one day's events.
        self.counts_days = span != 0 and self.zone is not None
        self.counts_months = months(durations['horizon']) > 0
        if span < 0 or self.counts_months:
            lengths = self._in_periods(durations, lengths, -span)
        if forecast.at is None:
            at = known.max() + abs(span) if span != 0 else self._just_after(known)
        else:
            at = self._read_at(forecast.at)
        if by_day:
            at = self.index([at]).normalize().asi8[0]
        if known.dtype.kind == 'i' and all(length % 1 == 0 for length in lengths.values()):
            lengths = {name: int(length) for name, length in lengths.items()}

        num_steps = max(math.ceil((at - known.min()) / lengths['every']), 0) + 1
        check_count(num_steps)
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


def check_count(count: int) -> None:
    """Refuses more examples than fit in memory."""
    cure = "Pass a longer 'every', or a shorter 'active'."
    check_memory(f'A table of {count:,} examples', BYTES_PER_EXAMPLE * count, CPU, cure)
