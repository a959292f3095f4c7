"""SIGN and GraphSAGE with sampling, as they train on the stand-in."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from stand_in import CLASSES, FEATURES
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import MLP, GraphSAGE
from torch_geometric.transforms import SIGN


class Work(NamedTuple):
    train: Callable[[], None]
    num_nodes: int  # That one call trains on.


def step(optimizer: torch.optim.Optimizer, logits: Tensor, y: Tensor) -> None:
    optimizer.zero_grad()
    F.cross_entropy(logits, y).backward()
    optimizer.step()


def graph_sage(data: Data, device: str, batch_size: int) -> Work:
    """One full batch a call. `NeighborLoader` needs torch_sparse or pyg-lib."""
    loader = NeighborLoader(data, [15, 10, 5], data.train_mask, batch_size=batch_size, shuffle=True)
    model = GraphSAGE(FEATURES, 256, 3, CLASSES, dropout=0.5).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def batches() -> Iterator[Data]:
        while True:
            yield from (batch for batch in loader if batch.batch_size == batch_size)

    stream = batches()

    def train() -> None:
        batch = next(stream).to(device)
        logits = model(batch.x, batch.edge_index)
        step(optimizer, logits[:batch_size], batch.y[:batch_size])

    return Work(train, batch_size)


def sign(data: Data, device: str, batch_size: int) -> Work:
    """One epoch a call."""
    hops = SIGN(3)(data)
    ids = data.train_mask.nonzero().view(-1)
    x = torch.cat([hops[key][ids] for key in ('x', 'x1', 'x2', 'x3')], dim=1).to(device)
    y = data.y[ids].to(device)
    model = MLP([4 * FEATURES, 256, 256, CLASSES], dropout=0.5, norm=None).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def train() -> None:
        for rows in torch.randperm(len(x), device=device).split(batch_size):
            step(optimizer, model(x[rows]), y[rows])

    return Work(train, len(x))
