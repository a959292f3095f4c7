"""One step along a relation, from some nodes to the neighbours that each has at some time.

A query is a node, or -1 for none, and in a graph with times the time at which it is asked about.
A hop answers `n` queries by reading `m` others, so hops can follow one another.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.utils import cumsum, index_to_mask

from ...devices import CPU, check_memory
from ...features import ranges
from ...features.sums import row_sums
from ...graph import LOW, Edges, Graph, Relation
from ...graph.relations import links_of
from ...graph.times import ALWAYS

GROUP_ELEMENTS = 2**24  # Columns are summed in groups of about this size.
UNIT = 2**20  # A running sum counts in steps of `1 / UNIT`, so its differences are exact.
FEW = 16  # For under one node in so many, only their own links are sorted.
RECENT = 32  # The links in a mean that is not over windows.
CURE = 'Ask for fewer nodes at a time, or drop columns or tables.'


class Queries(NamedTuple):
    nodes: Tensor  # [n]
    times: Tensor | None = None  # [n]


class SortedLinks:
    """Links in the order of their targets, and then of their times or their sources' degrees."""

    def __init__(self, links: Edges, degree: Tensor | None = None) -> None:
        check_memory(f'Sorting {len(links.source):,} links', 64 * len(links.source), CPU, CURE)
        ties = links.source if degree is None else degree[links.source] << 32 | LOW - links.source
        if (ties[1:] < ties[:-1]).any():
            links = links.take(ties.argsort(stable=True))
        self._moments = None
        self._stride = 2
        keys = links.target * self._stride
        if links.time is not None:
            self._moments, rank = links.time.unique(return_inverse=True)
            self._stride = len(self._moments) + 1
            keys = links.target * self._stride + rank
        self.keys, order = keys.sort(stable=True)
        self.links = links.take(order)

    def first(self, nodes: Tensor) -> Tensor:
        """The position of each node's first link."""
        return torch.searchsorted(self.keys, nodes * self._stride)

    def end(self, nodes: Tensor, times: Tensor | None) -> Tensor:
        """The position after each node's last link that is no later than its time."""
        passed: Tensor | int = 1
        if self._moments is not None and times is not None:
            passed = torch.searchsorted(self._moments, times.contiguous(), right=True)
        return torch.searchsorted(self.keys, nodes * self._stride + passed)


class Hop(ABC):
    """The links that answer some queries. They are called its entries.

    Attributes:
        onward: The `m` queries at the other ends of the entries.
        edges: For each entry, its row among the edges' features, if there are any.
        link_times: The time of each entry, if there are any.
        count: `[n]`, the links that each query has.
    """

    onward: Queries
    edges: Tensor | None
    link_times: Tensor | None
    count: Tensor
    _at: Tensor | None = None  # For each entry its place in `onward`, unless that is its own.
    _end: Tensor  # [n]: each query reads the `_size` entries before this one.
    _size: Tensor

    @abstractmethod
    def _mean(self, values: Tensor, at: Tensor | None, factor: Tensor | None) -> Tensor: ...

    def mean(self, values: Tensor, factor: Tensor | None = None) -> Tensor:
        """From `[m, d]` to `[n, d]`. A `factor` multiplies the values of each entry."""
        return self._mean(values, self._at, factor)

    def edge_mean(self, values: Tensor) -> Tensor:
        """From a row for each entry to `[n, d]`."""
        return self._mean(values, None, None)

    def slots(self, k: int) -> tuple[Tensor, Tensor]:
        """The last `k` entries of each query, last first, and their places in `onward`.

        Both are `[n, k]`, with -1 for an empty slot.
        """
        check_memory(f'The slots of {len(self.count):,} nodes', 32 * k * len(self.count), CPU, CURE)
        steps = torch.arange(k)
        entries = (self._end[:, None] - 1 - steps).masked_fill_(steps >= self._size[:, None], -1)
        return entries, entries if self._at is None else take(self._at, entries, -1)


class Bags(Hop):
    """Without times, each node's neighbours are one bag. With `most`, each query has its own.

    Args:
        most: How many of its last links each query reads. The time of a query then passes on
            to them, as it does across a join.
    """

    def __init__(self, index: SortedLinks, queries: Queries, most: int | None = None) -> None:
        nodes, times = queries
        self._bag: Tensor | None = None  # Of each query.
        if most is None:
            nodes, self._bag = nodes.unique(return_inverse=True)
        end = index.end(nodes, None if most is None else times)
        count = end - index.first(nodes)
        size = count if most is None else count.clamp(max=most)
        self._ptr, entries = ranges(end - size, size)
        links = index.links.take(entries)
        self.edges = links.row
        self._weight = links.weight
        self.link_times = links.time

        if most is None:
            sources, self._at = links.source.unique(return_inverse=True)
            always = None if times is None else times.new_full(sources.shape, ALWAYS)
            self.onward = Queries(sources, always)
        else:
            self.onward = Queries(
                links.source, times if times is None else times.repeat_interleave(size)
            )
        self.count = self._of_queries(count)
        self._size = self._of_queries(size)
        self._end = self._of_queries(self._ptr[1:])

    def _of_queries(self, values: Tensor) -> Tensor:
        return values if self._bag is None else values.index_select(0, self._bag)

    def _mean(self, values: Tensor, at: Tensor | None, factor: Tensor | None) -> Tensor:
        entries = torch.arange(int(self._ptr[-1]))
        total = self._ptr.diff()[:, None].float()
        weight = self._weight
        if weight is not None:
            total = row_sums(self._ptr, entries, None, weight[:, None])
        total = total.where(total > 0, 1)
        if factor is not None:
            weight = factor.float() if weight is None else weight * factor

        out = allocate((len(self.count), values.size(1)), values.dtype)
        for columns in _groups(values):
            rows = values[:, columns].float().contiguous()
            means = row_sums(self._ptr, entries if at is None else at, weight, rows).div_(total)
            out[:, columns] = self._of_queries(means.to(out.dtype))
        return out


class History(Hop):
    """Each query reads its node's links up to its time. What lies beyond a link is read as of
    that link's own time, so it is made once, and holds no future for any query."""

    def __init__(self, index: SortedLinks, queries: Queries) -> None:
        nodes, times = queries
        assert times is not None
        self._index = index
        self._nodes = nodes
        self._times = times
        distinct, owner = nodes.unique(return_inverse=True)
        first = index.first(distinct)
        end = index.end(nodes, times)
        last_end = first.scatter_reduce(0, owner, end, 'amax')  # No later link is read at all.
        ptr, entries = ranges(first, last_end - first)
        links = index.links.take(entries)

        assert links.time is not None
        self.link_times = self._link_times = links.time
        self.onward = Queries(links.source, links.time)
        self.edges = links.row
        self.count = self._size = end - first[owner]
        self._shift = (ptr[:-1] - first)[owner]  # From a position in `index` to an entry.
        self._end = end + self._shift

    def latest(self, count: int | None) -> Tensor:
        """`[n]`: how many links the latest `count`, or all, are. Equal times stay together."""
        if count is None or len(self._link_times) == 0:
            return self.count
        keys = self._index.keys
        end = self._end - self._shift
        start = torch.searchsorted(keys, keys[(end - count).clamp(min=0)])
        return torch.where(self.count > count, end - start, self.count)

    def within(self, span: float) -> Tensor:
        """`[n]`: how many links are less than `span` old."""
        if not self._times.is_floating_point():
            span = math.ceil(span)
        return self._end - self._shift - self._index.end(self._nodes, self._times - span)

    def ages(self, entries: Tensor) -> Tensor:
        """float64 `[n, j]`: the time since some entries of each query, or infinity for -1."""
        ages = self._times[:, None] - take(self._link_times, entries, 0)
        return ages.double().masked_fill_(entries < 0, torch.inf)

    def earliest(self, sizes: Sequence[Tensor]) -> Tensor:
        """`[n, windows]`: the first entry of each window, or -1 if it is empty."""
        size = torch.stack(list(sizes), dim=1)
        return (self._end[:, None] - size).masked_fill_(size == 0, -1)

    def _mean(self, values: Tensor, at: Tensor | None, factor: Tensor | None) -> Tensor:
        return self.means(values, [self.latest(RECENT)], factor)[:, 0]

    def means(
        self, values: Tensor, sizes: Sequence[Tensor], factor: Tensor | None = None
    ) -> Tensor:
        """From `[m, d]` to `[n, windows, d]`. A window is the last `size` links of each query."""
        out = allocate((len(self.count), len(sizes), values.size(1)), values.dtype)
        for columns in _groups(values, len(out)):
            rows = values[:, columns].t().to(torch.float, memory_format=torch.contiguous_format)
            rows = rows * UNIT if factor is None else rows * (factor.float() * UNIT)
            sums = cumsum(rows.round_().long(), dim=1)
            until_end = sums.index_select(1, self._end)
            for i, size in enumerate(sizes):
                total = until_end - sums.index_select(1, self._end - size)
                out[:, i, columns] = total.float().div_(size.clamp(min=1) * UNIT).t()
        return out


def _groups(values: Tensor, num_results: int = 0) -> Iterator[slice]:
    size = max(GROUP_ELEMENTS // max(len(values), num_results, 1), 2)
    for start in range(0, values.size(1), size):
        yield slice(start, start + size)


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros, with room for a second copy, as most blocks are joined with others."""
    what = f'A block of shape {list(shape)}'
    check_memory(what, 2 * math.prod(shape) * dtype.itemsize, CPU, CURE)
    return torch.zeros(shape, dtype=dtype)


def take(values: Tensor, at: Tensor, fill: float = 0) -> Tensor:
    """`values[at]`, with `fill` where `at` is -1."""
    if len(values) == 0:
        return values.new_full((*at.shape, *values.shape[1:]), fill)
    size = at.numel() * values[0].numel() * values.element_size()
    check_memory(f'Gathering {at.numel():,} rows', size, CPU, CURE)
    out = values.index_select(0, at.clamp(min=0).view(-1)).view(*at.shape, *values.shape[1:])
    out[at < 0] = fill
    return out


def sorted_links(
    graph: Graph, relation: Relation, has_features: bool, nodes: Tensor | None = None
) -> SortedLinks:
    """Holds at least the links of `nodes`. All links of a relation are sorted at most once."""
    key = 'sorted', relation.name, relation.source, relation.target
    if key in graph.memo:
        return graph.memo[key]
    links = links_of(graph, relation, has_features)
    degree = links.source.bincount() if graph.times is None else None  # It would count the future.
    num_nodes = len(graph.of_type(relation.target))
    if nodes is None or FEW * len(nodes) > num_nodes:
        return graph.once(key, lambda: SortedLinks(links, degree))
    is_asked = index_to_mask(nodes[nodes >= 0], num_nodes)
    return SortedLinks(links.take(is_asked[links.target]), degree)


def joined(parts: list[Tensor], n: int) -> Tensor:
    """Side by side. One part is not copied."""
    parts = [part for part in parts if part.size(-1) > 0] or [allocate((n, 0), torch.half)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
