"""Selection in plain torch, on any device."""

import torch
from torch import Tensor

from ..data.edges import Edges
from . import _ranks
from .slots import Slots


def select(edges: Edges, k: int, nodes: Tensor, second_hop: bool, rank: Tensor | None) -> Slots:
    first, rank = _ranks.first_hop(edges, k, rank)

    def candidates(own: Tensor) -> Tensor:
        row, neighbor, limit = _ranks.reachable(own, first)
        reached = first[neighbor]
        key = (row[:, None] << 32 | reached)[
            (reached >= 0) & (reached <= limit[row, None])
        ].unique()
        rows = torch.arange(len(own) + 1, device=key.device)
        return _ranks.leading(key, _ranks.row_starts(key, rows), k + 1)

    hop = candidates if second_hop else None
    return _ranks.complete(first, rank, nodes, hop, _ranks.CHUNK_SIZE)
