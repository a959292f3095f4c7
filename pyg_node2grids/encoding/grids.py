"""`NodeGrids`, what the encoder makes: the grids of many nodes, to draw batches from."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import itemgetter

import torch
from torch import Tensor

from ..features import Features
from .batch import GridBatch
from .blocks import Block
from .cards import CardSlots
from .relations.slots import RelationSlots


@dataclass(frozen=True)
class NodeGrids:
    """The grids of `n` nodes, with each feature row and each card stored once."""

    x: Features  # [N, f], scaled.
    nodes: Tensor  # [n], rows of `x`.
    slots: Tensor  # int32 [n, k], rows of `x`, with -1 for an empty slot.
    fusion: Tensor | None = None  # [1, 2] or [n, 2]. Only the paper's grid has one.
    blocks: dict[str, Block] = field(default_factory=dict)  # Those with a row for each grid,
    cards: dict[str, CardSlots | RelationSlots] = field(default_factory=dict)  # and the gathered.

    @property
    def plain_slots(self) -> CardSlots:
        slots = self.cards['slots']
        assert isinstance(slots, CardSlots)
        return slots

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, part: slice) -> 'NodeGrids':
        return self._map_grids(itemgetter(part))

    def batch(self, at: Tensor | None = None) -> GridBatch:
        """The grids at the positions `at`, or all."""
        part = self if at is None else self._map_grids(lambda t: t.index_select(0, at))
        blocks = part.blocks | {name: cards.gather() for name, cards in part.cards.items()}
        return GridBatch(part.x, part.nodes, part.slots, part.fusion, blocks=blocks)

    def narrow(self, k: int) -> 'NodeGrids':
        """The first `k` slots of each grid."""
        if k >= self.slots.size(1):
            return self
        cards = {name: slots.narrow(k) for name, slots in self.cards.items()}
        return replace(self, slots=self.slots[:, :k], cards=cards)

    def to(self, device: torch.device) -> 'NodeGrids':
        """Moves all but `x`."""
        moved = self._map_grids(lambda t: t.to(device))
        cards = {
            name: replace(slots, cards=slots.cards.apply(lambda t: t.to(device)))
            for name, slots in moved.cards.items()
        }
        fusion = None if moved.fusion is None else moved.fusion.to(device)
        return replace(moved, fusion=fusion, cards=cards)

    def _map_grids(self, function: Callable[[Tensor], Tensor]) -> 'NodeGrids':
        fusion = self.fusion
        if fusion is not None and len(fusion) != 1:
            fusion = function(fusion)
        blocks = {name: block.apply(function) for name, block in self.blocks.items()}
        cards = {name: slots.map_grids(function) for name, slots in self.cards.items()}
        return NodeGrids(self.x, function(self.nodes), function(self.slots), fusion, blocks, cards)
