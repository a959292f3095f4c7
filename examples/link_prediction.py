"""Link prediction with `Node2GridsNet` as the encoder, beside PyG's GCN auto-encoder."""

import argparse
import copy
import statistics

import torch
import torch.nn.functional as F
import torch_geometric.transforms as T
from torch import Tensor
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid
from torch_geometric.nn import GAE, GCN
from torch_geometric.utils import to_undirected

from pyg_node2grids import Node2GridsNet, Node2GridsTransform

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('--dataset', default='Cora', choices=['Cora', 'CiteSeer', 'PubMed'])
parser.add_argument('--root', default='data')
parser.add_argument('--epochs', type=int, default=200)
parser.add_argument('--runs', type=int, default=1, help='each has a split of its own')
args = parser.parse_args()

device = torch.device('cuda' if torch.cuda.is_available() else 'cpu')
graph = Planetoid(args.root, args.dataset)[0].to(device)
graph.x = F.normalize(graph.x).to_sparse_csr()
transform = Node2GridsTransform(k=8, theta=0.4, materialize=False, fill='center')


def supervision(train: Data) -> tuple[Data, Tensor]:
    """Splits the training edges anew: grids from some, and the others to predict.

    An edge that made its own ends' slots would be learned by sight, which no test edge allows.
    """
    edges = train.pos_edge_label_index
    is_supervised = torch.rand(edges.size(1), device=device) < 0.3
    known = to_undirected(edges[:, ~is_supervised], num_nodes=train.num_nodes)
    return transform(Data(x=train.x, edge_index=known)), edges[:, is_supervised]


def run(name: str, train: Data, val: Data, test: Data) -> tuple[float, float]:
    if name == 'GCN':
        encoder = GCN(graph.num_features, 32, 2, 16)  # The sizes of PyG's example.
    else:
        options = {'k': 8, 'kernel_size': 1, 'share_slots': True, 'act': None, 'dropout': 0.3}
        encoder = Node2GridsNet(graph.num_features, 256, 64, conv_channels=128, **options)
    model = GAE(encoder).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01 if name == 'GCN' else 0.003)
    # Both score on the training edges alone.
    inputs = (train.x, train.edge_index) if name == 'GCN' else (transform(train),)

    @torch.no_grad()
    def auc(part: Data) -> float:
        z = model.eval().encode(*inputs)
        return model.test(z, part.pos_edge_label_index, part.neg_edge_label_index)[0]

    best, weights = 0.0, {}
    for _ in range(args.epochs):
        if name == 'GCN':
            z, edges = model.train().encode(*inputs), train.pos_edge_label_index
        else:
            grids, edges = supervision(train)
            z = model.train().encode(grids)
        optimizer.zero_grad()
        model.recon_loss(z, edges).backward()
        optimizer.step()
        if (score := auc(val)) > best:
            best, weights = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(weights)
    return best, auc(test)


scores: dict[str, list[tuple[float, float]]] = {'Node2Grids': [], 'GCN': []}
for seed in range(args.runs):
    seed_everything(seed)  # PyG draws negative edges with Python's generator.
    split = T.RandomLinkSplit(0.05, 0.1, is_undirected=True, split_labels=True)
    train, val, test = split(graph)
    for name, found in scores.items():
        found.append(run(name, train, val, test))

for name, found in scores.items():
    val_auc, test_auc = map(statistics.mean, zip(*found, strict=True))
    print(f'{name}: validation AUC {val_auc:.4f}, test AUC {test_auc:.4f}')
test_score = statistics.mean(test_auc for _, test_auc in scores['Node2Grids'])
