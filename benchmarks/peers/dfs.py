"""fastdfs at depth 2, and LightGBM on its features. It needs pandas 2, and so its own environment.

It reads a folder with `task.json` and a Parquet file for each table and for the examples, and
writes `outputs.npz` there.
"""

import json
import sys
import time
from pathlib import Path

import fastdfs
import lightgbm
import numpy as np
import pandas as pd


def features(spec: dict, tables: dict[str, pd.DataFrame], examples: pd.DataFrame) -> pd.DataFrame:
    """Times become ages, and raw keys are dropped."""
    keys = dict.fromkeys(tables, 'row_id')
    links = [(t, c, p, 'row_id') for t, of in spec['links'].items() for c, p in of.items()]
    database = fastdfs.create_rdb(tables, 'task', keys, links, spec['time'])
    asked = examples[['entity', 'time']].copy()
    options = {'max_depth': 2, 'engine': 'dfs2sql', 'include_cutoff_time': True}
    found = fastdfs.compute_dfs_features(
        database, asked, {'entity': f'{spec["entity"]}.row_id'}, 'time', config_overrides=options
    )
    raw = {'entity', 'time', 'row_id', *(column for _, column, _, _ in links)}
    found = found[[name for name in found if name.rpartition('.')[2] not in raw]].copy()
    for name, column in found.items():
        if column.dtype.kind == 'M':
            found[name] = (examples.time - column).dt.total_seconds()
        elif column.dtype.kind not in 'biuf':
            found[name] = column.astype(str).astype('category')
    return found.set_axis(range(found.shape[1]), axis=1)


def main(folder: Path) -> None:
    spec = json.loads((folder / 'task.json').read_text())
    tables = {name: pd.read_parquet(folder / f'{name}.parquet') for name in spec['links']}
    examples = pd.read_parquet(folder / 'examples.parquet')
    start = time.perf_counter()
    x, y = features(spec, tables, examples), examples.y
    train, val = (examples.split == part for part in ('train', 'val'))
    options = {'learning_rate': 0.05, 'n_estimators': 1000, 'num_leaves': 15, 'verbose': -1}
    options |= {'colsample_bytree': 0.5, 'random_state': spec['seed']}
    trees = lightgbm.LGBMClassifier(**options)
    if spec['is_real']:
        trees = lightgbm.LGBMRegressor(objective='l1', **options)
    stopping = lightgbm.early_stopping(30, verbose=False)
    trees.fit(x[train], y[train], eval_set=[(x[val], y[val])], callbacks=[stopping])
    outputs = trees.predict(x) if spec['is_real'] else trees.predict_proba(x)
    np.savez(folder / 'outputs.npz', outputs=outputs, seconds=time.perf_counter() - start)


if __name__ == '__main__':
    main(Path(sys.argv[1]))
