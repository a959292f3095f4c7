"""Selection with torch_sparse, on the device of the edges.

Nodes are relabelled by rank, so a sorted row of a `SparseTensor` is its ranking.
The second hop is the product of the truncated first-hop matrix with itself.
"""

import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor

from ._ranks import edge_chunks, rank_nodes, ranks_to_ids_, short_row_chunks
from .edges import Edges


def select(edges: Edges, k: int, nodes: Tensor, second_hop: bool, rank: Tensor | None) -> Tensor:
    size = (edges.num_nodes, edges.num_nodes)
    chunks = [_matrix(target, source, size).coalesce() for source, target in edge_chunks(edges)]
    if rank is None:
        rank = rank_nodes(torch.stack([adj.storage.rowcount() for adj in chunks]).sum(0))

    pairs = []
    while chunks:
        row, col, _ = chunks.pop().coo()
        pairs.append(torch.stack(_truncate(_matrix(rank[row], rank[col], size), k)[:2]))
    row, col = torch.cat(pairs, dim=1)
    first = _matrix(row, col, size)

    centers = rank[nodes]
    table = nodes.new_full((len(nodes), k), -1)
    row, col, slot = _truncate(first.index_select(0, centers), k)
    table[row, slot] = col

    if second_hop:
        first = first.fill_value(1.0, dtype=torch.float32)
        for rows in short_row_chunks(table):
            short = first.index_select(0, centers[rows])
            reached = _without_known(short @ first, short, centers[rows])
            row, col, slot = _truncate(reached, k, used=short.storage.rowcount())
            table[rows[row], slot] = col
    return ranks_to_ids_(table, rank)


def _matrix(
    row: Tensor, col: Tensor, size: tuple[int, int], value: Tensor | None = None
) -> SparseTensor:
    return SparseTensor(row=row, col=col, value=value, sparse_sizes=size, trust_data=True)


def _truncate(
    adj: SparseTensor, k: int, used: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The row, column and slot of each entry that fits, after the `used` slots."""
    from torch_scatter import gather_csr

    row, col, _ = adj.coo()
    ptr = adj.storage.rowptr()
    slot = torch.arange(len(col), device=col.device)
    if len(col) > 0:
        slot -= gather_csr(ptr[:-1] if used is None else ptr[:-1] - used, ptr)
    fits = (slot < k).nonzero().view(-1)
    return row[fits], col[fits], slot[fits]


def _without_known(reached: SparseTensor, short: SparseTensor, centers: Tensor) -> SparseTensor:
    """Drops each row's centre and first-hop neighbours from `reached`."""
    size = reached.sparse_sizes()
    own = torch.arange(len(centers), device=centers.device)
    row = torch.cat([reached.storage.row(), short.storage.row(), own])
    col = torch.cat([reached.storage.col(), short.storage.col(), centers])
    known = (torch.arange(len(row), device=row.device) >= reached.nnz()).float()
    row, col, known = _matrix(row, col, size, known).coalesce('sum').coo()
    return _matrix(row[known == 0], col[known == 0], size)
