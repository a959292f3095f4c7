"""A grid is made of named blocks. `Block` holds the values of one, and `Channels` its widths."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import compiled
from ..files import stored_as

CARD_COST = 8  # A card takes as long as so many elements of other work.
WEIGHT_BITS = 11  # A label takes 13 bits, so the sums of a card fit the 24 of float32 exactly.
HOPS = 2
PLAIN = ('center', 'slots', 'labels', 'summaries')  # The names of a plain graph's blocks.

Self = TypeVar('Self', bound='Tensors')
Shortcuts = tuple[tuple[int, float], ...]


@stored_as('channels')
@dataclass(frozen=True)
class Channels:
    """All that a net knows of a block.

    Attributes:
        kind: `'center'`, `'slots'` with features, slots of `'cards'` alone, `'means'` of columns,
            means of `'labels'`, `'ranks'` of columns, or the `'level'` of a quantity.
        rows: 1 for the centre, `k` for slots, and one for each hop of means.
        features: The width of the rows of `x` that the block reads, if it does.
        columns: The width of `Block.columns`.
        labels: The width of `Block.labels`.
        is_bag: Whether the features are like words, of which any can be dropped.
        shift, scale: `(values - shift) * scale` is of the size that a layer learns well from.
            Each has a number for each of `Block.values`, row after row, or one row for all rows,
            or is empty for no change.
        relevance: Of a typed block, a factor on each of those values, once they are bounded.
        shortcuts: The values that a net also reads without dropout: the place of each among those
            values, and the factor that it has there in place of its relevance.
        widens: Of a level, whether the distance from it grows with its size.
    """

    kind: str
    rows: int
    features: int = 0
    columns: int = 0
    labels: int = 0
    is_bag: bool = field(default=False, repr=False)
    shift: tuple[float, ...] = field(default=(), repr=False)
    scale: tuple[float, ...] = field(default=(), repr=False)
    relevance: tuple[float, ...] = field(default=(), repr=False)
    shortcuts: Shortcuts = field(default=(), repr=False)
    widens: bool = field(default=False, repr=False)

    @property
    def width(self) -> int:
        """That of `Block.values`."""
        return self.labels + self.columns


torch.serialization.add_safe_globals([Channels])  # Lightning saves a module's arguments.


@dataclass(frozen=True)
class Tensors:
    """Its tensors have a row for each grid. What the grids share, it holds as further `Tensors`."""

    def apply(self: Self, function: Callable[[Tensor], Tensor]) -> Self:
        """Maps `function` over its own tensors."""
        own = {name: function(t) for name, t in vars(self).items() if isinstance(t, Tensor)}
        return replace(self, **own)

    def to(self: Self, device: torch.device) -> Self:
        return replace(
            self, **{name: t.to(device) for name, t in vars(self).items() if t is not None}
        )


@dataclass(frozen=True)
class Block(Tensors):
    """The narrow values of one block in `n` grids. Its wide features stay in `Grids.x`."""

    columns: Tensor | None = None  # [n, rows, columns]: what follows from features and edges.
    labels: Tensor | None = None  # [n, rows, labels]: what follows from known labels. 0 is none.
    weights: Tensor | None = None  # [n, rows, pools]: the weight of each node in each pool.

    @property
    def rows(self) -> int:
        return next(part for part in (self.labels, self.columns) if part is not None).size(1)

    @property
    def values(self) -> Tensor:
        """`[n, rows, labels + columns]`."""
        parts = [part for part in (self.labels, self.columns) if part is not None]
        return torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]

    @property
    def whole(self) -> Tensor:
        """`values`, and then any weights."""
        return self.values if self.weights is None else torch.cat([self.values, self.weights], 2)

    @classmethod
    def of(cls, whole: Tensor, channels: Channels) -> 'Block':
        """The inverse of `whole`."""
        parts = whole.tensor_split([channels.labels, channels.width], dim=2)
        labels, columns, weights = (part if part.size(2) > 0 else None for part in parts)
        return cls(columns, labels, weights)

    def gather(self) -> 'Block':
        return self

    def channels(self, shift: Tensor | None = None, scale: Tensor | None = None) -> Channels:
        """Its widths, and any scales. A block with weights counts as one of cards."""
        columns = 0 if self.columns is None else self.columns.size(2)
        labels = 0 if self.labels is None else self.labels.size(2)
        kind = 'means' if self.labels is None else 'labels'
        if self.weights is not None:
            kind = 'cards'
        shifts, scales = (() if t is None else tuple(t.flatten().tolist()) for t in (shift, scale))
        return Channels(kind, self.rows, 0, columns, labels, shift=shifts, scale=scales)


@dataclass(frozen=True)
class Cards(Tensors):
    """The cards of `m` nodes, each stored once.

    A card has a node's known label, its log degree and its first few components. In a first-hop
    slot it also has the means of those over the node's own neighbours, without the centre's label.
    """

    columns: Tensor  # [m, 1 + components]: the log degree first.
    labels: Tensor | None = None  # [m, c + 1], as from `Task.as_input`.
    column_means: Tensor | None = None  # [m, 1 + components], over the node's neighbours.
    label_sums: Tensor | None = None  # [m, c + 1], over the node's neighbours.


@dataclass(frozen=True)
class CardSlots(Tensors):
    """Which cards `n` grids hold, and what belongs to each pair of a centre and a slot."""

    cards: Cards
    centers: Tensor  # [n], rows of `cards`.
    slots: Tensor  # int32 [n, k], rows of `cards`, with -1 for an empty slot.
    weights: Tensor  # [n, k, 2]: a slot's weight in the pool of the first hop, or of the rest.
    center_weights: Tensor | None = None  # [n, k]: the centre's weight in a slot's `label_sums`.

    def gather(self) -> Block:
        """The block of slots, `[n, k, ...]`."""
        cards = self.cards
        if not any(
            t is not None and t.requires_grad for t in (*vars(cards).values(), self.weights)
        ):
            loops = compiled.load(self.slots.numel() * CARD_COST, cards.columns, self.weights)
            if loops is not None:
                return self._gather_compiled(loops)

        rows = self.slots.clamp(min=0)
        is_empty = (self.slots < 0)[..., None]
        is_far = self.weights[..., :1] == 0  # Its neighbours would be a third hop.

        columns = F.embedding(rows, cards.columns).masked_fill_(is_empty, 0)
        if cards.column_means is not None:
            means = F.embedding(rows, cards.column_means).masked_fill_(is_far, 0)
            columns = torch.cat([columns, means], dim=2)
        if cards.labels is None:
            return Block(columns, None, self.weights)

        labels = F.embedding(rows, cards.labels).masked_fill_(is_empty, 0)
        if cards.label_sums is not None and self.center_weights is not None:
            own = self.center_weights[..., None] * F.embedding(self.centers, cards.labels)[:, None]
            sums = (F.embedding(rows, cards.label_sums) - own).masked_fill_(is_far, 0)
            count = sums[..., -1:].clamp(min=0)
            shares = sums[..., :-1] / count.clamp(min=2**-WEIGHT_BITS)
            log_count = count.log1p()  # A share says more, the more labels it is of.
            labels = torch.cat([labels, shares * log_count, log_count], dim=2)
        return Block(columns, labels, self.weights)

    def _gather_compiled(self, loops: ModuleType) -> Block:
        cards = self.cards
        slots, near = compiled.arrays(self.slots, self.weights[..., 0])

        def rows(table: Tensor, means: Tensor | None) -> Tensor:
            if means is None:
                means = table[:, :0]
            out = table.new_empty(*slots.shape, table.size(1) + means.size(1))
            loops.gather_cards(table.numpy(), slots, near, means.numpy(), out.numpy())
            return out

        columns = rows(cards.columns, cards.column_means)
        if cards.labels is None:
            return Block(columns, None, self.weights)
        labels = rows(cards.labels, cards.label_sums)
        if cards.label_sums is not None and self.center_weights is not None:
            own = compiled.arrays(cards.labels.index_select(0, self.centers), self.center_weights)
            loops.sums_to_shares(*own, near, 2**-WEIGHT_BITS, labels.numpy())
        return Block(columns, labels, self.weights)


@dataclass(frozen=True)
class RelationSlots(Tensors):
    """As `CardSlots`, along one relation."""

    cards: Cards  # Its last one is blank, for the empty slots.
    slots: Tensor  # int32 [n, k], rows of `cards`.
    pairs: Tensor  # [n, k, e]: the edge's features, and ages.
    labels: Tensor | None = None  # [n, k, labels]

    def gather(self) -> Block:
        """`[n, k, ...]`. A filled slot weighs 1."""
        table = self.cards.columns
        columns = torch.cat([F.embedding(self.slots, table), self.pairs], dim=2)
        return Block(columns, self.labels, (self.slots < len(table) - 1).float()[..., None])


StoredBlock = Block | CardSlots | RelationSlots  # `gather` makes a `Block` of each.
