"""Scores predictions with scikit-learn's metrics, or the user's own. Higher is better."""

import inspect
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..typing import Metric
from .base import Task
from .classes import Classes, MultiLabel
from .quantities import Regression

LOWER_IS_BETTER = ('_error', '_loss', '_deviance')  # The ends of such names in scikit-learn.


def check_metric(name: str, metric: Metric) -> Metric:
    if callable(metric) or (isinstance(metric, str) and metric == 'auto'):
        return metric
    from sklearn.metrics import get_scorer_names

    if not isinstance(metric, str) or metric not in get_scorer_names():
        raise ValueError(
            f"'{name}' must be 'auto', a callable, or one of scikit-learn's names, such as "
            f"'accuracy', 'roc_auc', 'average_precision', 'f1_macro' or 'r2' (got {metric!r})"
        )
    return str(metric)


def sign_of(metric: Metric) -> int:
    """-1 for one of scikit-learn's losses, of which lower is better. Else 1."""
    function = getattr(metric, '_score_func', metric)
    function = getattr(function, 'func', function)
    name = getattr(function, '__name__', '')
    is_negated = getattr(metric, '_sign', 1) < 0 or name.startswith(('neg', 'd2_'))
    if is_negated or not name.endswith(LOWER_IS_BETTER):
        return 1
    if function.__module__.startswith('sklearn.metrics'):
        return -1
    raise ValueError(
        f"The epoch with the highest 'metric' is kept, but '{name}' is named like a loss. Pass a "
        f"function that returns its negative, with a name such as 'neg_{name}'"
    )


def evaluate(
    metric: Metric, task: Task, logits: Tensor, y: Tensor, weight: Tensor | None = None
) -> float:
    """`y` is as the task encodes it, and has a label in every row. Each counts by its `weight`."""
    if weight is None and (score := _on_device(metric, task, logits, y)) is not None:
        return score
    from . import scorers  # Importing scikit-learn would slow every start.

    logits = logits.cpu()
    y = y.cpu()
    if isinstance(task, Regression):
        true = task.decode(y).numpy()
        outputs = task.in_units(logits).numpy()
    else:
        true = y.long().numpy()
        outputs = task.outputs(logits.double()).numpy()
    weights = None if weight is None else weight.cpu().numpy()
    try:
        if isinstance(metric, str) or scorers.is_scikit_learns(metric):
            score = scorers.score(metric, task, scorers.Samples(true, outputs, weights))
        else:
            score = _by_function(metric, task, true, outputs, weights)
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
    """scikit-learn's value for the commonest metrics, without its checks and a copy to the host.

    It is `None` for any other metric, and where the score is not defined.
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
    found = float(score)
    return found if math.isfinite(found) else None


def _area_under_curve(scores: Tensor, y: Tensor) -> Tensor:
    """How often a node of class 1 scores above one of class 0. A tie counts half."""
    zeros = scores[y == 0].sort().values
    ones = scores[y == 1]
    if len(zeros) + len(ones) < len(y):  # A third class.
        return scores.new_tensor(math.nan)
    below = torch.searchsorted(zeros, ones) + torch.searchsorted(zeros, ones, right=True)
    return below.sum().double() / (2 * len(zeros) * len(ones))


def _by_function(
    metric: Callable[..., float],
    task: Task,
    true: np.ndarray,
    outputs: np.ndarray,
    weights: np.ndarray | None,
) -> float:
    """The name of its second parameter says what a function expects, as in scikit-learn."""
    parameters = list(inspect.signature(metric).parameters)
    wanted = [*parameters, '', ''][1]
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
    """Replaces 'auto'."""
    if metric != 'auto':
        return metric
    is_weighted = class_weight is not None and isinstance(task, Classes)
    return 'balanced_accuracy' if is_weighted else task.metric
