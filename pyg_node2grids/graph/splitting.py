"""Splits the labelled nodes, either at random within strata or by time."""

import copy
from contextlib import suppress

import torch
from torch import Tensor
from torch_geometric.utils import index_to_mask

from ..checks import check_choice, check_float, check_int
from ..tasks import Labels
from ..tasks.base import num_columns
from ..tasks.classes import check_negatives
from .dates import CheckedDuration, Duration, check_duration, readable
from .graph import AnyGraph, Graph, check_graph, read_graph, target_store
from .time_attributes import LacksExampleTimes
from .times import later

VALIDATION_SHARE = 0.2
MAX_STRATA = 1000
# A value is rare if it has fewer nodes than this, too few to split in the shares. If there are at
# least as many rare values, they are merged into strata of about `GROUP_SIZE` nodes.
RARE = 5
GROUP_SIZE = 50


def split_nodes(
    data: AnyGraph,
    val: float = 0.2,
    test: float = 0.2,
    seed: int | None = None,
    *,
    by: str = 'auto',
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
            :obj:`'auto'` goes by time wherever the nodes' times differ.
        gap: For a split by time, how long before the next part a part must end. Pass the time
            that a label takes to be known, as a :obj:`timedelta`, a string such as :obj:`'30D'`,
            or a number if the times are numbers. A table of examples needs one, which may be 0.
            (default: the horizon of the graph's :class:`Forecast`)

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
    check_choice('by', by, ('auto', 'class', 'time'))
    gap = check_duration('gap', gap)
    time_attr = {'auto': 'auto', 'class': None, 'time': 'time'}[by]
    graph = read_graph(check_graph(data, typed=True), time_attr=time_attr)
    size = graph.num_nodes
    labels = graph.target.labels(torch.arange(size))
    y = labels.values.cpu().reshape(size, num_columns(labels))
    if not y.is_floating_point():
        check_negatives(y)
    nodes = (~y.isnan() if y.is_floating_point() else y >= 0).any(1).nonzero().view(-1)
    if by == 'time' or _times_differ(graph, nodes):
        gap = _at_least_horizon(graph, gap)
        if gap is None and graph.has_examples:
            raise ValueError(
                f"The labels of {graph.node_type!r} may look ahead, into the next part's time. "
                "Pass how far as 'gap', such as '30D', or gap=0 if they do not"
            )
        parts = by_time(graph, nodes, shares, gap)
    elif gap not in (None, 0) and (by == 'class' or graph.time_attr is None):
        raise ValueError("'gap' is for a split with by='time', of a graph with times")
    else:
        is_val, is_test = held_out(_strata(y[nodes], labels), shares, seed)
        parts = [~is_val & ~is_test, is_val, is_test]

    data = copy.copy(data)
    store = target_store(data, graph.node_type)
    for name, part in zip(('train', 'val', 'test'), parts, strict=True):
        taken = nodes[part]
        # A forecast may limit its masks. The labels of the examples left out are still input.
        if 'split_limit' in store and name != 'test':
            generator = torch.Generator().manual_seed(seed or 0)
            taken = taken[torch.randperm(len(taken), generator=generator)[: store.split_limit]]
        store[f'{name}_mask'] = index_to_mask(taken, size)
    store.split_gap = gap
    store.split_by = 'class' if by == 'class' else None
    has_negatives = labels.classes is None and not y.is_floating_point() and (y < 0).any()
    store.split_skips_negatives = True if has_negatives else None
    return data


def _at_least_horizon(graph: Graph, gap: CheckedDuration) -> CheckedDuration:
    """Returns `gap`, or by default the horizon of the graph's forecast.

    A shorter gap is an error.
    """
    if graph.label_delay is None or graph.times is None or gap is None:
        return graph.label_delay if gap is None else gap
    if graph.times.length('gap', gap) < graph.times.length('horizon', graph.label_delay):
        raise ValueError(
            "'gap' is shorter than the horizon of the graph's 'Forecast'. Leave it out"
        )
    return gap


def _times_differ(graph: Graph, nodes: Tensor) -> bool:
    """Returns whether `nodes` have times, and these are not all equal."""
    with suppress(LacksExampleTimes):
        return graph.times is not None and len(graph.times.examples[nodes].unique()) > 1
    return False


def gap_of(graph: Graph) -> CheckedDuration:
    """Returns the gap that `split_nodes` used, or else the graph's own delay of labels."""
    return check_duration('gap', graph.target.stores[0].get('split_gap', graph.label_delay))


def longest_gap(graph: Graph, delay: CheckedDuration) -> CheckedDuration:
    """Returns how far labels look ahead: by the graph's split or forecast, or by `delay`."""
    times = graph.times
    assert times is not None
    gaps = {'gap': gap_of(graph), 'horizon': graph.label_delay, 'label_delay': delay}
    return gaps[max(gaps, key=lambda name: times.length(name, gaps[name] or 0))]


def check_order(
    graph: Graph, train: Tensor, others: Tensor, name: str, delay: CheckedDuration = None
) -> None:
    """Raises if any of the nodes `others` is earlier than the last of `train`, or too close to it.

    A random split that the user has asked for passes.

    Args:
        delay: The model's `label_delay`.
    """
    if graph.times is None or graph.target.stores[0].get('split_by') == 'class' or len(train) == 0:
        return
    times = graph.times.examples
    last = times[train].max()
    if count := int((times[others] < last).sum()):
        raise ValueError(
            f'{count:,} nodes of {name} are earlier than the last training node. A model that has '
            "seen their future scores too high. Split by time, with 'split_nodes' or "
            "'TimeSeriesSplit'. If a random split is meant, call split_nodes(data, by='class')"
        )
    gap = longest_gap(graph, delay)
    clear = last.item() + graph.times.length('gap', gap or 0)
    if count := int((times[others].numpy() < clear).sum()):
        raise ValueError(
            f'{count:,} nodes of {name} follow the last training node by less than '
            f'{readable(gap)}, which a label takes to be known, so their labels overlap. Leave a '
            "'gap' as long, as 'split_nodes' and 'TimeSeriesSplit' can"
        )


def check_negative_quantities(graph: Graph, masked: Tensor) -> None:
    """Raises if `split_nodes` took negative quantities for missing, and none is `masked`."""
    if not any('split_skips_negatives' in store for store in graph.target.stores):
        return
    is_negative = graph.target.labels(torch.arange(len(graph.target))).values < 0
    if is_negative.any() and not is_negative[masked].any():
        raise ValueError(
            "'split_nodes' took the integer -1 in 'y' for a missing class, so it would never be "
            "learned. Make 'y' floats, with NaN where it is unknown, and split again"
        )


def validation_part(
    graph: Graph, nodes: Tensor, strata: Tensor, seed: int | None, delay: CheckedDuration
) -> list[Tensor]:
    """Returns masks of the `nodes` to train on and of the `nodes` to validate on.

    With times, the latest nodes validate, after the graph's gap and after `delay`. Without
    times, a random share of each of the `strata` does.
    """
    is_random = graph.target.stores[0].get('split_by') == 'class'
    if not is_random and _times_differ(graph, nodes):
        return by_time(graph, nodes, [VALIDATION_SHARE], longest_gap(graph, delay))
    (is_held,) = held_out(strata, [VALIDATION_SHARE], seed)
    return [~is_held, is_held]


def by_time(graph: Graph, nodes: Tensor, shares: list[float], gap: CheckedDuration) -> list[Tensor]:
    """Returns a mask for the earliest `nodes`, and then one mask for each of `shares`.

    The shares are met as nearly as ties allow. Nodes less than `gap` before the next part are in no
    mask.
    """
    assert graph.times is not None
    graph.times.check()
    times = graph.times.examples[nodes]
    length = graph.times.length('gap', gap or 0)
    moments, at, counts = times.unique(return_inverse=True, return_counts=True)
    taken = [i for i, share in enumerate(shares) if share > 0]
    if len(moments) <= len(taken):
        raise ValueError(
            f'A split by time into {len(taken) + 1} parts needs as many different times, but the '
            f'labelled nodes have {len(moments)}'
        )
    # `before` counts the nodes that precede each moment. `clear` is the first moment past its gap.
    before = counts.cumsum(0) - counts
    clear = torch.searchsorted(moments, torch.from_numpy(later(moments.numpy(), length)))

    # Each part starts near its share, but leaves the one before it a moment that is past the gap.
    starts = [0]
    for i in taken:
        nearest = int((before - (1 - sum(shares[i:])) * len(times)).abs().argmin())
        starts.append(min(max(nearest, int(clear[starts[-1]]), starts[-1] + 1), len(moments) - 1))
    for j in reversed(range(1, len(taken))):
        starts[j] = min(starts[j], int((clear <= starts[j + 1]).sum()) - 1)

    part = torch.zeros_like(at)
    is_clear = torch.ones_like(at, dtype=torch.bool)
    for i, start in zip(taken, starts[1:], strict=True):
        part[at >= start] = i + 1
        is_clear &= (at >= start) | (clear[at] <= start)
    masks = [(part == i) & is_clear for i in range(1 + len(shares))]
    if any(share > 0 and not mask.any() for share, mask in zip([1, *shares], masks, strict=True)):
        raise ValueError("'gap' is so long that a part of the split has no nodes left")
    return masks


def _strata(y: Tensor, labels: Labels) -> Tensor:
    """Returns the stratum `[n]` of each node, from the known labels `y` of shape `[n, c]`."""
    values, strata = y[:, 0].unique(return_inverse=True)
    if y.size(1) > 1 or len(values) > min(MAX_STRATA, len(y) // 2):
        return torch.zeros_like(strata)
    return _merge_rare_strata(strata) if labels.classes is None else strata


def _merge_rare_strata(strata: Tensor) -> Tensor:
    """Merges neighbouring rare values, if there are so many that the label is a quantity."""
    count = strata.bincount()
    is_rare = count < RARE
    if is_rare.sum() < RARE:
        return strata
    rare_count = count * is_rare
    num_groups = max(int(rare_count.sum()) // GROUP_SIZE, 1)
    group = (rare_count.cumsum(0) - rare_count) * num_groups // rare_count.sum()
    return torch.where(is_rare[strata], len(count) + group[strata], strata)


def held_out(strata: Tensor, shares: list[float], seed: int | None) -> list[Tensor]:
    """Returns a stratified random mask for each share.

    Each stratum keeps a node that is in none.
    """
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
