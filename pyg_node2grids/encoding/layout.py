"""The blocks of a plain graph, and their places when they are written into one tensor.

A node's row is its features, its known label, its log degree, its means hop by hop, and the rest of
its card. A dense grid has such a row for the centre and for each slot, with two pool weights at the
end. Only the centre's row has means there, and it has no label, nor the means of a card.

Users keep nets that were exported for this order, so it must not change.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..data.edges import Edges
from ..data.features import Features, as_features
from ..selection import Slots
from ..selection.adjacency import Adjacency
from .batch import GridBatch, check_grid_memory
from .blocks import Block, Channels
from .cards import Cards, CardSlots, center_weights, label_weights
from .grids import NodeGrids

HOPS = 2


class Parts(NamedTuple):
    """The parts of a row, but for its features."""

    label: Tensor
    degree: Tensor
    label_means: Tensor  # [..., 2, labels]
    summaries: Tensor  # [..., 2, summaries]
    card_labels: Tensor
    card_components: Tensor
    card_means: Tensor


class Layout(NamedTuple):
    """The widths of the parts. A part of width 0 is absent."""

    features: int
    labels: int = 0  # The outputs, and one more for whether a label is known.
    summaries: int = 0
    card_labels: int = 0
    card_means: int = 0

    @classmethod
    def of(cls, channels: dict[str, Channels]) -> 'Layout':
        """The inverse of `channels`."""
        slots = channels['slots']
        labels = channels['labels'].labels if 'labels' in channels else 0
        summaries = channels['summaries'].columns if 'summaries' in channels else 0
        return cls(slots.features, labels, summaries, slots.labels - labels, slots.columns // 2)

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
        return [self.labels, 1, means, self.card_labels, self.card_components, self.card_means]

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
        self._write_means(grids.blocks, parts.label_means[:, 0], parts.summaries[:, 0])
        parts.degree[:, :1] = center.columns[..., :1]
        parts.card_components[:, :1] = center.columns[..., 1:]
        degree, components, means = slots.columns.split([1, *self._sizes()[-2:]], dim=2)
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
        means = self._read_means(parts.label_means[:, 0], parts.summaries[:, 0])
        return grid[..., : self.features], blocks | means

    def write_nodes(self, grids: NodeGrids) -> Tensor:
        """`[N, width - features]`: the row of each node, from the grids of all nodes in order."""
        cards = grids.cards['slots'].cards
        rows = cards.columns.new_zeros(len(grids), self.width - self.features)
        parts = self.split(rows)
        self._write_means(grids.blocks, parts.label_means, parts.summaries)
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
        blocks |= self._read_means(parts.label_means, parts.summaries)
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

    def _write_means(self, blocks: dict[str, Block], labels: Tensor, summaries: Tensor) -> None:
        if self.labels:
            labels.copy_(blocks['labels'].values)
        if self.summaries:
            summaries.copy_(blocks['summaries'].values)

    def _read_means(self, labels: Tensor, summaries: Tensor) -> dict[str, Block]:
        blocks = {}
        if self.labels:
            blocks['labels'] = Block(labels=labels)
        if self.summaries:
            blocks['summaries'] = Block(columns=summaries)
        return blocks


def write_grid(grids: GridBatch) -> Tensor:
    """The grids as one tensor: the paper's `[n, k, f]`, or with blocks `[n, 1 + k, channels]`."""
    if not grids.blocks:
        return grids.dense()
    return Layout.of(channels_of(grids)).write_grid(grids)


def channels_of(grids: GridBatch) -> dict[str, Channels]:
    """The widths of the blocks that a batch holds. Their kinds are left empty."""
    found = {}
    for name, block in grids.blocks.items():
        columns = 0 if block.columns is None else block.columns.size(2)
        labels = 0 if block.labels is None else block.labels.size(2)
        found[name] = Channels('', block.rows, grids.x.width, columns, labels)
    return found
