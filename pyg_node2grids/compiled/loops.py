"""The loops of preparation, over all edges and features, and then those of a training step."""

from typing import Any

import numpy as np
from numpy import float32, ndarray

from .jit import exact_jit, jit

LOW_BITS = 2**32 - 1
LIMIT = float32(6.5)  # The normal density is under 1e-9 from here on.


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


@jit
def gather_cards(
    table: ndarray, slots: ndarray, near: ndarray, means: ndarray, out: ndarray
) -> None:
    """Writes each slot's row of `table` to `out`, and then in the first hop its row of `means`.

    It is the twin of `CardSlots.gather`. A part that the cards lack has no columns. `near` is
    `[n, k]`, the weight in the first hop.
    """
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


@jit
def _hash(key: Any, place: int) -> Any:
    z = np.uint32(key + np.uint32(place) * np.uint32(0x9E3779B1))
    z = np.uint32(np.uint32(z ^ (z >> np.uint32(16))) * np.uint32(0x7FEB352D))
    z = np.uint32(np.uint32(z ^ (z >> np.uint32(15))) * np.uint32(0x846CA68B))
    return np.uint32(z ^ (z >> np.uint32(16)))


@jit
def drop_dense_rows(
    x: ndarray, ids: ndarray, seed: int, dropped: int, boost: float, out: ndarray
) -> None:
    """Writes `x[ids]` under dropout to `out`. A hash of each value's place stands for a mask.

    `dropped` of 65,536 values become zero, and the others are multiplied by `boost`.
    """
    limit = np.uint32(dropped << 16)
    factor = np.float32(boost)
    for i in range(len(ids)):
        key = _hash(np.uint32(seed), i)
        row = np.uint64(ids[i])
        for j in range(x.shape[1]):
            out[i, j] = x[row, j] * (factor if _hash(key, j) >= limit else np.float32(0))


@jit
def drop_sparse_rows(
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
def pool(z: ndarray, bias: ndarray, gain: ndarray, out: ndarray) -> None:
    """Adds the pools of `gelu(z + bias)` to `out`, `[n, pools, channels]`.

    `z` is `[n, k, channels]`, `bias` is `[n, channels]`, and `gain` is `[n, pools, k]`.
    """
    n, k, channels = z.shape
    for i in range(n):
        for p in range(gain.shape[1]):
            for j in range(k):
                factor = gain[i, p, j]
                if factor != 0:
                    for c in range(channels):
                        out[i, p, c] += factor * _gelu(z[i, j, c] + bias[i, c])[0]


@jit
def pool_gradients(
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
            for p in range(gain.shape[1]):
                total = float32(0)
                for c in range(channels):
                    total += grad[i, p, c] * h[c]
                gain_grad[i, p, j] = total
                factor = gain[i, p, j]
                if factor != 0:
                    for c in range(channels):
                        part = factor * grad[i, p, c] * slope[c]
                        z_grad[i, j, c] += part
                        bias_grad[i, c] += part


@jit
def sum_gradients(
    grad: ndarray,
    ptr: ndarray,
    index: ndarray,
    weight: ndarray,
    rows: ndarray,
    rows_grad: ndarray,
    weight_grad: ndarray,
) -> None:
    """Of `weighted_sums`: adds to `rows_grad`, and writes `weight_grad` unless that is empty."""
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
