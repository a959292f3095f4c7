"""`report` sets a model's scores beside those of simple rules."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from ..graph import Graph
from ..tasks import LOSSES, Classes, MultiLabel, Regression, Task, evaluate
from .model import Model

MAX_DATES = 2000
OF_TWO_CLASSES = ('roc_auc', 'average_precision', 'accuracy', 'neg_log_loss')
OF_CLASSES = ('accuracy', 'balanced_accuracy', 'f1_macro', 'neg_log_loss')
OF_LABELS = ('f1_micro', 'f1_macro', 'roc_auc')
OF_VALUES = ('r2', 'neg_mean_absolute_error', 'neg_root_mean_squared_error')


def report(
    model: Model, graph: Graph, nodes: Tensor, logits: Tensor, y: Tensor, is_by_time: bool
) -> Any:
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

    def scores(part: Any) -> Any:
        """Returns the table of the nodes at the positions `part`."""
        columns = {}
        for metric in map(str, metrics):
            values = [_score(metric, task, row[part], y[part]) for row in rows.values()]
            columns[metric.removeprefix('neg_')] = values
        return pd.DataFrame(columns, pd.Index(list(rows), name='predictor'))

    if is_by_time:
        parts = _by_date(graph, nodes).items()
        frames = {date: scores(part).assign(count=len(part)) for date, part in parts}
        frame = pd.concat(frames, names=['time'])
    else:
        frame = scores(slice(None))
    if isinstance(task, Classes) and task.out_channels == 2:
        frame.attrs['positive'] = (task.names or (0, 1))[task.positive()]
        frame.columns.name = f'positive: {frame.attrs["positive"]!r}'
    return frame


def _by_date(graph: Graph, nodes: Tensor) -> dict[Any, Any]:
    """Returns the positions among `nodes` for each local date, or for each numeric time."""
    import pandas as pd

    if (times := graph.times) is None:
        raise ValueError("by='time' needs a model of a graph with times")
    dates = pd.Series(times.on_the_clock(times.asked.at[nodes.numpy()]))
    if times.per_second is not None:
        dates = pd.to_datetime(dates // times.per_second, unit='s').dt.normalize()
    if (count := dates.nunique()) > MAX_DATES:
        raise ValueError(f"by='time' would score {count:,} times one by one. Pass fewer 'nodes'")
    return {date: torch.from_numpy(part) for date, part in dates.groupby(dates).indices.items()}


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
