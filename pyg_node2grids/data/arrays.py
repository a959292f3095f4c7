"""From the containers that users have (NumPy, pandas, lists) to tensors."""

import sys
import warnings
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.utils import cumsum

MARKS_PER_ID = 16  # Reading so many marks takes as long as sorting one id.
UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # torch stores these, and does little else.


def is_frame(value: object) -> bool:
    return hasattr(value, 'iloc') and hasattr(value, 'columns')


def is_scipy(value: object) -> bool:
    sparse = sys.modules.get('scipy.sparse')  # Importing it would slow every start.
    return sparse is not None and sparse.issparse(value)


def is_missing(array: np.ndarray) -> np.ndarray:
    if pandas := sys.modules.get('pandas'):  # Only then can there be a `pd.NA`.
        return pandas.isna(array)
    return np.equal(array, np.array(None)) | (array != array)


def as_array(value: Any) -> np.ndarray:
    """Numbers get a number type, with NaN where one is missing. Anything else stays as it is."""
    if is_frame(value) and not all(isinstance(t, np.dtype) for t in value.dtypes):
        return np.column_stack([as_array(column) for _, column in value.items()])
    if is_frame(value) and all(t.kind in 'biuf' for t in value.dtypes) and value.size:
        return value.to_numpy(np.result_type(*set(value.dtypes)))
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan)
    array = np.asarray(value)
    if array.dtype.kind == 'U' and not isinstance(value, np.ndarray):  # NaN would become 'nan'.
        array = np.asarray(value, object)
    if array.dtype != object:
        return array
    missing = is_missing(array)
    if all(issubclass(kind, (Number, np.bool_)) for kind in set(map(type, array[~missing]))):
        array = np.array(np.where(missing, np.nan, array).tolist()).reshape(array.shape)
        return array.astype(float) if array.dtype == object else array
    return array


def native_dtype(dtype: np.dtype) -> np.dtype:
    """The nearest type that torch computes with."""
    if dtype.kind == 'u' and dtype.itemsize > 1:
        return np.dtype(np.int64)
    return np.dtype(np.float64) if dtype.itemsize > 8 else dtype.newbyteorder('=')


def can_view(array: np.ndarray) -> bool:
    strides_fit = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return strides_fit and array.dtype == native_dtype(array.dtype)


def as_tensor(name: str, value: Any) -> Tensor:
    """Shares memory with `value` where torch can. Nothing may write to the result."""
    if isinstance(value, Tensor):
        return value.long() if value.dtype in UNSIGNED else value
    array = as_array(value)
    if array.dtype.kind not in 'biuf':
        found = next((item for item in array.flat if not isinstance(item, Number)), array.dtype)
        raise TypeError(f"'{name}' must hold numbers (got {found!r:.60})")
    if not can_view(array):
        array = array.astype(native_dtype(array.dtype), order='C')
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', 'The given NumPy array is not writable')
        return torch.from_numpy(array)


def ranges(begin: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Joins the ranges `begin[i] : begin[i] + count[i]`. Returns where each starts, and them."""
    ptr = cumsum(count.long())
    index = (begin - ptr[:-1]).repeat_interleave(count)
    return ptr, index.add_(torch.arange(len(index), device=index.device))


def distinct(ids: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """`ids.unique(return_inverse=True)` for ids under `size`. Marking them is often faster."""
    if size > MARKS_PER_ID * ids.numel():
        return ids.unique(return_inverse=True)
    flat = ids.reshape(-1).long()
    is_used = torch.zeros(size, dtype=torch.bool, device=ids.device).index_fill_(0, flat, True)
    found = is_used.nonzero().view(-1)
    number = torch.empty(size, dtype=torch.long, device=ids.device)
    number.index_copy_(0, found, torch.arange(len(found), device=ids.device))
    return found, number.index_select(0, flat).view(ids.shape)
