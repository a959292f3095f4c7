"""Ranking and chunking, shared by the two tensor back ends."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .edges import Edges

CHUNK_SIZE = 2**24  # The entries that are sorted at once.
MAX_EDGE_CHUNKS = 16  # Each chunk reads all edges, so their number is bounded.


def rank_nodes(score: Tensor) -> Tensor:
    """Each node's rank: 0 for the highest score, and ties by id."""
    order = score.argsort(descending=True, stable=True)
    rank = torch.empty_like(order)
    rank[order] = torch.arange(len(order), device=order.device)
    return rank


def edge_chunks(edges: Edges) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields int64 `(source, target)` without loops. A target is in one chunk only."""
    source, target, _ = edges
    count = min(len(source) // CHUNK_SIZE + 1, MAX_EDGE_CHUNKS)
    chunk = target.remainder(count).to(torch.uint8).masked_fill_(source == target, count)
    for i in range(count):
        index = (chunk == i).nonzero().view(-1)
        yield source[index].long(), target[index].long()


def short_row_chunks(table: Tensor) -> tuple[Tensor, ...]:
    """The rows of a first-hop table that have a neighbour and a free slot."""
    rows = ((table[:, 0] >= 0) & (table[:, -1] < 0)).nonzero().view(-1)
    return rows.split(max(CHUNK_SIZE // table.size(1) ** 2, 1)) if len(rows) else ()


def ranks_to_ids_(table: Tensor, rank: Tensor) -> Tensor:
    """Relabels a table of ranks in place; -1 stays."""
    ids = rank.new_full((len(rank) + 1,), -1)
    ids[rank] = torch.arange(len(rank), device=rank.device)
    for part in table.view(-1).split(CHUNK_SIZE):
        part.copy_(ids[part])
    return table
