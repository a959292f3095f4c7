"""Learns how each value of a block of relations is standardised, and its weight at the start.

Metapaths multiply, and most of their columns say nothing. A net would overfit on those, so each
column is scaled by how much it alone says about the target.

A net reads its blocks under heavy dropout, so that it relies on none. That blurs a target which
follows closely from a few columns, such as the difference of two sums. Forward stepwise selection
finds such columns, and they get a shortcut past the dropout.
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
from ..relevance import LEAST_RELEVANCE, RIDGE, ForwardSelection, r_squared, unit_targets

SAMPLE_NODES = 2**14
FLOOR = 0.3  # A column that varies less than this share of its block's is not blown up further.
SIZE = 0.5  # The spread of the column that says most.
SHORTCUT_SIZE = 0.7  # The spread of the largest shortcut.
MAX_COLUMNS = 32  # The most columns that get a shortcut.
# The best of `d` useless columns explains about `2 * log(d) / n` of the variance (Foster and
# George, "The Risk Inflation Criterion for Multiple Regression", 1994).
RISK_INFLATION = 2


def relation_channels(training: Grids, task: Task | None, y: Tensor | None) -> dict[str, Channels]:
    """Returns the channels of the relations' blocks, from the training grids and their labels."""
    sample = slice(None, None, max(math.ceil(len(training) / SAMPLE_NODES), 1))
    blocks = training[sample].moved(CPU).batch().blocks
    blocks = {name: block for name, block in blocks.items() if name not in PLAIN}
    targets = None if task is None or y is None else unit_targets(task, y[sample])

    shares = {name: _share(block, targets) for name, block in blocks.items()}
    most = max((float(share.max()) for share in shares.values()), default=0.0)
    shortcuts = _shortcuts(blocks, targets)
    channels = {}
    for name, block in blocks.items():
        relevance = torch.ones_like(shares[name])
        if most > 0:
            relevance = (shares[name] / most).sqrt().clamp(min=LEAST_RELEVANCE)
        scaled = block.channels(*_scale(block))
        factors = tuple((SIZE * relevance).tolist())
        channels[name] = replace(scaled, relevance=factors, shortcuts=shortcuts.get(name, ()))
    return channels


def _scale(block: Block) -> tuple[Tensor, Tensor]:
    """Returns the shift and the scale of a block of training nodes. All slots share theirs."""
    values = block.values.float()
    is_label = torch.zeros(values.shape[1:], dtype=torch.bool)
    if block.labels is not None:  # Labels get no shift, as 0 must keep meaning that none is known.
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
    """Returns the shortcuts of each block of means.

    Slots get none, and neither do labels, which a later graph may lack.
    """
    means = {}
    for name, block in blocks.items():
        if block.weights is None and block.labels is None:
            means[name] = block.values.flatten(1)
    if targets is None or not means:
        return {}
    sizes = forward_selection(torch.cat(list(means.values()), dim=1).float(), targets)
    parts = sizes.split([values.size(1) for values in means.values()])
    return {
        name: tuple((at, SHORTCUT_SIZE * size) for at, size in enumerate(part.tolist()) if size > 0)
        for name, part in zip(means, parts, strict=True)
    }


def _share(block: Block, targets: Tensor | None) -> Tensor:
    """Returns the share of the targets' variance that each value of a block explains alone.

    A column of slots counts by its mean or by its first slot, whichever explains more.
    """
    values = block.values.float()
    if block.weights is None:
        return r_squared(values.flatten(1), targets)
    mean = (values * block.weights).sum(1) / block.weights.sum(1).clamp(min=1)
    return r_squared(mean, targets).maximum(r_squared(values[:, 0], targets))


def forward_selection(values: Tensor, targets: Tensor) -> Tensor:
    """Adds one column at a time to a linear regression, while it explains more than chance would.

    Args:
        values: The columns, of shape `[n, d]`. They are overwritten.
        targets: The centred targets, of shape `[n, c]`.

    Returns:
        The square root of the size of each column's coefficient, of shape `[d]`. It is 1 for the
            largest, and 0 for a column that was not chosen.
    """
    n, d = values.shape
    x = F.normalize(values.sub_(values.mean(0)), dim=0, out=values)
    selection = ForwardSelection(targets, MAX_COLUMNS)
    covariance = targets.t() @ x  # The covariance of the residual with each column.
    free = x.norm(dim=0).square()  # The share of each column that lies outside the basis.
    chosen: list[int] = []
    while len(chosen) < min(MAX_COLUMNS, d):
        gain, best = (covariance.square().sum(0) / (free + RIDGE)).max(0)
        unexplained = float(selection.residual.square().sum())
        if gain <= max(RISK_INFLATION * math.log(d + 1) / n * unexplained, 1e-5):
            break
        chosen.append(int(best))
        unit, on_targets = selection.add(x[:, best])
        on_columns = unit @ x
        covariance -= on_targets[:, None] * on_columns
        free = (free - on_columns.square()).clamp(min=0)

    sizes = torch.zeros(d)
    if chosen:
        basis = selection.basis
        coefficients = torch.linalg.solve(basis @ x[:, chosen], basis @ targets).norm(dim=1)
        sizes[chosen] = (coefficients / coefficients.max()).sqrt()
    return sizes
