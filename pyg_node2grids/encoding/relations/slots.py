"""The block of slots of one relation."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..blocks import Block
from ..cards import Cards


@dataclass(frozen=True)
class RelationSlots:
    """Which cards `n` grids hold, and what belongs to each pair of a centre and a slot."""

    cards: Cards  # Its last one is blank, for the empty slots.
    slots: Tensor  # int32 [n, k], rows of `cards`.
    pairs: Tensor  # [n, k, e]: the edge's features, and ages.
    labels: Tensor | None = None  # [n, k, labels]

    def map_grids(self, function: Callable[[Tensor], Tensor]) -> 'RelationSlots':
        """Maps `function` over the tensors that have a row for each grid."""
        labels = None if self.labels is None else function(self.labels)
        return RelationSlots(self.cards, function(self.slots), function(self.pairs), labels)

    def narrow(self, k: int) -> 'RelationSlots':
        """It never has spare slots."""
        return self

    def gather(self) -> Block:
        """`[n, k, ...]`. A filled slot weighs 1."""
        table = self.cards.columns
        columns = torch.cat([F.embedding(self.slots, table), self.pairs], dim=2)
        return Block(columns, self.labels, (self.slots < len(table) - 1).float()[..., None])
