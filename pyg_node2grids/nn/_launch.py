"""The kernels as torch operators, so that autograd and `torch.compile` see through them."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.library import triton_op, wrap_triton

from . import _kernels

TILE_ROWS = 64
MAX_SHARES = 264  # This is twice the number of multiprocessors of an H100.
MAX_PARTIAL_ELEMENTS = 2**24  # This bounds the weight gradients of all shares together.
OPTIONS = {'num_warps': 4, 'num_stages': 2}


@triton_op('pyg_node2grids::gather_conv', mutates_args=())
def forward(
    x: Tensor,
    centers: Tensor,
    slots: Tensor,
    fusion: Tensor | None,
    keep: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    cards: Tensor | None,
    cards_weight: Tensor | None,
    gain: Tensor,
    seed: Tensor | None,
    act: str,
    p: float,
    pool: bool,
    dtype: torch.dtype,
    precision: str,
) -> Tensor:
    """Returns the layer's result, of shape `[n, groups or positions, channels]`.

    All tensors are contiguous. `bias` has shape `[1 or n, channels]`, and products are taken in
    `dtype`.
    """
    inputs = x, centers, slots, fusion, keep, weight, bias, cards, cards_weight, gain, seed
    out = x.new_empty(slots.size(0), gain.size(1 if pool else 2), weight.size(0), dtype=dtype)
    _convolve(inputs, out, None, None, act, p, pool, precision)
    return out


@triton_op('pyg_node2grids::gather_conv_backward', mutates_args=())
def backward(
    grad: Tensor,
    out: Tensor,
    x: Tensor,
    centers: Tensor,
    slots: Tensor,
    fusion: Tensor | None,
    keep: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    cards: Tensor | None,
    cards_weight: Tensor | None,
    gain: Tensor,
    seed: Tensor | None,
    act: str,
    p: float,
    pool: bool,
    precision: str,
) -> list[Tensor]:
    """Returns the gradients of `weight`, `bias` and `gain`, and of any `cards_weight`."""
    inputs = x, centers, slots, fusion, keep, weight, bias, cards, cards_weight, gain, seed
    shape = _shape(inputs, out.dtype, precision)
    n = slots.size(0)
    positions = gain.size(2)
    channels, width, taps = weight.shape
    blocks = triton.cdiv(channels, shape['BC'])
    tiles = triton.cdiv(n, shape['ROWS'] // shape['PP'])
    # A share has about two tiles or more, so the check on a few grids reaches a second round.
    shares = min(triton.cdiv(tiles, 2), MAX_SHARES, max(MAX_PARTIAL_ELEMENTS // weight.numel(), 1))

    def partial_sums(*size: int) -> Tensor:
        return x.new_empty(size, dtype=torch.float32)

    def sum_over_grids(grad: Tensor, *relu: Tensor | None) -> Tensor:
        """Returns the weight's gradient. `relu` is `out`, `gain`, `bias_grad` and `gain_grad`."""
        total = partial_sums(shares, taps, width, channels)
        programs = taps * triton.cdiv(width, shape['BF']), shares, blocks
        wrap_triton(_kernels.weight_gradient)[programs](
            *inputs[:5], grad, *relu[:2], total, *relu[2:], n, _noise(p)[1], **shape, **OPTIONS
        )
        return total.sum(0).permute(2, 1, 0)

    if act == 'relu' and not pool and cards is None and bias.size(0) == gain.size(0) == 1:
        bias_grad = partial_sums(shares, channels)
        gain_grad = partial_sums(shares * blocks, 1, positions)
        weight_grad = sum_over_grids(grad, out, gain, bias_grad, gain_grad)
        return [weight_grad, bias_grad.sum(0, True), gain_grad.sum(0, True)]

    # Any other output does not show the slope, so the convolution is run again.
    z_grad = out.new_empty(n, positions, channels)
    gain_grad = partial_sums(blocks, n, *gain.shape[1:])
    _convolve(inputs, z_grad, grad, gain_grad, act, p, pool, precision)
    weight_grad = sum_over_grids(z_grad, None, None, None, None)
    bias_grad = z_grad.sum(1, dtype=torch.float32).sum_to_size(bias.shape)
    grads = [weight_grad, bias_grad, gain_grad.sum(0).sum_to_size(gain.shape)]
    if cards is not None:
        grads.append((z_grad.flatten(0, 1).t() @ cards.flatten(0, 1).to(out.dtype)).float())
    return grads


def _convolve(
    inputs: tuple[Any, ...],
    out: Tensor,
    grad: Tensor | None,
    gain_grad: Tensor | None,
    act: str,
    p: float,
    pool: bool,
    precision: str,
) -> None:
    """Launches `_kernels.convolve`. `inputs` are the tensors that `forward` takes."""
    *grids, weight, bias, cards, cards_weight, gain, seed = inputs
    shape = _shape(inputs, out.dtype, precision)
    n = out.size(0)
    taps = weight.permute(2, 1, 0).to(out.dtype, memory_format=torch.contiguous_format).contiguous()
    if cards is not None:
        cards_weight = cards_weight.t().to(out.dtype).contiguous()
    tiles = triton.cdiv(n, shape['ROWS'] // shape['PP'])
    blocks = triton.cdiv(shape['channels'], shape['BC'])
    wrap_triton(_kernels.convolve)[tiles, blocks](
        *(*grids, taps, bias, cards, cards_weight, gain, seed, out, grad, gain_grad, n, *_noise(p)),
        G=gain.size(1),
        extra=0 if cards is None else cards.size(2),
        ACT=act,
        POOL=pool,
        OWN_BIAS=bias.size(0) > 1,
        OWN_GAIN=gain.size(0) > 1,
        **shape,
        **OPTIONS,
    )


def _shape(inputs: tuple[Any, ...], dtype: torch.dtype, precision: str) -> dict[str, Any]:
    """Returns the sizes that both kernels take, by the names of their arguments."""
    x, _, slots, fusion, _, weight, *_ = inputs
    channels, width, taps = map(int, weight.shape)
    padded = triton.next_power_of_2(int(slots.size(1)) - taps + 1)
    rows = max(padded, TILE_ROWS)
    most_columns = 256 // dtype.itemsize * TILE_ROWS // rows  # A tile then takes 16 KB.
    return {
        'width': width,
        'stride': int(x.size(1)),
        'k': int(slots.size(1)),
        'T': taps,
        'channels': channels,
        'OWN_FUSION': fusion is not None and fusion.size(0) > 1,
        'PRECISION': precision,
        'PP': padded,
        'ROWS': rows,
        'BF': max(min(triton.next_power_of_2(width), most_columns), 16),
        'BC': max(min(triton.next_power_of_2(channels), 64), 16),
    }


def _noise(p: float) -> tuple[int, float]:
    """Returns how many values in 65,536 are dropped, and the factor on the others."""
    dropped = round(p * 2**16)
    return dropped, 2**16 / (2**16 - dropped) if dropped < 2**16 else 0.0
