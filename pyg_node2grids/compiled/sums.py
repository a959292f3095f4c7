"""The gradient of `weighted_sums`. It adds into the rows, so it needs no sort."""

import numpy as np
from numpy import ndarray

from .jit import jit


@jit
def gradients(
    grad: ndarray,
    ptr: ndarray,
    index: ndarray,
    weight: ndarray,
    rows: ndarray,
    rows_grad: ndarray,
    weight_grad: ndarray,
) -> None:
    """Adds to `rows_grad`, and writes `weight_grad` unless that is empty."""
    width = grad.shape[1]
    for bag in range(len(grad)):
        for e in range(np.uint64(ptr[bag]), np.uint64(ptr[bag + 1])):
            row = np.uint64(index[e])
            factor = weight[e]
            for c in range(width):
                rows_grad[row, c] += factor * grad[bag, c]
            if len(weight_grad) > 0:
                total = np.float32(0)
                for c in range(width):
                    total += rows[row, c] * grad[bag, c]
                weight_grad[e] = total
