"""How grids are kept on `Data`, so that batching and saving leave them right.

These attributes end up in users' `pre_transform` caches: their meaning must not change.

- `grid`: the dense grids. It stands alone.
- `grid_offset`, int32 `[N, k]`: `id - row`, or 0 for an empty slot. Offsets survive batching.
- `grid_index`, `arange(N)`, and `grid_num_nodes`: they show removed or reordered nodes.
- `grid_theta`, `grid_fill`: one value, or in a batch one for each graph.
- `grid_layout`, `[graphs, widths]`: the `Layout`, if the grids have blocks.
- `grid_share`, `[N, 1 + k, 2]`: the pool weights, and as a third `CardSlots.center_weights`.
- `grid_x` and `grid_columns`: the scaled features, and the rest of each node's row. What is not
  there stands in `x`.
- `grid_known`, bool `[N]`: the nodes whose labels are part of other nodes' grids.
- `grid_links`, `[graphs, 3]`: the numbers of nodes, edges and link labels when the grids were made.
  Only a graph that had link labels has it.
"""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData

from ..checks import HETERO
from ..devices import CPU, check_memory
from ..features import Features, ScaledFeatures, SparseFeatures, as_features, concatenate
from ..features.matrix import LazyFeatures
from ..graph import Nodes, read_graph
from ..graph.graph import as_graphs
from ..graph.ids import read_nodes
from ..graph.nodes import SCHEMA_KEYS, features_in
from ..typing import Graphs, Store
from .dense import Layout, layout_of, write_grid, write_nodes
from .grids import Fusion, Grids, check_grid_memory

ENCODER_KEYS = ('grid_share', 'grid_x', 'grid_columns', 'grid_known')  # The transform sets none.
NODE_KEYS = ('grid', 'grid_offset', 'grid_index', *ENCODER_KEYS)
GRAPH_KEYS = ('grid_num_nodes', 'grid_theta', 'grid_fill', 'grid_layout', 'grid_links')
LINK_LABELS = ('label_index', 'test_pos_edge_index')  # PyG's splits of edges use these endings.


def store_grid(data: Data, grid: Tensor, **attributes: Any) -> None:
    """Stores dense grids on `data`, with further `attributes`, in place of any earlier grids."""
    _set_attributes(data, {'grid': grid} | attributes)


def store_table(data: Data, slots: Tensor, fusion: Fusion, **attributes: Any) -> None:
    """Stores a neighbour table, int32 `[N, k]`, on `data`, in place of any earlier grids."""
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
    _set_attributes(data, values | attributes)


def store_encoded(data: Data, grids: Grids, fusion: Fusion | None, **attributes: Any) -> None:
    """Stores the grids of all nodes on `data`, but for their features."""
    grids = grids.moved(grids.x.device)
    if grids.blocks:
        layout = layout_of(grids)
        num_graphs = data.num_graphs if _is_whole_batch(data) else 1
        attributes['grid_layout'] = torch.tensor([layout] * num_graphs)
        attributes['grid_columns'], attributes['grid_share'] = write_nodes(grids, layout)
    store_table(data, grids.slots, fusion or Fusion(0.0), **attributes)


def transformed_graph(
    data: Data, grids: Grids, fusion: Fusion | None, materialize: bool, **attributes: Any
) -> Data:
    """Returns a copy of `data` with the `grids` of all nodes, and their scaled features as `x`."""
    cure = "Use 'predict', which reads 'x' in parts."
    check_memory("A scaled copy of 'x'", 8 * grids.x.num_rows * grids.x.width, grids.x.device, cure)
    data = copy.copy(data)
    for key in SCHEMA_KEYS:  # These attributes describe the user's columns, which `x` loses.
        data[key] = None
    data.x = grids.x.dense().clone()  # Without scaling, `dense` returns the user's own tensor.
    grids = replace(grids, x=as_features(data.x))
    if materialize:
        store_grid(data, write_grid(grids.batch()), **attributes)
    else:
        store_encoded(data, grids, fusion, **attributes)
    return data


def storable_features(x: Features) -> Tensor | Features:
    """Returns `x` as a dense or CSR tensor, unless it is lazy and may not fit in memory."""
    if isinstance(x, ScaledFeatures) and x.x.is_large and isinstance(x.x, LazyFeatures):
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
    """Whether `data` is a `Batch` that still has all nodes of its graphs."""
    return isinstance(data, Batch) and 'ptr' in data and int(data.ptr[-1]) == data.num_nodes


def _set_attributes(data: Data, values: dict[str, Any]) -> None:
    """Sets the `grid*` attributes in `values` on `data`, and deletes all others."""
    graph = data if isinstance(data, Data) else data._parent()  # A `HeteroData` gives one store.
    if labels := _link_labels(graph):
        num_graphs = data.num_graphs if _is_whole_batch(data) else 1
        values = values | {'grid_links': _sizes(graph, labels).repeat(num_graphs, 1)}
    keys = NODE_KEYS + GRAPH_KEYS
    for key in keys:
        data[key] = values.get(key)  # `None` deletes.
    if _is_whole_batch(data):
        # `to_data_list` reads these two dicts. They are copied, since the input shares them.
        ptr = data.ptr.cpu()
        slices = {key: value for key, value in data._slice_dict.items() if key not in keys}
        shifts = {key: value for key, value in data._inc_dict.items() if key not in keys}
        for key in values:
            slices[key] = ptr if key in NODE_KEYS else torch.arange(len(ptr))
            shifts[key] = ptr[:-1] if key == 'grid_index' else None
        data._slice_dict, data._inc_dict = slices, shifts


def encoded_nodes(data: Graphs) -> Nodes:
    """Returns the nodes that have grids: those of a `Data`, or one type of a `HeteroData`."""
    graphs = as_graphs(data, typed=True)
    for graph in graphs:
        check_link_labels(graph)
    if isinstance(graphs[0], Data):
        return read_graph(graphs).target
    encoded = [name for name, store in graphs[0].node_items() if 'grid_offset' in store]
    if len(encoded) != 1:
        raise TypeError(f'One node type must have grids (got {encoded}). {HETERO}')
    return read_graph(graphs, encoded[0]).target


def check_known_labels(store: Store, split: int | None) -> None:
    """Refuses grids that hold labels which have since left `train_mask`, as those would leak.

    Args:
        split: The column of a mask of shape `[N, splits]`. Without it, such a mask is not checked.
    """
    if 'grid_known' not in store or 'train_mask' not in store:
        return
    if split is None and getattr(store['train_mask'], 'ndim', 1) > 1:
        return
    leaked = store['grid_known'].to(CPU, copy=True)
    training = read_nodes('train_mask', store['train_mask'], store, len(leaked), split or 0)
    leaked[training.cpu()] = False
    if count := int(leaked.sum()):
        raise ValueError(
            f"The grids hold the labels of {count:,} nodes that 'train_mask' lacks now, "
            "so scores would be too high. Encode the graph again, with this mask and 'split'"
        )


def check_link_labels(graph: Data | HeteroData) -> None:
    """Refuses grids that are older than the link labels, as they hold the edges to predict."""
    labels = _link_labels(graph)
    for store in graph.node_stores if labels else []:
        if 'grid_links' in store:  # Only a further split gives up edges, but no node, for labels.
            nodes, edges, links = _sizes(graph, labels) - store['grid_links'].sum(0).cpu()
            is_sampled = any('input_id' in each for each in graph.stores)
            are_older = nodes == 0 and edges < 0 and links != 0 and not is_sampled
        else:  # Earlier releases left no mark, but a store has its attributes in order of age.
            earlier = takewhile(lambda key: key not in NODE_KEYS, store.keys())
            are_older = any(key in store for key in NODE_KEYS) and set(labels) - set(earlier)
        if are_older:
            raise ValueError(
                f'The grids are older than the link labels {list(labels)}, so they hold the edges '
                'to predict. Split the edges first, and then transform or encode each part'
            )


def _link_labels(graph: Data | HeteroData) -> Counter[str]:
    """Returns the number of pairs under each attribute that lists links to predict, as `[2, m]`.

    `RandomLinkSplit` stores them as 'edge_label_index', or beside any other `key` as 'key_index'.
    The pairs that a link loader adds after its 'input_id' are not held out, so they do not count.
    """
    counts: Counter[str] = Counter()
    for store in graph.stores:
        for key in takewhile(lambda key: key != 'input_id', store.keys()):
            has_values = key.endswith('_index') and key.removesuffix('_index') in store
            shape: tuple[int, ...] = getattr(store[key], 'shape', ())
            if (has_values or key.endswith(LINK_LABELS)) and shape[:-1] == (2,):
                counts[key] += shape[-1]
    return counts


def _sizes(graph: Data | HeteroData, labels: Counter[str]) -> Tensor:
    """Returns the numbers of nodes, edges and link labels, which are a row of `grid_links`."""
    return torch.tensor([graph.num_nodes or 0, graph.num_edges, labels.total()])


def read_grids(stores: Sequence[Store]) -> Tensor | Grids:
    """Returns the grids of all nodes of some graphs, as a dense tensor if they were stored so."""
    written = [store['grid'] for store in stores if 'grid' in store]
    tables = [_read_table(store) for store in stores if 'grid' not in store]
    if written and tables:
        raise ValueError("The graphs were transformed with different values of 'materialize'")
    shapes = {tuple(grid.shape[1:]) for grid in written}
    shapes |= {(t.offset.size(1), *(t.layout or [t.x.width])) for t in tables}
    if len(shapes) > 1:
        raise ValueError(f'The graphs have grids of different shapes (k, f): {sorted(shapes)}')
    if tables:
        return grids_of(tables)
    if len(written) > 1:
        shape = sum(map(len, written)), *shapes.pop()
        check_grid_memory(shape, written[0].dtype, written[0].device)
    return _cat(written, written[0].device)


class StoredTable(NamedTuple):
    """The neighbour table of one graph, with its features and its other `grid_*` attributes."""

    x: Features
    offset: Tensor  # [N, k]
    fusion: Tensor  # [N, 2], as from `Fusion.weights`.
    layout: Layout | None = None
    columns: Tensor | None = None
    share: Tensor | None = None


def grids_of(tables: Sequence[StoredTable]) -> Grids:
    """Returns the grids of the disjoint union of the graphs that have these `tables`."""
    parts, offsets, fusions, (layout, *_), columns, shares = zip(*tables, strict=True)
    x = concatenate(parts)
    offset = _cat(offsets, x.device)
    nodes = torch.arange(len(offset), device=x.device)
    slots = (offset + nodes.int()[:, None]).masked_fill_(offset == 0, -1)
    if layout is None:
        return Grids(x, nodes, slots, _cat(fusions, x.device))
    blocks = layout.read_nodes(_cat(columns, x.device), slots, _cat(shares, x.device))
    return Grids(x, nodes, slots, blocks=blocks)


def _cat(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    """Returns the concatenation of `parts` on `device`, without a needless copy of a single one."""
    return (parts[0] if len(parts) == 1 else torch.cat(list(parts))).to(device)


def _read_table(data: Store) -> StoredTable:
    """Returns the table that is stored on one graph, and refuses one that is missing or stale."""
    if 'grid_offset' not in data:
        raise ValueError(
            "The graph has no grid: apply 'Node2GridsTransform' or a 'GridEncoder', or call the "
            "paper's net as 'model(data.x, data.edge_index)'. If the transform is a dataset's "
            "'pre_transform', the cache on disk is older than it: pass 'force_reload=True'"
        )
    x = as_features(data['grid_x']) if 'grid_x' in data else features_in(data).features()
    offset = data['grid_offset']
    counts = torch.as_tensor(data['grid_num_nodes'], device=offset.device).view(-1)
    is_in_order = torch.equal(data['grid_index'], torch.arange(len(offset), device=offset.device))
    if not (len(offset) == x.num_rows == int(counts.sum()) and is_in_order):
        raise ValueError(
            'The neighbour table is stale: nodes were removed, added or reordered after '
            "'Node2GridsTransform' or the encoder. Apply the transform last, or pass "
            "'materialize=True' for subgraph loaders"
        )

    fusion = _read_fusion(data, x.dtype, counts)
    if 'grid_layout' not in data:
        return StoredTable(x, offset, fusion)
    layout = Layout(*data['grid_layout'][0].tolist())
    if (columns := data.get('grid_columns')) is None:
        features, columns = x.dense().tensor_split([layout.features], dim=1)
        x = as_features(features)
    return StoredTable(x, offset, fusion, layout, columns, data['grid_share'])


def _read_fusion(data: Store, dtype: torch.dtype, counts: Tensor) -> Tensor:
    """Returns each node's fusion weights, as `[N, 2]`. `counts` has the size of each graph."""
    thetas, fills = data['grid_theta'], data['grid_fill']
    thetas = thetas.view(-1).tolist() if isinstance(thetas, Tensor) else [thetas]
    while isinstance(fills, list) and isinstance(fills[0], list):  # A batch of batches nests.
        fills = [fill for inner in fills for fill in inner]
    if isinstance(fills, str):
        fills = [fills]
    fusions = [Fusion(*pair).weights(dtype, CPU) for pair in zip(thetas, fills, strict=True)]
    fusion = torch.cat(fusions).to(counts.device)
    if len(fusion) == 1:
        return fusion.expand(int(counts.sum()), 2)
    return fusion.repeat_interleave(counts, dim=0)
