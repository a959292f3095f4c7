"""The passes over all edges that `Adjacency` and the cards make, without their temporary copies."""

import numpy as np
from numpy import ndarray

from ..data.edges import LOW
from ..selection.adjacency import CAP, MIX, UNMIX
from .jit import jit


@jit
def write_keys(source: ndarray, target: ndarray, keys: ndarray) -> None:
    """`target << 32 | scrambled source`, or -1 for a loop."""
    for e in range(len(keys)):
        u = np.int64(source[e])
        v = np.int64(target[e])
        keys[e] = -1 if u == v else v << 32 | (u - v) * MIX & LOW


@jit
def read_keys(keys: ndarray, degree: ndarray, col: ndarray) -> int:
    """Counts the distinct sorted `keys` of each target, and lists its first sources in `col`.

    Returns how many it has listed.
    """
    size = 0
    last = -1
    for key in keys:
        if key != last:
            v = key >> 32
            if degree[v] < CAP:
                col[size] = (key & LOW) * UNMIX + v & LOW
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
            high = np.uint64(pairs[e] & LOW)
            out[low] += unit[high]
            out[high] += unit[low]
