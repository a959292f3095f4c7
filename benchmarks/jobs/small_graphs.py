"""Batching, inference, a full-batch step and `fit`, each beside the plain way to do it."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable

import torch
import torch.nn.functional as F
from common import PLANETOID, Results, Row, load, make_classifier, make_parser
from peers.pyg import run_baseline
from stand_in import stand_in
from timing import print_times, side_by_side
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import models

from pyg_node2grids import GridDataset, Node2GridsNet, Node2GridsTransform
from pyg_node2grids.datasets import simulated_graph

GCN = 'GCN, 200 epochs'


class OneByOne(torch.utils.data.Dataset):
    """The usual data set, which leaves batching to the loader."""

    def __init__(self, grid: torch.Tensor, y: torch.Tensor) -> None:
        self.grid, self.y = grid, y

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, i: int) -> Data:
        return Data(grid=self.grid[i][None], y=self.y[i][None], n_id=torch.tensor([i]), num_nodes=1)


def batching(args: Namespace) -> Row:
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
def inference(args: Namespace) -> Row:
    data = load('cora', args.root).data
    model, table = Node2GridsNet(1433, 64, 7).eval(), Node2GridsTransform(materialize=False)(data)
    sparse = table.clone().apply(torch.Tensor.to_sparse_csr, 'x')
    grid = Node2GridsTransform()(data).grid
    channels_first = grid.transpose(1, 2).contiguous()

    def plain() -> torch.Tensor:
        h = model.act(F.conv1d(channels_first, model.conv.weight, model.conv.bias))
        h = (h * (1 + model.attention.mean(0))).transpose(1, 2).flatten(1) / h.size(2)
        return model.lin2(model.lin1(h).relu())

    torch.testing.assert_close(model(table), plain())
    works = {
        'table': lambda: model(table),
        'table, sparse x': lambda: model(sparse),
        'the net on dense grids': lambda: model(grid),
        'Conv1d on dense grids': plain,
    }
    return side_by_side(works, 4 * args.runs)


def full_batch_step(args: Namespace) -> Row:
    """Times forward, backward and Adam for `model(x, edge_index)` on all of Cora, on one thread."""
    data = load('cora', args.root).data

    def step_of(model: torch.nn.Module) -> Callable[[], None]:
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)

        def step() -> None:
            optimizer.zero_grad()
            logits = model(data.x, data.edge_index)
            F.cross_entropy(logits[data.train_mask], data.y[data.train_mask]).backward()
            optimizer.step()

        return step

    torch.manual_seed(0)
    works = {
        'GCN, 16 channels': step_of(models.GCN(1433, 16, 2, 7)),
        'Node2GridsNet': step_of(Node2GridsNet(1433, 16, 7)),
        'Node2GridsNet, cached': step_of(Node2GridsNet(1433, 16, 7, cached=True)),
    }
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return side_by_side(works, 20 * args.runs) | {'threads': 1}
    finally:
        torch.set_num_threads(threads)


def small_graph(name: str, root: str) -> Data:
    """`name` is that of a citation graph, or a number of nodes."""
    if not name.isdigit():
        return load(name, root).data
    num_nodes = int(name)
    return simulated_graph(num_nodes, num_train=round(0.6 * num_nodes))


def fit_gcn(data: Data, name: str) -> None:
    run_baseline(data, 'cpu', 0, 'GCN', normalize=not name.isdigit())


def fit(args: Namespace, name: str) -> Row:
    data = small_graph(name, args.root)
    seeds = iter(range(100))
    works = {
        'default': lambda: make_classifier('cpu', next(seeds)).fit(data),
        GCN: lambda: fit_gcn(data, name),
    }
    return side_by_side(works, args.runs)


def arguments() -> ArgumentParser:
    return make_parser(__doc__, runs=3, datasets=[*PLANETOID, '200', '600', '2000'])


def main(args: Namespace) -> None:
    results = Results(args, 'small_graphs')
    print_times(results.get(batching, args, work='batching'))
    print_times(results.get(inference, args, work='inference'))
    print_times(results.get(full_batch_step, args, work='full-batch step'))
    for name in args.datasets:
        print_times(results.get(fit, args, name, work=f'fit {name}'))
