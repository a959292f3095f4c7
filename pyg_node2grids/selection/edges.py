"""Every form of connectivity that PyG has, as two vectors of node ids."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.index import ptr2index
from torch_geometric.typing import SparseTensor

from ..checks import HETERO, MAX_NODES, check_choice, check_ids, check_int

FLOWS = ('source_to_target', 'target_to_source')
LOW = 2**32 - 1  # The second id of two that are packed into one int64.


class Edges(NamedTuple):
    """Checked edges `source -> target`, as int32 or int64 views of the input."""

    source: Tensor
    target: Tensor
    num_nodes: int

    def to(self, device: torch.device) -> 'Edges':
        return Edges(self.source.to(device), self.target.to(device), self.num_nodes)


def connectivity(data: Data) -> Any:
    for key in ('edge_index', 'adj_t'):
        if key in data:
            return data[key]
    raise ValueError("The graph has neither 'edge_index' nor 'adj_t'")


def as_edges(
    edge_index: Any, num_nodes: int | None = None, flow: str = 'source_to_target'
) -> Edges:
    check_choice('flow', flow, FLOWS)
    if isinstance(edge_index, (dict, HeteroData)):
        raise TypeError(HETERO)
    if not isinstance(edge_index, (Tensor, SparseTensor)):
        raise TypeError(
            "'edge_index' must be a tensor of shape [2, num_edges] or a sparse 'adj_t' "
            f"(got '{type(edge_index).__name__}')"
        )

    size = 0
    if isinstance(edge_index, SparseTensor) or edge_index.layout != torch.strided:
        source, target, size = _read_adj_t(edge_index)
    else:
        if isinstance(edge_index, EdgeIndex):
            size = max(n or 0 for n in edge_index.sparse_size())
            edge_index = edge_index.as_tensor()
        if edge_index.dim() != 2 or len(edge_index) != 2:
            transposed = edge_index.dim() == 2 and edge_index.size(1) == 2
            raise ValueError(
                f"'edge_index' must have shape [2, num_edges] (got {list(edge_index.shape)})"
                + (": pass 'edge_index.t()'" if transposed else '')
            )
        source, target = edge_index

    limit = MAX_NODES if num_nodes is None else check_int('num_nodes', num_nodes, 0, MAX_NODES)
    largest = max(check_ids('edge_index', ids, limit) for ids in (source, target))
    if num_nodes is None:
        limit = check_int('num_nodes', max(size, largest + 1), 0, MAX_NODES)
    if source.dtype != torch.int32:
        source, target = source.long(), target.long()
    if flow == 'target_to_source':
        source, target = target, source
    return Edges(source, target, limit)


def _read_adj_t(adj_t: Any) -> tuple[Tensor, Tensor, int]:
    # PyG's `to_edge_index` would mark an uncoalesced input as coalesced.
    if isinstance(adj_t, SparseTensor):
        row, col, _ = adj_t.coo()
    elif adj_t.layout == torch.sparse_csr:
        col = adj_t.col_indices()
        row = ptr2index(adj_t.crow_indices(), col.numel())
    elif adj_t.layout == torch.sparse_csc:
        row = adj_t.row_indices()
        col = ptr2index(adj_t.ccol_indices(), row.numel())
    else:
        row, col = adj_t.to_sparse_coo()._indices()
    if adj_t.size(0) != adj_t.size(1):
        raise ValueError(f"'adj_t' must be square (got [{adj_t.size(0)}, {adj_t.size(1)}])")
    return col, row, adj_t.size(0)
