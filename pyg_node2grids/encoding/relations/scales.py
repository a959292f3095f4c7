"""Learns how each value of a typed block is standardised, and how much of it a net gets at first.

Paths and windows multiply, and most of their columns say nothing. A net would learn its training
nodes by heart from those, so each column is scaled by how much it alone says about the target.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...devices import CPU
from ..blocks import Block, Channels, Scale, Shortcuts
from ..dense import PLAIN
from ..grids import NodeGrids
from ..state import State
from .shortcuts import forward_selection

SAMPLE_NODES = 2**14
FLOOR = 0.3  # A column that varies less than this share of its block's is not blown up further.
SIZE = 0.5  # The spread of the column that says most.
SHORTCUT_SIZE = 0.7  # The spread of the largest shortcut.
LEAST_RELEVANCE = 0.1  # A column may still matter together with another.


def with_typed_scales(state: State, training: NodeGrids, y: Tensor | None) -> State:
    """Adds the typed blocks' channels and scales, from the grids and labels of training nodes."""
    if state.typed is None:
        return state
    sample = slice(None, None, max(math.ceil(len(training) / SAMPLE_NODES), 1))
    blocks = training[sample].to(CPU).batch().blocks
    blocks = {name: block for name, block in blocks.items() if name not in PLAIN}
    targets = None
    if state.task is not None and y is not None:
        targets = state.task.targets(y[sample])
        targets = F.normalize((targets - targets.nanmean(0)).nan_to_num(0).float(), dim=0)
    scales = state.block_scales | {name: _scale(block) for name, block in blocks.items()}
    typed = replace(state.typed, channels=_channels(blocks, targets))
    return replace(state, typed=typed, block_scales=scales)


def _scale(block: Block) -> Scale:
    """From the block of some training nodes. All slots share one scale."""
    values = block.values.float()
    is_label = torch.zeros(values.shape[1:], dtype=torch.bool)
    if block.labels is not None:  # They get no shift: 0 must stay "no labels".
        is_label[:, : block.labels.size(2)] = True
    if block.weights is not None:
        values = values[block.weights[..., 0] > 0][:, None]
        is_label = is_label[:1]
    if len(values) == 0:
        values = values.new_zeros(1, *values.shape[1:])

    spread, shift = torch.std_mean(values, dim=0, correction=0)
    spread = torch.where(is_label, spread.hypot(shift), spread)
    shift = shift.masked_fill(is_label, 0)
    size = spread.clamp(min=max(FLOOR * float(spread.square().mean().sqrt()), 1e-3))
    scale = torch.where(spread > 0, 1 / size, 0)
    return tuple(shift.flatten().tolist()), tuple(scale.flatten().tolist())


def _channels(blocks: dict[str, Block], targets: Tensor | None) -> dict[str, Channels]:
    """The channels of the `blocks` of some training nodes, whose `targets` are `[n, c]`.

    Each column of those is centred, and has the length 1.
    """
    shares = {name: _share(block, targets) for name, block in blocks.items()}
    most = max((float(share.max()) for share in shares.values()), default=0.0)
    found = {}
    for name, block in blocks.items():
        relevance = torch.ones_like(shares[name])
        if most > 0:
            relevance = (shares[name] / most).sqrt().clamp(min=LEAST_RELEVANCE)
        found[name] = replace(block.channels(), relevance=tuple((SIZE * relevance).tolist()))
    for name, shortcuts in _shortcuts(blocks, targets).items():
        found[name] = replace(found[name], shortcuts=shortcuts)
    return found


def _shortcuts(blocks: dict[str, Block], targets: Tensor | None) -> dict[str, Shortcuts]:
    """Only blocks of means get any, and none with labels, which a later graph may lack."""
    means = {
        name: block.values.flatten(1)
        for name, block in blocks.items()
        if block.weights is None and block.labels is None
    }
    if targets is None or not means:
        return {}
    sizes = forward_selection(torch.cat(list(means.values()), dim=1).float(), targets)
    parts = sizes.split([values.size(1) for values in means.values()])
    return {
        name: tuple((at, SHORTCUT_SIZE * size) for at, size in enumerate(part.tolist()) if size > 0)
        for name, part in zip(means, parts, strict=True)
    }


def _share(block: Block, targets: Tensor | None) -> Tensor:
    """For each value. A column of slots counts by its mean, or by the first slot."""
    values = block.values.float()
    if block.weights is None:
        return _explained(values.flatten(1), targets)
    mean = (values * block.weights).sum(1) / block.weights.sum(1).clamp(min=1)
    return _explained(mean, targets).maximum(_explained(values[:, 0], targets))


def _explained(values: Tensor, targets: Tensor | None) -> Tensor:
    """`[d]`: the share of the targets' variance that a parabola in each column explains."""
    if targets is None:
        return torch.zeros(values.size(1))
    linear = F.normalize(values - values.mean(0), dim=0)
    square = linear.square() - linear.square().mean(0)
    square = square - linear * (square * linear).sum(0)
    square = F.normalize(square, dim=0, eps=1e-3 / len(values) ** 0.5)
    share = (targets.t() @ linear).square() + (targets.t() @ square).square()
    return (share.mean(0) - 2 / len(values)).clamp(min=0)  # Less what luck would.
