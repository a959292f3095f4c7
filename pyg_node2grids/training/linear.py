"""Fits the linear members of a blend.

Each input of a grid gets a ridge regression of its own: the centre's features, the pooled features,
and each row of each block. Stacking then makes them one linear map.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import devices
from ..encoding import Channels, Grids
from ..encoding.blocks import LOGITS
from ..nn.layers import Standardize
from ..nn.linear import BIAS, OWN, POOLED, Coefficients, linear_input
from ..tasks import LOSSES, Classes, Regression, Task
from ..tasks.quantities import MAX_INPUT
from .group import Group
from .ridge import fit_ridge
from .stacking import Objective
from .step import Examples

MAX_TRAINING, MAX_VALIDATION = 2**14, 2**11  # The most examples that are read.
# Features are read at their full width only within these limits, on the time and on the memory.
MAX_RANK, MAX_ELEMENTS = 1500, 2**24

Input = tuple[str, int]  # The name of a block or of some features, and a row of it.


def prior_logits(task: Task, class_weight: Tensor | None) -> Tensor:
    """Returns the `[c]` logits of a model that knows nothing but the training labels' mean."""
    logits = task.logits(torch.tensor(task.prior)).clamp(-8, 8)
    return logits if class_weight is None else logits + class_weight.log().clamp(-8, 8)


def weighted_sum(terms: Iterable[tuple[float, Coefficients]]) -> Coefficients:
    """Returns the coefficients of the weighted sum of several linear maps."""
    total: dict = defaultdict(float)
    for weight, coefficients in terms:
        for name, values in coefficients.items() if weight > 0 else ():
            total[name] = total[name] + weight * values
    return dict(total)


def rules(channels: dict[str, Channels]) -> dict[str, Coefficients]:
    """Returns each row of each block of logits as a linear map that gives just that row."""
    found = {}
    for name, block in channels.items():
        if block.kind == LOGITS:
            picks = torch.eye(block.rows * block.width).split(block.width, dim=1)
            shifts = torch.tensor(block.shift).split(block.width)
            for row, (pick, shift) in enumerate(zip(picks, shifts, strict=True)):
                found[f'{name} {row}'] = {BIAS: shift, name: pick}
    return found


@devices.retrying
@torch.no_grad()
def fit_linear(
    train: Examples,
    val: Examples | None,
    channels: dict[str, Channels],
    task: Task,
    class_weight: Tensor | None,
    group: Group,
) -> Coefficients:
    """Returns the stack of ridge regressions on `train`, weighed by leave-one-out and by `val`.

    The ranks of `group` divide the regressions.
    """
    parts = [_sample(train, MAX_TRAINING)]
    if val is not None:
        parts.append(_sample(val, MAX_VALIDATION))
    grids, labels, weights = zip(*parts, strict=True)
    count, width = len(labels[0]), channels['center'].features
    is_cheap = min(count, width) <= MAX_RANK and sum(map(len, labels)) * width <= MAX_ELEMENTS
    inputs = [_inputs(part, channels, is_cheap) for part in grids]
    targets, weight = _targets(task, labels[0]), weights[0]
    if class_weight is not None and isinstance(task, Classes):
        weight = weight * class_weight[labels[0]].clamp(min=1e-6)

    prior = prior_logits(task, class_weight)
    members = [{BIAS: prior}]
    held_out = [prior.expand(sum(map(len, labels)), -1)]
    ridges = group.map(lambda values: fit_ridge(values, targets, weight), list(inputs[0].values()))
    for ((name, row), values), ridge in zip(inputs[0].items(), ridges, strict=True):
        if not (size := float(ridge.left_out.std())) > 0 or not ridge.coefficients.any():
            continue
        later = [(part[name, row] - ridge.mean) @ ridge.coefficients for part in inputs[1:]]
        held_out.append(torch.cat([ridge.left_out, *later]) / size)
        # The other rows of the block get zeros.
        num_rows, d = sum(each == name for each, _ in inputs[0]), values.size(1)
        padded = F.pad(ridge.coefficients, (0, 0, row * d, (num_rows - row - 1) * d))
        members.append({BIAS: -ridge.mean @ ridge.coefficients / size, name: padded / size})

    shares, _ = Objective(task, torch.cat(labels), torch.cat(weights), class_weight).fit(held_out)
    return {BIAS: 0 * prior} | weighted_sum(zip(shares, members, strict=True))


def _sample(examples: Examples, most: int) -> tuple[Grids, Tensor, Tensor]:
    """Returns evenly spaced grids with a label, and their labels and weights on the CPU."""
    count = len(examples.y)
    rows = slice(None, count, math.ceil(count / most))
    weight = torch.ones(count) if examples.weight is None else examples.weight.cpu()
    return examples.grids[rows].moved(devices.CPU).batch(), examples.y[rows].cpu(), weight[rows]


def _targets(task: Task, y: Tensor) -> Tensor:
    """Returns `[n, c]` targets without gaps. Under a robust loss, outliers are clipped."""
    targets = task.targets(y).float()
    if isinstance(task, Regression) and LOSSES[task.loss_name].is_robust:
        targets = targets.clamp(-MAX_INPUT, MAX_INPUT)
    return targets.where(~targets.isnan(), torch.tensor(task.prior))


def _inputs(grids: Grids, channels: dict[str, Channels], wide: bool) -> dict[Input, Tensor]:
    """Returns the `[n, d]` values of each input. With `wide`, the features are among them."""
    inputs: dict[Input, Tensor] = {}
    for name, block in channels.items():
        if block.kind != LOGITS:
            values = linear_input(grids.blocks[name], Standardize(block))
            inputs |= {(name, row): part for row, part in enumerate(values.unbind(1))}
    if not wide:
        return inputs

    def features(nodes: Tensor) -> Tensor:
        return grids.x.take(nodes).dense().cpu().float()

    inputs[OWN, 0] = features(grids.centers)
    if 'slots' in channels:
        weights = torch.cat([grids.blocks[name].weights.sum(2) for name in ('center', 'slots')], 1)
        pooled = inputs[POOLED, 0] = torch.zeros_like(inputs[OWN, 0])
        for nodes, share in zip(grids.rows_read().t(), F.normalize(weights, p=1).t(), strict=True):
            pooled.addcmul_(features(nodes), share[:, None])
    return inputs
