"""Scores predictions with scikit-learn's metrics, or the user's own. Higher is better."""

import inspect
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .tasks import Classes, MultiLabel, Regression, Task
from .typing import Metric

# What these are for a single column of a multi-label task.
BINARY = {'f1_macro': 'f1', 'precision_macro': 'precision', 'recall_macro': 'recall'}


def check_metric(metric: Metric) -> None:
    if callable(metric) or (isinstance(metric, str) and metric == 'auto'):
        return
    from sklearn.metrics import get_scorer_names

    if not isinstance(metric, str) or metric not in get_scorer_names():
        raise ValueError(
            "'metric' must be 'auto', a callable, or one of scikit-learn's names, such as "
            f"'accuracy', 'roc_auc', 'average_precision', 'f1_macro' or 'r2' (got {metric!r})"
        )


def evaluate(metric: Metric, task: Task, logits: Tensor, y: Tensor) -> float:
    """`y` is as the task encodes it, and has a label in every row."""
    if (score := _on_device(metric, task, logits, y)) is not None:
        return score
    logits = logits.cpu()
    y = y.cpu()
    if isinstance(task, Regression):
        true = task.in_units(y).numpy()
        outputs = task.in_units(logits).numpy()
    else:
        true = y.long().numpy()
        outputs = task.outputs(logits.double()).numpy()
    try:
        if isinstance(metric, str) or _is_scorer(metric):
            score = _by_scorer(metric, task, true, outputs)
        else:
            score = _by_function(metric, task, true, outputs)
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
        score = (task.predict(logits) == y).double().mean()
    elif metric == 'roc_auc' and isinstance(task, Classes) and task.out_channels == 2:
        score = _area_under_curve(task.outputs(logits.double())[:, 1], y)
    elif metric == 'f1_micro' and isinstance(task, MultiLabel):
        is_predicted = (logits > 0) & (y >= 0)
        hits = (is_predicted & (y == 1)).sum().double()
        score = 2 * hits / (is_predicted.sum() + (y == 1).sum())
    elif metric == 'r2' and isinstance(task, Regression):
        true = y.double()
        variation = (true - true.nanmean(0)).square().nansum(0)
        score = (1 - (true - logits).square().nansum(0) / variation).mean()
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


def _is_scorer(metric: Callable[..., float]) -> bool:
    return hasattr(metric, '_score_func')


def _by_function(
    metric: Callable[..., float], task: Task, true: np.ndarray, outputs: np.ndarray
) -> float:
    """The name of its second parameter says what a function of scikit-learn expects."""
    if isinstance(task, Regression):
        return metric(true[:, 0], outputs[:, 0]) if task.is_vector else metric(true, outputs)
    wanted = [*inspect.signature(metric).parameters, '', ''][1]
    if wanted in ('y_pred', 'y2'):
        return metric(true, outputs.argmax(1) if true.ndim == 1 else (outputs > 0.5).astype(int))
    is_binary = isinstance(task, Classes) and task.out_channels == 2
    return metric(true, outputs[:, 1] if is_binary and wanted == 'y_score' else outputs)


def _first_is_positive(task: Classes) -> bool:
    """The order of two names means nothing, so the rarer is the one that is looked for."""
    is_named = task.out_channels == 2 and isinstance((task.names or [0])[0], str)
    return is_named and task.prior[0] < task.prior[1]


def _by_scorer(metric: Metric, task: Task, true: np.ndarray, outputs: np.ndarray) -> float:
    from sklearn.metrics import get_scorer

    from ._echo import EchoClassifier, EchoRegressor

    if isinstance(task, Classes):
        if metric == 'roc_auc' and task.out_channels > 2:
            metric = 'roc_auc_ovr'
        if isinstance(metric, str) and _first_is_positive(task):
            true = np.where(true < 2, 1 - true, true)
            outputs = outputs[:, ::-1]
        return get_scorer(metric)(EchoClassifier(task.out_channels), outputs, true)

    def of_column(metric: Metric, true: np.ndarray, outputs: np.ndarray) -> float:
        if isinstance(task, Regression):
            known = ~np.isnan(true)
            return get_scorer(metric)(EchoRegressor(), outputs[known], true[known])
        ones = outputs[true >= 0]
        return get_scorer(metric)(EchoClassifier(2), np.stack([1 - ones, ones], 1), true[true >= 0])

    # Column by column, since any entry may be unknown.
    if isinstance(metric, str) and metric.endswith('_micro'):
        return of_column(metric.removesuffix('_micro'), true, outputs)
    has_labels = (~np.isnan(true) if isinstance(task, Regression) else true >= 0).any(0)
    columns = zip(true.T[has_labels], outputs.T[has_labels], strict=True)
    binary = BINARY.get(metric, metric) if isinstance(metric, str) else metric
    return float(np.mean([of_column(binary, *pair) for pair in columns]))
