"""Tables with times: the default beside gradient boosting on features written for each task.

The score is the AUC in percent, or for a position the mean absolute error. Seconds include all
preparation; pass `--untimed` if anything else runs. timed_tasks.py defines the tasks.
"""

import time
import warnings
from functools import lru_cache
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import numpy as np
import torch
from common import Results, make_parser, print_table, recipes_of
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import mean_absolute_error, roc_auc_score
from timed_tasks import TASKS, TimedTask, window_features
from torch_geometric.data import HeteroData

from pyg_node2grids import Node2GridsClassifier, Node2GridsRegressor, from_tables

METHODS = ['default', 'boosting']


@lru_cache(1)
def load_task(folder: Path, name: str) -> TimedTask:
    return TASKS[name](folder)


def as_graph(task: TimedTask) -> HeteroData:
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', '.*like ids')  # Names, which are rightly left out.
        data = from_tables(
            task.tables | {'examples': task.examples.drop(columns='split')},
            task.links | {'examples': {'entity': task.entity}},
            y=('examples', 'y'),
            time=task.time | {'examples': 'time'},
        )
    for part in ('train', 'val', 'test'):
        data['examples'][f'{part}_mask'] = torch.tensor((task.examples.split == part).to_numpy())
    return data


def is_real(task: TimedTask) -> bool:
    return task.examples.y.nunique() > 2


def ours(task: TimedTask, **options: Any) -> np.ndarray:
    data = as_graph(task)
    if is_real(task):
        regressor = Node2GridsRegressor(loss='absolute_error', progress=False, **options)
        return regressor.fit(data).predict(data).cpu().numpy()
    classifier = Node2GridsClassifier(metric='roc_auc', progress=False, **options)
    return classifier.fit(data).predict_proba(data)[:, 1].cpu().numpy()


def boosted(task: TimedTask, seed: int) -> np.ndarray:
    x, y = window_features(task), task.examples.y.to_numpy()
    train, val = ((task.examples.split == part).to_numpy() for part in ('train', 'val'))
    x = x[:, ~np.isnan(x[train]).all(0)]
    options = {'learning_rate': 0.05, 'max_iter': 1000, 'max_leaf_nodes': 15, 'max_features': 0.5}
    options |= {'early_stopping': True, 'n_iter_no_change': 30, 'random_state': seed}
    if is_real(task):
        trees = HistGradientBoostingRegressor(loss='absolute_error', **options)
    else:
        trees = HistGradientBoostingClassifier(**options)
    trees.fit(x[train], y[train], X_val=x[val], y_val=y[val])
    return trees.predict(x) if is_real(task) else trees.predict_proba(x)[:, 1]


def score(task: TimedTask, outputs: np.ndarray, part: str) -> float:
    rows = (task.examples.split == part).to_numpy()
    y = task.examples.y.to_numpy()[rows]
    if is_real(task):
        return round(mean_absolute_error(y, outputs[rows]), 3)
    return round(100 * roc_auc_score(y, outputs[rows]), 2)


def run(args: Any, name: str, method: str, seed: int) -> dict[str, Any]:
    task = load_task(args.folder, name)
    start = time.perf_counter()
    outputs = (
        boosted(task, seed) if method == 'boosting' else ours(task, seed=seed, device=args.device)
    )
    seconds = None if args.untimed else round(time.perf_counter() - start, 2)
    return {part: score(task, outputs, part) for part in ('val', 'test')} | {'seconds': seconds}


def main() -> None:
    parser = make_parser(__doc__, runs=5, datasets=list(TASKS))
    parser.add_argument('folder', type=Path)
    parser.add_argument('--methods', nargs='+', default=METHODS, choices=METHODS)
    parser.add_argument('--untimed', action='store_true')
    args = parser.parse_args()
    results, table = Results(args, 'timed'), []
    for name in args.datasets:
        cells = []
        for method in args.methods:
            key = {'dataset': name, 'method': method}
            key['settings'] = recipes_of() if method == 'default' else None
            rows = [
                results.get(run, args, name, method, s, **key, seed=s) for s in range(args.runs)
            ]
            scores = [row['test'] for row in rows]
            digits = 2 if 'position' in name else 1
            spread = f' ± {stdev(scores):.{digits}f}' if len(scores) > 1 else ''
            seconds = [row['seconds'] for row in rows if row['seconds'] is not None]
            took = f', {mean(seconds):.1f} s' if seconds else ''
            cells.append(f'{mean(scores):.{digits}f}{spread}{took}')
        table.append([name, *cells])
    print_table(['test', *args.methods], table)


if __name__ == '__main__':
    main()
