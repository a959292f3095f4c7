"""The twin of `CardSlots.gather`, which reads each card once and writes each value once.

A part that the cards lack has no columns. `near` is `[n, k]`, the weight in the first hop.
"""

import numpy as np
from numpy import float32, ndarray

from .jit import exact_jit, jit


@jit
def gather(table: ndarray, slots: ndarray, near: ndarray, means: ndarray, out: ndarray) -> None:
    """Writes each slot's row of `table` to `out`, and then in the first hop its row of `means`."""
    n, k = slots.shape
    width = np.uint64(table.shape[1])  # An unsigned index needs no test of its sign.
    for i in range(n):
        for j in range(k):  # In a loop of their own, the misses of the cache overlap.
            card = np.uint64(max(slots[i, j], 0))
            out[i, j, 0] = table[card, 0]
            if means.shape[1] > 0:
                out[i, j, width] = means[card, 0]
        for j in range(k):
            card = np.uint64(max(slots[i, j], 0))
            for c in range(width):
                out[i, j, c] = table[card, c]
            for c in range(np.uint64(means.shape[1])):
                out[i, j, width + c] = means[card, c]
            if near[i, j] == 0:
                for c in range(np.uint64(0) if slots[i, j] < 0 else width, np.uint64(out.shape[2])):
                    out[i, j, c] = 0


@exact_jit
def sums_to_shares(
    own: ndarray, own_weights: ndarray, near: ndarray, least: float, out: ndarray
) -> None:
    """Turns the sums of labels in the second half of `out` into what a card shows of them.

    `own`, `[n, c + 1]`, has each centre's label, which is taken out of the sums first.
    """
    n, k = near.shape
    width = np.uint64(own.shape[1])
    last = out.shape[2] - 1
    for i in range(n):
        for j in range(k):
            if near[i, j] == 0:
                continue
            weight = own_weights[i, j]
            count = max(out[i, j, last] - weight * own[i, own.shape[1] - 1], float32(0))
            log_count = np.log(count + float32(1))
            factor = log_count / max(count, float32(least))
            for c in range(width):
                out[i, j, width + c] = (out[i, j, width + c] - weight * own[i, c]) * factor
            out[i, j, last] = log_count
