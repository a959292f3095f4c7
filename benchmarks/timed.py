"""Tables with times: the default beside a simple rule, boosting on window aggregates, and fastdfs.

The score is the AUC in percent, or for a quantity the mean absolute error. Seconds include all
preparation. FOLDER holds `databases` and `typed`; database_tasks.py and timed_tasks.py define the
tasks.
"""

import json
import subprocess
import tempfile
import time
from argparse import Namespace
from functools import lru_cache
from pathlib import Path
from statistics import mean, stdev

import database_tasks
import numpy as np
import pandas as pd
import timed_tasks
from common import Results, Row, make_parser, print_table, recipes_of
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import mean_absolute_error, roc_auc_score
from timed_default import is_real, ours, warm_up
from timed_forecast import with_forecast
from timed_tasks import TimedTask, ahead, totals_at, window_features

HERE = Path(__file__).parent
METHODS = ['default', 'forecast', 'rule', 'boosting', 'fastdfs']
Outcome = tuple[np.ndarray, float, float | None]  # The outputs, and the seconds to fit and predict.


@lru_cache(1)
def load_task(folder: Path, name: str) -> TimedTask:
    if name in database_tasks.TASKS:
        return database_tasks.TASKS[name](folder)
    return timed_tasks.TASKS[name](folder / 'typed')


def score(task: TimedTask, outputs: np.ndarray, part: str) -> float:
    rows = (task.examples.split == part).to_numpy()
    y, outputs = task.examples.y.to_numpy()[rows], outputs[rows]
    if is_real(task):
        return round(mean_absolute_error(y, outputs), 3)
    classes = np.unique(task.examples.y)
    return round(100 * mean(roc_auc_score(y == c, outputs[:, i]) for i, c in enumerate(classes)), 2)


def simple_rule(task: TimedTask) -> Outcome:
    """The best on validation of: a constant, an anchor's last or mean known label, and for two
    classes how lately or how often it was active."""
    start, examples = time.perf_counter(), task.examples
    y = examples[['y']] if is_real(task) else pd.get_dummies(examples.y, dtype=float)
    usual = y[examples.split == 'train'].agg('median' if is_real(task) else 'mean')
    rules = [y * 0 + usual]
    for key in dict.fromkeys(events.attrs.get('key', 'entity') for events in task.events):
        known = y.assign(
            entity=examples[key], time=examples.time + (task.horizon or pd.Timedelta('60D'))
        )
        known = known[known.time <= max(events.time.max() for events in task.events)]  # If frozen.
        known, asked = known.dropna(subset='entity'), examples.assign(entity=examples[key])
        totals = totals_at(known, asked.entity, asked.time)
        before = totals_at(
            known, asked.entity, totals['last'].fillna(asked.time) - pd.Timedelta('1s')
        )
        for sums in (totals, totals.drop(columns='last') - before.drop(columns='last')):
            rules.append(sums[y.columns].div(sums.n.where(sums.n > 0), axis=0).fillna(usual))
    for events in task.events if y.shape[1] == 2 else ():
        asked = examples.assign(entity=examples[events.attrs.get('key', 'entity')])
        last = totals_at(events, asked.entity, asked.time)['last']
        age = (asked.time - last).dt.total_seconds().fillna(1e12)
        for values in (age, ahead(events, asked, -28).n):
            rules += [np.stack([-values, values], 1), np.stack([values, -values], 1)]
    sign = -1 if is_real(task) else 1
    best = max(map(np.asarray, rules), key=lambda outputs: sign * score(task, outputs, 'val'))
    return best, time.perf_counter() - start, None


def own_columns(task: TimedTask) -> np.ndarray:
    """The entity's numbers and categories, and those of the rows that it links to."""
    table = task.tables[task.entity].reindex(task.examples.entity)
    parts = [table.drop(columns=list(task.links.get(task.entity, ())))]
    parts += [task.tables[p].reindex(table[c]) for c, p in task.links.get(task.entity, {}).items()]
    columns = [column for part in parts for _, column in part.items() if column.dtype.kind != 'M']
    found = [c.astype(float) if c.dtype.kind in 'biuf' else pd.factorize(c)[0] for c in columns]
    return np.column_stack([np.zeros(len(table)), *found])


def boosted(task: TimedTask, seed: int) -> Outcome:
    start = time.perf_counter()
    x, y = window_features(task), task.examples.y.to_numpy()
    x = x if task.horizon is None else np.hstack([x, own_columns(task)])
    train, val = ((task.examples.split == part).to_numpy() for part in ('train', 'val'))
    x = x[:, ~np.isnan(x[train]).all(0)]
    options = {'learning_rate': 0.05, 'max_iter': 1000, 'max_leaf_nodes': 15, 'max_features': 0.5}
    options |= {'early_stopping': True, 'n_iter_no_change': 30, 'random_state': seed}
    if is_real(task):
        trees = HistGradientBoostingRegressor(loss='absolute_error', **options)
    else:
        trees = HistGradientBoostingClassifier(**options)
    trees.fit(x[train], y[train], X_val=x[val], y_val=y[val])
    outputs = trees.predict(x) if is_real(task) else trees.predict_proba(x)
    return outputs, time.perf_counter() - start, None


def with_fastdfs(task: TimedTask, seed: int, python: str, folder: Path) -> Outcome:
    """Each key becomes a row number, and the past labels become a table."""
    tables, links, times = dict(task.tables), dict(task.links), dict(task.time)
    examples = task.examples
    if task.horizon is not None:
        tables['labels'] = examples[['entity', 'y']].assign(known=examples.time + task.horizon)
        links['labels'], times['labels'] = {'entity': task.entity}, 'known'
    for name, table in tables.items():
        table = table.reset_index(drop=True).assign(row_id=range(len(table)))
        for column, parent in links.setdefault(name, {}).items():
            rows = tables[parent].index.get_indexer(table[column])
            table[column] = pd.Series(rows, dtype='Int64').where(rows >= 0)
        table.to_parquet(folder / f'{name}.parquet')
    rows = tables[task.entity].index.get_indexer(examples.entity)
    examples[['time', 'y', 'split']].assign(entity=rows).to_parquet(folder / 'examples.parquet')
    spec = {'links': links, 'time': times, 'entity': task.entity, 'is_real': is_real(task)}
    (folder / 'task.json').write_text(json.dumps(spec | {'seed': seed}))
    subprocess.run(
        [python, '-P', HERE / 'peers' / 'dfs.py', folder], check=True, capture_output=True
    )
    found = np.load(folder / 'outputs.npz')
    return found['outputs'], float(found['seconds']), None


def run(args: Namespace, name: str, method: str, seed: int) -> Row:
    task = load_task(args.folder, name)
    with tempfile.TemporaryDirectory() as folder:
        outputs, seconds, predicting = {
            'default': lambda: ours(task, seed, device=args.device),
            'forecast': lambda: with_forecast(task, seed, database_tasks.FORECASTS[name]),
            'rule': lambda: simple_rule(task),
            'boosting': lambda: boosted(task, seed),
            'fastdfs': lambda: with_fastdfs(task, seed, args.fastdfs, Path(folder)),
        }[method]()
    row = {part: score(task, outputs, part) for part in ('val', 'test')}
    return row | {'seconds': round(seconds, 2), 'predict': predicting and round(predicting, 3)}


def cell(rows: list[Row]) -> str:
    scores = [row['test'] for row in rows]
    digits = 2 if mean(scores) < 20 else 1
    spread = f' ± {stdev(scores):.{digits}f}' if len(scores) > 1 else ''
    seconds = f'{mean(row["seconds"] for row in rows):.1f}'
    if rows[0]['predict'] is not None:
        seconds += f' + {mean(row["predict"] for row in rows):.2f}'
    return f'{mean(scores):.{digits}f}{spread}, {seconds} s'


def main() -> None:
    parser = make_parser(__doc__, runs=5, datasets=[*database_tasks.TASKS, *timed_tasks.TASKS])
    parser.add_argument('folder', type=Path)
    parser.add_argument('--methods', nargs='+', default=METHODS, choices=METHODS)
    parser.add_argument('--fastdfs', help='the Python of an environment with fastdfs and LightGBM')
    args = parser.parse_args()
    methods = [method for method in args.methods if getattr(args, method, True)]
    warm_up(load_task(args.folder, args.datasets[0]), device=args.device)
    results, table = Results(args, 'timed'), []
    for name in args.datasets:
        cells = []
        for method in methods:
            key = {'dataset': name, 'method': method}
            if method == 'forecast' and name not in database_tasks.FORECASTS:
                cells.append('')
                continue
            is_ours = method in ('default', 'forecast')
            key['settings'], runs = (recipes_of(), args.runs) if is_ours else (None, 1)
            cells.append(cell(results.repeat(run, args, name, method, runs=runs, **key)))
        table.append([name, *cells])
    print_table(['test', *methods], table)


if __name__ == '__main__':
    main()
