"""Features past 128 MB on the CPU: mostly zeros but stored dense, and dense through and through."""

import copy
from pathlib import Path
from typing import Any

import torch
from common import Results, make_parser, print_times, side_by_side
from graphs import load_graph
from torch_geometric.nn import GCN

from pyg_node2grids import Node2GridsClassifier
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


def main() -> None:
    parser = make_parser(__doc__, runs=7)
    parser.add_argument('folder', type=Path, help='the graphs of the suite')
    parser.add_argument('--presets', nargs='+', default=['default/v1', 'default/v2', 'default'])
    args = parser.parse_args()
    results = Results(args, 'large_x')
    for preset in args.presets:
        for name, job in {'fit, mostly zeros': mostly_zeros, 'predict': predict}.items():
            print_times(results.get(job, args, preset, work=name, preset=preset))


if __name__ == '__main__':
    main()
