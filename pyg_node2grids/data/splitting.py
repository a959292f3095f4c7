"""A random split of the labelled nodes."""

import copy
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import index_to_mask

from .checks import check_float, check_graph, check_int
from .labels import read_labels

MAX_STRATA = 1000
RARE = 5  # A value with fewer nodes cannot be split in the shares. So many of those are grouped.
GROUP_SIZE = 50


def split_nodes(data: Data, val: float = 0.2, test: float = 0.2, seed: int | None = None) -> Data:
    r"""Returns a copy of the graph with :obj:`train_mask`, :obj:`val_mask` and :obj:`test_mask`.

    A node without a label is in none of them. Each class is split in the same shares, and so
    are the zeros and the other values of a count or an amount.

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
    labels = read_labels(data, size)
    y = labels.values.cpu().reshape(size, -1)
    if not y.is_floating_point() and len(y[y < 0].unique()) > 1:
        warnings.warn(
            f"'y' has {int((y < 0).sum()):,} negative integers, which mean unknown, so their nodes "
            "are in no mask. If they are values, pass floats, as with 'data.y.float()'",
            stacklevel=2,
        )
    nodes = (~y.isnan() if y.is_floating_point() else y >= 0).any(1).nonzero().view(-1)
    values, strata = y[nodes, 0].unique(return_inverse=True)
    if y.size(1) > 1 or len(values) > min(MAX_STRATA, len(nodes) // 2):
        strata = torch.zeros_like(nodes)
    elif labels.classes is None:
        strata = _rare_ones_grouped(strata)

    is_val, is_test = held_out(strata, shares, seed)
    data = copy.copy(data)
    for name, part in {'train': ~is_val & ~is_test, 'val': is_val, 'test': is_test}.items():
        data[f'{name}_mask'] = index_to_mask(nodes[part], size)
    return data


def _rare_ones_grouped(strata: Tensor) -> Tensor:
    """Many rare values are those of a quantity, so neighbouring ones become one stratum."""
    count = strata.bincount()
    is_rare = count < RARE
    if is_rare.sum() < RARE:
        return strata
    rare_count = count * is_rare
    num_groups = max(int(rare_count.sum()) // GROUP_SIZE, 1)
    group = (rare_count.cumsum(0) - rare_count) * num_groups // rare_count.sum()
    return torch.where(is_rare[strata], len(count) + group[strata], strata)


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
