"""The default on examples that a `Forecast` makes. It validates and tests on the task's own."""

import time
from typing import Any

import numpy as np
import pandas as pd
import torch
from timed_default import is_real
from timed_tasks import TimedTask
from torch_geometric.utils import index_to_mask

from pyg_node2grids import Forecast, Node2GridsClassifier, Node2GridsRegressor, from_tables

SECOND = pd.Timedelta('1s')  # The tasks count the rows of an example's own time as its past.


def with_forecast(
    task: TimedTask, seed: int, arguments: dict[str, Any]
) -> tuple[Any, float, float]:
    """As `ours`. The outputs for the task's training examples are zeros."""
    tables, given = dict(task.tables), task.examples.assign(time=task.examples.time + SECOND)
    if arguments.get('column') == 'sold':  # Neither returns nor corrections of stock count.
        lines = tables['lines']
        tables['lines'] = lines.assign(sold=lines.Quantity.clip(lower=0) * (lines.UnitPrice > 0))
    is_held = (given.split != 'train').to_numpy()

    start = time.perf_counter()
    at = given.time.max() + task.horizon
    forecast = Forecast(task.entity, horizon=task.horizon, at=at, **arguments)
    data = from_tables(tables, task.links, y=forecast, time=task.declared_time())
    store = data['examples']
    rows = torch.tensor(
        store.node_names.get_indexer(pd.MultiIndex.from_frame(given[['entity', 'time']]))
    )
    if (rows[is_held] < 0).any() or not np.array_equal(store.y[rows[is_held]], given.y[is_held]):
        raise SystemExit("The forecast does not have the task's examples and labels")
    store.train_mask = torch.tensor(
        store.node_names.get_level_values(1) <= given.time[~is_held].max()
    )
    for part in ('val', 'test'):
        store[f'{part}_mask'] = index_to_mask(
            rows[(given.split == part).to_numpy()], store.num_nodes
        )
    model: Any = Node2GridsClassifier(seed=seed, progress=False)
    if is_real(task):
        model = Node2GridsRegressor(loss='absolute_error', seed=seed, progress=False)
    model.fit(data)
    middle = time.perf_counter()
    found = (model.predict if is_real(task) else model.predict_proba)(data, rows[is_held]).numpy()
    outputs = np.zeros((len(given), *found.shape[1:]))
    outputs[is_held] = found
    return outputs, middle - start, time.perf_counter() - middle
