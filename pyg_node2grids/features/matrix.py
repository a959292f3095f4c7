"""Feature matrices that are read by row: dense, sparse, memory-mapped, or of several graphs."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.index import index2ptr, ptr2index
from torch_geometric.utils import cumsum

from .sums import Bags, ranges

LARGE_BYTES = 2**27  # A larger matrix is read in parts, and never copied whole on the host.
CHUNK_ELEMENTS = {'cpu': 2**19, 'cuda': 2**24}  # A part suits the cache, or fills a GPU.


class Features(ABC):
    """A matrix of shape `[N, f]`, in whatever number type it came."""

    is_sparse = False
    # The row-major matrix of floats, if a kernel may read it in place. Extra columns are zeros.
    stored: Tensor | None = None

    def __init__(self, shape: tuple[int, int], like: Tensor, num_bytes: int) -> None:
        self.num_rows, self.width = shape
        self.device = like.device
        self.dtype = like.dtype if like.is_floating_point() else torch.float32  # Of its grids.
        self.num_bytes = num_bytes
        self.is_large = num_bytes > LARGE_BYTES

    @abstractmethod
    def take(self, ids: Tensor) -> 'Features':
        """A copy of the rows `ids`."""

    @abstractmethod
    def dense(self) -> Tensor:
        """All rows. Meant for the result of `take`."""

    def narrow(self, start: int, end: int) -> 'Features':
        """The rows from `start` to `end`, as a view if possible."""
        return self.take(torch.arange(start, end, device=self.device))

    def chunks(self, device: torch.device | None = None) -> Iterator[tuple[slice, 'Features']]:
        """All rows in order, in parts that are small enough to copy, and moved to `device`."""
        device = device or self.device
        per_row = self.num_bytes // (12 * max(self.num_rows, 1)) if self.is_sparse else self.width
        for rows, part in self.split(max(CHUNK_ELEMENTS[device.type] // max(per_row, 1), 1)):
            yield rows, part if device == self.device else part.apply(lambda t: t.to(device))

    def split(self, size: int) -> Iterator[tuple[slice, 'Features']]:
        for start in range(0, self.num_rows, size):
            end = min(start + size, self.num_rows)
            yield slice(start, end), self.narrow(start, end)

    @abstractmethod
    def apply(self, function: Callable[[Tensor], Tensor]) -> 'Features':
        """Maps `function` over the stored tensors, to move or pin them."""

    def map_values(self, function: Callable[[Tensor], Tensor]) -> 'Features':
        """Maps an element-wise `function` that keeps zeros at zero."""
        return DenseFeatures(function(self.dense()))

    def project(self, weight: Tensor) -> Tensor:
        """`self @ weight.T`."""
        return F.linear(self.dense().to(weight.dtype), weight)

    def project_rows(self, ids: Tensor, weight: Tensor) -> Tensor:
        """`self[ids] @ weight.T`."""
        return self.take(ids).project(weight)


class DenseFeatures(Features):
    def __init__(self, x: Tensor) -> None:
        self.x = x[:, None] if x.dim() == 1 else x
        super().__init__((len(x), self.x.size(1)), x, x.numel() * x.element_size())
        if self.x.is_floating_point() and self.x.is_contiguous():
            self.stored = self.x

    def take(self, ids: Tensor) -> Features:
        return DenseFeatures(self.x.index_select(0, ids.to(self.device)))

    def narrow(self, start: int, end: int) -> Features:
        return DenseFeatures(self.x[start:end])

    def dense(self) -> Tensor:
        return self.x

    def apply(self, function: Callable[[Tensor], Tensor]) -> Features:
        return DenseFeatures(function(self.x))


class PaddedFeatures(Features):
    """Rows with zeros at their end, so that each is aligned for a GPU's widest loads."""

    stored: Tensor

    def __init__(self, stored: Tensor, width: int) -> None:
        self.stored = stored
        super().__init__((len(stored), width), stored, stored.nbytes)

    def take(self, ids: Tensor) -> Features:
        return PaddedFeatures(self.stored.index_select(0, ids), self.width)

    def dense(self) -> Tensor:
        return self.stored[:, : self.width]

    def apply(self, function: Callable[[Tensor], Tensor]) -> Features:
        return PaddedFeatures(function(self.stored), self.width)

    map_values = apply


class SparseFeatures(Features):
    """CSR. torch's own CSR tensors cannot select rows, nor be sent to a worker."""

    is_sparse = True

    def __init__(self, ptr: Tensor, col: Tensor, value: Tensor, width: int) -> None:
        self.ptr = ptr
        self.col = col
        self.value = value
        super().__init__((len(ptr) - 1, width), value, len(col) * (8 + value.element_size()))

    @classmethod
    def from_tensor(cls, x: Tensor) -> 'SparseFeatures':
        if x.layout == torch.sparse_csr:
            return cls(x.crow_indices().long(), x.col_indices().long(), x.values(), x.size(1))
        x = x.to_sparse_coo().coalesce()
        row, col = x.indices()
        return cls(index2ptr(row, len(x)), col, x.values(), x.size(1))

    @classmethod
    def from_dense(cls, x: Tensor) -> 'SparseFeatures':
        """Of a matrix on the host. NumPy finds the true values of a mask several times faster."""
        at = torch.from_numpy(np.flatnonzero(x.bool().numpy()))
        ptr = torch.searchsorted(at, torch.arange(len(x) + 1) * x.size(1))
        return cls(ptr, at % x.size(1), x.reshape(-1)[at], x.size(1))

    def take(self, ids: Tensor) -> Features:
        ids = ids.to(self.device, torch.long)
        begin = self.ptr.index_select(0, ids)
        ptr, index = ranges(begin, self.ptr.index_select(0, ids + 1) - begin)
        col = self.col.index_select(0, index)
        value = self.value.index_select(0, index)
        return SparseFeatures(ptr, col, value, self.width)

    def narrow(self, start: int, end: int) -> Features:
        ptr = self.ptr[start : end + 1]
        values = slice(int(ptr[0]), int(ptr[-1]))
        return SparseFeatures(ptr - ptr[0], self.col[values], self.value[values], self.width)

    def transposed(self) -> 'SparseFeatures':
        col, order = self.col.sort(stable=True)
        ptr = index2ptr(col, self.width)
        return SparseFeatures(ptr, self.rows()[order], self.value[order], self.num_rows)

    def rows(self) -> Tensor:
        """The row of each stored value."""
        return ptr2index(self.ptr, len(self.col))

    def dense(self) -> Tensor:
        out = self.value.new_zeros(self.num_rows, self.width)
        return out.index_put_((self.rows(), self.col), self.value)

    def apply(self, function: Callable[[Tensor], Tensor]) -> Features:
        ptr, col, value = map(function, (self.ptr, self.col, self.value))
        return SparseFeatures(ptr, col, value, self.width)

    def map_values(self, function: Callable[[Tensor], Tensor]) -> Features:
        mapped = SparseFeatures(self.ptr, self.col, function(self.value), self.width)
        mapped._bags = self._bags  # So the values are sorted by column once, not in every step.
        return mapped

    def repeated(self, times: int) -> Features:
        """The rows `times` over. The result is kept for the next call."""
        if times not in self._repeated:
            self._repeated[times] = concatenate([self] * times)
        return self._repeated[times]

    @functools.cached_property
    def _repeated(self) -> dict[int, Features]:
        return {}

    @functools.cached_property
    def _bags(self) -> Bags:
        return Bags(self.col, self.ptr, self.width)

    def project(self, weight: Tensor) -> Tensor:
        return self._bags.sums(weight.t().contiguous(), self.value)


class StackedFeatures(Features):
    """Matrices that are too large to concatenate."""

    def __init__(self, parts: Sequence[Features]) -> None:
        self.parts = parts
        self.ptr = cumsum(torch.tensor([part.num_rows for part in parts]))
        dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts))
        like = torch.empty(0, dtype=dtype, device=parts[0].device)
        num_bytes = sum(part.num_bytes for part in parts)
        super().__init__((int(self.ptr[-1]), parts[0].width), like, num_bytes)
        self.is_large = True

    def take(self, ids: Tensor) -> Features:
        ids = ids.cpu().long()
        owner = torch.bucketize(ids, self.ptr[1:], right=True)
        out = torch.empty(len(ids), self.width, dtype=self.dtype, device=self.device)
        for i in owner.unique().tolist():
            rows = self.parts[i].take(ids[owner == i] - self.ptr[i])
            out[owner == i] = rows.dense().to(self.dtype)
        return DenseFeatures(out)

    def dense(self) -> Tensor:
        return torch.cat([part.dense() for part in self.parts])

    def apply(self, function: Callable[[Tensor], Tensor]) -> Features:
        return StackedFeatures([part.apply(function) for part in self.parts])


def concatenate(parts: Sequence[Features]) -> Features:
    if len(parts) == 1:
        return parts[0]
    widths = {part.width for part in parts}
    if len(widths) > 1:
        raise ValueError(f'The graphs differ in their number of features: {sorted(widths)}')
    sparse = [part for part in parts if isinstance(part, SparseFeatures)]
    if len(sparse) == len(parts):
        return SparseFeatures(
            cumsum(torch.cat([part.ptr.diff() for part in sparse])),
            torch.cat([part.col for part in sparse]),
            torch.cat([part.value for part in sparse]),
            parts[0].width,
        )
    padded = [part.stored for part in parts if isinstance(part, PaddedFeatures)]
    if len(padded) == len(parts):
        return PaddedFeatures(torch.cat(padded), parts[0].width)
    if sparse or any(part.is_large for part in parts):
        return StackedFeatures(parts)
    return DenseFeatures(torch.cat([part.dense() for part in parts]))


class View(Features):
    """The rows `ids` of `x`, or all, each mapped by `function` to `width` columns."""

    def __init__(
        self,
        x: Features,
        ids: Tensor | None = None,
        function: Callable[[Tensor], Tensor] | None = None,
        width: int | None = None,
    ) -> None:
        self.x = x
        self.function = function
        self.ids = None if ids is None else ids.to(x.device)
        shape = x.num_rows if ids is None else len(ids), width or x.width
        like = torch.empty(0, dtype=x.dtype, device=x.device)
        super().__init__(shape, like, shape[0] * shape[1] * x.dtype.itemsize)
        self.is_large |= x.is_large

    def take(self, ids: Tensor) -> Features:
        rows = self.x.take(ids if self.ids is None else self.ids[ids.to(self.device)])
        return rows if self.function is None else DenseFeatures(self.function(rows.dense()))

    def dense(self) -> Tensor:
        return self.narrow(0, self.num_rows).dense()

    def apply(self, function: Callable[[Tensor], Tensor]) -> Features:
        return DenseFeatures(function(self.dense()))


def subset(x: Features, ids: Tensor) -> Features:
    """The rows `ids`, copied unless `x` is large."""
    return View(x, ids) if x.is_large and not x.is_sparse else x.take(ids)
