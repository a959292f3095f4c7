"""An ordinary full-batch GCN script. Only the line that builds the model differs."""

import argparse

import torch
import torch.nn.functional as F
import torch_geometric.transforms as T
from torch_geometric.datasets import Planetoid
from torch_geometric.nn import GCN

from pyg_node2grids import Node2GridsNet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('--dataset', default='Cora', choices=['Cora', 'CiteSeer', 'PubMed'])
parser.add_argument('--root', default='data')
parser.add_argument('--epochs', type=int, default=200)
parser.add_argument('--gcn', action='store_true', help='train the GCN, to compare')
args = parser.parse_args()

torch.manual_seed(0)
device = torch.device('cuda' if torch.cuda.is_available() else 'cpu')
dataset = Planetoid(args.root, args.dataset, transform=T.NormalizeFeatures())
data = dataset[0].to(device)

if args.gcn:
    model = GCN(dataset.num_features, 16, 2, dataset.num_classes, dropout=0.5, cached=True)
else:
    model = Node2GridsNet(dataset.num_features, 16, dataset.num_classes, cached=True)
optimizer = torch.optim.Adam(model.to(device).parameters(), lr=0.01, weight_decay=5e-4)

best = -1.0
for _ in range(args.epochs):
    model.train()
    optimizer.zero_grad()
    out = model(data.x, data.edge_index)
    F.cross_entropy(out[data.train_mask], data.y[data.train_mask]).backward()
    optimizer.step()

    model.eval()
    with torch.no_grad():
        predicted = model(data.x, data.edge_index).argmax(1)
    if (accuracy := float((predicted == data.y)[data.val_mask].float().mean())) > best:
        best, best_predicted = accuracy, predicted

test_score = float((best_predicted == data.y)[data.test_mask].float().mean())
print(f'Validation accuracy: {best:.4f}, test accuracy: {test_score:.4f}')
