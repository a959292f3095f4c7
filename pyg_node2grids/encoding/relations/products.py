"""Sums over a node's neighbours, in which each counts by a feature of its edge or by its type."""

import torch
from torch import Tensor

from .hops import Hop

MAX_COUNT = 64  # So that a few hubs do not set the scale of all sums.
MAX_FACTORS, PRODUCT_COLUMNS = 8, 128  # Of the edges' columns times the neighbours'.


def sums(means: Tensor, hop: Hop) -> Tensor:
    """`[n, d]`: the sums. Past `MAX_COUNT` neighbours, they are as if there were so many."""
    return means * hop.count.clamp(max=MAX_COUNT).half()[:, None]


def by_edge_features(hop: Hop, values: Tensor, edges: Tensor) -> Tensor:
    """`[n, factors, d]`: the means of the neighbours' columns, weighed by each of the edges'."""
    factors = edges.t()[:MAX_FACTORS]
    values = values[:, : PRODUCT_COLUMNS // len(factors)]
    return torch.stack([sums(hop.mean(values, factor), hop) for factor in factors], dim=1)


def by_node_type(hop: Hop, values: Tensor, num_types: int) -> Tensor:
    """`[n, types, d]`: the same, for each `node_type`. Those are the first of the columns."""
    factors = values.t()[: min(num_types, MAX_FACTORS)]
    values = values[:, num_types:][:, : PRODUCT_COLUMNS // len(factors)]
    means = [hop.mean(values * factor[:, None]) for factor in factors]
    return torch.stack([sums(mean, hop) for mean in means], dim=1)
