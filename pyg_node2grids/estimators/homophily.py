"""Tests whether nodes resemble their neighbours at all, or the edges look like noise."""

import math

import numpy as np
import torch
from torch import Tensor

from ..encoding import Grids
from ..features import Features, subset

MIN_GRIDS, MAX_GRIDS = 100, 2048
SLOTS = 8  # The features of at most this many slots of each grid are compared with the centre's.
DIRECTIONS = 32  # Features are compared along this many random directions.
CHANCE = 5.0  # A t-statistic under this may be chance. It is high because most pairs count twice.


@torch.no_grad()
def edges_look_random(training: Grids, validation: Grids) -> bool:
    """Whether the centres seem unrelated to their slots, by features and by known labels.

    Where `training` has few grids, those of `validation` may serve. It is `False` if there are too
    few to tell, or if no feature varies.
    """
    grids = training if len(training) >= 2 * MIN_GRIDS else max(training, validation, key=len)
    # A labelled node may be there twice, since consistency training draws from all nodes.
    rows = torch.from_numpy(np.unique(grids.centers.cpu().numpy(), return_index=True)[1])
    sample = grids[rows[:: math.ceil(len(rows) / MAX_GRIDS)].to(grids.centers.device)]
    cards = sample.blocks['slots']
    if cards.cards.labels is not None:
        labels = cards.cards.labels.cpu()
        centers, slots = labels[cards.centers.cpu()], labels[cards.slots.cpu()]
        is_pair = (cards.slots.cpu() >= 0) & (slots[..., -1] > 0) & (centers[:, -1:] > 0)
        if _likeness(centers[:, :-1], slots[..., :-1], is_pair) > CHANCE:
            return False

    nodes = torch.cat([sample.centers.cpu()[:, None], sample.slots[:, :SLOTS].cpu()], dim=1)
    sketch = _sketch(sample.x, nodes.clamp(min=0))
    return _likeness(sketch[:, 0], sketch[:, 1:], nodes[:, 1:] >= 0) < CHANCE


def _likeness(centers: Tensor, slots: Tensor, is_pair: Tensor) -> float:
    """Returns the size of the t-statistic of the covariance of centres and slots.

    The result is NaN if too few centres have a slot that counts.

    Args:
        centers: The values of the centres, of shape `[n, d]`.
        slots: The values of their slots, of shape `[n, k, d]`.
        is_pair: A mask of the slots that count, of shape `[n, k]`.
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
    """Returns a fixed random projection of the features, as `[*nodes.shape, DIRECTIONS]`."""
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(DIRECTIONS, x.width, generator=generator, dtype=torch.float)
    distinct, at = nodes.unique(return_inverse=True)
    parts = [part.project(directions.to(x.device)) for _, part in subset(x, distinct).chunks()]
    return torch.cat(parts).cpu()[at]
