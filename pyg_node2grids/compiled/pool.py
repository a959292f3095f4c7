"""A bias, GELU and the pools over the slots in one pass, and their gradient in another.

`z` is `[n, k, channels]`, `bias` is `[n, channels]`, and `gain` is `[n, pools, k]`.
"""

from typing import Any

import numpy as np
from numpy import float32, ndarray

from .jit import jit

LIMIT = float32(6.5)  # The normal density is under 1e-9 from here on.


@jit
def _gelu(z: Any) -> tuple[Any, Any]:
    """GELU and its slope, to about 1e-6, in arithmetic that vector instructions can do."""
    size = min(abs(z), LIMIT)
    # exp(-size² / 2), as the 16th power of a Taylor series.
    y = size * size * float32(-1 / 32)
    series = float32(1 / 720) + y * (float32(1 / 5040) + y * float32(1 / 40320))
    series = float32(1 / 6) + y * (float32(1 / 24) + y * (float32(1 / 120) + y * series))
    bell = float32(1) + y * (float32(1) + y * (float32(1 / 2) + y * series))
    for _ in range(4):
        bell *= bell

    # The tail of the normal distribution: Abramowitz and Stegun, 26.2.17.
    t = float32(1) / (float32(1) + float32(0.2316419) * size)
    tail = float32(1.781477937) + t * (float32(-1.821255978) + t * float32(1.330274429))
    tail = t * (float32(0.319381530) + t * (float32(-0.356563782) + t * tail))
    density = bell * float32(0.3989422804) if size < LIMIT else float32(0)
    below = float32(1) - density * tail if z > 0 else density * tail
    return z * below, below + z * density


@jit
def forward(z: ndarray, bias: ndarray, gain: ndarray, out: ndarray) -> None:
    """Adds the pools to `out`, `[n, pools, channels]`."""
    n, k, channels = z.shape
    for i in range(n):
        for pool in range(gain.shape[1]):
            for j in range(k):
                factor = gain[i, pool, j]
                if factor != 0:
                    for c in range(channels):
                        out[i, pool, c] += factor * _gelu(z[i, j, c] + bias[i, c])[0]


@jit
def backward(
    z: ndarray,
    bias: ndarray,
    gain: ndarray,
    grad: ndarray,
    z_grad: ndarray,
    bias_grad: ndarray,
    gain_grad: ndarray,
) -> None:
    """Writes `z_grad` and `gain_grad`, and adds to `bias_grad`."""
    n, k, channels = z.shape
    h = np.empty(channels, float32)
    slope = np.empty(channels, float32)
    for i in range(n):
        for j in range(k):
            for c in range(channels):
                h[c], slope[c] = _gelu(z[i, j, c] + bias[i, c])
                z_grad[i, j, c] = 0
            for pool in range(gain.shape[1]):
                total = float32(0)
                for c in range(channels):
                    total += grad[i, pool, c] * h[c]
                gain_grad[i, pool, j] = total
                factor = gain[i, pool, j]
                if factor != 0:
                    for c in range(channels):
                        part = factor * grad[i, pool, c] * slope[c]
                        z_grad[i, j, c] += part
                        bias_grad[i, c] += part
