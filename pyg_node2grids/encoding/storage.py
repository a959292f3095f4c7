"""How grids are kept on `Data`, so that batching and saving leave them right.

These attributes end up in users' `pre_transform` caches: their meaning must not change.

- `grid`: the dense grids. It stands alone.
- `grid_offset`, int32 `[N, k]`: `id - row`, or 0 for an empty slot. Offsets survive batching.
- `grid_index`, `arange(N)`, and `grid_num_nodes`: they show removed or reordered nodes.
- `grid_theta`, `grid_fill`: one value, or in a batch one for each graph.
- `grid_layout`, `[graphs, widths]`: the `Layout`, if the grids have blocks.
- `grid_share`, `[N, 1 + k, 2]`: the pool weights, and as a third `CardSlots.center_weights`.
- `grid_x` and `grid_columns`: the scaled features, and the rest of each node's row. Without
  them, `x` holds both.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Batch, Data

from ..devices import CPU, check_memory
from ..features import DenseFeatures, Features, SparseFeatures, as_features, concatenate
from ..graph.stores import features_of
from .batch import Fusion, check_grid_memory
from .dense import Layout
from .grids import NodeGrids
from .placement import ScaledFeatures

NODE_KEYS = ('grid', 'grid_offset', 'grid_index', 'grid_share', 'grid_x', 'grid_columns')
GRAPH_KEYS = ('grid_num_nodes', 'grid_theta', 'grid_fill', 'grid_layout')


def store_grid(data: Data, grid: Tensor) -> None:
    _replace(data, {'grid': grid})


def store_table(data: Data, slots: Tensor, fusion: Fusion, **more: Any) -> None:
    """`slots` is int32 `[N, k]`, and `more` are further attributes."""
    index = torch.arange(len(slots), device=slots.device)
    values = {
        'grid_offset': (slots - index.int()[:, None]).masked_fill_(slots < 0, 0),
        'grid_index': index,
        'grid_num_nodes': len(slots),
        'grid_theta': fusion.theta,
        'grid_fill': fusion.fill,
    }
    if _is_whole_batch(data):
        counts = data.ptr.diff()
        values['grid_num_nodes'] = counts
        values['grid_theta'] = torch.full_like(counts, fusion.theta, dtype=torch.float)
        values['grid_fill'] = [fusion.fill] * len(counts)
    _replace(data, values | more)


def store_encoded(data: Data, grids: NodeGrids, layout: Layout, fusion: Fusion | None) -> Data:
    """Stores the grids of all nodes, and leaves `x` as it is."""
    grids = grids.to(grids.x.device)
    assert isinstance(grids.x, ScaledFeatures)
    more = {'grid_x': _storable(grids.x)}
    if fusion is None:
        more |= block_attributes(data, grids, layout)
        more['grid_columns'] = layout.write_nodes(grids)
    store_table(data, grids.slots, fusion or Fusion(0.0), **more)
    return data


def block_attributes(data: Data, grids: NodeGrids, layout: Layout) -> dict[str, Tensor]:
    """`grid_layout` and `grid_share`, of the grids of all nodes."""
    center = grids.blocks['center'].weights
    slots = grids.plain_slots
    assert center is not None
    weights = slots.weights
    if slots.center_weights is not None:
        weights = torch.cat([weights, slots.center_weights[..., None]], dim=2)
    share = torch.cat([F.pad(center, (0, weights.size(2) - 1)), weights], dim=1)
    num_graphs = data.num_graphs if _is_whole_batch(data) else 1
    return {'grid_layout': torch.tensor([layout] * num_graphs), 'grid_share': share}


def _storable(x: ScaledFeatures) -> Tensor | Features:
    """A dense or sparse tensor. Only what may not fit in memory stays where it is."""
    if x.x.is_large and not isinstance(x.x, (DenseFeatures, SparseFeatures)):
        return x
    if not x.is_sparse:
        cure = "Pass 'x' as a memory-mapped array."
        check_memory("A scaled copy of 'x'", 4 * x.num_rows * x.width, x.device, cure)
    scaled = x.narrow(0, x.num_rows)
    if isinstance(scaled, SparseFeatures):
        parts = (scaled.ptr, scaled.col, scaled.value)
        shape = (x.num_rows, x.width)
        return torch.sparse_csr_tensor(*parts, shape, check_invariants=False)
    return scaled.dense()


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


class Table(NamedTuple):
    """The attributes of one graph, or of several after one another."""

    x: Features
    offset: Tensor  # [N, k]
    fusion: Tensor  # [N, 2], as from `Fusion.weights`.
    layout: Layout | None = None
    columns: Tensor | None = None
    share: Tensor | None = None

    def grids(self) -> NodeGrids:
        device = self.x.device
        nodes = torch.arange(len(self.offset), device=device)
        offset = self.offset.to(device)
        slots = (offset + nodes.int()[:, None]).masked_fill_(offset == 0, -1)
        if self.layout is None or self.columns is None or self.share is None:
            return NodeGrids(self.x, nodes, slots, self.fusion.to(device))
        share = self.share.to(device)
        center_weights = share[:, 1:, 2] if self.layout.card_labels else None
        columns = self.columns.to(device)
        return self.layout.read_nodes(self.x, columns, slots, share[..., :2], center_weights)


def read_grids(graphs: Sequence[Data]) -> tuple[Tensor | NodeGrids, list[int]]:
    """The grids of all nodes, dense if they were stored so, and the size of each graph."""
    dense = [data.grid for data in graphs if 'grid' in data]
    tables = [_read_table(data) for data in graphs if 'grid' not in data]
    if dense and tables:
        raise ValueError("The graphs were transformed with different values of 'materialize'")
    shapes = {tuple(grid.shape[1:]) for grid in dense}
    shapes |= {(table.offset.size(1), *(table.layout or [table.x.width])) for table in tables}
    if len(shapes) > 1:
        raise ValueError(f'The graphs have grids of different shapes (k, f): {sorted(shapes)}')
    if tables:
        return _joined(tables).grids(), [len(table.offset) for table in tables]
    sizes = [len(grid) for grid in dense]
    if len(dense) == 1:
        return dense[0], sizes
    check_grid_memory((sum(sizes), *shapes.pop()), dense[0].dtype, dense[0].device)
    return torch.cat(dense), sizes


def _joined(tables: list[Table]) -> Table:
    if len(tables) == 1:
        return tables[0]
    x, offset, fusion, layout, columns, share = zip(*tables, strict=True)
    joined = Table(concatenate(x), torch.cat(offset), torch.cat(fusion))
    if layout[0] is None:
        return joined
    return joined._replace(layout=layout[0], columns=torch.cat(columns), share=torch.cat(share))


def _read_table(data: Data) -> Table:
    if 'grid_offset' not in data:
        raise ValueError(
            "The graph has no grid: apply 'Node2GridsTransform' or a 'GridEncoder', or call the "
            "net as 'model(data.x, data.edge_index)'. If the transform is a dataset's "
            "'pre_transform', the cache on disk is older than it: pass 'force_reload=True'"
        )
    x = as_features(data.grid_x) if 'grid_x' in data else features_of(data)
    offset = data.grid_offset
    counts = torch.as_tensor(data.grid_num_nodes, device=offset.device).view(-1)
    is_in_order = torch.equal(data.grid_index, torch.arange(len(offset), device=offset.device))
    if not (len(offset) == x.num_rows == int(counts.sum()) and is_in_order):
        raise ValueError(
            'The neighbour table is stale: nodes were removed, added or reordered after '
            "'Node2GridsTransform' or the encoder. Apply the transform last, or pass "
            "'materialize=True' for subgraph loaders"
        )

    table = Table(x, offset, _read_fusion(data, x.dtype, counts))
    if 'grid_layout' not in data:
        return table
    layout = Layout(*data.grid_layout[0].tolist())
    table = table._replace(layout=layout, share=data.grid_share)
    if 'grid_columns' in data:
        return table._replace(columns=data.grid_columns)
    features, columns = x.dense().tensor_split([layout.features], dim=1)
    return table._replace(x=as_features(features), columns=columns)


def _read_fusion(data: Data, dtype: torch.dtype, counts: Tensor) -> Tensor:
    thetas, fills = data.grid_theta, data.grid_fill
    thetas = thetas.view(-1).tolist() if isinstance(thetas, Tensor) else [thetas]
    while isinstance(fills, list) and isinstance(fills[0], list):  # A batch of batches.
        fills = [fill for inner in fills for fill in inner]
    if isinstance(fills, str):
        fills = [fills]
    fusions = [Fusion(*pair).weights(dtype, CPU) for pair in zip(thetas, fills, strict=True)]
    fusion = torch.cat(fusions).to(counts.device)
    if len(fusion) == 1:
        return fusion.expand(int(counts.sum()), 2)
    return fusion.repeat_interleave(counts, dim=0)
