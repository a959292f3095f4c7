"""Dropout on the input: of neighbours, of whole nodes, of labels and of features."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .. import devices
from ..data.arrays import distinct
from ..data.features import concatenate, cost
from ..data.features.matrix import SparseFeatures
from ..encoding.batch import GridBatch
from ..ops import drop_rows, dropout, loops_for_rows


class Noise(NamedTuple):
    """The rate of each kind of dropout."""

    neighbors: float = 0.0
    nodes: float = 0.0
    features: float = 0.0
    labels: float = 0.0

    def slots_needed(self, k: int) -> int:
        """The width of a table that seldom runs out of `k` slots when neighbours are dropped."""
        return math.ceil(k * (1 + 2 * self.neighbors / (1 - self.neighbors)))

    def __call__(self, grids: GridBatch, k: int, views: int = 1) -> GridBatch:
        """The grids `views` times over, each time under other noise."""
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


def _uniform(grids: GridBatch, *shape: int) -> Tensor:
    return torch.rand(shape, generator=grids.generator, device=grids.slots.device)


def drop_neighbors(grids: GridBatch, k: int, p: float) -> GridBatch:
    """Drops slots of a table with spare columns. Later ones move up into the `k` slots."""
    is_dropped = _uniform(grids, *grids.slots.shape) < p
    order = is_dropped.to(torch.uint8).argsort(dim=1, stable=True)[:, :k]
    slots = grids.slots.masked_fill(is_dropped, -1).gather(1, order)
    blocks = dict(grids.blocks)
    if 'slots' in blocks:
        is_kept = (slots >= 0)[..., None]
        block = blocks['slots']
        blocks['slots'] = block.apply(lambda t: t.take_along_dim(order[..., None], 1) * is_kept)
    return replace(grids, slots=slots, blocks=blocks)


def drop_nodes(grids: GridBatch, p: float) -> GridBatch:
    """Leaves out each slot's node, and each grid's centre, with probability `p`."""
    ones = torch.ones(len(grids), 1 + grids.shape[1], dtype=torch.float, device=grids.slots.device)
    keep = dropout(ones, p, grids.generator)
    if not grids.blocks:
        return replace(grids, keep=keep)
    blocks = dict(grids.blocks)
    for name, factor in (('center', keep[:, :1]), ('slots', keep[:, 1:])):
        weights = blocks[name].weights
        assert weights is not None
        blocks[name] = replace(blocks[name], weights=weights * factor[..., None])
    return replace(grids, blocks=blocks)


def drop_labels(grids: GridBatch, p: float) -> GridBatch:
    """Hides all labels from a grid with probability `p`, as a graph that gives none would."""
    is_kept = _uniform(grids, len(grids), 1, 1) >= p
    blocks = dict(grids.blocks)
    for name, block in grids.blocks.items():
        if block.labels is not None:
            blocks[name] = replace(block, labels=block.labels * is_kept)
    return replace(grids, blocks=blocks)


def drop_features(grids: GridBatch, p: float, views: int) -> GridBatch:
    """Dropout on `x`, drawn anew for each of the `views` equal parts of the grids."""
    n, k, _ = grids.shape
    x = grids.x
    view = torch.arange(n, device=grids.slots.device)[:, None] // max(n // views, 1)
    if (loops := loops_for_rows(x, min(n * (k + 1), views * x.num_rows), p)) is not None:
        ids, at = distinct(grids.rows_read(), x.num_rows)
        x = drop_rows(loops, x, ids.repeat(views), p, grids.generator)
        return grids.over(x, at + view * len(ids))

    def drop(values: Tensor) -> Tensor:
        return dropout(values, p, grids.generator)

    is_gpu = devices.is_gpu(x.device)
    if cost.copies_for_noise(x, n * (k + 1) // views):
        grids = grids.compact(distinct=not is_gpu)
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
