"""The moments of dense columns in one pass."""

import numpy as np
from numpy import ndarray

from .jit import jit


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
