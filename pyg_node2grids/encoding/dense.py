"""Writes the named blocks of grids into one dense tensor, and reads them back.

A node's row is its features, its known label, its log degree, its means hop by hop, and the rest of
its card. A dense grid has such a row for the centre and for each slot, with two pool weights at the
end. Only the centre's row has means there, and it has no label, nor the means of a card.
The blocks of relations are packed into one vector, which is the last part of the centre's row.

Users keep nets that were exported for this order, and caches in it, so it must not change.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import check_memory
from .blocks import HOPS, PLAIN, Block, Cards, CardSlots, Channels, StoredBlock
from .grids import Grids, check_grid_memory

PACKED = 'packed'  # In a cache, the one block that stands for those of all relations.


class Parts(NamedTuple):
    """The parts of a node's row that follow its features. Each is a view of the row."""

    label: Tensor
    degree: Tensor
    label_means: Tensor  # [..., 2, labels]
    summaries: Tensor  # [..., 2, summaries]
    card_labels: Tensor
    card_components: Tensor
    card_means: Tensor
    packed: Tensor


class Layout(NamedTuple):
    """The widths of the `Parts` of a row. A part of width 0 is absent."""

    features: int
    labels: int = 0  # The outputs, and one more for whether a label is known.
    summaries: int = 0
    card_labels: int = 0
    card_means: int = 0
    packed: int = 0
    means: int = HOPS  # The rows of a block of means. With directions, there are two more.

    @classmethod
    def of(cls, features: int, channels: dict[str, Channels]) -> 'Layout':
        """Returns the layout of rows with so many `features`, for blocks with these `channels`."""
        _, slots, labels, summaries = (channels.get(name, Channels('', 0)) for name in PLAIN)
        card_labels = slots.labels - labels.labels
        card_means = slots.columns // 2  # A card has its own columns, and as many means.
        packed = sum(_packed_sizes(channels).values())
        means = max(labels.rows, summaries.rows, HOPS)
        widths = features, labels.labels, summaries.columns, card_labels, card_means, packed
        return cls(*widths, means)

    @property
    def card_components(self) -> int:
        """The number of a card's own columns after the log degree."""
        return max(self.card_means - 1, 0)

    @property
    def width(self) -> int:
        """The width of a node's row, with its features."""
        return self.features + sum(self._sizes())

    def _sizes(self) -> list[int]:
        """Returns the widths of the parts in their order, with all means over hops as one part."""
        means = self.means * (self.labels + self.summaries)
        card = self.card_labels, self.card_components, self.card_means
        return [self.labels, 1, means, *card, self.packed]

    def split(self, rows: Tensor) -> Parts:
        """Returns views of the parts of `rows`, which has the shape `[..., width - features]`."""
        label, degree, means, *card = rows.split(self._sizes(), dim=-1)
        means = means.unflatten(-1, (self.means, self.labels + self.summaries))
        return Parts(label, degree, *means.split([self.labels, self.summaries], dim=-1), *card)

    def read_grid(self, grid: Tensor) -> tuple[Tensor, dict[str, Block]]:
        """Undoes `write_grid`. Returns the features, of shape `[n, 1 + k, f]`, and the blocks."""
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

    def read_nodes(self, rows: Tensor, slots: Tensor, shares: Tensor) -> dict[str, StoredBlock]:
        """Undoes `write_nodes`. Returns the blocks of all nodes, whose slots are `slots`."""
        parts = self.split(rows)
        cards = Cards(
            torch.cat([parts.degree, parts.card_components], dim=1),
            parts.label.contiguous() if self.labels else None,
            parts.card_means.contiguous() if self.card_means else None,
            parts.card_labels.contiguous() if self.card_labels else None,
        )
        nodes = torch.arange(len(rows), device=rows.device)
        center_weights = shares[:, 1:, 2] if self.card_labels else None
        return {
            'center': Block(cards.columns[:, None], weights=shares[:, :1, :1]),
            'slots': CardSlots(cards, nodes, slots, shares[:, 1:, :2], center_weights),
            **self._read_means(parts),
        }

    def _read_means(self, parts: Parts) -> dict[str, Block]:
        """Returns the blocks that only a centre's row holds: the means, and those of relations."""
        blocks = {}
        if self.labels:
            blocks['labels'] = Block(labels=parts.label_means)
        if self.summaries:
            blocks['summaries'] = Block(columns=parts.summaries)
        if self.packed:
            blocks[PACKED] = Block(columns=parts.packed[:, None])
        return blocks


def layout_of(grids: Grids) -> Layout:
    """Returns the layout that `grids` are written in."""
    blocks = grids[:0].batch().blocks
    return Layout.of(grids.x.width, {name: block.channels() for name, block in blocks.items()})


def write_grid(grids: Grids) -> Tensor:
    """Returns a batch as one tensor.

    The paper's grids have the shape `[n, k, f]`, and grids with blocks `[n, 1 + k, width + 2]`.
    """
    if not grids.blocks:
        return grids.dense()
    layout = layout_of(grids)
    n, k, f = grids.shape
    check_grid_memory((n, 1 + k, f + layout.width), torch.float, grids.x.device)
    center = grids.blocks['center']
    grid = center.columns.new_zeros(n, 1 + k, layout.width + 2)
    grid[..., :f] = grids.with_center().dense()
    _write_centers(grids.blocks, layout.split(grid[:, 0, f:-2]))
    grid[:, :1, -2:-1] = center.weights
    if (slots := grids.blocks.get('slots')) is not None:
        parts = layout.split(grid[:, 1:, f:-2])
        _write(slots.columns, parts.degree, parts.card_components, parts.card_means)
        _write(slots.labels, parts.label, parts.card_labels)
        grid[:, 1:, -2:] = slots.weights
    return grid


def write_nodes(grids: Grids, layout: Layout) -> tuple[Tensor, Tensor]:
    """Writes the grids of all nodes of a graph, given in order, so that each card is stored once.

    Returns:
        The row of each node without its features, of shape `[N, width - features]`, and the pool
            weights, of shape `[N, 1 + k, 2]`. Any `CardSlots.center_weights` are a third weight.
    """
    center = grids.blocks['center']
    width = layout.width - layout.features
    size = 4 * len(grids) * (width + 2 * layout.packed)
    cure = 'Use an estimator, which stores each card once.'
    check_memory('The blocks of all nodes', size, center.columns.device, cure)
    rows = center.columns.new_zeros(len(grids), width)
    parts = layout.split(rows)
    _write_centers({name: b.gather() for name, b in grids.blocks.items() if name != 'slots'}, parts)
    if (slots := grids.blocks.get('slots')) is None:
        return rows, F.pad(center.weights, (0, 1))
    _write(slots.cards.labels, parts.label)
    _write(slots.cards.label_sums, parts.card_labels)
    _write(slots.cards.column_means, parts.card_means)
    weights = slots.weights
    if slots.center_weights is not None:
        weights = torch.cat([weights, slots.center_weights[..., None]], dim=2)
    return rows, torch.cat([F.pad(center.weights, (0, weights.size(2) - 1)), weights], dim=1)


def _write_centers(blocks: dict[str, Block], parts: Parts) -> None:
    """Copies all blocks but the slots into the `parts` of the centres' rows."""
    _write(blocks['center'].values[:, 0], parts.degree, parts.card_components)
    for name, part in (('labels', parts.label_means), ('summaries', parts.summaries)):
        if name in blocks:
            part.copy_(blocks[name].values)
    if packed := [block.whole.flatten(1) for name, block in blocks.items() if name not in PLAIN]:
        parts.packed.copy_(torch.cat(packed, dim=1))


def _write(values: Tensor | None, *parts: Tensor) -> None:
    """Splits the last dimension of `values`, if there are any, and copies the pieces to `parts`."""
    if values is not None:
        pieces = values.split([part.size(-1) for part in parts], dim=-1)
        for part, piece in zip(parts, pieces, strict=True):
            part.copy_(piece)


def _packed_sizes(channels: dict[str, Channels]) -> dict[str, int]:
    """Returns how many values each block of relations has. A card also has its slot's weight."""
    typed = {name: block for name, block in channels.items() if name not in PLAIN}
    return {name: c.rows * (c.width + (c.kind == 'cards')) for name, c in typed.items()}


def unpack(blocks: dict[str, Block], channels: dict[str, Channels]) -> dict[str, Block]:
    """Returns `blocks` with the packed one split into the blocks of relations in `channels`.

    A packed block of another size is left as it is, for the net to refuse.
    """
    if PACKED not in blocks:
        return blocks
    sizes = _packed_sizes(channels)
    if blocks[PACKED].values.size(2) != sum(sizes.values()):
        return blocks
    unpacked = {name: block for name, block in blocks.items() if name != PACKED}
    parts = blocks[PACKED].values[:, 0].split(list(sizes.values()), dim=1)
    for name, part in zip(sizes, parts, strict=True):
        unpacked[name] = Block.of(part.unflatten(1, (channels[name].rows, -1)), channels[name])
    return unpacked


def write_by_block(grids: Grids) -> dict[str, Tensor]:
    """Returns a tensor `[n, rows, width]` for each block, for grids without slots of features."""
    size = 8 * len(grids) * layout_of(grids).width
    check_memory('A dense grid', size, grids.x.device, "Ask for fewer 'nodes' at a time.")
    written = {name: block.whole.float() for name, block in grids.batch().blocks.items()}
    return written | {'center': grids.x.take(grids.centers).dense()[:, None]}
