"""Makes the blocks along each metapath: means, activity, labels and slots."""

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
SUM_COLUMNS = 16  # This many columns of a node's own neighbours get a sum beside their mean.
MAX_COUNT = 64  # Counts are capped, so that a few hubs do not set the scale of all sums.
# A block of products has at most so many factors, and so many columns for all of them together.
MAX_PRODUCTS, PRODUCT_COLUMNS = 8, 128


class BlockMaker:
    """Follows each metapath from the centres, and collects its blocks. `bar` counts the paths.

    Attributes:
        blocks: The blocks of means and of labels so far, by name.
        slots: The blocks of slots so far, by name.
    """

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
        """Returns the blocks of `nodes` by names that a user can read, with the slots last."""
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
        """Adds a block of `[n, d]` or `[n, rows, d]` values, unless it has no columns."""
        if values.size(-1) > 0:
            self.blocks[name] = Block(values if values.dim() == 3 else values[:, None])

    def _add_neighbors(self, path: Metapath, hop: Hop, edges: Tensor | None) -> None:
        """Adds the means, the labels and the slots along one relation and the paths beyond it."""
        relation, name = self._reader.relation(path), self._state.name(path)
        has_slots = self._narrow > 0 and not relation.is_join and len(self.slots) < MAX_SLOT_BLOCKS
        entries, slots = hop.slots(min(self._settings.k, relation.most_links) if has_slots else 0)
        on_cards, card_rows = distinct(slots[slots >= 0], len(hop.ends))
        parts = self._add_means(path, hop, edges, on_cards)
        labels = self._add_labels_beyond(path, hop, slots)

        cards = F.pad(joined(parts, len(on_cards)), (0, 0, 0, 1))  # The last card is blank.
        pairs = self._pairs(path, hop, entries, edges)
        if has_slots and cards.size(1) + pairs.size(2) > 0:
            rows = torch.full_like(slots, len(on_cards)).masked_scatter_(slots >= 0, card_rows)
            self.slots[f'{name}: slots'] = RelationSlots(Cards(cards), rows.int(), pairs, labels)

    def _pairs(self, path: Metapath, hop: Hop, entries: Tensor, edges: Tensor | None) -> Tensor:
        """Returns the columns of the link in each slot, of shape `[n, k, e]`."""
        return allocate((*entries.shape, 0), torch.half) if edges is None else take(edges, entries)

    def _add_means(
        self, path: Metapath, hop: Hop, edges: Tensor | None, on_cards: Tensor
    ) -> list[Tensor]:
        """Adds a block of means for `path`, and one for each path that continues it.

        Returns:
            The columns that each path gives to the cards of the nodes `hop.ends[on_cards]`.
        """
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
        """Adds the blocks that weigh the neighbours' `values` by edge features or by node type."""
        name = self._state.name(path)
        if edges is not None:
            self._add(f'{name}: by edge features', by_edge_features(hop, values, edges))
        if num_types := len(self._state.node_types):
            self._add(f'{name}: by node type', by_node_type(hop, values, num_types))

    def _beyond(self, path: Metapath, hop: Hop) -> Iterator[tuple[Metapath, Tensor]]:
        """Yields `path` and each path that continues it, with `[m, d]` values at `hop.ends`."""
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
        """Returns the columns that lead a mean: the log count of links, and their mean features."""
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
            wanted = slots if is_on_cards else slots[:, :0]
            means, of_slots = labels.through(other, len(path), hop, wanted)
            self.blocks[f'{self._state.name(other)}: labels'] = Block(labels=means)
            if is_on_cards:
                on_cards.append(of_slots)
        return torch.cat(on_cards, dim=2) if on_cards else None


def sums(means: Tensor, hop: Hop) -> Tensor:
    """Returns the `[n, d]` sums that belong to `means`, with the count capped at `MAX_COUNT`."""
    return means * hop.count.clamp(max=MAX_COUNT).half()[:, None]


def by_edge_features(hop: Hop, values: Tensor, edges: Tensor) -> Tensor:
    """Returns the sums of the neighbours' columns times each edge column, as `[n, factors, d]`."""
    factors = edges.t()[:MAX_PRODUCTS]
    values = values[:, : PRODUCT_COLUMNS // len(factors)]
    return torch.stack([sums(hop.mean(values, factor), hop) for factor in factors], dim=1)


def by_node_type(hop: Hop, values: Tensor, num_types: int) -> Tensor:
    """Returns the sums of the neighbours' columns for each `node_type`, as `[n, types, d]`.

    The first `num_types` columns of `values` are the one-hot types.
    """
    factors = values.t()[: min(num_types, MAX_PRODUCTS)]
    values = values[:, num_types : num_types + PRODUCT_COLUMNS // len(factors)]
    means = [hop.mean(values * factor[:, None]) for factor in factors]
    return torch.stack([sums(mean, hop) for mean in means], dim=1)
