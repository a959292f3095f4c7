"""Parses one column of a table: infers its kind, and reads its values as numbers or as strings."""

import datetime
import re
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..checks import as_array, check_choice
from ..features.numerals import parse_numerals
from ..features.schema import COMMA, DECLARED, LEFT_OUT
from ..features.tokens import MAX_CATEGORIES, MIXED, TAG_SEPARATOR, Strings, as_text, is_wordy
from ..graph.dates import SAMPLE_VALUES, Dates, read_dates
from .problems import Problems
from .values import with_dtype

if TYPE_CHECKING:
    from pandas import DataFrame, Series

MIN_ROWS_OF_IDS = 50  # In a smaller table, any column may happen to be unique.
MAX_DIGITS = 15  # A float64 holds a whole number of this many digits exactly.
MAX_BYTES = 255  # Longer bytes, such as pictures, are not kept even as text.
COLLECTIONS = (list, tuple, set, frozenset, np.ndarray)
UNREAD_DATE = 'unread date'
DATE_KINDS = ('date', UNREAD_DATE)
CHOICES = ('number', 'date', 'category', 'text', 'tags', None)  # A user may declare these kinds.
DECLARED_DATES = 'dates'  # Under this key of its `attrs`, a frame lists its unconverted dates.
DAY, MONTH_NAME = r'[0-3]?\d', '(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?'
# This matches dates such as '01/02/24', '1.2.2024', '05-Jan-24', 'Jan 5, 2024' and '01/2024'.
SPELT_DATE = re.compile(
    rf'([a-z]{{3,9}},? )?({DAY}[/-]{DAY}[/-](\d\d){{1,2}}|{DAY}\.{DAY}\.\d{{4}}|(\d\d\.){{2}}\d\d'
    rf'|\d{{4}}[/.-]({DAY}|{MONTH_NAME})[/.-]{DAY}|[01]\d/(19|20)\d\d|(19|20)\d{{6}}(?=T)'
    rf'|({DAY}(st|nd|rd|th|\.)?[ /-]?)?{MONTH_NAME}[ /-]?({DAY}(st|nd|rd|th)?,? )?[\d: ]*\d\d)'
    r'(,?[ T]\d.*)?',
    re.IGNORECASE,
)


class ParsedColumn(NamedTuple):
    """A parsed column holds the values of `n` rows, in each form that its kind has.

    Attributes:
        kind: One of 'number', 'date', 'category', 'large category', `MIXED`, 'text' and 'tags',
            or of those that are left out: 'id', `UNREAD_DATE` and 'other'.
        is_missing: The `[n]` mask of the rows without a value.
        numbers: The float64 `[n]` values, with 0 where one is missing. Dates count days.
        strings: The values as text. Numbers and dates that were parsed from text keep theirs, as a
            model may have been trained with the column as a category.
        one_hot: The sorted categories that get a feature each in `x`.
        dates: The exact values of a column of dates.
        note: Its entry in `Part.notes`, if it has one.
        why: What `describe_tables` says of it.
    """

    name: str
    kind: str
    is_missing: np.ndarray
    numbers: np.ndarray | None = None
    strings: Strings | None = None
    one_hot: Strings | None = None
    dates: Dates | None = None
    note: str = ''
    why: str = ''

    def left_out(self, why: str) -> 'ParsedColumn':
        """Returns the column as one that only a model reads which was trained with it."""
        return self._replace(note=LEFT_OUT, why=why)


def read_columns(
    table: str, features: 'DataFrame', problems: Problems, kinds: Mapping[str, str | None]
) -> dict[Hashable, ParsedColumn]:
    """Parses all `features` of a `table` by the user's `kinds`, and notes their `problems`.

    A column that has a problem is left out.
    """
    columns = {}
    for name, values in features.items():
        kind = kinds.get(f'{table}.{name}', 'auto')
        columns[name] = read_column(table, str(name), values, None)
        with problems.noting():
            columns[name] = read_column(table, str(name), values, kind, features.attrs)
    return columns


def read_column(
    table: str, name: str, column: 'Series', kind: str | None = 'auto', attrs: Any = None
) -> ParsedColumn:
    """Parses `column`. An error names the column and its `table`.

    Args:
        kind: One of `CHOICES`, if the user has declared it.
        attrs: The `attrs` of its frame, with any `DECLARED_DATES`.
    """
    import pandas as pd

    if kind is None:
        return ParsedColumn(name, '', np.ones(len(column), bool)).left_out("'kinds' says so")
    if 'string_view' in str(column.dtype):  # Arrow has few functions for this type.
        column = pd.Series(column.tolist(), dtype=object)
    try:
        if kind != 'auto':
            parsed = _as_declared(name, with_dtype(column), check_choice('kinds', kind, CHOICES))
            return parsed._replace(note=parsed.note or DECLARED, why="'kinds' says so")
        parsed = _parse(name, with_dtype(column))
    except (TypeError, ValueError, NotImplementedError) as error:  # Arrow raises the last.
        raise ValueError(f'The column {name!r} of {table!r} cannot be read: {error}') from None
    is_dated = name in (attrs or {}).get(DECLARED_DATES, ())
    is_unread = is_dated and parsed.kind != 'date' and not parsed.is_missing.all()
    return _unread_date(parsed, 'it is declared to hold dates') if is_unread else parsed


def _as_declared(name: str, column: 'Series', kind: str) -> ParsedColumn:
    """Reads `column` as the `kind` that the user has declared."""
    is_missing = column.isna().to_numpy()
    if kind == 'tags':
        return _tag_column(name, column, is_missing)._replace(one_hot=None)
    if kind == 'date':
        if (dates := read_dates(column)) is None and not is_missing.all():
            raise ValueError("it holds no dates in a known form. Convert it with 'to_datetime'")
        return _parse(name, column) if dates is None else _date_column(name, dates, None)
    if kind == 'number' and (numbers := _as_numbers(column)) is not None:
        return _number_column(name, numbers, None)
    strings = Strings.of(column)
    if kind == 'number':
        parsed = _numeral_column(name, strings)
        if parsed.kind == MIXED and parsed.is_missing.all():
            raise ValueError(f'it must hold numbers, but has {strings.distinct[:5].tolist()}')
        return parsed._replace(kind=kind)
    if kind == 'text':
        return ParsedColumn(name, kind, is_missing, strings=strings)
    return _category_column(name, strings, is_categorical=False)


def _parse(name: str, column: 'Series') -> ParsedColumn:
    """Tries to read `column` as tags, as dates, as numbers and as strings, in that order."""
    import pandas as pd

    is_missing = column.isna().to_numpy()
    if is_missing.all():
        nothing = Strings(np.full(len(column), -1), np.array([], object))
        return ParsedColumn(name, 'category', is_missing, strings=nothing, one_hot=nothing)

    first = column.iloc[is_missing.argmin()]
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    types = set(map(type, column[~is_missing])) if column.dtype == object else {type(first)}
    if any(issubclass(kind, (bytes, bytearray, memoryview, dict)) for kind in types):
        return _other_column(name, column, 'it holds bytes or records')
    if any(issubclass(kind, COLLECTIONS) for kind in types):
        return _tag_column(name, column, is_missing)
    try:
        dates = read_dates(column)
    except ValueError as error:
        return _unread_date(_other_column(name, column, ''), str(error))
    if dates is not None:
        keeps_text = is_categorical or not isinstance(first, (datetime.date, pd.Period))
        return _date_column(name, dates, Strings.of(column) if keeps_text else None)
    if not is_categorical and (numbers := _as_numbers(column)) is not None:
        return _number_column(name, numbers, None)
    if not all(issubclass(kind, Hashable) for kind in types):
        return _other_column(name, column, 'it holds no single values')
    return _string_column(name, Strings.of(column), is_categorical)


def _other_column(name: str, column: 'Series', why: str) -> ParsedColumn:
    """Returns a column that cannot be a feature. It keeps the text of all but long bytes."""

    def text(value: Any) -> str | None:
        is_long = isinstance(value, (bytes, bytearray, memoryview)) and len(value) > MAX_BYTES
        return None if is_long else as_text(value)

    strings = Strings.of(column.astype(object).map(text, na_action='ignore'))
    return ParsedColumn(name, 'other', strings.codes < 0, strings=strings).left_out(why)


def _unread_date(column: ParsedColumn, cause: str) -> ParsedColumn:
    """Returns `column` as dates that cannot be compared with any time, and may be later."""
    why = cause if 'to_datetime' in cause else f"{cause}. Convert it with 'pandas.to_datetime'"
    return column._replace(kind=UNREAD_DATE).left_out(why)


def _date_column(name: str, dates: Dates, strings: Strings | None) -> ParsedColumn:
    return _number_column(name, dates.days, strings)._replace(kind='date', dates=dates)


def _number_column(name: str, numbers: np.ndarray, strings: Strings | None) -> ParsedColumn:
    """Returns the column of some float64 `numbers`. One that float32 cannot hold is missing."""
    is_missing = ~(np.abs(numbers) <= np.finfo(np.float32).max)
    why = '' if np.isnan(numbers[is_missing]).all() else 'its infinite values count as missing'
    numbers = np.where(is_missing, 0, numbers)
    return ParsedColumn(name, 'number', is_missing, numbers, strings, why=why)


def _as_numbers(column: 'Series') -> np.ndarray | None:
    """Returns `column` as float64 with NaN for a missing value, or `None` if it is no quantity.

    Durations become days.
    """
    import pandas as pd

    if column.dtype.kind == 'm':
        return (pd.to_timedelta(column) / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)
    if pd.api.types.is_string_dtype(column.dtype) and column.dtype != object:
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
        categories = Strings.of(values.map(str, na_action='ignore'))
        if not _is_nearly_unique(categories) and len(categories.distinct) <= MAX_CATEGORIES:
            one_hot = categories.sorted()
    try:
        strings = Strings.of(values.map(_join_tags, na_action='ignore'))
    except TypeError:
        if one_hot is None:
            why = "it holds lists of fractions. Give each a column, or append them to 'data.x'"
            return ParsedColumn(name, 'other', is_missing).left_out(why)
        return ParsedColumn(name, 'category', is_missing, strings=one_hot, one_hot=one_hot)
    return ParsedColumn(name, 'tags', is_missing, strings=strings, one_hot=one_hot)


def _join_tags(tags: Any) -> str:
    """Returns the tags of one row as one string. Those of a set are sorted."""
    tags = tags if isinstance(tags, COLLECTIONS) else [tags]
    if any(isinstance(tag, (float, np.floating)) and tag % 1 > 0 for tag in tags):
        raise TypeError('Fractions are no tags')
    texts = list(map(as_text, tags))
    return TAG_SEPARATOR.join(sorted(texts) if isinstance(tags, (set, frozenset)) else texts)


def _string_column(name: str, strings: Strings, is_categorical: bool) -> ParsedColumn:
    """Infers whether `strings` are dates, numbers, a category, text, ids or a large category.

    A column that `is_categorical` in pandas is never read as numbers or as text.
    """
    is_missing = strings.codes < 0
    sample = strings.distinct[:: max(len(strings.distinct) // SAMPLE_VALUES, 1)]
    sample = np.array([*filter(None, map(str.strip, sample))], object)
    if 2 * len(dates := [*filter(SPELT_DATE.fullmatch, sample)]) >= max(len(sample), 1):
        column = ParsedColumn(name, UNREAD_DATE, is_missing, strings=strings)
        return _unread_date(column, f'it holds dates such as {dates[0]!r}, in no certain order')
    if not is_categorical and _are_numerals(strings.distinct, sample):
        return _numeral_column(name, strings)

    is_unique = _is_nearly_unique(strings)
    is_varied = is_unique or len(strings.distinct) > MAX_CATEGORIES
    if is_varied and not is_categorical and is_wordy(strings.distinct):
        return ParsedColumn(name, 'text', is_missing, strings=strings)
    if is_unique:
        column = ParsedColumn(name, 'id', is_missing, strings=strings)
        return column.left_out('nearly every row has a value of its own')
    return _category_column(name, strings, is_categorical)


def _category_column(name: str, strings: Strings, is_categorical: bool) -> ParsedColumn:
    """Returns a category. A large one gets features in `x` only if it `is_categorical`."""
    is_large = len(strings.distinct) > MAX_CATEGORIES
    kind = 'large category' if is_large else 'category'
    one_hot = None if is_large and not is_categorical else strings.sorted()
    return ParsedColumn(name, kind, strings.codes < 0, strings=strings, one_hot=one_hot)


def _is_nearly_unique(strings: Strings) -> bool:
    """Whether nearly every row has a value of its own, as in a column of ids."""
    num_known = int((strings.codes >= 0).sum())
    return num_known >= MIN_ROWS_OF_IDS and len(strings.distinct) > 0.9 * num_known


def _are_numerals(distinct: np.ndarray, sample: np.ndarray) -> bool:
    """Whether at least half of a `sample` of the `distinct` strings spell numbers, and not codes.

    Whole numbers are codes if one has a leading zero or too many digits, or if they are few and
    the column has nothing else.
    """
    import pandas as pd

    numbers, _ = parse_numerals(sample)
    if 2 * np.isfinite(numbers).sum() < max(len(sample), 1):
        return False
    if any(not re.fullmatch(r'[+-]?\d+', text) for text in sample[np.isfinite(numbers)]):
        return True
    texts = pd.Series(distinct, dtype=object).str.strip()
    are_codes = texts.str.fullmatch(rf'0\d+|\d{{{MAX_DIGITS + 1},}}').any()
    return not are_codes and (len(sample) > MAX_CATEGORIES or bool(np.isnan(numbers).any()))


def _numeral_column(name: str, strings: Strings) -> ParsedColumn:
    """Parses strings as numbers. If some are words, the column is a category too."""
    numbers, mark = parse_numerals(strings.distinct)
    if mark is None:
        example = next(text for text in strings.distinct if re.search(r'\d[.,]\d', text))
        raise ValueError(
            f'it holds numbers such as {example!r}, whose mark may part the thousands or the '
            "decimals. Convert it to numbers, or with .astype('category') if it is no quantity"
        )
    column = _number_column(name, np.append(numbers, np.nan)[strings.codes], strings)
    has_words = any(map(str.strip, strings.distinct[np.isnan(numbers)]))
    return column._replace(kind=MIXED if has_words else 'number', note=COMMA if mark == ',' else '')
