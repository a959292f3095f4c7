"""Undoes what label smoothing, dropout and sharpening do to probabilities. No answer changes."""

import torch
from torch import Tensor

from ..tasks import MultiLabel, Task

SEARCH = (torch.linspace(-2, 2, 7), torch.linspace(-0.3, 0.3, 7))  # Steps in the factor's log2.
MAX_ELEMENTS = 2**16  # Of the logits that are looked at.
MIN_NODES = 50  # With fewer, chance would set the factor.
RATE_WEIGHT = 10


def best_factor(
    task: Task,
    logits: Tensor,
    targets: Tensor,
    weight: Tensor | None = None,
    rates: Tensor | None = None,
) -> float:
    """The factor on the logits with the least squared error, of each node and of the mean rates.

    Those are `rates`, or else the means of `targets`. Each node counts by its `weight`.
    """
    stride = -(-logits.numel() // MAX_ELEMENTS)
    logits = logits[::stride]
    targets = targets[::stride]
    share = 1.0 if weight is None else weight[::stride, None] / weight[::stride].mean()
    factor = 1.0
    offset = 0 if rates is None else (share * targets).mean(0) - rates
    for steps in SEARCH:
        factors = factor * 2 ** steps.to(logits.device)
        errors = (task.outputs(factors[:, None, None] * logits) - targets).nan_to_num_(0)
        of_nodes = (share * errors.square()).mean(1).sum(1)
        of_rates = ((share * errors).mean(1) + offset).square().sum(1)
        costs = of_nodes + RATE_WEIGHT * of_rates
        factor = float(factors[costs.argmin()])
    return factor


def unsmoothed(task: Task, logits: Tensor, smoothing: float) -> Tensor:
    """The probabilities that would be learned as these under label smoothing."""
    floor = smoothing / (2 if isinstance(task, MultiLabel) else task.out_channels)
    return ((task.outputs(logits) - floor) / (1 - smoothing)).clamp(0, 1)
