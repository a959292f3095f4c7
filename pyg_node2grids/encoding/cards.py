"""The source of the block of slots: the cards of a node's neighbours.

A node's card has its known label, its log degree and its first few components. In a first-hop slot
it also has the means of those over the node's own neighbours, without the centre's label.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.index import ptr2index

from .. import compiled
from ..selection.adjacency import Rows, chunks, row_of_entries, sort
from .blocks import Block

CARD_COST = 8  # A card takes as long as so many elements of other work.
WEIGHT_BITS = 11  # A label takes 13 bits, so the sums of a card fit the 24 of float32 exactly.


@dataclass(frozen=True)
class Cards:
    """The cards of `m` nodes, each stored once."""

    columns: Tensor  # [m, 1 + components]: the log degree first.
    labels: Tensor | None = None  # [m, c + 1], as from `Task.as_input`.
    column_means: Tensor | None = None  # [m, 1 + components], over the node's neighbours.
    label_sums: Tensor | None = None  # [m, c + 1], over the node's neighbours.

    def apply(self, function: Callable[[Tensor], Tensor]) -> 'Cards':
        rest = self.labels, self.column_means, self.label_sums
        return Cards(function(self.columns), *(None if t is None else function(t) for t in rest))


@dataclass(frozen=True)
class CardSlots:
    """Which cards `n` grids hold, and what belongs to each pair of a centre and a slot."""

    cards: Cards
    centers: Tensor  # [n], rows of `cards`.
    slots: Tensor  # int32 [n, k], rows of `cards`, with -1 for an empty slot.
    weights: Tensor  # [n, k, 2]: a slot's weight in the pool of the first hop, or of the rest.
    center_weights: Tensor | None = None  # [n, k]: the centre's weight in a slot's `label_sums`.

    def map_grids(self, function: Callable[[Tensor], Tensor]) -> 'CardSlots':
        """Maps `function` over the tensors that have a row for each grid."""
        centers, slots, weights = map(function, (self.centers, self.slots, self.weights))
        own = None if self.center_weights is None else function(self.center_weights)
        return CardSlots(self.cards, centers, slots, weights, own)

    def narrow(self, k: int) -> 'CardSlots':
        """The first `k` slots. Those of each pool share the weight that the pool had."""
        weights = F.normalize(self.weights[:, :k], p=1, dim=1) * self.weights.sum(1, keepdim=True)
        narrow = replace(self, slots=self.slots[:, :k], weights=weights)
        if self.center_weights is None:
            return narrow
        return replace(narrow, center_weights=self.center_weights[:, :k])

    def gather(self) -> Block:
        """The block of slots, `[n, k, ...]`."""
        cards = self.cards
        if not any(
            t is not None and t.requires_grad for t in (*vars(cards).values(), self.weights)
        ):
            loops = compiled.load(
                'steps', self.slots.numel() * CARD_COST, cards.columns, self.weights
            )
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


def label_weights(graph: Rows) -> Rows:
    """The edges with their weights in `Cards.label_sums`, which are 1 on average.

    They are rounded to so few bits that taking a label out of a sum leaves no trace of it.
    """
    if graph.share is None:
        return graph
    count = graph.ptr.diff()
    row = ptr2index(graph.ptr)
    total = torch.zeros_like(count).index_add_(0, row, graph.share.long())
    bits_of_count = torch.frexp((count - 1).float()).exponent.long()
    unit = 2 ** (WEIGHT_BITS - bits_of_count)
    whole_units = graph.share.long() * (count * unit)[row] // total[row].clamp_(min=1)
    return graph._replace(share=whole_units / unit[row])


def center_weights(graph: Rows, centers: Tensor, slots: Tensor, labels: Tensor) -> Tensor:
    """`[n, k]`: the weight of each centre that has one of `labels` in the row of each slot."""
    out = torch.zeros(slots.shape, dtype=torch.float, device=slots.device)
    labelled = labels[centers, -1].nonzero().view(-1)
    if len(labelled) == 0 or len(graph.col) == 0:
        return out

    loops = compiled.load('preparation', len(graph.col) // compiled.ONCE, graph.col)
    if loops is not None and graph.share is None:
        ptr, col, ids, rows, found = compiled.arrays(graph.ptr, graph.col, centers, slots, out)
        compiled.over_rows(
            len(ids), 2**14, lambda s: loops.find_centers(ptr, col, ids[s], rows[s], found[s])
        )
        return out.mul_(labels[centers, -1:])

    edges = torch.empty_like(graph.col, dtype=torch.long)
    for part in chunks(graph.ptr):
        entries, row = row_of_entries(graph.ptr, part)
        edges[entries] = row << 32 | graph.col[entries]
    weight = None
    if graph.share is None:
        edges = sort(edges)
    else:
        edges, order = edges.sort()
        weight = graph.share[order].float()

    for some in labelled.split(2**18):
        wanted = slots[some].long() << 32 | centers[some, None]
        at = torch.searchsorted(edges, wanted).clamp_(max=len(edges) - 1)
        is_edge = (edges[at] == wanted).float()
        out[some] = is_edge if weight is None else is_edge * weight[at]
    return out
