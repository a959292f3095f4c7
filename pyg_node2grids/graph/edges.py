"""Every form of connectivity that PyG has, as two vectors of node ids."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.index import ptr2index
from torch_geometric.typing import SparseTensor

from ..checks import (
    HETERO,
    MAX_NODES,
    as_tensor,
    check_choice,
    check_ids,
    check_int,
    is_frame,
    is_scipy,
    warn,
)
from ..typing import Matrix, Store

FLOWS = ('source_to_target', 'target_to_source')
OTHER_WEIGHT_KEYS = ('weight', 'weights', 'edge_weights')  # `from_networkx` gives the first.
LOW = 2**32 - 1  # The second id of two that are packed into one int64.


class Edges(NamedTuple):
    """Checked edges `source -> target`. Their ids may be int32 or int64 views of the input."""

    source: Tensor
    target: Tensor
    num_nodes: int  # Of the targets' type.
    weight: Tensor | None = None  # As given, until `ranked_by` has checked it.
    row: Tensor | None = None  # Of each, among the features of the edges.

    def apply(self, function: Callable[[Tensor], Tensor]) -> 'Edges':
        """Maps `function` over the tensors."""
        return Edges._make(function(t) if isinstance(t, Tensor) else t for t in self)

    def to(self, device: torch.device) -> 'Edges':
        return self.apply(lambda t: t.to(device))

    def take(self, at: Tensor) -> 'Edges':
        """Those at some positions, or under a mask."""
        return self.apply(lambda t: t[at])

    def flipped(self) -> 'Edges':
        return self._replace(source=self.target, target=self.source)

    def among(self, nodes: Tensor) -> 'Edges':
        """The subgraph of `nodes`, numbered in their order."""
        new = self.source.new_full((self.num_nodes,), -1, dtype=torch.int32)
        new[nodes.to(new.device)] = torch.arange(len(nodes), dtype=new.dtype, device=new.device)
        keep = (new >= 0)[self.source] & (new >= 0)[self.target]
        weight = self.weight
        if weight is not None and weight.shape == keep.shape:  # Else `ranked_by` names the flaw.
            weight = weight[keep]
        return Edges(new[self.source[keep]], new[self.target[keep]], len(nodes), weight)

    def both_ways(self) -> 'Edges':
        ends = torch.cat([self.source, self.target]), torch.cat([self.target, self.source])
        weight = None if self.weight is None else torch.cat([self.weight, self.weight])
        return Edges(*ends, self.num_nodes, weight)

    def has_weights(self) -> bool:
        """Whether there is one for each edge, and they say more than that each edge exists."""
        weight = self.weight
        if weight is None or weight.shape != self.source.shape or len(weight) == 0:
            return False
        return not (weight[0] > 0 and (weight == weight[0]).all())

    def flaw_of_weights(self) -> str | None:
        if (weight := self.weight) is None:
            return None
        if weight.shape != self.source.shape:
            return f'must have shape [{len(self.source)}] (got {list(weight.shape)})'
        if (bad := ~(weight.isfinite() & (weight >= 0))).any():
            at = int(bad.nonzero()[0])
            return f'must be finite and at least 0 (got {weight[at].item()} for edge {at})'
        return None

    def check_weights(self) -> None:
        if (flaw := self.flaw_of_weights()) is not None:
            raise ValueError(
                f"'edge_weight' {flaw}. A weight is the strength of a link: mend or delete them, "
                "or keep signed values in 'edge_attr'"
            )

    def suitable_rank(self) -> str:
        """What `rank='auto'` means: a walk, if there are weights for it to follow."""
        self.check_weights()
        return 'walk' if self.has_weights() else 'degree'

    def ranked_by(self, rank: str) -> 'Edges':
        """With the weights that `rank` reads."""
        if rank == 'walk':
            self.check_weights()
        elif self.has_weights():
            warn_of_unread_weights()
        return self if rank == 'walk' and self.has_weights() else self._replace(weight=None)


def warn_of_unread_weights() -> None:
    warn(
        "The edge weights are ignored, as neighbours are ranked by degree. rank='walk' reads "
        "'edge_weight'"
    )


def connectivity_key(data: Store) -> str | None:
    """The attribute that holds the edges, if there is one."""
    for key in ('edge_index', 'adj_t', 'adj'):
        if key in data and (key != 'adj' or is_scipy(data[key])):
            return key
    return None


def connectivity(data: Store) -> Any:
    key = connectivity_key(data)
    if key is None:
        raise ValueError("The graph has neither 'edge_index' nor 'adj_t'")
    return data[key].T if key == 'adj_t' and is_scipy(data[key]) else data[key]


def edges_of(data: Store, num_nodes: int | None, flow: str) -> Edges:
    return as_edges(connectivity(data), num_nodes, flow, data.get('edge_weight'))


def check_for_weights(store: Store, edges: Edges) -> None:
    """Refuses what may be weights under another name."""
    for key in OTHER_WEIGHT_KEYS if edges.weight is None and len(edges.source) > 0 else ():
        values = store.get(key)
        fits = isinstance(values, (Tensor, np.ndarray)) and values.shape[:1] == edges.source.shape
        if fits and (values != values[0]).any():
            raise ValueError(
                f"'{key}' may hold the weights of the edges. If so, pass them as 'edge_weight'. "
                'If not, delete or rename it'
            )


def join_edges(parts: Sequence[Edges], source_starts: Sequence[int]) -> Edges:
    """The disjoint union. `source_starts` has the first id of the sources' type in each part."""
    if len(parts) == 1:
        return parts[0]
    device = max(parts, key=lambda part: len(part.source)).source.device
    parts = [part.to(device) for part in parts]  # An absent type has its none on the CPU.
    sources, targets, start = [], [], 0
    for part, source_start in zip(parts, source_starts, strict=True):
        sources.append(part.source.long() + source_start)
        targets.append(part.target.long() + start)
        start += part.num_nodes
    weight = None
    if any(part.weight is not None for part in parts):
        weights = [torch.ones_like(p.source) if p.weight is None else p.weight for p in parts]
        weight = torch.cat([t.reshape(-1) for t in weights])
    return Edges(torch.cat(sources), torch.cat(targets), start, weight)


def typed_edges(store: Store, name: object, num_sources: int, num_targets: int) -> Edges:
    """The edges of one type of a `HeteroData`. A type that is absent has none."""
    if connectivity_key(store) is None:
        return Edges(torch.arange(0), torch.arange(0), num_targets)
    source, target, values, _ = read_connectivity(connectivity(store))
    check_ids(f'{name}.edge_index', source, num_sources)
    check_ids(f'{name}.edge_index', target, num_targets)
    weight = store.get('edge_weight', values)
    if weight is not None:
        weight = as_tensor('edge_weight', weight).detach().reshape(-1)
    return Edges(source, target, num_targets, weight)


def as_edges(
    edge_index: Matrix,
    num_nodes: int | None = None,
    flow: str = 'source_to_target',
    weight: Any = None,
) -> Edges:
    """The one reader of edges. The values of a sparse matrix are its weights."""
    check_choice('flow', flow, FLOWS)
    if isinstance(edge_index, (dict, HeteroData)):
        raise TypeError(HETERO)
    source, target, values, (size, width) = read_connectivity(edge_index)
    if size != width:
        raise ValueError(f"'adj_t' must be square (got {[size, width]})")
    if weight is None:
        weight = values

    limit = MAX_NODES if num_nodes is None else check_int('num_nodes', num_nodes, 0, MAX_NODES)
    largest = max(check_ids('edge_index', ids, limit) for ids in (source, target))
    if num_nodes is None:
        limit = check_int('num_nodes', max(size, largest + 1), 0, MAX_NODES)
    if source.dtype != torch.int32:
        source = source.long()
        target = target.long()
    if flow == 'target_to_source':
        source, target = target, source
    if weight is not None:
        weight = as_tensor('edge_weight', weight).detach().to(source.device)
        weight = weight[:, 0] if weight.shape[1:] == (1,) else weight
    return Edges(source, target, limit, weight)


def read_connectivity(edge_index: Matrix) -> tuple[Tensor, Tensor, Any, list[int]]:
    """The unchecked sources and targets, and a sparse matrix's values and shape."""
    is_torch_sparse = isinstance(edge_index, Tensor) and edge_index.layout != torch.strided
    if is_torch_sparse or isinstance(edge_index, SparseTensor) or is_scipy(edge_index):
        return _read_matrix(edge_index)
    source, target, size = _read_pairs(edge_index)
    return source, target, None, [size, size]


def _read_pairs(edge_index: Matrix) -> tuple[Tensor, Tensor, int]:
    size = 0
    if isinstance(edge_index, EdgeIndex):
        size = max(n or 0 for n in edge_index.sparse_size())
        edge_index = edge_index.as_tensor()
    if not hasattr(edge_index, '__len__') or isinstance(edge_index, (str, Data)):
        raise TypeError(
            "'edge_index' must be a tensor of shape [2, num_edges] or a sparse 'adj_t' "
            f"(got '{type(edge_index).__name__}')"
        )
    pairs = as_tensor('edge_index', edge_index)
    pairs = pairs.t() if is_frame(edge_index) and pairs.size(1) == 2 else pairs  # A row an edge.
    if pairs.dim() != 2 or len(pairs) != 2:
        transposed = pairs.dim() == 2 and pairs.size(1) == 2
        raise ValueError(
            f"'edge_index' must have shape [2, num_edges] (got {list(pairs.shape)})"
            + (": transpose it, as with 'edge_index.t()'" if transposed else '')
        )
    return pairs[0], pairs[1], size


def _read_matrix(adj: Matrix) -> tuple[Tensor, Tensor, Any, list[int]]:
    """As in PyG, the rows of a SciPy matrix are sources, and those of a tensor are targets."""
    # PyG's `to_edge_index` would mark an uncoalesced input as coalesced.
    if is_scipy(adj):
        coo = adj.tocoo()
        col = as_tensor('adj', coo.row)
        row = as_tensor('adj', coo.col)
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
        (row, col) = adj._indices()
        values = adj._values()
    shape = list(adj.sizes() if isinstance(adj, SparseTensor) else adj.shape)[:2]
    return col, row, None if values is None or values.ndim > 1 else values, shape
