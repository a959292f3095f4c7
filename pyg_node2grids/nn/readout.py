"""The plain form of the first layer, which every faster one must equal, and its compiled pools."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import GELU, Module

from .. import compiled
from .noise import dropout

GELU_MODULE = GELU()
SAVING = 4  # The plain form is quick enough until there are this many times the usual elements.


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

    def acts_as(self, known: Module) -> bool:
        """Whether a kernel for `known` may replace `act`, which may have hooks that must run."""
        act = self.act
        if act._forward_hooks or act._forward_pre_hooks or act._backward_hooks:
            return False
        return type(act) is type(known) and act.extra_repr() == known.extra_repr()

    def __call__(self, h: Tensor, generator: torch.Generator | None = None) -> Tensor:
        h = dropout(self.act(h), self.dropout, generator)
        gain = self.gain.to(h.dtype)
        return gain.expand(h.size(0), -1, -1).bmm(h) if self.pool else h * gain.transpose(1, 2)


class CardTerm(NamedTuple):
    """Some narrow channels of each position, which are no part of `x`, and their weights."""

    values: Tensor  # [n, positions, e]
    weight: Tensor  # [channels, e]


def convolve(
    grid: Tensor, weight: Tensor, bias: Tensor | None, cards: Sequence[CardTerm] = ()
) -> Tensor:
    """`Conv1d` with channels last: `[n, k, f]` to `[n, k - kernel_size + 1, channels]`.

    `bias` has shape `[channels]`, or `[n, channels]` if each grid has its own.
    """
    grid = grid.to(weight.dtype)
    shared = bias if bias is not None and bias.dim() == 1 else None
    if weight.size(2) == 1:
        h = F.linear(grid, weight.squeeze(2), shared)
    else:  # Seen as [n, f, 1, k], a grid is already in the channels-last layout.
        image = grid.unsqueeze(1).permute(0, 3, 1, 2)
        h = F.conv2d(image, weight.unsqueeze(2), shared).squeeze(2).transpose(1, 2)
    return add_terms(h, bias if shared is None else None, cards)


def add_terms(h: Tensor, bias: Tensor | None, cards: Sequence[CardTerm]) -> Tensor:
    """Adds the linear map of each of `cards`, and the bias. It may overwrite `h`."""
    in_place = not torch.is_grad_enabled()  # Autograd would copy a view.
    if cards:
        rows = h.flatten(0, 1)
        for i, (values, weight) in enumerate(cards):
            values = values.flatten(0, 1).to(rows.dtype)
            add = Tensor.addmm_ if in_place or i > 0 else Tensor.addmm
            rows = add(rows, values, weight.t().to(rows.dtype))
        h = rows.view(h.shape)
    if bias is None:
        return h
    bias = bias.unsqueeze(-2).to(h.dtype)
    return h.add_(bias) if in_place else h + bias


def try_readout(z: Tensor, bias: Tensor, readout: Readout) -> Tensor | None:
    """`readout(z + bias[:, None])` for `z` of shape `[n, k, channels]`, or `None` if it cannot."""
    if not (readout.pool and readout.dropout == 0 and readout.acts_as(GELU_MODULE)):
        return None
    loops = compiled.load('steps', z.numel() // SAVING, z, bias, readout.gain)
    if loops is None:
        return None
    n = len(z)
    return _Pool.apply(z, bias.expand(n, -1), readout.gain.expand(n, -1, -1), loops)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, bias: Tensor, gain: Tensor, loops: ModuleType) -> Tensor:
        ctx.save_for_backward(z, bias, gain)
        ctx.loops = loops
        out = z.new_zeros(len(z), gain.size(1), z.size(2))
        loops.pool(*compiled.arrays(z, bias, gain, out))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        z, bias, gain = ctx.saved_tensors
        if torch.is_grad_enabled():  # A gradient that will be differentiated in its turn.
            _, of_plain_form = torch.func.vjp(_plain, z, bias, gain)[:2]
            return *of_plain_form(grad), None
        grads = z.new_empty(z.shape), z.new_zeros(bias.shape), z.new_empty(gain.shape)
        ctx.loops.pool_gradients(*compiled.arrays(z, bias, gain, grad, *grads))
        return *grads, None


def _plain(z: Tensor, bias: Tensor, gain: Tensor) -> Tensor:
    return Readout(GELU_MODULE, 0.0, gain, pool=True)(z + bias[:, None])
