"""Selection in plain torch, on any device, and the ranking that the tensor back ends share.

A pair `(row, value)` is packed into one int64, so that a sort orders every row at once.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..graph import LOW, Edges
from .adjacency import Slots

CHUNK_SIZE = 2**24  # The entries that are sorted at once.
MAX_EDGE_CHUNKS = 16  # Each chunk reads all edges, so their number is bounded.

# Maps short rows of the first hop to rising candidates for the second hop: `[rows, k + 1]`, -1
# where there are no more. That is enough, as a row with `d` neighbours can refuse only `d + 1`.
SecondHop = Callable[[Tensor], Tensor]


def select(edges: Edges, k: int, nodes: Tensor, second_hop: bool, rank: Tensor | None) -> Slots:
    first, rank = first_hop(edges, k, rank)

    def candidates(own: Tensor) -> Tensor:
        row, neighbor, limit = reachable(own, first)
        reached = first[neighbor]
        key = (row[:, None] << 32 | reached)[
            (reached >= 0) & (reached <= limit[row, None])
        ].unique()
        rows = torch.arange(len(own) + 1, device=key.device)
        return leading(key, row_starts(key, rows), k + 1)

    hop = candidates if second_hop else None
    return complete(first, rank, nodes, hop, CHUNK_SIZE)


def rank_nodes(score: Tensor) -> Tensor:
    """Each node's rank: 0 for the highest score, and ties by id."""
    order = score.argsort(descending=True, stable=True)
    rank = torch.empty_like(order)
    rank[order] = torch.arange(len(order), device=order.device)
    return rank


def first_hop(edges: Edges, k: int, rank: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each node's best neighbours, and its rank.

    Rows and entries of the table are both ranks, so an entry names its own row.
    """
    n, device = edges.num_nodes, edges.source.device
    chunks, degree = [], torch.empty(n, dtype=torch.int32, device=device)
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
    """Yields some targets, and the sorted pairs of their distinct edges without loops."""
    source, target, n = edges[:3]
    count = min(len(source) // CHUNK_SIZE + 1, MAX_EDGE_CHUNKS, n)
    chunk = target.remainder(count).to(torch.uint8).masked_fill_(source == target, count)
    for i in range(count):
        index = (chunk == i).nonzero().view(-1)
        key = (target[index].long() << 32).add_(source[index]).unique()
        yield torch.arange(i, n, count, device=key.device), key


def row_starts(key: Tensor, rows: Tensor) -> Tensor:
    return torch.searchsorted(key, rows << 32)


def leading(key: Tensor, ptr: Tensor, k: int) -> Tensor:
    """The values of each row's first `k` pairs, as int32 `[rows, k]` that is padded with -1."""
    out = torch.full((len(ptr) - 1, k), -1, dtype=torch.int32, device=key.device)
    step = max(CHUNK_SIZE // k, 1)
    for i in range(0, len(out) if len(key) else 0, step):
        bounds = ptr[i : i + step + 1, None]
        at = bounds[:-1] + torch.arange(k, device=key.device)
        is_past = at >= bounds[1:]
        out[i : i + step] = (key[at.masked_fill_(is_past, 0)] & LOW).masked_fill_(is_past, -1)
    return out


def complete(
    first: Tensor, rank: Tensor, nodes: Tensor, second_hop: SecondHop | None, products: int
) -> Slots:
    """The rows of `nodes`, as ids. Only short ones get a second hop, `products` at a time."""
    centers, k = rank[nodes], first.size(1)
    table = first[centers]
    used = (table >= 0).sum(1, dtype=torch.int32)
    short = ((used > 0) & (used < k)).nonzero().view(-1)
    if second_hop is not None and len(short) > 0:
        for rows in short.split(max(products // k**2, 1)):
            own, center = table[rows], centers[rows]
            found = second_hop(own)
            is_new = (found >= 0) & (found != center[:, None])
            is_new &= (found[:, :, None] != own[:, None, :]).all(2)
            slot = (used[rows, None] - 1 + is_new.cumsum(1)).masked_fill_(~is_new, k).clamp_(max=k)
            table[rows] = torch.cat([own, own[:, :1]], dim=1).scatter_(1, slot, found)[:, :k]

    ids = table.new_full((len(rank) + 1,), -1)  # -1 stays.
    ids[rank] = torch.arange(len(rank), dtype=torch.int32, device=rank.device)
    for part in table.view(-1).split(CHUNK_SIZE):
        part.copy_(ids[part])
    return Slots(table, used)


def reachable(own: Tensor, first: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows and neighbours that can add to a second hop, and the last rank that each row needs.

    One neighbour with a full row can fill all free slots, so nothing behind its last entry counts.
    """
    last = first[:, -1][own]
    limit = last.masked_fill_((own < 0) | (last < 0), len(first)).amin(1)
    best = first[:, 0][own]
    row, slot = ((own >= 0) & (best >= 0) & (best <= limit[:, None])).nonzero().unbind(1)
    return row, own[row, slot].long(), limit
