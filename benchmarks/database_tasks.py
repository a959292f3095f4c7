"""Tasks on four public databases. Seven come with the data, and three more are defined here.

Each database is a folder of Parquet files. Its `meta.json` lists the `tables` with their keys and
times, and the `tasks` with their entity, kind, horizon and level. A task's file has the entity's
key, `as_of` unless the entity is an event, `y` and `split`.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from timed_tasks import DAY, TimedTask, bitcoin_task
from typed_graphs import meta_of


def database(folder: Path) -> TimedTask:
    """Without examples."""
    tables, links, time = {}, {}, {}
    for name, info in meta_of(folder)['tables'].items():
        table = pd.read_parquet(folder / f'{name}.parquet')
        tables[name] = table.set_index(info['primary_key']) if info['primary_key'] else table
        links[name] = info['foreign_keys']
        time |= {name: info['time']} if info['time'] else {}
    return TimedTask(tables, links, time, '', pd.DataFrame(), [])


def joined(task: TimedTask, name: str) -> tuple[pd.DataFrame, dict[str, str], pd.Series | None]:
    """A table with the keys of its parents, where all its keys lead, and its rows' times."""
    table, links = task.tables[name], dict(task.links.get(name, {}))
    time = table[task.time[name]] if name in task.time else None
    for column, parent in task.links.get(name, {}).items():
        of_parent = task.tables[parent].reindex(table[column]).set_axis(table.index)
        time = of_parent[task.time[parent]] if time is None and parent in task.time else time
        for key, end in task.links.get(parent, {}).items():
            table = table.assign(**{f'{column}.{key}': of_parent[key]})
            links[f'{column}.{key}'] = end
    return table, links, time


def with_examples(
    task: TimedTask, entity: str, examples: pd.DataFrame, horizon: pd.Timedelta, is_event: bool
) -> TimedTask:
    """Adds, as the events for boosting, the numbers of each table that leads to an anchor."""
    anchors = {'entity': entity}
    if is_event:
        table, _, time = joined(task, entity)
        anchors = task.links[entity]
        examples = examples.join(table[list(anchors)].assign(time=time), on='entity')
    events = []
    for key, anchor in anchors.items():
        labels = pd.get_dummies(examples.y) if examples.y.dtype.kind not in 'biuf' else examples.y
        found = [pd.DataFrame(labels).assign(entity=examples[key], time=examples.time + horizon)]
        for name in task.tables:
            table, links, time = joined(task, name)
            numbers = table.drop(columns=list(links)).select_dtypes(['number', 'bool'])
            for column in (c for c in links if links[c] == anchor and time is not None):
                found.append(numbers.assign(entity=table[column], time=time))
        for frame in found:
            events.append(frame.dropna(subset='entity').astype({'entity': examples[key].dtype}))
            events[-1].attrs['key'] = key
    more = {'events': events, 'horizon': horizon, 'is_event': is_event}
    return task._replace(entity=entity, examples=examples.reset_index(drop=True), **more)


def given_task(name: str, task: str, folder: Path) -> TimedTask:
    folder = folder / 'databases' / name
    info = meta_of(folder)['tasks'][task]
    examples = pd.read_parquet(folder / f'task_{task}.parquet')
    examples = examples.rename(columns={info['entity_key']: 'entity', 'as_of': 'time'})
    how = pd.Timedelta(info['horizon']), info['level'] == 'event'
    return with_examples(database(folder), info['entity_table'], examples, *how)


def labelled_events(task: TimedTask, name: str, y: pd.Series, horizon: pd.Timedelta) -> TimedTask:
    """Up to 40,000 rows of a table, of which the latest three tenths validate and test."""
    y = y.sample(min(len(y), 40_000), random_state=0).sort_index()
    time = joined(task, name)[2][y.index]
    val, test = time.quantile([0.7, 0.85])
    parts = [time >= test, time >= val, time < val - horizon]
    split = np.select(parts, ['test', 'val', 'train'], '')
    examples = pd.DataFrame({'entity': y.index, 'y': y.to_numpy(), 'split': split})
    return with_examples(task, name, examples[split != ''], horizon, is_event=True)


def bulk_task(folder: Path) -> TimedTask:
    """Whether a line is of 12 units or more. Lines have no times, and products have text."""
    task = database(folder / 'databases' / 'retail')
    lines = task.tables['lines']
    task.tables['lines'] = lines.drop(columns=['Quantity', 'UnitPrice'])
    return labelled_events(task, 'lines', (lines.Quantity >= 12).astype(int), DAY)


def returned_task(folder: Path) -> TimedTask:
    """Whether an invoice's customer cancels one in the next 14 days. It has rows of its own."""
    task = database(folder / 'databases' / 'retail')
    invoices = task.tables['invoices'].dropna(subset='CustomerID').sort_values('InvoiceDate')
    at = invoices.InvoiceDate.where(invoices.Cancellation.astype(bool))
    wait = at.groupby(invoices.CustomerID).bfill() - invoices.InvoiceDate
    is_asked = at.isna() & (invoices.InvoiceDate < invoices.InvoiceDate.max() - 14 * DAY)
    return labelled_events(task, 'invoices', (wait < 14 * DAY)[is_asked].astype(int), 14 * DAY)


def distrust_task(folder: Path) -> TimedTask:
    """Whether a rating on bitcoin_otc is negative. It has two links to one table."""
    task = bitcoin_task(folder / 'typed')
    ratings = task.tables['ratings']
    task.tables['ratings'] = ratings.drop(columns='rating')
    return labelled_events(task, 'ratings', (ratings.rating < 0).astype(int), DAY / 24)


GIVEN = ['flights/late', 'oulad/inactive', 'retail/churn', 'baseball/role', 'baseball/home_runs']
GIVEN += ['oulad/score', 'retail/units']
TASKS: dict[str, Callable[[Path], TimedTask]] = {
    name: partial(given_task, *name.split('/')) for name in GIVEN
}
TASKS |= {'retail/bulk': bulk_task, 'retail/returned': returned_task}
TASKS |= {'bitcoin/distrust': distrust_task}
# The arguments of the `Forecast` that asks the same. Its times lie on the task's dates.
FORECASTS = {
    'oulad/inactive': {'events': 'clicks', 'active': '28D', 'every': '7D'},
    'retail/churn': {'events': 'invoices', 'where': {'Cancellation': False}},
    'retail/units': {'events': 'lines', 'aggregate': 'sum', 'column': 'sold', 'active': '91D'},
}
