"""Selection on a GPU: one sort that drops duplicates, then a kernel for each hop.

The plain form is `_torch`. As there, rows and entries of the first-hop table are both ranks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..graph import Edges
from ._torch import row_starts
from .adjacency import Slots

EMPTY = tl.constexpr(2**31 - 1)  # An empty slot sorts behind every rank.
EDGES_PER_PROGRAM = 2048
FIRST_HOP_TILE, SECOND_HOP_TILE = 128, 512  # A program takes about this many slots.


def select(edges: Edges, k: int, nodes: Tensor, second_hop: bool, rank: Tensor | None) -> Slots:
    """Returns the slots of `nodes`. The arguments are those of `select.Select`."""
    n = edges.num_nodes
    width = max(triton.next_power_of_2(k), 2)
    with torch.cuda.device_of(nodes):
        key = _distinct_edges(edges)
        ptr = row_starts(key, torch.arange(n + 1, device=key.device))
        degree = ptr.diff().int()
        by_degree = degree.argsort(descending=True, stable=True)
        order = by_degree if rank is None else rank.argsort()
        rank = torch.empty_like(degree)
        rank[order] = torch.arange(n, dtype=torch.int32, device=key.device)

        first = degree.new_empty(n, k)
        rows = max(FIRST_HOP_TILE // width, 1)
        _first_hop[(triton.cdiv(n, rows),)](key, ptr, by_degree, rank, first, n, k, width, rows)
        del key

        # In the order of their ranks, the short rows come together.
        centers, place = rank[nodes].sort()
        ids = degree.new_empty(len(nodes), k)
        rows = max(SECOND_HOP_TILE // width, 1)
        _second_hop[(triton.cdiv(len(nodes), rows),)](
            first, centers, place, order, ids, len(nodes), second_hop, k, width, rows
        )
    return Slots(ids, degree[nodes].clamp_(max=k))


def _distinct_edges(edges: Edges) -> Tensor:
    """Returns the sorted, distinct keys `target << 32 | source`, with -1 for all self-loops."""
    source, target = edges[:2]
    key = source.new_empty(len(source), dtype=torch.long)
    if len(key) == 0:
        return key.new_full((1,), -1)
    _pack[(triton.cdiv(len(key), EDGES_PER_PROGRAM),)](
        source, target, key, len(key), source.stride(0), target.stride(0), EDGES_PER_PROGRAM
    )
    return key.unique()


@triton.jit(do_not_specialize=['count'])
def _pack(
    source: tl.tensor,
    target: tl.tensor,
    key: tl.tensor,
    count: tl.tensor,
    source_stride: tl.tensor,
    target_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the key `target << 32 | source` of each edge, or -1 for a self-loop."""
    edge = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exists = edge < count
    u = tl.load(source + edge * source_stride, exists, 0).to(tl.int64)
    v = tl.load(target + edge * target_stride, exists, 0).to(tl.int64)
    tl.store(key + edge, tl.where(u != v, (v << 32) + u, -1), exists)


@triton.jit(do_not_specialize=['n'])
def _first_hop(
    key: tl.tensor,
    ptr: tl.tensor,
    by_degree: tl.tensor,
    rank: tl.tensor,
    first: tl.tensor,
    n: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Writes the `K` smallest ranks among each node's neighbours to its row of `first`.

    The nodes are taken `by_degree`, so that the rows of one program are about equally long.
    """
    row, slot = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    exists = row < n
    node = tl.load(by_degree + row, exists, 0)
    start, end = tl.load(ptr + node, exists, 0), tl.load(ptr + node + 1, exists, 0)
    best = tl.full((ROWS, WIDTH), EMPTY, tl.int32)
    for done in range(0, tl.max(end - start).to(tl.int32), WIDTH):
        edge = (start + done)[:, None] + slot[None, :]
        is_edge = edge < end[:, None]
        source = tl.load(key + edge, is_edge, 0).to(tl.int32)
        falling = tl.sort(tl.load(rank + source, is_edge, EMPTY), 1, descending=True)
        best = tl.sort(tl.minimum(best, falling), 1)  # The minimum starts a bitonic merge.
    at = tl.load(rank + node, exists, 0).to(tl.int64)
    tl.store(first + at[:, None] * K + slot[None, :], best, exists[:, None] & (slot < K)[None, :])


@triton.jit(do_not_specialize=['n'])
def _second_hop(
    first: tl.tensor,
    centers: tl.tensor,
    place: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    SECOND_HOP: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Fills short rows by merging their neighbours' rows, and turns ranks into ids."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    slot = tl.arange(0, WIDTH)[None, :]
    center, live = tl.load(centers + row, row < n, 0), (row < n)[:, None] & (slot < K)
    table = tl.load(first + center.to(tl.int64)[:, None] * K + slot, live, EMPTY)
    used = tl.sum((table != EMPTY).to(tl.int32), 1)
    if SECOND_HOP:  # noqa: SIM102 (only the outer test is made at compile time)
        if tl.min(used) < K:
            is_read = (table != EMPTY) & (used < K)[:, None]
            lists = first + tl.where(is_read, table, 0).to(tl.int64) * K
            taken, heads = tl.zeros((ROWS, WIDTH), tl.int32), tl.load(lists, is_read, EMPTY)
            for _ in range(K + 1):  # A row with d neighbours refuses at most d + 1.
                lowest = tl.min(heads, 1)
                is_held = tl.sum((table == lowest[:, None]).to(tl.int32), 1) > 0
                is_new = (lowest != EMPTY) & (lowest != center) & ~is_held & (used < K)
                table = tl.where(is_new[:, None] & (slot == used[:, None]), lowest[:, None], table)
                used += is_new.to(tl.int32)
                advances = (heads == lowest[:, None]) & (heads != EMPTY)
                taken += advances.to(tl.int32)
                following = tl.load(lists + taken, advances & (taken < K), EMPTY)
                heads = tl.where(advances, following, heads)
    ids = tl.load(order + table, live & (table != EMPTY), -1).to(tl.int32)
    tl.store(out + tl.load(place + row, row < n, 0)[:, None] * K + slot, ids, live)
