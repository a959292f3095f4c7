"""A random graph of Amazon2M's size. Its labels are random: it says nothing about accuracy."""

import torch
from torch import Tensor
from torch_geometric.data import Data

NODES, PAIRS, TRAIN, FEATURES, CLASSES = 2_449_029, 61_859_140, 1_709_997, 100, 47


def stand_in_edges(scale: float) -> tuple[Tensor, int]:
    """Both ends of a pair are drawn in proportion to exp(1.25 z). Unsorted, with duplicates."""
    rng, n, pairs = torch.Generator().manual_seed(0), round(NODES * scale), round(PAIRS * scale)
    weight = torch.randn(n, generator=rng, dtype=torch.double).mul(1.25).exp()
    # Drawing from an urn with 64 balls a node on average is much faster than a binary search.
    urn = torch.arange(n, dtype=torch.int32).repeat_interleave(
        (weight * 64 / weight.mean() + torch.rand(n, generator=rng)).long()
    )
    edge_index = torch.empty(2, 2 * pairs, dtype=torch.long)
    for end in edge_index:
        for part in end[:pairs].split(2**22):
            part.copy_(urn[torch.randint(len(urn), part.shape, generator=rng)])
    edge_index[0, pairs:], edge_index[1, pairs:] = edge_index[1, :pairs], edge_index[0, :pairs]
    return edge_index, n


def stand_in(scale: float) -> Data:
    edge_index, n = stand_in_edges(scale)
    rng = torch.Generator().manual_seed(1)
    return Data(
        x=torch.randn(n, FEATURES, generator=rng),
        edge_index=edge_index,
        y=torch.randint(CLASSES, (n,), generator=rng),
        train_mask=torch.randperm(n, generator=rng) < round(TRAIN * scale),
    )
