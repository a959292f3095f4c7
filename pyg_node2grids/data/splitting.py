"""A random split of the labelled nodes."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import index_to_mask

from .checks import check_float, check_graph, check_int
from .labels import read_labels

MAX_STRATA = 1000


def split_nodes(data: Data, val: float = 0.2, test: float = 0.2, seed: int | None = None) -> Data:
    r"""Returns a copy of the graph with :obj:`train_mask`, :obj:`val_mask` and :obj:`test_mask`.

    A node without a label is in none of them. Each class is split in the same shares.

    Args:
        val: The share of the labelled nodes for validation.
        test: The share for the test.
        seed: The same seed gives the same split. (default: drawn from torch's generator)

    Example:
        >>> from pyg_node2grids import split_nodes
        >>> data = split_nodes(Data(y=torch.arange(20) % 2, num_nodes=20), val=0.2, test=0.3)
        >>> [int(mask.sum()) for mask in (data.train_mask, data.val_mask, data.test_mask)]
        [10, 4, 6]
    """
    shares = [check_float('val', val, 1), check_float('test', test, 1)]
    if sum(shares) >= 1:
        raise ValueError(f"'val' and 'test' must leave nodes to train on (got {val} and {test})")
    size = check_graph(data).num_nodes if data.y is None else len(data.y)
    y = read_labels(data, size).values.cpu().reshape(size, -1)
    nodes = (~y.isnan() if y.is_floating_point() else y >= 0).any(1).nonzero().view(-1)
    values, strata = y[nodes, 0].unique(return_inverse=True)
    if y.size(1) > 1 or len(values) > min(MAX_STRATA, len(nodes) // 2):
        strata = torch.zeros_like(nodes)

    is_val, is_test = held_out(strata, shares, seed)
    data = copy.copy(data)
    for name, part in {'train': ~is_val & ~is_test, 'val': is_val, 'test': is_test}.items():
        data[f'{name}_mask'] = index_to_mask(nodes[part], size)
    return data


def held_out(strata: Tensor, shares: Sequence[float], seed: int | None) -> list[Tensor]:
    """A mask for each share. Each stratum keeps a node that is in none."""
    generator = None if seed is None else torch.Generator().manual_seed(check_int('seed', seed, 0))
    order = torch.randperm(len(strata), generator=generator)
    order = order[strata[order].argsort(stable=True)]
    count = strata.bincount()
    place = torch.empty_like(order).index_put_((order,), torch.arange(len(order)))
    place = place - (count.cumsum(0) - count)[strata]
    size = count[strata]
    masks = []
    start = torch.zeros_like(size)
    for i in range(len(shares)):
        end = (size.double() * sum(shares[: i + 1])).round().long().minimum(size - 1)
        masks.append((start <= place) & (place < end))
        start = end
    return masks
