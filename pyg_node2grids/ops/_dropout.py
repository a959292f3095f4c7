"""Dropout that takes a generator, and is fast on the CPU."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import compiled
from ..data.features.matrix import DenseFeatures, Features, SparseFeatures

STEPS = 2**16  # On the CPU, a rate is a whole number of these parts.


def dropout(x: Tensor, p: float, generator: torch.Generator | None = None) -> Tensor:
    """`F.dropout`."""
    if p == 0:
        return x
    dropped = round(p * STEPS)
    if x.is_cpu and not torch.compiler.is_compiling() and 0 < dropped < STEPS:
        if (loops := compiled.load('dropout', x.numel(), x)) is not None:
            return _Dropout.apply(x, loops, _draw(p, generator))
        bits = torch.empty((x.numel() + 3) // 4, dtype=torch.long)  # Each serves four elements.
        bits.random_(-(2**63), None, generator=generator)
        mask = bits.view(torch.int16)[: x.numel()].float().ge_(dropped - STEPS // 2)
        return x * mask.mul_(STEPS / (STEPS - dropped)).view(x.shape).to(x.dtype)
    if generator is None or p == 1:
        return F.dropout(x, p)
    return x * torch.empty_like(x).bernoulli_(1 - p, generator=generator).div_(1 - p)


def loops_for_rows(x: Features, num_rows: int, p: float) -> ModuleType | None:
    """The compiled loops, if `drop_rows` can read about `num_rows` rows of `x` with them."""
    values = x.value if isinstance(x, SparseFeatures) else x.stored
    if values is None or values.requires_grad or not values.is_floating_point():
        return None
    if not 0 < round(p * STEPS) < STEPS:
        return None
    return compiled.load('dropout', values.numel() * num_rows // max(x.num_rows, 1), values)


def drop_rows(
    loops: ModuleType, x: Features, ids: Tensor, p: float, generator: torch.Generator | None
) -> Features:
    """`x.take(ids)` under dropout, in one pass. A sparse result lacks the dropped values."""
    noise = _draw(p, generator)
    if not isinstance(x, SparseFeatures):
        return DenseFeatures(_dense_rows(loops, x.dense(), ids, noise))
    most = int((x.ptr[1:].index_select(0, ids) - x.ptr.index_select(0, ids)).sum())
    out = x.ptr.new_empty(len(ids) + 1), x.col.new_empty(most), x.value.new_empty(most)
    loops.sparse_rows(*compiled.arrays(x.ptr, x.col, x.value, ids), *noise, *compiled.arrays(*out))
    ptr, col, value = out
    size = int(ptr[-1])
    return SparseFeatures(ptr, col[:size], value[:size], x.width)


Draw = tuple[int, int, float]  # A seed, the parts that are dropped, and the factor of the others.


def _draw(p: float, generator: torch.Generator | None) -> Draw:
    dropped = round(p * STEPS)
    seed = int(torch.randint(2**32, (), generator=generator, device='cpu'))
    return seed, dropped, STEPS / (STEPS - dropped)


def _dense_rows(loops: ModuleType, x: Tensor, ids: Tensor, noise: Draw) -> Tensor:
    out = x.new_empty(len(ids), x.size(1))
    loops.dense_rows(*compiled.arrays(x, ids), *noise, out.numpy())
    return out


class _Dropout(torch.autograd.Function):
    """The same seed gives the same mask, so the gradient needs none to be kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loops: ModuleType, noise: Draw) -> Tensor:
        ctx.arguments = loops, noise
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        (rows,) = compiled.arrays(x.reshape(1, -1))
        first = torch.zeros(1, dtype=torch.long, device='cpu')
        loops.dense_rows(rows, first.numpy(), *noise, out.numpy().reshape(1, -1))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Dropout.apply(grad, *ctx.arguments), None, None
