"""Reads the `time` of `from_tables`: where each table's times come from, and how old each row is.

Times are float64 here, in seconds for dates, and NaN where a row has none. They serve to decide
what is read. A model compares the exact ones of the graph.
"""

from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch_geometric.typing import EdgeType

from ..graph.dates import SECONDS_PER_DAY, Dates, are_days
from ..graph.inheritance import inherit
from ..graph.times import ALWAYS, check_complete, read_time_values
from ..tables.problems import Problems
from .keys import key_values
from .parsed import ParsedTables

STRAYS, MOST = 0.02, 0.5  # These are shares for `Moments.are_later`.
TYPOS = 3


class Moments(NamedTuple):
    """The `[n]` times `at` of some rows, each of which lasts for `span`, as a day does."""

    at: np.ndarray
    span: float = 0

    @classmethod
    def of(cls, values: Dates | Tensor) -> 'Moments':
        if isinstance(values, Tensor):
            return cls(values.double().numpy())
        has_days = are_days(values.seconds, values.span, SECONDS_PER_DAY)
        return cls(values.stored.numpy(), has_days * np.abs(values.span).max(initial=0))

    def take(self, rows: np.ndarray) -> 'Moments':
        """Returns the times of `rows`. Row -1 has none."""
        return Moments(np.append(self.at, np.nan)[rows], self.span)

    def are_later(self, others: 'Moments', share: float) -> bool:
        """Whether more than a `share` of these times are later than the `others` of the same rows.

        Rows in which the two overlap tell nothing, and do not count. Nor do a few typos.
        """
        lag = self.at - others.at
        later = np.count_nonzero((lag > 0) & (lag >= others.span))
        earlier = np.count_nonzero((lag < 0) & (-lag >= self.span))
        return bool(later > max(share * (later + earlier), min(TYPOS, STRAYS * len(lag))))


class Timeline:
    """A timeline gives the rows of `parsed` their times, by the `entries` of `time`.

    Args:
        entries: For a table, its column or link, or `None`. So is a table that has no entry.

    Attributes:
        columns: For each table with times of its own, their column.
        given: Those times. Days without a time zone are in `zone`.
        zone: The time zone of the first table that has one.
        links: The links that are read, which leaves out those to later rows.
        time_links: The links by which the other tables take the times of their parents.
        times: The times of each table that has any.
        problems: What is wrong with the tables' own times.
    """

    def __init__(self, parsed: ParsedTables, entries: Mapping[str, Hashable | None]) -> None:
        self.parsed, self.entries = parsed, entries
        self.links = list(parsed.parents)
        self._named = {
            link[0]: link
            for link in self.links
            if entries.get(link[0]) == parsed.keys[link] and self._leads_to_times(link)
        }
        self.columns = {
            table: entry
            for table, entry in entries.items()
            if entry is not None and table not in self._named
        }
        self.given: dict[str, Dates | Tensor] = {}
        self.zone: str | None = None
        self.problems = Problems()
        self._read_columns()
        self._own = {table: Moments.of(values) for table, values in self.given.items()}
        # A table's links are judged by its parents' times, so those are settled first.
        for table in sorted(parsed.tables, key=self._order):
            for link in self._links_to_later_rows(table):
                self.links.remove(link)
        self.time_links = self._time_links()
        self.times = self._inherited()
        self._ages: dict[str, Moments | None] = {}

    def _read_columns(self) -> None:
        """Reads the tables' own times, and notes those that are incomplete or not comparable."""
        for table, column in self.columns.items():
            with self.problems.noting():
                values = key_values(table, self.parsed.tables[table], column)
                times = read_time_values(f'{table}.{column}', values)
                check_complete(f'{table}.{column}', times)
                self.given[table] = times
        dated = {name: values for name, values in self.given.items() if isinstance(values, Dates)}
        self.zone = next((dates.zone for dates in dated.values() if dates.is_zoned), None)
        self.given |= {table: dates.in_zone(self.zone) for table, dates in dated.items()}
        if len(forms := self.forms()) > 1:
            listed = ', and '.join(f'{name!r} has {form}' for form, name in forms.items())
            self.problems.append(
                f'The times cannot be compared: {listed}. Give all in one form, as with '
                "'pandas.to_datetime' or '.dt.tz_localize'"
            )

    def forms(self) -> dict[str, str]:
        """Returns each `form_of` the given times, with a table that has it."""
        tables = [table for table in self.given if len(self.parsed.tables[table]) > 0]
        return {form_of(self.given[table]): table for table in tables}

    def _ancestors(self, table: str, without: str | None = None) -> list[str]:
        """Returns `table`, and all that it may take times from, other than through `without`."""
        tables = [table]
        for child in tables:  # The list grows as it is read.
            if self.entries.get(child) is None:
                parents = {link[2] for link in self.links if link[0] == child}
                tables += sorted(parents - {*tables, without})
        return tables

    def _order(self, table: str) -> tuple[bool, int]:
        return self.entries.get(table) is not None, len(self._ancestors(table))

    def _leads_to_times(self, link: EdgeType) -> bool:
        """Whether the parent of `link` has times, and not only from the table of `link`."""
        tables = self._ancestors(link[2], without=link[0]) if link[2] != link[0] else []
        return any(self.entries.get(table) is not None for table in tables)

    def timed_parents(self, table: str) -> list[EdgeType]:
        """Returns the links by which `table` takes its times. Several are ambiguous."""
        if self.entries.get(table) is not None:
            return [self._named[table]] if table in self._named else []
        return [link for link in self.links if link[0] == table and self._leads_to_times(link)]

    def _time_links(self) -> list[EdgeType]:
        """Returns the `timed_parents` of all tables, and the links that lead back to such a table.

        By those, a reply is no earlier than the row that it replies to.
        """
        chosen = [link for table in self.parsed.tables for link in self.timed_parents(table)]
        heirs = {link[0] for link in chosen}
        inner = [link for link in self.links if link[0] in heirs and link[2] in heirs]
        return chosen + [link for link in inner if not self._leads_to_times(link)]

    def _inherited(self, without: str | None = None) -> dict[str, Moments]:
        """Returns the times of each table that has any, as if the table `without` had none."""
        own = {name: moments for name, moments in self._own.items() if name != without}
        edges = {link: self.parsed.edges(link) for link in self._time_links() if link[0] != without}
        sizes = {name: len(table) for name, table in self.parsed.tables.items()}
        times = inherit({name: own[name].at for name in own}, edges, sizes)
        span = max((moments.span for moments in own.values()), default=0)
        for name in (name for name in times if name not in own):
            own[name] = Moments(np.where(times[name] > ALWAYS, times[name], np.nan), span)
        return own

    def of_parents(self, link: EdgeType, times: dict[str, Moments] | None = None) -> Moments:
        """Returns the time of each row's parent by `link`, by these or other `times`."""
        rows = self.parsed.parents[link][:-1]
        moments = (self.times if times is None else times).get(link[2])
        return Moments(np.full(len(rows), np.nan)) if moments is None else moments.take(rows)

    def _links_to_later_rows(self, table: str) -> list[EdgeType]:
        """Returns the links of `table` whose parents are later than the rows that link to it.

        Where the table has an entry, a link does not date its rows, so most must be later.
        """
        links = [link for link in self.parsed.links_of(table) if self._leads_to_times(link)]
        links = [link for link in links if link != self._named.get(table)]
        links = [link for link in links if not self.parsed.is_declared(table, link[1])]
        if not links or not self.parsed.links_to(table):
            return []
        times = self._inherited(without=table)
        if (first := self.first_linked(table, times)) is None:
            return []
        if table in self._own:
            first = first._replace(at=np.maximum(first.at, self._own[table].at))
        share = STRAYS if self.entries.get(table) is None else MOST
        return [link for link in links if self.of_parents(link, times).are_later(first, share)]

    def linked(
        self, table: str, times: dict[str, Moments], seen: Collection[str] = ()
    ) -> list[tuple[np.ndarray, Moments]]:
        """Returns, for each link to `table` from timed rows, their parents and their times.

        A row without a time counts as old as the first timed row that links to it.
        """
        found = []
        for link in self.parsed.links_to(table):
            child = link[0]
            if link in self.links and child not in (table, *seen):
                moments = times.get(child) or self.first_linked(child, times, (*seen, table))
                found += [] if moments is None else [(self.parsed.parents[link][:-1], moments)]
        return found

    def first_linked(
        self, table: str, times: dict[str, Moments], seen: Collection[str] = ()
    ) -> Moments | None:
        """Returns the time of the first row that links to each row, if any timed table does."""
        if not (linked := self.linked(table, times, seen)):
            return None
        first = np.full(len(self.parsed.tables[table]) + 1, np.nan)
        for parents, moments in linked:
            np.fmin.at(first, parents, moments.at)
        return Moments(first[:-1], max(moments.span for _, moments in linked))

    def ages(self, table: str) -> Moments | None:
        """Returns how old each row counts: by its time, its first timed child, or its parent's."""
        if table not in self._ages:
            self._ages[table] = self.times.get(table) or self.first_linked(table, self.times)
            for link in self.parsed.links_of(table):
                if self._ages[table] is None and (ages := self.ages(link[2])) is not None:
                    self._ages[table] = ages.take(self.parsed.parents[link][:-1])
        return self._ages[table]

    def check_not_late(self, table: str) -> None:
        """Notes a problem if `table` has times of its own that are `is_late`."""
        if table in self.given and self.is_late(table):
            self.parsed.problems.append(
                f"'{table}.{self.columns[table]}' is later than most rows that link to it, as a "
                "stamp of loading is, so nothing would be known of them. In 'time', give "
                f'{table!r} an earlier column, or None'
            )

    def is_late(self, table: str) -> bool:
        """Whether the own times of `table` are later than most rows that link to it."""
        if not (linked := self.linked(table, self._inherited(without=table))):
            return False
        parents = np.concatenate([rows for rows, _ in linked])
        children = np.concatenate([moments.at for _, moments in linked])
        span = max(moments.span for _, moments in linked)
        return self._own[table].take(parents).are_later(Moments(children, span), MOST)


def form_of(values: Dates | Tensor) -> str:
    """Returns what an error calls the form of some times. Only those of one form are comparable."""
    if isinstance(values, Tensor):
        return 'numbers'
    return f'dates {"with" if values.is_zoned else "without"} a time zone'
