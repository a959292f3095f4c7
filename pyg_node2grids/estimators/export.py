"""The input of a fitted net, as tensors that a user's own code can pass to it."""

import copy
from dataclasses import replace

import torch
from torch_geometric.data import Data

from ..features import as_features
from ..features.placement import ScaledFeatures
from ..grid import GridBatch
from ..memory import check_memory
from ..storage import store_grid, store_table
from ..training.encoder import NodeSet
from .fitted import Fitted


def scaled_grids(fitted: Fitted, found: NodeSet) -> GridBatch:
    """In float32 on the device of `x`, whose rows are scaled as they are read."""
    x = ScaledFeatures(found.x, fitted.encoder.scaler, torch.float)
    slots, context = found.slots.apply(lambda t: t.to(x.device)), None
    if found.surroundings is not None:
        at = torch.arange(len(found), device=x.device)
        context = found.surroundings.to(x.device).context(at, slots)
    fusion = fitted.settings.fusion().weights(x.dtype, x.device)
    return GridBatch(x, found.nodes.to(x.device), slots, fusion, context=context)


def grids_of_nodes(fitted: Fitted, found: NodeSet, materialize: bool) -> Data:
    grids = scaled_grids(fitted, found)
    grid = grids.dense() if materialize else grids.compact(distinct=False)
    return Data(grid=grid, n_id=grids.centers, num_nodes=len(found))


def transformed_graph(fitted: Fitted, data: Data, everyone: NodeSet, materialize: bool) -> Data:
    layout, x, around = fitted.encoder.layout, everyone.x, everyone.surroundings
    cure = "Use 'predict', which reads 'x' in parts."
    check_memory("A scaled copy of 'x'", 8 * x.num_rows * layout.width, x.device, cure)
    data = copy.copy(data)
    data.x = ScaledFeatures(x, fitted.encoder.scaler, torch.float).dense()
    data.feature_names = data.feature_columns = None  # They named the user's own columns.
    if materialize:
        store_grid(data, replace(scaled_grids(fitted, everyone), x=as_features(data.x)).dense())
    else:
        slots = everyone.slots.apply(lambda t: t.to(x.device))
        store_table(data, slots, fitted.settings.fusion(), None if around is None else layout)
    if around is None:
        data.x = data.x.clone()  # Without scaling it would be the user's own.
    else:
        around = around.to(x.device)
        data.x = torch.cat(
            [data.x, around.notes[around.rows[:, 0]], around.means.flatten(1)], dim=1
        )
    return data
