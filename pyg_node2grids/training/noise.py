"""Dropout on the input: of neighbours, of whole nodes, of features and of labels."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from .. import devices
from ..features import concatenate, cost
from ..grid import GridBatch
from ..ops import dropout
from ..selection import Slots


class Noise(NamedTuple):
    neighbors: float = 0.0
    nodes: float = 0.0
    features: float = 0.0
    labels: float = 0.0

    def slots_needed(self, k: int) -> int:
        """The width of a table that seldom runs out of `k` slots when neighbours are dropped."""
        return math.ceil(k * (1 + 2 * self.neighbors / (1 - self.neighbors)))

    def __call__(self, grids: GridBatch, k: int, views: int) -> GridBatch:
        """The grids `views` times over, each time under other noise."""
        if views > 1:
            grids = grids.map_grids(lambda t: torch.cat([t] * views))
        grids = drop_nodes(drop_neighbors(grids, k, self.neighbors), self.nodes)
        return drop_features(drop_labels(grids, self.labels), self.features, views)


def drop_neighbors(grids: GridBatch, k: int, p: float) -> GridBatch:
    """Drops slots of a table with spare columns. Later ones move up into the `k` slots."""
    if p == 0:
        return grids
    ids, first, context = grids.slots.ids, grids.slots.first, grids.context
    dropped = torch.rand(ids.shape, generator=grids.generator, device=ids.device) < p
    order = dropped.to(torch.uint8).argsort(dim=1, stable=True)[:, :k]
    ids = ids.masked_fill(dropped, -1).gather(1, order)
    if first is not None:
        first = ((order < first[:, None]) & (ids >= 0)).sum(1, dtype=torch.int32)
    if context is not None:
        is_kept = (ids >= 0)[..., None]
        context = context.over_slots(lambda t: t.take_along_dim(order[..., None], 1) * is_kept)
    return replace(grids, slots=Slots(ids, first), context=context)


def drop_labels(grids: GridBatch, p: float) -> GridBatch:
    """Hides all labels from a grid with probability `p`, as a graph that gives none would."""
    if p == 0 or grids.context is None:
        return grids
    is_kept = torch.rand(len(grids), generator=grids.generator, device=grids.x.device) >= p
    return replace(grids, context=grids.context.scale_labels(is_kept))


def drop_nodes(grids: GridBatch, p: float) -> GridBatch:
    """Zeroes each slot's node, and each grid's centre in all its slots, with probability `p`."""
    if p == 0:
        return grids
    ones = torch.ones(len(grids), grids.shape[1] + 1, dtype=torch.float, device=grids.x.device)
    return replace(grids, keep=dropout(ones, p, grids.generator))


def drop_features(grids: GridBatch, p: float, views: int) -> GridBatch:
    """Dropout on `x`, drawn anew for each of the `views` equal parts of the grids."""
    if p == 0:
        return grids
    n, k, _ = grids.shape
    if cost.copies_for_noise(grids.x, n * (k + 1) // views):
        if devices.is_gpu(grids.x.device):  # Each view then has rows of its own.
            grids, views = grids.compact(distinct=False), 1
        else:
            grids = grids.compact(distinct=True)
    copies = [grids.x.map_values(lambda t: dropout(t, p, grids.generator)) for _ in range(views)]
    if views == 1:
        return replace(grids, x=copies[0])
    ids = grids.slots.ids
    shift = torch.arange(n, device=ids.device) // max(n // views, 1) * grids.x.num_rows
    slots = replace(grids.slots, ids=torch.where(ids < 0, ids, ids + shift[:, None].int()))
    return replace(grids, x=concatenate(copies), centers=grids.centers + shift, slots=slots)
