"""Finds the columns that a row's later history explains, such as a total or a status.

A column that was written once knows as much of the first half of its row's events as of all of
them. One that is kept up to date knows more of all. So each column is compared with statistics of
the whole history, and with the same statistics as of the median time. In the shapes, `n` counts
the sampled rows, and `m` their events.
"""

from collections.abc import Hashable, Iterator
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ..tables.kinds import ParsedColumn, read_column
from .parsed import ByColumn, Chain, ParsedTables
from .timeline import Timeline

MIN_ROWS = 30  # A smaller table is not tested. Half as many of its rows must have a history.
MIN_MINORITY = 5  # Anything explains a column in which fewer rows differ from the rest.
SAMPLE_ROWS, SAMPLE_EVENTS = 2**12, 2**16  # The test reads about this much of a large table.
MAX_CHAINS = 24  # Beyond its direct children, a table is tested on this many of the shortest.
MAX_FLAGS = 8  # A category is tested by this many of its commonest values.
MAX_VALUES, MAX_FACTORS = 32, 6  # So many values of an event are added up, and so many multiplied.
RECENT = (1 / 4, 1 / 16)  # Events are also counted in these last shares of the history.
EXPLAINED, GAIN = 0.6, 0.2  # The whole history explains this share, and so much more than half.
EXACT = 0.01  # A column is a statistic itself if their ranks differ by less of their variance.


class Statistics(NamedTuple):
    """The `[n, s]` statistics of each row's events. Each matrix starts with the one before it.

    Attributes:
        activity: The number of events, the row's own age, its last time, and its recent events.
        totals: The sums of the events' values.
        others: Their means and last values, and those of their labels. An honest column often
            drives these, so a column must equal one to count as overwritten.
    """

    activity: ndarray
    totals: ndarray
    others: ndarray


class History(NamedTuple):
    """The events of the sampled rows, in order of time.

    Attributes:
        owners: The `[m]` sampled row of each.
        groups: Each one's `[m]` parent on the way there, such as the order of an item.
        values: The `[v, m]` values that a total may add up.
        labels: The `[l, m]` forms of their labels.
    """

    owners: ndarray
    groups: ndarray
    times: ndarray
    values: ndarray
    labels: ndarray

    def statistics(self, born: ndarray) -> Statistics:
        """Returns the statistics of the events, for rows of the `[n]` ages `born`."""
        owners, groups, times, values, labels = self
        add = partial(np.bincount, minlength=len(born))
        count, last = add(owners), np.zeros(len(born), int)
        np.maximum.at(last, owners, np.arange(len(owners)))
        starts = [times[-1] - share * (times[-1] - times[0]) for share in RECENT]
        recent = [add(owners[times >= start]) for start in starts]
        activity = np.column_stack([count, born, np.where(count > 0, times[last], np.nan), *recent])
        sums = [add(owners, value) for value in (*values, *labels)]
        totals = np.column_stack([activity, *sums[: len(values)]])
        num_groups = add(owners[np.unique(groups, return_index=True)[1]])
        means = [total / size.clip(min=1) for total in sums for size in (count, num_groups)]
        others = [*sums[len(values) :], *means, *values[:, last], *labels[:, last]]
        return Statistics(activity, totals, np.column_stack([totals, *others]))


def explained_columns(timeline: Timeline, table: str, columns: ByColumn) -> dict[Hashable, str]:
    """Returns those `columns` of `table` that later events explain, each with their table."""
    parsed, size = timeline.parsed, len(timeline.parsed.tables[table])
    found: dict[Hashable, str] = {}
    if not columns or size < MIN_ROWS:
        return found
    for events, chain, owners in _histories(timeline, table):
        rows, taken, owners = _sample(owners, timeline.times[events].at, size)
        forms = [(name, form) for name in columns for form in _forms(columns[name], rows)]
        if len(taken) == 0 or not forms:
            continue
        ages = timeline.ages(table)
        born = np.full(len(rows), np.nan) if ages is None else ages.at[rows]
        times, groups = timeline.times[events].at[taken], parsed.parents[chain[0]][taken]
        values, labels = _values(parsed, chain, taken), _labels(parsed, events, taken)
        history = History(owners, groups, times, values, labels)
        cut = times[len(times) // 2]
        half = History(*(part[..., : times.searchsorted(cut, 'right')] for part in history))
        whole, early = history.statistics(born), half.statistics(born)
        targets = np.stack([form for _, form in forms], axis=1)
        is_explained = _are_explained(targets, whole, early, born <= cut)
        found |= {name: events for (name, _), hit in zip(forms, is_explained, strict=True) if hit}
    return found


def _histories(timeline: Timeline, table: str) -> Iterator[tuple[str, Chain, ndarray]]:
    """Yields each timed table and chain that reach `table`, and the row that each event reaches.

    A table with one row for each parent, such as a summary, shares the history of that parent.
    """
    parsed = timeline.parsed
    rows_of = {table: np.append(np.arange(len(parsed.tables[table])), -1)}
    for link in parsed.links_of(table):
        parents = parsed.parents[link][:-1]
        if link[2] != table and np.bincount(parents + 1)[1:].max(initial=0) == 1:
            rows_of[link[2]] = np.full(len(parsed.tables[link[2]]) + 1, -1)
            rows_of[link[2]][parents[parents >= 0]] = np.flatnonzero(parents >= 0)
    chains = [chain for events in sorted(timeline.times) for chain in parsed.chains(events)[1:]]
    chains = [c for c in chains if c[-1][2] in rows_of and _may_tell(timeline, table, c)]
    for i, chain in enumerate(sorted(chains, key=len)):
        if i < MAX_CHAINS or len(chain) == 1:
            events = chain[0][0]
            yield events, chain, rows_of[chain[-1][2]][parsed.follow(events, chain)]


def _may_tell(timeline: Timeline, table: str, chain: Chain) -> bool:
    """Whether `chain` is read, takes no detour through `table`, and brings times of its own."""
    events, end = chain[0][0], chain[-1][2]
    is_of_one_time = end != events and all(link in timeline.time_links for link in chain)
    is_detour = table in [link[0] for link in chain] and (len(chain) > 1 or end != table)
    return all(link in timeline.links for link in chain) and not is_of_one_time and not is_detour


def _sample(owners: ndarray, times: ndarray, size: int) -> tuple[ndarray, ndarray, ndarray]:
    """Returns `[n]` of `size` rows, their `[m]` events in order of time, and each one's owner.

    Only if the rows have very many events each does the sample lack some of a row's.
    """
    rng = np.random.default_rng(0)
    count = np.clip(SAMPLE_EVENTS * size // max(len(owners), 1), SAMPLE_ROWS // 32, SAMPLE_ROWS)
    rows = rng.choice(size, min(count, size), replace=False)
    places = np.full(size + 1, -1)
    places[rows] = np.arange(len(rows))
    taken = np.flatnonzero((places >= 0)[owners] & ~np.isnan(times))
    taken = rng.choice(taken, min(len(taken), 2 * SAMPLE_EVENTS), replace=False)
    taken = taken[np.lexsort((taken, times[taken]))]
    return rows, taken, places[owners[taken]]


def _forms(column: ParsedColumn, rows: ndarray) -> list[ndarray]:
    """Returns a column at `rows` as numbers: its own, or flags of its commonest values and gaps.

    A date gives only its gaps, as one that is later than its row has been left out already.
    """
    is_missing = column.is_missing[rows] | (rows < 0)
    forms = []
    if column.numbers is not None and column.dates is None:
        forms.append(np.where(is_missing, np.nan, column.numbers[rows]))
    elif column.kind.endswith('category') and column.strings is not None:
        codes = np.where(is_missing, -1, column.strings.codes[rows])
        values, counts = np.unique(codes[codes >= 0], return_counts=True)
        forms += [codes == value for value in values[np.argsort(-counts)[:MAX_FLAGS]]]
    return [form.astype(float) for form in (*forms, is_missing) if (form != form[:1]).any()]


def _values(parsed: ParsedTables, chain: Chain, taken: ndarray) -> ndarray:
    """Returns the `[v, m]` values that a total over the events `taken` may add up.

    They are the columns of the events and of their other parents, and the products of the first
    few, such as a quantity and a price.
    """
    events = chain[0][0]
    sources = [(events, taken)]
    for link in parsed.links_of(events):
        if link != chain[0] and len(parsed.tables[link[2]]) > 0:
            sources.append((link[2], parsed.parents[link][taken]))
    values: list[ndarray] = []
    for kind in ('number', 'category'):
        for table, rows in sources:
            for column in parsed.columns[table].values():
                if column.kind == kind and len(values) < MAX_VALUES:
                    values += map(np.nan_to_num, _forms(column, rows))
    values += [one * other for one, other in combinations(values[:MAX_FACTORS], 2)]
    return np.reshape(values, (-1, len(taken)))


def _labels(parsed: ParsedTables, events: str, taken: ndarray) -> ndarray:
    """Returns the `[v, m]` forms of the labels of the events `taken`, if they have any."""
    forms = []
    for name, labels in parsed.tables[events][parsed.labels.get(events, [])].items():
        forms += _forms(read_column(events, str(name), labels.iloc[taken]), np.arange(len(taken)))
    return np.nan_to_num(np.reshape(forms[:MAX_VALUES], (-1, len(taken))))


def _are_explained(
    targets: ndarray, whole: Statistics, early: Statistics, is_old: ndarray
) -> ndarray:
    """Returns the mask of those columns of the `[n, c]` `targets` that later events explain.

    Args:
        is_old: The `[n]` mask of the rows that are known to exist when `early` ends.
    """
    has_early = early.activity[:, 0] > 0
    has_both = has_early & (whole.activity[:, 0] > early.activity[:, 0])
    # Rows that are gone by the cut hide a total, so those with events on both sides are tested too.
    is_explained = _gains(targets, whole, early, has_early)
    is_explained |= _gains(targets, whole, early, has_both)
    # A row without early events may still get a status. Its other statistics would be unfair to it.
    whole, early = (Statistics(*[part.activity] * 3) for part in (whole, early))
    return is_explained | _gains(targets, whole, early, has_early | is_old)


def _gains(targets: ndarray, whole: Statistics, early: Statistics, rows: ndarray) -> ndarray:
    """Returns the `[c]` mask of the `targets` that, in `rows`, only `whole` explains well."""
    size = np.count_nonzero(rows)
    if size < MIN_ROWS / 2:
        return np.zeros(targets.shape[1], bool)
    ranks = _ranks(targets[rows])
    varies = (ranks != np.median(ranks, axis=0)).sum(0) >= MIN_MINORITY
    share, early_share = (_binned_r2(ranks, _ranks(s.totals[rows])) for s in (whole, early))
    follows = (share >= EXPLAINED + 4 / size) & (share - early_share >= GAIN)
    rest, early_rest = (1 - _linear_r2(ranks, _ranks(s.others[rows])) for s in (whole, early))
    equals = (rest < EXACT) & (early_rest > 3 * rest + EXACT / 2)
    return varies & (follows | equals)


def _ranks(values: ndarray) -> ndarray:
    """Returns the ranks within each column of `[n, c]` values, from -1/2 to 1/2. NaN is lowest."""
    from scipy.stats import rankdata

    return (rankdata(np.nan_to_num(values, nan=-np.inf), axis=0) - 0.5) / len(values) - 0.5


def _binned_r2(targets: ndarray, statistics: ndarray) -> ndarray:
    """Returns the `[c]` largest adjusted R² of each target's means in the bins of a statistic.

    Both are `_ranks`, and there are about as many bins as rows in each.
    """
    from scipy.sparse import csr_array

    size = len(targets)
    total = np.square(targets).sum(0).clip(min=1e-12)
    best = np.zeros(targets.shape[1])
    for bins in ((statistics + 0.5) * size**0.5).astype(int).T:
        counts = np.bincount(bins)
        sums = csr_array((np.ones(size), (bins, np.arange(size)))) @ targets
        share = (np.square(sums) / counts.clip(min=1)[:, None]).sum(0) / total
        best = np.maximum(best, 1 - (1 - share) * (size - 1) / (size - np.count_nonzero(counts)))
    return best


def _linear_r2(targets: ndarray, statistics: ndarray) -> ndarray:
    """Returns the `[c]` largest squared correlation of each centred target with a statistic."""
    from sklearn.metrics.pairwise import cosine_similarity

    return np.square(cosine_similarity(targets.T, statistics.T)).max(1)
