"""A model's scores beside those of simple rules."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import compiled
from ..encoding.streams.database import Database, Rules
from ..encoding.streams.layout import find_layout
from ..graph import Graph
from ..graph.splitting import gap_of
from ..graph.times import later
from ..tasks import LOSSES, MultiLabel, Regression, Task, evaluate
from .model import Model

OF_TWO_CLASSES = ('roc_auc', 'average_precision', 'accuracy', 'neg_log_loss')
OF_CLASSES = ('accuracy', 'balanced_accuracy', 'f1_macro', 'neg_log_loss')
OF_LABELS = ('f1_micro', 'f1_macro', 'roc_auc')
OF_VALUES = ('r2', 'neg_mean_absolute_error', 'neg_root_mean_squared_error')


def report(model: Model, graph: Graph, nodes: Tensor, logits: Tensor, y: Tensor) -> Any:
    """Of labelled `nodes`, with the model's `logits`. See `Estimator.report`."""
    import pandas as pd

    task = model.task
    constant = torch.tensor(task.prior).double().expand(len(nodes), -1)
    if isinstance(task, Regression) and LOSSES[task.loss_name].is_robust:
        constant = constant * 0  # The median, from which its units count.
    rules = {'constant': constant}
    if graph.times is not None:
        past = _past_labels(model, graph, nodes)
        rules |= {name: each.where(~each.isnan(), constant) for name, each in past.items()}

    rows = {'model': logits} | {name: task.logits(outputs) for name, outputs in rules.items()}
    metrics = [*_usual_metrics(task), *[model.metric] * isinstance(model.metric, str)]
    table = {
        metric.removeprefix('neg_'): [_score(metric, task, row, y) for row in rows.values()]
        for metric in map(str, metrics)
    }
    return pd.DataFrame(table, pd.Index(list(rows), name='predictor'))


def _usual_metrics(task: Task) -> tuple[str, ...]:
    if isinstance(task, (Regression, MultiLabel)):
        return OF_VALUES if isinstance(task, Regression) else OF_LABELS
    return OF_TWO_CLASSES if task.out_channels == 2 else OF_CLASSES


def _score(metric: str, task: Task, logits: Tensor, y: Tensor) -> float:
    """A loss is positive. A score that these labels do not define is NaN."""
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', module='sklearn')  # A constant predicts one class only.
        try:
            score = evaluate(metric, task, logits, y)
        except ValueError:
            return math.nan
    return -score if metric.startswith('neg_') else score


def _past_labels(model: Model, graph: Graph, nodes: Tensor) -> dict[str, Tensor]:
    """The last and the mean known label of each entity that `nodes` link to. NaN is none."""
    task, settings = model.task, model.encoder.settings
    rules = Rules(*find_layout(graph, settings, math.inf), include_cutoff=False)
    db, loops = Database(graph, rules, None, None, 'auto'), compiled.stream_loops()
    y = task.encode(graph.target.labels(torch.arange(graph.num_nodes)))
    targets = task.targets(y).double()
    delay = settings.label_delay or gap_of(graph) or 0
    if not isinstance(delay, str) and db.times.per_second is not None:  # As format 3 stored it.
        delay = f'{delay:f}s'
    known = later(db.asked, db.times.length('label_delay', delay))

    found = {}
    for link in db.links[db.target]:
        owners = db.parents(db.target, link)[:-1]
        size = db.size(db.end(db.target, (link,)))
        ptr, rows = loops.sort_rows(np.where(task.is_known(y), owners, -1), known, size)
        own, ptr, times = owners[nodes.numpy()], np.append(ptr, 0), known[rows]  # -1 has no rows.
        first = ptr[own]
        end = loops.find_ends(times, first, ptr[own + (own >= 0)], db.asked[nodes.numpy()])
        before_last = -later(-np.append(times, 0)[end - 1], 0)  # Labels of one time stay together.
        totals = torch.stack([targets[rows].nan_to_num(), ~targets[rows].isnan()]).cumsum(1)
        totals = torch.nn.functional.pad(totals, (0, 0, 1, 0))
        for name, start in (
            ('last', loops.find_ends(times, first, end, before_last)),
            ('mean', first),
        ):
            total, count = totals[:, end] - totals[:, start]
            whose = f' of {link}' if len(db.links[db.target]) > 1 else ''
            found[f'{name} label{whose}'] = (total / count).round(decimals=9)  # So that ties stay.
    return found
