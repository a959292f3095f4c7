"""The compiled form of what follows the slots' linear map: a bias, GELU and the pools."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import GELU

from .. import compiled
from .plain import Readout

GELU_MODULE = GELU()
SAVING = 4  # The plain form is quick enough until there are this many times the usual elements.


def try_readout(z: Tensor, bias: Tensor, readout: Readout) -> Tensor | None:
    """`readout(z + bias[:, None])` for `z` of shape `[n, k, channels]`, or `None` if it cannot."""
    if not (readout.pool and readout.dropout == 0 and readout.acts_as(GELU_MODULE)):
        return None
    loops = compiled.load('pool', z.numel() // SAVING, z, bias, readout.gain)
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
        loops.forward(*compiled.arrays(z, bias, gain, out))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        z, bias, gain = ctx.saved_tensors
        if torch.is_grad_enabled():  # A gradient that will be differentiated in its turn.
            _, of_plain_form = torch.func.vjp(_plain, z, bias, gain)[:2]
            return *of_plain_form(grad), None
        grads = z.new_empty(z.shape), z.new_zeros(bias.shape), z.new_empty(gain.shape)
        ctx.loops.backward(*compiled.arrays(z, bias, gain, grad, *grads))
        return *grads, None


def _plain(z: Tensor, bias: Tensor, gain: Tensor) -> Tensor:
    return Readout(GELU_MODULE, 0.0, gain, pool=True)(z + bias[:, None])
