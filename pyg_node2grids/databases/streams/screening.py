"""Chooses the columns that say most about the labels of a sample of the training examples.

The windows of each stream's best values go into a `Pool`. The near streams come first, and the far
ones are judged by what those leave to explain.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import TypeVar

import numpy as np
import torch
from numpy import ndarray
from tqdm.auto import tqdm

from .candidates import Candidates, activity, windows
from .expressions import CATEGORIES, DERIVED, Column, Field, Pair, Stream, Window
from .history import History, RowsAsOf, combined
from .pool import Entry, Pool
from .probes import CategoryScorer, probe, score_categories

CHOSEN, LEAST_CHOSEN, EXAMPLES_PER_COLUMN = 64, 12, 24
PAIRED, CHOSEN_PAIRS = 16, 12  # The best columns are paired, and so many more are then chosen.
NEAR_VALUES, FAR_VALUES, OWN_VALUES = 8, 3, 12  # The numbers of a stream, and of an own category.
KEPT_NEAR, KEPT_FAR, KEPT_OWN = 96, 24, 256  # The candidates of one stream that stay in the pool.
SECOND_HOPS = 8  # The streams beyond whose rows a second hop is tried.
ALWAYS_OWN, ALWAYS_STREAMS = 24, 3  # So many fields, and the activity of so many streams, stay,
STEADY = 0.3  # if that share of their variance is not the calendar's.
CLEAR = 3.0  # The evidence that a value of a far stream needs.
STEP = 0.7  # What each further link takes off a column's merit.
ENOUGH_OWNERS = 1000  # A stream with fewer, such as a course's, tells mostly the date.
MAX_THREADS, THREAD_ROWS = 4, 2**22  # Further threads sort so many rows at once, at most.

T = TypeVar('T')


class Screening:
    """For the examples `asking`, in the order of their times, and their `[n, c]` targets.

    Attributes:
        read, empty: The streams of which any example reads a row, and the others.
    """

    def __init__(self, candidates: Candidates, asking: RowsAsOf, targets: ndarray) -> None:
        self.candidates, self.asking, self.db = candidates, asking, asking.db
        self.pool = Pool(asking.now, targets)
        self.read: list[Stream] = []
        self.empty: list[Stream] = []
        self._activity: list[tuple[float, list[Window]]] = []
        parents = [asking.follow(path) for path in candidates.chains(self.db.target, 1)[1:]]
        self._entities = max(parents, key=lambda rows: len(np.unique(rows)), default=asking.rows)
        self._enough = min(len(np.unique(self._entities)), ENOUGH_OWNERS)

    def choose(self, bar: tqdm) -> list[Column]:
        pool = self.pool
        count = min(CHOSEN + 2 * pool.num_targets, len(self.asking.rows) // EXAMPLES_PER_COLUMN)
        count = max(count, LEAST_CHOSEN)
        near, far = self.candidates.streams()
        bar.total = len(near) + len(far)
        own = self._add_own()
        self._add(near, True, bar)

        pool.select(count // 2)
        plain = [stream for stream in self.read if stream.event is None][:SECOND_HOPS]
        for entries in self._each(self._second_hop, plain):
            pool.add(entries)
        self._add(far, False, bar)

        self._add_pairs([*pool.select(count)[:PAIRED], *own[: PAIRED // 2]])
        chosen = pool.select(count + min(CHOSEN_PAIRS, count // 4))
        best = sorted(self._activity, key=lambda pair: -pair[0])[:ALWAYS_STREAMS]
        always = [*own[:ALWAYS_OWN], *(window for _, each in best for window in each)]
        return list(dict.fromkeys([*chosen, *(c for c in always if pool.steadiness[c] > STEADY)]))

    def _add_own(self) -> list[Column]:
        """Adds the fields of the example and of its joined rows. Returns them, the best first."""
        asking, db = self.asking, self.db
        fields = self.candidates.fields(db.target)
        fields += [Field('hour'), Field('weekday')] * (db.times.per_second is not None)
        if self.candidates.settings.use_labels:  # They tell of each entity, without a leak.
            fields = [field for field in fields if field.kind != 'ids']
        clusters = self._entities + 1 if db.graph.has_examples else np.arange(len(asking.rows))
        found: list[Column] = [field for field in fields if field.kind not in CATEGORIES]
        judge = CategoryScorer(asking, self.pool.residual, clusters)
        for field in (field for field in fields if field.kind in CATEGORIES):
            found += [value for _, value in score_categories(judge, field, OWN_VALUES)]
        entries = self.pool.judge(asking.make(found), _prior, KEPT_OWN)
        self.pool.add(entries)
        return [entry.column for entry in entries]

    def _each(self, work: Callable[[Stream], T], streams: list[Stream]) -> Iterator[T]:
        """In order. Small streams are worked on side by side, as the loops release the GIL."""
        largest = max((self.db.size(stream.table) for stream in streams), default=0)
        threads = min(torch.get_num_threads(), MAX_THREADS, THREAD_ROWS // (largest + 1) + 1)
        with ThreadPoolExecutor(threads) as executor:
            yield from executor.map(work, streams)

    def _add(self, streams: list[Stream], is_near: bool, bar: tqdm) -> None:
        judged = self._each(partial(self._judge, is_near=is_near), streams)
        for stream, found in zip(streams, judged, strict=True):
            (self.empty if found is None else self.read).append(stream)
            entries, of_activity = found or ([], [])
            self.pool.add(entries)
            if entries and of_activity:
                self._activity.append((entries[0].merit, of_activity))
            bar.update()

    def _judge(self, stream: Stream, is_near: bool) -> tuple[list[Entry], list[Window]] | None:
        """Its best columns, and its activity if that may always stay. `None` if no row is read."""
        history = History(self.asking, stream)
        if not (history.end > history.first).any():
            return None
        spans = self.candidates.spans(history)
        of_activity = activity(stream, spans, history.has_times)
        values: list[Column] = [
            field
            for field in self.candidates.of_history(stream)
            if is_near or field.kind not in DERIVED
        ]
        wanted = of_activity + self._windows(history, values, spans, is_near)
        share = min((len(history.ptr) - 1) / self._enough, 1)
        most = KEPT_NEAR if is_near else KEPT_FAR
        entries = self.pool.judge(history.make(wanted), lambda c: share**0.25 * _prior(c), most)
        return entries, of_activity if is_near and share >= 0.5 and stream.event is None else []

    def _windows(
        self, history: History, values: list[Column], spans: list[float], is_near: bool
    ) -> list[Window]:
        """Those of the best of `values`."""
        scored = probe(history, values, self.pool.residual, NEAR_VALUES if is_near else FAR_VALUES)
        best = [value for evidence, value in scored if is_near or evidence > CLEAR]
        return [w for v in best for w in windows(history.stream, v, spans, history.has_times)]

    def _second_hop(self, stream: Stream) -> list[Entry]:
        if not (inner := self.candidates.second_hop(stream)):
            return []
        history = History(self.asking, stream)
        wanted = [Window(stream, 'mean', value) for value in inner]
        if history.has_times or history.is_own:
            wanted = self._windows(history, [*inner], [], is_near=False)
        return self.pool.judge(history.make(wanted), _prior, KEPT_FAR)

    def _add_pairs(self, best: list[Column]) -> None:
        """Differences of like columns, ratios within a stream, and a window beside all rows."""
        best = list(filter(_is_quantity, dict.fromkeys(best)))
        pairs = []
        for first, second in combinations(best, 2):
            is_one_stream = getattr(first, 'stream', None) == getattr(second, 'stream', None)
            pairs += [Pair(first, second, sign) for sign in ('-/' if is_one_stream else '-')]
        for column in best:
            if isinstance(column, Window) and (column.span or column.latest):
                whole = replace(column, span=None, latest=None)
                pairs.append(Pair(column, whole, '-' if column.statistic == 'mean' else '/'))
        values = dict(self.asking.make(part for p in pairs for part in (p.first, p.second)))
        pairs = [p for p in pairs if p.sign == '/' or _are_alike(values[p.first], values[p.second])]
        made = ((p, combined(values[p.first], values[p.second], p.sign)) for p in pairs)
        self.pool.add(self.pool.judge(made, _prior, KEPT_NEAR))


def _prior(column: Column) -> float:
    """Far columns are many, so they start behind."""
    return STEP ** _steps(column)


def _steps(column: Column) -> float:
    """How far from the example it is."""
    if isinstance(column, Pair):
        return max(_steps(column.first), _steps(column.second)) + 0.5
    if isinstance(column, Field):
        return len(column.path) + bool(column.weights)
    keys, value = column.stream.keys, column.value
    own = max((max(len(key.own) - 1, 0) for key in keys), default=1)
    theirs = max((len(key.theirs) + bool(key.column) for key in keys), default=1)
    steps = own + theirs + (len(keys) > 1)
    if value is None:
        return steps
    return steps + 1 + _steps(value) / (2 if isinstance(value, Window) else 1)


def _is_quantity(column: Column) -> bool:
    value = column.value if isinstance(column, Window) else column
    return getattr(value, 'kind', None) not in (*CATEGORIES, 'missing', 'hour', 'weekday')


def _are_alike(first: ndarray, second: ndarray) -> bool:
    """Whether their spreads are, so that their difference may mean something."""
    if not (is_known := ~np.isnan(first + second)).any():
        return False
    one, other = first[is_known].std(), second[is_known].std()
    return bool(one < 3 * other and other < 3 * one)
