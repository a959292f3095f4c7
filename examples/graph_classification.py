"""Graph classification by pooling the net's embeddings, beside PyG's GIN on the same folds."""

import argparse
import copy
import json
import statistics
from pathlib import Path

import torch
import torch.nn.functional as F
import torch_geometric.transforms as T
from sklearn.model_selection import StratifiedKFold, train_test_split
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.datasets import TUDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GIN, MLP, global_add_pool

from pyg_node2grids import Node2GridsNet, Node2GridsTransform

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('--dataset', default='PROTEINS')
parser.add_argument('--root', default='data')
parser.add_argument('--epochs', type=int, default=100)
parser.add_argument('--folds', type=int, default=10, help='how many of the ten to run')
parser.add_argument('--splits', type=Path, help='the folds of Errica et al. (default: random)')
args = parser.parse_args()

K, WIDTH = 8, 64
device = torch.device('cuda' if torch.cuda.is_available() else 'cpu')
transform = T.Compose([T.LocalDegreeProfile(), Node2GridsTransform(K, 0.5, materialize=False)])
dataset = TUDataset(args.root, args.dataset, transform=transform)
graphs = list(dataset)  # A dataset's `transform` runs on every access.


class Model(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        width = graphs[0].num_features
        if name == 'GIN':
            self.encoder = GIN(width, WIDTH, 4, norm='batch_norm', jk='cat')
        else:
            self.encoder = Node2GridsNet(width, WIDTH, 1, k=K, kernel_size=1, batch_norm=True)
        self.head = MLP([WIDTH, WIDTH, dataset.num_classes], dropout=0.3)

    def forward(self, batch: Batch) -> Tensor:
        if isinstance(self.encoder, GIN):
            h = self.encoder(batch.x, batch.edge_index)
        else:
            h = self.encoder.embed(batch)
        return self.head(global_add_pool(h, batch.batch))


def run(name: str, parts: tuple[list[int], ...]) -> tuple[float, float]:
    train, val, test = ([graphs[i] for i in part] for part in parts)
    model = Model(name).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

    @torch.no_grad()
    def accuracy(part: list) -> float:
        batches = [batch.to(device) for batch in DataLoader(part, 512)]
        return sum(int((model.eval()(b).argmax(1) == b.y).sum()) for b in batches) / len(part)

    best, weights = 0.0, {}
    for _ in range(args.epochs):
        for batch in DataLoader(train, 64, shuffle=True, drop_last=True):
            batch = batch.to(device)
            optimizer.zero_grad()
            F.cross_entropy(model.train()(batch), batch.y).backward()
            optimizer.step()
        if (score := accuracy(val)) > best:
            best, weights = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(weights)
    return best, accuracy(test)


if args.splits:
    folds = [
        (
            fold['model_selection'][0]['train'],
            fold['model_selection'][0]['validation'],
            fold['test'],
        )
        for fold in json.loads(args.splits.read_text())
    ]
else:
    y = [int(graph.y) for graph in graphs]
    outer = StratifiedKFold(10, shuffle=True, random_state=0).split(y, y)
    folds = [(*train_test_split(rest, test_size=0.1, random_state=0), test) for rest, test in outer]

for name in ('GIN', 'Node2Grids'):
    torch.manual_seed(0)
    found = [run(name, fold) for fold in folds[: args.folds]]
    val_score, test_score = map(statistics.mean, zip(*found, strict=True))
    print(f'{name}: validation accuracy {val_score:.4f}, test accuracy {test_score:.4f}')
