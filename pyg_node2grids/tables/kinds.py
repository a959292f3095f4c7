"""Reads one column of a table: its kind, and its values as numbers or as strings."""

import datetime
import re
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..checks import as_array, warn
from ..features.tokens import TAG_SEPARATOR, Strings, as_text
from ..graph.times import days_of

if TYPE_CHECKING:
    from pandas import Series

MAX_CATEGORIES = 200  # With more, a column is a 'large category'.
MIN_ROWS_OF_IDS = 50  # In a smaller table, any column may happen to be unique.
MIN_WORDS_OF_TEXT = 3  # On average.
SAMPLE_VALUES = 1000
COLLECTIONS = (list, tuple, set, frozenset, np.ndarray)
DATE = re.compile(r'(\d{4}-\d\d-\d\d|\d\d?[/.]\d\d?[/.]\d{4})([ T]\d\d?:\d\d.*)?')


class Column(NamedTuple):
    name: str
    kind: str  # 'number', 'date', 'category', 'large category', 'text', 'tags' or 'id'.
    is_missing: np.ndarray
    numbers: np.ndarray | None = None  # With 0 where one is missing.
    strings: 'Strings | None' = None
    one_hot: 'Strings | None' = None  # The categories that `x` has, sorted.

    @property
    def is_in_x(self) -> bool:
        return self.numbers is not None or self.one_hot is not None


def read_column(name: str, column: 'Series') -> Column:
    import pandas as pd

    if 'string_view' in str(column.dtype):  # Arrow has few functions for this type.
        column = pd.Series(column.tolist(), dtype=object)
    is_missing = column.isna().to_numpy()
    if is_missing.all():
        nothing = Strings(np.full(len(column), -1), np.array([], object))
        return Column(name, 'category', is_missing, strings=nothing, one_hot=nothing)

    first = column.iloc[is_missing.argmin()]
    is_declared = isinstance(column.dtype, pd.CategoricalDtype)
    if isinstance(first, COLLECTIONS):
        return _of_tags(name, column, is_missing)
    numbers = None if is_declared else _numbers(column, first)
    if numbers is None:
        return _of_strings(name, column, is_missing, is_declared)

    if (np.abs(numbers) > np.finfo(np.float32).max).any():
        raise ValueError(f"The column '{name}' has an infinite value, or one too large for float32")
    is_missing = is_missing | np.isnan(numbers)  # Arrow tells NaN from a missing value.
    kind = 'date' if isinstance(first, (datetime.date, pd.Period)) else 'number'
    return Column(name, kind, is_missing, numbers=np.where(is_missing, 0, numbers))


def _numbers(column: 'Series', first: object) -> np.ndarray | None:
    """As float64 with NaN where one is missing, unless the values are no quantities."""
    import pandas as pd

    if isinstance(first, (datetime.date, pd.Period)):
        return days_of(column)
    if isinstance(first, datetime.timedelta):
        return (pd.to_timedelta(column) / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)
    if isinstance(first, str):
        return None
    array = as_array(column)
    return array.astype(float) if array.dtype.kind in 'biuf' else None


def _of_tags(name: str, column: 'Series', is_missing: np.ndarray) -> Column:
    def joined(tags: Any) -> str:
        tags = tags if isinstance(tags, COLLECTIONS) else [tags]
        if any(isinstance(tag, (float, np.floating)) and tag % 1 > 0 for tag in tags):
            raise TypeError(
                f"The column '{name}' must hold single values or tags, but has lists of floats. "
                "Give each a column of its own, or append them to 'data.x'"
            )
        return TAG_SEPARATOR.join(sorted(map(as_text, tags)))

    values = column.astype(object)
    as_categories = None
    if all(isinstance(value, (tuple, frozenset)) for value in values[~is_missing]):
        as_categories = Strings.of(column)
        if _is_unique(as_categories) or len(as_categories.distinct) > MAX_CATEGORIES:
            as_categories = None
    one_hot = None if as_categories is None else as_categories.sorted()
    try:
        strings = Strings.of(values.map(joined, na_action='ignore'))
    except TypeError:
        if one_hot is None:
            raise
        return Column(name, 'category', is_missing, strings=one_hot, one_hot=one_hot)
    return Column(name, 'tags', is_missing, strings=strings, one_hot=one_hot)


def _of_strings(name: str, column: 'Series', is_missing: np.ndarray, is_declared: bool) -> Column:
    try:
        strings = Strings.of(column)
    except TypeError as error:
        raise TypeError(f"The column '{name}' must hold single values or tags: {error}") from None
    count = len(strings.distinct)
    sample = strings.distinct[:: max(count // SAMPLE_VALUES, 1)]
    is_unparsed = not is_declared and _warn_if_unparsed(name, strings.distinct, sample)
    is_unique = _is_unique(strings)
    if not is_unique and count <= MAX_CATEGORIES:
        return Column(name, 'category', is_missing, strings=strings, one_hot=strings.sorted())

    if not is_declared and np.mean([len(text.split()) for text in sample]) >= MIN_WORDS_OF_TEXT:
        return Column(name, 'text', is_missing, strings=strings)
    if is_unique:
        if not is_unparsed:
            warn(
                f"The column '{name}' has {count:,} different values, like ids, so it is left "
                'out, unless a model was trained with it. Drop it, or make it the index'
            )
        return Column(name, 'id', is_missing, strings=strings)
    one_hot = strings.sorted() if is_declared else None
    return Column(name, 'large category', is_missing, strings=strings, one_hot=one_hot)


def _is_unique(strings: Strings) -> bool:
    known = int((strings.codes >= 0).sum())
    return known >= MIN_ROWS_OF_IDS and len(strings.distinct) > 0.9 * known


def _warn_if_unparsed(name: str, distinct: np.ndarray, sample: np.ndarray) -> bool:
    """Numbers or dates that were read as strings have lost their order."""
    import pandas as pd

    if len(sample) >= 5 and np.mean([DATE.fullmatch(text) is not None for text in sample]) > 0.7:
        what, cure = f'dates as strings, such as {sample[0]!r}', 'to_datetime'
    elif len(sample) >= 5 and pd.notna(pd.to_numeric(sample, errors='coerce')).mean() > 0.7:
        numbers = pd.to_numeric(distinct, errors='coerce')
        strays = distinct[pd.isna(numbers)][:5].tolist()
        if not strays and (numbers % 1 == 0).all():  # Codes, such as those of post offices.
            return False
        what = (
            f'numbers, but also {strays}'
            if strays
            else f'numbers as strings, such as {sample[0]!r}'
        )
        cure = 'to_numeric'
    else:
        return False
    warn(
        f"The column '{name}' holds {what}, so it is not read as a quantity. Convert it with "
        f"""pandas.{cure}(column, errors='coerce'), or with .astype('category') if it is none"""
    )
    return True
