"""One step along a relation, from some nodes to their neighbours."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch_geometric.utils import index_to_mask

from ...devices import CPU, CURE, allocate, check_memory
from ...features import ranges
from ...features.sums import row_sums
from ...graph import LOW, Edges, Graph, Relation
from ...graph.relations import links_of

GROUP_ELEMENTS = 2**24  # Columns are summed in groups of about this size.
FEW = 16  # If at most one node in this many is asked for, only their own links are sorted.


class SortedLinks:
    """Links in the order of their targets, and then of their sources' `degree` or ids.

    With a `degree`, the last link of a node leads to its neighbour of the highest degree.
    """

    def __init__(self, links: Edges, degree: Tensor | None) -> None:
        check_memory(f'Sorting {len(links.source):,} links', 64 * len(links.source), CPU, CURE)
        ties = links.source if degree is None else degree[links.source] << 32 | LOW - links.source
        if (ties[1:] < ties[:-1]).any():
            links = links.take(ties.argsort(stable=True))
        self.links = links.take(links.target.argsort(stable=True))

    def first(self, nodes: Tensor) -> Tensor:
        """Returns the position of each node's first link."""
        return torch.searchsorted(self.links.target, nodes)


class Hop:
    """The links of `n` nodes along one relation, in CSR form. Each link is called an entry.

    A node that is asked for twice has its entries once.

    Attributes:
        ends: The `m` distinct nodes at the other ends of the entries, where a further hop starts.
        edges: The row of each entry among the edges' features, if there are any.
        count: The number of links of each node, of shape `[n]`.
    """

    def __init__(self, index: SortedLinks, nodes: Tensor) -> None:
        nodes, self._bag = nodes.unique(return_inverse=True)
        first = index.first(nodes)
        self._ptr, entries = ranges(first, index.first(nodes + 1) - first)
        links = index.links.take(entries)
        self.edges = links.row
        self._weight = links.weight
        self.ends, self._at = links.source.unique(return_inverse=True)
        self.count = self._size = self._ptr.diff()[self._bag]
        self._end = self._ptr[1:][self._bag]  # Each node reads the `_size` entries before this.

    def mean(self, values: Tensor, factor: Tensor | None = None) -> Tensor:
        """Returns each node's mean of the `[m, d]` values at the `ends`, as `[n, d]`.

        Any `factor` has a number for each entry, which multiplies its values.
        """
        return self._mean(values, self._at, factor)

    def edge_mean(self, values: Tensor) -> Tensor:
        """Returns each node's mean of `values`, which has a row for each entry, as `[n, d]`."""
        return self._mean(values, torch.arange(len(values)), None)

    def _mean(self, values: Tensor, at: Tensor, factor: Tensor | None) -> Tensor:
        """Returns the weighted means, where entry `i` reads `values[at[i]]`."""
        total = self._ptr.diff()[:, None].float()
        weight = self._weight
        if weight is not None:
            total = row_sums(self._ptr, torch.arange(len(weight)), None, weight[:, None])
        total = total.where(total > 0, 1)
        if factor is not None:
            weight = factor.float() if weight is None else weight * factor

        out = allocate((len(self.count), values.size(1)), values.dtype)
        for columns in column_groups(values):
            rows = values[:, columns].float().contiguous()
            means = row_sums(self._ptr, at, weight, rows).div_(total)
            out[:, columns] = means.to(out.dtype).index_select(0, self._bag)
        return out

    def slots(self, k: int) -> tuple[Tensor, Tensor]:
        """Returns the last `k` entries of each node, last first, and their positions in `ends`.

        Both have the shape `[n, k]`, with -1 for an empty slot.
        """
        check_memory(f'The slots of {len(self.count):,} nodes', 32 * k * len(self.count), CPU, CURE)
        steps = torch.arange(k)
        entries = (self._end[:, None] - 1 - steps).masked_fill_(steps >= self._size[:, None], -1)
        return entries, take(self._at, entries, -1)


def column_groups(values: Tensor, num_results: int = 0) -> Iterator[slice]:
    """Yields slices of the columns, so that neither `values` nor the results are copied whole."""
    size = max(GROUP_ELEMENTS // max(len(values), num_results, 1), 2)
    for start in range(0, values.size(1), size):
        yield slice(start, start + size)


def take(values: Tensor, at: Tensor, fill: float = 0) -> Tensor:
    """Returns `values[at]`, with `fill` where `at` is -1."""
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
    """Returns the sorted links of `relation`, or if `nodes` are few, only the links of those.

    The graph caches a sort of all links, so it is done at most once.
    """
    key = 'sorted', relation.name, relation.source, relation.target
    if key in graph.memo:
        return graph.memo[key]
    links = links_of(graph, relation, has_features)
    degree = links.source.bincount()
    num_nodes = len(graph.of_type(relation.target))
    if nodes is None or FEW * len(nodes) > num_nodes:
        return graph.once(key, lambda: SortedLinks(links, degree))
    is_asked = index_to_mask(nodes[nodes >= 0], num_nodes)
    return SortedLinks(links.take(is_asked[links.target]), degree)


def joined(parts: list[Tensor], n: int) -> Tensor:
    """Returns the `parts` side by side, or `[n, 0]` if all are empty. One part is not copied."""
    parts = [part for part in parts if part.size(-1) > 0] or [allocate((n, 0), torch.half)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
