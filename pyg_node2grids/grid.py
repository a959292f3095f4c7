"""From a neighbour table and features to grids."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arrays import as_tensor
from .checks import as_node_ids, check_choice, check_float, check_ids
from .features import Context, Features, Layout, as_features, cost, weighted_sums
from .memory import check_memory
from .selection import Slots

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
    neighbors = as_tensor('neighbors', neighbors)
    if neighbors.dim() != 2 or len(neighbors) != len(nodes) or neighbors.size(1) == 0:
        raise ValueError(
            f"'neighbors' must have shape [{len(nodes)}, k], one row for each centre "
            f"(got {list(neighbors.shape)}). Pass 'nodes' with a table of only some rows"
        )
    check_ids('neighbors', neighbors, features.num_rows, low=-1)
    fusion = Fusion(theta, fill).weights(features.dtype, features.device)
    slots = Slots(neighbors.to(features.device, torch.int32))
    return GridBatch(features, nodes.to(features.device), slots, fusion).dense()


class Fusion(NamedTuple):
    theta: float
    fill: str = 'fuse'

    def weights(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """`[1, 2]`: the centre's weight in a filled slot, and in an empty one."""
        empty = {'fuse': self.theta, 'zero': 0.0, 'center': 1.0}[self.fill]
        dtype = torch.promote_types(dtype, torch.float32)
        return torch.tensor([[self.theta, empty]], dtype=dtype, device=device)


@dataclass
class Sweep:
    """What the passes of one inference share: `x` and the weights stay the same throughout."""

    num_grids: int
    projections: dict[int, Tensor] = field(default_factory=dict)  # By the `id` of the weight.


@dataclass(frozen=True)
class GridBatch:
    """Grids that are not written out. They stay unfused until one operation consumes them."""

    x: Features
    centers: Tensor  # [n], rows of `x`.
    slots: Slots  # Rows of `x`.
    fusion: Tensor | None  # [1, 2] or [n, 2], as from `Fusion`. Without it, a slot is its own row.
    keep: Tensor | None = None  # [n, 1 + k], noise: a factor for the centre and for each slot.
    generator: torch.Generator | None = None  # Of all noise in the net. (default: torch's own)
    sweep: Sweep | None = None
    context: Context | None = None  # With it, the centre stays apart, and nothing is fused.
    is_compact: bool = False  # Whether rows of `x` that are not read have been looked for.

    def __len__(self) -> int:
        return len(self.centers)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self), self.slots.ids.size(1), self.x.width

    def rows_read(self) -> Tensor:
        """`[n, 1 + k]`: the centre, then the slots. An empty slot reads the centre again."""
        centers, ids = self.centers[:, None], self.slots.ids
        return torch.cat([centers, torch.where(ids < 0, centers, ids)], dim=1)

    def terms(self) -> tuple[Tensor, Tensor]:
        """`[n, k, terms]` each, such that `grid[i, j] = weight[i, j] @ x[index[i, j]]`."""
        ids, keep = self.slots.ids, self.keep
        filled = ids >= 0
        other = filled if keep is None else filled * keep[:, 1:]
        centers = self.centers[:, None].expand_as(ids)
        if self.fusion is None:
            return torch.where(filled, ids, centers)[..., None], other[..., None]
        theta, empty = self.fusion[:, :1], self.fusion[:, 1:]
        own = torch.where(filled, theta, empty)
        own = own if keep is None else own * keep[:, :1]
        index = torch.stack([centers, torch.where(filled, ids, centers)], dim=-1)
        return index, torch.stack([own, other * (1 - theta)], dim=-1)

    def compact(self, distinct: bool) -> 'GridBatch':
        """The same grids over a copy of only the rows they read, once each if `distinct`."""
        if not distinct:
            return self.over(self.x.take(self.rows_read().view(-1)))
        ids, at = self.rows_read().unique(return_inverse=True)
        if not cost.copies_distinct(self.x, len(ids)):
            return replace(self, is_compact=True)
        return self.over(self.x.take(ids), at)

    def over(self, x: Features, at: Tensor | None = None) -> 'GridBatch':
        """The same grids over `x`, which holds `rows_read()` at the rows `at`, or in order."""
        if at is None:
            at = torch.arange(x.num_rows, device=x.device).view(len(self), self.shape[1] + 1)
        slots = replace(self.slots, ids=at[:, 1:].int().masked_fill_(self.slots.ids < 0, -1))
        return replace(self, x=x, centers=at[:, 0], slots=slots, sweep=None, is_compact=True)

    def map_grids(self, function: Callable[[Tensor], Tensor]) -> 'GridBatch':
        """Maps `function` over the tensors that have a row for each grid."""
        fusion = self.fusion
        return replace(
            self,
            centers=function(self.centers),
            slots=self.slots.apply(function),
            fusion=fusion if fusion is None or len(fusion) == 1 else function(fusion),
            keep=None if self.keep is None else function(self.keep),
            context=None if self.context is None else self.context.apply(function),
        )

    def narrow(self, k: int) -> 'GridBatch':
        """The first `k` slots."""
        if k == self.shape[1]:
            return self
        context = self.context and self.context.over_slots(lambda t: t[:, :k])
        return replace(self, slots=self.slots.narrow(k), context=context)

    def with_center(self) -> 'GridBatch':
        """The plain rows `[n, 1 + k, f]`, the centre's first."""
        ids = torch.cat([self.centers[:, None].int(), self.slots.ids], dim=1)
        return replace(self, slots=Slots(ids), fusion=None, keep=None, context=None)

    def dense(self) -> Tensor:
        if (context := self.context) is not None:
            width = 2 * self.x.width + context.notes.size(2) + 4 * context.means.size(2)
            check_grid_memory((len(self), 1 + self.shape[1], width), torch.float, self.x.device)
            return context.write(self.with_center().dense())
        x, shape = self.x, self.shape
        check_grid_memory(shape, x.dtype, x.device)
        # Any other matrix would be converted whole, so its rows are gathered a chunk at a time.
        is_plain = x.stored is not None and x.dtype in (torch.float32, torch.float64)
        if is_plain and math.prod(shape) < 2**31:
            return self._fuse()
        step = max(CHUNK_ELEMENTS // (shape[1] * shape[2]), 1)
        if step >= len(self):
            return self.compact(False)._fuse().to(x.dtype)
        out = torch.empty(shape, dtype=x.dtype, device=x.device)
        for rows in (slice(i, i + step) for i in range(0, len(self), step)):
            out[rows] = self.map_grids(itemgetter(rows)).compact(False)._fuse()
        return out

    def _fuse(self) -> Tensor:
        return weighted_sums(self.x.dense(), *self.terms())

    # `Data` and the loaders call these on each attribute that has them.
    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> 'GridBatch':
        return self._apply(lambda t: t.to(device, non_blocking=non_blocking))

    def cuda(self, device: Any = None, non_blocking: bool = False) -> 'GridBatch':
        return self._apply(lambda t: t.cuda(device, non_blocking))

    def pin_memory(self) -> 'GridBatch':
        return self._apply(Tensor.pin_memory)

    def _apply(self, function: Callable[[Tensor], Tensor]) -> 'GridBatch':
        fusion = None if self.fusion is None else function(self.fusion)
        return replace(self.map_grids(function), x=self.x.apply(function), fusion=fusion)


def described_grids(
    rows: Tensor, layout: Layout, nodes: Tensor, ids: Tensor, shares: Tensor
) -> GridBatch:
    """Of a matrix that has each node's context beside its features."""
    x, notes, means = layout.split(rows)
    context = Context.gather(notes, torch.cat([nodes[:, None], ids], dim=1), shares, means[nodes])
    return GridBatch(as_features(x), nodes, Slots(ids), None, context=context)


def check_grid_memory(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    check_memory(
        f'A dense grid of shape {list(shape)}',
        math.prod(shape) * dtype.itemsize,
        device,
        "Pass 'materialize=False' to the transform, and build the grids a batch at a time.",
    )
