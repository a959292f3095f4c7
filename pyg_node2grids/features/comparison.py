"""Compares the columns of a later table with those of training.

A column is judged in windows: the whole table and, where rows have times, its latest rows. Training
shows how far windows of one size differ from each other, so seasons and storms are no surprise.
In the shapes, `w` counts windows, `s` the rows that are sampled of each, and `c` the columns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..files import stored_as
from .matrix import map_rows
from .schema import MISSING, Part, RawFeatures, Schema, known_categories

WHOLE = 0  # This size of a window stands for all rows.
WINDOWS = (2**8, 2**12, 2**16)  # These are the other sizes.
MIN_WINDOWS, MAX_WINDOWS = 8, 512  # Fewer windows do not show how much they differ.
SAMPLE = 2**8
EXTREME_ELEMENTS = 2**20  # A column's extremes come from a sample with this many values in all.
MIN_VALUES = 20  # Fewer values may be anything by chance.
SLACK = 1.1  # A count that is estimated from a sample may be this much too low.
FACTOR = 8  # A column has changed if it is this many times as empty, as large or as small.


class Table(NamedTuple):
    """A table that a model reads.

    Attributes:
        raw: Its features, or `None` if it has no rows.
        history: Those of its rows that are read, in order of time, if they have times.
        dates: The columns of dates that are read beside `schema`.
    """

    raw: RawFeatures | None
    schema: Schema
    history: ndarray | None = None
    dates: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        """The number of rows that are read."""
        if self.raw is None:
            return 0
        return self.raw.num_rows if self.history is None else len(self.history)

    def windows(
        self, columns: Sequence[str], size: int, count: int, sample: int = SAMPLE
    ) -> ndarray:
        """Returns the `[w, c, s]` values in `count` windows of `size` rows, latest first.

        A missing value is NaN. A number gives its size, and any other value 0.
        """
        assert self.raw is not None
        size = size or self.size
        starts = np.linspace(self.size - size, 0, count).astype(int)
        rows = starts[:, None] + np.random.default_rng(0).choice(size, min(size, sample), False)
        rows = rows if self.history is None else self.history[rows]
        rows = rows if self.raw.origin is None else self.raw.origin.numpy()[rows]
        values = np.empty((*rows.shape, len(columns)), np.float32)
        firsts = accumulate((part.size for part in self.raw.parts), initial=0)
        for part, first in zip(self.raw.parts, firsts, strict=False):
            if (is_inside := (rows >= first) & (rows < first + part.size)).any():
                values[is_inside] = _values(part, columns, rows[is_inside] - first)
        return np.abs(values).transpose(0, 2, 1)


@stored_as('profile')
@dataclass(frozen=True)
class Profile:
    """What the columns of one table were like in training.

    Attributes:
        size: The number of rows.
        ranges: For each size of a window, the `[2, 3, c]` least and largest of `_statistics`.
        extremes: The `[2, c]` least and largest size of a number other than 0.
        gaps: The `[c]` share of the rows without a value.
    """

    columns: tuple[str, ...]
    size: int
    ranges: dict[int, Tensor]
    extremes: Tensor
    gaps: Tensor

    @classmethod
    def of(cls, table: Table) -> 'Profile | None':
        """Returns the profile of a training table, or `None` if no column has a name."""
        tokenized = [vocabulary.column for vocabulary in table.schema.vocabularies]
        columns = tuple(dict.fromkeys([*(table.schema.names or {}).values(), *tokenized]))
        columns += table.dates
        if not columns or table.size < MIN_VALUES:
            return None
        counts = {} if table.history is None else {size: table.size // size for size in WINDOWS}
        counts = {WHOLE: 1} | {size: n for size, n in counts.items() if n >= MIN_WINDOWS}
        ranges = {}
        for size, count in counts.items():
            statistics = _statistics(table.windows(columns, size, min(count, MAX_WINDOWS)))
            if size != WHOLE:  # The latest rows may not have got their later dates yet.
                statistics[..., len(columns) - len(table.dates) :] = np.nan
            ranges[size] = _range(statistics)
        sizes = table.windows(columns, WHOLE, 1, SAMPLE + EXTREME_ELEMENTS // len(columns))[0].T
        extremes = _range(np.where(sizes > 0, sizes, np.nan))
        return cls(columns, table.size, ranges, extremes, torch.from_numpy(np.isnan(sizes).mean(0)))

    def differences(self, table: Table) -> Iterator[tuple[str, str]]:
        """Yields each column that has gone empty or seems to be in another unit, and says which."""
        for size, bounds in self.ranges.items():
            has_window = table.size >= max(size, MIN_VALUES)
            if not has_window or (size != WHOLE and table.history is None):
                continue
            (now,) = _statistics(table.windows(self.columns, size, 1))
            least, most = bounds.numpy()
            expects_values = least[0] * min(table.size, SAMPLE) >= MIN_VALUES
            is_empty = expects_values & (FACTOR * now[0] < least[0])
            is_larger = (now[1:] > FACTOR * most[1:]).all(0)
            is_smaller = (FACTOR * now[1:] < least[1:]).all(0)
            if 2 * table.size < self.size:  # These may be some of the training rows again.
                is_empty &= table.size > SLACK * self.gaps.numpy() * self.size
                is_larger &= now[2] > self.extremes[1].numpy()
                is_smaller &= now[1] < self.extremes[0].numpy()

            where = '' if size == WHOLE else f' in its latest {size:,} rows'
            for i in np.flatnonzero(is_empty):
                shares = f'{now[0, i]:.0%} have a value{where}, where {least[0, i]:.0%} had one'
                yield self.columns[i], f'has gone empty: {shares}'
            for i in np.flatnonzero(is_larger | is_smaller):
                before = f'{least[1, i]:.3g} to {most[2, i]:.3g}'
                sizes = f'its usual values are {now[1, i]:.3g} to {now[2, i]:.3g}{where}'
                yield self.columns[i], f'seems to be in another unit: {sizes}, but were {before}'


def changed_columns(table: Table, profile: Profile | None) -> Iterator[str]:
    """Yields a sentence for each column of a later `table` that is not as it was in training."""
    if table.raw is None:
        return
    table.raw.read(table.schema)  # This refuses the columns that are absent or cannot be read.
    changes = {} if profile is None else dict(reversed([*profile.differences(table)]))
    for column, (known, is_complete) in known_categories(table.schema).items():
        for part in table.raw.parts:
            if change := _changed_categories(part, column, known, is_complete):
                changes[column] = change
    whose = '' if table.raw.name is None else f' of {table.raw.name!r}'
    for column, change in changes.items():
        yield f'The column {column!r}{whose} {change}'


def _values(part: Part, columns: Sequence[str], rows: ndarray) -> ndarray:
    """Returns `[n, c]` values at `rows`: numbers, NaN for a missing value, and 0 for any other."""
    names = [name for name, _ in part.names or ()]
    wanted = {*columns, *map(MISSING.format, columns)}
    kept = [i for i, name in enumerate(names) if name in wanted]
    places = {names[i]: place for place, i in enumerate(kept)}
    x = np.zeros((len(rows), 0))
    if kept:  # One-hot features may make `x` far wider than these columns.
        narrow = map_rows(part.features(), lambda wide: wide[:, kept].detach().float(), len(kept))
        x = narrow.take(torch.from_numpy(rows)).dense().cpu().numpy()

    values = np.zeros((len(rows), len(columns)), np.float32)
    for i, column in enumerate(columns):
        if column in places:
            values[:, i] = x[:, places[column]]
        elif column in part.exact:
            values[:, i] = part.exact[column].cpu().numpy()[rows]
        if column in part.strings:
            codes, distinct = part.strings[column]()
            used = np.unique(codes[rows])
            blanks = [code for code in used if code < 0 or not distinct[code].strip()]
            values[np.isin(codes[rows], blanks), i] = np.nan
        elif MISSING.format(column) in places:
            values[x[:, places[MISSING.format(column)]] != 0, i] = np.nan
    return values


def _statistics(values: ndarray) -> ndarray:
    """Returns `[w, 3, c]` statistics of the `[w, c, s]` sizes of some windows' values.

    They are the share of the values that are known, and the lower and the upper quartile of those
    above 0. The quartiles of too few values are NaN.
    """
    positive = np.sort(np.where(values > 0, values, np.nan))
    counts = (values > 0).sum(2, keepdims=True)
    quartiles = np.take_along_axis(positive, counts * np.array([1, 3]) // 4, 2)
    quartiles = np.where(counts >= MIN_VALUES, quartiles, np.nan)
    known = np.mean(~np.isnan(values), 2, keepdims=True)
    return np.concatenate([known, quartiles], 2).transpose(0, 2, 1)


def _range(values: ndarray) -> Tensor:
    """Returns the least and the largest of `values` along their first axis. NaN is no value."""
    return torch.from_numpy(np.stack([np.fmin.reduce(values), np.fmax.reduce(values)]))


def _changed_categories(part: Part, column: str, known: Sequence[str], is_complete: bool) -> str:
    """Says that a `known` category is spelt anew or that all are new, or else returns ''.

    Args:
        is_complete: Whether `known` has the values too that training had only once.
    """
    if column not in part.strings:
        return ''
    codes, distinct = part.as_strings(column, known)
    new = set(distinct).difference(known)
    if not new:
        return ''
    gone = {_plain_spelling(name): name for name in set(known).difference(distinct)}
    counts = dict(
        zip(distinct, np.bincount(codes + 1, minlength=len(distinct) + 1)[1:], strict=True)
    )
    for name in sorted(new) if gone else ():
        if _plain_spelling(name) in gone and (is_complete or counts[name] > 1):
            return f'has {name!r} in place of {gone[_plain_spelling(name)]!r}. Spell it as before'
    if len(new) == len(distinct) and (codes >= 0).sum() >= MIN_VALUES:
        return f'held categories such as {list(known[:3])}, but now only others: {sorted(new)[:3]}'
    return ''


def _plain_spelling(text: str) -> str | float:
    """Returns a key that is equal for spellings such as '1' and '1.0', or 'Red' and ' red'."""
    try:
        return float(text)
    except ValueError:
        return text.strip().casefold()
