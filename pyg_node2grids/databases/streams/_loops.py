"""Holds numba's loops for streams: they sort rows by owner and time, and aggregate windows.

In the shapes, `m` counts the sorted rows of a stream, and `n` the rows that ask. A loop tests for
NaN by `value == value`, which is false only for NaN.
"""

import numpy as np
from numpy import ndarray

from ...compiled.jit import exact_jit, jit

MEAN, SMOOTHED, SUM, SPREAD, LARGEST, LEAST, SINCE, FIRST = range(8)  # See `history.STATISTICS`.
TYPICAL_ROWS = 5  # A smoothed mean counts this many more rows, which have the typical value.
MEDIAN_VALUES = 127  # The quartiles are estimated from at most this many values.
SOFTNESS = 1.5  # The softsign is at 1/2 for a value this many quartile deviations from the median.
LIMIT = 4  # A standardised value is clipped at this many standard deviations.


@exact_jit
def sort_rows(owners: ndarray, times: ndarray, num_owners: int) -> tuple[ndarray, ndarray]:
    """Sorts rows by owner and time, and leaves out those whose owner is -1.

    A counting sort groups the rows. Only an owner whose rows are then out of order is sorted again.

    Returns:
        The `[num_owners + 1]` CSR pointer, and the `[m]` sorted rows.
    """
    ptr = np.zeros(num_owners + 1, np.int64)
    for owner in owners:
        if owner >= 0:
            ptr[owner + 1] += 1
    ptr = np.cumsum(ptr)
    rows = np.empty(ptr[-1], np.int64)
    free = ptr.copy()  # Each owner's next row goes here.
    is_sorted = np.ones(num_owners, np.bool_)
    latest = np.empty(num_owners, times.dtype)
    for row, owner in enumerate(owners):
        if owner >= 0:
            is_sorted[owner] &= free[owner] == ptr[owner] or latest[owner] <= times[row]
            rows[free[owner]], latest[owner] = row, times[row]
            free[owner] += 1
    for owner in np.flatnonzero(~is_sorted):
        unsorted = rows[ptr[owner] : ptr[owner + 1]].copy()
        for i, j in enumerate(np.argsort(times[unsorted], kind='mergesort')):
            rows[ptr[owner] + i] = unsorted[j]
    return ptr, rows


@exact_jit
def find_ends(times: ndarray, first: ndarray, last: ndarray, moments: ndarray) -> ndarray:
    """Returns the `[n]` position after the last of `times[first:last]` that is at most each moment.

    This is `searchsorted` from the right, in a range of its own for each of `moments`.
    """
    ends = np.empty(len(moments), np.int64)
    for i, moment in enumerate(moments):
        low, high = first[i], last[i]
        while low < high:
            middle = (low + high) >> 1
            if times[middle] <= moment:
                low = middle + 1
            else:
                high = middle
        ends[i] = low
    return ends


@exact_jit
def are_new(ids: ndarray, ptr: ndarray) -> ndarray:
    """Returns `[m]` flags, with 1 for an owner's first row with each of `ids`. -1 is no id."""
    is_new = np.zeros(len(ids))
    seen_by = np.full(ids.max() + 1 if len(ids) > 0 else 0, -1)
    for owner in range(len(ptr) - 1):
        for j in range(ptr[owner], ptr[owner + 1]):
            if ids[j] >= 0 and seen_by[ids[j]] != owner:
                seen_by[ids[j]], is_new[j] = owner, 1.0
    return is_new


@exact_jit
def statistics(
    values: ndarray, ptr: ndarray, bounds: ndarray, wanted: ndarray, typical: float, out: ndarray
) -> None:
    """Computes `p` statistics of one value over windows of sorted rows, by prefix sums.

    Args:
        values: The float64 `[m]` values, in which NaN is no value.
        ptr: The CSR pointer of the owners.
        bounds: The `[2 + extents, n]` positions of each asking row. They are its owner's first row,
            the end of its windows, and the start of its window of each extent.
        wanted: The `[p, 2]` pairs of a statistic and of the row of `bounds` that holds its starts.
        typical: The value towards which `SMOOTHED` shrinks a mean.
        out: The `[p, n]` results. `SINCE` and `FIRST` give the position of the owner's last or
            first value above 0, whatever the window's start.
    """
    size = len(values)
    sums, squares, counts = np.empty(size), np.empty(size), np.empty(size, np.int32)
    firsts, lasts = np.empty(size, np.int32), np.empty(size, np.int32)
    # The sums start anew for each owner, so that no other owner's rows change a bit of them.
    for owner in range(len(ptr) - 1):
        total, square, count = 0.0, 0.0, 0
        first, last = -1, -1  # These are the positions of values above 0.
        for j in range(ptr[owner], ptr[owner + 1]):
            value = values[j]
            if value == value:
                total, square, count = total + value, square + value * value, count + 1
                last = j if value > 0 else last
                first = last if first < 0 else first
            sums[j], squares[j], counts[j] = total, square, count
            firsts[j], lasts[j] = first, last

    for p in range(len(wanted)):
        kind, starts = wanted[p, 0], bounds[wanted[p, 1]]
        if kind in (LARGEST, LEAST):
            _extremes(values, 1.0 if kind == LARGEST else -1.0, starts, bounds[1], out[p])
            continue
        for i, start in enumerate(starts):
            end = bounds[1, i] - 1  # This is the window's last row.
            out[p, i] = 0.0 if kind == SUM else typical if kind == SMOOTHED else np.nan
            if end < start:
                continue
            total, count = sums[end], counts[end]
            is_cut = start > bounds[0, i]
            if is_cut:
                total, count = total - sums[start - 1], count - counts[start - 1]
            if kind == SUM:
                out[p, i] = total
            elif kind == MEAN:
                out[p, i] = total / count
            elif kind == SMOOTHED:
                out[p, i] = (total + TYPICAL_ROWS * typical) / (count + TYPICAL_ROWS)
            elif kind == SPREAD and count > 1:
                square = squares[end] - squares[start - 1] if is_cut else squares[end]
                variance = square / count - (total / count) ** 2
                # A variance within the rounding error of the prefix sums is 0.
                out[p, i] = np.sqrt(variance) if variance * count > 1e-12 * squares[end] else 0.0
            elif kind >= SINCE and lasts[end] >= 0:
                out[p, i] = lasts[end] if kind == SINCE else firsts[end]


@exact_jit
def _extremes(values: ndarray, sign: float, starts: ndarray, ends: ndarray, out: ndarray) -> None:
    """Writes the maximum of each window into `out`, or with the `sign` -1 its minimum.

    A segment tree answers each in logarithmic time, so a hub's window is cheap too.
    """
    size = len(values)
    tree = np.empty(2 * size)
    for j, value in enumerate(values):
        tree[size + j] = sign * value if value == value else -np.inf
    for j in range(size - 1, 0, -1):
        tree[j] = max(tree[2 * j], tree[2 * j + 1])
    for i, start in enumerate(starts):
        low, high, best = start + size, ends[i] + size, -np.inf
        while low < high:
            best = max(best, tree[low], tree[high - 1])
            low, high = (low + 1) >> 1, high >> 1
        out[i] = sign * best if best > -np.inf else np.nan


@jit
def standardize(values: ndarray, groups: ndarray, out: ndarray) -> float:
    """Writes a robustly standardised form of the `[n]` `values` into `out`, for screening.

    A softsign around the median bounds the values much as ranks would, but needs no full sort. They
    then get the mean 0 in each group, where a NaN becomes that mean. Last they are scaled to the
    length 1, or to 0 if they are constant, and clipped.

    Args:
        groups: The position at which each group starts, and then `n`.

    Returns:
        The share of the variance that lies within the groups.
    """
    sample = values[:: len(values) // MEDIAN_VALUES + 1]
    sample = np.sort(sample[sample == sample])
    median = sample[len(sample) // 2] if len(sample) > 0 else 0.0
    spread = (sample[3 * len(sample) // 4] - sample[len(sample) // 4]) / 2 if len(sample) else 0.0
    if spread == 0:  # Most values are equal, so the mean distance of the others gives the scale.
        total, count = 0.0, 0
        for value in values:
            if abs(value - median) > 0:
                total, count = total + abs(value - median), count + 1
        spread = total / max(count, 1) / 2 + 1e-300
    within, between = 0.0, 0.0  # These are sums of squares, as in an analysis of variance.
    all_total, all_count = 0.0, 0
    for group in range(len(groups) - 1):
        part = out[groups[group] : groups[group + 1]]
        total, count = 0.0, 0
        for j, value in enumerate(values[groups[group] : groups[group + 1]]):
            z = (value - median) / (abs(value - median) + SOFTNESS * spread)
            part[j] = z
            total, count = total + (z if z == z else 0.0), count + (z == z)
        between += total * total / max(count, 1)
        all_total, all_count = all_total + total, all_count + count
        for j, z in enumerate(part):
            part[j] = z - total / count if z == z else 0.0
            within += part[j] * part[j]
    scale = np.float32(within**-0.5 if within > 1e-6 else 0.0)
    limit = np.float32(LIMIT / len(out) ** 0.5)
    for j, z in enumerate(out):
        out[j] = min(max(z * scale, -limit), limit)
    between -= all_total * all_total / max(all_count, 1)
    return within / (within + between) if within > 1e-6 else 0.0


@exact_jit
def interpolate(values: ndarray, knots: ndarray, scores: ndarray, out: ndarray) -> None:
    """Writes `np.interp(values, knots, scores)` into `out`, with 0 for a NaN.

    The number of the ascending `knots` is a power of 2, so the binary search needs no branch.
    """
    for i, value in enumerate(values):
        at, step = 0, len(knots) >> 1
        while step > 0:
            at += step * (knots[at + step] <= value)
            step >>= 1
        above = min(at + 1, len(knots) - 1)
        length = knots[above] - knots[at]
        share = max((value - knots[at]) / length, 0.0) if length > 0 else 0.0
        out[i] = scores[at] + share * (scores[above] - scores[at]) if value == value else 0.0


@exact_jit
def sum_by_value(
    codes: ndarray, ptr: ndarray, values: ndarray, weights: ndarray, halves: ndarray, size: int
) -> tuple[ndarray, ndarray, ndarray]:
    """Sums the `[m, c]` `weights` of the rows that have each of `size` values, cluster by cluster.

    Args:
        codes: The `[m]` row of a CSR matrix that each row has. Its values are
            `values[ptr[code] : ptr[code + 1]]`.
        halves: The ascending `[m]` numbers: twice a row's cluster, plus 1 in the second half.

    Returns:
        The `[size]` number of rows that have each value, the `[size, 2, c]` sum of their weights in
        either half, and the `[size, 2, c]` sum of the squares of their clusters' sums.
    """
    width = weights.shape[1]
    counts = np.zeros(size, np.int64)
    # Each value has the cluster in which it was last seen, and its sum in that cluster so far.
    cluster, running = np.full(size, -1), np.zeros((size, width))
    total, square = np.zeros((size, 2, width)), np.zeros((size, 2, width))
    for row, code in enumerate(codes):
        half = halves[row]
        for at in range(ptr[code], ptr[code + 1]):
            value = values[at]
            counts[value] += 1
            for j in range(width):
                before = running[value, j] if cluster[value] == half else 0.0
                running[value, j] = before + weights[row, j]
                total[value, half & 1, j] += weights[row, j]
                square[value, half & 1, j] += running[value, j] ** 2 - before**2
            cluster[value] = half
    return counts, total, square
