"""Defines the layers by which `GridNet` reads the blocks of streams."""

import torch
from torch import Tensor
from torch.nn import Parameter

from ...encoding.blocks import Block, Channels
from ...encoding.source import BlockLayer

KNOTS = (-1.5, -0.5, 0.5, 1.5)  # A column's function may change its slope at these normal scores.


class PiecewiseLinear(BlockLayer):
    """This layer learns a piecewise-linear function of each column, times its fixed relevance.

    The columns are normal scores, and `bends` holds the change of slope at each knot. The layer is
    a scalar form of the piecewise-linear embedding of Gorishniy et al., "On Embeddings for
    Numerical Features in Tabular Deep Learning" (2022).
    """

    relevance: Tensor

    def __init__(self, channels: Channels) -> None:
        super().__init__()
        self.bends = Parameter(torch.empty(len(KNOTS), channels.width))
        self._relevance = channels.relevance or (1.0,)
        self.register_buffer('relevance', torch.empty(len(self._relevance)))

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        torch.nn.init.zeros_(self.bends)
        self.relevance.copy_(self.relevance.new_tensor(self._relevance))

    def forward(self, block: Block) -> Tensor:
        scores = values = block.values.flatten(1).to(self.bends.dtype)
        for knot, bend in zip(KNOTS, self.bends, strict=True):
            values = values.addcmul((scores - knot).relu_(), bend)
        return values * self.relevance


def add_level(outputs: Tensor, block: Block, channels: Channels) -> Tensor:
    """Adds the level to a net's `[n, c]` outputs, which grow with it if the errors do."""
    if channels.columns != outputs.size(1):  # A net of one's own may predict something else.
        return outputs
    level = block.values[:, 0]
    if channels.widens:
        outputs = outputs * (1 + level.square()).sqrt()
    return outputs + level
