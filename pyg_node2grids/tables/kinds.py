"""Reads one column of a table: its kind, and its values as numbers or as strings."""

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
MOSTLY = 0.7  # If so many values of a column are of a kind, the others are strays.
MAX_LEVELS = 20  # So many whole numbers beside a word, such as '5+', are a category.
MAX_DIGITS = 15  # Of a whole number that a float holds exactly.
COLLECTIONS = (list, tuple, set, frozenset, np.ndarray)
OTHER_DATE = re.compile(r'(\d\d?[/.-]\d\d?[/.-]\d{4}|\d{4}/\d\d?/\d\d?)([ T]\d\d?:\d\d.*)?')


class ParsedColumn(NamedTuple):
    name: str
    kind: str  # 'number', 'date', 'category', 'large category', 'text', 'tags' or 'id'.
    is_missing: np.ndarray
    numbers: np.ndarray | None = None  # With 0 where one is missing.
    strings: 'Strings | None' = None  # Also of what was parsed, which a model may know by name.
    one_hot: 'Strings | None' = None  # The categories that `x` has, sorted.
    dates: Dates | None = None

    @property
    def is_in_x(self) -> bool:
        return self.numbers is not None or self.one_hot is not None


def read_column(table: str, name: str, column: 'Series') -> ParsedColumn:
    """Every message names the `table` and the column."""
    where = f'The column {name!r} of {table!r}'
    try:
        found = _read(name, column)
    except (TypeError, ValueError, NotImplementedError) as error:  # The last is Arrow's.
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f'{where} cannot be read: {error}') from None
    if found.kind == 'id':
        warn(
            f'{where} has a different value in nearly every row, like ids, so it is left out, '
            'unless a model was trained with it. Drop it, or make it the index'
        )
    return found


def _read(name: str, column: 'Series') -> ParsedColumn:
    import pandas as pd

    if 'string_view' in str(column.dtype):  # Arrow has few functions for this type.
        column = pd.Series(column.tolist(), dtype=object)
    is_missing = column.isna().to_numpy()
    if is_missing.all():
        nothing = Strings(np.full(len(column), -1), np.array([], object))
        return ParsedColumn(name, 'category', is_missing, strings=nothing, one_hot=nothing)

    first = column.iloc[is_missing.argmin()]
    is_declared = isinstance(column.dtype, pd.CategoricalDtype)
    if isinstance(first, COLLECTIONS):
        return _of_tags(name, column, is_missing)
    if isinstance(first, dict):
        raise TypeError('it must hold single values or tags. Give each field a column of its own')
    if (dates := read_dates(column)) is not None:
        is_parsed = is_declared or not isinstance(first, (datetime.date, pd.Period))
        found = _of_numbers(name, dates.days, Strings.of(column) if is_parsed else None)
        return found._replace(kind='date', dates=dates)
    if is_declared or (numbers := _numbers(column, first)) is None:
        return _of_strings(name, Strings.of(column), is_missing, is_declared)
    return _of_numbers(
        name, numbers, Strings.of(column) if isinstance(first, datetime.time) else None
    )


def _of_numbers(name: str, numbers: np.ndarray, strings: Strings | None) -> ParsedColumn:
    if (np.abs(numbers) > np.finfo(np.float32).max).any():
        raise ValueError('it has an infinite value, or one too large for float32')
    is_missing = np.isnan(numbers)
    return ParsedColumn(name, 'number', is_missing, np.where(is_missing, 0, numbers), strings)


def _numbers(column: 'Series', first: object) -> np.ndarray | None:
    """As float64 with NaN where one is missing, unless the values are no quantities."""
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


def _of_tags(name: str, column: 'Series', is_missing: np.ndarray) -> ParsedColumn:
    def joined(tags: Any) -> str:
        tags = tags if isinstance(tags, COLLECTIONS) else [tags]
        if any(isinstance(tag, (float, np.floating)) and tag % 1 > 0 for tag in tags):
            raise TypeError(
                'it must hold single values or tags, but has lists of floats. '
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
        return ParsedColumn(name, 'category', is_missing, strings=one_hot, one_hot=one_hot)
    return ParsedColumn(name, 'tags', is_missing, strings=strings, one_hot=one_hot)


def _of_strings(
    name: str, strings: Strings, is_missing: np.ndarray, is_declared: bool
) -> ParsedColumn:
    count = len(strings.distinct)
    sample = strings.distinct[:: max(count // SAMPLE_VALUES, 1)]
    if not is_declared and np.mean([bool(OTHER_DATE.fullmatch(text)) for text in sample]) > MOSTLY:
        raise ValueError(
            f'it holds dates such as {sample[0]!r}, whose day and month may be in either order. '
            "Convert it with 'pandas.to_datetime'"
        )
    if not is_declared and (numbers := _parsed(strings.distinct, sample)) is not None:
        return _of_numbers(name, np.append(numbers, np.nan)[strings.codes], strings)
    is_unique = _is_unique(strings)
    if not is_unique and count <= MAX_CATEGORIES:
        return ParsedColumn(name, 'category', is_missing, strings=strings, one_hot=strings.sorted())

    if not is_declared and is_wordy(strings.distinct):
        return ParsedColumn(name, 'text', is_missing, strings=strings)
    if is_unique:
        return ParsedColumn(name, 'id', is_missing, strings=strings)
    one_hot = strings.sorted() if is_declared else None
    return ParsedColumn(name, 'large category', is_missing, strings=strings, one_hot=one_hot)


def _is_unique(strings: Strings) -> bool:
    known = int((strings.codes >= 0).sum())
    return known >= MIN_ROWS_OF_IDS and len(strings.distinct) > 0.9 * known


def _parsed(distinct: np.ndarray, sample: np.ndarray) -> np.ndarray | None:
    """The number that each of `distinct` stands for, unless they are words or codes."""
    import pandas as pd

    if (
        pd.notna(pd.to_numeric(sample[sample != ''], errors='coerce')).sum()
        <= MOSTLY * (sample != '').sum()
    ):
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
