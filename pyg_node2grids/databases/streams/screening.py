"""Chooses the columns that say most about the labels of a sample of the training examples.

The windows of each stream's best values go into a `Pool`. The near streams come first, and the far
ones are ranked by how much they explain of the residual that the near ones leave.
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

from .candidates import Candidates, activity_windows, value_windows
from .expressions import CATEGORIES, DERIVED, Column, Field, Pair, Stream, Window
from .history import History, RowsAsOf, combine
from .pool import Entry, Pool
from .probes import CategoryScorer, probe

# Selection keeps about `CHOSEN` columns, or fewer if there are few examples.
CHOSEN, LEAST_CHOSEN, EXAMPLES_PER_COLUMN = 64, 12, 24
# The best `PAIRED` columns are paired, and selection then keeps up to `CHOSEN_PAIRS` more.
PAIRED, CHOSEN_PAIRS = 16, 12
NEAR_VALUES, FAR_VALUES = 8, 3  # About this many numbers of a stream get windows.
OWN_VALUES = 12  # This many categories of one of the example's own columns get flags.
KEPT_NEAR, KEPT_FAR, KEPT_OWN = 96, 24, 256  # A stream adds this many entries to the pool.
SECOND_HOPS = 8  # A second hop is tried beyond the rows of this many streams.
# The example's best fields, and the activity of its best streams, stay whatever selection says, if
# more than `MIN_WITHIN_SHARE` of their variance lies within the groups of times.
ALWAYS_OWN, ALWAYS_STREAMS, MIN_WITHIN_SHARE = 24, 3, 0.3
FAR_EVIDENCE = 3.0  # A value of a far stream needs a larger t-statistic than this.
ENOUGH_OWNERS = 1000  # A stream with fewer owners, such as courses, tells mostly the date.
MAX_THREADS, THREAD_ROWS = 4, 2**22  # Further threads sort at most `THREAD_ROWS` rows at once.

T = TypeVar('T')


class Screening:
    """A screening chooses columns for the examples `asking`, which are in the order of their times.

    Args:
        targets: The `[n, c]` targets of those examples, with NaN for an unknown one.

    Attributes:
        read: The streams of which some example reads a row.
        empty: The other streams that were tried.
    """

    def __init__(self, candidates: Candidates, asking: RowsAsOf, targets: ndarray) -> None:
        self.candidates, self.asking, self.db = candidates, asking, asking.db
        self.pool = Pool(asking.now, targets)
        self.read: list[Stream] = []
        self.empty: list[Stream] = []
        self._activity: list[tuple[float, list[Window]]] = []  # Each has its stream's best gain.
        # The entities are the parents of which the examples have the most, such as customers.
        parents = [asking.follow(path) for path in candidates.paths(self.db.target, 1)[1:]]
        self._entities = max(parents, key=lambda rows: len(np.unique(rows)), default=asking.rows)
        self._enough_owners = min(len(np.unique(self._entities)), ENOUGH_OWNERS)

    def choose(self, bar: tqdm) -> list[Column]:
        """Returns the columns to keep, and counts the streams on `bar`."""
        pool = self.pool
        count = min(CHOSEN + 2 * pool.targets.size(1), len(self.asking.rows) // EXAMPLES_PER_COLUMN)
        count = max(count, LEAST_CHOSEN)
        near, far = self.candidates.streams()
        bar.total = len(near) + len(far)
        own = self._add_own_fields()
        self._add_streams(near, bar, is_near=True)

        pool.select(count // 2)  # All that follows is ranked by the residual that this leaves.
        without_events = [stream for stream in self.read if stream.event is None]
        for entries in self._map(self._rank_second_hop, without_events[:SECOND_HOPS]):
            pool.add(entries)
        self._add_streams(far, bar, is_near=False)

        self._add_pairs([*pool.select(count)[:PAIRED], *own[: PAIRED // 2]])
        chosen = pool.select(count + min(CHOSEN_PAIRS, count // 4))
        always = own[:ALWAYS_OWN]
        for _, windows in sorted(self._activity, key=lambda pair: -pair[0])[:ALWAYS_STREAMS]:
            always += windows
        chosen += [column for column in always if pool.within_share[column] > MIN_WITHIN_SHARE]
        return list(dict.fromkeys(chosen))

    def _add_own_fields(self) -> list[Column]:
        """Adds the fields of the example and of its joined rows. Returns them, the best first."""
        asking, db = self.asking, self.db
        fields = self.candidates.fields(db.target)
        if db.has_dates:
            fields += [Field('hour'), Field('weekday')]
        if db.settings.use_labels:
            # Past labels tell as much about an entity as its id does, and cannot leak.
            fields = [field for field in fields if field.kind != 'ids']
        clusters = self._entities + 1 if db.graph.has_examples else np.arange(len(asking.rows))
        scorer = CategoryScorer(asking, self.pool.residual, clusters)
        columns: list[Column] = [field for field in fields if field.kind not in CATEGORIES]
        for field in fields:
            if field.kind in CATEGORIES:
                columns += [column for _, column in scorer.score(field, OWN_VALUES)]
        entries = self.pool.rank(asking.make(columns), KEPT_OWN)
        self.pool.add(entries)
        return [entry.column for entry in entries]

    def _map(self, work: Callable[[Stream], T], streams: list[Stream]) -> Iterator[T]:
        """Yields the results of `work` in order. Small streams run in threads, without the GIL."""
        largest = max((self.db.size(stream.table) for stream in streams), default=0)
        threads = min(torch.get_num_threads(), MAX_THREADS, THREAD_ROWS // (largest + 1) + 1)
        with ThreadPoolExecutor(threads) as executor:
            yield from executor.map(work, streams)

    def _add_streams(self, streams: list[Stream], bar: tqdm, is_near: bool) -> None:
        """Adds the best windows of each of `streams` to the pool."""
        results = self._map(partial(self._rank_stream, is_near=is_near), streams)
        for stream, result in zip(streams, results, strict=True):
            if result is None:
                self.empty.append(stream)
            else:
                entries, activity = result
                self.read.append(stream)
                self.pool.add(entries)
                if entries and activity:
                    self._activity.append((entries[0].gain, activity))
            bar.update()

    def _rank_stream(self, stream: Stream, is_near: bool) -> tuple[list[Entry], list] | None:
        """Returns a stream's best windows, and those of its activity if they may always stay.

        The result is `None` if no example reads a row of the stream.
        """
        history = History(self.asking, stream)
        if not (history.end > history.first).any():
            return None
        spans = self.candidates.spans(history)
        activity = activity_windows(stream, spans, history.has_times)
        fields = self.candidates.values(stream)
        values: list[Column] = [field for field in fields if is_near or field.kind not in DERIVED]
        made = history.make(activity + self._best_windows(history, values, spans, is_near))
        owner_share = min((len(history.ptr) - 1) / self._enough_owners, 1)
        entries = self.pool.rank(made, KEPT_NEAR if is_near else KEPT_FAR, owner_share**0.25)
        may_stay = is_near and owner_share >= 0.5 and stream.event is None
        return entries, activity if may_stay else []

    def _best_windows(
        self, history: History, values: list[Column], spans: list[float], is_near: bool
    ) -> list[Window]:
        """Returns the windows of those `values` for which a probe finds the most evidence."""
        scored = probe(history, values, self.pool.residual, NEAR_VALUES if is_near else FAR_VALUES)
        best = [value for evidence, value in scored if is_near or evidence > FAR_EVIDENCE]
        return [window for value in best for window in value_windows(history, value, spans)]

    def _rank_second_hop(self, stream: Stream) -> list[Entry]:
        """Returns the best windows of `stream` whose values are windows themselves."""
        if not (inner := self.candidates.second_hop(stream)):
            return []
        history = History(self.asking, stream)
        if history.has_times or history.is_own:
            windows = self._best_windows(history, [*inner], spans=[], is_near=False)
        else:  # The values depend on the example that asks, so they cannot be probed.
            windows = [Window(stream, 'mean', value) for value in inner]
        return self.pool.rank(history.make(windows), KEPT_FAR)

    def _add_pairs(self, best: list[Column]) -> None:
        """Adds pairs of the `best` columns to the pool.

        They are differences of columns on a like scale, ratios within one stream, and each window
        against the same statistic of all rows. No one could read a time minus a count.
        """
        best = list(filter(_is_quantity, dict.fromkeys(best)))
        pairs = []
        for first, second in combinations(best, 2):
            if {_unit(first), _unit(second)} != {'count', 'time'}:
                pairs.append(Pair(first, second, '-'))
            if getattr(first, 'stream', None) == getattr(second, 'stream', None):
                pairs.append(Pair(first, second, '/'))
        for column in best:
            if isinstance(column, Window) and (column.span or column.latest):
                whole = replace(column, span=None, latest=None)
                pairs.append(Pair(column, whole, '-' if column.statistic == 'mean' else '/'))
        operands = [part for pair in pairs for part in (pair.first, pair.second)]
        values = dict(self.asking.make(operands))

        def made() -> Iterator[tuple[Column, ndarray]]:
            for pair in pairs:
                first, second = values[pair.first], values[pair.second]
                if pair.sign == '/' or _have_like_scales(first, second):
                    yield pair, combine(first, second, pair.sign)

        self.pool.add(self.pool.rank(made(), KEPT_NEAR))


def _is_quantity(column: Column) -> bool:
    """Whether a difference or a ratio with `column` may mean something."""
    value = column.value if isinstance(column, Window) else column
    return getattr(value, 'kind', None) not in (*CATEGORIES, 'missing', 'hour', 'weekday')


def _unit(column: Column) -> str | None:
    """Returns 'count' or 'time' if `column` is known to be one of those, and else `None`."""
    if isinstance(column, Window):
        if column.value is None or column.statistic in ('since', 'first'):
            return 'count' if column.statistic == 'count' else 'time'
        return _unit(column.value)
    units = {'age': 'time', 'gap': 'time', 'new day': 'count', 'new': 'count'}
    return units.get(column.kind) if isinstance(column, Field) else None


def _have_like_scales(first: ndarray, second: ndarray) -> bool:
    """Whether the standard deviations of two columns are within a factor of 3 of each other."""
    if not (is_known := ~np.isnan(first + second)).any():
        return False
    one, other = first[is_known].std(), second[is_known].std()
    return bool(one < 3 * other and other < 3 * one)
