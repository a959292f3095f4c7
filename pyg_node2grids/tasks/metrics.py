"""Scores predictions by scikit-learn's metrics or the user's own, and tells a loss from a score."""

import inspect
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..typing import Metric
from .base import Task
from .classes import Classes, MultiLabel
from .quantities import Regression

if TYPE_CHECKING:
    from .scorers import Samples

DOUBT = 1e-4  # A trial prediction stays this far from certainty, so that its logarithm is finite.


def check_metric(name: str, metric: Metric) -> Metric:
    """Checks that `metric` is 'auto', a callable, or the name of a scorer of scikit-learn."""
    if callable(metric) or (isinstance(metric, str) and metric == 'auto'):
        return metric
    from sklearn.metrics import get_scorer_names

    if not isinstance(metric, str) or metric not in get_scorer_names():
        raise ValueError(
            f"'{name}' must be 'auto', a callable, or one of scikit-learn's names, such as "
            f"'accuracy', 'roc_auc', 'average_precision', 'f1_macro' or 'r2' (got {metric!r})"
        )
    return str(metric)


def sign_of(metric: Metric, task: Task, y: Tensor) -> int:
    """Returns -1 if `metric` is a loss, of which lower is better, and else 1.

    A function is a loss if it gives right predictions of `y` a lower value than predictions of
    which half are wrong. If all were wrong, a ratio such as F1 would be undefined. Each name of
    scikit-learn is a score.
    """
    if isinstance(metric, str):
        return 1
    right = task.targets(y).double().nan_to_num(0)  # [n, c]
    # Quantities are mirrored and raised, so that none turns negative.
    wrong = right.amax(0) + right.amin(0) - right + 1 if isinstance(task, Regression) else 1 - right
    good = right.lerp(wrong, DOUBT)
    poor = good.clone()
    spoiled = right.argmax(1).argsort(stable=True)[::2]  # These are half the rows of each class.
    poor[spoiled] = wrong.lerp(right, DOUBT)[spoiled]
    of_good, of_poor = (evaluate(metric, task, task.logits(each), y) for each in (good, poor))
    return -1 if of_good < of_poor else 1


def evaluate(
    metric: Metric, task: Task, logits: Tensor, y: Tensor, weight: Tensor | None = None
) -> float:
    """Returns the score of `logits` against `y`, with each row counted by its `weight`.

    `y` is as the task encodes it, and has a known label in every row.
    """
    if weight is None and (score := _on_device(metric, task, logits, y)) is not None:
        return score
    from . import scorers  # Importing scikit-learn would slow every start.

    true = task.decode(y.cpu()) if isinstance(task, Regression) else y.cpu().long()
    outputs = task.decode(task.outputs(logits.cpu().double()))
    weights = None if weight is None else weight.cpu().numpy()
    samples = scorers.Samples(true.numpy(), outputs.numpy(), weights)
    try:
        if isinstance(metric, str) or scorers.is_scikit_learns(metric):
            score = scorers.score(metric, task, samples)
        else:
            score = _by_function(metric, task, samples)
    except (ValueError, AttributeError) as error:
        if not isinstance(metric, str):
            raise
        raise ValueError(f"The metric '{metric}' does not suit these labels: {error}") from error
    if not math.isfinite(score):
        raise ValueError(
            f'The metric {metric!r} is {score} on {len(y)} labelled nodes. They may be too few, '
            'or lack a class'
        )
    return float(score)


def _on_device(metric: Metric, task: Task, logits: Tensor, y: Tensor) -> float | None:
    """Returns scikit-learn's score for the commonest metrics, on the device and without checks.

    The result is `None` for any other metric, and where the score is not defined.
    """
    y = y.to(logits.device)
    if metric == 'accuracy' and isinstance(task, Classes):
        score = (logits.argmax(1) == y).double().mean()
    elif metric == 'roc_auc' and isinstance(task, Classes) and task.out_channels == 2:
        score = _area_under_curve(task.outputs(logits.double())[:, 1], y)
    elif metric == 'f1_micro' and isinstance(task, MultiLabel):
        is_predicted = (logits > 0) & (y >= 0)
        hits = (is_predicted & (y == 1)).sum().double()
        score = 2 * hits / (is_predicted.sum() + (y == 1).sum())
    elif metric == 'r2' and isinstance(task, Regression):
        true = y.double()
        variation = (true - true.nanmean(0)).square().nansum(0)
        score = (1 - (true - task.outputs(logits)).square().nansum(0) / variation).mean()
    else:
        return None
    value = float(score)
    return value if math.isfinite(value) else None


def _area_under_curve(scores: Tensor, y: Tensor) -> Tensor:
    """Returns the area under the ROC curve, as the normalised Mann-Whitney U statistic.

    That is how often a node of class 1 scores above a node of class 0. A tie counts half.
    """
    zeros = scores[y == 0].sort().values
    ones = scores[y == 1]
    if len(zeros) + len(ones) < len(y):  # There is a third class.
        return scores.new_tensor(math.nan)
    below = torch.searchsorted(zeros, ones) + torch.searchsorted(zeros, ones, right=True)
    return below.sum().double() / (2 * len(zeros) * len(ones))


def _by_function(metric: Callable[..., float], task: Task, samples: 'Samples') -> float:
    """Calls a user's own function.

    As in scikit-learn, the name of its second parameter says whether it expects classes or scores.
    """
    true, outputs, weights = samples
    parameters = list(inspect.signature(metric).parameters)
    wanted = parameters[1] if len(parameters) > 1 else None
    if isinstance(task, Regression):
        if task.is_vector:
            true = true[:, 0]
            outputs = outputs[:, 0]
    elif wanted in ('y_pred', 'y2'):
        outputs = outputs.argmax(1) if true.ndim == 1 else (outputs > 0.5).astype(int)
    elif wanted == 'y_score' and isinstance(task, Classes) and task.out_channels == 2:
        outputs = outputs[:, 1]
    if weights is not None and 'sample_weight' in parameters:
        return metric(true, outputs, sample_weight=weights)
    return metric(true, outputs)


def metric_for(metric: Metric, task: Task, class_weight: object) -> Metric:
    """Returns `metric`, or for 'auto' the task's own, which is balanced if the classes are."""
    if metric != 'auto':
        return metric
    is_weighted = class_weight is not None and isinstance(task, Classes)
    return 'balanced_accuracy' if is_weighted else task.metric
