"""The default where it could go wrong: edges that are noise, very few labels, and other seeds.

Seconds are not measured, so several of these can run side by side with their own `--out`.
"""

import copy
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from common import Results, make_parser, print_table, recipes_of
from graphs import TWELVE, load_graph, metric_of, percent
from peers import PEERS, train_peer
from torch_geometric.data import Data
from torch_geometric.utils import index_to_mask

from pyg_node2grids import Node2GridsClassifier

UNEVEN = ('amazon-computers', 'amazon-photo', 'cora', 'citeseer')
SHRINK, LEAST_KEPT = 0.7, 0.15  # Each class keeps this much of the share that the next larger does.


def with_labels(data: Data, per_class: int, generator: torch.Generator) -> Data:
    """The graph with at most so many of its training labels in each class."""
    nodes = data.train_mask.nonzero().view(-1)
    nodes = nodes[torch.randperm(len(nodes), generator=generator)]
    kept = [nodes[data.y[nodes] == label][:per_class] for label in data.y[nodes].unique()]
    return copy.copy(data).update({'train_mask': index_to_mask(torch.cat(kept), data.num_nodes)})


def made_uneven(data: Data, generator: torch.Generator) -> Data:
    """The subgraph in which the small classes have become smaller still."""
    rank = data.y.bincount().argsort(descending=True).argsort()
    share = (SHRINK**rank).clamp(min=LEAST_KEPT)
    is_kept = torch.rand(data.num_nodes, generator=generator) < share[data.y]
    return copy.copy(data).update({'x': data.x.to_dense()}).subgraph(is_kept)


def run(
    args: Any, name: str, case: str, labels: int | None, method: str, seed: int
) -> dict[str, Any]:
    data = load_graph(args.folder, name, 0 if case == 'seeds' else seed)
    generator = torch.Generator().manual_seed(seed)
    if case == 'few labels':
        data = made_uneven(data, generator)
        del data.val_mask
    if labels is not None:
        data = with_labels(data, labels, generator)
    if case == 'noise':
        data.edge_index = torch.randperm(data.num_nodes, generator=generator)[data.edge_index]
    if method == 'no edges':
        data.edge_index = data.edge_index[:, :0]

    metric = metric_of(name, data.y)
    if method == 'MLP':
        proba = train_peer(data, PEERS['MLP'], seed, partial(percent, metric))
    else:
        options = options_of(method) | {'seed': seed, 'device': args.device, 'metric': metric}
        proba = Node2GridsClassifier(progress=False, **options).fit(data).predict_proba(data)
    return {'test': percent(metric, proba[data.test_mask], data.y[data.test_mask])}


def options_of(method: str) -> dict[str, Any]:
    return {'consistency': 0} if method == 'no consistency' else {}


def main() -> None:
    parser = make_parser(__doc__, runs=1)
    parser.add_argument('folder', type=Path, help='the graphs of the suite')
    parser.add_argument('case', choices=['noise', 'few labels', 'seeds'])
    parser.add_argument('--datasets', nargs='+')
    parser.add_argument('--labels', type=int, help='a class; by default all training labels')
    args = parser.parse_args()
    names, methods = {
        'noise': (TWELVE, ['default', 'no edges', 'MLP']),
        'few labels': (UNEVEN, ['default', 'no consistency']),
        'seeds': (['fb100-amherst41'], ['default']),
    }[args.case]
    results, table = Results(args, 'hard_cases'), []
    for name in args.datasets or names:
        table.append([name])
        for method in methods:
            key = {'dataset': name, 'case': args.case, 'labels': args.labels, 'method': method}
            settings = PEERS.get(method) or recipes_of(**options_of(method))
            scores = [
                results.get(run, args, *key.values(), seed, **key, seed=seed, settings=settings)[
                    'test'
                ]
                for seed in range(args.runs)
            ]
            table[-1].append(f'{mean(scores):.1f} ({min(scores):.1f} to {max(scores):.1f})')
    print_table([f'test, {args.runs} seeds', *methods], table)


if __name__ == '__main__':
    main()
