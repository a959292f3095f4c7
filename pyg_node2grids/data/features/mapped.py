"""NumPy arrays that must not be copied: those in a file, and those that torch cannot view."""

import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arrays import as_tensor, can_view
from .matrix import DenseFeatures, Features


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
