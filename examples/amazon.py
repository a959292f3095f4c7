"""Node2Grids on Amazon Photo, Amazon Computers, or ogbn-products (the paper's Amazon2M).

Only the neighbour table is stored, and the loader builds the grids of each batch.
It should print a test accuracy of about 0.93 on Photo and 0.85 on Computers. It has not been run
on the real ogbn-products.
"""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch_geometric.datasets import Amazon
from torch_geometric.transforms import RandomNodeSplit

from pyg_node2grids import GridLoader, Node2GridsNet, Node2GridsTransform
from pyg_node2grids.datasets import load_products

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('--dataset', default='Photo', choices=['Photo', 'Computers', 'products'])
parser.add_argument('--split', default='official', choices=['official', 'paper'], help='products')
parser.add_argument('--root', default='data')
parser.add_argument('--epochs', type=int, default=20)
args = parser.parse_args()

torch.manual_seed(0)
device = torch.device('cuda' if torch.cuda.is_available() else 'cpu')
if args.dataset == 'products':
    data, batch_size = load_products(args.root, args.split, download=True), 4096
else:
    split = RandomNodeSplit(num_val=0.1, num_test=0.8)
    data, batch_size = Amazon(args.root, args.dataset, transform=split)[0], 64
    data.x = F.normalize(data.x)  # Long and short reviews should weigh the same.

transform = Node2GridsTransform(k=16, theta=0.5, materialize=False)
train_data = data = transform(data)
if args.dataset == 'products' and args.split == 'paper':
    train_data = transform(data.subgraph(data.train_mask))  # Inductive: no other node is seen.
train_loader = GridLoader(train_data, batch_size, shuffle=True, input_nodes='train_mask')

model = Node2GridsNet(data.num_features, 200, int(data.y.max()) + 1, conv_dropout=0.2)
optimizer = torch.optim.NAdam(model.to(device).parameters(), lr=0.003, weight_decay=1e-6)


@torch.no_grad()
def evaluate(mask: str) -> float:
    model.eval()
    loader = GridLoader(data, 512, input_nodes=mask)
    hits = [model(batch.grid.to(device)).argmax(1).cpu() == batch.y for batch in loader]
    return float(torch.cat(hits).float().mean())


best = -1.0
for epoch in range(1, args.epochs + 1):
    model.train()
    for batch in train_loader:
        batch = batch.to(device)
        optimizer.zero_grad()
        (F.cross_entropy(model(batch), batch.y) + 1e-6 * model.attention_penalty()).backward()
        optimizer.step()
    if (accuracy := evaluate('val_mask')) > best:
        best, weights = accuracy, copy.deepcopy(model.state_dict())
    print(f'Epoch {epoch:3d}: validation accuracy {accuracy:.4f}')

model.load_state_dict(weights)
test_score = evaluate('test_mask')
print(f'Test accuracy: {test_score:.4f}')
