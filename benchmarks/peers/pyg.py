"""PyG's own models under the classifier's protocol: the epoch is chosen on validation."""

import copy
import time
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.transforms as T
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn import GAT, GCN, MLP

BASELINES = ('GCN', 'GAT', 'SIGN', 'MLP')


def run_baseline(
    data: Data,
    device: str,
    seed: int,
    name: str,
    normalize: bool = True,
    patience: int | None = None,
) -> dict[str, Any]:
    """Trains full-batch for 200 epochs, with the sizes and rates of PyG's examples."""
    torch.manual_seed(seed)
    start = time.perf_counter()
    data = copy.copy(data).to(device)
    data = T.NormalizeFeatures()(data) if normalize else data
    x, y, classes, lr = data.x, data.y, int(data.y.max()) + 1, 0.01
    graph = data.adj_t if 'adj_t' in data else data.edge_index
    if name == 'GCN':
        model = GCN(x.size(1), 16, 2, classes, dropout=0.5, cached=True)
    elif name == 'GAT':
        model, lr = GAT(x.size(1), 64, 2, classes, heads=8, dropout=0.6, act='elu'), 0.005
    else:
        if name == 'SIGN':
            hops = T.SIGN(2)(data)
            x = torch.cat([x, hops.x1, hops.x2], dim=1)
        model = MLP([x.size(1), 64, classes], dropout=0.5, norm=None)
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr, weight_decay=5e-4)

    def logits(mask: Tensor) -> Tensor:
        return model(x[mask]) if isinstance(model, MLP) else model(x, graph)[mask]

    @torch.no_grad()
    def accuracy(mask: Tensor) -> float:
        model.eval()
        return round(100 * float((logits(mask).argmax(1) == y[mask]).double().mean()), 2)

    best, best_epoch, weights = -1.0, 0, {}
    for epoch in range(1, 201):
        model.train()
        optimizer.zero_grad()
        F.cross_entropy(logits(data.train_mask), y[data.train_mask]).backward()
        optimizer.step()
        if (score := accuracy(data.val_mask)) > best:
            best, best_epoch, weights = score, epoch, copy.deepcopy(model.state_dict())
        if epoch - best_epoch == patience:
            break
    model.load_state_dict(weights)
    seconds = round(time.perf_counter() - start, 3)
    return {'val': best, 'test': accuracy(data.test_mask), 'epochs': epoch, 'seconds': seconds}
