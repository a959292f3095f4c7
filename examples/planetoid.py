"""Node2Grids on Cora, CiteSeer or PubMed, with dense grids and PyG's own DataLoader.

It should print a test accuracy of about 0.80 on Cora, 0.66 on CiteSeer and 0.79 on PubMed.
"""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch_geometric.datasets import Planetoid
from torch_geometric.loader import DataLoader

from pyg_node2grids import GridDataset, Node2GridsNet, Node2GridsTransform

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('--dataset', default='Cora', choices=['Cora', 'CiteSeer', 'PubMed'])
parser.add_argument('--root', default='data')
parser.add_argument('--epochs', type=int, default=40)
args = parser.parse_args()

torch.manual_seed(0)
device = torch.device('cuda' if torch.cuda.is_available() else 'cpu')
dataset = Planetoid(args.root, args.dataset, transform=Node2GridsTransform(k=16, theta=0.4))
data = dataset[0]  # data.grid has shape [num_nodes, 16, num_features].

train_loader = DataLoader(GridDataset(data, 'train_mask'), batch_size=32, shuffle=True)
val_loader = DataLoader(GridDataset(data, 'val_mask'), batch_size=256)
test_loader = DataLoader(GridDataset(data, 'test_mask'), batch_size=256)

num_classes = int(data.y.max()) + 1
model = Node2GridsNet(data.num_features, 64, num_classes)
optimizer = torch.optim.Adam(model.to(device).parameters(), lr=0.01, weight_decay=5e-4)


def train() -> None:
    model.train()
    for batch in train_loader:
        batch = batch.to(device)
        optimizer.zero_grad()
        F.cross_entropy(model(batch.grid), batch.y).backward()
        optimizer.step()


@torch.no_grad()
def evaluate(loader: DataLoader) -> float:
    model.eval()
    hits = [model(batch.grid.to(device)).argmax(1).cpu() == batch.y for batch in loader]
    return float(torch.cat(hits).float().mean())


best = -1.0
for epoch in range(1, args.epochs + 1):
    train()
    if (accuracy := evaluate(val_loader)) > best:
        best, weights = accuracy, copy.deepcopy(model.state_dict())
    print(f'Epoch {epoch:3d}: validation accuracy {accuracy:.4f}')

model.load_state_dict(weights)
test_score = evaluate(test_loader)
print(f'Test accuracy: {test_score:.4f}')
