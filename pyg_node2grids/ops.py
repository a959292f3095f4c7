"""Two torch operations, each with a faster form for the CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.index import ptr2index
from torch_geometric.utils import cumsum


def weighted_sums(rows: Tensor, index: Tensor, weight: Tensor, ptr: Tensor | None = None) -> Tensor:
    """Sums `weight * rows[index]` over bags, without writing the gathered rows.

    A bag is the last dimension of `index`, or a segment of it if `ptr` is given.
    The sums are taken in at least float32.
    """
    if ptr is None:
        ptr = torch.arange(0, index.numel() + 1, index.size(-1), device=index.device)
        out = weighted_sums(rows, index.reshape(-1), weight.reshape(-1), ptr)
        return out.view(*index.shape[:-1], rows.size(1))
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    weight = weight.to(rows.dtype)
    if _is_eager_cpu(rows) and rows.requires_grad and not weight.requires_grad:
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
        ctx.save_for_backward(index, weight, ptr)
        ctx.num_rows = len(rows)
        return _embedding_bag(rows.detach(), index, weight, ptr)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        index, weight, ptr = ctx.saved_tensors
        if ctx.num_rows <= 2**16:  # NumPy sorts 16-bit keys by radix, at any length.
            order = torch.from_numpy(index.numpy().astype('uint16').argsort(kind='stable'))
        else:
            order = index.int().argsort(stable=True)
        bags = ptr2index(ptr, len(index)).index_select(0, order)
        ptr = cumsum(index.bincount(minlength=ctx.num_rows))
        grad = _embedding_bag(grad.contiguous(), bags, weight.index_select(0, order), ptr)
        return grad, None, None, None


def dropout(x: Tensor, p: float, training: bool = True) -> Tensor:
    """`F.dropout`. On the CPU one random number serves four elements, with `p` in 65,536ths."""
    if not training or p == 0:
        return x
    dropped = round(p * 2**16)
    if not _is_eager_cpu(x) or not 0 < dropped < 2**16:
        return F.dropout(x, p)
    bits = torch.empty((x.numel() + 3) // 4, dtype=torch.long).random_(-(2**63), None)
    mask = bits.view(torch.int16)[: x.numel()].float().ge_(dropped - 2**15)
    return x * mask.mul_(2**16 / (2**16 - dropped)).view(x.shape).to(x.dtype)


def _is_eager_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()
