"""Makes the examples of a `Forecast`: who is asked about when, their labels, and their split."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch_geometric.data import HeteroData

from ..devices import CPU, check_memory
from ..graph import read_graph
from ..graph.dates import SECONDS_PER_DAY, Dates
from ..graph.ids import portable
from ..graph.splitting import split_nodes
from ..graph.times import (
    ALWAYS,
    LacksExampleTimes,
    Times,
    earlier,
    later,
    mixed_zones,
    read_time_values,
)
from ..tables.frames import named_nodes, time_attributes
from .events import Events
from .forecast import Forecast
from .streams.loops import stream_loops

EXAMPLES = 'examples'
MAX_EXAMPLES = 250_000  # To train on, and to validate on.
BYTES_PER_EXAMPLE = 200
BULK = 0.99  # So many of the events show how long the history is.
REDUCTIONS = {'sum': np.add, 'mean': np.add, 'min': np.minimum, 'max': np.maximum}


def with_examples(
    data: HeteroData, forecast: Forecast, tables: Mapping[str, Any], zone: Any
) -> HeteroData:
    """Adds them to the graph of `tables`, whose dates are in the time `zone`."""
    import pandas as pd

    events = Events(forecast, _timed_graph(data, forecast.events), tables)
    is_counted = events.are_counted()
    calendar = Calendar(events, zone)
    entity, step = _who_and_when(events, calendar)
    y = _labels(events, is_counted, entity, calendar.moments[step], calendar.ends[step])
    is_latest = step == len(calendar.moments) - 1
    y[is_latest] = np.nan

    link, moments = events.chain[-1][1], calendar.index(calendar.moments)
    store = data.get_node_store(EXAMPLES)
    store.update(
        named_nodes(_names(tables[forecast.entities].index, link, entity, moments, step)).to_dict()
    )
    store.update(time_attributes(read_time_values('time', moments[step])))
    store.x, store.y = torch.ones(len(y), 1), torch.from_numpy(y)
    if forecast.aggregate == 'any':
        store.y = (store.y == 0).long().masked_fill(store.y.isnan(), -1)
        store.class_names = portable(pd.Index(['any', 'none']))
    store.latest_mask = torch.from_numpy(is_latest)
    store.are_examples = True
    store.split_limit = MAX_EXAMPLES
    store.forecast = forecast.question()
    store.label_delay = forecast.durations()['horizon']
    edge_index = torch.stack([torch.arange(len(y)), torch.from_numpy(entity)])
    data[EXAMPLES, link, forecast.entities].edge_index = edge_index
    data[forecast.entities, f'rev_{link}', EXAMPLES].edge_index = edge_index.flip(0)
    return _split(data, y, moments[step])


def _timed_graph(data: HeteroData, events: str) -> Any:
    graph = read_graph(data, events, 'auto')
    try:
        if graph.times is not None:
            graph.times.check()
            return graph
    except LacksExampleTimes:
        pass
    raise ValueError(f"The events {events!r} have no times. Name their column in 'time'")


class Calendar:
    """The times at which examples are asked about.

    Attributes:
        moments: Ascending ticks. The last is `at`, and no other's label reaches past that.
        ends, starts: For each, where its label's window ends, and that of `active` starts.
    """

    def __init__(self, events: Events, zone: Any) -> None:
        assert events.graph.times is not None
        self.times: Times = events.graph.times
        self.zone = (zone or 'UTC') if self.times.is_zoned else None
        lengths = {
            name: self.times.length(name, d) for name, d in events.forecast.durations().items()
        }
        known = events.time[events.time > ALWAYS]
        span = _span_of(events, known.max())
        # A day on which the clocks change is longer or shorter, but holds one day's events.
        self.counts_days = span > 0 and self.zone is not None
        if events.forecast.at is None:
            self._check_for_strays(known, events.forecast.events)
            at = known.max() + span if span > 0 else self._just_after(known)
        else:
            at = self._read_at(events.forecast.at)
        if known.dtype.kind == 'i' and all(each % 1 == 0 for each in lengths.values()):
            lengths = {name: int(each) for name, each in lengths.items()}

        count = max(math.ceil((at - known.min()) / lengths['every']), 0) + 1
        _check_count(count)
        back = np.arange(count)[::-1] * lengths['every']
        back = back[(back >= lengths['horizon']) | (back == 0)]
        self.moments = self._moved(at, -back)
        self.ends = self._moved(at, lengths['horizon'] - back)
        self.starts = np.full_like(self.moments, ALWAYS)
        if 'active' in lengths:
            self.starts = self._moved(at, -back - lengths['active'])

    def index(self, ticks: Any) -> Any:
        """As a pandas `Index` of dates or numbers."""
        import pandas as pd

        if self.times.per_second is None:
            return pd.Index(ticks)
        unit = 'us' if self.times.per_second == 10**6 else 'ns'
        dates = pd.DatetimeIndex(np.asarray(ticks).astype(f'datetime64[{unit}]'))
        return dates if self.zone is None else dates.tz_localize('UTC').tz_convert(self.zone)

    def _moved(self, at: Any, lengths: ndarray) -> ndarray:
        if (
            not self.counts_days
            or (lengths % (SECONDS_PER_DAY * (self.times.per_second or 1))).any()
        ):
            return at + lengths
        on_the_clock = self.index([at]).tz_localize(None).asi8 + lengths
        dates = self.index(on_the_clock).tz_convert(None)
        return dates.tz_localize(self.zone, ambiguous=False, nonexistent='shift_forward').asi8

    def _just_after(self, known: ndarray) -> Any:
        second = self.times.per_second
        is_coarse = second is not None and not (known % second).any()
        return later(known.max(keepdims=True), (second or 0) * is_coarse)[0]

    def _read_at(self, at: Any) -> Any:
        given = read_time_values('at', np.array([at]))
        if isinstance(given, Dates) != (self.times.per_second is not None):
            form = 'a number' if isinstance(given, Dates) else "a date, such as '2025-01-31'"
            raise ValueError(f"'at' must be {form}, as the times are (got {at!r})")
        if not isinstance(given, Dates):
            return given.item()
        if given.is_zoned != self.times.is_zoned:
            raise ValueError(mixed_zones(*(['at', 'time'] if given.is_zoned else ['time', 'at'])))
        return self.times.of_dates(given).at[0]

    def _check_for_strays(self, known: ndarray, table: str) -> None:
        """A few rows dated far ahead, as by a typing error, would move `at` there."""
        bulk = np.quantile(known, BULK, method='higher')
        if known.max() - bulk > bulk - known.min():
            bulk, last = self.index([bulk, known.max()])
            raise ValueError(
                f'Nearly all of {table!r} is from before {bulk}, but the last row is of {last}. '
                "Pass the time up to which the data is complete as 'at'"
            )


def _span_of(events: Events, last: Any) -> int:
    """The length of the day or period of the `last` event, if its table names only such."""
    assert events.graph.times is not None
    for chain in events.chains:
        own = events.graph.times.own.get(events.end(chain))
        if own is not None and (rows := np.flatnonzero(own.at == last)).size > 0:
            return 0 if own.span is None or not own.span.all() else abs(int(own.span[rows[0]]))
    return 0


def _check_count(count: int) -> None:
    cure = "Pass a longer 'every', or a shorter 'active'."
    check_memory(f'A table of {count:,} examples', BYTES_PER_EXAMPLE * count, CPU, cure)


def _by_entity(events: Events, is_taken: ndarray) -> tuple[ndarray, ndarray]:
    """Where each entity's events start, and the rows that are taken, by entity and time."""
    size = len(events.graph.nodes[events.forecast.entities])
    return stream_loops().sort_rows(np.where(is_taken, events.owner, -1), events.time, size)


def _who_and_when(events: Events, calendar: Calendar) -> tuple[ndarray, ndarray]:
    """For each example its entity, and the place of its time among the moments, in that order."""
    ptr, rows = _by_entity(events, events.time > ALWAYS)
    # Each event makes the examples from its time until the entity's next event.
    time = events.time[rows]
    first = calendar.moments.searchsorted(time, 'right')
    end = np.append(first[1:], 0)
    end[ptr[1:][np.diff(ptr) > 0] - 1] = len(calendar.moments)
    counts = (np.minimum(end, calendar.starts.searchsorted(time, 'right')) - first).clip(min=0)
    _check_count(int(counts.sum()))

    makers = np.repeat(np.flatnonzero(counts), counts[counts > 0])
    entity = events.owner[rows[makers]]
    step = first[makers] + np.arange(len(makers)) - (counts.cumsum() - counts)[makers]
    if (since := events.times.get(events.forecast.entities)) is not None:
        is_there = since[entity] <= calendar.moments[step]
        entity, step = entity[is_there], step[is_there]
    order = step.argsort(kind='stable')
    return entity[order], step[order]


def _labels(
    events: Events, is_counted: ndarray, entity: ndarray, start: ndarray, end: ndarray
) -> ndarray:
    """float64, over the events of each `entity` from `start` until just before `end`."""
    aggregate = events.forecast.aggregate
    if aggregate in REDUCTIONS:
        values = events.values()
        is_counted = is_counted & ~np.isnan(values)
    ptr, rows = _by_entity(events, is_counted)
    time = events.time[rows]
    first, last = (
        stream_loops().find_ends(time, ptr[entity], ptr[entity + 1], earlier(moments))
        for moments in (start, end)
    )
    count = (last - first).astype(float)
    if aggregate not in REDUCTIONS:
        return count.clip(max=1) if aggregate == 'any' else count

    # `reduceat` also passes over what lies between two windows, so those go in order.
    order = np.flatnonzero(count)[first[count > 0].argsort()]
    bounds = np.stack([first[order], last[order]], axis=1).reshape(-1)
    y = np.full(len(count), 0.0 if aggregate == 'sum' else np.nan)
    y[order] = REDUCTIONS[aggregate].reduceat(np.append(values[rows], 0), bounds)[::2]
    return y / count.clip(min=1) if aggregate == 'mean' else y


def _names(ids: Any, link: str, entity: ndarray, moments: Any, step: ndarray) -> Any:
    """A `MultiIndex` of each example's entity and time."""
    import pandas as pd

    ids = (
        ids
        if ids.nlevels > 1
        else pd.MultiIndex([ids], [np.arange(len(ids))], names=[ids.name or link])
    )
    codes = [*(each[entity] for each in ids.codes), step]
    names = [*ids.names, 'as_of' if 'time' in ids.names else 'time']
    return pd.MultiIndex([*ids.levels, moments], codes, names=names, verify_integrity=False)


def _split(data: HeteroData, y: ndarray, times: Any) -> HeteroData:
    try:
        data = split_nodes(data, by='time')
    except ValueError:
        asked = times[~np.isnan(y)]
        found = f'labels only from {asked[0]} to {asked[-1]}' if len(asked) else 'no label'
        raise ValueError(
            f'The history is too short for this horizon: it gives {found}. Training, validation '
            'and the test each need a horizon of their own. Pass a shorter one, or more history'
        ) from None
    for part in ('train', 'val'):
        rows = data[EXAMPLES][f'{part}_mask'].numpy()
        if y[rows].min() == y[rows].max():
            label = (
                ['none', 'any'][int(y[rows][0])] if 'class_names' in data[EXAMPLES] else y[rows][0]
            )
            raise ValueError(
                f'Every example from {times[rows][0]} to {times[rows][-1]} has the label '
                f"'{label}', and one class or value teaches nothing. Change 'horizon', 'active', "
                "'where' or 'at'"
            )
    return data
