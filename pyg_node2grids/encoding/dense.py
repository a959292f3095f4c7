"""The blocks of a plain graph, and their places when they are written into one tensor.

A node's row is its features, its known label, its log degree, its means hop by hop, and the rest of
its card. A dense grid has such a row for the centre and for each slot, with two pool weights at the
end. Only the centre's row has means there, and it has no label, nor the means of a card.
Typed blocks are packed into one vector, which is the last part of the centre's row.

Users keep nets that were exported for this order, so it must not change.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..devices import check_memory
from ..features import Features, as_features
from ..graph.edges import Edges
from ..selection import Slots
from ..selection.adjacency import Adjacency
from .batch import GridBatch, check_grid_memory
from .blocks import Block, Channels
from .cards import Cards, CardSlots, center_weights, label_weights
from .grids import NodeGrids

HOPS = 2
PLAIN = ('center', 'slots', 'labels', 'summaries')
PACKED = 'packed'  # The block that stands for all typed ones, until a net unpacks it.


class Parts(NamedTuple):
    """The parts of a row, but for its features."""

    label: Tensor
    degree: Tensor
    label_means: Tensor  # [..., 2, labels]
    summaries: Tensor  # [..., 2, summaries]
    card_labels: Tensor
    card_components: Tensor
    card_means: Tensor
    packed: Tensor


class Layout(NamedTuple):
    """The widths of the parts. A part of width 0 is absent."""

    features: int
    labels: int = 0  # The outputs, and one more for whether a label is known.
    summaries: int = 0
    card_labels: int = 0
    card_means: int = 0
    packed: int = 0

    @classmethod
    def of(cls, channels: dict[str, Channels]) -> 'Layout':
        """The inverse of `channels`."""
        slots = channels.get('slots', Channels('slots', 0, channels['center'].features))
        labels = channels['labels'].labels if 'labels' in channels else 0
        summaries = channels['summaries'].columns if 'summaries' in channels else 0
        cards = slots.labels - labels, slots.columns // 2
        return cls(slots.features, labels, summaries, *cards, packed_width(channels))

    def channels(self, k: int, is_bag: bool = False) -> dict[str, Channels]:
        own_columns = 1 + self.card_components
        card_columns = own_columns + self.card_means
        found = {
            'center': Channels('center', 1, self.features, columns=own_columns, is_bag=is_bag),
            'slots': Channels(
                'slots', k, self.features, card_columns, self.labels + self.card_labels
            ),
        }
        if self.labels:
            found['labels'] = Channels('labels', HOPS, labels=self.labels)
        if self.summaries:
            found['summaries'] = Channels('means', HOPS, columns=self.summaries)
        return found

    @property
    def card_components(self) -> int:
        return max(self.card_means - 1, 0)

    @property
    def width(self) -> int:
        """That of a node's row."""
        return self.features + sum(self._sizes())

    def _sizes(self) -> list[int]:
        means = HOPS * (self.labels + self.summaries)
        card = self.card_labels, self.card_components, self.card_means
        return [self.labels, 1, means, *card, self.packed]

    def split(self, rows: Tensor) -> Parts:
        """The parts of `[..., width - features]`."""
        label, degree, means, *card = rows.split(self._sizes(), dim=-1)
        means = means.unflatten(-1, (HOPS, self.labels + self.summaries))
        return Parts(label, degree, *means.split([self.labels, self.summaries], dim=-1), *card)

    def write_grid(self, grids: GridBatch) -> Tensor:
        """The dense grids, `[n, 1 + k, width + 2]`."""
        n, k, _ = grids.shape
        check_grid_memory((n, 1 + k, self.features + self.width), torch.float, grids.x.device)
        center, slots = grids.blocks['center'], grids.blocks['slots']
        assert center.weights is not None and slots.weights is not None
        assert center.columns is not None and slots.columns is not None

        grid = slots.columns.new_zeros(n, 1 + k, self.width + 2)
        grid[..., : self.features] = grids.with_center().dense()
        parts = self.split(grid[..., self.features : self.width])
        self._write_means(grids.blocks, Parts(*(part[:, 0] for part in parts)))
        parts.degree[:, :1] = center.columns[..., :1]
        parts.card_components[:, :1] = center.columns[..., 1:]
        degree, components, means = slots.columns.tensor_split([1, 1 + self.card_components], dim=2)
        parts.degree[:, 1:] = degree
        parts.card_components[:, 1:] = components
        parts.card_means[:, 1:] = means
        if slots.labels is not None:
            parts.label[:, 1:] = slots.labels[..., : self.labels]
            parts.card_labels[:, 1:] = slots.labels[..., self.labels :]
        grid[:, :1, -2:-1] = center.weights
        grid[:, 1:, -2:] = slots.weights
        return grid

    def read_grid(self, grid: Tensor) -> tuple[Tensor, dict[str, Block]]:
        """The features `[n, 1 + k, f]` and the blocks of dense grids."""
        parts = self.split(grid[..., self.features : self.width])
        weights = grid[..., self.width :]
        columns = torch.cat([parts.degree, parts.card_components, parts.card_means], dim=2)
        labels = None
        if self.labels:
            labels = torch.cat([parts.label, parts.card_labels], dim=2)[:, 1:]
        blocks = {
            'center': Block(columns[:, :1, : 1 + self.card_components], weights=weights[:, :1, :1]),
            'slots': Block(columns[:, 1:], labels, weights[:, 1:]),
        }
        means = self._read_means(Parts(*(part[:, 0] for part in parts)))
        return grid[..., : self.features], blocks | means

    def write_nodes(self, grids: NodeGrids) -> Tensor:
        """`[N, width - features]`: the row of each node, from the grids of all nodes in order."""
        cards = grids.plain_slots.cards
        shape = len(grids), self.width - self.features
        cure = 'Use an estimator, which stores each card once.'
        check_memory(
            'The blocks of all nodes',
            4 * len(grids) * (shape[1] + 2 * self.packed),
            cards.columns.device,
            cure,
        )
        rows = cards.columns.new_zeros(shape)
        parts = self.split(rows)
        gathered = {name: each.gather() for name, each in grids.cards.items() if name not in PLAIN}
        self._write_means(grids.blocks | gathered, parts)
        parts.degree[:] = cards.columns[:, :1]
        parts.card_components[:] = cards.columns[:, 1:]
        if cards.labels is not None:
            parts.label[:] = cards.labels
        if cards.label_sums is not None:
            parts.card_labels[:] = cards.label_sums
        if cards.column_means is not None:
            parts.card_means[:] = cards.column_means
        return rows

    def read_nodes(
        self,
        x: Features,
        rows: Tensor,
        slots: Tensor,
        weights: Tensor,
        own_weights: Tensor | None,
    ) -> NodeGrids:
        """The grids of all nodes, from the `rows` of `write_nodes` and `Slots.pool_weights`."""
        parts = self.split(rows)
        nodes = torch.arange(len(rows), device=rows.device)
        cards = Cards(
            torch.cat([parts.degree, parts.card_components], dim=1),
            parts.label.contiguous() if self.labels else None,
            parts.card_means.contiguous() if self.card_means else None,
            parts.card_labels.contiguous() if self.card_labels else None,
        )
        blocks = {'center': Block(cards.columns[:, None], weights=weights[:, :1, :1])}
        blocks |= self._read_means(parts)
        card_slots = CardSlots(cards, nodes, slots, weights[:, 1:], own_weights)
        return NodeGrids(x, nodes, slots, None, blocks, {'slots': card_slots})

    def read_graph(self, rows: Tensor, slots: Slots, edges: Edges) -> NodeGrids:
        """The grids of all nodes, from their whole `rows`, `[N, width]`, and their edges."""
        x, rest = rows.tensor_split([self.features], dim=1)
        slots = slots.apply(lambda t: t.to(rows.device))
        own_weights = None
        if self.card_labels:
            graph = label_weights(Adjacency(edges.to(rows.device)).whole)
            nodes = torch.arange(len(rows), device=rows.device)
            own_weights = center_weights(graph, nodes, slots.ids, self.split(rest).label)
        return self.read_nodes(as_features(x), rest, slots.ids, slots.pool_weights(), own_weights)

    def _write_means(self, blocks: dict[str, Block], parts: Parts) -> None:
        if self.labels:
            parts.label_means.copy_(blocks['labels'].values)
        if self.summaries:
            parts.summaries.copy_(blocks['summaries'].values)
        if self.packed:
            typed = [block.whole.flatten(1) for name, block in blocks.items() if name not in PLAIN]
            parts.packed.copy_(torch.cat(typed, dim=1))

    def _read_means(self, parts: Parts) -> dict[str, Block]:
        blocks = {}
        if self.labels:
            blocks['labels'] = Block(labels=parts.label_means)
        if self.summaries:
            blocks['summaries'] = Block(columns=parts.summaries)
        if self.packed:
            blocks[PACKED] = Block(columns=parts.packed[:, None])
        return blocks


def _packed_sizes(channels: dict[str, Channels]) -> dict[str, int]:
    typed = {name: block for name, block in channels.items() if name not in PLAIN}
    return {name: c.rows * (c.width + (c.kind == 'cards')) for name, c in typed.items()}


def packed_width(channels: dict[str, Channels]) -> int:
    return sum(_packed_sizes(channels).values())


def unpack(blocks: dict[str, Block], channels: dict[str, Channels]) -> dict[str, Block]:
    """Puts the typed blocks of `channels` in the place of the packed one, if that has them."""
    sizes = _packed_sizes(channels)
    if PACKED not in blocks or blocks[PACKED].values.size(2) != sum(sizes.values()):
        return blocks
    found = {name: block for name, block in blocks.items() if name != PACKED}
    parts = blocks[PACKED].values[:, 0].split(list(sizes.values()), dim=1)
    for name, part in zip(sizes, parts, strict=True):
        found[name] = Block.of(part.unflatten(1, (channels[name].rows, -1)), channels[name])
    return found


def write_grid(grids: GridBatch) -> Tensor:
    """The grids as one tensor: the paper's `[n, k, f]`, or with blocks `[n, 1 + k, channels]`."""
    if not grids.blocks:
        return grids.dense()
    return Layout.of(channels_of(grids)).write_grid(grids)


def channels_of(grids: GridBatch) -> dict[str, Channels]:
    """The widths of the blocks that a batch holds."""
    return {name: block.channels(grids.x.width) for name, block in grids.blocks.items()}
