"""Weighted sums of rows, which are the one sparse product that the package needs."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.index import ptr2index
from torch_geometric.utils import cumsum

from .. import compiled, devices

SAVING = 16  # The plain gradient is quick, so numba pays only at this many times the usual size.
MARKS_PER_ID = 16  # Reading this many marks takes as long as sorting one id.


class Bags:
    """The sparsity pattern of a CSR matrix with `num_rows` columns.

    As in `embedding_bag`, bag `i` sums the rows `index[ptr[i] : ptr[i + 1]]` of another matrix.
    """

    def __init__(self, index: Tensor, ptr: Tensor, num_rows: int) -> None:
        self.index = index
        self.ptr = ptr
        self.num_rows = num_rows

    def sums(self, rows: Tensor, weight: Tensor) -> Tensor:
        """Returns the sum of `weight * rows[index]` over each bag, in at least float32."""
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        weight = weight.to(rows.dtype)
        if rows.requires_grad and not compiled.is_traced():
            return _WeightedSums.apply(rows, weight, self)
        return row_sums(self.ptr, self.index, weight, rows)

    @cached_property
    def by_row(self) -> tuple[Tensor, Tensor, Tensor]:
        """The transposed pattern, which the gradient needs.

        It is the order that sorts the entries by row, the bag of each sorted entry, and the
        position at which each row starts.
        """
        order, starts = _group(self.index, self.num_rows)
        bags = ptr2index(self.ptr, len(self.index)).index_select(0, order).long()
        return order, bags, starts


def weighted_sums(rows: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """Returns the sum of `weight * rows[index]` over the last dimension of `index`.

    `rows` is `[N, f]`, `index` and `weight` are `[..., k]`, and the result is `[..., f]`. The
    gathered rows are never written out.
    """
    size = index.size(-1)
    ptr = torch.arange(0, index.numel() + 1, size, dtype=index.dtype, device=index.device)
    out = Bags(index.reshape(-1), ptr, rows.size(0)).sums(rows, weight.reshape(-1))
    return out.view(*index.shape[:-1], rows.size(1))


def row_sums(ptr: Tensor, index: Tensor, weight: Tensor | None, rows: Tensor) -> Tensor:
    """Returns the product of a CSR matrix and `rows`. Without a `weight`, its values are ones."""
    weight = None if weight is None else weight.to(rows.dtype)
    ptr = ptr.to(index.dtype) if len(index) < 2**31 else ptr
    index = index.to(ptr.dtype)
    return F.embedding_bag(
        index, rows, ptr, mode='sum', per_sample_weights=weight, include_last_offset=True
    )


class _WeightedSums(torch.autograd.Function):
    """A form of `row_sums` that has a faster gradient.

    torch's own gradient of `embedding_bag` is not vectorised, and sorts in every call.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bags: Bags) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        ctx.bags = bags
        return row_sums(bags.ptr, bags.index, weight.detach(), rows.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        rows, weight = ctx.saved_tensors  # `rows` is `None` unless `weight` needs a gradient.
        bags = ctx.bags
        grad = grad.contiguous()
        loops = compiled.load(len(weight) * grad.size(1) // SAVING, grad, weight)
        if loops is not None and not torch.is_grad_enabled():
            rows_grad = grad.new_zeros(bags.num_rows, grad.size(1))
            weight_grad = weight.new_empty(0 if rows is None else len(weight))
            values = grad if rows is None else rows  # The loop needs an array, even if unread.
            inputs = grad, bags.ptr.long(), bags.index.long(), weight, values
            loops.sum_gradients(*compiled.arrays(*inputs, rows_grad, weight_grad))
            return rows_grad, None if rows is None else weight_grad, None

        order, bag_of_entry, starts = bags.by_row
        rows_grad = row_sums(starts, bag_of_entry, weight.index_select(0, order), grad)
        if rows is None:
            return rows_grad, None, None
        with torch.enable_grad():
            sums = row_sums(bags.ptr, bags.index, weight, rows.detach())
        return rows_grad, torch.autograd.grad(sums, weight, grad)[0], None


def _group(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Returns the order that sorts `index`, and where each of its `size` values then starts."""
    if devices.is_gpu(index.device):  # `bincount` would wait for the host.
        values, order = index.sort(stable=True)
        return order, torch.searchsorted(values, torch.arange(size + 1, device=index.device))
    if size <= 2**16:  # NumPy sorts 16-bit keys by radix, at any length.
        order = torch.from_numpy(index.numpy().astype('uint16').argsort(kind='stable'))
    else:
        order = index.int().argsort(stable=True)
    return order, cumsum(index.bincount(minlength=size))


def ranges(begin: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Concatenates the ranges `begin[i] : begin[i] + count[i]`.

    Returns:
        The CSR pointer `[n + 1]` to the start of each range, and the concatenated ranges.
    """
    ptr = cumsum(count.long())
    index = (begin - ptr[:-1]).repeat_interleave(count)
    return ptr, index.add_(torch.arange(len(index), device=index.device))


def distinct(ids: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Returns `ids.unique(return_inverse=True)`, for ids below `size`.

    Unless the ids are few, it marks them in a mask, which is faster than a sort.
    """
    if size > MARKS_PER_ID * ids.numel():
        return ids.unique(return_inverse=True)
    flat = ids.reshape(-1).long()
    is_used = torch.zeros(size, dtype=torch.bool, device=ids.device).index_fill_(0, flat, True)
    used = is_used.nonzero().view(-1)
    position = torch.empty(size, dtype=torch.long, device=ids.device)
    position.index_copy_(0, used, torch.arange(len(used), device=ids.device))
    return used, position.index_select(0, flat).view(ids.shape)
