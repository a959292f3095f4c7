"""The input of a fitted net, as tensors that a user's own code can pass to it."""

import copy
from dataclasses import replace

import torch
from torch_geometric.data import Data

from ..devices import check_memory
from ..encoding.batch import Fusion
from ..encoding.dense import PLAIN, Layout, channels_of, write_grid
from ..encoding.grids import NodeGrids
from ..encoding.state import State
from ..encoding.storage import block_attributes, store_grid, store_table
from ..features import as_features
from ..features.schema import SCHEMA_KEYS


def grids_of_nodes(grids: NodeGrids, materialize: bool) -> Data:
    """Only the `grid` and the `n_id` of these nodes."""
    batch = grids.to(grids.x.device).batch()
    grid = write_grid(batch) if materialize else batch.compact(distinct=False)
    return Data(grid=grid, n_id=batch.centers, num_nodes=len(batch))


def grids_by_block(grids: NodeGrids) -> Data:
    """The `n_id` of these nodes, and as their `grid` a tensor `[n, rows, width]` for each block."""
    device = grids.x.device
    width = Layout.of(channels_of(grids[:0].batch())).width
    check_memory('A dense grid', 8 * len(grids) * width, device, "Ask for fewer 'nodes' at a time.")
    batch = grids.to(device).batch()
    grid = {'center': grids.x.take(batch.centers).dense()[:, None]}
    grid |= {name: block.whole.float() for name, block in batch.blocks.items() if name not in PLAIN}
    return Data(grid=grid, n_id=batch.centers, num_nodes=len(batch))


def transformed_graph(data: Data, grids: NodeGrids, state: State, materialize: bool) -> Data:
    """A copy of `data` with the `grids` of all its nodes, and their whole rows as a dense `x`."""
    x, layout, fusion = grids.x, state.layout, state.options.fusion
    cure = "Use 'predict', which reads 'x' in parts."
    check_memory("A scaled copy of 'x'", 8 * x.num_rows * layout.width, x.device, cure)
    features = x.dense()
    grids = replace(grids.to(x.device), x=as_features(features))

    data = copy.copy(data)
    for key in SCHEMA_KEYS:  # They describe the user's own columns.
        data[key] = None
    if fusion is None:
        data.x = torch.cat([features, layout.write_nodes(grids)], dim=1)
    else:
        data.x = features.clone()  # Without scaling it would be the user's own.

    if materialize:
        store_grid(data, write_grid(grids.batch()))
    elif fusion is None:
        store_table(data, grids.slots, Fusion(0.0), **block_attributes(data, grids, layout))
    else:
        store_table(data, grids.slots, fusion)
    return data
