"""The paper's Fig. 4: time, memory and accuracy against full-batch GCN on simulated graphs.

All stop early, the GCN after 20 epochs without a gain on validation. They are
tested on 10,000 nodes.
"""

import statistics
from functools import partial
from typing import Any

from baselines import run_baseline
from common import Results, make_parser, peak_memory, print_times, run_classifier, spread
from torch_geometric.transforms import ToSparseTensor

from pyg_node2grids.datasets import NamedGraph, simulated_graph

PRESETS = ('default', 'default/v1')


def summary(run: Any, runs: int, device: str) -> dict[str, Any]:
    rows: list[dict[str, Any]] = []
    peak = peak_memory(lambda: rows.append(run(0)), device)
    rows += map(run, range(1, runs))
    means = {key: round(statistics.mean(row[key] for row in rows), 1) for key in ('test', 'epochs')}
    return spread([row['seconds'] for row in rows]) | means | {'mb': peak, 'runs': runs}


def compare(args: Any, num_nodes: int) -> dict[str, Any]:
    data = simulated_graph(num_nodes)
    data.test_mask[data.test_mask.nonzero()[10_000:]] = False
    # The compiler's time is reported on its own, by fresh_process.py.
    run_classifier(NamedGraph(data), args.device, 0, {'epochs': 1})

    def ours(preset: str, seed: int) -> dict[str, Any]:
        return run_classifier(NamedGraph(data), args.device, seed, {'preset': preset})

    # PyG advises a sparse `adj_t` for speed and memory. Making it is not counted.
    sparse = ToSparseTensor()(data)  # torch_sparse's if it is installed, else torch's CSR.
    return {
        'adj_t': type(sparse.adj_t).__name__,
        **{preset: summary(partial(ours, preset), args.runs, args.device) for preset in PRESETS},
        'GCN': summary(
            lambda seed: run_baseline(sparse, args.device, seed, 'GCN', False, patience=20),
            args.gcn_runs,
            args.device,
        ),
    }


def main() -> None:
    parser = make_parser(__doc__, runs=3)
    parser.add_argument('--gcn-runs', type=int, default=1, help='one takes minutes at 1M nodes')
    parser.add_argument('--sizes', type=int, nargs='+', default=[100_000, 1_000_000])
    args = parser.parse_args()
    results = Results(args, 'simulated')
    for size in args.sizes:
        print_times(results.get(compare, args, size, nodes=size))


if __name__ == '__main__':
    main()
