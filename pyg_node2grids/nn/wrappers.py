"""Modules around fitted nets. They take a net's input, and show the leading net's attributes."""

from collections.abc import Sequence
from typing import Any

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


class Ensemble(Wrapper):
    """Returns the weighted sum of its nets' logits, plus those of a linear member.

    The first net has the largest weight, and gives the embeddings. Its weight may still be 0.
    """

    def __init__(
        self, nets: Sequence[Module], weights: Sequence[float], linear: Module | None, task: Task
    ) -> None:
        super().__init__(nets, task)
        self.weights = list(weights)
        self.linear = linear

    def forward(
        self, x: Any, edge_index: Matrix | None = None, edge_weight: Matrix | None = None
    ) -> Tensor:
        first: Any = self.nets[0]
        grids = first._grids(x, edge_index, edge_weight)
        pairs = zip(self.nets, self.weights, strict=True)
        terms = [weight * net(grids) for net, weight in pairs if weight > 0]
        if self.linear is not None:
            terms.append(self.linear(*first._read(grids)))
        return sum(terms[1:], terms[0])


class InUnits(Wrapper):
    """A wrapper that returns the values of a regression in the units of `y`."""

    task: Regression

    def forward(
        self, x: Any, edge_index: Matrix | None = None, edge_weight: Matrix | None = None
    ) -> Tensor:
        values = self.task.in_units(self.nets[0](x, edge_index, edge_weight))
        return values if self.task.is_double else values.float()
