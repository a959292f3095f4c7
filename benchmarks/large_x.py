"""Features past 128 MB on the CPU: fitting on mostly zeros, and predicting all nodes or one."""

import copy
from pathlib import Path
from typing import Any

import torch
from common import Results, make_parser, print_times, side_by_side
from graphs import load_graph
from torch_geometric.nn import GCN

from pyg_node2grids import NeighborTable, Node2GridsClassifier
from pyg_node2grids.datasets import simulated_graph


def classifier(preset: str, **options: Any) -> Node2GridsClassifier:
    return Node2GridsClassifier(preset, seed=0, device='cpu', progress=False, **options)


def mostly_zeros(args: Any, preset: str) -> dict[str, Any]:
    sparse = load_graph(args.folder, 'blogcatalog-attributed', 0)
    dense = copy.copy(sparse).update({'x': sparse.x.to_dense()})
    clf = classifier(preset, epochs=10)
    return side_by_side(
        {'dense': lambda: clf.fit(dense), 'sparse': lambda: clf.fit(sparse)}, args.runs
    )


@torch.no_grad()
def predict(args: Any, preset: str) -> dict[str, Any]:
    data, gcn = simulated_graph(), GCN(500, 32, 2, 3).eval()
    clf = classifier(preset, epochs=1).fit(data)
    works = {'predict': lambda: clf.predict(data), 'GCN': lambda: gcn(data.x, data.edge_index)}
    return side_by_side(works, args.runs)


@torch.no_grad()
def predict_one(args: Any, preset: str) -> dict[str, Any]:
    """The seconds are for 100 nodes, one at a time."""
    data = simulated_graph()
    clf = classifier(preset, epochs=1).fit(data)
    table = NeighborTable(data.edge_index, clf.settings['k'], data.num_nodes)
    nodes = [[node] for node in range(100)]
    grids = [clf.transform(data, nodes=node, table=table).grid for node in nodes]
    works = {
        'predict': lambda: [clf.predict(data, node, table=table) for node in nodes],
        'the net alone': lambda: [clf.model(grid) for grid in grids],
    }
    return side_by_side(works, args.runs)


def main() -> None:
    parser = make_parser(__doc__, runs=5)
    parser.add_argument('folder', type=Path, help='the graphs of the suite')
    parser.add_argument('--presets', nargs='+', default=['default', 'default/v1'])
    args = parser.parse_args()
    results = Results(args, 'large_x')
    jobs = {'fit, mostly zeros': mostly_zeros, 'predict': predict, 'predict one': predict_one}
    for preset in args.presets:
        for name, job in jobs.items():
            print_times(results.get(job, args, preset, work=name, preset=preset))


if __name__ == '__main__':
    main()
