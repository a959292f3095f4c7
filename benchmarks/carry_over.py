"""The default preset on kinds of graph that it was not made on, beside a GCN and an MLP."""

from typing import Any

import torch
from baselines import run_baseline
from common import Results, make_parser, mean_std, print_table, run_classifier
from torch_geometric.data import Data

from pyg_node2grids.datasets import simulated_graph
from pyg_node2grids.datasets._named import Task

KINDS = {
    'plain': {},
    'directed': {},
    'heterophilous': {'homophily': 0.05},
    'edges without signal': {'homophily': 1 / 3},
    'dense': {'avg_degree': 150, 'homophily': 0.45},
    'imbalanced': {'num_nodes': 12_000, 'num_train': 1500},
    '10 features': {'num_features': 10},
    '7,000 features': {'num_features': 7000, 'num_nodes': 2000},
    'mixed units': {},
}
METHODS = ('default', 'GCN', 'MLP')


def make(kind: str, seed: int) -> Data:
    data = simulated_graph(**{'num_nodes': 4000, 'num_features': 50, 'seed': seed} | KINDS[kind])
    torch.manual_seed(seed)
    if kind == 'directed':
        data.edge_index = data.edge_index[:, data.edge_index[0] < data.edge_index[1]]
    elif kind == 'imbalanced':  # The largest class has 87% of the nodes.
        data = data.subgraph(torch.rand(data.num_nodes) < torch.tensor([1, 0.1, 0.05])[data.y])
    elif kind == 'mixed units':
        data.x = (data.x + 10 * torch.randn(50)) * 10 ** (2 * torch.randn(50))
    return data


def run(args: Any, kind: str, method: str, seed: int) -> dict[str, Any]:
    if method == 'default':
        return run_classifier(Task(make(kind, seed)), args.device, seed, {})
    return run_baseline(make(kind, seed), args.device, seed, method, normalize=False)


def main() -> None:
    args = make_parser(__doc__, runs=3).parse_args()
    results = Results(args, 'carry_over')

    def cell(kind: str, method: str) -> str:
        return mean_std(
            results.get(run, args, kind, method, seed, kind=kind, method=method, seed=seed)['test']
            for seed in range(args.runs)
        )

    rows = [[kind, *(cell(kind, method) for method in METHODS)] for kind in KINDS]
    print_table([f'{args.runs} seeds', *METHODS], rows)


if __name__ == '__main__':
    main()
