"""`explain` tells which nodes, features and blocks moved one prediction.

It takes integrated gradients over the node's grid, from a baseline with scaled features of zero and
no known labels. The sources then hand the effects on.
"""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.explain import Explanation

from ..devices import CPU, check_memory
from ..encoding import Grids
from ..graph import Graph
from ..graph.ids import ID_KEYS
from .gradients import Inputs, explained_outputs, inputs_of, integrate
from .model import Model

STEPS = 64


@torch.inference_mode(False)
@torch.enable_grad()
def explain(
    model: Model, graph: Graph, node: Tensor, target: Any, device: torch.device
) -> Explanation:
    """Does the work of `Estimator.explain`, for a `node` of shape `[1]`."""
    encoder, task = model.encoder, model.task
    first = encoder.sources[0]
    shape = graph.num_nodes if first.has_slots else 1, len(encoder.columns.names())
    on_path = 4 * STEPS * (1 + encoder.settings.k)  # The rows of inputs and of their gradients.
    what = f"An explanation, with a 'node_mask' of shape {list(shape)},"
    cure = "Explain the node in a subgraph of three hops around it: see 'k_hop_subgraph'."
    check_memory(what, 4 * (shape[0] + on_path) * shape[1], CPU, cure)
    grids = encoder.encode(graph, node)
    logits = model.infer(grids, device).cpu()
    output = explained_outputs(task, logits, target)
    grids = grids.moved(grids.x.device).batch()
    gradients = integrate(model, grids, output, _baseline(model, grids))

    request = encoder.request(graph, node)
    of_rows = gradients.of_rows[0].sum(1)
    effects = {'center': float(of_rows[0])}
    if first.has_slots:
        effects['slots'] = float(of_rows[1:].sum())
    for source in encoder.sources:
        for name, effect in source.block_effects(request, gradients):
            effects[name] = effects.get(name, 0.0) + effect

    ids = graph.target.ids
    return Explanation(
        block_effects=effects,
        index=node,
        prediction=task.predict(logits),
        target_name=str((task.names or range(task.out_channels))[int(output)]),
        num_nodes=graph.num_nodes,
        **{key: ids[key] for key in ID_KEYS if graph.target.has_ids and key in ids},
    ).update(first.masks(request, grids, gradients))


def _baseline(model: Model, grid: Grids) -> Inputs:
    """Returns the baseline of one `grid`, with the same row for each step."""
    inputs = inputs_of(grid)
    baseline = {key: torch.zeros_like(values) for key, values in inputs.items()}
    for source in model.encoder.sources:
        for name in source.channels:
            if (name, 'columns') in inputs:
                baseline[name, 'columns'] = source.neutral(name, inputs[name, 'columns'])
    return {key: values.expand(STEPS, -1, -1) for key, values in baseline.items()}
