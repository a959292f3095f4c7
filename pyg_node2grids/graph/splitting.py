"""A split of the labelled nodes, at random or by time."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from torch_geometric.utils import index_to_mask

from ..checks import check_choice, check_float, check_int, warn
from ..tasks import Labels
from .graph import AnyGraph, check_graph, read_graph, target_store
from .times import Duration, check_duration, later

MAX_STRATA = 1000
RARE = 5  # A value with fewer nodes cannot be split in the shares. So many of those are grouped.
GROUP_SIZE = 50


def split_nodes(
    data: AnyGraph,
    val: float = 0.2,
    test: float = 0.2,
    seed: int | None = None,
    *,
    by: str = 'class',
    gap: Duration | None = None,
) -> AnyGraph:
    r"""Returns a copy of the graph with :obj:`train_mask`, :obj:`val_mask` and :obj:`test_mask`.

    A node without a label is in none of them. Of a :obj:`HeteroData`, the type with :obj:`y`
    is split.

    Args:
        val: The share of the labelled nodes for validation.
        test: The share for the test.
        seed: The same seed gives the same split. (default: drawn from torch's generator)
        by: :obj:`'class'` splits each class in the same shares, and so the zeros and the other
            values of a count or an amount. :obj:`'time'` trains on the earliest nodes and tests
            on the latest, by :obj:`input_time` or else :obj:`time`. Equal times stay together.
        gap: For a split by time, how long before the next part a part must end. Pass the time
            that a label takes to be known, as a number or a :obj:`timedelta`.

    Example:
        >>> from torch_geometric.data import Data
        >>> from pyg_node2grids import split_nodes
        >>> data = split_nodes(Data(y=torch.arange(20) % 2, num_nodes=20), val=0.2, test=0.3)
        >>> [int(mask.sum()) for mask in (data.train_mask, data.val_mask, data.test_mask)]
        [10, 4, 6]
    """
    shares = [check_float('val', val, 1), check_float('test', test, 1)]
    if sum(shares) >= 1:
        raise ValueError(f"'val' and 'test' must leave nodes to train on (got {val} and {test})")
    check_choice('by', by, ('class', 'time'))
    if (gap := check_duration('gap', gap or None)) is not None and by != 'time':
        raise ValueError("'gap' is for a split with by='time'")
    graph = read_graph(check_graph(data, typed=True), time_attr='time' if by == 'time' else None)
    node_type, size = graph.node_type, graph.num_nodes
    labels = graph.target.labels(torch.arange(size))
    y = labels.values.cpu().reshape(size, -1)
    if not y.is_floating_point() and len(y[y < 0].unique()) > 1:
        warn(
            f"'y' has {int((y < 0).sum()):,} negative integers, which mean unknown, so their nodes "
            "are in no mask. If they are values, pass floats, as with 'data.y.float()'"
        )
    nodes = (~y.isnan() if y.is_floating_point() else y >= 0).any(1).nonzero().view(-1)
    if (times := graph.times) is not None:
        length = None if gap is None else times.length('gap', gap)
        parts = by_time(times.examples[nodes], shares, length)
    else:
        if graph.unit is not None and graph.target.has('time'):
            warn(
                f'{node_type!r} has times, but is split at random. A model then trains on rows '
                "that are later than those it is tested on, and scores too high. Pass by='time'"
            )
        is_val, is_test = held_out(_strata(y[nodes], labels), shares, seed)
        parts = [~is_val & ~is_test, is_val, is_test]

    data = copy.copy(data)
    for name, part in zip(('train', 'val', 'test'), parts, strict=True):
        target_store(data, node_type)[f'{name}_mask'] = index_to_mask(nodes[part], size)
    return data


def by_time(times: Tensor, shares: Sequence[float], gap: float | None = None) -> list[Tensor]:
    """A mask for the earliest `times`, and then one for each share, as nearly as ties allow."""
    moments, counts = times.unique(return_counts=True)
    needed = 1 + sum(share > 0 for share in shares)
    if len(moments) < needed:
        raise ValueError(
            f'A split by time into {needed} parts needs as many different times, but the labelled '
            f'nodes have {len(moments)}'
        )
    before = counts.cumsum(0) - counts  # The nodes that are earlier than each moment.
    part = torch.zeros_like(times, dtype=torch.long)
    is_clear = torch.ones_like(times, dtype=torch.bool)
    first = 0
    for i, share in enumerate(shares):
        if share == 0:
            continue
        needed -= 1
        nearest = int((before - (1 - sum(shares[i:])) * len(times)).abs().argmin())
        first = min(max(nearest, first + 1), len(moments) - needed)
        is_later = times >= moments[first]
        part[is_later] = i + 1
        if gap is not None:
            is_clear &= is_later | (later(times, gap) <= moments[first])
    masks = [(part == i) & is_clear for i in range(1 + len(shares))]
    if any(share > 0 and not mask.any() for share, mask in zip([1, *shares], masks, strict=True)):
        raise ValueError("'gap' is so long that a part of the split has no nodes left")
    return masks


def _strata(y: Tensor, labels: Labels) -> Tensor:
    """`[n]`: the groups that are split alike, from the known labels `[n, c]`."""
    values, strata = y[:, 0].unique(return_inverse=True)
    if y.size(1) > 1 or len(values) > min(MAX_STRATA, len(y) // 2):
        return torch.zeros_like(strata)
    return _rare_ones_grouped(strata) if labels.classes is None else strata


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
