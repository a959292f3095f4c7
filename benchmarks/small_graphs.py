"""Batching, inference and `fit`, each beside the plain way to do it."""

from typing import Any

import torch
import torch.nn.functional as F
from baselines import run_baseline
from common import PLANETOID, Results, load, make_parser, print_times, side_by_side
from stand_in import stand_in
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from pyg_node2grids import GridDataset, Node2GridsClassifier, Node2GridsNet, Node2GridsTransform
from pyg_node2grids.datasets import simulated_graph


class OneByOne(torch.utils.data.Dataset):
    """The usual data set, which leaves batching to the loader."""

    def __init__(self, grid: torch.Tensor, y: torch.Tensor) -> None:
        self.grid, self.y = grid, y

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, i: int) -> Data:
        return Data(grid=self.grid[i][None], y=self.y[i][None], n_id=torch.tensor([i]), num_nodes=1)


def batching(args: Any) -> dict[str, Any]:
    data = stand_in(0.01)
    dense, table = (Node2GridsTransform(materialize=m)(data) for m in (True, False))
    datasets = {
        'GridDataset, dense': GridDataset(dense),
        'GridDataset, table': GridDataset(table),
        'one Data a node': OneByOne(dense.grid, data.y),
        'one Data a node, built beforehand': list(OneByOne(dense.grid, data.y)),
    }
    works = {
        name: lambda dataset=dataset: sum(1 for _ in DataLoader(dataset, 1024, shuffle=True))
        for name, dataset in datasets.items()
    }
    return side_by_side(works, args.runs) | {'nodes': data.num_nodes}


@torch.no_grad()
def inference(args: Any) -> dict[str, Any]:
    data = load('cora', args.root).data
    model, table = Node2GridsNet(1433, 64, 7).eval(), Node2GridsTransform(materialize=False)(data)
    sparse = table.clone().apply(torch.Tensor.to_sparse_csr, 'x')
    grid = Node2GridsTransform()(data).grid
    channels_first = grid.transpose(1, 2).contiguous()

    def plain() -> torch.Tensor:
        h = model.act(F.conv1d(channels_first, model.conv.weight, model.conv.bias))
        h = (h * (1 + model.attention.mean(0))).transpose(1, 2).flatten(1)
        return model.lin2(model.lin1(h).relu())

    torch.testing.assert_close(model(table), plain())
    works = {
        'table': lambda: model(table),
        'table, sparse x': lambda: model(sparse),
        'the net on dense grids': lambda: model(grid),
        'Conv1d on dense grids': plain,
    }
    return side_by_side(works, 4 * args.runs)


def with_many_labels(num_nodes: int) -> Data:
    return simulated_graph(num_nodes, num_train=round(0.6 * num_nodes))


def fit(args: Any, name: str) -> dict[str, Any]:
    """`name` is that of a citation graph, or a number of nodes."""
    is_simulated = name.isdigit()
    data = with_many_labels(int(name)) if is_simulated else load(name, args.root).data
    seeds = iter(range(100))

    def ours() -> None:
        Node2GridsClassifier(seed=next(seeds), device='cpu', progress=False).fit(data)

    works = {
        'default': ours,
        'GCN, 200 epochs': lambda: run_baseline(data, 'cpu', 0, 'GCN', not is_simulated),
    }
    return side_by_side(works, args.runs)


def main() -> None:
    args = make_parser(__doc__, runs=3, datasets=[*PLANETOID, '200', '600', '2000']).parse_args()
    results = Results(args, 'small_graphs')
    print_times(results.get(batching, args, work='batching'))
    print_times(results.get(inference, args, work='inference'))
    for name in args.datasets:
        print_times(results.get(fit, args, name, work=f'fit {name}'))


if __name__ == '__main__':
    main()
