"""The default on one task with times."""

import time
from typing import Any

import numpy as np
import pandas as pd
import torch
from timed_tasks import TimedTask
from torch_geometric.data import HeteroData

from pyg_node2grids import Node2GridsClassifier, Node2GridsRegressor, from_tables


def is_real(task: TimedTask) -> bool:
    return task.examples.y.dtype.kind in 'if' and task.examples.y.nunique() > 2


def as_graph(task: TimedTask) -> tuple[HeteroData, torch.Tensor]:
    """With the rows of the examples."""
    examples, tables, links, times = task.examples, task.tables, task.links, task.declared_time()
    name = task.entity if task.is_event else 'examples'
    if task.is_event:
        rows = tables[name].index.get_indexer(examples.entity)
        table = tables[name].assign(y=examples.y.set_axis(examples.entity))
    else:
        rows, table = np.arange(len(examples)), examples[['entity', 'time', 'y']]
        links, times = links | {name: {'entity': task.entity}}, times | {name: 'time'}
    data = from_tables(tables | {name: table}, links, y=(name, 'y'), time=times)
    for part in ('train', 'val', 'test'):
        data[name][f'{part}_mask'] = torch.tensor(rows[examples.split == part])
    return data, torch.tensor(rows)


def ours(task: TimedTask, seed: int, **options: Any) -> tuple[np.ndarray, float, float]:
    """The outputs for all examples, and the seconds of reading and fitting, and of predicting."""
    options |= {'seed': seed, 'progress': False, 'label_delay': task.horizon}
    options['include_cutoff'] = True  # Labels begin after an example's time.
    metric = 'roc_auc' if task.examples.y.nunique() == 2 else 'roc_auc_ovr'
    model: Any = Node2GridsClassifier(metric=metric, **options)
    if is_real(task):
        model = Node2GridsRegressor(loss='absolute_error', **options)

    start = time.perf_counter()
    data, rows = as_graph(task)
    model.fit(data)
    middle = time.perf_counter()
    predict = model.predict if is_real(task) else model.predict_proba
    outputs = predict(data, rows, check=False).cpu().numpy()  # A frozen database has stopped.
    return outputs, middle - start, time.perf_counter() - middle


def warm_up(task: TimedTask, **options: Any) -> None:
    """Loads the compiled loops."""
    few = task.examples.iloc[:: len(task.examples) // 3000 + 1].reset_index(drop=True)
    ours(task._replace(examples=pd.DataFrame(few)), 0, epochs=1, **options)
