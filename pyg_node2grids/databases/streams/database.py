"""Reads one graph as tables of rows: their links, when each row is known, and their columns.

An array with a value for each row of a table has the shape `[rows + 1]`. Its last value stands for
row -1, which is no row, so following a missing link needs no test. All times are in ticks.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy import ndarray
from torch_geometric.typing import EdgeType

from ...devices import CPU
from ...encoding.request import Request
from ...features import Columns, RawFeatures, Schema
from ...features.narrow import narrow_columns
from ...features.schema import LEFT_OUT
from ...features.tokens import as_text
from ...files import stored_as
from ...graph import known_labels
from ...graph.dates import SECONDS_PER_DAY, are_days
from ...graph.inheritance import inherited_times
from ...graph.relations import attribute, edge_features
from ...graph.times import ALWAYS, NEVER, Stamps, later
from .expressions import JoinPath
from .layout import EdgeTable, Link, Links

Method = TypeVar('Method', bound=Callable[..., Any])
MAX_NUMBERS = 512  # A wider `x` without names is read by its components alone.
COMPONENT = 'component '  # The name of each of a table's `components` starts with this.


@stored_as('rules')
@dataclass(frozen=True)
class Rules:
    """The rules say how a model reads a database. They are decided in training.

    Attributes:
        links: The links of each table.
        edge_tables: The tables whose rows are edges of the graph.
        include_cutoff: Whether an example reads the rows of exactly its own time.
        daily: The pairs (table, column) of the dates whose midnights stand for days. The column
            '' stands for the table's own times.
        asks_by_day: Whether the examples have no time of day either. If they have one, a date of
            `daily` is known only when its day ends.
        schemas: The numbers of each table, and the tokens of its strings.
        components: The leading principal components of each wide `x` that has no names.
        time_links: The `time_links` of the training graph. With them, a row that gets no time
            while others of its table do is in no stream.
        zone: The time zone in which hours and days are counted.
    """

    links: Links
    edge_tables: dict[str, EdgeTable]
    include_cutoff: bool
    daily: tuple[tuple[str, str], ...] = ()
    asks_by_day: bool = True
    schemas: dict[str, Schema] = field(default_factory=dict)
    components: dict[str, Columns] = field(default_factory=dict)
    time_links: tuple[EdgeType, ...] | None = None
    zone: str = 'UTC'

    def tables_by_day(self, examples: str | None) -> list[str]:
        """Returns the tables whose days make the model ask at midnight, but for its `examples`."""
        pairs = self.daily if self.asks_by_day else ()
        return [table for table, column in pairs if (table, column) != (examples, '')]


class Timing(NamedTuple):
    """A timing says when each row of a table happened, and from when on it may be read.

    Attributes:
        time: The `[rows + 1]` time of each row, or the end of its span.
        known: The `[rows + 1]` earliest time of an example that may read each row.
    """

    time: ndarray
    known: ndarray


class Categories(NamedTuple):
    """The categories of a column, of which a row may have several, as a text has several words.

    Attributes:
        codes: The `[rows + 1]` row of `matrix` that each row has. The code 0 has no value.
        matrix: The CSR matrix `[codes, values]`, with a 1 for each value that a code has.
        values: The name of each value.
    """

    codes: ndarray
    matrix: Any
    values: Sequence[Any]


def memoized(method: Method) -> Method:
    """Caches the results of `method` in its object's `memo`, so that they are freed with it."""

    @wraps(method)
    def once(self: Any, *arguments: Hashable) -> Any:
        key = method.__name__, *arguments
        if key not in self.memo:
            self.memo[key] = method(self, *arguments)
        return self.memo[key]

    return once  # type: ignore[return-value]


class Database:
    """A database reads the graph of a request as tables, by some `rules`, and each part only once.

    Attributes:
        target: The labelled table.
        asked: The `[N]` time at which each of its rows is asked about.
        has_dates: Whether the times are dates, and not numbers.
        per_unit: The ticks in the unit of windows: a second for dates, and else 1.
        per_age: The ticks in the unit of ages: a day for dates, and else 1.
    """

    def __init__(self, request: Request, rules: Rules) -> None:
        self.graph = request.graph.timed_by(rules.time_links)
        self.task, self.settings = request.task, request.settings
        assert self.graph.times is not None
        self.times, self.target = self.graph.times, self.graph.target_type
        self.rules, self.links = rules, rules.links
        self.asked = self.times.asked.at
        self.has_dates = self.times.per_second is not None
        self.per_unit = self.times.per_second or 1
        self.per_age = self.per_unit * SECONDS_PER_DAY if self.has_dates else 1
        self.memo: dict[Hashable, Any] = {}

    # Rows and links.

    def size(self, table: str) -> int:
        """Returns the number of rows of `table`."""
        is_of_edges = table in self.rules.edge_tables
        return len(self.edge_rows(table) if is_of_edges else self.graph.of_type(table))

    def tables_along(self, table: str, path: JoinPath) -> list[str]:
        """Returns `table`, and each table that `path` passes through or ends at."""
        tables = [table]
        for name in path:
            tables.append(self.links[tables[-1]][name].parent)
        return tables

    def end(self, table: str, path: JoinPath) -> str:
        """Returns the table that `path` leads to from `table`."""
        return self.tables_along(table, path)[-1]

    @memoized
    def edge_rows(self, table: str) -> ndarray:
        """Returns the `[rows]` position among the stored edges of each row of a table of edges.

        Self-loops are left out. A repeated edge counts once, unless it has features or a time.
        """
        spec = self.rules.edge_tables[table]
        edges = self.graph.stored_edges(spec.store)
        source, target = (ends.cpu().long().numpy() for ends in (edges.source, edges.target))
        is_bipartite = len(set(self.graph.ends(spec.store))) > 1
        keep = (source != target) | is_bipartite
        if spec.edge_types and len(keep) > 0:
            keep &= np.isin(attribute(self.graph, 'edge_type'), spec.edge_types) != spec.leaves
        rows = np.flatnonzero(keep)
        if spec.keys or spec.store in self.times.own:
            return rows
        _, firsts = np.unique((source << 32 | target)[rows], return_index=True)
        return rows[firsts]

    @memoized
    def parents(self, table: str, name: str) -> ndarray:
        """Returns the `[rows + 1]` row that the link `name` leads to from each row, or -1."""
        link = self.links[table][name]
        edges = self.graph.stored_edges(link.store)
        ends = edges.source.cpu().numpy(), edges.target.cpu().numpy()
        child, parent = ends[1 - link.end], ends[link.end]
        if table in self.rules.edge_tables:
            return np.append(parent[self.edge_rows(table)], -1).astype(np.int64)
        parents = np.full(self.size(table) + 1, -1)
        parents[child] = parent
        if (parents[child] != parent).any():
            raise ValueError(
                f'In training, {link.store} gave each {table!r} one {link.parent!r} at most, but '
                'here some have several. Keep one of each, or train anew on this graph'
            )
        return parents

    @memoized
    def graph_ids(self, table: str) -> ndarray:
        """Returns the `[rows + 1]` number of each row's graph, if a list of graphs was given."""
        if table in self.rules.edge_tables:
            name, link = next(iter(self.links[table].items()))
            return self.graph_ids(link.parent)[self.parents(table, name)]
        sizes = self.graph.of_type(table).sizes
        return np.append(np.repeat(np.arange(len(sizes)), sizes), -1)

    # Times.

    @memoized
    def is_timed(self, table: str) -> bool:
        """Whether any row of `table` has a time, of its own or from a parent."""
        return bool((self.timing(table).time[:-1] > ALWAYS).any())

    def own_stamps(self, table: str) -> Stamps | None:
        """Returns the `[rows]` times that the user has given to `table`, if there are any."""
        if table not in self.rules.edge_tables:
            return self.times.own.get(table)
        if (stamps := self.times.own.get(self.rules.edge_tables[table].store)) is None:
            return None
        rows = self.edge_rows(table)
        return Stamps(stamps.at[rows], None if stamps.span is None else stamps.span[rows])

    def inherits_time(self, table: str) -> bool:
        """Whether a row of `table` counts as no earlier than the rows that it links to."""
        is_child = self.graph.unit is not None and table not in self.times.own
        return is_child or table in self.rules.edge_tables

    @memoized
    def timing(self, table: str, without: str | None = None) -> Timing:
        """Returns when the rows of `table` are known, with no time from the link `without`."""
        always = np.full(self.size(table), ALWAYS, self.asked.dtype)
        if without is None and table in self.graph.nodes:
            time, known = (np.append(part.get(table, always), NEVER) for part in self._node_times())
        else:
            time, known = self._timing_of(self.own_stamps(table) or Stamps(always), table)
            for name, link in self.links[table].items():
                if name != without and (table not in self.graph.nodes or self._passes_time(link)):
                    rows = self.parents(table, name)[:-1]
                    for own, inherited in zip((time, known), self.timing(link.parent), strict=True):
                        np.maximum(own[:-1], inherited[rows], out=own[:-1], where=rows >= 0)
        self._hide_ties(table, time, known)
        if table == self.target and self.graph.origin is not None:
            # A node that a subgraph has left out is never read.
            known[np.setdiff1d(np.arange(self.size(table)), self.graph.origin)] = NEVER
        return Timing(time, known)

    def _passes_time(self, link: Link) -> bool:
        return self.rules.time_links is None or link.store in self.rules.time_links

    @memoized
    def _node_times(self) -> tuple[dict[str, ndarray], dict[str, ndarray]]:
        """Returns the `[rows]` `time` and `known` of each node type with own or inherited times."""
        times, knowns = {}, {}
        for table, stamps in self.times.own.items():
            if isinstance(table, str):  # The others are types of edge.
                time, known = self._timing_of(stamps, table)
                self._hide_ties(table, time, known)
                times[table], knowns[table] = time[:-1], known[:-1]
        return inherited_times(self.graph, times), inherited_times(self.graph, knowns)

    def _hide_ties(self, table: str, time: ndarray, known: ndarray) -> None:
        """Delays `known` in place, so no example of `from_tables` reads another of its own time."""
        if table == self.target and self.graph.unit is not None and self.rules.include_cutoff:
            np.maximum(known, later(time, 0), out=known)

    def _timing_of(self, stamps: Stamps, table: str, column: str = '') -> Timing:
        """Returns the timing of the `stamps` of a column of dates, or of the table's own times.

        A period is known when it ends. So is a day, if the examples have a time of day.
        """
        time = np.append(stamps.at, NEVER).astype(self.asked.dtype, copy=False)
        known = time.copy() if self.rules.include_cutoff else later(time, 0)
        if stamps.span is not None:  # The span of a day is positive, and that of a period negative.
            waits_for_days = (table, column) in self.rules.daily and not self.rules.asks_by_day
            length = np.abs(stamps.span) if waits_for_days else (-stamps.span).clip(min=0)
            time[:-1] += length
            np.copyto(known[:-1], time[:-1], where=length > 0)
        return Timing(time, known)

    def date_columns(self, table: str) -> list[str]:
        """Returns the names of the columns of dates that `table` offers beside its own times."""
        parts = [] if (raw := self.raw(table)) is None else raw.parts
        dates = [
            column for part in parts[:1] for column in part.kinds if part.kinds[column] == 'date'
        ]
        return [name for name in dates if all(part.notes.get(name) != LEFT_OUT for part in parts)]

    @memoized
    def date_stamps(self, table: str, column: str) -> Stamps:
        """Returns the `[rows]` ticks of a column of dates, through all graphs."""
        in_each = self.graph.of_type(table).dates(column)
        parts = [self.times.of_dates(f'{table}.{column}', dates) for dates in in_each]
        return Stamps(*map(np.concatenate, zip(*parts, strict=True)))

    @memoized
    def date_timing(self, table: str, column: str) -> Timing:
        """Returns when the dates in `column` are known."""
        return self._timing_of(self.date_stamps(table, column), table, column)

    def history(self, table: str, until: float) -> ndarray | None:
        """Returns the rows of `raw` up to `until` in order of time, or `None` without times."""
        if not self.is_timed(table):
            return None
        times = self.timing(table).time[:-1]
        rows = times.argsort()[: np.count_nonzero(times <= until)]
        return self.edge_rows(table)[rows] if table in self.rules.edge_tables else rows

    def rows_until(self, table: str, until: float) -> ndarray:
        """Returns the rows of `table` that are no later than `until`, and that can be read."""
        time, known = self.timing(table)
        return np.flatnonzero((time <= until) & (known < NEVER))

    def is_daily(self, stamps: Stamps, rows: ndarray) -> bool:
        """Whether the `stamps` of `rows` are dates without a time of day."""
        if not self.has_dates:
            return False
        if stamps.span is None:
            return bool((self.times.on_the_clock(stamps.at[rows]) % self.per_age == 0).all())
        return bool(stamps.span[rows].all())

    def has_days(self, stamps: Stamps, rows: ndarray) -> bool:
        """Whether the midnights among the `stamps` of `rows` stand for whole days."""
        return stamps.span is not None and are_days(
            stamps.at[rows], stamps.span[rows], self.per_age
        )

    def on_the_clock(self, times: ndarray) -> ndarray:
        """Returns what the clocks of the model's time zone show at `times`."""
        return self.times.on_the_clock(times, self.rules.zone)

    def ages(self, now: ndarray, times: ndarray) -> ndarray:
        """Returns `now - times`, in days for dates. A time that is later or `ALWAYS` gives NaN."""
        return np.where((times > ALWAYS) & (times <= now), (now - times) / self.per_age, np.nan)

    # Labels.

    @memoized
    def labels(self) -> ndarray:
        """Returns the `[N + 1, outputs]` labels of `Task.as_input`, with NaN for an unknown one."""
        assert self.task is not None
        nodes = torch.arange(len(self.graph.target))
        inputs = known_labels(self.graph.target, nodes, self.task, None).numpy()
        inputs = np.pad(inputs, ((0, 1), (0, 0)))
        is_known = inputs[:, -1:] > 0
        return np.where(is_known, inputs[:, :-1], np.nan)

    def typical_labels(self) -> ndarray:
        """Returns the `[outputs]` mean that `labels` had in training."""
        assert self.task is not None
        return self.task.typical_input().numpy()

    @memoized
    def label_times(self) -> ndarray:
        """Returns the `[N + 1]` time at which each label is known, or `NEVER` if there is none."""
        assert self.settings.label_delay is not None
        known = later(self.asked, self.times.length('label_delay', self.settings.label_delay))
        return np.where(np.isnan(self.labels()[:, 0]), NEVER, np.append(known, NEVER))

    # Numbers and categories.

    @memoized
    def raw(self, table: str) -> RawFeatures | None:
        """Returns the features of `table`. For a table of edges, they cover all stored edges."""
        if (spec := self.rules.edge_tables.get(table)) is None:
            return self.graph.of_type(table).raw if self.size(table) > 0 else None
        return edge_features(self.graph, spec.store, spec.keys) if spec.keys else None

    def number_columns(self, table: str) -> list[str]:
        """Returns the names of all columns of `table` that `numbers` can read."""
        schema, components = self.rules.schemas[table], self.rules.components.get(table)
        names = list(schema.values()) if components is None or schema.width <= MAX_NUMBERS else []
        if components is not None and components.basis is not None:
            names += [f'{COMPONENT}{i}' for i in range(len(components.basis))]
        is_of_data = self.graph.node_type is None and table == self.target
        if is_of_data and self.graph.target.has('node_type'):
            names.append('node_type')
        return names

    @memoized
    def numbers(self, table: str, column: str) -> ndarray:
        """Returns the `[rows + 1]` values of a column of numbers, with NaN for a missing one."""
        if self.raw(table) is None:  # The table has no rows.
            return np.full(1, np.nan)
        if column == 'node_type' and self.graph.node_type is None:
            return np.append(attribute(self.graph, column).numpy(), np.nan)
        is_component = table in self.rules.components and column.startswith(COMPONENT)
        values = (self._components(table) if is_component else self._features(table))[column]
        if table in self.rules.edge_tables:
            values = values[self.edge_rows(table)]
        return np.append(values, values.dtype.type(np.nan))

    @memoized
    def _components(self, table: str) -> dict[str, ndarray]:
        """Returns each principal component of `table` by its name, for all rows of `raw`."""
        raw = self.raw(table)
        assert raw is not None
        narrow = narrow_columns(self.rules.components[table], raw, torch.arange(raw.num_rows))
        return {f'{COMPONENT}{i}': values for i, values in enumerate(narrow.t().float().numpy())}

    @memoized
    def _features(self, table: str) -> dict[str, ndarray]:
        """Returns each number in the schema of `table` by its name, for all rows of `raw`."""
        raw, schema = self.raw(table), self.rules.schemas[table]
        assert raw is not None
        x, _ = raw.read(schema)
        dtype = np.float64 if x.dtype == torch.double else np.float32
        values = np.empty((x.width, x.num_rows), dtype)
        for rows, chunk in x.chunks(CPU):
            values[:, rows] = chunk.dense().detach().to(torch.from_numpy(values).dtype).t()
        has_gaps = raw.parts[0].marks_gaps or table in self.rules.edge_tables
        missing = self.settings.missing
        allows_nan = missing == 'mean' or (missing == 'auto' and has_gaps)
        is_bad = np.isinf(values) if allows_nan else ~np.isfinite(values)
        if is_bad.any():
            raw.refuse_row(int(is_bad.any(0).argmax()))
        return dict(zip(schema.values(), values, strict=False))

    @memoized
    def categories(self, table: str, kind: str, column: str) -> Categories:
        """Returns the categories that a `Field` of the kind 'tokens', 'codes' or 'ids' reads."""
        from scipy import sparse

        raw = self.raw(table)
        if kind == 'tokens' and raw is not None:
            schema = self.rules.schemas[table]
            _, all_tokens = raw.read(schema)
            tokens = {tokens.vocabulary.column: tokens for tokens in all_tokens}[column]
            matrix = (tokens.of_all > 0).astype(float)
            return Categories(np.append(tokens.codes, 0), matrix, tokens.vocabulary.tokens)

        if kind == 'ids':
            nodes = self.graph.of_type(table)
            rows = (row for size in nodes.sizes for row in range(size))  # Each graph counts from 0.
            ids = nodes.names(torch.arange(len(nodes))) if nodes.has_ids else rows
            values = list(map(as_text, ids))
            codes = np.append(np.arange(1, len(values) + 1), 0)
        else:  # These are codes, or the tokens of a table without rows, which has no values.
            numbers = self.numbers(table, column)
            distinct = np.unique(numbers)[:-1]  # The last is NaN.
            values = distinct.tolist()
            codes = np.where(np.isnan(numbers), 0, distinct.searchsorted(numbers) + 1)
        return Categories(codes, sparse.eye(len(values) + 1, len(values), -1, format='csr'), values)

    def codes(self, table: str, column: str) -> ndarray:
        """Returns `[rows + 1]` codes, which are equal for equal values and -1 for none."""
        vocabularies = self.rules.schemas[table].vocabularies
        is_string = any(vocabulary.column == column for vocabulary in vocabularies)
        return self.categories(table, 'tokens' if is_string else 'codes', column).codes - 1


class DatabaseInUnits(Database):
    """This database has its labels in the user's units, not scaled and clipped as for a net."""

    def __init__(self, db: Database) -> None:
        vars(self).update(vars(db))
        self.memo = {key: value for key, value in db.memo.items() if key != ('labels',)}

    @memoized
    def labels(self) -> ndarray:
        target, task = self.graph.target, self.task
        if task is None or not target.has('y'):
            return super().labels()
        y = task.encode(target.labels(torch.arange(len(target))))
        labels = task.decode(task.targets(y))
        return np.pad(labels.numpy(), ((0, 1), (0, 0)), constant_values=np.nan)

    def typical_labels(self) -> ndarray:
        assert self.task is not None
        return self.task.decode(torch.tensor(self.task.prior)).numpy()
