"""Dropout on the input: of neighbours, of whole nodes and of features."""

import torch
from torch import Tensor

from ..features import concatenate
from ..grid import LazyGrid
from ..ops import dropout


def drop_neighbors(neighbors: Tensor, k: int, p: float, generator: torch.Generator) -> Tensor:
    """Drops entries of a table with spare columns. Later ones move up into the `k` slots."""
    if p == 0:
        return neighbors
    dropped = torch.rand(neighbors.shape, generator=generator, device=neighbors.device) < p
    order = dropped.to(torch.uint8).argsort(dim=1, stable=True)[:, :k]
    return neighbors.masked_fill(dropped, -1).gather(1, order)


def drop_nodes(grid: LazyGrid, p: float) -> LazyGrid:
    """Zeroes each slot's node, and each grid's centre in all its slots, with probability `p`."""
    if p == 0:
        return grid
    n, k, _ = grid.weight.shape
    keep = dropout(grid.weight.new_ones(n, k + 1), p)
    keep = torch.stack([keep[:, :1].expand(n, k), keep[:, 1:]], dim=-1)
    return LazyGrid(grid.x, grid.index, grid.weight * keep)


def drop_features(grid: LazyGrid, p: float, views: int) -> LazyGrid:
    """Dropout on `x`, drawn anew for each of the `views` equal parts of the grids."""
    if p == 0:
        return grid
    n, k, _ = grid.index.shape
    if grid.x.num_rows > n * (k + 1) // (2 * views):
        grid = grid.compact(distinct=grid.x.device.type == 'cpu')
    x = concatenate([grid.x.map_values(lambda t: dropout(t, p)) for _ in range(views)])
    view = torch.arange(n, device=grid.index.device) // max(n // views, 1)
    return LazyGrid(x, grid.index + view[:, None, None] * grid.x.num_rows, grid.weight)
