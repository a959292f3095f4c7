"""The columns of all nodes, and their means over one hop, made a few columns at a time.

The random reads are then of one narrow array in memory, and all else is read in order. Neither the
columns nor the means depend on a label, so a `work_dir` keeps them.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...features import Features
from ...files import checksum, plain
from ...selection.stored import StoredAdjacency
from ...workspace import Workspace, concatenated, row_pieces
from ..request import Request
from .hops import Around, Subset

# A group has `MAX_GROUP` columns, and half as many beyond each of these numbers of nodes, to save
# memory. The second halving comes late: 16 columns fill a cache line, so 8 are no quicker to read.
MAX_GROUP, HALVED_BEYOND = 32, (2**21, 2**25)


class NodeColumns:
    """The `width` columns of the `m` nodes of `around`, in groups.

    Args:
        x: The features of those nodes.
        values_of: Returns the `[rows, width]` columns of some rows, from their slice and their `x`.
        fitted: All that `values_of` has learned.
    """

    def __init__(
        self,
        request: Request,
        around: Around,
        x: Features,
        width: int,
        values_of: Callable[[slice, Features], Tensor],
        fitted: Any,
    ) -> None:
        self.around, self.x, self.values_of, self.width = around, x, values_of, width
        size = MAX_GROUP >> sum(x.num_rows > limit for limit in HALVED_BEYOND)
        self.groups = [slice(start, min(start + size, width)) for start in range(0, width, size)]
        self.spans = row_pieces(x.num_rows)

        # Only the columns of the whole graph are large, and are worth keeping.
        topology, self.workspace, self.key = request.topology(), Workspace(), ''
        if isinstance(topology.neighbors, StoredAdjacency) and around.ids is None:
            inputs = topology.neighbors.key, fitted, size, self.spans[0].stop, request.digest(x)
            self.key = checksum(plain(inputs))
            self.workspace = topology.workspace
            if not self.workspace.has(f'means-{self.key}'):
                self.workspace.check_space(8 * x.num_rows * width, self.key)
        pieces = self.workspace.pieces(
            f'columns-{self.key}', len(self.spans), self._piece, torch.float
        )
        self._pieces = list(pieces)

    def _piece(self, i: int) -> list[Tensor]:
        """Returns each group of columns, for the rows of the piece `i`."""
        span, device = self.spans[i], self.around.device
        shapes = [(span.stop - span.start, group.stop - group.start) for group in self.groups]
        groups = [Workspace().empty(shape, torch.float, device) for shape in shapes]
        for rows, part in self.x.chunks(device, span):
            values = self.values_of(rows, part)
            for out, group in zip(groups, self.groups, strict=True):
                out[rows.start - span.start : rows.stop - span.start] = values[:, group]
        return groups

    def values(self, group: slice, nodes: Subset) -> Tensor:
        """Returns one of the `groups` of columns for the `n` `nodes`, of shape `[n, d]`."""
        parts, size = [], group.stop - group.start
        for span, piece in zip(self.spans, self._pieces, strict=True):
            num_rows = span.stop - span.start  # A piece has its groups one after another.
            part = piece[num_rows * group.start : num_rows * group.stop].view(num_rows, size)
            parts.append(nodes.within(span).rows(part).view(-1))
        return concatenated(parts).view(-1, size)

    def first_means(self) -> Iterator[tuple[slice, Tensor]]:
        """Yields each group, and its `[m, d]` means over each node's neighbours."""

        def make(i: int) -> Iterator[Tensor]:
            return self.around.hops.first_means(self.values(self.groups[i], Subset(None)))

        pieces = self.workspace.pieces(f'means-{self.key}', len(self.groups), make, torch.float)
        for group in self.groups:
            yield group, next(pieces).view(-1, group.stop - group.start)
