"""Temperature scaling (Guo et al., "On Calibration of Modern Neural Networks", 2017).

One factor on the logits undoes what label smoothing, dropout and sharpening do to probabilities,
and changes no answer. An offset would learn the base rate of the validation period, so there is
none.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..tasks import MultiLabel, Regression, Task
from .settings import TrainingSettings
from .step import Examples

# The factor is found by a coarse grid search and then a fine one, with these steps in its log2.
SEARCH = (torch.linspace(-2, 2, 7), torch.linspace(-0.3, 0.3, 7))
MAX_LOGITS = 2**16  # The search reads about this many logits at most.
MIN_VALIDATED = 50  # With fewer validation nodes, chance would set the factor.


def is_calibrated(task: Task, settings: TrainingSettings) -> bool:
    """Whether probabilities are to be calibrated. Class weights distort them on purpose."""
    return bool(settings.calibrate) and not (settings.class_weight or isinstance(task, Regression))


def calibration(task: Task, logits: Tensor, val: Examples) -> float:
    """Returns the factor with the least log loss on `val`, if that is lower on both its halves.

    The halves are the earlier and the later examples, or without times every other one.
    """
    rows = torch.arange(0, len(logits), math.ceil(logits.numel() / MAX_LOGITS))
    logits, y = logits.cpu()[rows], val.y.cpu()[rows]
    weight = 1.0 if val.weight is None else val.weight.cpu()[rows]

    def losses(factor: float) -> Tensor:
        return task.loss(factor * logits, y) * weight

    factor = _search(lambda factor: losses(factor).sum())
    gains = losses(1.0) - losses(factor)
    if val.times is None:
        halves = [gains[::2], gains[1::2]]
    else:
        halves = [*gains[val.times[rows].argsort(stable=True)].chunk(2)]
    return factor if all(half.sum() > 0 for half in halves) else 1.0


def unsmoothing(task: Task, logits: Tensor, smoothing: float) -> float:
    """Returns the factor that best undoes label smoothing. It needs no labels."""
    floor = smoothing / (2 if isinstance(task, MultiLabel) else task.out_channels)
    targets = ((task.outputs(logits) - floor) / (1 - smoothing)).clamp(0, 1)
    return _search(lambda factor: (task.outputs(factor * logits) - targets).square().sum())


def _search(cost: Callable[[float], Tensor]) -> float:
    factor = 1.0
    for steps in SEARCH:
        factor = min((factor * 2**steps).tolist(), key=lambda each: float(cost(each)))
    return factor
