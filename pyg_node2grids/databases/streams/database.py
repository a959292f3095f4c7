"""Reads one graph as tables of rows: their links, when each is known, and their columns.

An array with a value for each row of a table has one more at its end, which stands for row -1: no
row. So a missing link needs no test.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy import ndarray

from ...encoding.request import Request
from ...features import Columns, RawFeatures, Schema
from ...features.narrow import narrow_columns
from ...features.tokens import as_text
from ...files import stored_as
from ...graph import Graph, known_labels
from ...graph.dates import SECONDS_PER_DAY
from ...graph.relations import attribute, edge_features
from ...graph.times import ALWAYS, NEVER, Stamps, inherited_times, later
from ...tasks import Task
from .expressions import JoinPath
from .layout import EdgeTable, Links

Method = TypeVar('Method', bound=Callable[..., Any])
MAX_NUMBERS = 512
COMPONENT = 'component '  # Starts the name of each of a table's `components`.


@stored_as('rules')
@dataclass(frozen=True)
class Rules:
    """How a model reads a database.

    Attributes:
        include_cutoff: Whether an example reads the rows of exactly its own time.
        daily: The times, as `(table, '')`, and the columns of dates that name days.
        asks_by_day: Whether the examples do. If not, such a day is known when it ends.
        schemas: For each table, its numbers and the tokens of its strings.
        components: For a table with a wide `x` that has no names, its leading ones.
    """

    links: Links
    edge_tables: dict[str, EdgeTable]
    include_cutoff: bool
    daily: tuple[tuple[str, str], ...] = ()
    asks_by_day: bool = True
    schemas: dict[str, Schema] = field(default_factory=dict)
    components: dict[str, Columns] = field(default_factory=dict)


class Timing(NamedTuple):
    time: ndarray  # Each row's, or the end of its span.
    known: ndarray  # The earliest time of an example that may read it.


class Categories(NamedTuple):
    codes: ndarray  # For each row of the table, one of `matrix`. 0 is no value.
    matrix: Any  # Sparse `[codes, values]`, with a 1 for each value that a code has.
    values: Sequence[Any]


def remembered(method: Method) -> Method:
    @wraps(method)
    def once(self: 'Database', *arguments: Hashable) -> Any:
        key = method.__name__, *arguments
        if key not in self.memo:
            self.memo[key] = method(self, *arguments)
        return self.memo[key]

    return once  # type: ignore[return-value]


class Database:
    def __init__(
        self, graph: Graph, rules: Rules, task: Task | None, delay: float | str | None, missing: str
    ) -> None:
        assert graph.times is not None
        self.graph, self.times, self.target = graph, graph.times, graph.target_type
        self.rules, self.links = rules, rules.links
        self.task, self.delay, self.missing = task, delay, missing
        self.asked = self.times.asked.at
        self.per_unit = self.times.per_second or 1  # The ticks in a second, or in 1.
        self.per_age = self.per_unit * SECONDS_PER_DAY if self.times.per_second else 1
        self.memo: dict[Hashable, Any] = {}

    @classmethod
    def of(cls, request: Request, rules: Rules) -> 'Database':
        settings = request.settings
        return cls(request.graph, rules, request.task, settings.label_delay, settings.missing)

    def size(self, table: str) -> int:
        is_of_edges = table in self.rules.edge_tables
        return len(self.edge_rows(table) if is_of_edges else self.graph.of_type(table))

    def end(self, table: str, path: JoinPath) -> str:
        return self.end(self.links[table][path[0]].parent, path[1:]) if path else table

    @remembered
    def edge_rows(self, table: str) -> ndarray:
        """Those of a table of edges among the stored ones. A bare edge counts once."""
        spec = self.rules.edge_tables[table]
        edges = self.graph.stored_edges(spec.store)
        source, target = (ends.cpu().long().numpy() for ends in (edges.source, edges.target))
        keep = (source != target) | (len(set(self.graph.ends(spec.store))) > 1)
        if spec.edge_types and len(keep) > 0:
            keep &= np.isin(attribute(self.graph, 'edge_type'), spec.edge_types) != spec.leaves
        rows = np.flatnonzero(keep)
        if spec.keys or spec.store in self.times.own:
            return rows
        return rows[np.unique((source << 32 | target)[rows], return_index=True)[1]]

    @remembered
    def parents(self, table: str, name: str) -> ndarray:
        link = self.links[table][name]
        edges = self.graph.stored_edges(link.store)
        ends = edges.source.cpu().numpy(), edges.target.cpu().numpy()
        if table in self.rules.edge_tables:
            return np.append(ends[link.end][self.edge_rows(table)], -1).astype(np.int64)
        found = np.full(self.size(table) + 1, -1)
        found[ends[1 - link.end]] = ends[link.end]
        if (found[ends[1 - link.end]] != ends[link.end]).any():
            raise ValueError(
                f'In training, {link.store} gave each {table!r} one {link.parent!r} at most, but '
                'here some have several. Keep one of each, or train anew on this graph'
            )
        return found

    def follow(
        self, table: str, path: JoinPath, rows: ndarray, now: ndarray, asks: bool
    ) -> ndarray:
        """The rows that `path` leads to. One that is later than `now` counts as missing.

        Args:
            asks: Whether `rows` are examples. They read a joined row of their own time too.
        """
        for name in path:
            rows, table = self.parents(table, name)[rows], self.links[table][name].parent
            if self.is_timed(table) or (table == self.target and self.graph.origin is not None):
                timing = self.timing(table)
                is_joined = asks and table != self.target
                rows = np.where((timing.time if is_joined else timing.known)[rows] <= now, rows, -1)
        return rows

    @remembered
    def is_timed(self, table: str) -> bool:
        return bool((self.timing(table).time[:-1] > ALWAYS).any())

    def own_stamps(self, table: str) -> Stamps | None:
        if table not in self.rules.edge_tables:
            return self.times.own.get(table)
        stamps = self.times.own.get(self.rules.edge_tables[table].store)
        rows = self.edge_rows(table)
        return stamps and Stamps(
            stamps.at[rows], None if stamps.span is None else stamps.span[rows]
        )

    def takes_time(self, table: str) -> bool:
        """Whether a row is no earlier than those that it links to."""
        is_child = self.graph.unit is not None and table not in self.times.own
        return is_child or table in self.rules.edge_tables

    @remembered
    def timing(self, table: str, but: str | None = None) -> Timing:
        """When the rows are known. With `but`, they take no time from that link."""
        if but is None and table in self.graph.nodes:
            time, known = (
                np.append(each.get(table, self._always(table)), NEVER) for each in self._of_nodes()
            )
        else:
            time, known = self._timing(
                self.own_stamps(table) or Stamps(self._always(table)), table, ''
            )
            for name in (name for name in self.links[table] if name != but):
                rows, of_parents = (
                    self.parents(table, name)[:-1],
                    self.timing(self.links[table][name].parent),
                )
                for own, theirs in zip((time, known), of_parents, strict=True):
                    np.maximum(own[:-1], theirs[rows], out=own[:-1], where=rows >= 0)
        if table == self.target and self.graph.unit is not None and self.rules.include_cutoff:
            np.maximum(known, later(time, 0), out=known)  # No example reads another of its time.
        if table == self.target and self.graph.origin is not None:
            known[np.setdiff1d(np.arange(self.size(table)), self.graph.origin)] = NEVER
        return Timing(time, known)

    def _always(self, table: str) -> ndarray:
        return np.full(self.size(table), ALWAYS, self.asked.dtype)

    @remembered
    def _of_nodes(self) -> list[dict[str, ndarray]]:
        """Both parts of the `Timing` of each type that has times, its own or its parents'."""
        own = {
            name: self._timing(stamps, name, '')
            for name, stamps in self.times.own.items()
            if isinstance(name, str)
        }
        if self.target in own and self.graph.unit is not None and self.rules.include_cutoff:
            np.maximum(
                own[self.target].known, later(own[self.target].time, 0), out=own[self.target].known
            )
        return [
            inherited_times(self.graph, {name: each[i][:-1] for name, each in own.items()})
            for i in (0, 1)
        ]

    def _timing(self, stamps: Stamps, table: str, column: str) -> Timing:
        time = np.append(stamps.at, NEVER).astype(self.asked.dtype, copy=False)
        known = time.copy() if self.rules.include_cutoff else later(time, 0)
        if stamps.span is not None:
            ends_late = (table, column) in self.rules.daily and not self.rules.asks_by_day
            length = np.abs(stamps.span) if ends_late else (-stamps.span).clip(min=0)
            time[:-1] += length
            np.copyto(known[:-1], time[:-1], where=length > 0)
        return Timing(time, known)

    @remembered
    def date_stamps(self, table: str, column: str) -> Stamps:
        parts = map(self.times.of_dates, self.graph.of_type(table).dates(column))
        return Stamps(*map(np.concatenate, zip(*parts, strict=True)))

    @remembered
    def dates(self, table: str, column: str) -> Timing:
        return self._timing(self.date_stamps(table, column), table, column)

    @remembered
    def labels(self) -> ndarray:
        """`[N + 1, outputs]`, as from `Task.as_input`, with NaN for an unknown one."""
        assert self.task is not None
        nodes = torch.arange(len(self.graph.target))
        known = known_labels(self.graph.target, nodes, self.task, None).numpy()
        known = np.pad(known, ((0, 1), (0, 0)))
        return np.where(known[:, -1:] > 0, known[:, :-1], np.nan)

    def typical_labels(self) -> ndarray:
        """`[outputs]`: the mean of `labels` in training."""
        assert self.task is not None
        return self.task.typical_input().numpy()

    @remembered
    def label_times(self) -> ndarray:
        assert self.delay is not None
        known = later(self.asked, self.times.length('label_delay', self.delay))
        return np.where(np.isnan(self.labels()[:, 0]), NEVER, np.append(known, NEVER))

    def ages(self, now: ndarray, times: ndarray) -> ndarray:
        """In days, or the unit of the times. What is not yet there, or always was, has none."""
        return np.where((times > ALWAYS) & (times <= now), (now - times) / self.per_age, np.nan)

    @remembered
    def features(self, table: str) -> RawFeatures | None:
        """Of a table of edges, those of all the stored edges."""
        if (spec := self.rules.edge_tables.get(table)) is None:
            return self.graph.of_type(table).raw if self.size(table) > 0 else None
        return edge_features(self.graph, spec.store, spec.keys) if spec.keys else None

    def rows_until(self, table: str, until: float) -> ndarray:
        return np.flatnonzero(
            (self.timing(table).time <= until) & (self.timing(table).known < NEVER)
        )

    def is_daily(self, stamps: Stamps, rows: ndarray) -> bool:
        """Whether the dates of `rows` have no time of day."""
        if self.times.per_second is None:
            return False
        at = stamps.at[rows]
        is_day = at % self.per_age == 0 if stamps.span is None else stamps.span[rows] != 0
        return bool(is_day.all())

    def date_columns(self, table: str) -> list[str]:
        features = self.features(table)
        kinds = {} if features is None else features.parts[0].kinds
        return [column for column, kind in kinds.items() if kind == 'date']

    def reads_numbers(self, table: str) -> bool:
        """A very wide `x` is read by its components alone."""
        return table not in self.rules.components or self.rules.schemas[table].width <= MAX_NUMBERS

    def _of_rows(self, table: str, values: ndarray, none: float) -> ndarray:
        is_of_edges = table in self.rules.edge_tables
        return np.append(
            values[self.edge_rows(table)] if is_of_edges else values, values.dtype.type(none)
        )

    @remembered
    def _matrix(self, table: str, of_components: bool) -> tuple[dict[str, int], ndarray]:
        """The place of each column of numbers, and their values `[columns, rows]`."""
        features, schema = self.features(table), self.rules.schemas[table]
        assert features is not None
        if of_components:
            narrow = narrow_columns(
                self.rules.components[table], features, torch.arange(features.num_rows)
            )
            return {f'{COMPONENT}{i}': i for i in range(narrow.size(1))}, narrow.t().float().numpy()
        x = features.read(schema)[0]
        values = np.empty(
            (x.width, x.num_rows), np.float64 if x.dtype == torch.double else np.float32
        )
        for rows, part in x.chunks(torch.device('cpu')):
            values[:, rows] = part.dense().detach().to(torch.from_numpy(values).dtype).t()
        has_gaps = features.parts[0].marks_gaps or table in self.rules.edge_tables
        allows_nan = self.missing == 'mean' or (self.missing == 'auto' and has_gaps)
        if (is_bad := (np.isinf(values) if allows_nan else ~np.isfinite(values)).any(0)).any():
            features.refuse_row(int(is_bad.argmax()))
        return {name: i for i, name in enumerate(schema.values())}, values

    @remembered
    def numbers(self, table: str, column: str) -> ndarray:
        if self.features(table) is None:  # It has no rows.
            return np.full(1, np.nan)
        if column == 'node_type' and self.graph.node_type is None:
            return np.append(attribute(self.graph, column).numpy(), np.nan)
        is_component = table in self.rules.components and column.startswith(COMPONENT)
        places, values = self._matrix(table, is_component)
        return self._of_rows(table, values[places[column]], np.nan)

    @remembered
    def graphs(self, table: str) -> ndarray:
        """The number of each row's graph."""
        if table in self.rules.edge_tables:
            name, link = next(iter(self.links[table].items()))
            return self.graphs(link.parent)[self.parents(table, name)]
        sizes = self.graph.of_type(table).sizes
        return np.append(np.repeat(np.arange(len(sizes)), sizes), -1)

    @remembered
    def categories(self, table: str, kind: str, column: str) -> Categories:
        """Those of a `Field` of the kind 'tokens', 'codes' or 'ids'."""
        from scipy import sparse

        features = self.features(table)
        if kind == 'tokens' and features is not None:
            schema = self.rules.schemas[table]
            at = [each.column for each in schema.vocabularies].index(column)
            tokens = features.read(schema)[1][at]
            return Categories(
                np.append(tokens.codes, 0),
                (tokens.of_all > 0).astype(float),
                tokens.vocabulary.tokens,
            )
        values: list[Any] = []
        codes = np.zeros(1, np.int64)
        if kind == 'ids':  # In each graph, rows without ids count from 0.
            nodes = self.graph.of_type(table)
            rows = (row for size in nodes.sizes for row in range(size))
            values = list(
                map(as_text, nodes.names(torch.arange(len(nodes))) if nodes.has_ids else rows)
            )
            codes = np.append(np.arange(1, len(values) + 1), 0)
        elif features is not None:
            numbers = self.numbers(table, column)
            distinct = np.unique(numbers)[:-1]  # The last is NaN.
            codes, values = (
                (distinct.searchsorted(numbers) + 1) % (len(distinct) + 1),
                distinct.tolist(),
            )
        return Categories(codes, sparse.eye(len(values) + 1, len(values), -1, format='csr'), values)

    def codes(self, table: str, column: str) -> ndarray:
        """Equal where rows have the same value, and -1 where they have none."""
        is_string = any(each.column == column for each in self.rules.schemas[table].vocabularies)
        return self.categories(table, 'tokens' if is_string else 'codes', column).codes - 1


class DatabaseInUnits(Database):
    """Its labels are the user's own, and not scaled and clipped as a net reads them."""

    @remembered
    def labels(self) -> ndarray:
        target, task = self.graph.target, self.task
        if task is None or not target.has('y'):
            return super().labels()
        labels = task.decode(task.targets(task.encode(target.labels(torch.arange(len(target))))))
        return np.pad(labels.numpy(), ((0, 1), (0, 0)), constant_values=np.nan)

    def typical_labels(self) -> ndarray:
        assert self.task is not None
        return self.task.decode(torch.tensor(self.task.prior)).numpy()
