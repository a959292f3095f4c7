"""Graphs of numeric columns as tables: clean, and with what real tables have. Beside boosting.

Seconds are not measured. graphs.py describes the files.
"""

from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import pandas as pd
from boosting import boosted
from common import Results, make_parser, print_table, recipes_of
from graphs import MASKS, load_graph, metric_of, percent
from torch_geometric.data import Data

from pyg_node2grids import Node2GridsClassifier, Node2GridsRegressor, from_pandas

CASES = ('clean', 'exponentiated', 'rescaled', 'wild values', 'noise categories')
BOOSTING = 'boosting, clean'


def changed(nodes: pd.DataFrame, case: str, rng: np.random.Generator) -> pd.DataFrame:
    standard = (nodes - nodes.mean()) / nodes.std()
    if case == 'exponentiated':  # The limit keeps values within float32.
        return np.exp(2 * standard.clip(-20, 20))
    if case == 'rescaled':
        return (standard + 100) * 10 ** rng.uniform(-4, 6, nodes.shape[1])
    if case == 'wild values':  # One cell in a hundred.
        return nodes.mask(rng.random(nodes.shape) < 0.01, 1e6 * nodes.std(), axis=1)
    if case == 'noise categories':
        noise = {f'noise {i}': rng.choice(list('abcdefghijkl'), len(nodes)) for i in range(8)}
        return nodes.assign(**noise)
    return nodes


def as_table(data: Data, case: str, seed: int) -> Data:
    nodes = changed(
        pd.DataFrame(data.x.to_dense().double().numpy()), case, np.random.default_rng(seed)
    )
    edges = pd.DataFrame(data.edge_index.t().numpy(), columns=['source', 'target'])
    graph = from_pandas(nodes.assign(y=data.y.numpy()), edges, y='y')
    return graph.update({key: data[key] for key in MASKS})


def run(args: Any, name: str, case: str, split: int) -> dict[str, Any]:
    data = load_graph(args.folder, name, split)
    metric = metric_of(name, data.y)
    if case == BOOSTING:
        outputs = boosted(data, split)
    else:
        graph = as_table(data, case, split)
        kind = Node2GridsRegressor if metric == 'r2' else Node2GridsClassifier
        model = kind(seed=split, device=args.device, progress=False, metric=metric).fit(graph)
        outputs = model.predict(graph) if metric == 'r2' else model.predict_proba(graph)
    masks = {'val': data.val_mask, 'test': data.test_mask}
    return {key: percent(metric, outputs[mask], data.y[mask]) for key, mask in masks.items()}


def main() -> None:
    parser = make_parser(
        __doc__, runs=3, datasets=['us-county-2016', 'anomaly-reddit', 'house_rebuilt']
    )
    parser.add_argument('folder', type=Path)
    args = parser.parse_args()
    results, table = Results(args, 'tables'), []
    for name in args.datasets:
        table.append([name])
        for case in (*CASES, BOOSTING):
            key = {'dataset': name, 'case': case, 'settings': case != BOOSTING and recipes_of()}
            rows = [results.get(run, args, name, case, s, **key, split=s) for s in range(args.runs)]
            table[-1].append(f'{mean(row["test"] for row in rows):.1f}')
    print_table([f'test, {args.runs} splits', *CASES, BOOSTING], table)


if __name__ == '__main__':
    main()
