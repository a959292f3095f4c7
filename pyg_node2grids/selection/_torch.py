"""Selection in plain torch, on any device, and the ranking that the tensor back ends share.

A pair `(row, value)` is packed into one int64 key, so that one sort orders every row at once.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..graph import LOW, Edges
from .adjacency import Slots

CHUNK_SIZE = 2**24  # About this many entries are sorted at once.
MAX_EDGE_CHUNKS = 16  # Each chunk reads all edges, so their number is bounded.

# A `SecondHop` maps short rows of the first hop to their candidates for the second hop. These are
# rising ranks of shape `[rows, k + 1]`, padded with -1. So many are enough, since a row with `d`
# neighbours can refuse only `d + 1`.
SecondHop = Callable[[Tensor], Tensor]


def select(edges: Edges, k: int, nodes: Tensor, second_hop: bool, rank: Tensor | None) -> Slots:
    """Returns the slots of `nodes`. The arguments are those of `select.Select`."""
    first, rank = first_hop(edges, k, rank)

    def candidates(near: Tensor) -> Tensor:
        row, neighbor, limit = reachable(near, first)
        reached = first[neighbor]
        is_needed = (reached >= 0) & (reached <= limit[row, None])
        key = (row[:, None] << 32 | reached)[is_needed].unique()
        rows = torch.arange(len(near) + 1, device=key.device)
        return leading(key, row_starts(key, rows), k + 1)

    return complete(first, rank, nodes, candidates if second_hop else None, CHUNK_SIZE)


def rank_nodes(score: Tensor) -> Tensor:
    """Returns each node's rank, which is 0 for the highest score. Ties go to the smaller id."""
    order = score.argsort(descending=True, stable=True)
    rank = torch.empty_like(order)
    rank[order] = torch.arange(len(order), device=order.device)
    return rank


def first_hop(edges: Edges, k: int, rank: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the table of each node's `k` best neighbours, `[N, k]`, and each node's rank.

    Rows and entries of the table are both ranks, so an entry names its own row. Without a `rank`,
    the nodes are ranked by degree.
    """
    n, device = edges.num_nodes, edges.source.device
    degree = torch.empty(n, dtype=torch.int32, device=device)
    chunks = []
    for targets, key in _edge_chunks(edges):
        ptr = row_starts(key, torch.cat([targets, targets.new_full((1,), n)]))
        degree[targets] = ptr.diff().int()
        chunks.append((targets, key, ptr))
    rank = rank_nodes(degree) if rank is None else rank

    first = torch.empty(n, k, dtype=torch.int32, device=device)
    while chunks:
        targets, key, ptr = chunks.pop()
        source = key & LOW
        first[rank[targets]] = leading(key.sub_(source).add_(rank[source]).sort().values, ptr, k)
    return first, rank


def _edge_chunks(edges: Edges) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields some targets at a time, with the sorted keys of their distinct edges.

    Self-loops are left out.
    """
    source, target, n = edges[:3]
    count = min(len(source) // CHUNK_SIZE + 1, MAX_EDGE_CHUNKS, n)
    chunk = target.remainder(count).to(torch.uint8).masked_fill_(source == target, count)
    for i in range(count):
        index = (chunk == i).nonzero().view(-1)
        key = (target[index].long() << 32).add_(source[index]).unique()
        yield torch.arange(i, n, count, device=key.device), key


def row_starts(key: Tensor, rows: Tensor) -> Tensor:
    """Returns where each of `rows` starts among the sorted keys."""
    return torch.searchsorted(key, rows << 32)


def leading(key: Tensor, ptr: Tensor, k: int) -> Tensor:
    """Returns the values of each row's first `k` keys, as int32 `[rows, k]` padded with -1."""
    out = torch.full((len(ptr) - 1, k), -1, dtype=torch.int32, device=key.device)
    if len(key) == 0:
        return out
    step = max(CHUNK_SIZE // k, 1)
    for i in range(0, len(out), step):
        bounds = ptr[i : i + step + 1, None]
        at = bounds[:-1] + torch.arange(k, device=key.device)
        is_past = at >= bounds[1:]
        out[i : i + step] = (key[at.masked_fill_(is_past, 0)] & LOW).masked_fill_(is_past, -1)
    return out


def complete(
    first: Tensor, rank: Tensor, nodes: Tensor, second_hop: SecondHop | None, products: int
) -> Slots:
    """Returns the slots of `nodes`: their rows of `first`, filled up and turned into ids.

    Only short rows get a second hop, in chunks that read about `products` entries.
    """
    k = first.size(1)
    centers = rank[nodes]
    table = first[centers]
    used = (table >= 0).sum(1, dtype=torch.int32)
    short = ((used > 0) & (used < k)).nonzero().view(-1)
    if second_hop is not None and len(short) > 0:
        for rows in short.split(max(products // k**2, 1)):
            near = table[rows]
            far = second_hop(near)
            is_new = (far >= 0) & (far != centers[rows, None])
            is_new &= (far[:, :, None] != near[:, None, :]).all(2)
            # Candidates that are refused or find no room go to a spare column, which is cut off.
            slot = (used[rows, None] - 1 + is_new.cumsum(1)).masked_fill_(~is_new, k).clamp_(max=k)
            table[rows] = torch.cat([near, near[:, :1]], dim=1).scatter_(1, slot, far)[:, :k]

    ids = table.new_full((len(rank) + 1,), -1)  # The spare last entry maps -1 to itself.
    ids[rank] = torch.arange(len(rank), dtype=torch.int32, device=rank.device)
    for part in table.view(-1).split(CHUNK_SIZE):
        part.copy_(ids[part])
    return Slots(table, used)


def reachable(near: Tensor, first: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the rows and neighbours of `near` that can add to a second hop, and a limit a row.

    The limit is the last rank that the row needs. One neighbour with a full row can fill all free
    slots, so nothing behind its last entry counts.
    """
    last = first[:, -1][near]
    limit = last.masked_fill_((near < 0) | (last < 0), len(first)).amin(1)
    best = first[:, 0][near]
    row, slot = ((near >= 0) & (best >= 0) & (best <= limit[:, None])).nonzero().unbind(1)
    return row, near[row, slot].long(), limit
