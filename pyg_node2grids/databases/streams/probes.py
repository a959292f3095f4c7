"""Tells, from one pass over some rows, which of their values are worth making windows of.

What each example has left to explain is spread over the rows that it reads. A value's evidence is
how far it goes with that, in standard errors.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy import ndarray

from .candidates import LATEST
from .expressions import CATEGORIES, DERIVED, Column, Field
from .history import History, RowsAsOf
from .loops import stream_loops
from .pool import squashed

PROBE_ROWS, PROBE_ELEMENTS = 2**14, 2**23
CLUSTER_ROWS = 256  # So many rows of one owner count as one piece of evidence.
MAX_TARGETS = 4  # By which categories are judged.
COMMON = 0.1  # A category that such a share of the rows has is always tried.
MIN_SCORED = 20  # The rows that a category needs to be part of a score.
HALF = 2.5  # The evidence for that counts up to so many times that of either half of the time.
FALSE_SHARE = 0.1  # Of the categories in a score, those that may be luck.
STEP = 0.85  # What each join takes off a number's evidence.

Scored = list[tuple[float, Column]]


def probe(history: History, values: list[Column], residual: ndarray, most: int) -> Scored:
    """The `most` numbers among `values` that say most about `residual`, and a few categories."""
    size = min(PROBE_ROWS, max(PROBE_ELEMENTS // max(len(values), 1), PROBE_ROWS // 8))
    stride = len(history.time) // size + 1
    starts = [history.first, history.start(None, LATEST[1])][: 1 + history.has_times]
    weights = np.stack([_spread(residual, history, start, stride) for start in starts], axis=1)
    everyone = history.rows
    rows = RowsAsOf(history.db, everyone.table, everyone.rows[::stride], everyone.now[::stride])
    fields = [value for value in values if isinstance(value, Field)]
    derived = [field for field in fields if field.kind in DERIVED]
    categories = [field for field in fields if field.kind in CATEGORIES]
    others = set(values).difference(derived, categories)

    made: list[tuple[Column, ndarray]] = [
        (field, history.derived(field)[::stride]) for field in derived
    ]
    made += rows.make(value for value in values if value in others)
    each = weights.reshape(len(weights), -1)
    squares = each**2
    numbers: Scored = []
    for value, found in made:
        z = squashed(found, np.array([0, len(found)]))[0]
        if z.any():
            evidence = np.abs(z @ each) / np.sqrt(z**2 @ squares + 1e-30)
            joins = len(value.path) if isinstance(value, Field) else 0
            numbers.append((float(evidence.max()) * STEP**joins, value))

    owners = np.cumsum(history.is_first)[::stride]
    clusters = owners + history.tie_starts[::stride] // CLUSTER_ROWS
    judge = CategoryScorer(rows, weights.sum(1), clusters)
    flags = [pair for field in categories for pair in score_categories(judge, field, most // 2)]
    return _best(numbers, most + residual.shape[1] // 2) + _best(flags, most * 3 // 4)


class CategoryScorer:
    """Of the categories of some `rows`.

    Args:
        weights: `[m, c]`, what each row has to explain.
        clusters: `[m]`. The rows of one count as one piece of evidence.
    """

    def __init__(self, rows: RowsAsOf, weights: ndarray, clusters: ndarray) -> None:
        is_late = rows.now > np.median(rows.now[:: len(clusters) // 1024 + 1])
        halves = 2 * clusters + (is_late if is_late.mean() > 0.2 else clusters % 2)
        order = halves.argsort(kind='stable')
        self.rows = RowsAsOf(rows.db, rows.table, rows.rows[order], rows.now[order], rows.asks)
        self.weights = np.ascontiguousarray(weights[order, :MAX_TARGETS], float)
        self.halves = halves[order]


def score_categories(judge: CategoryScorer, field: Field, most: int) -> Scored:
    """Of a category: its commonest values, the `most` that go with the target, and a score."""
    rows, size = judge.rows, len(judge.halves)
    found = rows.db.categories(rows.db.end(rows.table, field.path), field.kind, field.column)
    of_rows = found.codes[rows.follow(field.path)], found.matrix.indptr, found.matrix.indices
    sums = stream_loops().sum_by_value(*of_rows, judge.weights, judge.halves, len(found.values))
    present = np.flatnonzero((sums[0] > 0) & (sums[0] < size))
    if len(present) == 0:
        return []
    counts, totals, squares = (part[present] for part in sums)

    def values(places: Iterable[int]) -> tuple[Any, ...]:
        return tuple(found.values[present[i]] for i in places)

    scored: Scored = []
    evidence = np.zeros(len(present))
    for total, square in zip(totals.T, squares.T.clip(min=0), strict=True):
        t = np.abs(total.sum(0)) / np.sqrt(square.sum(0) + 1e-30)
        evidence = np.maximum(evidence, t)
        # A score would learn the labels by heart, so only what recurs in both halves counts.
        of_halves = total / np.sqrt(square + 1e-30)
        recurs = (of_halves.prod(0) > 0) & (counts >= MIN_SCORED)
        t = t.clip(max=HALF * np.abs(of_halves).min(0)) * recurs
        if len(clear := _discoveries(t)) > 2:
            effects = total.sum(0)[clear] / counts[clear] * (1 - t[clear] ** -2)
            effects = (effects / np.abs(effects).max()).round(3)
            score = replace(field, values=values(clear), weights=tuple(effects.tolist()))
            scored.append((float(np.sqrt((t[clear] ** 2 - 1).sum())), score))

    luck = np.sqrt(2 * np.log(len(present)))
    clear, common = np.flatnonzero(evidence > luck), np.flatnonzero(counts > COMMON * size)
    best = [*clear[_ranked(evidence[clear])][:most], *common[_ranked(counts[common])][:2]]
    best = list(dict.fromkeys(best))
    for i in best[:1] if len(present) == 2 else best:
        scored.append((float(evidence[i] - luck / 2), replace(field, values=values([i]))))
    return scored


def _discoveries(t: ndarray) -> ndarray:
    """The places of the largest `t`, by Benjamini and Hochberg's rule."""
    from scipy.special import erfc

    order = np.flatnonzero(t > 1.5)  # No less could pass.
    order = order[_ranked(t[order])]
    passes = erfc(t[order] / 2**0.5) <= FALSE_SHARE * np.arange(1, len(order) + 1) / len(t)
    return order[: np.flatnonzero(passes).max(initial=-1) + 1]


def _spread(residual: ndarray, history: History, start: ndarray, stride: int) -> ndarray:
    """`[rows, c]`: each example's `residual`, shared among every `stride`-th row of its window."""
    start, end, size = -(-start // stride), -(-history.end // stride), len(history.time[::stride])
    is_read = end > start
    centred = residual - is_read @ residual / max(is_read.sum(), 1)
    shares = centred.T * is_read / (end - start).clip(min=1)
    steps = [np.bincount(start, s, size + 1) - np.bincount(end, s, size + 1) for s in shares]
    return np.cumsum(steps, axis=1)[:, :-1].T.astype(np.float32)


def _ranked(values: ndarray) -> ndarray:
    """The largest first. Rounding keeps the order of equal values, however they were summed."""
    return np.argsort(-values.round(4), kind='stable')


def _best(scored: Scored, count: int) -> Scored:
    return sorted(scored, key=lambda pair: -round(pair[0], 3))[:count]
