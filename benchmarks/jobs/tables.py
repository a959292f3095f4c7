"""Graphs of numeric columns as tables: clean, and with what real tables have. Beside boosting.

Seconds are not measured. graphs.py describes the files.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
from common import Results, Row, make_parser, print_table, recipes_of
from graphs import MASKS, fit_predict, load_graph, metric_of, val_and_test
from peers.boosting import boosted
from torch_geometric.data import Data

from pyg_node2grids import from_pandas

DATASETS = ('us-county-2016', 'anomaly-reddit', 'house_rebuilt')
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
    nodes = pd.DataFrame(data.x.to_dense().double().numpy())
    nodes = changed(nodes, case, np.random.default_rng(seed))
    edges = pd.DataFrame(data.edge_index.t().numpy(), columns=['source', 'target'])
    graph = from_pandas(nodes.assign(y=data.y.numpy()), edges, y='y')
    return graph.update({key: data[key] for key in MASKS})


def run(args: Namespace, name: str, case: str, split: int) -> Row:
    data = load_graph(args.folder, name, split)
    metric = metric_of(name, data.y)
    if case == BOOSTING:
        outputs = boosted(data, split)
    else:
        outputs = fit_predict(as_table(data, case, split), args.device, split, metric)
    return val_and_test(metric, outputs, data)


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=3, datasets=DATASETS)
    parser.add_argument('folder', type=Path, help='the graphs of the suite')
    return parser


def main(args: Namespace) -> None:
    results = Results(args, 'tables')
    table = []
    for name in args.datasets:
        means = []
        for case in (*CASES, BOOSTING):
            key = {'dataset': name, 'case': case, 'settings': case != BOOSTING and recipes_of()}
            rows = results.repeat(run, args, name, case, runs=args.runs, by='split', **key)
            means.append(mean(row['test'] for row in rows))
        table.append([name, *(f'{value:.1f}' for value in means)])
    print_table([f'test, {args.runs} splits', *CASES, BOOSTING], table)
