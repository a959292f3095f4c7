"""The loops of streams: sort rows by owner and time, find windows in them, and sum those."""

import numpy as np
from numpy import ndarray

from ...compiled.jit import exact_jit, jit

MEAN, SMOOTHED, SUM, SPREAD, LARGEST, LEAST, SINCE, FIRST = range(8)
TYPICAL_ROWS = 5  # A smoothed mean counts so many rows of the typical value too.
MEDIAN_VALUES = 127
SQUASH = 1.5  # In usual distances from the median, where a value has come half of the way.
LIMIT = 4  # In spreads.


@exact_jit
def sort_rows(owners: ndarray, times: ndarray, num_owners: int) -> tuple[ndarray, ndarray]:
    """Where each owner's rows start, and the rows by owner and time. Owner -1 has none."""
    ptr = np.zeros(num_owners + 1, np.int64)
    for owner in owners:
        if owner >= 0:
            ptr[owner + 1] += 1
    ptr = np.cumsum(ptr)
    rows, free = np.empty(ptr[-1], np.int64), ptr.copy()
    is_sorted = np.ones(num_owners, np.bool_)
    latest = np.empty(num_owners, times.dtype)
    for row, owner in enumerate(owners):
        if owner >= 0:
            is_sorted[owner] &= free[owner] == ptr[owner] or latest[owner] <= times[row]
            rows[free[owner]], latest[owner] = row, times[row]
            free[owner] += 1
    for owner in np.flatnonzero(~is_sorted):
        own = rows[ptr[owner] : ptr[owner + 1]].copy()
        for i, j in enumerate(np.argsort(times[own], kind='mergesort')):
            rows[ptr[owner] + i] = own[j]
    return ptr, rows


@exact_jit
def find_ends(times: ndarray, first: ndarray, last: ndarray, moments: ndarray) -> ndarray:
    """For each of `moments`, the position after the last of `times[first:last]` up to it."""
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
    """1 for the first row of an owner that has an id, else 0. -1 is no id."""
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
    """Of windows over one column of sorted rows, in which NaN is no value.

    Args:
        values: float64 `[m]`.
        bounds: `[2 + windows, n]`: each query's first row, its end, and each window's start.
        wanted: `[p, 2]`: a statistic, and a row of `bounds` at which its window starts.
        out: `[p, n]`. `SINCE` and `FIRST` give the position of the last or first value above 0.
    """
    size = len(values)
    sums, squares, counts = np.empty(size), np.empty(size), np.empty(size, np.int32)
    last, earliest = np.empty(size, np.int32), np.empty(size, np.int32)
    for owner in range(len(ptr) - 1):  # Each starts anew, so no other's rows change a bit.
        total, square, count, latest, opening = 0.0, 0.0, 0, -1, -1
        for j in range(ptr[owner], ptr[owner + 1]):
            value = values[j]
            if value == value:
                total, square, count = total + value, square + value * value, count + 1
                latest = j if value > 0 else latest
                opening = latest if opening < 0 else opening
            sums[j], squares[j], counts[j], last[j], earliest[j] = (
                total,
                square,
                count,
                latest,
                opening,
            )

    for p in range(len(wanted)):
        kind, starts = wanted[p, 0], bounds[wanted[p, 1]]
        if kind in (LARGEST, LEAST):
            _extremes(values, 1.0 if kind == LARGEST else -1.0, starts, bounds[1], out[p])
            continue
        for i, start in enumerate(starts):
            end = bounds[1, i] - 1
            out[p, i] = 0.0 if kind == SUM else typical if kind == SMOOTHED else np.nan
            if end < start:
                continue
            total, count, is_cut = sums[end], counts[end], start > bounds[0, i]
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
                out[p, i] = np.sqrt(variance) if variance * count > 1e-12 * squares[end] else 0.0
            elif kind >= SINCE and last[end] >= 0:
                out[p, i] = last[end] if kind == SINCE else earliest[end]


@exact_jit
def _extremes(values: ndarray, sign: float, starts: ndarray, ends: ndarray, out: ndarray) -> None:
    """Through a tree of the maxima of pairs, so that a hub's window costs no more than another."""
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
def squash(values: ndarray, groups: ndarray, out: ndarray) -> float:
    """For screening: bounds `[n]` values much as ranks would, and gives them the length 1, or 0.

    They get the mean 0 in each run that `groups` bounds, and a NaN becomes that mean.

    Returns:
        The share of their variance that lies within the runs.
    """
    sample = values[:: len(values) // MEDIAN_VALUES + 1]
    sample = np.sort(sample[sample == sample])
    middle = sample[len(sample) // 2] if len(sample) > 0 else 0.0
    usual = (sample[3 * len(sample) // 4] - sample[len(sample) // 4]) / 2 if len(sample) else 0.0
    if usual == 0:
        total, count = 0.0, 0
        for value in values:
            if abs(value - middle) > 0:
                total, count = total + abs(value - middle), count + 1
        usual = total / max(count, 1) / 2 + 1e-300
    square, between, all_total, all_count = 0.0, 0.0, 0.0, 0
    for group in range(len(groups) - 1):
        part, total, count = out[groups[group] : groups[group + 1]], 0.0, 0
        for j, value in enumerate(values[groups[group] : groups[group + 1]]):
            z = (value - middle) / (abs(value - middle) + SQUASH * usual)
            part[j] = z
            total, count = total + (z if z == z else 0.0), count + (z == z)
        between += total * total / max(count, 1)
        all_total, all_count = all_total + total, all_count + count
        for j, z in enumerate(part):
            part[j] = z - total / count if z == z else 0.0
            square += part[j] * part[j]
    scale = np.float32(square**-0.5 if square > 1e-6 else 0.0)
    limit = np.float32(LIMIT / len(out) ** 0.5)
    for j, z in enumerate(out):
        out[j] = min(max(z * scale, -limit), limit)
    between -= all_total * all_total / max(all_count, 1)
    return square / (square + between) if square > 1e-6 else 0.0


@exact_jit
def interpolate(values: ndarray, knots: ndarray, scores: ndarray, out: ndarray) -> None:
    """Linear between the ascending `knots`, whose number is a power of 2, and flat beyond them."""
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
    """Sums the `[m, c]` weights of the rows that have each of `size` values, cluster by cluster.

    Args:
        codes: `[m]`. A row has the `values[ptr[code] : ptr[code + 1]]`.
        halves: `[m]`, ascending: twice the row's cluster, plus 1 in the second half.

    Returns:
        The rows of each value, and `[size, 2, c]` each: the sum of its clusters' sums in either
        half, and of their squares.
    """
    width = weights.shape[1]
    counts, cluster = np.zeros(size, np.int64), np.full(size, -1)
    running = np.zeros((size, width))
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
