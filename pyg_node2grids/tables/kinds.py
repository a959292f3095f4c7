"""Parses one column of a table: infers its kind, and reads its values as numbers or as strings."""

import datetime
import re
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..checks import as_array, warn
from ..features.tokens import MAX_CATEGORIES, TAG_SEPARATOR, Strings, as_text, is_wordy
from ..graph.dates import SAMPLE_VALUES, Dates, read_dates

if TYPE_CHECKING:
    from pandas import Series

MIN_ROWS_OF_IDS = 50  # In a smaller table, any column may happen to be unique.
MOSTLY = 0.7  # If a larger share of a column's values is of one kind, the others are strays.
MAX_LEVELS = 20  # Up to this many whole numbers beside a word, such as '5+', are a category.
MAX_DIGITS = 15  # A float64 holds a whole number of this many digits exactly.
COLLECTIONS = (list, tuple, set, frozenset, np.ndarray)
NON_ISO_DATE = re.compile(r'(\d\d?[/.-]\d\d?[/.-]\d{4}|\d{4}/\d\d?/\d\d?)([ T]\d\d?:\d\d.*)?')


class ParsedColumn(NamedTuple):
    """A parsed column holds the values of `n` rows, in each form that its kind has.

    Attributes:
        kind: One of 'number', 'date', 'category', 'large category', 'text', 'tags' and 'id'.
        is_missing: The `[n]` mask of the rows without a value.
        numbers: The float64 `[n]` values, with 0 where one is missing. Dates count days.
        strings: The values as text. Numbers and dates that were parsed from text keep theirs, as a
            model may have been trained with the column as a category.
        one_hot: The sorted categories that get a feature each in `x`.
        dates: The exact values of a column of dates.
    """

    name: str
    kind: str
    is_missing: np.ndarray
    numbers: np.ndarray | None = None
    strings: Strings | None = None
    one_hot: Strings | None = None
    dates: Dates | None = None


def read_column(table: str, name: str, column: 'Series') -> ParsedColumn:
    """Parses `column`. Every error and warning names the column and its `table`."""
    where = f'The column {name!r} of {table!r}'
    try:
        parsed = _parse(name, column)
    except (TypeError, ValueError, NotImplementedError) as error:  # Arrow raises the last.
        error_type = ValueError if isinstance(error, ValueError) else TypeError
        raise error_type(f'{where} cannot be read: {error}') from None
    if parsed.kind == 'id':
        warn(
            f'{where} has a different value in nearly every row, like ids, so it is left out, '
            'unless a model was trained with it. Drop it, or make it the index'
        )
    return parsed


def _parse(name: str, column: 'Series') -> ParsedColumn:
    """Tries to read `column` as tags, as dates, as numbers and as strings, in that order."""
    import pandas as pd

    if 'string_view' in str(column.dtype):  # Arrow has few functions for this type.
        column = pd.Series(column.tolist(), dtype=object)
    is_missing = column.isna().to_numpy()
    if is_missing.all():
        nothing = Strings(np.full(len(column), -1), np.array([], object))
        return ParsedColumn(name, 'category', is_missing, strings=nothing, one_hot=nothing)

    first = column.iloc[is_missing.argmin()]
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    if isinstance(first, COLLECTIONS):
        return _tag_column(name, column, is_missing)
    if isinstance(first, dict):
        raise TypeError('it must hold single values or tags. Give each field a column of its own')
    if (dates := read_dates(column)) is not None:
        keeps_text = is_categorical or not isinstance(first, (datetime.date, pd.Period))
        strings = Strings.of(column) if keeps_text else None
        return _number_column(name, dates.days, strings)._replace(kind='date', dates=dates)
    if is_categorical or (numbers := _as_numbers(column, first)) is None:
        return _string_column(name, Strings.of(column), is_missing, is_categorical)
    strings = Strings.of(column) if isinstance(first, datetime.time) else None
    return _number_column(name, numbers, strings)


def _number_column(name: str, numbers: np.ndarray, strings: Strings | None) -> ParsedColumn:
    """Returns the column of some float64 `numbers`, in which NaN is a missing value."""
    if (np.abs(numbers) > np.finfo(np.float32).max).any():
        raise ValueError('it has an infinite value, or one too large for float32')
    is_missing = np.isnan(numbers)
    return ParsedColumn(name, 'number', is_missing, np.where(is_missing, 0, numbers), strings)


def _as_numbers(column: 'Series', first: object) -> np.ndarray | None:
    """Returns `column` as float64 with NaN for a missing value, or `None` if it is no quantity.

    Times of day become hours, and durations become days. `first` is the first value that it has.
    """
    import pandas as pd

    if isinstance(first, datetime.time):
        column = column.astype(object).map(str, na_action='ignore')
        return (pd.to_timedelta(column) / pd.Timedelta(hours=1)).to_numpy(float, na_value=np.nan)
    if isinstance(first, datetime.timedelta):
        return (pd.to_timedelta(column) / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)
    if isinstance(first, str):
        return None
    array = as_array(column)
    return array.astype(float) if array.dtype.kind in 'biuf' else None


def _tag_column(name: str, column: 'Series', is_missing: np.ndarray) -> ParsedColumn:
    """Parses a column of collections as tags.

    A few tuples or frozen sets that recur are categories too. If they hold fractions, which cannot
    be tags, they are only categories.
    """
    values = column.astype(object)
    one_hot = None
    if all(isinstance(value, (tuple, frozenset)) for value in values[~is_missing]):
        categories = Strings.of(column)
        if not _is_nearly_unique(categories) and len(categories.distinct) <= MAX_CATEGORIES:
            one_hot = categories.sorted()
    try:
        strings = Strings.of(values.map(_join_tags, na_action='ignore'))
    except TypeError:
        if one_hot is None:
            raise
        return ParsedColumn(name, 'category', is_missing, strings=one_hot, one_hot=one_hot)
    return ParsedColumn(name, 'tags', is_missing, strings=strings, one_hot=one_hot)


def _join_tags(tags: Any) -> str:
    """Returns the tags of one row as one string, which does not depend on their order."""
    tags = tags if isinstance(tags, COLLECTIONS) else [tags]
    if any(isinstance(tag, (float, np.floating)) and tag % 1 > 0 for tag in tags):
        raise TypeError(
            'it must hold single values or tags, but has lists of floats. '
            "Give each a column of its own, or append them to 'data.x'"
        )
    return TAG_SEPARATOR.join(sorted(map(as_text, tags)))


def _string_column(
    name: str, strings: Strings, is_missing: np.ndarray, is_categorical: bool
) -> ParsedColumn:
    """Infers whether `strings` are numbers, a category, text, ids or a large category.

    A column that `is_categorical` in pandas is never read as numbers or as text.
    """
    if not is_categorical:
        sample = strings.distinct[:: max(len(strings.distinct) // SAMPLE_VALUES, 1)]
        if np.mean([bool(NON_ISO_DATE.fullmatch(text)) for text in sample]) > MOSTLY:
            raise ValueError(
                f'it holds dates such as {sample[0]!r}, whose day and month may be in either '
                "order. Convert it with 'pandas.to_datetime'"
            )
        if (numbers := _parse_numbers(strings.distinct, sample)) is not None:
            return _number_column(name, np.append(numbers, np.nan)[strings.codes], strings)

    is_unique = _is_nearly_unique(strings)
    if not is_unique and len(strings.distinct) <= MAX_CATEGORIES:
        return ParsedColumn(name, 'category', is_missing, strings=strings, one_hot=strings.sorted())
    if not is_categorical and is_wordy(strings.distinct):
        return ParsedColumn(name, 'text', is_missing, strings=strings)
    if is_unique:
        return ParsedColumn(name, 'id', is_missing, strings=strings)
    one_hot = strings.sorted() if is_categorical else None
    return ParsedColumn(name, 'large category', is_missing, strings=strings, one_hot=one_hot)


def _is_nearly_unique(strings: Strings) -> bool:
    """Whether nearly every row has a value of its own, as in a column of ids."""
    num_known = int((strings.codes >= 0).sum())
    return num_known >= MIN_ROWS_OF_IDS and len(strings.distinct) > 0.9 * num_known


def _parse_numbers(distinct: np.ndarray, sample: np.ndarray) -> np.ndarray | None:
    """Returns the number that each of the `distinct` strings spells, or `None` for words or codes.

    Whole numbers are codes if they are few, or if one has a leading zero or too many digits. The
    `sample` of the strings rules out most columns of words before all are parsed.
    """
    import pandas as pd

    sample = sample[sample != '']
    if pd.notna(pd.to_numeric(sample, errors='coerce')).sum() <= MOSTLY * len(sample):
        return None
    texts = pd.Series(distinct, dtype=object).str.strip()
    numbers = pd.to_numeric(texts, errors='coerce').to_numpy(float)
    is_number = ~np.isnan(numbers)
    strays = texts[~is_number & (texts != '')].tolist()
    if (np.floor(numbers) == numbers)[is_number].all():
        is_code = texts.str.fullmatch(rf'0\d+|\d{{{MAX_DIGITS + 1},}}').any()
        if is_code or is_number.sum() <= (MAX_LEVELS if strays else MAX_CATEGORIES):
            return None
    if strays:
        raise ValueError(
            f'it holds numbers, but also {strays[:5]}. Convert it with pandas.to_numeric(..., '
            "errors='coerce'), or with .astype('category') if it is no quantity"
        )
    return numbers
