"""Integrated gradients over grids: how each value moves an output on the way to its own."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..encoding import Block, Grids
from ..encoding.effects import Gradients
from ..features import as_features
from ..tasks import Classes, Regression, Task
from .model import Model

PASS_ELEMENTS = 2**22
ROWS = '', 'rows'
Inputs = dict[tuple[str, str], Tensor]  # By their block and their field, and the `ROWS`.


def explained_outputs(task: Task, logits: Tensor, target: Any) -> Tensor:
    """`[n]`: the place of `target`, by default of the most likely class or label, or else 0."""
    names = list(task.names or range(task.out_channels))
    if target is None:
        return logits.argmax(1) * (not isinstance(task, Regression))
    if target not in names:
        raise ValueError(f"'target' must be one of {names} (got {target!r})")
    return torch.full((len(logits),), names.index(target))


def explained(task: Task, logits: Tensor, outputs: Tensor) -> Tensor:
    """`[n]`: the log odds of each row's class or label in `outputs`, or a value in its units."""
    at = outputs[:, None]
    if isinstance(task, Regression):
        return (task.outputs(logits) * logits.new_tensor(task.spread)).gather(1, at)[:, 0]
    own = logits.gather(1, at)[:, 0]
    return (
        own - logits.scatter(1, at, -torch.inf).logsumexp(1) if isinstance(task, Classes) else own
    )


def inputs_of(grids: Grids) -> Inputs:
    """Of a batch, each `[n, rows, width]`."""
    rows = grids.x.take(grids.rows_read().view(-1)).dense().detach()
    return {ROWS: rows.view(len(grids), 1 + grids.shape[1], -1)} | {
        (name, part): values.float()
        for name, block in grids.blocks.items()
        for part in ('columns', 'labels')
        if (values := getattr(block, part)) is not None
    }


@torch.inference_mode(False)
@torch.enable_grad()
def integrate(model: Model, grids: Grids, outputs: Tensor, starts: Inputs) -> Gradients:
    """For the `outputs` `[n]` of a batch of `grids`.

    Each of `starts` has a row for each step, from which that step's share of the way is gone.
    """
    device, n, steps = model.net.lin2.weight.device, len(grids), len(starts[ROWS])
    ends = {key: t.to(device, copy=True) for key, t in inputs_of(grids).items()}
    x = as_features(ends[ROWS].flatten(0, 1))
    grids = replace(grids, x=x).to(device).over(x)
    gradients = {key: torch.zeros_like(end) for key, end in ends.items()}
    effects = {key: torch.zeros_like(end) for key, end in ends.items()}

    size = max(PASS_ELEMENTS // sum(end.numel() for end in ends.values()), 1)
    for some in torch.arange(steps).split(size) if steps > 0 else ():
        rest = (1 - (some + 0.5) / steps).to(device).view(-1, 1, 1, 1)
        moved = {key: end - starts[key].cpu()[some, None].to(device) for key, end in ends.items()}
        inputs = {
            key: (end - rest * moved[key]).flatten(0, 1).requires_grad_()
            for key, end in ends.items()
        }
        batch = grids.batch(torch.arange(n, device=device).repeat(len(some)))
        batch = replace(batch, blocks=_as_blocks(inputs, batch))
        logits = model.net.eval()(batch.over(as_features(inputs[ROWS].flatten(0, 1))))
        total = explained(model.task, logits, outputs.to(device).repeat(len(some))).sum() / steps
        found = torch.autograd.grad(total, list(inputs.values()), materialize_grads=True)
        for key, gradient in zip(inputs, found, strict=True):
            by_step = gradient.detach().view_as(moved[key])  # torch 2.8 tracks those of zero.
            gradients[key] += by_step.sum(0)
            effects[key] += (by_step * moved[key]).sum(0)

    fields: list[Any] = []
    for values in (ends, gradients, effects):
        on_host = {key: t.cpu() for key, t in values.items()}
        fields += [on_host[ROWS], _as_blocks(on_host, grids.to('cpu'))]
    return Gradients(*fields)


def _as_blocks(values: Inputs, grids: Grids) -> dict[str, Block]:
    return {
        name: Block(values.get((name, 'columns')), values.get((name, 'labels')), block.weights)
        for name, block in grids.blocks.items()
    }
