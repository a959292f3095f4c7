"""Weighted sums of rows: the one sparse product that the package needs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.index import ptr2index
from torch_geometric.utils import cumsum

from ... import devices


def weighted_sums(rows: Tensor, index: Tensor, weight: Tensor, ptr: Tensor | None = None) -> Tensor:
    """Sums `weight * rows[index]` over bags, without writing the gathered rows.

    A bag is the last dimension of `index`, or a segment of it if `ptr` is given.
    The sums are taken in at least float32.
    """
    if ptr is None:
        size = index.size(-1)
        ptr = torch.arange(0, index.numel() + 1, size, dtype=index.dtype, device=index.device)
        out = weighted_sums(rows, index.reshape(-1), weight.reshape(-1), ptr)
        return out.view(*index.shape[:-1], rows.size(1))
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    weight = weight.to(rows.dtype)
    is_traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    if rows.requires_grad and not is_traced:
        return _WeightedSums.apply(rows, index, weight, ptr)
    return _embedding_bag(rows, index, weight, ptr)


def _embedding_bag(rows: Tensor, index: Tensor, weight: Tensor, ptr: Tensor) -> Tensor:
    return F.embedding_bag(
        index, rows, ptr, mode='sum', per_sample_weights=weight, include_last_offset=True
    )


class _WeightedSums(torch.autograd.Function):
    """The backward pass is the transposed sum, by the same vectorised kernel. torch's is not."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, weight: Tensor, ptr: Tensor) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, index, weight, ptr)
        ctx.num_rows = len(rows)
        return _embedding_bag(rows.detach(), index, weight.detach(), ptr)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None, None]:
        rows, index, weight, ptr = ctx.saved_tensors
        grad = grad.contiguous()
        weight_grad = None
        if rows is not None:
            with torch.enable_grad():
                sums = _embedding_bag(rows.detach(), index, weight, ptr)
            (weight_grad,) = torch.autograd.grad(sums, weight, grad)
        order, starts = _group(index, ctx.num_rows)
        bags = ptr2index(ptr, len(index)).index_select(0, order).long()
        rows_grad = _embedding_bag(grad, bags, weight.index_select(0, order), starts)
        return rows_grad, None, weight_grad, None


def _group(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The order that sorts `index`, and where each of its `size` values then starts."""
    if devices.is_gpu(index.device):  # `bincount` would wait for the host.
        values, order = index.sort(stable=True)
        return order, torch.searchsorted(values, torch.arange(size + 1, device=index.device))
    if size <= 2**16:  # NumPy sorts 16-bit keys by radix, at any length.
        order = torch.from_numpy(index.numpy().astype('uint16').argsort(kind='stable'))
    else:
        order = index.int().argsort(stable=True)
    return order, cumsum(index.bincount(minlength=size))
