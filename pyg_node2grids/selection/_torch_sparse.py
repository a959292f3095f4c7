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

CHUNKS_ON_A_GPU = 4  # A GPU takes this many chunks at once, as each product has a fixed cost.


def select(edges: Edges, k: int, nodes: Tensor, second_hop: bool, rank: Tensor | None) -> Slots:
    """Returns the slots of `nodes`. The arguments are those of `select.Select`."""
    first, rank = _torch.first_hop(edges, k, rank)

    def candidates(near: Tensor) -> Tensor:
        row, neighbor, _ = _torch.reachable(near, first)
        if len(row) == 0:
            return near.new_full((len(near), k + 1), -1)
        # The right factor has only the rows that the left one reads.
        needed, column = neighbor.unique(return_inverse=True)
        reached = first[needed]
        filled = reached >= 0
        left = _matrix(row, column, (len(near), len(needed)))
        right = _matrix(filled.nonzero()[:, 0], reached[filled].long(), (len(needed), len(first)))
        ptr, ranks, _ = (left @ right).csr()
        return _torch.leading(ranks, ptr, k + 1)

    products = _torch.CHUNK_SIZE * (CHUNKS_ON_A_GPU if first.is_cuda else 1)
    return _torch.complete(first, rank, nodes, candidates if second_hop else None, products)


def _matrix(row: Tensor, col: Tensor, size: tuple[int, int]) -> SparseTensor:
    """Returns a sparse matrix of ones. The entries must be sorted."""
    value = torch.ones(len(row), dtype=torch.float32, device=row.device)
    return SparseTensor(
        row=row, col=col, value=value, sparse_sizes=size, is_sorted=True, trust_data=True
    )
