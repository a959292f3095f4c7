"""Feature matrices that are read by row, and `as_features`, which wraps any form of `x` in one."""

import functools
import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.index import index2ptr, ptr2index
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import cumsum

from ..checks import HETERO, as_array, as_tensor, can_view, is_frame, is_scipy
from ..typing import Matrix
from .sums import Bags, ranges

LARGE_BYTES = 2**27  # A larger matrix is read in parts, and never copied whole on the host.
CHUNK_ELEMENTS = {'cpu': 2**19, 'cuda': 2**24}  # A part suits the cache, or fills a GPU.
NO_FEATURES = (
    "The paper's grid needs features. The estimators' default preset needs none, or add some "
    "with 'T.LocalDegreeProfile()' or 'T.OneHotDegree(max_degree)'"
)
RowReader = Callable[[Tensor], 'Features']  # A reader returns the rows with the given ids.


class Features(ABC):
    """A matrix of shape `[N, f]`, in the number type that it came in.

    Attributes:
        stored: The row-major matrix of floats, if a kernel may read it in place. Any columns beyond
            `width` are zeros.
        dtype: The float type of the grids that are made of it.
        is_large: Whether it must be read in parts, and never copied whole.
    """

    is_sparse = False
    stored: Tensor | None = None

    def __init__(self, shape: tuple[int, int], like: Tensor, num_bytes: int) -> None:
        self.num_rows, self.width = shape
        self.device = like.device
        self.dtype = like.dtype if like.is_floating_point() else torch.float32
        self.num_bytes = num_bytes
        self.is_large = num_bytes > LARGE_BYTES

    @abstractmethod
    def take(self, ids: Tensor) -> 'Features':
        """Returns a copy of the rows `ids`."""

    @abstractmethod
    def dense(self) -> Tensor:
        """Returns all rows as a dense tensor. It is meant for small matrices, as from `take`."""

    def narrow(self, start: int, end: int) -> 'Features':
        """Returns the rows from `start` to `end`, as a view if possible."""
        return self.take(torch.arange(start, end, device=self.device))

    def chunks(
        self, device: torch.device | None = None, within: slice = slice(None)
    ) -> Iterator[tuple[slice, 'Features']]:
        """Yields rows as `split` does, in parts small enough to copy, moved to `device`."""
        device = device or self.device
        per_row = self.num_bytes // (12 * max(self.num_rows, 1)) if self.is_sparse else self.width
        for rows, part in self.split(
            max(CHUNK_ELEMENTS[device.type] // max(per_row, 1), 1), within
        ):
            yield rows, part if device == self.device else part.apply(lambda t: t.to(device))

    def split(self, size: int, within: slice = slice(None)) -> Iterator[tuple[slice, 'Features']]:
        """Yields the rows `within` in parts of `size`, each after the slice that it covers."""
        first, last, _ = within.indices(self.num_rows)
        for start in range(first, last, size):
            end = min(start + size, last)
            yield slice(start, end), self.narrow(start, end)

    @abstractmethod
    def apply(self, function: Callable[[Tensor], Tensor]) -> 'Features':
        """Returns the matrix with `function` applied to its tensors, to move or pin them."""

    def map_values(self, function: Callable[[Tensor], Tensor]) -> 'Features':
        """Returns the matrix mapped by an element-wise `function` that keeps zeros at zero."""
        return DenseFeatures(function(self.dense()))

    def project(self, weight: Tensor) -> Tensor:
        """Returns `self @ weight.T`, with shape `[N, len(weight)]`."""
        return F.linear(self.dense().to(weight.dtype), weight)

    def project_rows(self, ids: Tensor, weight: Tensor) -> Tensor:
        """Returns `self[ids] @ weight.T`, with shape `[len(ids), len(weight)]`."""
        return self.take(ids).project(weight)


class DenseFeatures(Features):
    """A dense tensor as features.

    If `width` is given, the columns beyond it are zeros that align each row for a GPU's widest
    loads.
    """

    def __init__(self, x: Tensor, width: int | None = None) -> None:
        self.x = x[:, None] if x.dim() == 1 else x
        super().__init__((len(x), width or self.x.size(1)), x, x.numel() * x.element_size())
        if self.x.is_floating_point() and self.x.is_contiguous():
            self.stored = self.x

    def take(self, ids: Tensor) -> Features:
        return DenseFeatures(self.x.index_select(0, ids.to(self.device)), self.width)

    def narrow(self, start: int, end: int) -> Features:
        return DenseFeatures(self.x[start:end], self.width)

    def dense(self) -> Tensor:
        return self.x if self.x.size(1) == self.width else self.x[:, : self.width]

    def apply(self, function: Callable[[Tensor], Tensor]) -> Features:
        return DenseFeatures(function(self.x), self.width)

    map_values = apply


class SparseFeatures(Features):
    """A sparse matrix in compressed sparse row (CSR) form.

    torch's own CSR tensors can neither select rows nor be sent to a worker.
    """

    is_sparse = True

    def __init__(self, ptr: Tensor, col: Tensor, value: Tensor, width: int) -> None:
        self.ptr = ptr
        self.col = col
        self.value = value
        super().__init__((len(ptr) - 1, width), value, len(col) * (8 + value.element_size()))

    @classmethod
    def from_tensor(cls, x: Tensor) -> 'SparseFeatures':
        """Converts a sparse tensor of any layout."""
        if x.layout == torch.sparse_csr:
            return cls(x.crow_indices().long(), x.col_indices().long(), x.values(), x.size(1))
        x = x.to_sparse_coo().coalesce()
        row, col = x.indices()
        return cls(index2ptr(row, len(x)), col, x.values(), x.size(1))

    @classmethod
    def from_dense(cls, x: Tensor) -> 'SparseFeatures':
        """Converts a dense matrix on the host."""
        # NumPy finds the true values of a mask several times faster than torch.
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
        """Returns the row of each stored value."""
        return ptr2index(self.ptr, len(self.col))

    def dense(self) -> Tensor:
        out = self.value.new_zeros(self.num_rows, self.width)
        return out.index_put_((self.rows(), self.col), self.value)

    def apply(self, function: Callable[[Tensor], Tensor]) -> Features:
        ptr, col, value = map(function, (self.ptr, self.col, self.value))
        return SparseFeatures(ptr, col, value, self.width)

    def map_values(self, function: Callable[[Tensor], Tensor]) -> Features:
        mapped = SparseFeatures(self.ptr, self.col, function(self.value), self.width)
        mapped._bags = self._bags  # Sharing them sorts by column once, not in every step.
        return mapped

    def repeated(self, times: int) -> Features:
        """Returns `times` copies of the matrix, stacked. The result is kept for the next call."""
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


class LazyFeatures(Features):
    """A matrix whose rows `read` makes when they are asked for.

    It has the device and the dtype of `like`, and by default its shape too.
    """

    def __init__(
        self, read: RowReader, like: Features, num_rows: int | None = None, width: int | None = None
    ) -> None:
        self.read = read
        shape = like.num_rows if num_rows is None else num_rows, width or like.width
        empty = torch.empty(0, dtype=like.dtype, device=like.device)
        super().__init__(shape, empty, math.prod(shape) * like.dtype.itemsize)
        self.is_large |= like.is_large

    def take(self, ids: Tensor) -> Features:
        return self.read(ids)

    def dense(self) -> Tensor:
        return self.narrow(0, self.num_rows).dense()

    def apply(self, function: Callable[[Tensor], Tensor]) -> Features:
        return self.narrow(0, self.num_rows).apply(function)

    def project(self, weight: Tensor) -> Tensor:
        return torch.cat([part.project(weight) for _, part in self.chunks()])


def map_rows(x: Features, function: Callable[[Tensor], Tensor], width: int) -> Features:
    """Returns a lazy matrix of `width` columns, which `function` makes from dense rows of `x`."""
    return LazyFeatures(functools.partial(_read_mapped, x, function), x, width=width)


def _read_mapped(x: Features, function: Callable[[Tensor], Tensor], ids: Tensor) -> Features:
    # `x` may be far wider than the result, so only a few of its rows are copied at a time.
    parts = ids.split(max(CHUNK_ELEMENTS[x.device.type] // x.width, 1))
    rows = [function(x.take(part).dense()) for part in parts]
    return DenseFeatures(rows[0] if len(rows) == 1 else torch.cat(rows))


def subset(x: Features, ids: Tensor) -> Features:
    """Returns the rows `ids`. They are copied, unless `x` is dense and large."""
    if x.is_sparse or not x.is_large:
        return x.take(ids)
    ids = ids.to(x.device)
    return LazyFeatures(lambda at: x.take(ids[at.to(x.device)]), x, len(ids))


def concatenate(parts: Sequence[Features]) -> Features:
    """Returns the rows of all `parts`. Large or mixed parts are stacked lazily, without a copy."""
    if len(parts) == 1:
        return parts[0]
    widths = {part.width for part in parts}
    if len(widths) > 1:
        raise ValueError(f'The graphs differ in their number of features: {sorted(widths)}')
    sparse = [part for part in parts if isinstance(part, SparseFeatures)]
    if len(sparse) == len(parts):
        ptr = cumsum(torch.cat([part.ptr.diff() for part in sparse]))
        col = torch.cat([part.col for part in sparse])
        value = torch.cat([part.value for part in sparse])
        return SparseFeatures(ptr, col, value, parts[0].width)
    if not sparse and not any(part.is_large for part in parts):
        rows = [part.dense() if part.stored is None else part.stored for part in parts]
        return DenseFeatures(torch.cat(rows), parts[0].width)
    widest = max(parts, key=lambda part: part.dtype.itemsize)
    read = functools.partial(_read_stacked, parts, widest.dtype)
    stacked = LazyFeatures(read, widest, sum(part.num_rows for part in parts))
    stacked.is_large = True
    return stacked


def _read_stacked(parts: Sequence[Features], dtype: torch.dtype, ids: Tensor) -> Features:
    """Returns the rows `ids` of the stacked `parts`, as a dense matrix of `dtype`."""
    ids = ids.cpu().long()
    starts = cumsum(torch.tensor([part.num_rows for part in parts]))
    owner = torch.bucketize(ids, starts[1:], right=True)
    out = torch.empty(len(ids), parts[0].width, dtype=dtype, device=parts[0].device)
    for i in owner.unique().tolist():
        out[owner == i] = parts[i].take(ids[owner == i] - starts[i]).dense().to(dtype)
    return DenseFeatures(out)


def as_features(x: Matrix) -> Features:
    """Checks a user's `x`, and wraps it as `Features`. A dense `x` is not copied."""
    if x is None:
        raise ValueError(f"There are no node features 'x'. {NO_FEATURES}")
    if isinstance(x, Features):
        return x
    if isinstance(x, dict):
        raise TypeError(HETERO)
    if isinstance(x, list) and x and all(getattr(part, 'ndim', 0) == 2 for part in x):
        return concatenate([as_features(part) for part in x])  # PyG batches arrays into a list.
    if isinstance(x, SparseTensor):
        x = x.to_torch_sparse_coo_tensor()
    if not (is_scipy(x) or isinstance(x, Tensor)):
        x = _numbers(x)
    is_sparse = is_scipy(x) or (isinstance(x, Tensor) and x.layout != torch.strided)
    if x.ndim not in ((2,) if is_sparse else (1, 2)) or 0 in x.shape[1:]:
        raise ValueError(f"'x' must have shape [num_nodes, num_features] (got {list(x.shape)})")
    if isinstance(x, Tensor) and x.is_complex():
        raise TypeError(f"'x' must hold real numbers (got {x.dtype})")
    if is_scipy(x):
        x = x.tocsr(copy=not getattr(x, 'has_canonical_format', False))
        x.sum_duplicates()
        ptr, col, value = (as_tensor('x', t) for t in (x.indptr, x.indices, x.data))
        return SparseFeatures(ptr.long(), col.long(), value, x.shape[1])
    if is_sparse:
        return SparseFeatures.from_tensor(x)
    if isinstance(x, np.ndarray) and (x.nbytes > LARGE_BYTES or _file_of(x) is not None):
        return MappedFeatures(x[:, None] if x.ndim == 1 else x)
    return DenseFeatures(as_tensor('x', x))


def _numbers(x: Matrix) -> np.ndarray:
    """Returns `x` as a NumPy array of numbers, or raises an error that names what is no number."""
    if not hasattr(x, '__len__') or isinstance(x, str):
        raise TypeError(f"'x' must be a tensor or a NumPy array (got '{type(x).__name__}')")
    array = as_array(x)
    if array.dtype.kind in 'biuf':
        return array
    if is_frame(x):
        stray: Any = [name for name, c in x.items() if as_array(c).dtype.kind not in 'biuf']
    else:
        stray = next((item for item in array.flat if not isinstance(item, Number)), array.dtype)
    raise TypeError(
        f"'x' must hold numbers, which {stray!r:.80} does not. 'from_pandas' encodes text and dates"
    )


class MappedFeatures(LazyFeatures):
    """A NumPy array that must not be copied, as it is large or lies in a file."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        like = DenseFeatures(as_tensor('x', array if can_view(array) else array[:0]))
        super().__init__(like.take if can_view(array) else self._convert, like, len(array))
        self.is_large = True
        self.stored = like.stored if can_view(array) else None

    def _convert(self, ids: Tensor) -> Features:
        return DenseFeatures(as_tensor('x', self.array[ids.cpu().numpy()]))

    def narrow(self, start: int, end: int) -> Features:
        return DenseFeatures(as_tensor('x', self.array[start:end]))

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker maps the file again, where pickling would copy it.
        array = self.array
        file = _file_of(array)
        if file is None or file.mode == 'c' or file.filename is None:
            return DenseFeatures, (self.dense(),)
        offset = file.offset + array.ctypes.data - file.ctypes.data
        return _reopen, (file.filename, array.shape, array.dtype, offset, array.strides)


def _file_of(array: object) -> np.memmap | None:
    """Returns the `memmap` of the file that `array` is a view of, or `None`."""
    while isinstance(array, np.ndarray) and not isinstance(array.base, mmap.mmap):
        array = array.base
    return array if isinstance(array, np.memmap) else None


def _reopen(path: str, shape: Any, dtype: np.dtype, offset: int, strides: Any) -> Features:
    """Maps the file of a pickled `MappedFeatures` again."""
    return MappedFeatures(np.ndarray(shape, dtype, np.memmap(path, mode='r'), offset, strides))
