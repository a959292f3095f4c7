"""The source of the blocks along relations: means, activity and slots, for each relation."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from ...data.arrays import distinct
from ...tasks import Task
from ..blocks import Block
from ..cards import Cards
from .hops import History, Hop, Queries, SortedLinks, take
from .labels import LabelMeans
from .paths import Path, log_age
from .reader import Reader, joined
from .slots import RelationSlots

if TYPE_CHECKING:
    from ..state import Options

PROGRESS_DELAY = 1  # Seconds. A quicker preparation shows no bar.
MAX_SLOT_BLOCKS = 6
SUM_COLUMNS = 16  # Of a node's own neighbours, the columns that are summed as well.
MAX_DATES = 4  # Of one table, the columns of dates that count as events.
MAX_FACTORS, PRODUCT_COLUMNS = 8, 128  # Of the edges' columns times the neighbours'.
LATEST = (1, 4, 16)  # Windows of so many links,
SPANS = (3, 5)  # and of these of the relation's spans. The last window has all links.


class TypedBlocks:
    """Building one makes the blocks of `nodes`.

    Attributes:
        blocks: Those with a row for each grid, by a name that a user can read.
        slots: Those that are gathered from cards.
    """

    def __init__(
        self, reader: Reader, options: 'Options', task: Task | None, nodes: Tensor, progress: bool
    ) -> None:
        self.blocks: dict[str, Block] = {}
        self.slots: dict[str, RelationSlots] = {}
        self._reader = reader
        self._state = reader.state
        self._options = options
        self._narrow = 2 * options.card_channels  # The columns that a card takes of each path.
        self._labels = None
        if options.use_labels and task is not None:
            self._labels = LabelMeans(reader, task, options.split, nodes)

        graph = reader.graph
        queries = Queries(nodes, None if graph.times is None else graph.times.examples[nodes])
        own = [reader.ages(graph.target, nodes, queries.times)]
        if self._state.has_input_time:
            own.append(reader.since(reader.node_times(graph.target), nodes, queries.times))
        if self._state.node_types or graph.target in self._state.identities:
            own.append(reader.columns(graph.target, nodes))
        self._add('own columns', joined(own, len(nodes)))
        total = len(self._state.paths)
        self._bar = tqdm(
            None, 'Encoding', total, False, unit='path', delay=PROGRESS_DELAY, disable=not progress
        )
        with self._bar:
            self._add_around((), queries)

    def _add(self, name: str, values: Tensor) -> None:
        """`values` are `[n, d]` or `[n, rows, d]`."""
        if values.size(-1) > 0:
            self.blocks[name] = Block(values if values.dim() == 3 else values[:, None])

    def _has_columns(self, path: Path) -> bool:
        """A table of examples gives its labels, and nothing else."""
        is_example = self._reader.relation(path).source == self._reader.graph.target
        return not (self._state.has_examples and is_example)

    def _add_around(self, joins: Path, queries: Queries) -> None:
        """Adds the blocks of the nodes that `joins` lead to, which are at first the centres."""
        reader = self._reader
        for path in self._state.after(joins):
            relation, name = reader.relation(path), self._state.name(path)
            hop = reader.hop(path, queries)
            edges = reader.edge_columns(relation, hop)
            if self._labels is not None and relation.source == reader.graph.target:
                labels = self._labels.of_neighbors(path, queries, hop, edges)
                self.blocks[f'{name}: labels'] = Block(labels=labels)
            if not self._has_columns(path):
                continue
            if queries.times is None or not relation.is_join:
                self._add_neighbors(path, queries, hop, edges)
                continue

            entries = hop.slots(1)[0][:, 0]
            parents = take(hop.onward.nodes, entries, -1)
            parts = [reader.activity(hop), reader.columns(relation.source, parents)]
            parts.append(reader.ages(relation.source, parents, queries.times))
            parts.append(reader.since(reader.node_times(relation.source), parents, queries.times))
            if relation.store in self._state.timed:
                link_times = queries.times[:0] if hop.link_times is None else hop.link_times
                parts.append(reader.since(link_times, entries, queries.times))
            if edges is not None:
                parts.append(hop.edge_mean(edges))
            self._add(f'{name}: columns', joined(parts, len(parents)))
            self._bar.update()
            self._add_around(path, Queries(parents, queries.times))

    def _add_neighbors(self, path: Path, queries: Queries, hop: Hop, edges: Tensor | None) -> None:
        reader = self._reader
        relation, name = reader.relation(path), self._state.name(path)
        has_slots = self._narrow > 0 and not relation.is_join and len(self.slots) < MAX_SLOT_BLOCKS
        entries, slots = hop.slots(min(self._options.k, relation.most_links) if has_slots else 0)
        on_cards, card_rows = distinct(slots[slots >= 0], len(hop.onward.nodes))

        means = _Windows(hop, relation.spans) if isinstance(hop, History) else None
        cards = []
        for other, values in self._beyond(path, hop):
            is_own = other == path
            width = None if is_own and means is not None else self._narrow + 1
            cards.append(values[:, :width].index_select(0, on_cards))
            if not self._options.summaries:
                continue
            if is_own and edges is not None:
                self._add(f'{name}: by edge features', _products(hop, values, edges))
            if is_own and self._state.node_types:
                self._add(
                    f'{name}: by node type', _by_node_type(hop, values, len(self._state.node_types))
                )
            if means is not None:
                is_near = all(self._state.relations[i].is_join for i in other[len(path) :])
                means.add(values, is_near)
            else:
                parts = self._lead(path, hop, edges) if is_own else []
                parts.append(hop.mean(values))
                if is_own and not relation.is_join:
                    parts.append(_sums(parts[-1][:, :SUM_COLUMNS], hop))
                self._add(f'{self._state.name(other)}: means', joined(parts, len(slots)))

        pairs = [reader.ages(relation.source, take(hop.onward.nodes, slots, -1), queries.times)]
        if edges is not None:
            pairs.append(take(edges, entries))
        if isinstance(hop, History) and means is not None:
            if edges is not None and self._options.summaries:
                means.add(edges, is_near=True)
            self._add(f'{name}: means', joined(means.near, len(slots)))
            self._add(f'{name}: further', joined(means.far, len(slots)))
            self._add(f'{name}: activity', self._activity(path, queries, hop))
            pairs.append(log_age(hop.ages(entries), relation)[..., None])
        elif not self._options.summaries:
            self._add(f'{name}: activity', reader.activity(hop))

        labels = self._add_labels_beyond(path, hop, slots, queries.times is None)
        table = F.pad(joined(cards, len(on_cards)), (0, 0, 0, 1))
        pair_values = torch.cat(pairs, dim=2)
        if has_slots and table.size(1) + pair_values.size(2) > 0:
            rows = torch.full_like(slots, len(on_cards)).masked_scatter_(slots >= 0, card_rows)
            gathered = RelationSlots(Cards(table), rows.int(), pair_values, labels)
            self.slots[f'{name}: slots'] = gathered

    def _beyond(
        self, path: Path, hop: Hop, width: int | None = None
    ) -> Iterator[tuple[Path, Tensor]]:
        """For `path` and each path that continues it, `[m, d]`: the values at the ends of `hop`."""
        reader = self._reader
        yield path, reader.columns(reader.relation(path).source, hop.onward.nodes, width)
        self._bar.update()
        for longer in filter(self._has_columns, self._state.after(path)):
            inner = reader.hop(longer, hop.onward)
            relation = reader.relation(longer)
            if isinstance(inner, History):  # There are as many of these rows as links.
                width = max(self._narrow, 1)
            for other, values in self._beyond(longer, inner, width):
                parts = []
                if other == longer:
                    parts = self._lead(longer, inner, reader.edge_columns(relation, inner))
                yield other, joined([*parts, inner.mean(values)], len(inner.count))

    def _lead(self, path: Path, hop: Hop, edges: Tensor | None) -> list[Tensor]:
        """Before a mean's columns: how many links there are, how late, and of what kind."""
        reader = self._reader
        parts = [reader.activity(hop), reader.recency(hop, reader.relation(path))]
        return parts if edges is None else [*parts, hop.edge_mean(edges)]

    def _activity(self, path: Path, queries: Queries, hop: History) -> Tensor:
        """How often and how lately: of the links, and of each date that their sources have."""
        reader = self._reader
        relation = reader.relation(path)
        histories = [hop]
        if names := self._state.dates.get(relation.source, ())[:MAX_DATES]:
            links = reader.indexes.around(relation, queries.nodes).links
            for dates in reader.graph.dates(relation.source, names)[links.source].t():
                dated = links.take(~dates.isnan())
                dates = dates[~dates.isnan()]
                if dated.time is not None:
                    dates = dates if dated.time.is_floating_point() else dates.ceil().long()
                    dated = dated._replace(time=dated.time.maximum(dates))
                histories.append(reader.history(SortedLinks(dated), queries))

        parts = []
        for history in histories:
            counts = [*map(history.within, relation.spans[:-1]), history.count]
            parts.append(torch.stack(counts, dim=1).double().log1p().half())
            sizes = [*(history.count.clamp(max=count) for count in LATEST), history.count]
            parts.append(log_age(history.ages(history.earliest(sizes)), relation))
        return torch.cat(parts, dim=1)

    def _add_labels_beyond(
        self, path: Path, hop: Hop, slots: Tensor, are_on_cards: bool
    ) -> Tensor | None:
        """Adds the labels along the paths that continue `path`. Returns those on the cards."""
        labels, reader = self._labels, self._reader
        if labels is None:
            return None
        on_cards = []
        if are_on_cards and reader.relation(path).source == reader.graph.target:
            on_cards.append(labels.of_slots(hop, slots))
        for other in self._state.paths:
            is_longer = len(other) > len(path) and other[: len(path)] == path
            if not is_longer or reader.relation(other).source != reader.graph.target:
                continue
            is_on_cards = are_on_cards and len(other) == len(path) + 1
            means, of_slots = labels.through(
                other, len(path), hop, slots[:, : None if is_on_cards else 0]
            )
            self.blocks[f'{self._state.name(other)}: labels'] = Block(labels=means)
            if is_on_cards:
                on_cards.append(of_slots)
        return torch.cat(on_cards, dim=2) if on_cards else None


class _Windows:
    """Collects means over the windows of a `History`. Those of a second hop get only two."""

    def __init__(self, hop: History, spans: tuple[float, ...]) -> None:
        self.near: list[Tensor] = []
        self.far: list[Tensor] = []
        self._hop = hop
        self._sizes = [*map(hop.latest, LATEST), *(hop.within(spans[i]) for i in SPANS), hop.count]

    def add(self, values: Tensor, is_near: bool) -> None:
        if is_near:
            self.near.append(self._hop.means(values, self._sizes))
        else:
            self.far.append(self._hop.means(values, [self._sizes[1], self._sizes[-1]]))


def _sums(means: Tensor, hop: Hop) -> Tensor:
    """`[n, d]`: the sums over the root of their count, which have one spread at any degree."""
    return means * hop.count.double().sqrt().clamp(max=64).half()[:, None]


def _products(hop: Hop, values: Tensor, edges: Tensor) -> Tensor:
    """`[n, factors, d]`: the means of the neighbours' columns, weighed by each of the edges'."""
    factors = edges.t()[:MAX_FACTORS]
    values = values[:, : PRODUCT_COLUMNS // len(factors)]
    return torch.stack([_sums(hop.mean(values, factor), hop) for factor in factors], dim=1)


def _by_node_type(hop: Hop, values: Tensor, num_types: int) -> Tensor:
    """`[n, types, d]`: the same, for each `node_type`. Those are the first of the columns."""
    factors = values.t()[: min(num_types, MAX_FACTORS)]
    values = values[:, num_types:][:, : PRODUCT_COLUMNS // len(factors)]
    means = [hop.mean(values * factor[:, None]) for factor in factors]
    return torch.stack([_sums(mean, hop) for mean in means], dim=1)
