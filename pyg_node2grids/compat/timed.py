"""Applies the formulas of a model with times of format 3, by that format's rule of time.

An example reads what is no later than itself. What lies beyond a link is read as of that link's
own time. Nothing fits such a source any more.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric.utils import cumsum

from ..databases.streams.baselines import past_labels
from ..databases.streams.database import Database, Rules
from ..databases.streams.layout import find_layout
from ..databases.streams.questions import check_question
from ..devices import allocate
from ..encoding import Block, Grids
from ..encoding.effects import Gradients, Named
from ..encoding.relations.blocks import BlockMaker
from ..encoding.relations.hops import Hop, SortedLinks, column_groups, joined, take
from ..encoding.relations.labels import LabelMeans
from ..encoding.relations.paths import Metapath
from ..encoding.relations.reader import Reader
from ..encoding.relations.source import Relations
from ..encoding.request import Request
from ..encoding.source import Source, with_center
from ..features import distinct, ranges
from ..files import stored_as
from ..graph import Edges, Graph, Relation, known_labels
from ..graph.dates import SECONDS_PER_DAY, nanoseconds
from ..graph.inheritance import inherited_times
from ..graph.relations import distinct_links, edges_along
from ..graph.times import ALWAYS, later
from ..tasks import Task

UNIT = 2**20  # A running sum counts in steps of `1 / UNIT`, so its differences are exact.
RECENT = 32  # A mean that is not over windows takes this many of the latest links.
MAX_DATES = 4  # At most this many of a table's columns of dates count as events.
LATEST = (1, 4, 16)  # The first windows hold this many of the latest links.
SPANS = (3, 5)  # The next windows are as long as these spans of the relation. The last has no end.


@stored_as('timed_relations')
@dataclass(frozen=True)
class TimedRelations(Relations):
    """The source of format 3's models with times, with what it learned of those times.

    Attributes:
        spans: The lengths of each relation's windows. A relation without times has none.
        has_examples: Whether the nodes to predict are nobody's neighbours.
        dates: The columns of each type that are read as ages.
        timed: The types of node and edge that have times.
        are_dates: Whether the times were dates, and not plain numbers.
        has_input_time: Whether the nodes to predict are asked about at other times than their own,
            so that their age is a column.
    """

    spans: tuple[tuple[float, ...], ...]
    has_examples: bool
    dates: dict[str, tuple[str, ...]]
    timed: tuple[Any, ...]
    are_dates: bool
    has_input_time: bool

    def blocks(self, request: Request, grids: Grids) -> Grids:
        check_question(request.graph, None)
        reader = TimedReader(self, request.graph, request.settings)
        nodes = request.graph.in_whole(request.nodes)
        labels = None
        if request.settings.use_labels and request.task is not None:
            labels = TimedLabels(reader, request.task, nodes)
        with request.bar('Encoding', len(self.paths), 'path') as bar:
            return with_center(grids, TimedMaker(reader, labels, bar).make(nodes))

    def named_effects(
        self, request: Request, gradients: Gradients, left: dict[str, Tensor]
    ) -> Iterator[Named]:
        """Yields the centre's columns only, so the other blocks stand under their own names."""
        return Source.named_effects(self, request, gradients, left)

    def baselines(self, request: Request) -> dict[str, Tensor]:
        """Returns the rules of past labels. With dates, format 3 stored the delay in seconds."""
        delay = request.settings.label_delay
        are_seconds = self.are_dates and isinstance(delay, float)
        db = Database(request, Rules(*find_layout(request, math.inf), include_cutoff=False))
        return past_labels(db, request.nodes.numpy(), f'{delay:f}s' if are_seconds else delay)

    def exact_inputs(self, request: Request, grids: Grids, later: list[Any]) -> list[Any]:
        graph = request.graph
        reader = TimedReader(self, graph, request.settings)
        links = [reader.links(relation, False) for relation in self.relations]
        inputs: list[Any] = [[e.source, e.target, None, e.weight, None] for e in links]
        inputs += [*self._digests(graph), *map(reader.dates, self.dates), *self._types(graph)]
        inputs.append(reader.examples)
        if request.settings.label_delay is not None and request.task is not None:
            everyone = torch.arange(len(graph.target))
            inputs.append(known_labels(graph.target, everyone, request.task, None))
        return inputs + later


class Index:
    """Links in the order of their targets, and then of their times, which stand in `weight`."""

    def __init__(self, links: Edges) -> None:
        links = SortedLinks(links, None).links
        time = torch.zeros_like(links.source) if links.weight is None else links.weight
        self._moments, rank = time.unique(return_inverse=True)
        self._stride = len(self._moments) + 1
        self.keys, order = (links.target * self._stride + rank).sort(stable=True)
        self.links = links.take(order)

    def first(self, nodes: Tensor) -> Tensor:
        """Returns the position of each node's first link."""
        return torch.searchsorted(self.keys, nodes * self._stride)

    def end(self, nodes: Tensor, times: Tensor) -> Tensor:
        """Returns the position after each node's last link that is no later than its time."""
        if self.links.weight is None:
            return self.first(nodes + 1)
        passed = torch.searchsorted(self._moments, times.contiguous(), right=True)
        return torch.searchsorted(self.keys, nodes * self._stride + passed)


class At(Hop):
    """Some nodes, each at its time, for a hop to start from. The id -1 stands for no node."""

    link_times: Tensor | None = None

    def __init__(self, ends: Tensor, times: Tensor) -> None:
        self.ends, self.times = ends, times


class Timeless(At):
    """A hop along links without times, beyond which nothing with a time is read."""

    def __init__(self, index: Index, start: At) -> None:
        Hop.__init__(self, SortedLinks(index.links, None), start.ends)
        self.times = start.times.new_full(self.ends.shape, ALWAYS)


class Latest(At):
    """A hop along the `most` last links of each node, whose time passes on to their ends."""

    def __init__(self, index: Index, start: At, most: int) -> None:
        end = index.end(start.ends, start.times)
        self.count = end - index.first(start.ends)
        self._size = self.count.clamp(max=most)
        self._ptr, entries = ranges(end - self._size, self._size)
        links = index.links.take(entries)
        super().__init__(links.source, start.times.repeat_interleave(self._size))
        self.edges, self.link_times, self._weight = links.row, links.weight, None
        self._at = torch.arange(len(entries))
        self._bag = torch.arange(len(end))
        self._end = self._ptr[1:]


class PastLinks(At):
    """A hop along each node's links up to its time. Their ends are read as of the links' times."""

    def __init__(self, index: Index, start: At) -> None:
        self._index, self.start = index, start
        nodes, owner = start.ends.unique(return_inverse=True)
        first, end = index.first(nodes), index.end(start.ends, start.times)
        ptr, entries = ranges(first, first.scatter_reduce(0, owner, end, 'amax') - first)
        links = index.links.take(entries)
        super().__init__(links.source, start.times[:0] if links.weight is None else links.weight)
        self.edges, self._at = links.row, torch.arange(len(entries))
        self.count = self._size = end - first[owner]
        # Adding the shift to a position in `index` gives its entry.
        self._shift = (ptr[:-1] - first)[owner]
        self._end = end + self._shift

    def latest(self, count: int) -> Tensor:
        """Returns the size of each node's window of `count` links, with ties in time included."""
        if len(self.ends) == 0:
            return self.count
        keys, end = self._index.keys, self._end - self._shift
        start = torch.searchsorted(keys, keys[(end - count).clamp(min=0)])
        return torch.where(self.count > count, end - start, self.count)

    def within(self, span: float) -> Tensor:
        """Returns how many of each node's links are less than `span` old."""
        nodes, times = self.start.ends, self.start.times
        span = span if times.is_floating_point() else math.ceil(span)
        return self._end - self._shift - self._index.end(nodes, times - span)

    def log_ages(self, entries: Tensor, spans: Sequence[float]) -> Tensor:
        """Returns the log ages of some `[n, j]` entries of each node, where -1 is no link."""
        ages = self.start.times[:, None] - take(self.times, entries, 0)
        return _log_age(ages.double().masked_fill_(entries < 0, torch.inf), spans)

    def activity(self, spans: Sequence[float]) -> Tensor:
        """Returns each node's log counts of links in all spans, and the log ages of its windows."""
        counts = torch.stack([*map(self.within, spans[:-1]), self.count], dim=1)
        size = torch.stack([*(self.count.clamp(max=count) for count in LATEST), self.count], dim=1)
        earliest = (self._end[:, None] - size).masked_fill_(size == 0, -1)
        return torch.cat([counts.double().log1p().half(), self.log_ages(earliest, spans)], dim=1)

    def _mean(self, values: Tensor, at: Tensor, factor: Tensor | None) -> Tensor:
        """Returns the mean over each node's `RECENT` latest links."""
        return self.means(values, [self.latest(RECENT)], factor)[:, 0]

    def means(self, values: Tensor, sizes: list[Tensor], factor: Tensor | None = None) -> Tensor:
        """Returns the means of the `[m, d]` values in windows, of shape `[n, windows, d]`.

        Each of `sizes` says how many of each node's last links a window holds. A window's sum is
        the difference of two prefix sums.
        """
        out = allocate((len(self.count), len(sizes), values.size(1)), values.dtype)
        for columns in column_groups(values, len(out)):
            rows = values[:, columns].t().to(torch.float, memory_format=torch.contiguous_format)
            rows = rows * UNIT if factor is None else rows * (factor.float() * UNIT)
            sums = cumsum(rows.round_().long(), dim=1)
            until_end = sums.index_select(1, self._end)
            for i, size in enumerate(sizes):
                total = until_end - sums.index_select(1, self._end - size)
                out[:, i, columns] = total.float().div_(size.clamp(min=1) * UNIT).t()
        return out


def _log_age(ages: Tensor, spans: Sequence[float]) -> Tensor:
    """Returns the log of `ages` in units of the shortest span.

    Ages are capped, so what never was, or always was, counts as far older than any link of
    training.
    """
    return torch.log1p(ages.clamp(max=4 * spans[-1]) / spans[0]).half()


def _seconds(ticks: Any, per_second: int, is_whole: bool) -> Any:
    """Returns an array of ticks as whole seconds, or else as floats that keep microseconds."""
    return ticks // per_second if is_whole else ticks // (per_second // 10**6) / 1e6


class TimedReader(Reader):
    """A `Reader` that reads each node as of a time. Dates are counted in seconds.

    Attributes:
        examples: The time at which each node to predict is asked about.
        times: The times of each type of node or edge that has any, its own or inherited.
    """

    state: TimedRelations

    def __init__(self, state: TimedRelations, graph: Graph, settings: Any) -> None:
        super().__init__(state, graph, settings)
        graph = graph.timed_by(None)  # A row took the latest time of all its parents.
        times = graph.times
        assert times is not None
        if state.are_dates != (times.per_second is not None):
            before, now = ('dates', 'numbers') if state.are_dates else ('numbers', 'dates')
            raise ValueError(f'The times were {before} in training, but are {now} here')
        asked = times.asked.at
        ticks: dict[Any, Any] = {}
        for owner, (at, _) in times.own.items():
            ticks[owner] = at.clip(min=-1) if at.min(initial=0) == ALWAYS else at
        if (unit := times.per_second) is not None:
            is_whole = not any((at % unit).any() for at in (*ticks.values(), asked))
            ticks = {owner: _seconds(at, unit, is_whole) for owner, at in ticks.items()}
            asked = _seconds(asked, unit, is_whole)
        self.examples = torch.from_numpy(asked)
        ticks = inherited_times(graph, ticks)
        self.times = {owner: torch.from_numpy(at) for owner, at in ticks.items()}
        untimed = [owner for owner in state.timed if owner not in self.times]
        if lost := [owner or 'the edges' for owner in untimed if self._size(owner)]:
            raise ValueError(f'{lost} had times in training, but have none here')

    def _size(self, owner: Any) -> int:
        """Returns the number of nodes or of edges of the type `owner`."""
        is_node = isinstance(owner, str)
        return len(self.graph.of_type(owner) if is_node else self.graph.stored_edges(owner).source)

    def links(self, relation: Relation, has_features: bool) -> Edges:
        """Returns the links of `relation`, with their times in place of weights.

        A link's time is the latest of its own and those of its two ends.
        """
        links = edges_along(self.graph, relation)
        owners = relation.store, relation.source, relation.target
        ends = zip(owners, (links.row, links.source, links.target), strict=True)
        times = [self.times[owner][rows] for owner, rows in ends if owner in self.times]
        if not times and not has_features:
            return distinct_links(links, relation.is_flipped)
        return links._replace(weight=torch.stack(times).amax(0) if times else None)

    def index(self, path: Metapath) -> Index:
        """Returns the sorted links of the last relation of `path`, which the graph caches."""
        relation = self.relation(path)
        has_features = relation.store in self.state.edges
        return self.graph.once(relation, lambda: Index(self.links(relation, has_features)))

    def hop(self, path: Metapath, before: Any) -> At:
        """Returns the kind of hop that format 3 took along the last relation of `path`."""
        state, relation, index = self.state, self.relation(path), self.index(path)
        if relation.is_join:
            return Latest(index, before, 1)
        if state.spans[path[-1]]:
            return PastLinks(index, before)
        is_first = all(state.relations[i].is_join for i in path[:-1])
        leads_on = any(state.spans[p[-1]] for p in state.paths if p[: len(path)] == path)
        if is_first and (leads_on or self.settings.label_delay or relation.source in state.dates):
            return Latest(index, before, self.settings.k)
        if index.links.weight is not None:
            raise ValueError(f'{relation.name!r} has times here, but had none in training')
        return Timeless(index, before)

    def dates(self, node_type: str) -> Tensor:
        """Returns a type's dates in float64 seconds, of shape `[N, columns]`, with NaN for none."""
        columns = map(self.graph.of_type(node_type).dates, self.state.dates[node_type])
        return torch.stack([torch.cat([part.stored for part in parts]) for parts in columns], dim=1)

    def since(self, starts: Tensor | None, at: Tensor, times: Tensor) -> Tensor:
        """Returns the log time since `starts[at]`, as `[n, 1]`, or `[n, 0]` without `starts`."""
        if starts is None or not any(self.state.spans):
            return allocate((len(at), 0), torch.half)
        ages = (times - take(starts, at)).double().clamp(min=0).masked_fill(at < 0, torch.inf)
        return _log_age(ages, min(filter(None, self.state.spans)))[:, None]

    def node_times(self, node_type: str) -> Tensor | None:
        """Returns the times of a type's nodes, if they had times in training."""
        is_timed = node_type in self.state.timed
        return self.times.get(node_type, self.examples[:0]) if is_timed else None

    def ages(self, node_type: str, nodes: Tensor, times: Tensor) -> Tensor:
        """Returns whether each of a node's dates has passed by its time, and the log days since."""
        if node_type not in self.state.dates:
            return allocate((*nodes.shape, 0), torch.half)
        dates = take(self.dates(node_type), nodes, torch.nan)
        days = (times.view(-1, *[1] * nodes.dim()) - dates) / SECONDS_PER_DAY
        return torch.cat([days >= 0, days.where(days >= 0, 0).log1p()], dim=-1).half()


class TimedLabels(LabelMeans):
    """Means of labels that are known after their delay, whatever the masks, so without folds."""

    reader: TimedReader

    def __init__(self, reader: TimedReader, task: Task, nodes: Tensor) -> None:
        super().__init__(reader, task, nodes[:0])
        self.version = torch.zeros_like(nodes)

    def _known(self, nodes: Tensor) -> Tensor:
        target = self.reader.graph.target
        ids, at = distinct(nodes, len(target))
        return known_labels(target, ids, self.task, None)[at]

    def _history(self, path: Metapath, start: Any) -> PastLinks:
        """Returns the last hop of `path`, where a link appears once its source's label is known."""
        links, delay = self.reader.index(path).links, self.reader.settings.label_delay
        links = links.take(self._known(links.source)[:, -1] > 0)
        length = delay if isinstance(delay, float) else (nanoseconds(delay) or 0) / 1e9
        time = torch.from_numpy(later(self.reader.examples[links.source].numpy(), length))
        time = time if links.weight is None else time.maximum(links.weight)
        return PastLinks(Index(links._replace(weight=time)), start)

    def _beyond(self, path: Metapath, done: int, before: Hop) -> tuple[Tensor, Tensor]:
        if done + 1 != len(path):
            return super()._beyond(path, done, before)
        hop = self._history(path, before)
        return hop.mean(self._versions(hop.ends)), hop.count

    def in_windows(self, path: Metapath, start: At) -> Tensor:
        """Returns the block of the labels along `path`, of shape `[n, windows, c + 1]`."""
        hop = self._history(path, start)
        sizes = [*map(hop.latest, LATEST), hop.count]
        return self._shares(hop.means(self._known(hop.ends), sizes), torch.stack(sizes, dim=1))


class TimedMaker(BlockMaker):
    """A `BlockMaker` whose means are over windows of the past."""

    _reader: TimedReader
    _state: TimedRelations
    _labels: TimedLabels | None
    has_labels_on_cards = False

    def make(self, nodes: Tensor) -> dict[str, Any]:
        reader, target = self._reader, self._reader.graph.target_type
        times = reader.examples[nodes]
        parts = [reader.ages(target, nodes, times)]
        if self._state.has_input_time:
            parts.append(reader.since(reader.node_times(target), nodes, times))
        if self._state.node_types or target in self._state.identities:
            parts.append(reader.columns(target, nodes))
        self._add('own columns', joined(parts, len(nodes)))
        self._add_around((), At(nodes, times))
        return self.blocks | self.slots

    def _has_columns(self, path: Metapath) -> bool:
        """Whether the nodes at the end of `path` give columns. Examples give only their labels."""
        is_example = self._reader.relation(path).source == self._reader.graph.target_type
        return not (self._state.has_examples and is_example)

    def _add_around(self, joins: Metapath, start: At) -> None:
        """Adds the blocks of the nodes that `joins` lead to, each as if it were the centre."""
        reader, times = self._reader, start.times
        for path in self._state.after(joins):
            relation, name = reader.relation(path), self._state.name(path)
            hop = reader.hop(path, start)
            edges = reader.edge_columns(relation, hop)
            if self._labels is not None and relation.source == reader.graph.target_type:
                self.blocks[f'{name}: labels'] = Block(labels=self._labels.in_windows(path, start))
            if self._has_columns(path) and not relation.is_join:
                self._times = times
                self._add_neighbors(path, hop, edges)
            elif self._has_columns(path):
                entries = hop.slots(1)[0][:, 0]
                parents = take(hop.ends, entries, -1)
                parts = [reader.activity(hop), reader.columns(relation.source, parents)]
                parts.append(reader.ages(relation.source, parents, times))
                parts.append(reader.since(reader.node_times(relation.source), parents, times))
                if relation.store in self._state.timed:
                    starts = times[:0] if hop.link_times is None else hop.link_times
                    parts.append(reader.since(starts, entries, times))
                parts += [] if edges is None else [hop.edge_mean(edges)]
                self._add(f'{name}: columns', joined(parts, len(parents)))
                self._add_around(path, At(parents, times))

    def _pairs(self, path: Metapath, hop: Hop, entries: Tensor, edges: Tensor | None) -> Tensor:
        """Returns the columns of the link in each slot, between its end's ages and its own age."""
        nodes = take(hop.ends, hop.slots(entries.size(1))[1], -1)
        parts = [self._reader.ages(self._reader.relation(path).source, nodes, self._times)]
        parts.append(super()._pairs(path, hop, entries, edges))
        if isinstance(hop, PastLinks):
            parts.append(hop.log_ages(entries, self._state.spans[path[-1]])[..., None])
        return torch.cat(parts, dim=2)

    def _add_means(
        self, path: Metapath, hop: Hop, edges: Tensor | None, on_cards: Tensor
    ) -> list[Tensor]:
        """Adds means over windows of the past.

        One block has all that is joined to a link, and another has the paths that lead further.
        """
        if not isinstance(hop, PastLinks):
            return super()._add_means(path, hop, edges, on_cards)
        spans, name = self._state.spans[path[-1]], self._state.name(path)
        sizes = [*map(hop.latest, LATEST), *(hop.within(spans[i]) for i in SPANS), hop.count]
        cards, near, far = [], [], []
        for other, values in self._beyond(path, hop):
            width = None if other == path else self._narrow + 1
            cards.append(values[:, :width].index_select(0, on_cards))
            if self._settings.summaries and other == path:
                self._add_products(path, hop, values, edges)
            if all(self._state.relations[i].is_join for i in other[len(path) :]):
                near.append(hop.means(values, sizes))
            else:
                far.append(hop.means(values, [sizes[1], sizes[-1]]))
        if self._settings.summaries:
            near += [] if edges is None else [hop.means(edges, sizes)]
            self._add(f'{name}: means', joined(near, len(hop.count)))
            self._add(f'{name}: further', joined(far, len(hop.count)))
        activity = [past.activity(spans) for past in (hop, *self._of_dates(path, hop.start))]
        self._add(f'{name}: activity', torch.cat(activity, dim=1))
        return cards

    def _of_dates(self, path: Metapath, start: At) -> Iterator[PastLinks]:
        """Yields a hop for each column of dates, with the links that have one, at that date."""
        source, links = self._reader.relation(path).source, self._reader.index(path).links
        if source not in self._state.dates:
            return
        for dates in self._reader.dates(source)[links.source].t()[:MAX_DATES]:
            dated, dates = links.take(~dates.isnan()), dates[~dates.isnan()]
            if dated.weight is not None:
                dates = dates if dated.weight.is_floating_point() else dates.ceil().long()
                dated = dated._replace(weight=dated.weight.maximum(dates))
            yield PastLinks(Index(dated), start)

    def _beyond(
        self, path: Metapath, hop: Hop, width: int | None = None
    ) -> Iterator[tuple[Metapath, Tensor]]:
        """Yields each path from `path` on, with its values. Past a timed hop, they are narrower."""
        reader = self._reader
        yield path, reader.columns(reader.relation(path).source, hop.ends)[:, :width]
        for longer in filter(self._has_columns, self._state.after(path)):
            inner = reader.hop(longer, hop)
            width = max(self._narrow, 1) if isinstance(inner, PastLinks) else width
            edges = reader.edge_columns(reader.relation(longer), inner)
            for other, values in self._beyond(longer, inner, width):
                parts = self._lead(longer, inner, edges) if other == longer else []
                yield other, joined([*parts, inner.mean(values)], len(inner.count))

    def _lead(self, path: Metapath, hop: Hop, edges: Tensor | None) -> list[Tensor]:
        """Returns the columns that lead a mean, with the age of the latest link after the count."""
        parts = super()._lead(path, hop, edges)
        if isinstance(hop, PastLinks):
            parts.insert(1, hop.log_ages(hop.slots(1)[0], self._state.spans[path[-1]]))
        return parts
