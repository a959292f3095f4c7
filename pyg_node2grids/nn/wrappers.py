"""Modules around fitted nets. They take a net's input, and show the leading net's attributes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from ..tasks import Regression, Task
from ..typing import Matrix


class Wrapper(Module):
    """A module that holds nets, and looks up any attribute that it lacks on the first."""

    def __init__(self, nets: Sequence[Module], task: Task) -> None:
        super().__init__()
        self.nets = ModuleList(nets)
        self.task = task

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith('_') or name == 'nets':
                raise
            return getattr(self.nets[0], name)


class Blend(Wrapper):
    """An ensemble that returns the logits of the weighted mean of its nets' outputs.

    The net with the largest weight comes first.
    """

    def __init__(self, nets: Sequence[Module], weights: Sequence[float], task: Task) -> None:
        super().__init__(nets, task)
        self.weights = [weight / sum(weights) for weight in weights]

    def forward(
        self, x: Any, edge_index: Matrix | None = None, edge_weight: Matrix | None = None
    ) -> Tensor:
        outputs = [self.task.outputs(net(x, edge_index, edge_weight).float()) for net in self.nets]
        weighted = [output * weight for output, weight in zip(outputs, self.weights, strict=True)]
        return self.task.logits(torch.stack(weighted).sum(0))


class InUnits(Wrapper):
    """A wrapper that returns the values of a regression in the units of `y`."""

    task: Regression

    def forward(
        self, x: Any, edge_index: Matrix | None = None, edge_weight: Matrix | None = None
    ) -> Tensor:
        values = self.task.in_units(self.nets[0](x, edge_index, edge_weight))
        return values if self.task.is_double else values.float()
