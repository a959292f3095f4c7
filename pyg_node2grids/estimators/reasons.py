"""`reasons` tells which columns moved each of many predictions the most.

It takes integrated gradients with the grid of another training node as each step's baseline. That
is known as expected gradients (Erion et al., "Improving performance of deep learning models with
axiomatic attribution priors and expected gradients", 2021).
"""

import math
import re
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..devices import CPU, check_memory
from ..encoding.effects import Named, without_value
from ..graph import Graph
from ..tasks import Regression
from .gradients import Inputs, explained, explained_outputs, inputs_of, integrate
from .model import Model

STEPS = 32
MAX_NODES, MAX_ELEMENTS = 2**16, 2**24  # At most so many nodes and inputs are explained at once.
TYPICAL_NODES = 2048  # The baselines and the typical values come from a sample of this size.
BYTES_PER_ROW = 100


def reasons(
    model: Model, graph: Graph, nodes: Tensor, top: int | None, target: Any, device: torch.device
) -> Any:
    """Does the work of `Estimator.reasons`, and returns its frame."""
    import pandas as pd

    sample = _typical_nodes(graph, model.settings.split)
    baselines = _baselines(model, graph, sample, device)
    names, usual = _values(model, graph, sample, device)
    typical = _typical(usual)
    del usual

    rows = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0), np.zeros(0))]
    for part in _parts(model, nodes) if len(nodes) > 0 else ():
        _, values, effects = _columns(model, graph, part, target, device, baselines)
        order = np.argsort(-np.abs(effects), axis=1, kind='stable')[:, :top]
        values, effects = (np.take_along_axis(array, order, 1) for array in (values, effects))
        is_kept = (np.nan_to_num(values) != 0) | (effects != 0) | (top is not None)
        if len(rows) == 1:
            count = math.ceil(is_kept.sum(1).mean())
            what = f'A table of {count:,} reasons for each of {len(nodes):,} nodes'
            check_memory(
                what, BYTES_PER_ROW * count * len(nodes), CPU, "Pass 'top', or fewer 'nodes'."
            )
        owners = part.numpy().repeat(is_kept.sum(1))
        rows.append((owners, order[is_kept], values[is_kept], effects[is_kept]))
    owners, order, values, effects = map(np.concatenate, zip(*rows, strict=True))
    frame = {'column': names[order], 'value': values, 'typical': typical[order], 'effect': effects}
    return pd.DataFrame(frame, graph.target.names(torch.from_numpy(owners)))


def feature_frame(model: Model, graph: Graph, nodes: Tensor, device: torch.device) -> Any:
    """Does the work of `Estimator.feature_frame`."""
    import pandas as pd

    columns = model.encoder.sources[-1].named_values(model.encoder.request(graph, nodes))
    if columns is None:
        names, values = _values(model, graph, nodes, device)
        columns = dict(zip(names, values.T, strict=True))
    identifiers: dict[str, Any] = {}
    for name, column in columns.items():
        identifier = re.sub(
            r'\W+', '_', name.replace(' - ', ' minus ').replace(' / ', ' over ')
        ).strip('_')
        while identifier in identifiers or not identifier:
            identifier += '_'
        identifiers[identifier] = column
    return pd.DataFrame(identifiers, graph.target.names(nodes))


def _parts(model: Model, nodes: Tensor) -> tuple[Tensor, ...]:
    """Splits `nodes` into parts that are small enough to be explained at once."""
    encoder = model.encoder
    blocks = [block for source in encoder.sources for block in source.channels.values()]
    width = sum(block.rows * block.width for block in blocks)
    num_rows = 1 + encoder.settings.k if encoder.sources[0].has_slots else 1
    width += num_rows * len(encoder.columns.names())
    return nodes.split(min(max(MAX_ELEMENTS // width, 1), MAX_NODES))


def _values(
    model: Model, graph: Graph, nodes: Tensor, device: torch.device
) -> tuple[ndarray, ndarray]:
    """Returns the names of the columns, and their values as `[n, names]`."""
    parts = []
    for part in _parts(model, nodes):
        names, values, _ = _columns(model, graph, part, None, device, None)
        what = f'A table of {len(names):,} columns for {len(nodes):,} nodes'
        check_memory(what, 16 * len(names) * len(nodes), CPU, "Pass fewer 'nodes'.")
        parts.append(values)
    return names, np.concatenate(parts)


def _typical_nodes(graph: Graph, split: int) -> Tensor:
    """Returns a fixed sample of the training nodes, or of all nodes if there are none."""
    nodes = graph.target.select('train_mask' if graph.target.has('train_mask') else None, split)
    nodes = nodes if len(nodes) > 0 else torch.arange(graph.num_nodes)
    order = torch.randperm(len(nodes), generator=torch.Generator().manual_seed(0))
    return nodes[order[:TYPICAL_NODES]]


def _baselines(model: Model, graph: Graph, sample: Tensor, device: torch.device) -> Inputs:
    """Returns the grids of `STEPS` nodes, at even quantiles of the predictions for `sample`.

    They come in a shuffled order. A mean grid would not do as a baseline: it is like no node, and a
    net's answer to it is arbitrary.
    """
    grids = model.encoder.encode(graph, sample)
    logits = model.infer(grids, device).cpu()
    order = explained(model.task, logits, torch.zeros_like(sample)).argsort(stable=True)
    shares = (torch.randperm(STEPS, generator=torch.Generator().manual_seed(0)) + 0.5) / STEPS
    at = order[(shares * len(sample)).long()].to(grids.x.device)
    return inputs_of(grids.moved(grids.x.device).batch(at))


def _typical(values: ndarray) -> ndarray:
    """Returns each column's median, or its mean if it has only zeros and ones."""
    typical = np.full(values.shape[1], np.nan)
    is_missing = np.isnan(values)
    are_flags = ((values == 0) | (values == 1) | is_missing).all(0)
    counts = len(values) - is_missing.sum(0)
    np.divide((values == 1).sum(0), counts, out=typical, where=counts > 0)
    typical[~are_flags] = np.nanmedian(values[:, ~are_flags], axis=0)
    return typical


def _columns(
    model: Model,
    graph: Graph,
    nodes: Tensor,
    target: Any,
    device: torch.device,
    baselines: Inputs | None,
) -> tuple[ndarray, ndarray, ndarray]:
    """Returns the distinct names of the columns, and their values and effects as `[n, names]`.

    Without `baselines`, all effects are 0.
    """
    encoder, task = model.encoder, model.task
    grids = encoder.encode(graph, nodes)
    logits = model.infer(grids, device).cpu()
    outputs = explained_outputs(task, logits, target)
    batch = grids.moved(grids.x.device).batch()
    baselines = baselines or {key: rows[:0] for key, rows in inputs_of(batch).items()}
    gradients = integrate(model, batch, outputs, baselines)
    request = encoder.request(graph, nodes)
    left = {name: gradients.effects(name) for name in gradients.blocks}
    parts: list[Named] = []
    for source in encoder.sources:
        parts += source.named_effects(request, gradients, left)
    parts += [without_value(name, effects.flatten(1)) for name, effects in left.items()]

    given = np.array([name for part in parts for name in part.names], object)
    names, first, at = np.unique(given, return_index=True, return_inverse=True)
    values = np.concatenate([np.asarray(part.values, float) for part in parts], axis=1)[:, first]
    effects = torch.zeros(values.shape, dtype=torch.double)
    effects.index_add_(1, torch.from_numpy(at), torch.cat([p.effects.double() for p in parts], 1))
    if not isinstance(task, Regression):
        usual = torch.tensor(task.prior).double()[outputs].logit(1e-6)
        effects *= _slope(explained(task, logits.double(), outputs), usual)[:, None]
    return names, values, effects.numpy()


def _slope(odds: Tensor, usual: Tensor) -> Tensor:
    """Returns the slope of the sigmoid's secant between the `usual` log odds and `odds`.

    It turns effects on the log odds into effects on the probability.
    """
    usual = usual.where((odds - usual).abs() > 1e-6, odds - 1e-6)
    return (odds.sigmoid() - usual.sigmoid()) / (odds - usual)
