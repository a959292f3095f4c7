"""Learns how each value of a typed block is standardised, and how much of it a net gets at first.

Metapaths multiply, and most of their columns say nothing. A net would learn its training
nodes by heart from those, so each column is scaled by how much it alone says about the target.

A net reads its blocks under heavy dropout, so that it relies on none. That blurs a target which
follows closely from a few columns, such as the difference of two sums. Those get a shortcut.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...devices import CPU
from ...tasks import Task
from ..blocks import PLAIN, Block, Channels, Shortcuts
from ..grids import Grids
from ..relevance import LEAST_RELEVANCE, RIDGE, ForwardSelection, explained, unit_targets

SAMPLE_NODES = 2**14
FLOOR = 0.3  # A column that varies less than this share of its block's is not blown up further.
SIZE = 0.5  # The spread of the column that says most.
SHORTCUT_SIZE = 0.7  # The spread of the largest shortcut.
MAX_COLUMNS = 32
LUCK = 2  # The best of `d` useless columns explains about `2 * log(d) / n` of the variance.


def relation_channels(training: Grids, task: Task | None, y: Tensor | None) -> dict[str, Channels]:
    """Those of the relations' blocks, from the grids and the labels of the training nodes."""
    sample = slice(None, None, max(math.ceil(len(training) / SAMPLE_NODES), 1))
    blocks = training[sample].moved(CPU).batch().blocks
    blocks = {name: block for name, block in blocks.items() if name not in PLAIN}
    targets = None if task is None or y is None else unit_targets(task, y[sample])

    shares = {name: _share(block, targets) for name, block in blocks.items()}
    most = max((float(share.max()) for share in shares.values()), default=0.0)
    shortcuts = _shortcuts(blocks, targets)
    found = {}
    for name, block in blocks.items():
        relevance = torch.ones_like(shares[name])
        if most > 0:
            relevance = (shares[name] / most).sqrt().clamp(min=LEAST_RELEVANCE)
        found[name] = replace(
            block.channels(*_scale(block)),
            relevance=tuple((SIZE * relevance).tolist()),
            shortcuts=shortcuts.get(name, ()),
        )
    return found


def _scale(block: Block) -> tuple[Tensor, Tensor]:
    """The shift and the scale, from the block of some training nodes. All slots share theirs."""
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
    return shift, torch.where(spread > 0, 1 / size, 0)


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
        return explained(values.flatten(1), targets)
    mean = (values * block.weights).sum(1) / block.weights.sum(1).clamp(min=1)
    return explained(mean, targets).maximum(explained(values[:, 0], targets))


def forward_selection(values: Tensor, targets: Tensor) -> Tensor:
    """Adds one column at a time to a linear regression, while it explains more than luck would.

    Args:
        values: `[n, d]`. It is overwritten.
        targets: `[n, c]`, centred.

    Returns:
        `[d]`: the root of each column's coefficient, with 1 for the largest and 0 if not chosen.
    """
    n, d = values.shape
    x = F.normalize(values.sub_(values.mean(0)), dim=0, out=values)
    selection = ForwardSelection(targets, MAX_COLUMNS)
    covariance = targets.t() @ x  # Of what is not yet explained, with each column.
    free = x.norm(dim=0).square()  # The share of each column that lies outside the basis.
    chosen: list[int] = []
    while len(chosen) < min(MAX_COLUMNS, d):
        gain, best = (covariance.square().sum(0) / (free + RIDGE)).max(0)
        unexplained = float(selection.residual.square().sum())
        if gain <= max(LUCK * math.log(d + 1) / n * unexplained, 1e-5):
            break
        chosen.append(int(best))
        unit, of_targets = selection.add(x[:, best])
        of_columns = unit @ x
        covariance -= of_targets[:, None] * of_columns
        free = (free - of_columns.square()).clamp(min=0)

    sizes = torch.zeros(d)
    if chosen:
        basis = selection.basis
        coefficients = torch.linalg.solve(basis @ x[:, chosen], basis @ targets).norm(dim=1)
        sizes[chosen] = (coefficients / coefficients.max()).sqrt()
    return sizes
