"""Selection in plain torch, on any device.

A pair `(row, rank)` is packed into one int64, so that a sort ranks every row at once.
"""

import torch
from torch import Tensor

from ._ranks import edge_chunks, rank_nodes, ranks_to_ids_, short_row_chunks
from .edges import Edges

LOW = 2**32 - 1


def select(edges: Edges, k: int, nodes: Tensor, second_hop: bool, rank: Tensor | None) -> Tensor:
    chunks = [(target << 32 | source).unique() for source, target in edge_chunks(edges)]
    if rank is None:
        degrees = [torch.bincount(key >> 32, minlength=edges.num_nodes) for key in chunks]
        rank = rank_nodes(torch.stack(degrees).sum(0))

    # Rows and entries are both ranks, so an entry names its own row.
    first = torch.full((edges.num_nodes, k), -1, dtype=torch.int32, device=nodes.device)
    while chunks:
        key = chunks.pop()
        _fill(first, (rank[key >> 32] << 32 | rank[key & LOW]).sort().values)

    centers = rank[nodes]
    table = first[centers].long()
    if second_hop:
        for rows in short_row_chunks(table):
            table[rows] = _add_second_hop(table[rows], centers[rows], first)
    return ranks_to_ids_(table, rank)


def _fill(table: Tensor, key: Tensor, used: Tensor | None = None) -> None:
    """Writes sorted pairs into their rows, after the `used` slots, while there is room."""
    row = key >> 32
    count = torch.bincount(row, minlength=len(table))
    start = count.cumsum(0) - count
    slot = torch.arange(len(key), device=key.device)
    slot -= (start if used is None else start - used)[row]
    fits = (slot < table.size(1)).nonzero().view(-1)
    table[row[fits], slot[fits]] = (key[fits] & LOW).to(table.dtype)


def _add_second_hop(table: Tensor, centers: Tensor, first: Tensor) -> Tensor:
    filled = table >= 0
    row, neighbor = filled.nonzero()[:, 0], table[filled]
    reached = first[neighbor]
    candidates = (row[:, None] << 32 | reached)[reached >= 0]
    own = torch.arange(len(table), device=table.device) << 32 | centers
    banned = torch.cat([own, row << 32 | neighbor])

    # With one more bit, a banned pair sorts just ahead of its candidates and hides them.
    key = torch.cat([banned << 1, candidates << 1 | 1]).sort().values
    pair = key >> 1
    is_first = pair.diff(prepend=pair[:1] - 1) != 0
    _fill(table, pair[is_first & (key & 1).bool()], filled.sum(1))
    return table
