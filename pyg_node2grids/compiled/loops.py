"""The compiled loops: first those that prepare a graph, then those of a training step.

The loops write into arrays that the caller allocates. They cast indices to `np.uint64`, since numba
tests a signed index for being negative on every access.
"""

from typing import Any

import numpy as np
from numpy import float32, ndarray

from .jit import exact_jit, jit

Arrays = tuple[ndarray, ...]
Flag = bool | None  # numba compiles a loop apart for `None`, so testing for that costs nothing.

LOW_BITS = 2**32 - 1
LIMIT = float32(6.5)  # The normal density is under 1e-9 from here on.
TANH_LIMIT = float32(10)  # tanh rounds to 1 from here on.


@jit
def write_keys(source: ndarray, target: ndarray, mix: int, keys: ndarray) -> None:
    """Writes `target << 32 | scrambled source` for each edge, or -1 for a self-loop."""
    for e in range(len(keys)):
        u = np.int64(source[e])
        v = np.int64(target[e])
        keys[e] = -1 if u == v else v << 32 | (u - v) * mix & LOW_BITS


@jit
def read_keys(keys: ndarray, unmix: int, cap: int, degree: ndarray, col: ndarray) -> int:
    """Counts the distinct sorted `keys` of each target into `degree`, and lists its sources.

    The first `cap` sources of each target go to `col`. Returns the number that were listed.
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
def find_entries(ptr: ndarray, col: ndarray, rows: ndarray, cols: ndarray, out: ndarray) -> None:
    """Writes to `out` the position of each entry that a CSR matrix has, as `Csr.find` does."""
    for i in range(len(rows)):
        if rows[i] >= 0:
            found = -1
            for e in range(ptr[rows[i]], ptr[rows[i] + 1]):
                found = max(found, e if col[np.uint64(e)] == cols[i] else -1)
            out[i] = found


@jit
def mark_entries(ptr: ndarray, col: ndarray, rows: ndarray, cols: ndarray, out: ndarray) -> None:
    """Sets `out` for the entries of a CSR matrix that `Csr.entries_under` returns."""
    for i in range(len(rows)):
        if rows[i]:
            for e in range(np.uint64(ptr[i]), np.uint64(ptr[i + 1])):
                out[e] = cols[np.uint64(col[e])]


@jit
def sum_hashes(source: ndarray, target: ndarray, mix: int) -> Any:
    """Returns the sum of the hashes of some edges, as `Edges.hash_sum` does."""
    total = np.int64(0)
    for e in range(len(source)):
        key = np.int64(source[e]) << 32 | np.int64(target[e])
        for _ in range(2):
            key *= mix
            key ^= key >> 29
        total += key
    return total


@jit
def add_rows(
    x: ndarray, nonzero: ndarray, low: ndarray, high: ndarray, total: ndarray, squares: ndarray
) -> None:
    """Adds the rows of `x` to the running statistics of its columns, each of shape `[width]`.

    The sums are of distances from the first row, so a column far from zero loses no digits. A NaN
    shows in `total` alone.
    """
    num_rows, width = x.shape
    for i in range(num_rows):
        for c in range(width):
            value, least, most = x[i, c], low[c], high[c]  # Reading first lets numba vectorise.
            nonzero[c] += np.float32(value != 0)
            low[c] = min(least, value)
            high[c] = max(most, value)
        for c in range(width):
            distance = np.float64(x[i, c]) - x[0, c]
            total[c] += distance
            squares[c] += distance * distance


@jit
def gather_cards(
    cards: ndarray, slots: ndarray, near: ndarray, means: ndarray, out: ndarray
) -> None:
    """Writes each slot's row of `cards` to `out`, followed in the first hop by its row of `means`.

    The plain form is `CardSlots.gather`. `near`, `[n, k]`, is each slot's weight in the first hop.
    `means` has no columns if the cards have no means.
    """
    n, k = slots.shape
    width = np.uint64(cards.shape[1])
    for i in range(n):
        for j in range(k):  # In a loop of their own, the cache misses overlap.
            card = np.uint64(max(slots[i, j], 0))
            out[i, j, 0] = cards[card, 0]
            if means.shape[1] > 0:
                out[i, j, width] = means[card, 0]
        for j in range(k):
            card = np.uint64(max(slots[i, j], 0))
            for c in range(width):
                out[i, j, c] = cards[card, c]
            for c in range(np.uint64(means.shape[1])):
                out[i, j, width + c] = means[card, c]
            if near[i, j] == 0:
                for c in range(np.uint64(0) if slots[i, j] < 0 else width, np.uint64(out.shape[2])):
                    out[i, j, c] = 0


@exact_jit
def sums_to_shares(
    labels: ndarray, center_weights: ndarray, near: ndarray, least: float, out: ndarray
) -> None:
    """Turns the sums of labels in the second half of `out` into the shares that a card shows.

    `labels`, `[n, c + 1]`, has each centre's label, which is taken out of the sums first. The
    shares are multiplied by the log count, which becomes the last column.
    """
    n, k = near.shape
    width = np.uint64(labels.shape[1])
    last = out.shape[2] - 1
    for i in range(n):
        for j in range(k):
            if near[i, j] == 0:
                continue
            weight = center_weights[i, j]
            count = max(out[i, j, last] - weight * labels[i, labels.shape[1] - 1], float32(0))
            log_count = np.log(count + float32(1))
            factor = log_count / max(count, float32(least))
            for c in range(width):
                out[i, j, width + c] = (out[i, j, width + c] - weight * labels[i, c]) * factor
            out[i, j, last] = log_count


@jit
def _hash(key: Any, place: int) -> Any:
    """Returns 32 random bits for `place` under `key`.

    The mixer is lowbias32 (Wellons, "Prospecting for Hash Functions", 2018).
    """
    z = np.uint32(key + np.uint32(place) * np.uint32(0x9E3779B1))
    z = np.uint32(np.uint32(z ^ (z >> np.uint32(16))) * np.uint32(0x7FEB352D))
    z = np.uint32(np.uint32(z ^ (z >> np.uint32(15))) * np.uint32(0x846CA68B))
    return np.uint32(z ^ (z >> np.uint32(16)))


@jit
def drop_dense_rows(x: ndarray, ids: ndarray, mask: tuple[int, int, float], out: ndarray) -> None:
    """Writes `x[ids]` under dropout to `out`. A hash of each value's place decides its fate.

    `mask` is a `noise.Mask`: `dropped` in 65,536 values become zero, and the others are multiplied
    by `boost`.
    """
    seed, dropped, boost = mask
    limit = np.uint32(dropped << 16)
    factor = np.float32(boost)
    for i in range(len(ids)):
        key = _hash(np.uint32(seed), i)
        row = np.uint64(ids[i])
        for j in range(x.shape[1]):
            out[i, j] = x[row, j] * (factor if _hash(key, j) >= limit else np.float32(0))


@jit
def drop_sparse_rows(x: Arrays, ids: ndarray, mask: tuple[int, int, float], out: Arrays) -> None:
    """Writes the rows `ids` of the CSR matrix `x` to `out`, without the values that are dropped."""
    ptr, col, value = x
    out_ptr, out_col, out_value = out
    seed, dropped, boost = mask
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
def _activate(z: Any, gelu: Flag) -> tuple[Any, Any]:
    """Returns GELU, or else tanh, and its slope at `z`, to about 1e-6, in vectorisable steps."""
    size = min(abs(z), TANH_LIMIT if gelu is None else LIMIT)
    # `bell` is exp(-size² / 2), or for tanh exp(-2 size), as the 16th power of a Taylor series.
    y = size * (float32(-1 / 8) if gelu is None else size * float32(-1 / 32))
    series = float32(1 / 720) + y * (float32(1 / 5040) + y * float32(1 / 40320))
    series = float32(1 / 6) + y * (float32(1 / 24) + y * (float32(1 / 120) + y * series))
    bell = float32(1) + y * (float32(1) + y * (float32(1 / 2) + y * series))
    for _ in range(4):
        bell *= bell
    if gelu is None:
        tanh = (float32(1) - bell) / (float32(1) + bell)
        return np.copysign(tanh, z), float32(1) - tanh * tanh

    # The tail of the normal distribution follows formula 26.2.17 of Abramowitz and Stegun,
    # "Handbook of Mathematical Functions", 1964.
    t = float32(1) / (float32(1) + float32(0.2316419) * size)
    tail = float32(1.781477937) + t * (float32(-1.821255978) + t * float32(1.330274429))
    tail = t * (float32(0.319381530) + t * (float32(-0.356563782) + t * tail))
    density = bell * float32(0.3989422804) if size < LIMIT else float32(0)
    below = float32(1) - density * tail if z > 0 else density * tail
    return z * below, below + z * density


@jit
def read_out(z: ndarray, bias: ndarray, gain: ndarray, gelu: Flag, out: ndarray) -> None:
    """Adds the pools of `gelu(z + bias)` to `out`, `[n, pools, channels]`.

    Without `gelu`, nothing is pooled: `out`, `[n, k, channels]`, gets `tanh(z + bias)` times the
    gain. `z` is `[n, k, channels]`, `bias` is `[n, channels]`, and `gain` is `[n, pools, k]`.
    """
    n, k, channels = z.shape
    for i in range(n):
        for p in range(gain.shape[1]):
            for j in range(k):
                row = j if gelu is None else p
                factor = gain[i, p, j]
                if factor != 0:
                    for c in range(channels):
                        out[i, row, c] += factor * _activate(z[i, j, c] + bias[i, c], gelu)[0]


@jit
def read_out_gradients(inputs: Arrays, gelu: Flag, out: Arrays) -> None:
    """Writes the gradients of `z`, `bias` and `gain` in `read_out` to `out`.

    `inputs` holds those three, and the gradient of the result. The gradient of the bias is added
    to, so it must start at zero.
    """
    z, bias, gain, grad = inputs
    z_grad, bias_grad, gain_grad = out
    n, k, channels = z.shape
    h = np.empty(channels, float32)
    slope = np.empty(channels, float32)
    for i in range(n):
        for j in range(k):
            for c in range(channels):
                h[c], slope[c] = _activate(z[i, j, c] + bias[i, c], gelu)
                z_grad[i, j, c] = 0
            for p in range(gain.shape[1]):
                row = j if gelu is None else p
                total = float32(0)
                for c in range(channels):
                    total += grad[i, row, c] * h[c]
                gain_grad[i, p, j] = total
                factor = gain[i, p, j]
                if factor != 0:
                    for c in range(channels):
                        part = factor * grad[i, row, c] * slope[c]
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
    """Computes the gradients of `weighted_sums`, given `grad` of its result.

    The loop adds to `rows_grad`, and writes `weight_grad` unless that is empty.
    """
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
