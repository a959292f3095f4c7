"""Reads every form of connectivity that PyG has into two vectors of node ids."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.index import ptr2index
from torch_geometric.typing import SparseTensor

from .. import checks, compiled
from ..checks import MAX_NODES
from ..typing import Matrix, Store

FLOWS = ('source_to_target', 'target_to_source')
DIRECTIONS = {'source_to_target': 'incoming', 'target_to_source': 'outgoing'}  # Those of each flow.
OTHER_WEIGHT_KEYS = ('weight', 'weights', 'edge_weights')  # `from_networkx` gives the first.
LOW = 2**32 - 1  # This masks the second of two ids that are packed into one int64.
MIX = 0x2545F4914F6CDD1D  # This is the factor of a multiplicative hash.
PART_EDGES = 2**22  # Edges may lie in a file, so they are read this many at a time.


class Edges(NamedTuple):
    """A list of edges `source -> target` whose ids have been checked.

    Attributes:
        source: The ids `[E]` of the sources. They are int32 or int64, and may be a view of the
            input.
        target: The ids `[E]` of the targets.
        num_nodes: The number of nodes of the targets' type.
        weight: The weights `[E]` as they were given. Only `check_weights` checks them.
        row: The row `[E]` of each edge in the matrix of edge features.
    """

    source: Tensor
    target: Tensor
    num_nodes: int
    weight: Tensor | None = None
    row: Tensor | None = None

    def apply(self, function: Callable[[Tensor], Tensor]) -> 'Edges':
        """Returns the edges with `function` applied to each of their tensors."""
        return Edges._make(function(t) if isinstance(t, Tensor) else t for t in self)

    def to(self, device: torch.device) -> 'Edges':
        return self.apply(lambda t: t.to(device))

    def take(self, at: Tensor) -> 'Edges':
        """Returns the edges at the positions `at`, or under the mask `at`."""
        return self.apply(lambda t: t[at])

    def split(self, size: int = PART_EDGES) -> list['Edges']:
        """Returns views of `size` edges each, or of none if there are none."""
        starts = range(0, max(len(self.source), 1), size)
        return [self.apply(itemgetter(slice(start, start + size))) for start in starts]

    def flipped(self) -> 'Edges':
        return self._replace(source=self.target, target=self.source)

    def among(self, nodes: Tensor) -> 'Edges':
        """Returns the subgraph that `nodes` induce, with the nodes renumbered in their order."""
        ids = self.source.new_full((self.num_nodes,), -1, dtype=torch.int32)
        ids[nodes.to(ids.device)] = torch.arange(len(nodes), dtype=ids.dtype, device=ids.device)
        keep = (ids >= 0)[self.source] & (ids >= 0)[self.target]
        weight = self.weight
        # Weights of a wrong shape stay as they are, so that `check_weights` can report them.
        if weight is not None and weight.shape == keep.shape:
            weight = weight[keep]
        return Edges(ids[self.source[keep]], ids[self.target[keep]], len(nodes), weight)

    def both_ways(self) -> 'Edges':
        """Returns the edges, followed by the reverse of each."""
        ends = torch.cat([self.source, self.target]), torch.cat([self.target, self.source])
        weight = None if self.weight is None else torch.cat([self.weight, self.weight])
        return Edges(*ends, self.num_nodes, weight)

    def pairs(self) -> Tensor:
        """Returns each edge as one int64, `source << 32 | target`."""
        return self.source.long() << 32 | self.target

    def hash_sum(self) -> int:
        """Returns the sum of a hash of each edge, which does not depend on their order."""
        loops, total = compiled.load(len(self.source) // compiled.ONCE, self.source), 0
        for part in self.split():
            if loops is None:
                total += int(_hashes(part.pairs()).sum())
            else:
                total += loops.sum_hashes(*compiled.arrays(part.source, part.target), MIX)
        return total % 2**64

    def is_symmetric(self) -> bool:
        """Whether each edge is there in reverse too, however often and with whatever weight.

        Equal sums of hashes show that. Otherwise the edges are compared, in groups that each hold
        the reverses of their edges. The first group mostly decides.
        """
        if self.hash_sum() == self.flipped().hash_sum():
            return True
        parts = self._replace(weight=None).split()
        for group in range(len(parts)):
            some = [p.take((p.source ^ p.target) % len(parts) == group) for p in parts]
            pairs = torch.cat([part.pairs() for part in some]).unique()
            if not torch.equal(pairs, (pairs << 32 | pairs >> 32).sort().values):
                return False
        return True

    def has_weights(self) -> bool:
        """Returns whether each edge has a weight, and these are not all one positive number."""
        weight = self.weight
        if weight is None or weight.shape != self.source.shape or len(weight) == 0:
            return False
        return not (weight[0] > 0 and all((t == weight[0]).all() for t in weight.split(PART_EDGES)))

    def check_weights(self) -> None:
        """Raises unless the weights, if any, are one finite number of at least 0 for each edge."""
        if (weight := self.weight) is None:
            return
        if weight.shape != self.source.shape:
            raise _bad_weights(f'have shape [{len(self.source)}] (got {list(weight.shape)})')
        for i, part in enumerate(weight.split(PART_EDGES)):
            if (bad := ~(part.isfinite() & (part >= 0))).any():
                at = i * PART_EDGES + int(bad.nonzero()[0])
                got = f'{weight[at].item()} for edge {at}'
                raise _bad_weights(f'be finite and at least 0 (got {got})')

    def suitable_rank(self) -> str:
        """Returns what `rank='auto'` means: a walk if there are weights for it to follow."""
        self.check_weights()
        return 'walk' if self.has_weights() else 'degree'

    def ranked_by(self, rank: str) -> 'Edges':
        """Returns the edges with their weights if `rank` reads weights, and else without."""
        if rank == 'walk':
            self.check_weights()
        elif self.has_weights():
            warn_of_unread_weights()
        return self if rank == 'walk' and self.has_weights() else self._replace(weight=None)


def _bad_weights(requirement: str) -> ValueError:
    """Returns the error for weights that do not meet `requirement`."""
    return ValueError(
        f"'edge_weight' must {requirement}. A weight is the strength of a link: mend or delete "
        "them, or keep signed values in 'edge_attr'"
    )


def _hashes(keys: Tensor) -> Tensor:
    """Mixes the bits of int64 `keys` in place, by rounds of a multiplication and a shift."""
    for _ in range(2):
        keys *= MIX
        keys ^= keys >> 29
    return keys


def warn_of_unread_weights() -> None:
    checks.warn(
        "The edge weights are ignored, as neighbours are ranked by degree. rank='walk' reads "
        "'edge_weight'"
    )


def connectivity_key(store: Store) -> str | None:
    """Returns the name of the attribute that holds the edges, or `None` if there is none."""
    for key in ('edge_index', 'adj_t', 'adj'):
        if key in store and (key != 'adj' or checks.is_scipy(store[key])):
            return key
    return None


def connectivity(store: Store) -> Any:
    """Returns the edges of a store in their own form. A SciPy `adj_t` is transposed to an `adj`."""
    key = connectivity_key(store)
    if key is None:
        raise ValueError("The graph has neither 'edge_index' nor 'adj_t'")
    return store[key].T if key == 'adj_t' and checks.is_scipy(store[key]) else store[key]


def check_for_weights(store: Store, edges: Edges) -> None:
    """Raises if `edges` have no weights, but `store` seems to hold some under another name."""
    for key in OTHER_WEIGHT_KEYS:
        values = store.get(key)
        fits = isinstance(values, (Tensor, np.ndarray)) and values.shape[:1] == edges.source.shape
        if edges.weight is None and fits and len(values) > 0 and (values != values[0]).any():
            raise ValueError(
                f"'{key}' may hold the weights of the edges. If so, pass them as 'edge_weight'. "
                'If not, delete or rename it'
            )


def join_edges(parts: list[Edges], source_starts: list[int], target_starts: list[int]) -> Edges:
    """Returns the disjoint union of the edges of several graphs.

    The starts are the first id that each graph's sources, and its targets, get in the union. If
    only some graphs have weights, the edges of the others get the weight one.
    """
    if len(parts) == 1:
        return parts[0]
    device = max(parts, key=lambda part: len(part.source)).source.device
    parts = [part.to(device) for part in parts]  # The empty edges of an absent type are on the CPU.
    sources = [part.source.long() + start for part, start in zip(parts, source_starts, strict=True)]
    targets = [part.target.long() + start for part, start in zip(parts, target_starts, strict=True)]
    num_nodes = sum(part.num_nodes for part in parts)
    weight = None
    if any(part.weight is not None for part in parts):
        weights = [torch.ones_like(p.source) if p.weight is None else p.weight for p in parts]
        weight = torch.cat([t.reshape(-1) for t in weights])
    return Edges(torch.cat(sources), torch.cat(targets), num_nodes, weight)


def typed_edges(store: Store, name: object, num_sources: int, num_targets: int) -> Edges:
    """Reads and checks the edges of one type of a `HeteroData`. An absent type has no edges."""
    if connectivity_key(store) is None:
        return Edges(torch.arange(0), torch.arange(0), num_targets)
    source, target, values, _ = _read_connectivity(connectivity(store))
    checks.check_ids(f'{name}.edge_index', source, num_sources)
    checks.check_ids(f'{name}.edge_index', target, num_targets)
    weight = store.get('edge_weight', values)
    if weight is not None:
        weight = checks.as_tensor('edge_weight', weight).detach().reshape(-1)
    return Edges(source, target, num_targets, weight)


def as_edges(
    edge_index: Matrix,
    num_nodes: int | None = None,
    flow: str = 'source_to_target',
    weight: Any = None,
) -> Edges:
    """Reads and checks the edges of a homogeneous graph, in any form that PyG has.

    The values of a sparse matrix are its weights, unless `weight` is given. Without `num_nodes`,
    the matrix's shape or the largest id gives the number of nodes.
    """
    checks.check_choice('flow', flow, FLOWS)
    if isinstance(edge_index, (dict, HeteroData)):
        raise TypeError(checks.HETERO)
    source, target, values, (size, width) = _read_connectivity(edge_index)
    if size != width:
        raise ValueError(f"'adj_t' must be square (got {[size, width]})")
    if weight is None:
        weight = values

    limit = MAX_NODES if num_nodes is None else num_nodes
    limit = checks.check_int('num_nodes', limit, 0, MAX_NODES)
    largest = max(checks.check_ids('edge_index', ids, limit) for ids in (source, target))
    if num_nodes is None:
        limit = checks.check_int('num_nodes', max(size, largest + 1), 0, MAX_NODES)
    if source.dtype != torch.int32:
        source = source.long()
        target = target.long()
    if flow == 'target_to_source':
        source, target = target, source
    if weight is not None:
        weight = checks.as_tensor('edge_weight', weight).detach().to(source.device)
        weight = weight[:, 0] if weight.shape[1:] == (1,) else weight
    return Edges(source, target, limit, weight)


def _read_connectivity(edge_index: Matrix) -> tuple[Tensor, Tensor, Any, list[int]]:
    """Returns the unchecked sources and targets, and the values and shape of a sparse matrix.

    A plain `edge_index` has no values, and its shape is `[0, 0]` unless it is an `EdgeIndex`.
    """
    is_torch_sparse = isinstance(edge_index, Tensor) and edge_index.layout != torch.strided
    if is_torch_sparse or isinstance(edge_index, SparseTensor) or checks.is_scipy(edge_index):
        return _read_matrix(edge_index)
    size = 0
    if isinstance(edge_index, EdgeIndex):
        size = max(length or 0 for length in edge_index.sparse_size())
        edge_index = edge_index.as_tensor()
    if not hasattr(edge_index, '__len__') or isinstance(edge_index, (str, Data)):
        raise TypeError(
            "'edge_index' must be a tensor of shape [2, num_edges] or a sparse 'adj_t' "
            f"(got '{type(edge_index).__name__}')"
        )
    pairs = checks.as_tensor('edge_index', edge_index)
    if checks.is_frame(edge_index) and pairs.size(1) == 2:  # A frame has one row for each edge.
        pairs = pairs.t()
    if pairs.dim() != 2 or len(pairs) != 2:
        is_transposed = pairs.dim() == 2 and pairs.size(1) == 2
        cure = ": transpose it, as with 'edge_index.t()'" if is_transposed else ''
        shape = list(pairs.shape)
        raise ValueError(f"'edge_index' must have shape [2, num_edges] (got {shape}){cure}")
    return pairs[0], pairs[1], None, [size, size]


def _read_matrix(adj: Matrix) -> tuple[Tensor, Tensor, Any, list[int]]:
    """Returns the sources, targets, values and shape of a sparse matrix.

    As in PyG, the rows of a SciPy matrix are sources, and the rows of a tensor are targets.
    """
    # PyG's `to_edge_index` would mark an uncoalesced input as coalesced.
    if checks.is_scipy(adj):
        coo = adj.tocoo()
        col = checks.as_tensor('adj', coo.row)
        row = checks.as_tensor('adj', coo.col)
        values = coo.data
    elif isinstance(adj, SparseTensor):
        row, col, values = adj.coo()
    elif adj.layout == torch.sparse_csr:
        col = adj.col_indices()
        values = adj.values()
        row = ptr2index(adj.crow_indices(), col.numel())
    elif adj.layout == torch.sparse_csc:
        row = adj.row_indices()
        values = adj.values()
        col = ptr2index(adj.ccol_indices(), row.numel())
    else:
        adj = adj.to_sparse_coo()
        row, col = adj._indices()
        values = adj._values()
    shape = list(adj.sizes() if isinstance(adj, SparseTensor) else adj.shape)[:2]
    return col, row, None if values is None or values.ndim > 1 else values, shape
