"""Dropout that copies the rows it reads, and hashes each value's place instead of drawing a mask.

`dropped` of 65,536 values become zero, and the others are multiplied by `boost`.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from .jit import jit


@jit
def _hash(key: Any, place: int) -> Any:
    z = np.uint32(key + np.uint32(place) * np.uint32(0x9E3779B1))
    z = np.uint32(np.uint32(z ^ (z >> np.uint32(16))) * np.uint32(0x7FEB352D))
    z = np.uint32(np.uint32(z ^ (z >> np.uint32(15))) * np.uint32(0x846CA68B))
    return np.uint32(z ^ (z >> np.uint32(16)))


@jit
def dense_rows(
    x: ndarray, ids: ndarray, seed: int, dropped: int, boost: float, out: ndarray
) -> None:
    """Writes `x[ids]` under dropout to `out`."""
    limit = np.uint32(dropped << 16)
    factor = np.float32(boost)
    for i in range(len(ids)):
        key = _hash(np.uint32(seed), i)
        row = np.uint64(ids[i])
        for j in range(x.shape[1]):
            out[i, j] = x[row, j] * (factor if _hash(key, j) >= limit else np.float32(0))


@jit
def sparse_rows(
    ptr: ndarray,
    col: ndarray,
    value: ndarray,
    ids: ndarray,
    seed: int,
    dropped: int,
    boost: float,
    out_ptr: ndarray,
    out_col: ndarray,
    out_value: ndarray,
) -> None:
    """Writes the rows `ids` of a CSR matrix, without the values that are dropped."""
    limit = np.uint32(dropped << 16)
    factor = np.float32(boost)
    size = np.uint64(0)
    out_ptr[0] = 0
    for i in range(len(ids)):
        key = _hash(np.uint32(seed), i)
        first = np.uint64(ptr[ids[i]])
        for e in range(first, np.uint64(ptr[ids[i] + 1])):
            out_col[size] = col[e]  # The next value overwrites a dropped one, with no branch.
            out_value[size] = value[e] * factor
            size += np.uint64(_hash(key, e - first) >= limit)
        out_ptr[i + 1] = size
