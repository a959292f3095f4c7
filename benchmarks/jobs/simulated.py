"""The paper's Fig. 4: time, memory and accuracy against full-batch GCN on simulated graphs.

All stop early, the GCN after 20 epochs without a gain on validation. They are
tested on 10,000 nodes.
"""

import statistics
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial

from common import NETS, Results, Row, exactly, make_parser, run_classifier
from peers.pyg import run_baseline
from timing import peak_memory, print_times, spread
from torch_geometric.transforms import ToSparseTensor

from pyg_node2grids.datasets import NamedGraph, simulated_graph


def summary(run: Callable[[int], Row], runs: int, device: str) -> Row:
    rows: list[Row] = []
    peak = peak_memory(lambda: rows.append(run(0)), device)
    rows += map(run, range(1, runs))
    means = {key: round(statistics.mean(row[key] for row in rows), 1) for key in ('test', 'epochs')}
    return spread([row['seconds'] for row in rows]) | means | {'mb': peak, 'runs': runs}


def compare(args: Namespace, num_nodes: int) -> Row:
    data = simulated_graph(num_nodes)
    data.test_mask[data.test_mask.nonzero()[10_000:]] = False
    ours = partial(run_classifier, NamedGraph(data), args.device)
    ours(0, exactly(1))  # The compiler's time is reported on its own, by `speed.py fresh_process`.

    # PyG advises a sparse `adj_t` for speed and memory. Making it is not counted.
    sparse = ToSparseTensor()(data)  # torch_sparse's if it is installed, else torch's CSR.
    gcn = partial(run_baseline, sparse, args.device, name='GCN', normalize=False, patience=20)

    row: Row = {'adj_t': type(sparse.adj_t).__name__}
    for name, settings in NETS.items():
        row[name] = summary(partial(ours, settings=settings), args.runs, args.device)
    row['GCN'] = summary(gcn, args.gcn_runs, args.device)
    return row


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=3)
    parser.add_argument('--gcn-runs', type=int, default=1, help='one takes minutes at 1M nodes')
    parser.add_argument('--sizes', type=int, nargs='+', default=[100_000, 1_000_000])
    return parser


def main(args: Namespace) -> None:
    results = Results(args, 'simulated')
    for size in args.sizes:
        print_times(results.get(compare, args, size, nodes=size))
