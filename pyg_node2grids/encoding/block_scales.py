"""Learns the `shift` and the `scale` that bring each block to a length of about 1."""

import math

import torch
from torch import Tensor

from .blocks import Scale
from .dense import Layout
from .grids import NodeGrids
from .state import State

CARD_GRIDS = 2**12  # The most grids whose cards are gathered.
CARD_SHARE_SCALE = 3.0  # The shares of the classes around a slot vary less than its columns do.


def block_scales(sample: NodeGrids, state: State) -> dict[str, Scale]:
    """By the name of the block, from the grids of some training nodes."""
    layout, counts = state.layout, state.columns.num_counts
    scales: dict[str, Scale] = {}
    if layout.labels:
        scales['labels'] = _of_labels(sample.blocks['labels'].values)
    if layout.summaries:
        hops = sample.blocks['summaries'].values.unbind(1)
        scales['summaries'] = _joined(
            [_of_columns(hop, counts, layout.summaries**-0.5) for hop in hops]
        )
    if layout.card_means:
        scales['center'], scales['slots'] = _of_cards(sample, layout, counts)
    return scales


def _of_cards(sample: NodeGrids, layout: Layout, counts: int) -> tuple[Scale, Scale]:
    """The scales of the centre and of the slots, which have the same one for their own columns."""
    stride = math.ceil(len(sample) / CARD_GRIDS)
    blocks = sample[::stride].batch().blocks
    own = _of_columns(blocks['center'].values[:, 0], counts, 1)

    slots = blocks['slots']
    assert slots.columns is not None and slots.weights is not None
    is_first_hop = slots.weights[..., 0] > 0
    means = _of_columns(slots.columns[is_first_hop][:, layout.card_means :], counts, 1)

    label_scale = torch.ones(layout.labels + layout.card_labels)
    label_scale[layout.labels : -1] = CARD_SHARE_SCALE
    labels = torch.zeros_like(label_scale), label_scale
    return _joined([own]), _joined([labels, own, means])


def _of_labels(means: Tensor) -> Scale:
    """Of `[n, 2, labels]`. It has no shift: 0 must stay "no labels"."""
    size = means.float().square().mean(0).sqrt().clamp(min=0.02) * (4 * means.size(2)) ** 0.5
    return (), tuple((1 / size).flatten().tolist())


def _of_columns(values: Tensor, counts: int, count_spread: float) -> tuple[Tensor, Tensor]:
    """The shift and the scale of `[n, counts + components]`.

    Each count gets `count_spread`. The components keep their proportions, at a length of 1.
    """
    if len(values) < 2:
        return torch.zeros(values.size(1)), torch.ones(values.size(1))
    spread, mean = torch.std_mean(values.float().cpu(), dim=0, correction=0)
    size = torch.empty_like(spread)
    size[:counts] = spread[:counts].clamp(min=0.1) / count_spread
    size[counts:] = spread[counts:].norm().clamp(min=1e-3)
    return mean, 1 / size


def _joined(parts: list[tuple[Tensor, Tensor]]) -> Scale:
    shifts, scales = zip(*parts, strict=True)
    return tuple(torch.cat(shifts).tolist()), tuple(torch.cat(scales).tolist())
