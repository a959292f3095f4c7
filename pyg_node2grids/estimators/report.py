"""`report` sets a model's scores beside those of simple rules."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from ..graph import Graph
from ..tasks import LOSSES, MultiLabel, Regression, Task, evaluate
from .model import Model

OF_TWO_CLASSES = ('roc_auc', 'average_precision', 'accuracy', 'neg_log_loss')
OF_CLASSES = ('accuracy', 'balanced_accuracy', 'f1_macro', 'neg_log_loss')
OF_LABELS = ('f1_micro', 'f1_macro', 'roc_auc')
OF_VALUES = ('r2', 'neg_mean_absolute_error', 'neg_root_mean_squared_error')


def report(model: Model, graph: Graph, nodes: Tensor, logits: Tensor, y: Tensor) -> Any:
    """Does the work of `Estimator.report`, for labelled `nodes` and the model's `logits`."""
    import pandas as pd

    task = model.task
    constant = torch.tensor(task.prior).double().expand(len(nodes), -1)
    if isinstance(task, Regression) and LOSSES[task.loss_name].is_robust:
        constant = constant * 0  # Under a robust loss, standardised values count from the median.
    rules = {'constant': constant}
    for source in model.encoder.sources:
        for name, outputs in source.baselines(model.encoder.request(graph, nodes)).items():
            rules[name] = outputs.where(~outputs.isnan(), constant)

    rows = {'model': logits} | {name: task.logits(outputs) for name, outputs in rules.items()}
    metrics = [name for name in (*_usual_metrics(task), model.metric) if isinstance(name, str)]
    frame = {}
    for metric in map(str, metrics):
        frame[metric.removeprefix('neg_')] = [_score(metric, task, row, y) for row in rows.values()]
    return pd.DataFrame(frame, pd.Index(list(rows), name='predictor'))


def _usual_metrics(task: Task) -> tuple[str, ...]:
    """Returns the names of the metrics that every report of such a task has."""
    if isinstance(task, (Regression, MultiLabel)):
        return OF_VALUES if isinstance(task, Regression) else OF_LABELS
    return OF_TWO_CLASSES if task.out_channels == 2 else OF_CLASSES


def _score(metric: str, task: Task, logits: Tensor, y: Tensor) -> float:
    """Returns one score, with a loss as a positive number, or NaN if `y` does not define it."""
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', module='sklearn')  # A constant predicts one class only.
        try:
            score = evaluate(metric, task, logits, y)
        except ValueError:
            return math.nan
    return -score if metric.startswith('neg_') else score
