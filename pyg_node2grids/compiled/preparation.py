"""The passes over all edges and all features, without the temporary copies of their plain forms."""

import numpy as np
from numpy import ndarray

from .jit import jit

LOW_BITS = 2**32 - 1


@jit
def write_keys(source: ndarray, target: ndarray, mix: int, keys: ndarray) -> None:
    """`target << 32 | scrambled source`, or -1 for a loop."""
    for e in range(len(keys)):
        u = np.int64(source[e])
        v = np.int64(target[e])
        keys[e] = -1 if u == v else v << 32 | (u - v) * mix & LOW_BITS


@jit
def read_keys(keys: ndarray, unmix: int, cap: int, degree: ndarray, col: ndarray) -> int:
    """Counts the distinct sorted `keys` of each target, and lists its first sources in `col`.

    Returns how many it has listed.
    """
    size = 0
    last = -1
    for key in keys:
        if key != last:
            v = key >> 32
            if degree[v] < cap:
                col[size] = (key & LOW_BITS) * unmix + v & LOW_BITS
                size += 1
            degree[v] += 1
            last = key
    return size


@jit
def find_centers(
    ptr: ndarray, col: ndarray, centers: ndarray, slots: ndarray, out: ndarray
) -> None:
    """Writes to `out`, `[n, k]`, whether the row of each slot holds its grid's centre."""
    for i in range(len(centers)):
        center = np.int32(centers[i])
        for j in range(slots.shape[1]):
            is_found = False
            if slots[i, j] >= 0:
                for e in range(np.uint64(ptr[slots[i, j]]), np.uint64(ptr[slots[i, j] + 1])):
                    is_found |= col[e] == center
            out[i, j] = is_found


@jit
def write_pairs(begin: int, end: int, ptr: ndarray, col: ndarray, pairs: ndarray) -> None:
    """Writes each entry of those rows as `lower id << 32 | higher id`."""
    for row in range(begin, end):
        for e in range(np.uint64(ptr[row]), np.uint64(ptr[row + 1])):
            pairs[e] = min(row, col[e]) << 32 | max(row, col[e])


@jit
def add_twice(pairs: ndarray, unit: ndarray, out: ndarray) -> None:
    """Where the sorted `pairs` repeat one, adds the `unit` of each end to the other's `out`."""
    for e in range(1, len(pairs)):
        if pairs[e] == pairs[e - 1]:
            low = np.uint64(pairs[e] >> 32)
            high = np.uint64(pairs[e] & LOW_BITS)
            out[low] += unit[high]
            out[high] += unit[low]


@jit
def add_rows(
    x: ndarray, nonzero: ndarray, low: ndarray, high: ndarray, total: ndarray, squares: ndarray
) -> None:
    """Updates each of these for each column. A NaN shows in `total` alone.

    The sums are of distances from the first row, so a column far from zero loses no digits.
    """
    num_rows, width = x.shape
    for i in range(num_rows):
        for c in range(width):
            value = x[i, c]
            nonzero[c] += np.float32(value != 0)
            low[c] = value if value < low[c] else low[c]
            high[c] = value if value > high[c] else high[c]
        for c in range(width):
            distance = np.float64(x[i, c]) - x[0, c]
            total[c] += distance
            squares[c] += distance * distance
