"""Reads the events of a `Forecast`: each one's entity and time, and what it adds to a label."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy import ndarray
from torch_geometric.data import HeteroData
from torch_geometric.typing import EdgeType

from ..graph import read_graph
from ..graph.times import ALWAYS, LacksExampleTimes, inherited_times
from .forecast import Forecast
from .streams.loops import stream_loops

MAX_LINKS = 3  # A stream reaches no further, so a model could not read the events beyond.
Chain = tuple[EdgeType, ...]  # A chain starts at the events, and each link leads to a parent.


class Events:
    """The events are the `m` rows of the table that `forecast.events` names.

    Args:
        data: The graph of `tables`, without examples.

    Attributes:
        times: The times of the graph, as they were given.
        row_times: The times of each table that has any, of its own or from its parents.
        chains: All chains of links that start at the events.
        chain: The chain that leads to the entities.
        entity: The `[m]` row of each event's entity, or -1.
        time: The `[m]` time of each event in ticks, or `ALWAYS` where none is known. It is the
            latest time along `chain`, without the entity's own.
        is_counted: The `[m]` mask of the events that count towards a label.
    """

    def __init__(self, forecast: Forecast, data: HeteroData, tables: Mapping[str, Any]) -> None:
        self.forecast, self.tables = forecast, tables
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
        self.chains = self._find_chains()
        self.chain = self._chain_to_entities()
        self.entity = self.follow(self.chain)
        given = {str(name): stamps.at for name, stamps in times.own.items()}
        self.row_times = inherited_times(self.graph, given)
        self.time = self.row_times[forecast.events]
        for length in range(1, len(self.chain)):
            if (table := self.end(self.chain[:length])) in self.row_times:
                rows = self.follow(self.chain[:length])
                self.time = np.maximum(self.time, np.append(self.row_times[table], ALWAYS)[rows])
        self.is_counted = self._find_counted()

    def end(self, chain: Chain) -> str:
        """Returns the table that `chain` leads to."""
        return chain[-1][2] if chain else self.forecast.events

    def follow(self, chain: Chain) -> ndarray:
        """Returns the `[m]` row that `chain` leads to from each event, or -1."""
        rows = np.arange(self.graph.num_nodes)
        for link in chain:
            edges = self.graph.stored_edges(link)
            parents = np.full(len(self.graph.nodes[link[0]]) + 1, -1)  # Row -1 has no parent.
            parents[edges.source.numpy()] = edges.target.numpy()
            rows = parents[rows]
        return rows

    def _find_chains(self) -> list[Chain]:
        """Returns all chains that leave no table twice, breadth first from the empty one."""
        chains: list[Chain] = [()]
        links = self.graph.declared_links
        for chain in chains:  # The list is the queue of the search, and grows as it is read.
            if len(chain) < MAX_LINKS and self.end(chain) not in [link[0] for link in chain]:
                chains += [(*chain, link) for link in links if link[0] == self.end(chain)]
        return chains

    def _chain_to_entities(self) -> Chain:
        """Returns the one chain that ends at the entities, among those that `link` allows."""
        entities, events, link = self.forecast.entities, self.forecast.events, self.forecast.link
        chains = {}
        for chain in self.chains[1:]:
            *on_the_way, last = (parent for _, _, parent in chain)
            if last == entities and entities not in on_the_way:
                chains[_dotted(chain)] = chain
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
            cure = f'It may be {list(matches)}: pass one of those' if matches else 'None has it'
            raise ValueError(
                f'{name!r} must be one column of {self.forecast.events!r} or of a table that it is '
                f'joined to. {cure}'
            )
        ((chain, column),) = matches.values()
        table = self.tables[self.end(chain)]
        values = table[column] if column in table.columns else table.index.get_level_values(column)
        return values, self.follow(chain)

    def _find_counted(self) -> ndarray:
        """Returns the `[m]` mask of the events that have an entity and a time, and pass `where`."""
        import pandas as pd

        is_counted = (self.entity >= 0) & (self.time > ALWAYS)
        if not is_counted.any():
            raise ValueError(f'No row of {self.forecast.events!r} has a time and an entity')
        for name, wanted in self.forecast.filters().items():
            values, rows = self.column(name)
            known = [value for value in wanted if pd.notna(value)]
            wants_missing = len(known) < len(wanted)
            passes = np.where(values.isna(), wants_missing, np.asarray(values.isin(known), bool))
            is_counted &= np.append(passes, wants_missing)[rows]
            if not is_counted.any():
                raise ValueError(
                    f"'where' matches no event once {name!r} must be in {wanted[:5]}. That column "
                    f'has values such as {values.dropna().drop_duplicates().tolist()[:5]}'
                )
        return is_counted

    def values(self) -> ndarray:
        """Returns each event's float64 `[m]` value in the forecast's `column`, or NaN."""
        import pandas as pd

        values, rows = self.column(self.forecast.column)
        try:
            if values.dtype.kind in 'mM':
                raise ValueError('it holds times')
            numbers = pd.to_numeric(values).to_numpy(float, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise ValueError(f'{self.forecast.column!r} must hold numbers: {error}') from None
        return np.append(numbers, np.nan)[rows]

    def by_entity(self, mask: ndarray) -> tuple[ndarray, ndarray]:
        """Sorts the events under `mask` by entity and time, and returns them in CSR form."""
        num_entities = len(self.graph.nodes[self.forecast.entities])
        return stream_loops().sort_rows(np.where(mask, self.entity, -1), self.time, num_entities)

    def span_at(self, time: Any) -> int:
        """Returns the ticks in the day or period of an event at `time`.

        The result is 0 unless the table that gives this time names only days or periods.
        """
        for chain in self.chains:
            stamps = self.times.own.get(self.end(chain))
            if stamps is not None and (rows := np.flatnonzero(stamps.at == time)).size > 0:
                spans = stamps.span
                return abs(int(spans[rows[0]])) if spans is not None and spans.all() else 0
        return 0


def _dotted(chain: Chain) -> str:
    """Returns the name of `chain`, such as 'order.customer'."""
    return '.'.join(link[1] for link in chain)
