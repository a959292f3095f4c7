"""Inductive, multi-label Node2Grids on PPI: node batches drawn from twenty graphs.

It should print a test micro-F1 of about 0.94, as it does on the rebuilt PPI of docs/results.md.
"""

import argparse
import copy
import os.path as osp

import torch
import torch.nn.functional as F
from torch_geometric.datasets import PPI
from torch_geometric.loader import DataLoader

from pyg_node2grids import GridLoader, Node2GridsNet, Node2GridsTransform

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('--root', default='data')
parser.add_argument('--epochs', type=int, default=20)
args = parser.parse_args()

torch.manual_seed(0)
device = torch.device('cuda' if torch.cuda.is_available() else 'cpu')
transform = Node2GridsTransform(k=8, theta=0.4, materialize=False)
train_set, val_set, test_set = (
    PPI(osp.join(args.root, 'PPI'), split, transform) for split in ('train', 'val', 'test')
)
train_loader = GridLoader(train_set, batch_size=512, shuffle=True)

model = Node2GridsNet(50, 1024, 121, k=8, kernel_size=1, act='relu', dropout=0, batch_norm=True)
optimizer = torch.optim.Adam(model.to(device).parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, args.epochs * len(train_loader))


@torch.no_grad()
def micro_f1(dataset: PPI) -> float:
    model.eval()
    hits = total = 0.0
    for batch in DataLoader(dataset, batch_size=2):  # Batches of whole graphs work too.
        predicted = model(batch.to(device)) > 0
        hits += float((predicted * batch.y).sum())
        total += float(predicted.sum() + batch.y.sum())
    return 2 * hits / total


best = -1.0
for epoch in range(1, args.epochs + 1):
    model.train()
    for batch in train_loader:
        batch = batch.to(device)
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(batch), batch.y).backward()
        optimizer.step()
        schedule.step()
    if (f1 := micro_f1(val_set)) > best:
        best, weights = f1, copy.deepcopy(model.state_dict())
    print(f'Epoch {epoch:3d}: validation micro-F1 {f1:.4f}')

model.load_state_dict(weights)
test_score = micro_f1(test_set)
print(f'Test micro-F1: {test_score:.4f}')
