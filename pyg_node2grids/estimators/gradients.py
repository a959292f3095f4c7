"""Integrated gradients over grids.

The effect of a value is its distance from a baseline, times the mean gradient on the straight path
between the two (Sundararajan, Taly and Yan, "Axiomatic Attribution for Deep Networks", 2017). The
effects add up to the output less that of the baseline.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..encoding import Block, Grids
from ..encoding.effects import Gradients
from ..features import as_features
from ..tasks import Classes, Regression, Task
from .model import Model

PASS_ELEMENTS = 2**22  # The steps that go through the net at once have about this many inputs.
ROWS = '', 'rows'  # The key of the features, which belong to no block.
Inputs = dict[tuple[str, str], Tensor]  # The keys are the names of a block and of its field.


def explained_outputs(task: Task, logits: Tensor, target: Any) -> Tensor:
    """Returns the position of the output to explain in each row of `logits`, as `[n]`.

    Without a `target`, that is the most likely class or label, or a regression's first column.
    """
    names = list(task.names or range(task.out_channels))
    if target is None:
        likeliest = logits.argmax(1)
        return torch.zeros_like(likeliest) if isinstance(task, Regression) else likeliest
    if target not in names:
        raise ValueError(f"'target' must be one of {names} (got {target!r})")
    return torch.full((len(logits),), names.index(target))


def explained(task: Task, logits: Tensor, outputs: Tensor) -> Tensor:
    """Returns the `[n]` numbers that are explained, for each row's position in `outputs`.

    They are the log odds of a class or a label, or a regression's value on the scale of `y`.
    """
    at = outputs[:, None]
    if isinstance(task, Regression):
        return (task.outputs(logits) * logits.new_tensor(task.spread)).gather(1, at)[:, 0]
    chosen = logits.gather(1, at)[:, 0]
    if isinstance(task, Classes):
        return chosen - logits.scatter(1, at, -torch.inf).logsumexp(1)
    return chosen


def inputs_of(grids: Grids) -> Inputs:
    """Returns the features and the blocks' values of a batch, each of shape `[n, rows, width]`."""
    rows = grids.x.take(grids.rows_read().view(-1)).dense().detach()
    inputs = {ROWS: rows.view(len(grids), 1 + grids.shape[1], -1)}
    for name, block in grids.blocks.items():
        parts = {'columns': block.columns, 'labels': block.labels}
        inputs |= {(name, key): part.float() for key, part in parts.items() if part is not None}
    return inputs


@torch.inference_mode(False)
@torch.enable_grad()
def integrate(model: Model, grids: Grids, outputs: Tensor, baselines: Inputs) -> Gradients:
    """Returns the integrated gradients of a batch of `grids`, by the midpoint rule.

    Args:
        outputs: The position of the output to explain in each grid, of shape `[n]`.
        baselines: The baseline of each step, of shape `[steps, rows, width]`. Step `i` lies
            `(i + 0.5) / steps` of the way from its baseline to a grid. With no steps, all
            gradients are 0.
    """
    device = model.net.lin2.weight.device
    n, steps = len(grids), len(baselines[ROWS])
    ends = {key: t.to(device, copy=True) for key, t in inputs_of(grids).items()}
    x = as_features(ends[ROWS].flatten(0, 1))
    grids = replace(grids, x=x).to(device).over(x)
    gradients = {key: torch.zeros_like(end) for key, end in ends.items()}
    effects = {key: torch.zeros_like(end) for key, end in ends.items()}

    size = max(PASS_ELEMENTS // sum(end.numel() for end in ends.values()), 1)
    for first in range(0, steps, size):
        at = torch.arange(first, min(first + size, steps))
        rest = (1 - (at + 0.5) / steps).to(device).view(-1, 1, 1, 1)
        moved = {key: ends[key] - baselines[key].cpu()[at, None].to(device) for key in ends}
        on_path = {key: ends[key] - rest * moved[key] for key in ends}
        inputs = {key: values.flatten(0, 1).requires_grad_() for key, values in on_path.items()}
        batch = grids.batch(torch.arange(n, device=device).repeat(len(at)))
        batch = replace(batch, blocks=_as_blocks(inputs, batch))
        logits = model.net.eval()(batch.over(as_features(inputs[ROWS].flatten(0, 1))))
        total = explained(model.task, logits, outputs.to(device).repeat(len(at))).sum() / steps
        on_inputs = torch.autograd.grad(total, list(inputs.values()), materialize_grads=True)
        for key, gradient in zip(inputs, on_inputs, strict=True):
            # In torch 2.8, the zeros for an unused input require gradients themselves.
            by_step = gradient.detach().view_as(moved[key])
            gradients[key] += by_step.sum(0)
            effects[key] += (by_step * moved[key]).sum(0)

    fields: list[Any] = []
    for values in (ends, gradients, effects):
        on_host = {key: t.cpu() for key, t in values.items()}
        fields += [on_host[ROWS], _as_blocks(on_host, grids.to('cpu'))]
    return Gradients(*fields)


def _as_blocks(values: Inputs, grids: Grids) -> dict[str, Block]:
    """Returns `values` as blocks, which have the pool weights of those in `grids`."""
    return {
        name: Block(values.get((name, 'columns')), values.get((name, 'labels')), block.weights)
        for name, block in grids.blocks.items()
    }
