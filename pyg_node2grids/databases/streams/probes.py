"""Tells, from one pass over a stream's rows, which of their values are worth making windows of.

Each example's residual is shared among the rows that it reads, which gives each row a weight. A
value's evidence is the t-statistic of its product with those weights. For categories, the standard
error is cluster-robust, since the rows of one owner are not independent (Liang and Zeger,
"Longitudinal Data Analysis Using Generalized Linear Models", 1986).

In the shapes, `m` counts the rows and `c` the targets.
"""

from dataclasses import replace

import numpy as np
from numpy import ndarray

from .candidates import LATEST
from .expressions import CATEGORIES, Column, Field
from .history import History, RowsAsOf
from .loops import stream_loops
from .pool import standardize

PROBE_ROWS, PROBE_ELEMENTS = 2**14, 2**23  # These bound the sample that a probe reads.
CLUSTER_ROWS = 256  # About this many rows of one owner are one cluster.
MAX_TARGETS = 4  # Categories are tested against this many targets at most.
COMMON = 0.1  # A category that a larger share of the rows has is tried without evidence.
MIN_ENCODED = 20  # A category needs this many rows to be part of a target encoding.
MAX_OVER_HALF = 2.5  # An encoding caps a t-statistic at this many times the weaker half's.
FALSE_DISCOVERY_RATE = 0.1  # This share of the categories in a target encoding may be chance.
JOIN_DISCOUNT = 0.85  # Each join multiplies a number's evidence by this.

Scored = list[tuple[float, Column]]  # Each value stands after its evidence.


def probe(history: History, values: list[Column], residual: ndarray, most: int) -> Scored:
    """Returns about `most` numbers among `values` with the best evidence, and some categories.

    Args:
        residual: The `[n, c]` part of the examples' targets that is left to explain.
    """
    num_rows = min(PROBE_ROWS, max(PROBE_ELEMENTS // max(len(values), 1), PROBE_ROWS // 8))
    stride = len(history.time) // num_rows + 1
    starts = [history.first]  # A value may matter over the whole history, or in its latest rows.
    if history.has_times:
        starts.append(history.start(None, LATEST[1]))
    weights = np.stack([_row_weights(residual, history, start, stride) for start in starts], axis=1)
    fields = [value for value in values if isinstance(value, Field)]
    categories = [field for field in fields if field.kind in CATEGORIES]
    others = [value for value in values if getattr(value, 'kind', None) not in CATEGORIES]

    # Each number gets its largest t-statistic for any start and target.
    flat = weights.reshape(len(weights), -1)
    squares = flat**2
    numbers: Scored = []
    for value, made in history.values(others, stride):
        z, _ = standardize(made, groups=np.array([0, len(made)]))
        if z.any():
            t = np.abs(z @ flat) / np.sqrt(z**2 @ squares + 1e-30)
            num_joins = len(value.path) if isinstance(value, Field) else 0
            numbers.append((float(t.max()) * JOIN_DISCOUNT**num_joins, value))

    owners = np.cumsum(history.is_first)[::stride]
    clusters = owners + history.tie_starts[::stride] // CLUSTER_ROWS
    scorer = CategoryScorer(history.rows.take(np.s_[::stride]), weights.sum(1), clusters)
    flags = [pair for field in categories for pair in scorer.score(field, most // 2)]
    return _best(numbers, most + residual.shape[1] // 2) + _best(flags, most * 3 // 4)


class CategoryScorer:
    """A scorer finds the categories of some `rows` that go with the target.

    It splits the rows into an earlier and a later half, to see whether an effect recurs. If nearly
    all have one time, alternate clusters are the halves.

    Args:
        weights: The `[m, c]` part of the residual that each row has to explain.
        clusters: The `[m]` cluster of each row. The rows of one are one piece of evidence.
    """

    def __init__(self, rows: RowsAsOf, weights: ndarray, clusters: ndarray) -> None:
        is_late = rows.now > np.median(rows.now[:: len(clusters) // 1024 + 1])
        halves = 2 * clusters + (is_late if is_late.mean() > 0.2 else clusters % 2)
        order = halves.argsort(kind='stable')
        self.rows = rows.take(order)
        self.weights = np.ascontiguousarray(weights[order, :MAX_TARGETS], float)
        self.halves = halves[order]

    def score(self, field: Field, most: int) -> Scored:
        """Returns fields that hold some of the categories of `field`, each with its evidence.

        They are a target encoding for each target, the flags of the `most` categories with the
        largest t-statistics, and the flags of up to two common ones.
        """
        rows, size = self.rows, len(self.halves)
        table = rows.db.end(rows.table, field.path)
        codes, matrix, names = rows.db.categories(table, field.kind, field.column)
        csr = codes[rows.follow(field.path)], matrix.indptr, matrix.indices
        sums = stream_loops().sum_by_value(*csr, self.weights, self.halves, len(names))
        varying = np.flatnonzero((sums[0] > 0) & (sums[0] < size))
        if len(varying) == 0:
            return []
        counts, totals, squares = (part[varying] for part in sums)

        def names_at(positions: ndarray | list[int]) -> tuple:
            return tuple(names[i] for i in varying[positions])

        scored: Scored = []
        evidence = np.zeros(len(varying))
        # For each target, `total` and `square` have the shape `[2 halves, categories]`.
        for total, square in zip(totals.T, squares.T.clip(min=0), strict=True):
            t = np.abs(total.sum(0)) / np.sqrt(square.sum(0) + 1e-30)
            evidence = np.maximum(evidence, t)
            # An encoding could overfit, so only an effect that recurs in both halves counts.
            t_by_half = total / np.sqrt(square + 1e-30)
            recurs = (t_by_half.prod(0) > 0) & (counts >= MIN_ENCODED)
            t = t.clip(max=MAX_OVER_HALF * np.abs(t_by_half).min(0)) * recurs
            if len(kept := _benjamini_hochberg(t)) > 2:
                # Each category's mean weight is shrunk towards 0, the more the smaller its `t`.
                effects = total.sum(0)[kept] / counts[kept] * (1 - t[kept] ** -2)
                effects = (effects / np.abs(effects).max()).round(3)
                encoding = replace(field, values=names_at(kept), weights=tuple(effects.tolist()))
                scored.append((float(np.sqrt((t[kept] ** 2 - 1).sum())), encoding))

        # By chance, the largest of this many t-statistics reaches about the universal threshold.
        threshold = np.sqrt(2 * np.log(len(varying)))
        strong = _largest_above(evidence, threshold)[:most]
        common = _largest_above(counts, COMMON * size)[:2]
        best = list(dict.fromkeys([*strong, *common]))
        if len(varying) == 2:  # The flag of one category tells the other.
            best = best[:1]
        for i in best:
            flag = replace(field, values=names_at([i]))
            scored.append((float(evidence[i] - threshold / 2), flag))
        return scored


def _benjamini_hochberg(t: ndarray) -> ndarray:
    """Returns the positions of the significant two-sided t-statistics, the largest first.

    See Benjamini and Hochberg, "Controlling the False Discovery Rate: A Practical and Powerful
    Approach to Multiple Testing" (1995).
    """
    from scipy.special import erfc

    order = _largest_above(t, 1.5)  # No smaller statistic could pass.
    p_values = erfc(t[order] / 2**0.5)
    passes = p_values <= FALSE_DISCOVERY_RATE * np.arange(1, len(order) + 1) / len(t)
    return order[: np.flatnonzero(passes).max(initial=-1) + 1]


def _row_weights(residual: ndarray, history: History, start: ndarray, stride: int) -> ndarray:
    """Returns the `[m, c]` weights of every `stride`-th row of `history`.

    Each example shares its centred `residual` equally among the sampled rows of its window, which
    begins at `start`.
    """
    size = len(history.time[::stride])
    start = (start + stride - 1) // stride
    end = (history.end + stride - 1) // stride
    reads_rows = end > start
    centred = residual - reads_rows @ residual / max(reads_rows.sum(), 1)
    shares = centred.T * reads_rows / (end - start).clip(min=1)
    # A cumulative sum adds each share from its window's start until its end.
    steps = [np.bincount(start, row, size + 1) - np.bincount(end, row, size + 1) for row in shares]
    return np.cumsum(steps, axis=1)[:, :-1].T.astype(np.float32)


def _largest_above(values: ndarray, threshold: float) -> ndarray:
    """Returns the positions of the `values` above `threshold`, the largest first.

    Rounding keeps the order of equal values, however they were summed.
    """
    positions = np.flatnonzero(values > threshold)
    return positions[np.argsort(-values[positions].round(4), kind='stable')]


def _best(scored: Scored, count: int) -> Scored:
    """Returns the `count` values with the most evidence. Rounding keeps the order of equal ones."""
    return sorted(scored, key=lambda pair: -round(pair[0], 3))[:count]
