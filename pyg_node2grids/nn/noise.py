"""Dropout that is fast on the CPU, and the dropout of neighbours, nodes, labels and features."""

from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import compiled, devices
from ..encoding import Grids
from ..features import DenseFeatures, Features, SparseFeatures, concatenate, cost, distinct

STEPS = 2**16  # On the CPU, a rate is rounded to a multiple of `1 / STEPS`.

# A compiled loop makes its dropout mask from a seed, the number of values in `STEPS` that are
# dropped, and the factor on the others.
Mask = tuple[int, int, float]


class Noise(NamedTuple):
    """The rates of the four kinds of dropout on a net's input."""

    neighbors: float = 0.0
    nodes: float = 0.0
    features: float = 0.0
    labels: float = 0.0

    def __call__(self, grids: Grids, k: int, views: int = 1) -> Grids:
        """Returns the grids `views` times over, each time under other noise.

        `k` is the number of slots that the dropout of neighbours leaves.
        """
        if views > 1:
            grids = grids.map_grids(lambda t: torch.cat([t] * views))
        if self.neighbors > 0:
            grids = drop_neighbors(grids, k, self.neighbors)
        if self.nodes > 0:
            grids = drop_nodes(grids, self.nodes)
        if self.labels > 0:
            grids = drop_labels(grids, self.labels)
        if self.features > 0:
            grids = drop_features(grids, self.features, views)
        return grids


def _uniform(grids: Grids, *shape: int) -> Tensor:
    return torch.rand(shape, generator=grids.generator, device=grids.slots.device)


def drop_neighbors(grids: Grids, k: int, p: float) -> Grids:
    """Drops each slot with probability `p`. Spare slots move up, and the first `k` are kept."""
    is_dropped = _uniform(grids, *grids.slots.shape) < p
    order = is_dropped.to(torch.uint8).argsort(dim=1, stable=True)[:, :k]
    slots = grids.slots.masked_fill(is_dropped, -1).gather(1, order)
    blocks = dict(grids.blocks)
    if 'slots' in blocks:
        is_kept = (slots >= 0)[..., None]
        block = blocks['slots']
        blocks['slots'] = block.apply(lambda t: t.take_along_dim(order[..., None], 1) * is_kept)
    return replace(grids, slots=slots, blocks=blocks)


def drop_nodes(grids: Grids, p: float) -> Grids:
    """Leaves out each slot's node, and each grid's centre, with probability `p`.

    This is DropNode (Feng et al., "Graph Random Neural Networks for Semi-Supervised Learning on
    Graphs", 2020). The paper's grids get the factors as `keep`, and blocks in their weights.
    """
    ones = torch.ones(len(grids), 1 + grids.shape[1], dtype=torch.float, device=grids.slots.device)
    keep = dropout(ones, p, grids.generator)
    if not grids.blocks:
        return replace(grids, keep=keep)
    blocks = dict(grids.blocks)
    for name, factor in (('center', keep[:, :1]), ('slots', keep[:, 1:])):
        if name in blocks:
            blocks[name] = replace(blocks[name], weights=blocks[name].weights * factor[..., None])
    return replace(grids, blocks=blocks)


def drop_labels(grids: Grids, p: float) -> Grids:
    """Hides all labels from a grid with probability `p`, as a graph that gives none would."""
    is_kept = _uniform(grids, len(grids), 1, 1) >= p
    blocks = dict(grids.blocks)
    for name, block in grids.blocks.items():
        if block.labels is not None:
            blocks[name] = replace(block, labels=block.labels * is_kept)
    return replace(grids, blocks=blocks)


def drop_features(grids: Grids, p: float, views: int) -> Grids:
    """Applies dropout to `x`, drawn anew for each of the `views` equal parts of the grids."""
    n, k, _ = grids.shape
    x = grids.x
    view = torch.arange(n, device=grids.slots.device)[:, None] // max(n // views, 1)
    loops = _loops_for_rows(x, min(n * (k + 1), views * x.num_rows), p)
    if loops is not None:
        ids, at = distinct(grids.rows_read(), x.num_rows)
        x = _drop_rows(loops, x, ids.repeat(views), p, grids.generator)
        return grids.over(x, at + view * len(ids))

    def drop(values: Tensor) -> Tensor:
        return dropout(values, p, grids.generator)

    is_gpu = devices.is_gpu(x.device)
    if cost.copies_for_noise(x, n * (k + 1) // views):
        grids = grids.compact(once=not is_gpu)
        x = grids.x
        if is_gpu:  # Each view now has rows of its own.
            views = 1
    if views == 1:
        return replace(grids, x=x.map_values(drop))
    if is_gpu and isinstance(x, SparseFeatures):
        copies = x.repeated(views).map_values(drop)
    else:
        copies = concatenate([x.map_values(drop) for _ in range(views)])
    shift = view * x.num_rows
    slots = torch.where(grids.slots < 0, grids.slots, grids.slots + shift.int())
    return replace(grids, x=copies, centers=grids.centers + shift[:, 0], slots=slots)


def dropout(x: Tensor, p: float, generator: torch.Generator | None = None) -> Tensor:
    """Returns `F.dropout(x, p)`, but draws from `generator`, and is faster on the CPU."""
    if p == 0:
        return x
    dropped = round(p * STEPS)
    if x.is_cpu and not torch.compiler.is_compiling() and 0 < dropped < STEPS:
        if (loops := compiled.load(x.numel(), x)) is not None:
            return _Dropout.apply(x, loops, _draw_mask(p, generator))
        # Drawing is the slow part, so each random int64 serves four elements.
        bits = torch.empty((x.numel() + 3) // 4, dtype=torch.long)
        bits.random_(-(2**63), None, generator=generator)
        mask = bits.view(torch.int16)[: x.numel()].float().ge_(dropped - STEPS // 2)
        return x * mask.mul_(STEPS / (STEPS - dropped)).view(x.shape).to(x.dtype)
    if generator is None or p == 1:
        return F.dropout(x, p)
    return x * torch.empty_like(x).bernoulli_(1 - p, generator=generator).div_(1 - p)


def _loops_for_rows(x: Features, num_rows: int, p: float) -> ModuleType | None:
    """Returns the compiled loops, if they can and should read about `num_rows` rows of `x`."""
    values = x.value if isinstance(x, SparseFeatures) else x.stored
    if values is None or values.requires_grad or not values.is_floating_point():
        return None
    if not 0 < round(p * STEPS) < STEPS:
        return None
    return compiled.load(values.numel() * num_rows // max(x.num_rows, 1), values)


def _drop_rows(
    loops: ModuleType, x: Features, ids: Tensor, p: float, generator: torch.Generator | None
) -> Features:
    """Returns `x.take(ids)` under dropout, in one pass. A sparse result lacks dropped values."""
    mask = _draw_mask(p, generator)
    if not isinstance(x, SparseFeatures):
        dense = x.dense()
        out = dense.new_empty(len(ids), dense.size(1))
        loops.drop_dense_rows(*compiled.arrays(dense, ids), mask, out.numpy())
        return DenseFeatures(out)
    most = int((x.ptr[1:].index_select(0, ids) - x.ptr.index_select(0, ids)).sum())
    ptr, col, value = x.ptr.new_empty(len(ids) + 1), x.col.new_empty(most), x.value.new_empty(most)
    csr = compiled.arrays(x.ptr, x.col, x.value)
    loops.drop_sparse_rows(csr, *compiled.arrays(ids), mask, compiled.arrays(ptr, col, value))
    size = int(ptr[-1])
    return SparseFeatures(ptr, col[:size], value[:size], x.width)


def _draw_mask(p: float, generator: torch.Generator | None) -> Mask:
    """Draws the seed of a mask that drops values with probability `p`."""
    dropped = round(p * STEPS)
    seed = int(torch.randint(2**32, (), generator=generator, device='cpu'))
    return seed, dropped, STEPS / (STEPS - dropped)


class _Dropout(torch.autograd.Function):
    """Compiled dropout. A seed always gives the same mask, so the gradient stores none."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loops: ModuleType, mask: Mask) -> Tensor:
        ctx.arguments = loops, mask
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        row = x.reshape(1, -1)  # The loop reads all of `x` as its only row.
        ids = torch.zeros(1, dtype=torch.long, device='cpu')
        loops.drop_dense_rows(*compiled.arrays(row, ids), mask, out.numpy().reshape(1, -1))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Dropout.apply(grad, *ctx.arguments), None, None
