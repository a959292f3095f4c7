"""Selection with torch_sparse, on the device of the edges.

The second hop is a product of truncated first-hop matrices, for the short rows alone. Nodes are
relabelled by rank, so a sorted row of the product is its ranking.
"""

import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor

from ..graph import Edges
from . import _torch
from .adjacency import Slots

CHUNKS_ON_A_GPU = 4  # Times the usual size, as each product has a cost of its own there.


def select(edges: Edges, k: int, nodes: Tensor, second_hop: bool, rank: Tensor | None) -> Slots:
    first, rank = _torch.first_hop(edges, k, rank)

    def candidates(own: Tensor) -> Tensor:
        row, neighbor, _ = _torch.reachable(own, first)
        if len(row) == 0:
            return own.new_full((len(own), k + 1), -1)
        # The right factor has only the rows that the left one reads.
        needed, column = neighbor.unique(return_inverse=True)
        reached = first[needed]
        filled = reached >= 0
        left = _matrix(row, column, (len(own), len(needed)))
        right = _matrix(filled.nonzero()[:, 0], reached[filled].long(), (len(needed), len(first)))
        ptr, ranks, _ = (left @ right).csr()
        return _torch.leading(ranks, ptr, k + 1)

    products = _torch.CHUNK_SIZE * (CHUNKS_ON_A_GPU if first.is_cuda else 1)
    return _torch.complete(first, rank, nodes, candidates if second_hop else None, products)


def _matrix(row: Tensor, col: Tensor, size: tuple[int, int]) -> SparseTensor:
    value = torch.ones(len(row), dtype=torch.float32, device=row.device)
    return SparseTensor(
        row=row, col=col, value=value, sparse_sizes=size, is_sorted=True, trust_data=True
    )
