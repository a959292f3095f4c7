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

CARD_COST = 8  # Gathering one card takes as long as this many elements of other work.
WEIGHT_BITS = 11  # A label takes 13 bits, so the sums of a card fit the 24 of float32 exactly.
HOPS = 2
PLAIN = ('center', 'slots', 'labels', 'summaries')  # The names of a plain graph's blocks.
LOGITS = 'logits'  # In a block of this kind, each row is a simple rule's answer. No net reads it.

Self = TypeVar('Self', bound='Tensors')
Shortcuts = tuple[tuple[int, float], ...]  # Each is the position of a value, and its factor.


@stored_as('channels')
@dataclass(frozen=True)
class Channels:
    """The widths and the scales of a block, which is all that a net knows of it.

    Attributes:
        kind: Which layer reads the block: `'center'`, `'slots'` with features, slots of `'cards'`
            alone, `'means'` of columns, means of `'labels'`, `'ranks'` of columns, or the `'level'`
            of a quantity.
        rows: The number of rows: 1 for the centre, `k` for slots, and one for each hop of means.
        features: The width of the rows of `x` that the block reads, or 0 if it reads none.
        columns: The width of `Block.columns`.
        labels: The width of `Block.labels`.
        is_bag: Whether the features are a bag of words, of which any can be dropped.
        shift, scale: A layer standardises its input as `(values - shift) * scale`. Each has a
            number for each of `Block.values`, row after row, or one row for all rows, or is empty
            for no change.
        relevance: In a block of relations, a factor on each standardised value, once it is bounded.
        shortcuts: The values that a net also reads without dropout, each with the factor that it
            has there in place of its relevance.
        widens: Whether the distance of a quantity from its level grows with the level's size.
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
        """The width of `Block.values`."""
        return self.labels + self.columns


torch.serialization.add_safe_globals([Channels])  # Lightning saves a module's arguments.


@dataclass(frozen=True)
class Tensors:
    """A record whose tensors have a row for each grid.

    What the grids share is held in nested `Tensors`, which `to` moves and `apply` leaves alone.
    """

    def apply(self: Self, function: Callable[[Tensor], Tensor]) -> Self:
        """Returns a copy with `function` applied to each field that is a tensor."""
        mapped = {name: function(t) for name, t in vars(self).items() if isinstance(t, Tensor)}
        return replace(self, **mapped)

    def to(self: Self, device: torch.device) -> Self:
        """Returns a copy with all fields on `device`, the nested ones too."""
        moved = {name: part.to(device) for name, part in vars(self).items() if part is not None}
        return replace(self, **moved)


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
        """The labels and then the columns, of shape `[n, rows, labels + columns]`."""
        parts = [part for part in (self.labels, self.columns) if part is not None]
        return torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]

    @property
    def whole(self) -> Tensor:
        """The `values` followed by any `weights`, as one tensor."""
        return self.values if self.weights is None else torch.cat([self.values, self.weights], 2)

    @classmethod
    def of(cls, whole: Tensor, channels: Channels) -> 'Block':
        """Returns the block whose `whole` is given. `channels` tells where its parts begin."""
        parts = whole.tensor_split([channels.labels, channels.width], dim=2)
        labels, columns, weights = (part if part.size(2) > 0 else None for part in parts)
        return cls(columns, labels, weights)

    def gather(self) -> 'Block':
        """Returns the block itself. The other kinds of `StoredBlock` look up their cards here."""
        return self

    def channels(self, shift: Tensor | None = None, scale: Tensor | None = None) -> Channels:
        """Returns the block's widths, with any scales. A block with weights is of kind 'cards'."""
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
        """Looks up the cards, and returns the block of slots, of shape `[n, k, ...]`."""
        cards = self.cards
        inputs = *vars(cards).values(), self.weights
        if not any(t is not None and t.requires_grad for t in inputs):
            loops = compiled.load(self.slots.numel() * CARD_COST, cards.columns, self.weights)
            if loops is not None:
                return self._gather_compiled(loops)

        rows = self.slots.clamp(min=0)
        is_empty = (self.slots < 0)[..., None]
        is_far = self.weights[..., :1] == 0  # The neighbours of such a slot would be a third hop.

        columns = F.embedding(rows, cards.columns).masked_fill_(is_empty, 0)
        if cards.column_means is not None:
            means = F.embedding(rows, cards.column_means).masked_fill_(is_far, 0)
            columns = torch.cat([columns, means], dim=2)
        if cards.labels is None:
            return Block(columns, None, self.weights)

        labels = F.embedding(rows, cards.labels).masked_fill_(is_empty, 0)
        if cards.label_sums is not None and self.center_weights is not None:
            # The centre's own label must not reach its grid, so it is taken out of each sum.
            leak = self.center_weights[..., None] * F.embedding(self.centers, cards.labels)[:, None]
            sums = (F.embedding(rows, cards.label_sums) - leak).masked_fill_(is_far, 0)
            count = sums[..., -1:].clamp(min=0)
            shares = sums[..., :-1] / count.clamp(min=2**-WEIGHT_BITS)
            log_count = count.log1p()  # The more labels a share is based on, the more it says.
            labels = torch.cat([labels, shares * log_count, log_count], dim=2)
        return Block(columns, labels, self.weights)

    def _gather_compiled(self, loops: ModuleType) -> Block:
        """Does the work of `gather` with numba's `loops`, which give no gradients."""
        cards = self.cards
        slots, near = compiled.arrays(self.slots, self.weights[..., 0])

        def rows(values: Tensor, means: Tensor | None) -> Tensor:
            if means is None:
                means = values[:, :0]
            out = values.new_empty(*slots.shape, values.size(1) + means.size(1))
            loops.gather_cards(values.numpy(), slots, near, means.numpy(), out.numpy())
            return out

        columns = rows(cards.columns, cards.column_means)
        if cards.labels is None:
            return Block(columns, None, self.weights)
        labels = rows(cards.labels, cards.label_sums)
        if cards.label_sums is not None and self.center_weights is not None:
            leak = compiled.arrays(cards.labels.index_select(0, self.centers), self.center_weights)
            loops.sums_to_shares(*leak, near, 2**-WEIGHT_BITS, labels.numpy())
        return Block(columns, labels, self.weights)


@dataclass(frozen=True)
class RelationSlots(Tensors):
    """Which cards `n` grids hold along one relation, and what belongs to the link in each slot."""

    cards: Cards  # The last card is blank, and stands in the empty slots.
    slots: Tensor  # int32 [n, k], rows of `cards`.
    pairs: Tensor  # [n, k, e]: the edge's features, and ages.
    labels: Tensor | None = None  # [n, k, labels]

    def gather(self) -> Block:
        """Returns the block of slots, of shape `[n, k, ...]`. A filled slot has the weight 1."""
        cards = self.cards.columns
        columns = torch.cat([F.embedding(self.slots, cards), self.pairs], dim=2)
        return Block(columns, self.labels, (self.slots < len(cards) - 1).float()[..., None])


StoredBlock = Block | CardSlots | RelationSlots  # `gather` makes a `Block` of each.
