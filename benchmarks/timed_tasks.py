"""Tasks on tables with times, each with model-written features for boosting.

rel-f1's three tasks on drivers come with the data. The others are defined here.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import shop
from typed_graphs import load_typed, meta_of, read_table

DAY = pd.Timedelta(days=1)
DAYS, LATEST = (7, 30, 90, 365), (1, 3, 10, 30)


class TimedTask(NamedTuple):
    tables: dict[str, pd.DataFrame]
    links: dict[str, dict[str, str]]
    time: dict[str, str]
    entity: str  # The table that the examples ask about.
    examples: pd.DataFrame  # With 'entity', 'time', 'y' and 'split'.
    events: list[pd.DataFrame]  # For boosting: 'entity', 'time', and the columns that matter.
    horizon: pd.Timedelta | None = None  # If past labels are input, how long one takes.
    is_event: bool = False  # Whether the entity's own row is the example.

    def declared_time(self) -> dict[str, str | None]:
        """The `time` of `from_tables`, which also names the tables that have no column for it."""
        return dict.fromkeys(self.tables) | self.time


def totals_at(events: pd.DataFrame, entity: pd.Series, time: pd.Series) -> pd.DataFrame:
    """For each example, the count `n` of its events so far, their sums, and the `last` time."""
    events = events.sort_values('time', kind='stable')
    values = events.drop(columns=['entity', 'time']).astype(float).fillna(0).assign(n=1.0)
    totals = values.groupby(events.entity).cumsum()
    totals = totals.assign(
        entity=events.entity, time=events.time.dt.as_unit('us'), last=events.time
    )
    asked = pd.DataFrame({'entity': entity, 'time': time.dt.as_unit('us')}).sort_values('time')
    found = pd.merge_asof(asked, totals, on='time', by='entity').set_index(asked.index).sort_index()
    return found.drop(columns=['entity', 'time']).fillna(dict.fromkeys(values, 0))


def ahead(events: pd.DataFrame, examples: pd.DataFrame, days: int) -> pd.DataFrame:
    """The count and sums of each example's events in the next `days`, or the last `-days`."""
    now = totals_at(events, examples.entity, examples.time).drop(columns='last')
    then = totals_at(events, examples.entity, examples.time + days * DAY).drop(columns='last')
    return (then - now) * np.sign(days)


def window_features(task: TimedTask) -> np.ndarray:
    """Counts, sums and means over some days and the latest events, and the time since one."""
    parts = []
    for events in task.events:
        examples = task.examples.assign(entity=task.examples[events.attrs.get('key', 'entity')])
        now = totals_at(events, examples.entity, examples.time)
        parts.append(((examples.time - now.pop('last')) / DAY).to_frame())
        for sums in (now, *(ahead(events, examples, -days) for days in DAYS)):
            parts += [sums, sums.drop(columns='n').div(sums.n.where(sums.n > 0), axis=0)]

        events = events.sort_values('time', kind='stable').reset_index(drop=True)
        values = events.drop(columns=['entity', 'time']).astype(float)
        rows = events[['entity']].assign(n=events.groupby('entity').cumcount() + 1.0)
        at = pd.MultiIndex.from_arrays([examples.entity, now.n])
        for count in LATEST:
            means = values.groupby(events.entity).rolling(count, min_periods=1).mean()
            means = means.droplevel(0).sort_index().set_axis(pd.MultiIndex.from_frame(rows))
            parts.append(means.reindex(at))
    return np.hstack([part.to_numpy(float) for part in parts])


def snapshots(
    events: pd.DataFrame, times: pd.DatetimeIndex, active_days: int, val: str, test: str
) -> pd.DataFrame:
    """An example for each entity that was active before each of `times`."""
    pairs = pd.MultiIndex.from_product([times, events.entity.unique()], names=['time', 'entity'])
    examples = pairs.to_frame(index=False)
    examples = examples[ahead(events, examples, -active_days).n > 0].reset_index(drop=True)
    is_later = [examples.time >= pd.Timestamp(start) for start in (test, val)]
    return examples.assign(split=np.select(is_later, ['test', 'val'], 'train'))


def formula_one(folder: Path, until: str | None = None) -> TimedTask:
    """The database, without examples."""
    folder = folder / 'rel_f1'
    tables, links, time = {}, {}, {}
    for name, info in meta_of(folder)['tables'].items():
        table = read_table(folder, name, info['dates']).set_index(info['pkey'])
        if info['time']:
            time[name] = info['time']
            table = table if until is None else table[table[info['time']] <= until]
        tables[name], links[name] = table, info['fkeys']
    return TimedTask(tables, links, time, '', pd.DataFrame(), [])


def events_of(table: pd.DataFrame, key: str, **columns: pd.Series) -> pd.DataFrame:
    return pd.DataFrame({'entity': table[key], 'time': table.date, **columns})


def race_events(tables: dict[str, pd.DataFrame], key: str, standings: str) -> list[pd.DataFrame]:
    results, qualifying, ranks = tables['results'], tables['qualifying'], tables[standings]
    of_results = {name: results[name] for name in ('positionOrder', 'points', 'grid', 'laps')}
    of_results |= {'failed': results.statusId != 1, 'scored': results.points > 0}
    return [
        events_of(results, key, **of_results),
        events_of(qualifying, key, position=qualifying.position, top=qualifying.position <= 3),
        events_of(ranks, key, **ranks[['position', 'points', 'wins']]),
    ]


def driver_task(name: str, until: str | None, folder: Path) -> TimedTask:
    task = formula_one(folder, until)
    examples = read_table(folder / 'rel_f1', f'task_driver-{name}', ['date'])
    examples = examples.rename(columns={'driverId': 'entity', 'date': 'time'})
    events = race_events(task.tables, 'driverId', 'standings')
    return task._replace(entity='drivers', examples=examples, events=events)


def constructor_task(name: str, folder: Path) -> TimedTask:
    """In the next 60 days: whether a team scores a point, or its cars' mean finishing position."""
    task = formula_one(folder)
    events = race_events(task.tables, 'constructorId', 'constructor_standings')
    times = pd.date_range('1960-01-01', '2023-01-01', freq='60D')
    examples = snapshots(events[0], times, 365, '2000-01-01', '2010-01-01')
    future = ahead(events[0], examples, 60)
    y = (future.scored > 0).astype(int) if name == 'points' else future.positionOrder / future.n
    examples = examples.assign(y=y)[future.n > 0].reset_index(drop=True)
    return task._replace(entity='constructors', examples=examples, events=events)


def bitcoin_task(folder: Path) -> TimedTask:
    """Whether a user who traded in the last 180 days gives or gets a rating in the next 30."""
    data = load_typed(folder / 'bitcoin_otc')
    store = data['user', 'rates', 'user']
    ratings = pd.DataFrame(store.edge_index.t().numpy(), columns=['giver', 'taker'])
    ratings['rating'] = store.edge_attr.numpy().reshape(-1)
    ratings['date'] = pd.to_datetime(store.time.numpy(), unit='s')
    columns = {'rating': ratings.rating, 'bad': ratings.rating < 0}
    events = [events_of(ratings, key, **columns) for key in ('giver', 'taker')]
    events.append(pd.concat(events, ignore_index=True))
    times = pd.date_range('2011-06-01', '2015-06-01', freq='30D')
    examples = snapshots(events[2], times, 180, '2013-09-01', '2014-03-01')
    examples['y'] = (ahead(events[2], examples, 30).n > 0).astype(int)
    tables = {'users': pd.DataFrame(index=range(data['user'].num_nodes)), 'ratings': ratings}
    links = {'ratings': {'giver': 'users', 'taker': 'users'}}
    return TimedTask(tables, links, {'ratings': 'date'}, 'users', examples, events)


def shop_task(name: str, folder: Path) -> TimedTask:
    """In the next 30 days: whether a customer orders under eight times, or buys a toy."""
    tables = shop.simulate()
    orders = tables['orders'].rename(columns={'placed': 'date'})
    if name == 'quiet':
        columns = {'damaged': orders.status == 'damaged', 'late': orders.delay > 5}
    else:
        columns = {'toy': orders['product'].map(tables['products'].kind) == 'toys'}
    events = events_of(orders, 'customer', **columns)
    times = pd.date_range(shop.START + 120 * DAY, shop.START + 700 * DAY, freq='30D')
    examples = snapshots(events, times, 120, '2021-04-01', '2021-08-01')
    future = ahead(events, examples, 30)
    examples['y'] = (future.n < 8 if name == 'quiet' else future.toy > 0).astype(int)
    links = {'orders': {'customer': 'customers', 'product': 'products'}}
    return TimedTask(tables, links, {'orders': 'placed'}, 'customers', examples, [events])


TASKS: dict[str, Callable[[Path], TimedTask]] = {
    f'{protocol} {name}': partial(driver_task, name, until)
    for protocol, until in (('frozen', '2010-01-01'), ('rolling', None))
    for name in ('dnf', 'top3', 'position')
}
TASKS |= {
    'team points': partial(constructor_task, 'points'),
    'shop quiet': partial(shop_task, 'quiet'),
}
# These had no part in choosing the recipe.
TASKS |= {
    'team position': partial(constructor_task, 'position'),
    'bitcoin trades': bitcoin_task,
    'shop toys': partial(shop_task, 'toys'),
}
