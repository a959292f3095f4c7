"""The simulated graph of the paper's Section IV-D2."""

import torch
from torch_geometric.data import Data
from torch_geometric.utils import index_to_mask, remove_self_loops, to_undirected

from ..data.checks import MAX_NODES, check_float, check_int
from ..memory import check_memory

INFORMATIVE, REDUNDANT = 5, 15  # Madelon's numbers; its other features are noise.
CLUSTERS_PER_CLASS = 2


def simulated_graph(
    num_nodes: int = 100_000,
    *,
    num_features: int = 500,
    num_classes: int = 3,
    avg_degree: float = 6.0,
    homophily: float = 0.8,
    num_train: int | None = None,
    seed: int = 0,
) -> Data:
    r"""Draws a planted-partition graph with Madelon-style features, in linear time.

    Each class is two Gaussian clusters at corners of a five-dimensional cube.
    Five features are those coordinates, fifteen are mixtures of them, and the
    rest are noise.

    Args:
        num_nodes: The number of nodes.
        num_features: The number of features, at least 5.
        num_classes: The number of equally large classes, from 2 to 16.
        avg_degree: The mean number of neighbours, before duplicates are dropped.
        homophily: The share of edges within a class.
        num_train: The size of :obj:`train_mask`. :obj:`val_mask` has 500 nodes
            or a quarter of the rest if that is less, and :obj:`test_mask` all
            others. (default: 500 or 0.5% of the nodes, at most half)
        seed: The same seed gives the same graph.
    """
    classes = check_int('num_classes', num_classes, 2, 2**INFORMATIVE // CLUSTERS_PER_CLASS)
    n = check_int('num_nodes', num_nodes, classes, MAX_NODES)
    check_int('num_features', num_features, INFORMATIVE)
    check_float('homophily', homophily, 1)
    num_pairs = round(n * check_float('avg_degree', avg_degree) / 2)
    if num_train is None:
        num_train = min(max(n // 200, 500), n // 2)
    check_int('num_train', num_train, 1, n)
    size = 4 * n * num_features + 160 * num_pairs
    check_memory('The simulated graph', size, torch.device('cpu'), "Lower 'num_nodes'.")
    rng = torch.Generator().manual_seed(seed)

    # Before the shuffle, class c is the nodes c, c + classes, c + 2 * classes, ...
    source = torch.randint(n, (num_pairs,), generator=rng)
    crosses = torch.rand(num_pairs, generator=rng) >= homophily
    group = (source + crosses * torch.randint(1, classes, (num_pairs,), generator=rng)) % classes
    members = (n - group + classes - 1) // classes
    target = group + classes * (torch.randint(2**62, (num_pairs,), generator=rng) % members)
    shuffle = torch.randperm(n, generator=rng)
    edge_index = remove_self_loops(shuffle[torch.stack([source, target])])[0]
    y = shuffle.argsort() % classes

    corners = torch.randperm(2**INFORMATIVE, generator=rng)
    corner = corners[y + classes * torch.randint(CLUSTERS_PER_CLASS, (n,), generator=rng)]
    x = torch.randn(n, num_features, generator=rng)
    x[:, :INFORMATIVE] += 2 * (corner[:, None] >> torch.arange(INFORMATIVE) & 1) - 1
    mixed = x[:, INFORMATIVE : INFORMATIVE + REDUNDANT]
    mixing = torch.rand(INFORMATIVE, mixed.size(1), generator=rng) * 2 - 1
    mixed.copy_(x[:, :INFORMATIVE] @ mixing)

    num_val = min((n - num_train) // 4, 500)
    parts = torch.randperm(n, generator=rng).tensor_split([num_train, num_train + num_val])
    train, val, test = (index_to_mask(part, n) for part in parts)
    edge_index = to_undirected(edge_index, num_nodes=n)
    return Data(x=x, edge_index=edge_index, y=y, train_mask=train, val_mask=val, test_mask=test)
