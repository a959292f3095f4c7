"""Reads the events of a `Forecast`: each one's entity and time, and what it adds to a label."""

from collections.abc import Hashable
from dataclasses import replace
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
from numpy import ndarray
from torch_geometric.data import HeteroData

from ..graph import read_graph
from ..graph.dates import SECONDS_PER_DAY, are_days
from ..graph.inheritance import inherited_times
from ..graph.time_attributes import LacksExampleTimes
from ..graph.times import ALWAYS
from ..tables.kinds import read_column
from .forecast import ADD_COLUMN, Forecast
from .keys import key_values
from .parsed import MAX_LINKS, Chain, ParsedTables


class Events:
    """The events are the `m` rows of the table that `forecast.events` names.

    Args:
        data: The graph of `parsed`, without examples.

    Attributes:
        times: The times of the graph, as they were given.
        row_times: The times of each table that has any, of its own or from its parents.
        chains: All chains of links that start at the events.
        chain: The chain that leads to the entities.
        entity: The `[m]` row of each event's entity, or -1.
        time: The `[m]` time of each event in ticks, or `ALWAYS` where none is known. It is the
            latest time along `chain`, without the entity's own.
        unmatched: A message for each value of `where` that no row has.
        is_counted: The `[m]` mask of the events that count towards a label.
    """

    def __init__(self, forecast: Forecast, data: HeteroData, parsed: ParsedTables) -> None:
        self.forecast, self.data = forecast, data
        self.parsed, self.tables = parsed, parsed.tables
        self.graph = read_graph(data, forecast.events, 'auto')
        try:
            times = self.graph.times
        except LacksExampleTimes:
            times = None
        if times is None:
            raise ValueError(
                f"The events {forecast.events!r} have no times. Name their column in 'time'"
            )
        times.check()
        self.times = times
        self.chains = parsed.chains(forecast.events)
        self.chain = chain_to_entities(forecast, parsed)
        self.entity = self.follow(self.chain)
        given = {str(name): stamps.at for name, stamps in times.own.items()}
        self.row_times = inherited_times(self.graph, given)
        self.time = self.row_times[forecast.events]
        for length in range(1, len(self.chain)):
            if (table := self.end(self.chain[:length])) in self.row_times:
                rows = self.follow(self.chain[:length])
                self.time = np.maximum(self.time, np.append(self.row_times[table], ALWAYS)[rows])
        self.unmatched: list[str] = []
        self.is_counted = self._find_counted()

    def end(self, chain: Chain) -> str:
        """Returns the table that `chain` leads to."""
        return chain[-1][2] if chain else self.forecast.events

    def follow(self, chain: Chain) -> ndarray:
        """Returns the `[m]` row that `chain` leads to from each event, or -1."""
        return self.parsed.follow(self.forecast.events, chain)

    def column(self, name: Hashable) -> tuple[Any, ndarray]:
        """Returns a column of the events or of a joined table, and each event's `[m]` row in it.

        `name` is that of the column, alone or after that of its table or its chain. A column of
        the events themselves wins over any other, and so does one whose chain is spelt out.
        """
        matches = {}
        for chain in self.chains:
            table = self.tables[self.end(chain)]
            for column in (*table.columns, *filter(None, table.index.names)):
                full_name = f'{_dotted(chain)}.{column}' if chain else column
                if name in (column, f'{self.end(chain)}.{column}', full_name):
                    matches[full_name] = chain, column
            if matches and (not chain or name in matches):
                matches = {name: matches[name]} if chain else matches
                break
        if len(matches) != 1:
            cure = f'It may be {list(matches)}: pass one of those' if matches else ADD_COLUMN
            raise ValueError(
                f'{name!r} must be one column of {self.forecast.events!r} or of a table that it is '
                f'joined to. {cure}'
            )
        ((chain, column),) = matches.values()
        table = self.tables[self.end(chain)]
        return key_values(self.end(chain), table, column), self.follow(chain)

    def _find_counted(self) -> ndarray:
        """Returns the `[m]` mask of the events that have an entity and a time, and pass `where`."""
        import pandas as pd

        is_counted = (self.entity >= 0) & (self.time > ALWAYS)
        for name, wanted in self.forecast.filters().items():
            values, rows = self.column(name)
            known = _in_type_of(values, [value for value in wanted if pd.notna(value)])
            wants_missing = len(known) < len(wanted)
            passes = np.where(values.isna(), wants_missing, np.asarray(values.isin(known), bool))
            had_any = is_counted.any()
            is_counted &= np.append(passes, wants_missing)[rows]
            present = values[passes].drop_duplicates()
            absent = [value for value in known if not present.isin([value]).any()]
            if had_any and not is_counted.any():
                problem = f"'where' matches no event once {name!r} must be in {wanted[:5]}"
            elif had_any and absent:
                problem = f"'where' names {absent[:5]}, which {name!r} lacks"
            else:
                continue
            others = f'That column has values such as {values.dropna().unique().tolist()[:5]}'
            self.unmatched.append(f'{problem}. {others}. {ADD_COLUMN}')
        return is_counted

    def check_some_count(self) -> None:
        """Refuses events of which none counts towards a label."""
        if not self.is_counted.any():
            lacking = f'No row of {self.forecast.events!r} has a time and an entity'
            raise ValueError(self.unmatched[-1] if self.unmatched else lacking)

    @cached_property
    def activity(self) -> 'Events':
        """The events of `active_in`, or these if that names no other table that links."""
        forecast = self.forecast
        if forecast.active_in in (None, forecast.events, forecast.entities):
            return self
        return Events(activity_of(forecast, self.parsed), self.data, self.parsed)

    def values(self) -> ndarray:
        """Returns each event's float64 `[m]` value in the forecast's `column`, or NaN."""
        name = self.forecast.column
        values, rows = self.column(name)
        column = read_column(self.forecast.events, str(name), values, 'number')
        unread = values if values.dtype.kind in 'mM' else values[column.is_missing]
        if strays := [value for value in unread.dropna().unique() if str(value).strip()]:
            raise ValueError(f'{name!r} must hold numbers, but has {strays[:5]}')
        assert column.numbers is not None
        return np.append(np.where(column.is_missing, np.nan, column.numbers), np.nan)[rows]

    def span_at(self, time: Any) -> int:
        """Returns the ticks in the day of an event at `time`, or minus those in its period.

        The result is 0 unless the table that gives this time names days or periods.
        """
        for chain in self.chains:
            stamps = self.times.own.get(self.end(chain))
            if stamps is not None and (rows := np.flatnonzero(stamps.at == time)).size > 0:
                spans, day = stamps.span, SECONDS_PER_DAY * (self.times.per_second or 1)
                has_spans = spans is not None and are_days(stamps.at, spans, day)
                return int(spans[rows[0]]) if has_spans and spans is not None else 0
        return 0


def _in_type_of(column: Any, values: list[Any]) -> list[Any]:
    """Returns `values` as a `column` holds them. A model stores dates and decimals as text."""
    import pandas as pd

    if column.dtype.kind == 'M':
        return [pd.Timestamp(value) for value in values]
    if pd.api.types.is_bool_dtype(column) or not pd.api.types.is_numeric_dtype(column):
        distinct = column.dropna().unique() if column.dtype == object else ()
        spelt = {str(value): value for value in distinct if not isinstance(value, str)}
        return [spelt.get(value, value) if isinstance(value, str) else value for value in values]
    # `read_tables` gives a short decimal as a float.
    numbers = pd.to_numeric(pd.Series(values, dtype=object), errors='coerce')
    are_spelt = [isinstance(value, (str, Decimal)) for value in values] & numbers.notna().to_numpy()
    return [*np.where(are_spelt, numbers.astype(object), pd.Series(values, dtype=object))]


def activity_of(forecast: Forecast, parsed: ParsedTables) -> Forecast:
    """Returns a forecast of the rows of `active_in`. It keeps `link` only where that is needed."""
    assert forecast.active_in is not None
    activity = Forecast(forecast.entities, forecast.active_in, forecast.horizon)
    has_several = len(_chains_to_entities(activity, parsed)) > 1
    return replace(activity, link=forecast.link) if has_several else activity


def _chains_to_entities(forecast: Forecast, parsed: ParsedTables) -> dict[str, Chain]:
    """Returns each chain from the events to the entities, by its name."""
    chains = {}
    for chain in parsed.chains(forecast.events)[1:]:
        *on_the_way, last = (parent for _, _, parent in chain)
        if last == forecast.entities and last not in on_the_way:
            chains[_dotted(chain)] = chain
    return chains


def chain_to_entities(forecast: Forecast, parsed: ParsedTables) -> Chain:
    """Returns the one chain from the events to the entities, among those that `link` allows."""
    entities, events, link = forecast.entities, forecast.events, forecast.link
    chains = _chains_to_entities(forecast, parsed)
    if not chains:
        raise ValueError(
            f'No chain of up to {MAX_LINKS} links leads from {events!r} to {entities!r}. Add '
            f'the link, as in links={ {events: {"COLUMN": entities}} }'
        )
    first = '+'.join(map(str, link)) if isinstance(link, tuple) else link
    named = [name for name in chains if link is None or f'{name}.'.startswith(f'{first}.')]
    if len(named) != 1:
        raise ValueError(
            f'The chains from {events!r} to {entities!r} are {list(chains)}. Pass the one that '
            "is meant as 'link'"
        )
    return chains[named[0]]


def _dotted(chain: Chain) -> str:
    """Returns the name of `chain`, such as 'order.customer'."""
    return '.'.join(link[1] for link in chain)
