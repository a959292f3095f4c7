"""The default where it could go wrong: edges that are noise, very few labels, and other seeds.

Seconds are not measured, so several of these can run side by side with their own `--out`.
"""

import copy
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from common import Results, Row, make_parser, print_table, recipes_of
from graphs import TWELVE, fit_predict, load_graph, metric_of, percent
from peers.full_batch import PEERS, train_peer
from torch_geometric.data import Data
from torch_geometric.utils import index_to_mask

UNEVEN = ('amazon-computers', 'amazon-photo', 'cora', 'citeseer')
SHRINK, LEAST_KEPT = 0.7, 0.15  # Each class keeps this much of the share that the next larger does.
CASES = {  # The graphs and the methods of each.
    'noise': (TWELVE, ['default', 'no edges', 'MLP']),
    'few labels': (UNEVEN, ['default', 'no consistency']),
    'seeds': (['fb100-amherst41'], ['default']),
}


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


def run(args: Namespace, name: str, method: str, seed: int) -> Row:
    data = load_graph(args.folder, name, 0 if args.case == 'seeds' else seed)
    generator = torch.Generator().manual_seed(seed)
    if args.case == 'few labels':
        data = made_uneven(data, generator)
        del data.val_mask
    if args.labels is not None:
        data = with_labels(data, args.labels, generator)
    if args.case == 'noise':
        data.edge_index = torch.randperm(data.num_nodes, generator=generator)[data.edge_index]
    if method == 'no edges':
        data.edge_index = data.edge_index[:, :0]

    metric = metric_of(name, data.y)
    if method == 'MLP':
        proba = train_peer(data, PEERS['MLP'], seed, partial(percent, metric))
    else:
        proba = fit_predict(data, args.device, seed, metric, **options_of(method))
    return {'test': percent(metric, proba[data.test_mask], data.y[data.test_mask])}


def options_of(method: str) -> dict[str, Any]:
    return {'consistency': 0} if method == 'no consistency' else {}


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=1)
    parser.add_argument('folder', type=Path, help='the graphs of the suite')
    parser.add_argument('case', choices=CASES)
    parser.add_argument('--datasets', nargs='+')
    parser.add_argument('--labels', type=int, help='a class; by default all training labels')
    return parser


def main(args: Namespace) -> None:
    names, methods = CASES[args.case]
    results = Results(args, 'hard_cases')
    table = []
    for name in args.datasets or names:
        cells = []
        for method in methods:
            key = {'dataset': name, 'case': args.case, 'labels': args.labels, 'method': method}
            key['settings'] = PEERS.get(method) or recipes_of(**options_of(method))
            rows = results.repeat(run, args, name, method, runs=args.runs, **key)
            scores = [row['test'] for row in rows]
            cells.append(f'{mean(scores):.1f} ({min(scores):.1f} to {max(scores):.1f})')
        table.append([name, *cells])
    print_table([f'test, {args.runs} seeds', *methods], table)
