"""Tests whether linked nodes are more or less alike than any two nodes are."""

import math

import torch
from torch import Tensor

from ..encoding.grids import NodeGrids
from ..features import Features, subset

MIN_GRIDS, MAX_GRIDS = 100, 2048
SLOTS = 8  # The most whose features are read in each grid.
DIRECTIONS = 32  # Features are compared along so many random ones.
CHANCE = 5.0  # Standard errors that may be luck. It is so high as most pairs are counted twice.


@torch.no_grad()
def edges_look_random(grids: NodeGrids) -> bool:
    """Whether the centres seem unrelated to their slots, by features and by known labels.

    It is `False` if there are too few grids to tell, or if no feature varies.
    """
    sample = grids[:: math.ceil(len(grids) / MAX_GRIDS)]
    cards = sample.plain_slots
    if cards.cards.labels is not None:
        labels = cards.cards.labels.cpu()
        centers, slots = labels[cards.centers.cpu()], labels[cards.slots.cpu()]
        is_pair = (cards.slots.cpu() >= 0) & (slots[..., -1] > 0) & (centers[:, -1:] > 0)
        if _likeness(centers[:, :-1], slots[..., :-1], is_pair) > CHANCE:
            return False

    nodes = torch.cat([sample.nodes.cpu()[:, None], sample.slots[:, :SLOTS].cpu()], dim=1)
    sketch = _sketch(sample.x, nodes.clamp(min=0))
    return _likeness(sketch[:, 0], sketch[:, 1:], nodes[:, 1:] >= 0) < CHANCE


def _likeness(centers: Tensor, slots: Tensor, is_pair: Tensor) -> float:
    """How far from 0 the covariance of centres and slots is, in standard errors. NaN if unknown.

    Args:
        centers: `[n, d]`.
        slots: `[n, k, d]`.
        is_pair: `[n, k]`, the slots that count.
    """
    has_pairs = is_pair.any(1)
    if has_pairs.sum() < MIN_GRIDS:
        return math.nan
    own = centers[has_pairs].double()
    weights = is_pair[has_pairs, :, None].double()
    around = (slots[has_pairs] * weights).sum(1) / weights.sum(1)
    products = ((own - own.mean(0)) * (around - around.mean(0))).sum(1)
    standard_error = products.std() / math.sqrt(len(products))
    return float(products.mean().abs() / standard_error)


def _sketch(x: Features, nodes: Tensor) -> Tensor:
    """`[*nodes.shape, DIRECTIONS]`: a fixed random projection of the features of `nodes`."""
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(DIRECTIONS, x.width, generator=generator, dtype=torch.float)
    distinct, at = nodes.unique(return_inverse=True)
    parts = [part.project(directions.to(x.device)) for _, part in subset(x, distinct).chunks()]
    return torch.cat(parts).cpu()[at]
