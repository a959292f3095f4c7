"""Makes the examples of a `Forecast`: who is asked about when, their labels, and their split."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch_geometric.data import HeteroData

from ..graph.ids import portable
from ..graph.splitting import split_nodes
from ..graph.times import ALWAYS, earlier, read_time_values
from ..tables.attributes import named_nodes, time_attributes
from .events import Events
from .forecast import Forecast
from .parsed import ParsedTables
from .schedule import Calendar, check_count
from .streams.loops import stream_loops

EXAMPLE_TABLE = 'examples'
MAX_EXAMPLES = 250_000  # Training and validation each take at most this many examples.
REDUCTIONS = {'sum': np.add, 'mean': np.add, 'min': np.minimum, 'max': np.maximum}


def with_examples(data: HeteroData, forecast: Forecast, parsed: ParsedTables) -> HeteroData:
    """Adds the examples of `forecast` to the graph of `parsed`, and returns that split by time."""
    events = Events(forecast, data, parsed)
    events.check_some_count()
    calendar = Calendar(events)
    entity, step = entities_and_steps(events, calendar)
    y = add_examples(events, calendar, entity, step)
    return _split(data, y, calendar.index(calendar.moments)[step])


def add_examples(events: Events, calendar: Calendar, entity: ndarray, step: ndarray) -> ndarray:
    """Adds examples to the graph of `events`, and returns their `[n]` labels as numbers.

    Args:
        entity: The `[n]` row of each example's entity.
        step: Its `[n]` position among the moments of `calendar`.
    """
    import pandas as pd

    data, forecast = events.data, events.forecast
    is_latest = step == len(calendar.moments) - 1
    y = np.full(len(step), np.nan)
    if not is_latest.all():
        past = step[~is_latest]
        y[~is_latest] = _labels(
            events, entity[~is_latest], calendar.moments[past], calendar.ends[past]
        )

    _, link, _ = events.chain[-1]
    moments = calendar.index(calendar.moments)
    ids = _example_ids(events.tables[forecast.entities].index, link, entity, moments, step)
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
    store.ends_with_events = True if forecast.at is None else None
    store.unmatched = '. '.join(events.unmatched) or None
    store.label_delay = forecast.durations()['horizon']
    edge_index = torch.stack([torch.arange(len(y)), torch.from_numpy(entity)])
    data[EXAMPLE_TABLE, link, forecast.entities].edge_index = edge_index
    data[forecast.entities, f'rev_{link}', EXAMPLE_TABLE].edge_index = edge_index.flip(0)
    return y


def entities_and_steps(
    events: Events, calendar: Calendar, among: ndarray | None = None
) -> tuple[ndarray, ndarray]:
    """Returns the `[n]` entity of each example, and its `[n]` position among the moments.

    The examples are sorted by time, and then by entity.

    Args:
        among: The rows of the entities to make examples of. (default: all)
    """
    forecast, activity = events.forecast, events.activity
    num_entities = len(events.tables[forecast.entities])
    entity_times = events.row_times.get(forecast.entities)
    owners, time = np.where(activity.time > ALWAYS, activity.entity, -1), activity.time
    if forecast.active_in == forecast.entities:
        owners = np.arange(num_entities)
        time = np.full(num_entities, ALWAYS, time.dtype) if entity_times is None else entity_times
    if among is not None:
        owners = np.where(np.isin(owners, among, kind='table'), owners, -1)
    ptr, rows = stream_loops().sort_rows(owners, time, num_entities)
    time = time[rows]
    # Each event makes an example at the steps `first` to `end`: those after it, until the entity
    # has its next event or is no longer active.
    first = calendar.moments.searchsorted(time, 'right')
    end = np.append(first[1:], 0)[: len(first)]
    last_events = ptr[1:][np.diff(ptr) > 0] - 1
    end[last_events] = len(calendar.moments)
    end = np.minimum(end, calendar.starts.searchsorted(time, 'right'))
    counts = (end - first).clip(min=0)
    check_count(int(counts.sum()))

    event = np.repeat(np.flatnonzero(counts), counts[counts > 0])  # Each example has one event.
    entity = owners[rows[event]]
    step = first[event] + np.arange(len(event)) - (counts.cumsum() - counts)[event]
    if entity_times is not None:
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
    is_asked = np.zeros(len(events.tables[events.forecast.entities]) + 1, bool)
    is_asked[entity] = True
    owners = np.where(is_counted & is_asked[events.entity], events.entity, -1)
    ptr, rows = stream_loops().sort_rows(owners, events.time, len(is_asked) - 1)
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
                f"'where' or 'at'. {data[EXAMPLE_TABLE].get('unmatched', '')}".strip()
            )
    return data
