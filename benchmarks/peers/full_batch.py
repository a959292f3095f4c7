"""The six ordinary models that the suite compares with, all but SIGN trained full-batch.

They are written out so that none is slower than it need be: sparse features stay sparse, each
sparse matrix is transposed once instead of in every backward pass, and dropout is the package's.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from common import dropout
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.index import index2ptr
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import degree

DEEP = {'steps': 400, 'optimizer': 'AdamW', 'lr': 0.003, 'weight_decay': 0.01, 'x_dropout': 0.2}
PLAIN = {'steps': 400, 'optimizer': 'Adam', 'lr': 0.01, 'weight_decay': 5e-4, 'x_dropout': 0.5}
PEERS: dict[str, dict[str, Any]] = {
    'GCN': PLAIN | {'kind': 'plain', 'layers': 0, 'channels': 64, 'dropout': 0.5},
    'GCN, 3 layers': DEEP | {'kind': 'gcn', 'layers': 3, 'channels': 128, 'dropout': 0.5},
    'SAGE, 2 layers': DEEP | {'kind': 'sage', 'layers': 2, 'channels': 128, 'dropout': 0.5},
    'SAGE, 6 layers': DEEP | {'kind': 'sage', 'layers': 6, 'channels': 64, 'dropout': 0.2},
    'SIGN': DEEP | {'kind': 'sign', 'layers': 1, 'channels': 128, 'dropout': 0.5},
    'MLP': DEEP | {'kind': 'mlp', 'layers': 1, 'channels': 128, 'dropout': 0.5},
}
STEPS_PER_VALIDATION = 10
SIGN_HOPS, SIGN_BATCH = 2, 256


class Matrix:
    """A sparse matrix, and the layout of its transpose."""

    def __init__(self, matrix: Tensor) -> None:
        matrix = matrix.coalesce()
        (row, col), self.values, self.shape = matrix.indices(), matrix.values(), matrix.shape
        self.order = col.argsort(stable=True)
        self.rows = index2ptr(row, self.shape[0]).int(), col.int()
        self.columns = index2ptr(col[self.order], self.shape[1]).int(), row[self.order].int()

    def times(self, dense: Tensor, p: float = 0.0) -> Tensor:
        return Product.apply(self, dropout(self.values, p), dense)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Matrix, values: Tensor, dense: Tensor) -> Tensor:
        ctx.matrix, ctx.values = matrix, values
        return torch.sparse_csr_tensor(*matrix.rows, values, matrix.shape) @ dense.contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        matrix = ctx.matrix
        values = ctx.values.index_select(0, matrix.order)
        transposed = torch.sparse_csr_tensor(*matrix.columns, values, matrix.shape[::-1])
        return None, None, transposed @ grad.contiguous()


def scaled_features(data: Data) -> tuple[Tensor | Matrix, bool]:
    """Rows of length one for a bag of words, else standard columns; and which it was."""
    x = data.x
    if x is None:
        x = degree(data.edge_index[1], data.num_nodes).log1p()[:, None]
    x = x.to_sparse_coo().coalesce()
    density = x.values().count_nonzero() / x.numel()
    if x.size(1) < 32 or density >= 0.5:
        x = x.to_dense()
        return (x - x.mean(0)) / x.std(0).clamp(min=1e-6) / x.size(1) ** 0.5, False
    row = x.indices()[0]
    length = row.bincount(x.values().square()).sqrt().clamp(min=1e-12)
    x = torch.sparse_coo_tensor(x.indices(), x.values() / length[row], x.shape)
    return Matrix(x) if density < 0.05 else x.to_dense(), True


class Peer(nn.Module):
    """A two-layer GCN, or layers with root weights and layer norm, residual if there are many."""

    def __init__(self, data: Data, options: dict[str, Any]) -> None:
        super().__init__()
        self.kind, self.p = options['kind'], options['dropout']
        self.x, is_bag = scaled_features(data)
        self.x_dropout = options['x_dropout'] * is_bag
        n, edges, width = data.num_nodes, data.edge_index, options['channels']
        if self.kind == 'sage':
            weight = 1 / degree(edges[1], n)[edges[1]]
        else:
            edges, weight = gcn_norm(edges, num_nodes=n)
        self.adj = Matrix(torch.sparse_coo_tensor(edges.flip(0), weight, (n, n)))

        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(self.x.shape[1], width)))
        self.bias = nn.Parameter(torch.zeros(width))
        layers = range(options['layers'])
        self.roots = nn.ModuleList(nn.Linear(width, width) for _ in layers)
        self.messages = nn.ModuleList(nn.Linear(width, width) for _ in layers)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in layers)
        self.out = nn.Linear(width, 1 if data.y.is_floating_point() else int(data.y.max()) + 1)

    def forward(self, mask: Tensor) -> Tensor:
        p, q = self.p * self.training, self.x_dropout * self.training
        if isinstance(self.x, Matrix):
            h = self.x.times(self.weight, q)
        else:
            h = dropout(self.x, q) @ self.weight
        if self.kind == 'plain':
            h = dropout((self.adj.times(h) + self.bias).relu(), p)
            return self.adj.times(self.out(h))[mask]
        h = dropout(F.gelu((h[mask] if self.kind == 'mlp' else h) + self.bias), p)
        for root, message, norm in zip(self.roots, self.messages, self.norms, strict=True):
            new = root(h) if self.kind == 'mlp' else root(h) + self.adj.times(message(h))
            new = dropout(F.gelu(norm(new)), p)
            h = h + new if len(self.roots) > 3 else new
        return self.out(h if self.kind == 'mlp' else h[mask])


class Sign(Peer):
    """The MLP on the features and their products with the normalised adjacency, made once."""

    def __init__(self, data: Data, options: dict[str, Any]) -> None:
        super().__init__(data, options | {'kind': 'mlp'})
        x = self.x
        if isinstance(x, Matrix):
            x = torch.sparse_csr_tensor(*x.rows, x.values, x.shape).to_dense()
        hops = [x]
        for _ in range(SIGN_HOPS):
            hops.append(self.adj.times(hops[-1]))
        self.hops = torch.cat(hops, dim=1)
        weight = torch.empty(self.hops.size(1), options['channels'])
        self.weight = nn.Parameter(nn.init.xavier_uniform_(weight))

    def forward(self, mask: Tensor) -> Tensor:
        self.x = self.hops[mask]
        return super().forward(torch.ones(len(self.x), dtype=torch.bool, device=mask.device))


def train_peer(
    data: Data, options: dict[str, Any], seed: int, score: Callable[[Tensor, Tensor], float]
) -> Tensor:
    """Every node's probabilities or value, at the step with the best validation `score`."""
    torch.manual_seed(seed)
    model = (Sign if options['kind'] == 'sign' else Peer)(data, options).to(data.y.device)
    optimizer = getattr(torch.optim, options['optimizer'])(
        model.parameters(), options['lr'], weight_decay=options['weight_decay'], fused=True
    )
    best, weights = -torch.inf, {}
    y, is_real = data.y[data.train_mask], data.y.is_floating_point()

    @torch.no_grad()
    def predict(mask: Tensor) -> Tensor:
        out = model.eval()(mask)
        return out[:, 0] * y.std() + y.mean() if is_real else out.softmax(1)

    for step in range(1, options['steps'] + 1):
        optimizer.zero_grad()
        batch = data.train_mask
        if isinstance(model, Sign):
            batch = batch & (torch.rand(len(batch), device=y.device) < SIGN_BATCH / len(y))
        out, target = model.train()(batch), data.y[batch]
        if is_real:
            loss = F.mse_loss(out[:, 0], (target - y.mean()) / y.std())
        else:
            loss = F.cross_entropy(out, target)
        loss.backward()
        optimizer.step()
        is_validated = step % STEPS_PER_VALIDATION == 0
        if is_validated and (found := score(predict(data.val_mask), data.y[data.val_mask])) > best:
            best, weights = found, copy.deepcopy(model.state_dict())
    model.load_state_dict(weights)
    return predict(torch.ones_like(data.train_mask))
