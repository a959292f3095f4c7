"""Makes the blocks along each path of relations: means, activity, labels and slots."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from ...features import distinct
from ..blocks import Block, Cards, RelationSlots, StoredBlock
from .hops import Hop, allocate, joined, take
from .labels import LabelMeans
from .paths import Metapath
from .reader import Reader

MAX_SLOT_BLOCKS = 6
SUM_COLUMNS = 16  # Of a node's own neighbours, the columns that are summed as well.
MAX_COUNT = 64  # So that a few hubs do not set the scale of all sums.
MAX_PRODUCTS, PRODUCT_COLUMNS = 8, 128  # Of the edges' columns times the neighbours'.


class BlockMaker:
    """Follows each path from the centres, and collects its blocks. `bar` counts the paths."""

    has_labels_on_cards = True

    def __init__(self, reader: Reader, labels: LabelMeans | None, bar: tqdm) -> None:
        self._reader = reader
        self._state = reader.state
        self._settings = reader.settings
        self._labels = labels
        self._bar = bar
        self._narrow = 2 * reader.settings.card_channels  # The columns that a card takes of a path.
        self.blocks: dict[str, StoredBlock] = {}
        self.slots: dict[str, StoredBlock] = {}

    def make(self, nodes: Tensor) -> dict[str, StoredBlock]:
        """The blocks of `nodes`, by names that a user can read. Those of slots come last."""
        reader, target = self._reader, self._reader.graph.target_type
        if self._state.node_types or target in self._state.identities:
            self._add('own columns', reader.columns(target, nodes))
        for path in self._state.after(()):
            relation, hop = reader.relation(path), reader.hop(path, nodes)
            edges = reader.edge_columns(relation, hop)
            if self._labels is not None and relation.source == target:
                labels = self._labels.of_neighbors(hop, edges)
                self.blocks[f'{self._state.name(path)}: labels'] = Block(labels=labels)
            self._add_neighbors(path, hop, edges)
        return self.blocks | self.slots

    def _add(self, name: str, values: Tensor) -> None:
        """`values` are `[n, d]` or `[n, rows, d]`."""
        if values.size(-1) > 0:
            self.blocks[name] = Block(values if values.dim() == 3 else values[:, None])

    def _add_neighbors(self, path: Metapath, hop: Hop, edges: Tensor | None) -> None:
        """The means, the labels and the slots along one relation."""
        relation, name = self._reader.relation(path), self._state.name(path)
        has_slots = self._narrow > 0 and not relation.is_join and len(self.slots) < MAX_SLOT_BLOCKS
        entries, slots = hop.slots(min(self._settings.k, relation.most_links) if has_slots else 0)
        on_cards, card_rows = distinct(slots[slots >= 0], len(hop.ends))
        cards = self._add_means(path, hop, edges, on_cards)
        labels = self._add_labels_beyond(path, hop, slots)

        table = F.pad(joined(cards, len(on_cards)), (0, 0, 0, 1))
        pairs = self._pairs(path, hop, entries, edges)
        if has_slots and table.size(1) + pairs.size(2) > 0:
            rows = torch.full_like(slots, len(on_cards)).masked_scatter_(slots >= 0, card_rows)
            self.slots[f'{name}: slots'] = RelationSlots(Cards(table), rows.int(), pairs, labels)

    def _pairs(self, path: Metapath, hop: Hop, entries: Tensor, edges: Tensor | None) -> Tensor:
        """`[n, k, e]`: what belongs to the link in each slot."""
        return allocate((*entries.shape, 0), torch.half) if edges is None else take(edges, entries)

    def _add_means(
        self, path: Metapath, hop: Hop, edges: Tensor | None, on_cards: Tensor
    ) -> list[Tensor]:
        """Adds a block for `path` and each path beyond. Returns the columns of the `on_cards`."""
        cards = []
        for other, values in self._beyond(path, hop):
            cards.append(values[:, : self._narrow + 1].index_select(0, on_cards))
            if not self._settings.summaries:
                continue
            parts = [hop.mean(values)]
            if other == path:
                self._add_products(path, hop, values, edges)
                if not self._reader.relation(path).is_join:
                    parts.append(sums(parts[0][:, :SUM_COLUMNS], hop))
                parts = [*self._lead(path, hop, edges), *parts]
            self._add(f'{self._state.name(other)}: means', joined(parts, len(hop.count)))
        if not self._settings.summaries:
            self._add(f'{self._state.name(path)}: activity', self._reader.activity(hop))
        return cards

    def _add_products(self, path: Metapath, hop: Hop, values: Tensor, edges: Tensor | None) -> None:
        name = self._state.name(path)
        if edges is not None:
            self._add(f'{name}: by edge features', by_edge_features(hop, values, edges))
        if num_types := len(self._state.node_types):
            self._add(f'{name}: by node type', by_node_type(hop, values, num_types))

    def _beyond(self, path: Metapath, hop: Hop) -> Iterator[tuple[Metapath, Tensor]]:
        """For `path` and each path that continues it, `[m, d]`: the values at the ends of `hop`."""
        reader = self._reader
        yield path, reader.columns(reader.relation(path).source, hop.ends)
        self._bar.update()
        for longer in self._state.after(path):
            inner = reader.hop(longer, hop)
            edges = reader.edge_columns(reader.relation(longer), inner)
            for other, values in self._beyond(longer, inner):
                parts = self._lead(longer, inner, edges) if other == longer else []
                yield other, joined([*parts, inner.mean(values)], len(inner.count))

    def _lead(self, path: Metapath, hop: Hop, edges: Tensor | None) -> list[Tensor]:
        """Before a mean's columns: how many links there are, and of what kind."""
        parts = [self._reader.activity(hop)]
        return parts if edges is None else [*parts, hop.edge_mean(edges)]

    def _add_labels_beyond(self, path: Metapath, hop: Hop, slots: Tensor) -> Tensor | None:
        """Adds the labels along the paths that continue `path`. Returns those on the cards."""
        labels, reader = self._labels, self._reader
        if labels is None:
            return None
        on_cards = []
        if self.has_labels_on_cards and reader.relation(path).source == reader.graph.target_type:
            on_cards.append(labels.of_slots(hop, slots))
        for other in self._state.paths:
            is_longer = len(other) > len(path) and other[: len(path)] == path
            if not is_longer or reader.relation(other).source != reader.graph.target_type:
                continue
            is_on_cards = self.has_labels_on_cards and len(other) == len(path) + 1
            means, of_slots = labels.through(
                other, len(path), hop, slots[:, : None if is_on_cards else 0]
            )
            self.blocks[f'{self._state.name(other)}: labels'] = Block(labels=means)
            if is_on_cards:
                on_cards.append(of_slots)
        return torch.cat(on_cards, dim=2) if on_cards else None


def sums(means: Tensor, hop: Hop) -> Tensor:
    """`[n, d]`: the sums. Past `MAX_COUNT` neighbours, they are as if there were so many."""
    return means * hop.count.clamp(max=MAX_COUNT).half()[:, None]


def by_edge_features(hop: Hop, values: Tensor, edges: Tensor) -> Tensor:
    """`[n, factors, d]`: the means of the neighbours' columns, weighed by each of the edges'."""
    factors = edges.t()[:MAX_PRODUCTS]
    values = values[:, : PRODUCT_COLUMNS // len(factors)]
    return torch.stack([sums(hop.mean(values, factor), hop) for factor in factors], dim=1)


def by_node_type(hop: Hop, values: Tensor, num_types: int) -> Tensor:
    """`[n, types, d]`: the same, for each `node_type`. Those are the first of the columns."""
    factors = values.t()[: min(num_types, MAX_PRODUCTS)]
    values = values[:, num_types:][:, : PRODUCT_COLUMNS // len(factors)]
    means = [hop.mean(values * factor[:, None]) for factor in factors]
    return torch.stack([sums(mean, hop) for mean in means], dim=1)
