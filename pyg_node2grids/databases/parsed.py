"""Parses the columns and the links of all tables, and collects the problems of all of them."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from torch_geometric.typing import EdgeType

from ..checks import check_choice
from ..graph.dates import SAMPLE_VALUES
from ..tables.checks import check_index
from ..tables.kinds import DATE_KINDS, ParsedColumn, read_column, read_columns
from ..tables.problems import Problems
from .keys import ORPHANS, has_key, key_parts, key_values, link_name, parent_rows

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_LINKS = 3  # A stream reaches no further, so a model could not read the rows beyond.
Chain = tuple[EdgeType, ...]  # In a chain, each link starts at the parent of the one before it.
ByColumn = dict[Hashable, ParsedColumn]


class ParsedTables:
    """The tables of `from_tables`, with their columns and their links read.

    A link is named as its type of edge: (table, its columns joined by '+', parent).

    Args:
        links: The argument of `from_tables`, and so is `kinds`.
        times: The column or link that `time` names for a table, if any.
        labels: The columns of labels of a table, if it has any.

    Attributes:
        columns: The columns of each table that may become features.
        dated_keys: The levels of each table's index that hold dates.
        keys: The column, or the tuple of columns, of each link.
        parents: The `[rows + 1]` parent's row of each link, or -1. The last stands for row -1.
            A link that `kinds` leaves out has none.
        orphans: The number of keys without a parent, of each link.
    """

    def __init__(
        self,
        tables: dict[str, 'DataFrame'],
        links: Mapping[str, Mapping[Hashable, str]],
        kinds: Mapping[str, Any],
        times: Mapping[str, Hashable],
        labels: Mapping[str, list[Any]],
    ) -> None:
        self.tables, self.kinds, self.labels = tables, kinds, labels
        self.problems = Problems()
        self.columns: dict[str, ByColumn] = {}
        self.dated_keys: dict[str, ByColumn] = {}
        self.keys: dict[EdgeType, Hashable] = {}
        self.parents: dict[EdgeType, np.ndarray] = {}
        self.orphans: dict[EdgeType, int] = {}
        self._features: dict[str, DataFrame] = {}
        for name, table in tables.items():
            keys = [key for key in (times.get(name), *links.get(name, ())) if key is not None]
            named = [part for key in keys for part in key_parts(table, key) if part in table]
            self._features[name] = table.drop(columns=[*named, *labels.get(name, ())])
        for name, table in tables.items():
            with self.problems.noting():
                check_index(name, table.index)
            for key, parent in links.get(name, {}).items():
                self._read_link(name, key, parent)
            self.columns[name] = read_columns(name, self._features[name], self.problems, kinds)
            self.dated_keys[name] = _dated_levels(name, table)

    def _read_link(self, name: str, key: Hashable, parent: str) -> None:
        """Finds the parents of one link. With a problem, it has none."""
        table = self.tables[name]
        link = name, link_name(table, key), parent
        self.keys[link] = key
        if (kind := self.kinds.get(f'{name}.{link[1]}', 'link')) is None:
            return
        self.parents[link] = np.full(len(table) + 1, -1)
        with self.problems.noting():
            check_choice(f'{name}.{link[1]}', kind, ('link', None))
            check_index(parent, self.tables[parent].index)
            keys = key_values(name, table, key)
            rows = parent_rows(name, keys, parent, self._features[parent])
            self.parents[link][:-1] = rows
            num_lost = table.attrs.get(ORPHANS, {}).get(key, 0)
            self.orphans[link] = num_lost + int(has_key(keys[rows < 0]).sum())

    def is_declared(self, table: str, column: Hashable) -> bool:
        """Whether `kinds` names a column or a link, so that no test decides about it."""
        return f'{table}.{column}' in self.kinds

    def links_of(self, table: str) -> list[EdgeType]:
        """Returns the links from `table` to its parents."""
        return [link for link in self.parents if link[0] == table]

    def links_to(self, table: str) -> list[EdgeType]:
        """Returns the links whose parent is `table`."""
        return [link for link in self.parents if link[2] == table]

    def edges(self, link: EdgeType) -> np.ndarray:
        """Returns the `[2, E]` rows that have a parent by `link`, and the rows of those parents."""
        rows = np.flatnonzero(self.parents[link] >= 0)
        return np.stack([rows, self.parents[link][rows]])

    def chains(self, table: str) -> list[Chain]:
        """Returns all chains from `table` that leave no table twice, the shortest first."""
        chains: list[Chain] = [()]
        for chain in chains:  # The list is the queue of the search, and grows as it is read.
            end = chain[-1][2] if chain else table
            if len(chain) < MAX_LINKS and end not in [link[0] for link in chain]:
                chains += [(*chain, link) for link in self.links_of(end)]
        return chains

    def follow(self, table: str, chain: Chain) -> np.ndarray:
        """Returns the `[rows]` row that `chain` leads to from each row of `table`, or -1."""
        rows = self.parents[chain[0]][:-1] if chain else np.arange(len(self.tables[table]))
        for link in chain[1:]:
            rows = self.parents[link][rows]
        return rows


def _dated_levels(name: str, table: 'DataFrame') -> ByColumn:
    """Returns the named levels of the index of `table` that hold dates."""
    levels = {}
    for level in filter(None, table.index.names):
        values = key_values(name, table.iloc[:: len(table) // SAMPLE_VALUES + 1], level)
        with suppress(ValueError):
            if read_column(name, str(level), values, attrs=table.attrs).kind in DATE_KINDS:
                values = key_values(name, table, level)
                levels[level] = read_column(name, str(level), values, attrs=table.attrs)
    return levels
