"""From a neighbour table and features to grids."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .checks import as_node_ids, check_choice, check_float, check_ids, check_memory
from .features import DenseFeatures, Features, as_features
from .ops import weighted_sums

FILLS = ('fuse', 'zero', 'center')
CHUNK_ELEMENTS = 2**22


def to_grid(
    x: Any, neighbors: Tensor, theta: float = 0.4, *, nodes: Any = None, fill: str = 'fuse'
) -> Tensor:
    r"""Fuses each node's features with those of its slots (Eq. 1 of the paper).

    .. math::
        \mathbf{G}_{v, j} = \theta \, \mathbf{x}_v + (1 - \theta) \, \mathbf{x}_{\text{slot } j}

    Args:
        x: Dense, sparse or memory-mapped features, of shape :obj:`[N, f]`.
        neighbors: A table of shape :obj:`[n, k]` from :func:`select_neighbors`.
        theta: The weight of the centre, from 0 to 1.
        nodes: The centre of each row, as ids or a mask. (default: all nodes)
        fill: An empty slot holds :obj:`theta * x[v]` with :obj:`'fuse'`, zeros
            with :obj:`'zero'`, and :obj:`x[v]` with :obj:`'center'`.

    Returns:
        Grids of shape :obj:`[n, k, f]`, in the type of :obj:`x` if that is a
        floating-point type, else in float32.
    """
    theta = check_float('theta', theta, 1)
    check_choice('fill', fill, FILLS)
    features = as_features(x)
    if nodes is None:
        nodes = torch.arange(features.num_rows)
    else:
        nodes = as_node_ids('nodes', nodes, features.num_rows)
    neighbors = torch.as_tensor(neighbors)
    if neighbors.dim() != 2 or len(neighbors) != len(nodes) or neighbors.size(1) == 0:
        raise ValueError(
            f"'neighbors' must have shape [{len(nodes)}, k], one row for each centre "
            f"(got {list(neighbors.shape)}). Pass 'nodes' with a table of only some rows"
        )
    check_ids('neighbors', neighbors, features.num_rows, low=-1)
    return LazyGrid.from_table(features, nodes, neighbors, theta, fill_weight(fill, theta)).dense()


def fill_weight(fill: str, theta: float) -> float:
    """The weight of the centre in an empty slot."""
    return {'fuse': theta, 'zero': 0.0, 'center': 1.0}[fill]


@dataclass(frozen=True)
class LazyGrid:
    """Grids that are not written out: `grid[i, j]` is `weight[i, j] @ x[index[i, j]]`."""

    x: Features
    index: Tensor  # [n, k, 2]: the centre and the slot.
    weight: Tensor  # [n, k, 2]

    @classmethod
    def from_table(
        cls,
        x: Features,
        nodes: Tensor,
        neighbors: Tensor,
        theta: float | Tensor,
        empty_weight: float | Tensor,
    ) -> 'LazyGrid':
        """`theta` and `empty_weight` are numbers, or have shape `[n, 1]`."""
        neighbors = neighbors.to(x.device)
        center = nodes.to(x.device)[:, None].expand_as(neighbors)
        empty = neighbors < 0
        index = torch.stack([center, torch.where(empty, center, neighbors)], dim=-1)

        dtype = torch.promote_types(x.dtype, torch.float32)
        theta, empty_weight = (
            value.to(x.device, dtype)
            if isinstance(value, Tensor)
            else torch.full((), value, dtype=dtype, device=x.device)
            for value in (theta, empty_weight)
        )
        weight = torch.stack([torch.where(empty, empty_weight, theta), ~empty * (1 - theta)], -1)
        return cls(x, index, weight)

    def compact(self, distinct: bool) -> 'LazyGrid':
        """The same grids over a copy of only the rows they read, once each if `distinct`."""
        ids = torch.cat([self.index[:, :1, 0], self.index[:, :, 1]], dim=1)
        if distinct:
            ids, at = ids.unique(return_inverse=True)
            if len(ids) > 0.8 * self.x.num_rows and not self.x.is_large:
                return self  # The copy would cost more than it saves.
        else:
            at = torch.arange(ids.numel(), device=ids.device).view(ids.shape)
        index = torch.stack([at[:, :1].expand_as(at[:, 1:]), at[:, 1:]], dim=-1)
        return LazyGrid(self.x.take(ids.reshape(-1)), index, self.weight)

    def apply(self, function: Callable[[Tensor], Tensor]) -> 'LazyGrid':
        return LazyGrid(self.x.apply(function), function(self.index), function(self.weight))

    def dense(self) -> Tensor:
        x = self.x
        shape = (len(self.index), self.index.size(1), x.width)
        check_grid_memory(shape, x.dtype, x.device)
        # Any other matrix would be converted whole, so its rows are gathered a chunk at a time.
        is_plain = (
            isinstance(x, DenseFeatures)
            and x.x.dtype in (torch.float32, torch.float64)
            and x.x.is_contiguous()
        )
        if is_plain and math.prod(shape) < 2**31:
            return self._fuse()
        out = torch.empty(shape, dtype=x.dtype, device=x.device)
        step = max(CHUNK_ELEMENTS // (shape[1] * shape[2]), 1)
        for i in range(0, shape[0], step):
            rows = slice(i, i + step)
            out[rows] = LazyGrid(x, self.index[rows], self.weight[rows]).compact(False)._fuse()
        return out

    def _fuse(self) -> Tensor:
        return weighted_sums(self.x.dense(), self.index, self.weight)


def check_grid_memory(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    check_memory(
        f'A dense grid of shape {list(shape)}',
        math.prod(shape) * dtype.itemsize,
        device,
        "Pass 'materialize=False' to the transform, and build the grids a batch at a time.",
    )
