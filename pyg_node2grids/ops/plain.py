"""The plain form of the first layer, which every faster one must equal."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from ._dropout import dropout


@dataclass
class Readout:
    """What follows the convolution: the activation, dropout, and a gain for each position."""

    act: Module
    dropout: float
    gain: Tensor  # [1 or n, groups, positions]. Unless it pools, there is one group.
    pool: bool  # Whether each group is summed over the positions, to [n, groups, channels].

    @property
    def is_linear_pool(self) -> bool:
        return self.pool and self.dropout == 0 and isinstance(self.act, torch.nn.Identity)

    def __call__(self, h: Tensor, generator: torch.Generator | None = None) -> Tensor:
        h = dropout(self.act(h), self.dropout, generator)
        gain = self.gain.to(h.dtype)
        return gain.expand(h.size(0), -1, -1).bmm(h) if self.pool else h * gain.transpose(1, 2)


class Cards(NamedTuple):
    """The narrow channels of each position, which are no part of `x`, and their weights."""

    values: Tensor  # [n, positions, e]
    weight: Tensor  # [channels, e]


def convolve(grid: Tensor, weight: Tensor, bias: Tensor, cards: Cards | None = None) -> Tensor:
    """`Conv1d` with channels last: `[n, k, f]` to `[n, k - kernel_size + 1, channels]`.

    `bias` has shape `[channels]`, or `[n, channels]` if each grid has its own.
    """
    # Seen as [n, f, 1, k], a grid is already in the channels-last layout.
    image = grid.to(weight.dtype).unsqueeze(1).permute(0, 3, 1, 2)
    shared = bias if bias.dim() == 1 else None
    h = F.conv2d(image, weight.unsqueeze(2), shared).squeeze(2).transpose(1, 2)
    return add_terms(h, bias if shared is None else None, cards)


def add_terms(h: Tensor, bias: Tensor | None, cards: Cards | None) -> Tensor:
    """May overwrite `h`."""
    add = Tensor.add if torch.is_grad_enabled() else Tensor.add_  # Autograd would copy a view.
    if bias is not None:
        h = add(h, bias.unsqueeze(-2).to(h.dtype))
    if cards is not None:
        h = add(h, F.linear(cards.values.to(cards.weight.dtype), cards.weight))
    return h
