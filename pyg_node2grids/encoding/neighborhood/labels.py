"""The known labels around some nodes: their means over two hops, and their sums on cards.

Only the edges from labelled nodes are kept, and classes stay ids until they are summed. So nothing
is as large as the nodes times the classes. All sums are of integers, or of a coarse lattice, so not
even a rounding error depends on a node's own label.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch_geometric.index import ptr2index
from torch_geometric.utils import cumsum

from ...features.sums import row_sums
from ...graph.labels import label_table
from ...selection.adjacency import CHUNK_SIZE, Csr
from ...workspace import Workspace
from ..blocks import HOPS, WEIGHT_BITS, Block, CardSlots
from ..request import Request
from .directions import Directions
from .hops import UNIT, Around, Subset, in_units, row_totals

# The sums over one hop take at most this many values at a time, or so many for each node.
GROUP_ELEMENTS, ELEMENTS_PER_NODE = 2**25, 4


class KnownLabels:
    """The known labels of the `m` nodes of `around`, and the edges that come from those nodes.

    Attributes:
        table: The `[t, c + 1]` labels as input for a net. The last row is zeros, for no label.
        row_of: The `[m]` row of `table` that each node has.
        edges: The labelled neighbours of each `near` node, with any shares in units of `1 / UNIT`.
        entry_rows: The row of `table` for each entry of `edges`.
        on_cards: The weight of each entry in `Cards.label_sums`, if the edges have weights.
    """

    def __init__(self, request: Request, around: Around, workspace: Workspace) -> None:
        assert request.task is not None
        self.around, self.hops, self.workspace = around, around.hops, workspace
        self.typical = request.task.typical_input().to(around.device)
        nodes = request.graph.in_whole(around.nodes).to(around.device)
        target, split = request.graph.target, request.settings.split
        self.table, self.row_of = label_table(target, nodes, request.task, split)
        del nodes
        self.is_known = self.row_of < len(self.table) - 1

        count, col, self.entry_rows, *shares = workspace.joined(self._labelled_entries())
        self.edges = Csr(cumsum(count), col, *shares[:1])
        self.on_cards = shares[1] if shares else None

    def _labelled_entries(self) -> Iterator[list[Tensor]]:
        """Yields the rows' numbers of entries, and the entries' nodes, table rows and shares."""
        is_near = torch.ones_like(self.is_known)
        if (near := self.hops.near.ids) is not None:
            is_near.zero_()[near] = True
        for part, rows in self.hops.graph.parts():
            at = rows.entries_under(is_near[part], self.is_known)
            count = torch.searchsorted(at, rows.ptr).diff()[is_near[part]]
            col = rows.col[at]
            shares = [] if rows.share is None else [in_units(rows).share, _card_weights(rows)]
            yield [count, col, self.row_of.index_select(0, col), *(t[at] for t in shares)]  # type: ignore[index]

    def means(self, directions: Directions | None, dtype: torch.dtype) -> Block:
        """Returns the block of labels, of shape `[n, rows, c + 1]`.

        For each hop and direction, it has the mean known label less the typical one, and the log
        count. A centre's own label is left out of both. A hop without labels is zeros.
        """
        num_outputs, num_rows = len(self.typical), HOPS * (1 + (directions is not None))
        shape = len(self.hops.at), num_rows, num_outputs + 1
        out = self.workspace.empty(shape, dtype, self.table.device)
        is_whole = self.edges.share is None and not self.table.frac().any()
        unit = UNIT // self.hops.near.rows(self.hops.graph.ptr.diff()).clamp(min=1)
        returns = self._returns(unit)

        def write(rows: slice, hops: slice, group: slice, sums: Tensor) -> None:
            count = sums[..., -1:]
            shares = sums[..., :-1] / count - self.typical[group]
            out[rows, hops, :-1][..., group] = shares.masked_fill_(count == 0, 0)
            out[rows, hops, -1:] = count.log1p()

        width = max(
            max(GROUP_ELEMENTS, ELEMENTS_PER_NODE * len(self.row_of)) // max(len(unit), 1), 1
        )
        for start in range(0, num_outputs, width):
            group = slice(start, start + width)
            labels = torch.cat([self.table[:, :-1][:, group], self.table[:, -1:]], dim=1)
            for rows, sums in self._sums(labels if is_whole else labels.double(), unit, returns):
                write(rows, slice(HOPS), group, sums)
            if directions is not None:
                means = directions.means(labels[self.hops.near.rows(self.row_of)])
                write(slice(None), slice(HOPS, None), group, means * directions.counts[..., None])
        return Block(labels=out)

    def _sums(
        self, labels: Tensor, unit: Tensor, returns: Tensor
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yields slices of the centres with their mean labels times their degree, `[rows, 2, d]`.

        Args:
            labels: Some columns of `table`.
            unit: The weight of one neighbour in each unweighted row of a `near` node.
        """
        one_hop = row_sums(self.edges.ptr, self.entry_rows, self.edges.share, labels)
        for part, rows in self.hops.outer.parts():
            own = labels[self.row_of[self.around.centers[part]]]
            shares = unit.index_select(0, rows.col) if rows.share is None else in_units(rows).share
            two_hops = row_sums(rows.ptr, rows.col, shares, one_hop) - returns[part, None] * own
            sums = torch.stack([one_hop[self.hops.at[part]], two_hops / UNIT], dim=1)
            if rows.share is not None:
                sums *= (rows.ptr.diff()[:, None, None] / UNIT).double()
            yield part, sums.float()

    def _returns(self, unit: Tensor) -> Tensor:
        """Returns the `[n]` weight in `_sums` of the paths `v -> u -> v`, for each centre `v`."""
        centers = self.around.centers
        out = torch.zeros_like(centers)
        for part, rows in self.hops.outer.parts() if self.is_known[centers].any() else ():
            row = ptr2index(rows.ptr)
            back = self.edges.find(rows.col, centers[part][row])
            there = (back >= 0).nonzero().view(-1)
            if (shares := self.edges.share) is None:
                weight = unit[rows.col[there]]
            else:
                weight = in_units(rows).share[there] * shares[back[there]]  # type: ignore[index]
            out[part].index_add_(0, row[there], weight)
        return out

    def onto(self, slots: CardSlots, nodes: Subset, has_sums: bool) -> CardSlots:
        """Returns `slots` with each card's label and, with `has_sums`, the sum of those around it.

        Args:
            nodes: The nodes that have the cards.
        """
        table, rows = self.table, nodes.rows(self.row_of)
        shape, size = (len(rows), table.size(1)), max(CHUNK_SIZE // table.size(1), 1)
        labels = self.workspace.empty(shape, table.dtype, table.device)
        for out, part in zip(labels.split(size), rows.split(size), strict=True):
            torch.index_select(table, 0, part, out=out)
        if not has_sums:
            return replace(slots, cards=replace(slots.cards, labels=labels))

        sums = self.workspace.empty(shape, table.dtype, table.device)
        edges, near = Csr(self.edges.ptr, self.entry_rows, self.on_cards), self.hops.near
        if nodes.ids is not None:
            edges = edges.take(near.places(nodes.ids))
        for part, some in edges.parts(size):
            sums[part] = row_sums(*some, table)

        # A centre's weight among each slot's neighbours lets its own label be taken out again.
        slot_rows = near.places(self.around.slots)
        centers = self.around.centers[:, None].expand_as(slot_rows)
        at = self.edges.find(slot_rows.reshape(-1), centers.reshape(-1)).view(slot_rows.shape)
        weights = (at >= 0).float()
        if self.on_cards is not None:
            weights[at >= 0] = self.on_cards[at[at >= 0]]
        cards = replace(slots.cards, labels=labels, label_sums=sums)
        return replace(slots, cards=cards, center_weights=weights)


def _card_weights(rows: Csr) -> Tensor:
    """Returns the weight of each entry in `Cards.label_sums`, which is 1 on average.

    The weights are rounded to so few bits that taking a label out of a sum leaves no trace of it.
    """
    assert rows.share is not None
    count, row = rows.ptr.diff(), ptr2index(rows.ptr)
    bits_of_count = torch.frexp((count - 1).float()).exponent.long()
    unit = 2 ** (WEIGHT_BITS - bits_of_count)
    whole_units = rows.share.long() * (count * unit)[row] // row_totals(rows)
    return whole_units / unit[row]
