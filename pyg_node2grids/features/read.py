"""The one reader of `x`."""

import mmap
from collections.abc import Callable
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor

from ..checks import HETERO, as_array, as_tensor, can_view, is_frame, is_scipy
from ..typing import Matrix
from .matrix import DenseFeatures, Features, SparseFeatures, concatenate

NO_FEATURES = (
    "The paper's grid needs features. The estimators' default preset needs none, or add some "
    "with 'T.LocalDegreeProfile()' or 'T.OneHotDegree(max_degree)'"
)


def as_features(x: Matrix) -> Features:
    """Wraps a user's `x`. A dense one is not copied."""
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
    return of_array(x) if isinstance(x, np.ndarray) else DenseFeatures(as_tensor('x', x))


def _numbers(x: Matrix) -> np.ndarray:
    if not hasattr(x, '__len__') or isinstance(x, str):
        raise TypeError(f"'x' must be a tensor or a NumPy array (got '{type(x).__name__}')")
    array = as_array(x)
    if array.dtype.kind in 'biuf':
        return array
    if is_frame(x):
        found: Any = [name for name, c in x.items() if as_array(c).dtype.kind not in 'biuf']
    else:
        found = next((item for item in array.flat if not isinstance(item, Number)), array.dtype)
    raise TypeError(
        f"'x' must hold numbers, which {found!r:.80} does not. 'from_pandas' encodes text and dates"
    )


def of_array(array: np.ndarray) -> Features:
    features = MappedFeatures(array[:, None] if array.ndim == 1 else array)
    return features if features.is_large else DenseFeatures(as_tensor('x', array))


class MappedFeatures(Features):
    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.file = _file_of(array)
        self.view = DenseFeatures(as_tensor('x', array)) if can_view(array) else None
        super().__init__((len(array), array.shape[1]), as_tensor('x', array[:0]), array.nbytes)
        self.is_large |= self.file is not None
        self.stored = None if self.view is None else self.view.stored

    def take(self, ids: Tensor) -> Features:
        if self.view is not None:
            return self.view.take(ids)
        return DenseFeatures(as_tensor('x', self.array[ids.cpu().numpy()]))

    def narrow(self, start: int, end: int) -> Features:
        return DenseFeatures(as_tensor('x', self.array[start:end]))

    def dense(self) -> Tensor:
        return as_tensor('x', self.array)

    def apply(self, function: Callable[[Tensor], Tensor]) -> Features:
        return DenseFeatures(function(self.dense()))

    def project(self, weight: Tensor) -> Tensor:
        if self.stored is not None and self.dtype == weight.dtype:
            return super().project(weight)
        return torch.cat([part.project(weight) for _, part in self.chunks()])

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker maps the file again, where pickling would copy it.
        file, array = self.file, self.array
        if file is None or file.mode == 'c' or file.filename is None:
            return DenseFeatures, (self.dense(),)
        offset = file.offset + array.ctypes.data - file.ctypes.data
        return _reopen, (file.filename, array.shape, array.dtype, offset, array.strides)


def _file_of(array: object) -> np.memmap | None:
    while isinstance(array, np.ndarray) and not isinstance(array.base, mmap.mmap):
        array = array.base
    return array if isinstance(array, np.memmap) else None


def _reopen(path: str, shape: Any, dtype: np.dtype, offset: int, strides: Any) -> Features:
    return MappedFeatures(np.ndarray(shape, dtype, np.memmap(path, mode='r'), offset, strides))
