"""How a neighbour table is kept on `Data`, so that batching and saving leave it right.

These attributes end up in users' `pre_transform` caches: their meaning must not change.

- `grid_offset`, int32 `[N, k]`: `id - row`, or 0 for an empty slot. Offsets survive batching.
- `grid_index`, `arange(N)`, and `grid_num_nodes`: they show removed or reordered nodes.
- `grid_theta`, `grid_fill`: one value, or in a batch one for each graph.
- `grid_share`, `[N, 1 + k, 2]`, and `grid_layout`, `[graphs, 3]`: only if `x` holds a context.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data

from .devices import CPU
from .features import Features, Layout, as_features, concatenate, features_of
from .grid import Fusion, GridBatch, described_grids
from .selection import Slots

NODE_KEYS = ('grid', 'grid_offset', 'grid_index', 'grid_share')
GRAPH_KEYS = ('grid_num_nodes', 'grid_theta', 'grid_fill', 'grid_layout')


def store_grid(data: Data, grid: Tensor) -> None:
    _replace(data, {'grid': grid})


def store_table(data: Data, slots: Slots, fusion: Fusion, layout: Layout | None = None) -> None:
    neighbors, (theta, fill) = slots.ids, fusion
    index = torch.arange(len(neighbors), device=neighbors.device)
    offset = (neighbors - index.int()[:, None]).masked_fill_(neighbors < 0, 0)
    per_graph: tuple[Any, ...] = (len(neighbors), theta, fill)
    if _is_whole_batch(data):
        count = data.ptr.diff()
        per_graph = (count, torch.full_like(count, theta, dtype=torch.float), [fill] * len(count))
    values = dict(zip(GRAPH_KEYS, per_graph, strict=False))
    if layout is not None:
        layouts = [layout] * (data.num_graphs if _is_whole_batch(data) else 1)
        values |= {'grid_share': slots.shares(), 'grid_layout': torch.tensor(layouts)}
    _replace(data, {'grid_offset': offset, 'grid_index': index, **values})


def _is_whole_batch(data: Data) -> bool:
    return isinstance(data, Batch) and 'ptr' in data and int(data.ptr[-1]) == data.num_nodes


def _replace(data: Data, values: dict[str, Any]) -> None:
    keys = NODE_KEYS + GRAPH_KEYS
    for key in keys:
        data[key] = values.get(key)  # `None` deletes.
    if _is_whole_batch(data):  # Keep `to_data_list` working, and the input's records as they are.
        ptr = data.ptr.cpu()
        slices = {key: value for key, value in data._slice_dict.items() if key not in keys}
        shifts = {key: value for key, value in data._inc_dict.items() if key not in keys}
        for key in values:
            slices[key] = ptr if key in NODE_KEYS else torch.arange(len(ptr))
            shifts[key] = ptr[:-1] if key == 'grid_index' else None
        data._slice_dict, data._inc_dict = slices, shifts


@dataclass(frozen=True)
class StoredTable:
    x: Features
    offset: Tensor  # [N, k]
    fusion: Tensor  # [N, 2]: theta, and the centre's weight in an empty slot.
    shares: Tensor | None = None
    layout: Layout | None = None

    def grids(self, nodes: Tensor | None = None) -> GridBatch:
        if nodes is None:
            nodes = torch.arange(len(self.offset), device=self.offset.device)
        offset, device = self.offset[nodes], self.x.device
        ids = (offset + nodes.int()[:, None]).masked_fill_(offset == 0, -1)
        if self.layout is not None and self.shares is not None:
            tensors = (t.to(device) for t in (nodes, ids, self.shares[nodes]))
            return described_grids(self.x.dense(), self.layout, *tensors)
        fusion = self.fusion[nodes].to(device)
        return GridBatch(self.x, nodes.to(device), Slots(ids.to(device)), fusion)

    @classmethod
    def cat(cls, tables: Sequence['StoredTable']) -> 'StoredTable':
        if len(tables) == 1:
            return tables[0]
        shares = [table.shares for table in tables if table.shares is not None]
        x = concatenate([table.x for table in tables])
        return cls(
            as_features(x.dense()) if shares else x,
            torch.cat([table.offset for table in tables]),
            torch.cat([table.fusion for table in tables]),
            torch.cat(shares) if shares else None,
            tables[0].layout,
        )


def read_grids(data: Data) -> Tensor | StoredTable:
    """The dense grid if there is one, else the table, which must not be stale."""
    if 'grid' in data:
        return data.grid
    if 'grid_offset' not in data:
        raise ValueError(
            "The graph has no grid: apply 'Node2GridsTransform', or call the net as "
            "'model(data.x, data.edge_index)'. If the transform is a dataset's 'pre_transform', "
            "the cache on disk is older than it: pass 'force_reload=True'"
        )
    x, offset = features_of(data), data.grid_offset
    counts = torch.as_tensor(data.grid_num_nodes, device=offset.device).view(-1)
    if not (
        len(offset) == x.num_rows == int(counts.sum())
        and torch.equal(data.grid_index, torch.arange(len(offset), device=offset.device))
    ):
        raise ValueError(
            'The neighbour table is stale: nodes were removed, added or reordered after '
            "'Node2GridsTransform'. Apply the transform last, or pass 'materialize=True' "
            'for subgraph loaders'
        )

    thetas = data.grid_theta
    thetas = thetas.view(-1).tolist() if isinstance(thetas, Tensor) else [thetas]
    fills = data.grid_fill
    while isinstance(fills, list) and isinstance(fills[0], list):  # A batch of batches.
        fills = [fill for inner in fills for fill in inner]
    fills = [fills] if isinstance(fills, str) else fills
    fusions = (Fusion(*pair) for pair in zip(thetas, fills, strict=True))
    fusion = torch.cat([each.weights(x.dtype, CPU) for each in fusions]).to(offset.device)
    is_one = len(fusion) == 1
    fusion = fusion.expand(len(offset), 2) if is_one else fusion.repeat_interleave(counts, dim=0)
    if 'grid_share' not in data:
        return StoredTable(x, offset, fusion)
    return StoredTable(x, offset, fusion, data.grid_share, Layout(*data.grid_layout[0].tolist()))
