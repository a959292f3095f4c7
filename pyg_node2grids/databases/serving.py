"""Reads a later database as a model was trained to, and asks its question anew."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch_geometric.data import HeteroData

from ..graph.ids import EXAMPLES, portable_rows, positions
from ..tables.checks import as_columns, check_table
from .declarations import Declarations
from .events import Events
from .examples import EXAMPLE_TABLE, add_examples, entities_and_steps
from .keys import link_name, table_of_ids
from .linked import LINK_FIELDS, graph_of
from .parsed import ParsedTables
from .reading import read_tables
from .schedule import Calendar, check_forecast
from .streams.expressions import Key, fields_of, windows_of
from .timeline import Timeline

if TYPE_CHECKING:
    from pandas import DataFrame, Index

    from .streams.source import Streams


def latest_examples(
    model: 'Streams', source: Any, at: Any, entities: Any, check: bool
) -> HeteroData:
    """Returns the graph of `source`, with the examples to score under its `latest_mask`.

    It has earlier examples only as far as the `model` reads them, and no split. The other arguments
    are those of `forecast`.
    """
    assert model.declarations is not None
    columns = _columns_read(model)
    told = Declarations.from_text(model.declarations).for_tables(columns)
    forecast = replace(told.forecast, at=at)
    tables = _read(source, told)
    if entities is not None:
        ids = _as_ids(entities)
        if told.keys[forecast.entities] is None:  # Its rows are whatever ids there are.
            tables[forecast.entities] = _with_ids(tables[forecast.entities], ids)

    timeline = _parse(tables, told, columns)
    check_forecast(forecast, timeline)
    timeline.parsed.problems.check()
    data = graph_of(timeline, {})
    data.time_links = portable_rows(model.rules.time_links or (), LINK_FIELDS)

    events = Events(forecast, data, timeline.parsed)
    if check:
        events.check_some_count()
    by_day = at is None and bool(model.rules.tables_by_day(EXAMPLE_TABLE))
    calendar = Calendar(events, by_day)
    last = len(calendar.moments) - 1
    named = (
        None if entities is None else _rows_of(tables[forecast.entities], ids, forecast.entities)
    )
    reads_past, reads_others = _examples_read(model)
    entity, step = entities_and_steps(events, calendar, None if reads_others else named)

    latest = entity[step == last] if named is None else named
    is_read = (step < last) & reads_past
    entity = np.append(entity[is_read], latest)
    add_examples(events, calendar, entity, np.append(step[is_read], np.full(len(latest), last)))
    if len(latest) == 0:
        raise ValueError(
            f'No row of {forecast.entities!r} has had an event that makes it an example at '
            f"{calendar.index(calendar.moments)[-1]}. Pass another 'at', or name 'entities'"
        )
    data[EXAMPLE_TABLE].forecast = model.question
    return data


def _examples_read(model: 'Streams') -> tuple[bool, bool]:
    """Returns whether the model reads earlier examples, and whether also other entities'."""
    link = tuple(model.rules.links[EXAMPLE_TABLE])
    are_own = []
    for table, window in windows_of(model.kept, EXAMPLE_TABLE):
        if window.stream.table == EXAMPLE_TABLE:
            are_own.append(table == EXAMPLE_TABLE and Key(link, link) in window.stream.keys)
    return bool(are_own) or model.has_baselines, not all(are_own)


def _columns_read(model: 'Streams') -> dict[str, set[str]]:
    """Returns each table that the model's columns pass through, with the columns that they read."""
    columns: dict[str, set[str]] = {}
    for table, field in fields_of(model.kept, EXAMPLE_TABLE):
        columns.setdefault(table, set())
        for name in field.path:
            table = model.rules.links[table][name].parent
            columns.setdefault(table, set())
        columns[table].add(field.column)
    columns.pop(EXAMPLE_TABLE, None)
    return columns


def _read(source: Any, told: Declarations) -> dict[str, 'DataFrame']:
    """Reads the tables that `told` names, and gives them the keys that they had in training."""
    keys = {name: key for name, key in told.keys.items() if key and None not in key}
    stored = [name for name, key in told.keys.items() if key is not None]
    if isinstance(source, Mapping):
        source = {name: table for name, table in source.items() if table is not None}
    tables, _ = read_tables(source, tables=stored, keys=keys)
    bare = [name for name in told.keys if name not in stored]
    return tables | {name: table_of_ids(name, tables, told.links) for name in bare}


def _parse(
    tables: dict[str, 'DataFrame'], told: Declarations, columns: dict[str, set[str]]
) -> Timeline:
    """Parses the links and the times of `tables`, and of their features only some `columns`.

    No test decides about them again, since the model has its rules.
    """
    kinds: dict[str, str | None] = {}
    for name, table in tables.items():
        check_table(name, table, [])
        present, read = set(map(str, table.columns)), columns.get(name, set())
        if lacking := sorted(read - present - {''}):
            raise ValueError(
                f'The model reads the columns {lacking} of {name!r}, which are missing'
            )
        kinds |= dict.fromkeys(f'{name}.{column}' for column in present - read)
        for key in told.links.get(name, ()):
            kinds[f'{name}.{link_name(table, key)}'] = 'link'
    entries = {name: as_columns(entry)[0] for name, entry in told.time.items()}
    parsed = ParsedTables(tables, told.links, told.kinds | kinds, entries, {})
    timeline = Timeline(parsed, entries)
    parsed.problems += timeline.problems
    return timeline


def _as_ids(entities: Any) -> 'Index':
    """Returns the distinct ids of the argument `entities`, which may be a single one."""
    import pandas as pd

    entities = entities.tolist() if hasattr(entities, 'tolist') else entities
    is_single = isinstance(entities, (str, bytes)) or not np.iterable(entities)
    ids = pd.Index([entities] if is_single else list(entities))
    if len(ids) == 0 or ids.inferred_type == 'boolean':
        raise ValueError(f"'entities' must hold some ids, and is no mask (got {entities!r:.60})")
    return ids.unique()


def _with_ids(table: 'DataFrame', ids: 'Index') -> 'DataFrame':
    """Returns a table of bare ids with the new ones of `ids`, if those are of the same type."""
    joined = table.index.append(ids[positions(table.index, ids) < 0]).set_names(table.index.names)
    return table.reindex(joined) if joined.inferred_type == table.index.inferred_type else table


def _rows_of(table: 'DataFrame', ids: 'Index', name: str) -> np.ndarray:
    """Returns the `[n]` row of each of `ids` in the table `name`, and refuses an unknown id."""
    rows = positions(table.index, ids)
    if (rows < 0).any():
        raise ValueError(
            f"'entities' has the ids {ids[rows < 0][:EXAMPLES].tolist()}, which {name!r} lacks. "
            f'It has ids such as {table.index[:EXAMPLES].tolist()}'
        )
    return rows
