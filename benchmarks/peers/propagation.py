"""Three peers that propagate along the edges and train no GNN. All three only classify.

Each tries a grid of settings and keeps the one with the best validation score, so its seconds are
those of the whole search. Only training labels are propagated. As their authors do, all three make
the edges undirected.

- Label propagation: Zhou et al., "Learning with Local and Global Consistency", 2003.
- Correct and Smooth: Huang et al., "Combining Label Propagation and Simple Models Out-performs
  Graph Neural Networks", 2021. Its base predictor here is the suite's MLP.
- SGC: Wu et al., "Simplifying Graph Convolutional Networks", 2019.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn import CorrectAndSmooth, LabelPropagation
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor, to_undirected

from peers.full_batch import PEERS, Matrix, scaled_features, train_peer

Options = dict[str, Any]
Score = Callable[[Tensor, Tensor], float]  # It takes probabilities `[n, c]` and labels `[n]`.

# A correction is a number of layers, an alpha, and `autoscale`. With no layer, a step is left out.
PROPAGATION: dict[str, Options] = {
    'label propagation': {'layers': [2, 10, 50], 'alphas': [0.5, 0.8, 0.9, 0.99]},
    'Correct and Smooth': {
        'temperatures': [None, 4],
        'corrections': [[0, 0.0, True], [20, 0.8, True], [50, 0.98, True], [50, 0.98, False]],
        'smoothings': [[0, 0.0], [10, 0.5], [20, 0.8], [50, 0.95]],
    },
    'SGC': {'hops': [1, 2, 3, 4], 'penalties': [10, 1, 0.1, 0.01, 0.001], 'steps': 50},
}
TINY = 1e-20


def normalized_adjacency(data: Data, self_loops: bool) -> Tensor:
    """Returns the symmetrically normalised adjacency, as a CSR matrix of shape `[N, N]`."""
    size = data.num_nodes
    edge_index = to_undirected(data.edge_index, num_nodes=size)
    edge_index, weight = gcn_norm(edge_index, num_nodes=size, add_self_loops=self_loops)
    return to_torch_csr_tensor(edge_index, weight, size)


def training_labels(data: Data) -> Tensor:
    """Returns the labels under `train_mask`, as one-hot rows of shape `[n, c]`."""
    return F.one_hot(data.y[data.train_mask], int(data.y.max()) + 1).float()


def as_probabilities(scores: Tensor, labels: Tensor) -> Tensor:
    """Scales each row of `scores`, `[N, c]`, to a sum of one. A row of zeros gets the prior."""
    scores = scores.clamp(min=0) + TINY * labels.mean(0)
    return scores / scores.sum(1, keepdim=True)


def label_propagation(data: Data, options: Options, seed: int, score: Score) -> Iterator[Tensor]:
    """Yields the probabilities `[N, c]` for each number of layers and each alpha."""
    adj = normalized_adjacency(data, self_loops=False)
    labels = training_labels(data)
    known = labels.new_zeros(data.num_nodes, labels.size(1))
    known[data.train_mask] = labels
    for layers, alpha in product(options['layers'], options['alphas']):
        # With weights, PyG does not normalise the matrix again.
        scores = LabelPropagation(layers, alpha)(known, adj, edge_weight=adj.values())
        yield as_probabilities(scores, labels)


def softened(probabilities: Tensor, temperature: float) -> Tensor:
    """Returns the `probabilities`, `[N, c]`, with the classes balanced and at a `temperature`.

    On few labels, an MLP is too sure of the common classes, and smoothing would spread that.
    """
    balanced = probabilities / probabilities.mean(0).clamp(min=TINY)
    return F.normalize(balanced ** (1 / temperature), p=1)


def correct_and_smooth(data: Data, options: Options, seed: int, score: Score) -> Iterator[Tensor]:
    """Yields the probabilities `[N, c]` for each temperature, correction and smoothing."""
    predicted = train_peer(data, PEERS['MLP'], seed, score)
    adj = normalized_adjacency(data, self_loops=False)
    labels = training_labels(data)
    inputs = labels, data.train_mask, adj, adj.values()
    for temperature, correction in product(options['temperatures'], options['corrections']):
        layers, alpha, autoscale = correction
        base = predicted if temperature is None else softened(predicted, temperature)
        corrected = CorrectAndSmooth(layers, alpha, 0, 0.0, autoscale).correct(base, *inputs)
        for smoothing in options['smoothings']:
            scores = CorrectAndSmooth(0, 0.0, *smoothing).smooth(corrected, *inputs)
            yield as_probabilities(scores, labels)


def sgc(data: Data, options: Options, seed: int, score: Score) -> Iterator[Tensor]:
    """Yields the probabilities `[N, c]` for each number of hops and each penalty.

    This is PyG's `SGConv`, but the hops share their products, and only training rows are fitted.
    """
    adj = normalized_adjacency(data, self_loops=True)
    x, _ = scaled_features(data)
    if isinstance(x, Matrix):
        x = torch.sparse_csr_tensor(*x.rows, x.values, x.shape).to_dense()
    for hops in range(1, max(options['hops']) + 1):
        x = adj @ x
        if hops in options['hops']:
            yield from logistic_regressions(x, data, options)


def logistic_regressions(x: Tensor, data: Data, options: Options) -> Iterator[Tensor]:
    """Yields the probabilities `[N, c]` for each penalty. Each fit starts from the one before."""
    labels = training_labels(data)
    rows = x[data.train_mask]
    center = rows.mean(0)
    rows -= center
    spread = (rows.norm() / len(rows) ** 0.5).clamp(min=TINY)  # Each hop shrinks the rows.
    rows /= spread
    weight = x.new_zeros(x.size(1), labels.size(1), requires_grad=True)
    bias = x.new_zeros(labels.size(1), requires_grad=True)
    for penalty in options['penalties']:
        optimizer = torch.optim.LBFGS(
            [weight, bias],
            max_iter=options['steps'],
            history_size=10,
            line_search_fn='strong_wolfe',
        )

        def closure(penalty: float = penalty) -> Tensor:
            weight.grad = bias.grad = None
            loss = F.cross_entropy(rows @ weight + bias, labels)
            loss = loss + penalty * weight.square().sum() / (2 * len(rows))
            loss.backward()
            return loss

        optimizer.step(closure)
        scaled = weight.detach() / spread
        yield (x @ scaled - center @ scaled + bias.detach()).softmax(1)


CANDIDATES = {
    'label propagation': label_propagation,
    'Correct and Smooth': correct_and_smooth,
    'SGC': sgc,
}


def search_peer(data: Data, name: str, seed: int, score: Score) -> Tensor:
    """Returns every node's probabilities, `[N, c]`, under the best setting on validation."""
    candidates = CANDIDATES[name](data, PROPAGATION[name], seed, score)
    return max(candidates, key=lambda found: score(found[data.val_mask], data.y[data.val_mask]))
