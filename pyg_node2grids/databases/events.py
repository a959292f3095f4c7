"""The events of a `Forecast`: whose each is, when it happened, and what it counts."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy import ndarray
from torch_geometric.typing import EdgeType

from ..graph import Graph
from ..graph.times import ALWAYS, inherited_times
from .forecast import Forecast

MAX_LINKS = 3  # As far as a stream reaches.
Chain = tuple[EdgeType, ...]  # Links from the events, each from a row to its parent.


class Events:
    """The rows of the graph's target type, which are those of `tables[forecast.events]`.

    Attributes:
        chain: That which leads to the entities.
        owner: The row of each one's entity, or -1.
        time: The latest along the chain, in ticks, or `ALWAYS` where none is known.
        times: Those of each table that has any, its own or its parents'.
    """

    def __init__(self, forecast: Forecast, graph: Graph, tables: Mapping[str, Any]) -> None:
        assert graph.times is not None
        self.forecast, self.graph, self.tables = forecast, graph, tables
        self.chains = self._chains()
        self.chain = self._chain_to_entities()
        self.owner = self.follow(self.chain)
        self.times = inherited_times(
            graph, {str(name): own.at for name, own in graph.times.own.items()}
        )
        self.time = self.times[forecast.events]
        for length in range(1, len(self.chain)):
            if (table := self.end(self.chain[:length])) in self.times:
                of_parents = np.append(self.times[table], ALWAYS)[self.follow(self.chain[:length])]
                self.time = np.maximum(self.time, of_parents)

    def end(self, chain: Chain) -> str:
        return chain[-1][2] if chain else self.forecast.events

    def follow(self, chain: Chain) -> ndarray:
        """For each event, the row that `chain` leads to, or -1."""
        rows = np.arange(self.graph.num_nodes)
        for link in chain:
            edges = self.graph.stored_edges(link)
            parents = np.full(len(self.graph.nodes[link[0]]) + 1, -1)
            parents[edges.source.numpy()] = edges.target.numpy()
            rows = parents[rows]
        return rows

    def _chains(self) -> list[Chain]:
        """All that leave no table twice, the empty one first."""
        found: list[Chain] = [()]
        for chain in found:
            if len(chain) < MAX_LINKS and self.end(chain) not in [link[0] for link in chain]:
                found += [
                    (*chain, link)
                    for link in self.graph.declared_links
                    if link[0] == self.end(chain)
                ]
        return found

    def _chain_to_entities(self) -> Chain:
        entities, events, link = self.forecast.entities, self.forecast.events, self.forecast.link
        chains = {
            _dotted(chain): chain
            for chain in self.chains
            if chain
            and self.end(chain) == entities
            and entities not in [each[2] for each in chain[:-1]]
        }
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
        """A column of the events or of a joined table, and the row of it that each event has."""
        found = {}
        for chain in self.chains:
            table = self.tables[self.end(chain)]
            for column in (*table.columns, *filter(None, table.index.names)):
                by_chain = f'{_dotted(chain)}.{column}' if chain else column
                if name in (column, f'{self.end(chain)}.{column}', by_chain):
                    found[by_chain] = chain, column
            if found and (not chain or name in found):
                found = {name: found[name]} if chain else found
                break
        if len(found) != 1:
            cure = f'It may be {list(found)}: pass one of those' if found else 'None has it'
            raise ValueError(
                f'{name!r} must be one column of {self.forecast.events!r} or of a table that it is '
                f'joined to. {cure}'
            )
        ((chain, column),) = found.values()
        table = self.tables[self.end(chain)]
        values = table[column] if column in table.columns else table.index.get_level_values(column)
        return values, self.follow(chain)

    def are_counted(self) -> ndarray:
        """Which of the events that have an entity and a time pass `where`."""
        import pandas as pd

        is_counted = (self.owner >= 0) & (self.time > ALWAYS)
        if not is_counted.any():
            raise ValueError(f'No row of {self.forecast.events!r} has a time and an entity')
        for name, wanted in self.forecast.filters().items():
            values, rows = self.column(name)
            known = [value for value in wanted if pd.notna(value)]
            takes_gaps = len(known) < len(wanted)
            matches = np.where(values.isna(), takes_gaps, np.asarray(values.isin(known), bool))
            is_counted &= np.append(matches, takes_gaps)[rows]
            if not is_counted.any():
                raise ValueError(
                    f"'where' matches no event once {name!r} must be in {wanted[:5]}. That column "
                    f'has values such as {values.dropna().drop_duplicates().tolist()[:5]}'
                )
        return is_counted

    def values(self) -> ndarray:
        """Those of the forecast's `column`, with NaN for none."""
        import pandas as pd

        values, rows = self.column(self.forecast.column)
        try:
            if values.dtype.kind in 'mM':
                raise ValueError('it holds times')
            numbers = pd.to_numeric(values).to_numpy(float, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise ValueError(f'{self.forecast.column!r} must hold numbers: {error}') from None
        return np.append(numbers, np.nan)[rows]


def _dotted(chain: Chain) -> str:
    return '.'.join(link[1] for link in chain)
