"""The columns that moved each of many predictions the most, as a table."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..devices import CPU, check_memory
from ..encoding.effects import without_value
from ..graph import Graph
from ..tasks import Regression
from .gradients import Inputs, explained, explained_outputs, inputs_of, integrate
from .model import Model

STEPS = 32
MAX_NODES, MAX_ELEMENTS = 2**16, 2**24  # At a time.
TYPICAL_NODES = 2048
BYTES_PER_ROW = 100


def reasons(
    model: Model, graph: Graph, nodes: Tensor, top: int | None, target: Any, device: torch.device
) -> Any:
    """See `Estimator.reasons`."""
    import pandas as pd

    encoder = model.encoder
    width = sum(c.rows * c.width for each in encoder.sources for c in each.channels.values())
    num_rows = 1 + encoder.settings.k if encoder.sources[0].has_slots else 1
    width += num_rows * len(encoder.columns.names())
    size = min(max(MAX_ELEMENTS // width, 1), MAX_NODES)

    sample = _typical_nodes(graph, model.settings.split)
    starts = _starts(model, graph, sample, device)
    no_steps = {key: start[:0] for key, start in starts.items()}
    parts = [_columns(model, graph, part, target, device, no_steps) for part in sample.split(size)]
    names, typical = parts[0][0], _typical(np.concatenate([part[1] for part in parts]))
    top = len(names) if top is None else min(top, len(names))
    what = f'A table of {top:,} reasons for each of {len(nodes):,} nodes'
    check_memory(what, BYTES_PER_ROW * top * len(nodes), CPU, "Pass 'top', or fewer 'nodes'.")

    found = [(np.zeros(0, int), np.zeros(0), np.zeros(0))]
    for part in nodes.split(size) if len(nodes) > 0 else ():
        _, values, effects = _columns(model, graph, part, target, device, starts)
        order = np.argsort(-np.abs(effects), axis=1, kind='stable')[:, :top]
        values, effects = (np.take_along_axis(each, order, 1) for each in (values, effects))
        found.append((order.reshape(-1), values.reshape(-1), effects.reshape(-1)))
    order, values, effects = map(np.concatenate, zip(*found, strict=True))
    table = {'column': names[order], 'value': values, 'typical': typical[order], 'effect': effects}
    return pd.DataFrame(table, graph.target.names(nodes.repeat_interleave(top)))


def _typical_nodes(graph: Graph, split: int) -> Tensor:
    nodes = graph.target.select('train_mask' if graph.target.has('train_mask') else None, split)
    nodes = nodes if len(nodes) > 0 else torch.arange(graph.num_nodes)
    order = torch.randperm(len(nodes), generator=torch.Generator().manual_seed(0))
    return nodes[order[:TYPICAL_NODES]]


def _starts(model: Model, graph: Graph, sample: Tensor, device: torch.device) -> Inputs:
    """The grids of some nodes, spread evenly over the predictions for `sample`, in no order.

    A mean grid would not do: it is like no node, and a net's answer to it is arbitrary.
    """
    grids = model.encoder.encode(graph, sample)
    logits = model.infer(grids, device).cpu()
    order = explained(model.task, logits, torch.zeros_like(sample)).argsort(stable=True)
    shares = (torch.randperm(STEPS, generator=torch.Generator().manual_seed(0)) + 0.5) / STEPS
    at = order[(shares * len(sample)).long()].to(grids.x.device)
    return inputs_of(grids.moved(grids.x.device).batch(at))


def _typical(values: ndarray) -> ndarray:
    """Each column's median, or its mean if it has only zeros and ones."""
    import pandas as pd

    table = pd.DataFrame(values).dropna(axis=1, how='all')
    typical = table.median().where(~(table.isin([0, 1]) | table.isna()).all(), table.mean())
    return typical.reindex(range(values.shape[1])).to_numpy()


def _columns(
    model: Model, graph: Graph, nodes: Tensor, target: Any, device: torch.device, starts: Inputs
) -> tuple[ndarray, ndarray, ndarray]:
    """The distinct names, and the values and the effects `[n, names]`."""
    encoder, task = model.encoder, model.task
    grids = encoder.encode(graph, nodes)
    logits = model.infer(grids, device).cpu()
    outputs = explained_outputs(task, logits, target)
    gradients = integrate(model, grids.moved(grids.x.device).batch(), outputs, starts)
    request = encoder.request(graph, nodes)
    left = {name: gradients.effects(name) for name in gradients.blocks}
    parts = [p for each in encoder.sources for p in each.named_effects(request, gradients, left)]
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
    """`[n]`: the chance that a step in the log odds is worth, between the `usual` and `odds`."""
    usual = usual.where((odds - usual).abs() > 1e-6, odds - 1e-6)
    return (odds.sigmoid() - usual.sigmoid()) / (odds - usual)
