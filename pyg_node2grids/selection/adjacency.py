"""Each node's neighbours in one fixed order, which walks and sums read up to a limit.

The heaviest edges come first. Among equals the order is a hash of the ids, so that a hub's first
neighbours are a fair sample however the nodes were numbered.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.index import ptr2index
from torch_geometric.utils import cumsum

from .. import compiled
from ..features import distinct, ranges
from ..graph import LOW, Edges
from ..workspace import Workspace

CAP = 256  # At most this many neighbours of one node are ever read.
ONE = 2**30  # Shares are fixed-point numbers, so that every device and every order of work agree.
MIX = 0x9E3779B1  # The factor of a multiplicative hash. It is odd, so it has an inverse.
UNMIX = pow(MIX, -1, 2**32)
CHUNK_SIZE = 2**22
PART_ROWS = 2**17  # A part of a matrix has at most this many rows, however short they are.
FINDING_COST = 8  # Plain torch finds this many entries in the time of one element of other work.


def scramble(source: Any, target: Any) -> Any:
    """Returns a 32-bit hash of `source` that is one-to-one for each `target`.

    The hash depends on their difference alone, so it is the same wherever a graph stands in a
    batch.
    """
    return (source - target) * MIX & LOW


def unscramble(scrambled: Any, target: Any) -> Any:
    """Returns the sources that `scramble` was given."""
    return scrambled * UNMIX + target & LOW


def sort(keys: Tensor) -> Tensor:
    """Returns the sorted `keys`, which it may overwrite.

    On the CPU, NumPy sorts them, which needs no indices and is several times as fast as torch.
    """
    if not keys.is_cpu:
        return keys.sort().values
    parts = [keys.numpy()]
    while 2 * len(parts) <= torch.get_num_threads() and len(parts[0]) > CHUNK_SIZE:
        compiled.in_threads(lambda part: part.partition(len(part) // 2), parts)
        parts = [half for part in parts for half in np.split(part, [len(part) // 2])]
    compiled.in_threads(np.ndarray.sort, parts)
    return keys


class Csr(NamedTuple):
    """A sparse matrix in compressed sparse row (CSR) form."""

    ptr: Tensor
    col: Tensor
    share: Tensor | None = None  # Each entry's share of its row's weight, or `None` if all equal.

    def take(self, rows: Tensor, limit: int = CAP) -> 'Csr':
        """Returns the given `rows`, each cut to its first `limit` entries."""
        begin = self.ptr[rows]
        count = (self.ptr[rows + 1] - begin).clamp_(max=limit)
        values = [t for t in (self.col, self.share) if t is not None]
        if len(rows) * limit <= CHUNK_SIZE:
            ptr, index = ranges(begin, count)
            return Csr(ptr, *(t.index_select(0, index) for t in values))

        ptr = cumsum(count)
        out = [t.new_empty(int(ptr[-1])) for t in values]
        for part in chunks(ptr):
            _, index = ranges(begin[part], count[part])
            for old, new in zip(values, out, strict=True):
                torch.index_select(old, 0, index, out=new[ptr[part.start] : ptr[part.stop]])
        return Csr(ptr, *out)

    def parts(self, most_rows: int = PART_ROWS) -> Iterator[tuple[slice, 'Csr']]:
        """Yields slices of the rows with views of them, each with about `CHUNK_SIZE` entries."""
        if len(self.col) <= CHUNK_SIZE and len(self.ptr) <= most_rows:
            yield slice(None), self
            return
        for chunk in chunks(self.ptr):
            for start in range(chunk.start, chunk.stop, most_rows):
                part = slice(start, min(start + most_rows, chunk.stop))
                ptr = self.ptr[part.start : part.stop + 1]
                entries = slice(int(ptr[0]), int(ptr[-1]))
                share = None if self.share is None else self.share[entries]
                yield part, Csr(ptr - ptr[0], self.col[entries], share)

    def entries_under(self, rows: Tensor, cols: Tensor) -> Tensor:
        """Returns the positions of the entries whose row and column are true in two masks."""
        loops = compiled.load(len(self.col) // compiled.ONCE, self.col)
        if loops is None:
            is_under = cols.index_select(0, self.col) & rows.repeat_interleave(self.ptr.diff())
            return is_under.nonzero().view(-1)
        ptr, col, row_mask, col_mask = compiled.arrays(self.ptr, self.col, rows, cols)
        out = np.zeros(len(col), np.bool_)

        def mark(part: slice) -> None:
            loops.mark_entries(ptr[part.start :], col, row_mask[part], col_mask, out)

        compiled.over_rows(len(rows), PART_ROWS // 4, mark)  # Several threads share one part.
        return torch.from_numpy(np.flatnonzero(out))

    def find(self, rows: Tensor, cols: Tensor) -> Tensor:
        """Returns the position of each entry (`rows[i]`, `cols[i]`), or -1. Row -1 is empty."""
        out = torch.full_like(rows, -1, dtype=torch.long)
        if len(self.col) == 0:
            return out
        if loops := compiled.load((len(self.col) + len(rows)) // FINDING_COST, self.col):
            ptr, col, *wanted = compiled.arrays(self.ptr, self.col, rows.int(), cols.int(), out)
            compiled.over_rows(
                len(rows),
                2**17,
                lambda at: loops.find_entries(ptr, col, *(each[at] for each in wanted)),
            )
            return out
        keys, order = (ptr2index(self.ptr) << 32 | self.col).sort()
        pairs = rows.long() << 32 | cols
        at = torch.searchsorted(keys, pairs).clamp_(max=len(keys) - 1)
        return order[at].where(keys[at] == pairs, out)


def chunks(ptr: Tensor) -> list[slice]:
    """Returns slices of the rows of a CSR matrix, with about `CHUNK_SIZE` entries each."""
    marks = torch.arange(1, int(ptr[-1]) // CHUNK_SIZE + 1, device=ptr.device) * CHUNK_SIZE
    cuts = [0, *torch.searchsorted(ptr, marks).tolist(), len(ptr) - 1]
    return [slice(a, b) for a, b in pairwise(cuts) if a < b]


def row_of_entries(ptr: Tensor, part: slice) -> tuple[slice, Tensor]:
    """Returns the slice of the entries in the rows `part`, and the row of each of them."""
    bounds = ptr[part.start : part.stop + 1]
    return slice(int(bounds[0]), int(bounds[-1])), ptr2index(bounds - bounds[0]) + part.start


class Neighbors(ABC):
    """A way to read the neighbours of nodes in their fixed order.

    Attributes:
        degree: The number of each node's neighbours, of shape `[N]`, which may exceed `CAP`.
        whole: The rows of all nodes, if they are at hand.
    """

    degree: Tensor
    whole: Csr | None = None

    @property
    def max_around(self) -> int:
        """The most entries of a subgraph of `around`. With more, `whole` is cheaper."""
        return len(self.degree)

    @abstractmethod
    def rows(self, nodes: Tensor, limit: int = CAP) -> Csr:
        """Returns the first `limit` neighbours of each of `nodes`, with one row for each."""

    def around(
        self, nodes: Tensor, slots: Tensor, with_rows: Tensor | None = None
    ) -> tuple[Tensor | None, Csr]:
        """Returns the subgraph around `nodes`, as its sorted ids and its rows.

        The subgraph has `slots`, where a -1 is ignored, and all nodes within two hops of `nodes`.
        The rows past the first hop are empty, but for the nodes `with_rows`. If the whole graph is
        cheaper, that is returned, with `None` for the ids.
        """
        if self.whole is not None and 4 * len(nodes) > len(self.degree):
            return None, self.whole
        inner = torch.cat([nodes, self.rows(nodes).col])
        if with_rows is not None:  # A hub's row may not reach all of its first-hop slots.
            inner = torch.cat([inner, with_rows])
        inner, _ = distinct(inner, len(self.degree))
        if self.whole is not None and self.degree[inner].clamp(max=CAP).sum() > self.max_around:
            return None, self.whole
        ptr, col, share = self.rows(inner)
        ids, at = distinct(torch.cat([inner, col, slots[slots >= 0]]), len(self.degree))
        count = ptr.new_zeros(len(ids)).index_put_((at[: len(inner)],), ptr.diff())
        return ids, Csr(cumsum(count), at[len(inner) : len(inner) + len(col)].int(), share)


class Adjacency(Neighbors):
    """The neighbours of all nodes of a graph, in CSR form.

    Self-loops and edges of weight 0 are dropped, and the weights of duplicates add up.
    """

    whole: Csr

    def __init__(self, edges: Edges) -> None:
        self.degree, self.whole = rows_of(edge_keys(edges), edges.weight, edges.num_nodes, CAP)

    def rows(self, nodes: Tensor, limit: int = CAP) -> Csr:
        return self.whole.take(nodes.long(), limit)


def edge_keys(edges: Edges) -> Tensor:
    """Returns `target << 32 | scrambled source` for each edge, or -1 for a self-loop."""
    keys = Workspace().empty(edges.source.shape, torch.long, edges.source.device)
    loops = compiled.load(len(keys) // compiled.ONCE, keys)
    if loops is not None:
        sources, targets, out = compiled.arrays(edges.source, edges.target, keys)
        compiled.over_rows(
            len(out), CHUNK_SIZE, lambda s: loops.write_keys(sources[s], targets[s], MIX, out[s])
        )
        return keys
    for part, some in zip(keys.split(CHUNK_SIZE), edges.split(CHUNK_SIZE), strict=True):
        target = some.target.long()
        torch.bitwise_or(target << 32, scramble(some.source, target), out=part)
        part.masked_fill_(some.source == target, -1)
    return keys


def rows_of(keys: Tensor, weight: Tensor | None, num_nodes: int, limit: int) -> tuple[Tensor, Csr]:
    """Returns the degrees, and the rows up to `limit`, from `edge_keys`, which it overwrites."""
    loops = compiled.load(len(keys) // compiled.ONCE, keys)
    if loops is not None and weight is None:
        degree = torch.zeros(num_nodes, dtype=torch.int32, device='cpu')
        col = np.empty(len(keys), np.int32)
        size = loops.read_keys(sort(keys).numpy(), UNMIX, limit, degree.numpy(), col)
        return degree, Csr(cumsum(degree.clamp(max=limit).long()), torch.from_numpy(col[:size]))

    keys, share = _sorted_keys(keys) if weight is None else _weighted_keys(keys, weight)
    ptr = torch.searchsorted(keys, torch.arange(num_nodes + 1, device=keys.device) << 32)
    keys.bitwise_and_(LOW)  # The scrambled sources are left.
    source = torch.empty_like(keys, dtype=torch.int32)
    for part in chunks(ptr):
        entries, target = row_of_entries(ptr, part)
        source[entries] = unscramble(keys[entries], target)
    del keys
    degree, rows = ptr.diff().int(), Csr(ptr, source, share)
    if (degree > limit).any():
        rows = rows.take(torch.arange(num_nodes, device=source.device), limit)
    return degree, rows


def _sorted_keys(keys: Tensor) -> tuple[Tensor, None]:
    """Returns the sorted keys without self-loops and duplicates, and `None` for their shares."""
    keys = sort(keys)
    size = 0
    last = torch.tensor([-1], device=keys.device)
    for part in keys.split(CHUNK_SIZE):  # The keys are compacted in place, to save memory.
        kept = torch.cat([last, part]).unique_consecutive()
        keys[size : size + len(kept) - 1] = kept[1:]
        last = kept[-1:]
        size += len(kept) - 1
    return keys[:size], None


def _weighted_keys(keys: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the distinct keys of the edges with a weight above 0, and their shares."""
    keep = (keys >= 0) & (weight > 0)
    keys, at = keys[keep].unique(return_inverse=True)
    return by_share(keys, at.bincount(weight[keep].double(), len(keys)).double())


def by_share(keys: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the sorted `keys` with each row's heaviest first, and their shares.

    A share is an entry's part of its row's `weight`, in units of `1 / ONE`.
    """
    row = keys >> 32
    share = (weight / row.bincount(weight)[row] * ONE).round_().long()
    order = (row << 32 | ONE - share).argsort(stable=True)
    return keys[order], share[order].int()


@dataclass(frozen=True)
class Slots:
    """The neighbours that selection has chosen."""

    ids: Tensor  # int32 [n, k], with -1 for an empty slot.
    first: Tensor | None = None  # int32 [n]: how many are of the first hop, if that is known.
    weight: Tensor | None = None  # [n, k], under a walk. What a row lacks to 1 is the centre's.
    near: Tensor | None = None  # [n, k], under a walk: whether a slot is of the first hop.

    def apply(self, function: Callable[[Tensor], Tensor]) -> 'Slots':
        """Maps `function` over the tensors, to move them or to choose rows."""
        rest = (None if t is None else function(t) for t in (self.first, self.weight, self.near))
        return Slots(function(self.ids), *rest)

    def __getitem__(self, rows: Tensor | slice) -> 'Slots':
        return self.apply(lambda t: t[rows])

    def pool_weights(self) -> Tensor:
        """Returns the weight of the centre and of each slot in the two pools, `[n, 1 + k, 2]`.

        The first pool has the centre and the first hop, and the second has the rest. Without a
        walk, the centre and the two hops weigh the same.
        """
        if self.weight is not None and self.near is not None:
            slots = torch.stack([self.weight * self.near, self.weight * ~self.near], dim=2)
            center = 1 - self.weight.sum(1)
        else:
            assert self.first is not None
            near = torch.arange(self.ids.size(1), device=self.ids.device) < self.first[:, None]
            slots = torch.stack([near, (self.ids >= 0) & ~near], dim=2).float()
            slots = slots / (3 * slots.sum(1, keepdim=True)).clamp(min=1)
            center = slots.new_full((len(slots),), 1 / 3)
        center = torch.stack([center, torch.zeros_like(center)], dim=1)
        return torch.cat([center[:, None], slots], dim=1)
