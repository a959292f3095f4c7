"""`Grids`: what an encoder makes and a net reads. A batch is a slice of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import check_memory
from ..features import Features, cost, distinct, weighted_sums
from ..files import stored_as

FILLS = ('fuse', 'zero', 'center')
CHUNK_ELEMENTS = 2**22


@stored_as('fusion')
@dataclass(frozen=True)
class Fusion:
    """How the paper's grid mixes the centre into each slot."""

    theta: float
    fill: str = 'fuse'

    def weights(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """`[1, 2]`: the centre's weight in a filled slot, and in an empty one."""
        empty = {'fuse': self.theta, 'zero': 0.0, 'center': 1.0}[self.fill]
        dtype = torch.promote_types(dtype, torch.float32)
        return torch.tensor([[self.theta, empty]], dtype=dtype, device=device)


@dataclass
class Projections:
    """What the passes of one inference share, since `x` and the weights stay the same."""

    num_grids: int  # In all passes.
    by_weight: dict[int, Tensor] = field(default_factory=dict)  # `x @ weight.T`, by `id(weight)`.

    def of(self, x: Features, weight: Tensor) -> Tensor:
        if id(weight) not in self.by_weight:
            self.by_weight[id(weight)] = project_taps(x, weight)
        return self.by_weight[id(weight)]


def project_taps(x: Features, weight: Tensor) -> Tensor:
    """`[rows, taps * channels]`: each row of `x` times each tap of a convolution's `weight`."""
    out = x.project(weight.permute(2, 0, 1).flatten(0, 1))
    return out.to(torch.promote_types(out.dtype, torch.float32))


@dataclass(frozen=True)
class Grids:
    """The grids of `n` nodes. The wide features stay in `x` until the first layer reads them.

    The paper's grid has a `fusion` and no `blocks`. That of `GridNet` has `blocks` and no `fusion`.
    """

    x: Features
    centers: Tensor  # [n], rows of `x`.
    slots: Tensor  # int32 [n, k], rows of `x`, with -1 for an empty slot.
    fusion: Tensor | None = None  # [1, 2] or [n, 2], as from `Fusion`.
    keep: Tensor | None = None  # [n, 1 + k]: dropout's factor for the centre and for each slot.
    blocks: dict[str, Any] = field(
        default_factory=dict
    )  # Each a `StoredBlock`. A batch has `Block`s.
    generator: torch.Generator | None = None  # Of all noise in the net. (default: torch's own)
    projections: Projections | None = None
    is_compact: bool = False  # Whether rows of `x` that are not read have been looked for.

    def __len__(self) -> int:
        return len(self.centers)

    @property
    def shape(self) -> tuple[int, int, int]:
        """`(n, k, f)`."""
        return len(self), self.slots.size(1), self.x.width

    def rows_read(self) -> Tensor:
        """`[n, 1 + k]`: the centre, then the slots. An empty slot reads the centre again."""
        centers = self.centers[:, None]
        return torch.cat([centers, torch.where(self.slots < 0, centers, self.slots)], dim=1)

    def terms(self) -> tuple[Tensor, Tensor]:
        """`index` and `weight`, both `[n, k, t]`: `grid[i, j] = weight[i, j] @ x[index[i, j]]`."""
        is_filled = self.slots >= 0
        centers = self.centers[:, None].expand_as(self.slots)
        slots = torch.where(is_filled, self.slots, centers)
        slot_weight = is_filled
        if self.keep is not None:
            slot_weight = slot_weight * self.keep[:, 1:]
        if self.fusion is None:
            return slots[..., None], slot_weight[..., None]

        theta, empty = self.fusion.split(1, dim=1)
        center_weight = torch.where(is_filled, theta, empty)
        if self.keep is not None:
            center_weight = center_weight * self.keep[:, :1]
        index = torch.stack([centers, slots], dim=-1)
        return index, torch.stack([center_weight, slot_weight * (1 - theta)], dim=-1)

    def compact(self, once: bool) -> 'Grids':
        """The same grids over a copy of only the rows they read, each only `once` if so."""
        if not once:
            return self.over(self.x.take(self.rows_read().view(-1)))
        ids, at = distinct(self.rows_read(), self.x.num_rows)
        if not cost.copies_distinct(self.x, len(ids)):
            return replace(self, is_compact=True)
        return self.over(self.x.take(ids), at)

    def over(self, x: Features, at: Tensor | None = None) -> 'Grids':
        """The same grids over `x`, which holds `rows_read()` at the rows `at`, or in order."""
        if at is None:
            at = torch.arange(x.num_rows, device=x.device).view(len(self), self.shape[1] + 1)
        slots = at[:, 1:].int().masked_fill_(self.slots < 0, -1)
        return replace(self, x=x, centers=at[:, 0], slots=slots, projections=None, is_compact=True)

    def map_grids(self, function: Callable[[Tensor], Tensor]) -> 'Grids':
        """Maps `function` over the tensors that have a row for each grid."""
        fusion, keep = self.fusion, self.keep
        if fusion is not None and len(fusion) != 1:
            fusion = function(fusion)
        if keep is not None:
            keep = function(keep)
        return replace(
            self,
            centers=function(self.centers),
            slots=function(self.slots),
            fusion=fusion,
            keep=keep,
            blocks={name: block.apply(function) for name, block in self.blocks.items()},
        )

    def __getitem__(self, part: slice) -> 'Grids':
        return self.map_grids(itemgetter(part))

    def batch(self, at: Tensor | None = None) -> 'Grids':
        """The grids at the positions `at`, or all, with their cards gathered."""
        part = self if at is None else self.map_grids(lambda t: t.index_select(0, at))
        return replace(part, blocks={name: block.gather() for name, block in part.blocks.items()})

    def moved(self, device: torch.device) -> 'Grids':
        """Moves all but `x`."""
        centers, slots = self.centers.to(device), self.slots.to(device)
        fusion = None if self.fusion is None else self.fusion.to(device)
        blocks = {name: block.to(device) for name, block in self.blocks.items()}
        return Grids(self.x, centers, slots, fusion, blocks=blocks)

    def narrow(self, k: int) -> 'Grids':
        """The first `k` slots. Those of each pool share the weight that the pool had."""
        if k >= self.shape[1]:
            return self
        blocks = dict(self.blocks)
        if 'slots' in blocks:
            pools = blocks['slots'].weights.sum(1, keepdim=True)
            kept = blocks['slots'].apply(lambda t: t[:, :k] if t.dim() > 1 else t)
            blocks['slots'] = replace(kept, weights=F.normalize(kept.weights, p=1, dim=1) * pools)
        return replace(self, slots=self.slots[:, :k], blocks=blocks)

    def only_center(self) -> 'Grids':
        """The centres' plain rows, `[n, 1, f]`."""
        return replace(self, slots=self.centers[:, None].int(), is_compact=False)

    def with_center(self) -> 'Grids':
        """The plain rows `[n, 1 + k, f]`, the centre's first."""
        return replace(self, slots=torch.cat([self.centers[:, None].int(), self.slots], dim=1))

    def dense(self) -> Tensor:
        """The features of the slots, written out as `[n, k, f]`."""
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
        for start in range(0, len(self), step):
            rows = slice(start, start + step)
            out[rows] = self[rows].compact(False)._fuse()
        return out

    def _fuse(self) -> Tensor:
        return weighted_sums(self.x.dense(), *self.terms())

    # `Data` and the loaders call these on each attribute that has them.
    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> 'Grids':
        return self._apply(lambda t: t.to(device, non_blocking=non_blocking))

    def cuda(self, device: int | None = None, non_blocking: bool = False) -> 'Grids':
        return self._apply(lambda t: t.cuda(device, non_blocking))

    def pin_memory(self) -> 'Grids':
        return self._apply(Tensor.pin_memory)

    def _apply(self, function: Callable[[Tensor], Tensor]) -> 'Grids':
        fusion = None if self.fusion is None else function(self.fusion)
        return replace(self.map_grids(function), x=self.x.apply(function), fusion=fusion)


def check_grid_memory(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    check_memory(
        f'A dense grid of shape {list(shape)}',
        math.prod(shape) * dtype.itemsize,
        device,
        "Pass 'materialize=False' to the transform, and build the grids a batch at a time.",
    )
