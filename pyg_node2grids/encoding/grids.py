"""`Grids` is what an encoder makes and a net reads. A batch is a slice of it."""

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
        """Returns the centre's weight in a filled slot and in an empty one, of shape `[1, 2]`."""
        empty = {'fuse': self.theta, 'zero': 0.0, 'center': 1.0}[self.fill]
        dtype = torch.promote_types(dtype, torch.float32)
        return torch.tensor([[self.theta, empty]], dtype=dtype, device=device)


@dataclass
class Projections:
    """A cache of `project_taps`, which the passes of one inference share.

    It is valid only as long as `x` and the weights stay the same.
    """

    num_grids: int  # The number of grids in all passes together.
    by_weight: dict[int, Tensor] = field(default_factory=dict)  # `x @ weight.T`, by `id(weight)`.

    def of(self, x: Features, weight: Tensor) -> Tensor:
        """Returns `project_taps(x, weight)`, which is computed once for each `weight`."""
        if id(weight) not in self.by_weight:
            self.by_weight[id(weight)] = project_taps(x, weight)
        return self.by_weight[id(weight)]


def project_taps(x: Features, weight: Tensor) -> Tensor:
    """Returns each row of `x` times each tap of a convolution, as `[rows, taps * channels]`."""
    out = x.project(weight.permute(2, 0, 1).flatten(0, 1))
    return out.to(torch.promote_types(out.dtype, torch.float32))


@dataclass(frozen=True)
class Grids:
    """The grids of `n` nodes. The wide features stay in `x` until the first layer reads them.

    The paper's grids have a `fusion` and no `blocks`, and those of `GridNet` have `blocks` and no
    `fusion`. Each block is a `StoredBlock`, which `batch` turns into a `Block`.
    """

    x: Features
    centers: Tensor  # [n], rows of `x`.
    slots: Tensor  # int32 [n, k], rows of `x`, with -1 for an empty slot.
    fusion: Tensor | None = None  # [1, 2] or [n, 2], as from `Fusion`.
    keep: Tensor | None = None  # [n, 1 + k]: dropout's factor for the centre and for each slot.
    blocks: dict[str, Any] = field(default_factory=dict)
    generator: torch.Generator | None = None  # The source of the net's noise, if not torch's own.
    projections: Projections | None = None
    is_compact: bool = False  # Whether `x` has been cut down to the rows read, where that pays.

    def __len__(self) -> int:
        return len(self.centers)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of grids, slots and features, `(n, k, f)`."""
        return len(self), self.slots.size(1), self.x.width

    def rows_read(self) -> Tensor:
        """Returns the rows of `x` that each grid reads, as `[n, 1 + k]`, with the centre first.

        An empty slot reads the centre again.
        """
        centers = self.centers[:, None]
        return torch.cat([centers, torch.where(self.slots < 0, centers, self.slots)], dim=1)

    def terms(self) -> tuple[Tensor, Tensor]:
        """Returns `index` and `weight`, both `[n, k, t]`, which give each slot as a weighted sum.

        The sum is `grid[i, j] = weight[i, j] @ x[index[i, j]]`. `t` is 2 with a fusion, and else 1.
        """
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
        """Returns the same grids over a copy of only the rows of `x` that they read.

        With `once`, each row is copied a single time, and `x` stays as it is if a copy would not
        pay. Otherwise every centre and every slot gets a row of its own.
        """
        if not once:
            return self.over(self.x.take(self.rows_read().view(-1)))
        ids, at = distinct(self.rows_read(), self.x.num_rows)
        if not cost.copies_distinct(self.x, len(ids)):
            return replace(self, is_compact=True)
        return self.over(self.x.take(ids), at)

    def over(self, x: Features, at: Tensor | None = None) -> 'Grids':
        """Returns the same grids over `x`, which holds `rows_read()` at rows `at`, or in order."""
        if at is None:
            at = torch.arange(x.num_rows, device=x.device).view(len(self), self.shape[1] + 1)
        slots = at[:, 1:].int().masked_fill_(self.slots < 0, -1)
        return replace(self, x=x, centers=at[:, 0], slots=slots, projections=None, is_compact=True)

    def map_grids(self, function: Callable[[Tensor], Tensor]) -> 'Grids':
        """Returns a copy with `function` applied to each tensor that has a row for each grid."""
        fusion = self.fusion
        if fusion is not None and len(fusion) != 1:  # A single row is shared by all grids.
            fusion = function(fusion)
        keep = None if self.keep is None else function(self.keep)
        centers, slots = function(self.centers), function(self.slots)
        blocks = {name: block.apply(function) for name, block in self.blocks.items()}
        return replace(self, centers=centers, slots=slots, fusion=fusion, keep=keep, blocks=blocks)

    def __getitem__(self, part: slice | Tensor) -> 'Grids':
        return self.map_grids(itemgetter(part))

    def batch(self, at: Tensor | None = None) -> 'Grids':
        """Returns the grids at the positions `at`, or all grids, with their cards gathered."""
        part = self if at is None else self.map_grids(lambda t: t.index_select(0, at))
        return replace(part, blocks={name: block.gather() for name, block in part.blocks.items()})

    def moved(self, device: torch.device) -> 'Grids':
        """Returns the grids with their ids, fusion and blocks on `device`, but not their `x`."""
        centers, slots = self.centers.to(device), self.slots.to(device)
        fusion = None if self.fusion is None else self.fusion.to(device)
        blocks = {name: block.to(device) for name, block in self.blocks.items()}
        return Grids(self.x, centers, slots, fusion, blocks=blocks)

    def narrow(self, k: int) -> 'Grids':
        """Returns the grids with their first `k` slots. Each pool keeps its total weight."""
        if k >= self.shape[1]:
            return self
        blocks = dict(self.blocks)
        if 'slots' in blocks:
            pools = blocks['slots'].weights.sum(1, keepdim=True)
            kept = blocks['slots'].apply(lambda t: t[:, :k] if t.dim() > 1 else t)
            blocks['slots'] = replace(kept, weights=F.normalize(kept.weights, p=1, dim=1) * pools)
        return replace(self, slots=self.slots[:, :k], blocks=blocks)

    def only_center(self) -> 'Grids':
        """Returns grids whose one slot holds the centre, so their shape is `[n, 1, f]`."""
        return replace(self, slots=self.centers[:, None].int(), is_compact=False)

    def with_center(self) -> 'Grids':
        """Returns grids with the centre as a further first slot, of shape `[n, 1 + k, f]`."""
        return replace(self, slots=torch.cat([self.centers[:, None].int(), self.slots], dim=1))

    def dense(self) -> Tensor:
        """Returns the features of the slots, written out as `[n, k, f]`."""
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
        """Returns the weighted sums of `terms`, from all of `x` as one dense matrix."""
        return weighted_sums(self.x.dense(), *self.terms())

    # `Data` and the loaders call these on each attribute that has them.
    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> 'Grids':
        return self._apply(lambda t: t.to(device, non_blocking=non_blocking))

    def cuda(self, device: int | None = None, non_blocking: bool = False) -> 'Grids':
        return self._apply(lambda t: t.cuda(device, non_blocking))

    def pin_memory(self) -> 'Grids':
        return self._apply(Tensor.pin_memory)

    def _apply(self, function: Callable[[Tensor], Tensor]) -> 'Grids':
        """Returns a copy with `function` applied to `x` and the fusion too."""
        fusion = None if self.fusion is None else function(self.fusion)
        return replace(self.map_grids(function), x=self.x.apply(function), fusion=fusion)


def check_grid_memory(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    """Raises a `MemoryError` unless a dense grid of this shape fits on `device`."""
    what = f'A dense grid of shape {list(shape)}'
    cure = "Pass 'materialize=False' to the transform, and build the grids a batch at a time."
    check_memory(what, math.prod(shape) * dtype.itemsize, device, cure)
