"""The default's encoder and net in a loop of your own, on Amazon's Photo or Computers."""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch_geometric.datasets import Amazon

from pyg_node2grids import GridEncoder, GridLoader, GridNet, split_nodes

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('--dataset', default='Photo', choices=['Photo', 'Computers'])
parser.add_argument('--root', default='data')
parser.add_argument('--epochs', type=int, default=50)
args = parser.parse_args()

torch.manual_seed(0)
device = torch.device('cuda' if torch.cuda.is_available() else 'cpu')
dataset = Amazon(args.root, args.dataset)
data = split_nodes(dataset[0], seed=0)

encoder = GridEncoder(k=16).fit(data)
encoded = encoder(data).to(device)
model = GridNet(encoder.channels, hidden_channels=128, out_channels=dataset.num_classes).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.006, weight_decay=0.05)


def batches(mask: str, shuffle: bool = False) -> GridLoader:
    return GridLoader(encoded, 384, shuffle, input_nodes=mask, materialize=False)


def train() -> None:
    model.train()
    for batch in batches('train_mask', shuffle=True):
        optimizer.zero_grad()
        F.cross_entropy(model(batch), batch.y, label_smoothing=0.05).backward()
        optimizer.step()


@torch.no_grad()
def evaluate(mask: str) -> float:
    model.eval()
    hits = [model(batch).argmax(1) == batch.y for batch in batches(mask)]
    return float(torch.cat(hits).float().mean())


best = -1.0
for epoch in range(1, args.epochs + 1):
    train()
    if (accuracy := evaluate('val_mask')) > best:
        best, weights = accuracy, copy.deepcopy(model.state_dict())
    print(f'Epoch {epoch:3d}: validation accuracy {accuracy:.4f}')

model.load_state_dict(weights)
test_score = evaluate('test_mask')
print(f'Test accuracy: {test_score:.4f}')
