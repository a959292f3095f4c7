"""Features past 128 MB on the CPU: fitting on mostly zeros, and predicting all nodes or one."""

import copy
from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch
from common import NETS, Results, Row, exactly, make_classifier, make_parser
from graphs import load_graph
from timing import print_times, side_by_side
from torch_geometric.nn import GCN

from pyg_node2grids import NeighborTable, Node2GridsClassifier
from pyg_node2grids.datasets import simulated_graph

NODES = 100_000


def classifier(preset: str, epochs: int) -> Node2GridsClassifier:
    return make_classifier('cpu', **NETS[preset], **exactly(epochs))


def mostly_zeros(args: Namespace, preset: str) -> Row:
    sparse = load_graph(args.folder, 'blogcatalog-attributed', 0)
    dense = copy.copy(sparse).update({'x': sparse.x.to_dense()})
    clf = classifier(preset, epochs=10)
    works = {'dense': lambda: clf.fit(dense), 'sparse': lambda: clf.fit(sparse)}
    return side_by_side(works, args.runs)


@torch.no_grad()
def predict(args: Namespace, preset: str) -> Row:
    data = simulated_graph(args.nodes or NODES)
    gcn = GCN(500, 64, 2, 3).eval()
    clf = classifier(preset, epochs=1).fit(data)
    works = {'predict': lambda: clf.predict(data), 'GCN': lambda: gcn(data.x, data.edge_index)}
    return side_by_side(works, args.runs)


@torch.no_grad()
def predict_one(args: Namespace, preset: str) -> Row:
    """The seconds are for 100 nodes, one at a time."""
    data = simulated_graph(args.nodes or NODES)
    clf = classifier(preset, epochs=1).fit(data)
    table = NeighborTable(data.edge_index, clf.settings['k'], data.num_nodes)
    nodes = [[node] for node in range(100)]
    grids = [clf.transform(data, nodes=node, table=table).grid for node in nodes]
    works = {
        'predict': lambda: [clf.predict(data, node, table=table) for node in nodes],
        'the net alone': lambda: [clf.model(grid) for grid in grids],
    }
    return side_by_side(works, args.runs)


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=5)
    parser.add_argument('folder', type=Path, help='the graphs of the suite')
    parser.add_argument('--presets', nargs='+', default=list(NETS), choices=NETS)
    parser.add_argument('--nodes', type=int, help=f'of the graph to predict (default: {NODES:,})')
    return parser


def main(args: Namespace) -> None:
    results = Results(args, 'large_x')
    for preset in args.presets:
        row = results.get(mostly_zeros, args, preset, work='fit, mostly zeros', preset=preset)
        print_times(row)
        for name, job in {'predict': predict, 'predict one': predict_one}.items():
            print_times(results.get(job, args, preset, work=name, preset=preset, nodes=args.nodes))
