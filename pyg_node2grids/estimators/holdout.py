"""Holds out labels where the user gave nothing to validate on.

A first run trains on most labels, and the rest tell how long to train, and how to blend and to
calibrate. `fit` then refits on all labels.
"""

from dataclasses import replace

import torch
from torch_geometric.utils import index_to_mask

from ..graph import Graph, Split
from ..graph.labels import Labelled, relative
from ..graph.splitting import validation_part
from ..tasks import Classes
from ..training.loop import epoch_rank
from .blend import MIN_LABELS
from .preparation import Plan
from .presets import Call
from .run import Run


def with_held_out(split: Split, call: Call, seed: int) -> Split | None:
    """Returns the split of the first run, or `None` if there is to be no such run."""
    train, graph = split.train, split.train.graph
    is_open = any(recipes[0].epochs == 'auto' for recipes in call.candidates.values())
    if len(split.val.nodes) > 0 or len(train.nodes) < MIN_LABELS or not is_open:
        return None
    has_classes = isinstance(split.task, Classes)
    strata = train.y if has_classes else torch.zeros_like(train.nodes)
    try:
        parts = validation_part(graph, train.nodes, strata, seed, call.lead.label_delay)
    except ValueError:  # The gap leaves nothing to train on. Other causes are raised again later.
        return None
    if has_classes and any(len(train.y[part].unique()) < 2 for part in parts):
        return None

    kept = train.masked[~torch.isin(train.masked, train.nodes[~parts[0]])]
    graph = _with_training(graph, index_to_mask(kept, graph.num_nodes))

    def labelled(masked: torch.Tensor, part: torch.Tensor) -> Labelled:
        weight = None if train.weight is None else relative(train.weight[part])
        return Labelled(graph, masked, train.nodes[part], train.y[part], weight)

    return Split(labelled(kept, parts[0]), labelled(train.nodes[parts[1]], parts[1]), split.task)


def _with_training(graph: Graph, mask: torch.Tensor) -> Graph:
    """Returns `graph` with `mask` as its `train_mask`, so that held-out labels are no input."""
    target = graph.target
    if not target.has('train_mask'):
        return graph
    pairs = zip(target.stores, mask.split(target.sizes), strict=True)
    target = replace(target, stores=[{**store, 'train_mask': part} for store, part in pairs])
    return replace(graph, nodes=graph.nodes | {graph.target_type: target}, memo={})


def learned(run: Run) -> Plan:
    """Returns the nets that a finished first run has kept, and the weights of all its members.

    Each net's recipe has its best epoch and its calibration.
    """
    model = run.result()
    assert model is not None and model.mix is not None
    weights = {name: weight for name, weight in model.mix.weights.items() if name in run.linear}
    recipes = []
    for new, old in enumerate(model.mix.ranking(len(model.members))):
        settings, history = model.members[old].settings, model.members[old].history
        epochs = int(max(history, key=epoch_rank)['epoch'])
        calibrate = settings.calibrate and run.factors[old]
        recipes.append(replace(settings, epochs=epochs, calibrate=calibrate))
        weights[new] = model.mix.weights.get(old, 0.0)
    return recipes, weights
