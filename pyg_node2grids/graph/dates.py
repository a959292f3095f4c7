"""Reads dates and durations, in any form in which pandas or NumPy keeps them."""

import datetime
import math
import re
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

SECONDS_PER_DAY = 86_400
NO_DATE = np.iinfo(np.int64).min  # This is the integer that NumPy stores for NaT.
ISO_DATE = re.compile(r'\s*\d{4}-\d\d-\d\d([ T]\d\d?:\d\d.*)?\s*')
ISO_MONTH = re.compile(r'\d{4}-(0[1-9]|1[0-2])')
SAMPLE_VALUES = 1000
Duration = float | datetime.timedelta | np.timedelta64 | str
CheckedDuration = float | str | None  # `check_duration` returns this form, which files can hold.


class Dates(NamedTuple):
    """A column of dates, as three int64 arrays of shape `[N]`.

    Attributes:
        seconds: The whole seconds since 1970, in UTC. A row without a date has `NO_DATE`.
        nanos: The nanoseconds beyond the whole seconds.
        span: The length of the day in seconds if the date is a midnight, and else 0. A period, such
            as a month, has minus its length.
        is_zoned: Whether the dates came with a time zone.
    """

    seconds: np.ndarray
    nanos: np.ndarray
    span: np.ndarray
    is_zoned: bool = False

    @property
    def days(self) -> np.ndarray:
        """The days since 1970 as float64 `[N]`, with NaN for a missing date."""
        micros = self.seconds * 10**6 + self.nanos // 1000
        return np.where(self.seconds == NO_DATE, np.nan, micros / (SECONDS_PER_DAY * 10**6))

    @property
    def stored(self) -> Tensor:
        """The form that a graph keeps: float64 seconds `[N]`, with NaN for a missing date."""
        seconds = self.seconds + self.nanos / 1e9
        return torch.from_numpy(np.where(self.seconds == NO_DATE, np.nan, seconds))

    @property
    def detail(self) -> Tensor:
        """The parts that `stored` loses, as int64 `[N, 3]`: `nanos`, `span` and `is_zoned`."""
        is_zoned = np.full_like(self.span, self.is_zoned)
        return torch.from_numpy(np.stack([self.nanos, self.span, is_zoned], axis=1))

    @property
    def needs_detail(self) -> bool:
        """Whether a graph must keep `detail` too, because `stored` does not determine it."""
        return bool(self.is_zoned or self.nanos.any() or (self.span < 0).any())

    @classmethod
    def of_stored(cls, seconds: Tensor, detail: Tensor | None) -> 'Dates':
        """Inverts `stored`. A `detail` that no longer fits the seconds is ignored."""
        values = seconds.cpu().numpy()
        is_zoned = detail is not None and bool(detail[:, 2].any())
        if detail is not None and len(detail) == len(values):
            nanos, span, _ = detail.cpu().numpy().T
            whole = np.round(values - nanos / 1e9)
            if not (np.abs(whole + nanos / 1e9 - values) > 1e-4).any():
                return cls(_as_integers(whole), nanos, span, is_zoned)
        whole = values
        nanos = np.zeros(len(values), np.int64)
        if values.dtype.kind == 'f':
            whole = np.floor(values)
            nanos = 1000 * np.nan_to_num((values - whole) * 1e6).round().astype(np.int64)
            whole = _as_integers(whole)
        return cls(whole, nanos, _day_spans(whole, nanos), is_zoned)

    def take(self, codes: np.ndarray) -> 'Dates':
        """Returns the dates at the positions `codes`. The position -1 gives a missing date."""
        seconds = np.append(self.seconds, NO_DATE)[codes]
        nanos, span = (np.append(part, 0)[codes] for part in (self.nanos, self.span))
        return Dates(seconds, nanos, span, self.is_zoned)


def read_dates(values: Any) -> Dates | None:
    """Returns `values` as dates, or `None` if they are something else.

    Raises:
        ValueError: If most of the values are dates, but some are not.
    """
    kind = getattr(getattr(values, 'dtype', None), 'kind', 'O')
    if isinstance(values, Tensor) or kind in 'biufm':
        return None
    if not hasattr(values, 'iloc'):
        values = np.reshape(values, -1)
        if values.dtype.kind in 'biuf':
            return None
    import pandas as pd

    column = pd.Series(values)
    if isinstance(column.dtype, (np.dtype, pd.DatetimeTZDtype)) and column.dtype.kind == 'M':
        return _from_index(pd.DatetimeIndex(column))
    sample = column.dropna()
    sample = sample.iloc[:: max(len(sample) // SAMPLE_VALUES, 1)].tolist()
    sample = [value for value in sample if not _is_blank(value)]
    are_months = all(isinstance(value, str) and ISO_MONTH.fullmatch(value) for value in sample)
    if not sample or not (are_months or _are_dates(sample)):
        return None

    codes, uniques = pd.factorize(column)
    distinct = [None if _is_blank(value) else value for value in uniques.astype(object)]
    if are_months:
        return _from_periods(pd.PeriodIndex(distinct, freq='M')).take(codes)
    if strays := [value for value in distinct if value is not None and not _is_date(value)]:
        raise ValueError(
            f"it holds dates, but also {strays[:5]}. Use pandas.to_datetime(..., errors='coerce')"
        )
    if isinstance(sample[0], pd.Period):
        return _from_periods(pd.PeriodIndex(distinct)).take(codes)
    return _from_objects(distinct).take(codes)


def _as_integers(seconds: np.ndarray) -> np.ndarray:
    """Converts whole seconds from floats to int64, and NaN to `NO_DATE`."""
    return np.nan_to_num(seconds, nan=NO_DATE).astype(np.int64)


def _day_spans(seconds: np.ndarray, nanos: np.ndarray) -> np.ndarray:
    """Returns `Dates.span` for dates without a time zone."""
    return SECONDS_PER_DAY * ((seconds % SECONDS_PER_DAY == 0) & (nanos == 0))


def _is_blank(value: object) -> bool:
    return isinstance(value, str) and not value.strip()


def _are_dates(sample: list[Any]) -> bool:
    """Returns whether at least half of the rows, or half of the distinct values, are dates."""
    is_date = {str(value): _is_date(value) for value in sample}
    share_of_rows = np.mean([is_date[str(value)] for value in sample])
    return bool(share_of_rows >= 0.5 or np.mean(list(is_date.values())) >= 0.5)


def _is_date(value: object) -> bool:
    """Returns whether `value` is a date, a pandas `Period`, or a string in ISO 8601 form."""
    if isinstance(value, str):
        return ISO_DATE.fullmatch(value) is not None
    return isinstance(value, (datetime.date, np.datetime64)) or hasattr(value, 'to_timestamp')


def _from_index(index: Any) -> Dates:
    """Converts a pandas `DatetimeIndex`."""
    moments = (index if index.tz is None else index.tz_convert(None)).to_numpy()
    whole = moments.astype('datetime64[s]')
    seconds = whole.view(np.int64)
    nanos = (moments - whole).astype('timedelta64[ns]').view(np.int64).clip(min=0)
    span = _day_spans(seconds, nanos)
    if index.tz is not None:  # A day on which the clocks change is longer or shorter.
        local = index.tz_localize(None)
        is_midnight = local == local.normalize()
        ends = local[is_midnight].as_unit('s') + np.timedelta64(1, 'D')
        ends = ends.tz_localize(index.tz, ambiguous=False, nonexistent='shift_forward')
        span[is_midnight] = ends.as_unit('s').asi8 - seconds[is_midnight]
    return Dates(seconds, nanos, span, index.tz is not None)


def _from_objects(values: list[Any]) -> Dates:
    """Converts dates one by one.

    A `DatetimeIndex` can hold neither several time zones nor, in nanoseconds, the year 9999.
    """
    import pandas as pd

    stamps = [pd.Timestamp(value) for value in values]
    zones = {stamp.tz is not None for stamp in stamps if stamp is not pd.NaT}
    if len(zones) > 1:
        raise ValueError('it holds dates with a time zone and without. Give all in one form')
    moments = np.array([stamp.to_datetime64().astype('datetime64[s]') for stamp in stamps])
    nanos = np.nan_to_num([1000 * stamp.microsecond + stamp.nanosecond for stamp in stamps])
    is_midnight = np.array([stamp.hour == stamp.minute == stamp.second == 0 for stamp in stamps])
    span = SECONDS_PER_DAY * (is_midnight & (nanos == 0))
    return Dates(moments.view(np.int64), nanos.astype(np.int64), span, True in zones)


def _from_periods(periods: Any) -> Dates:
    """Converts a pandas `PeriodIndex`. Each period is dated by its start."""
    starts, ends = (_from_index(bound.to_timestamp()) for bound in (periods, periods + 1))
    return starts._replace(span=np.minimum(starts.seconds - ends.seconds, -1))


def check_duration(name: str, value: Any) -> CheckedDuration:
    """Checks the duration `value` of the argument `name`, and returns it in a storable form.

    That form is `None`, a float of at least 0, or a string such as '86400.0s' for a `timedelta`.
    """
    value = value.item() if isinstance(value, Tensor) else value
    if value is None:
        return None
    if isinstance(value, Real) and not isinstance(value, (bool, np.timedelta64)):
        if 0 <= float(value) < math.inf:
            return float(value)
    elif (nanos := nanoseconds(value)) is not None and nanos >= 0:
        return f'{nanos // 10**9}.0s' if nanos % 10**9 == 0 else f'{nanos}ns'
    raise ValueError(
        f"'{name}' must be a duration of at least 0: a 'timedelta', a string such as '30D', or a "
        f'number in the units of the times (got {value!r}). A month or a year has no fixed length: '
        'give it in days'
    )


def nanoseconds(duration: Any) -> int | None:
    """Returns the length of a `timedelta` or a string, or `None` if it has no fixed length."""
    if isinstance(duration, np.timedelta64):
        is_fixed = np.datetime_data(duration.dtype)[0] not in ('Y', 'M', 'generic')
        return int(duration.astype('timedelta64[ns]').view(np.int64)) if is_fixed else None
    if isinstance(duration, datetime.timedelta):
        micros = duration // datetime.timedelta(microseconds=1)
        return 1000 * micros + getattr(duration, 'nanoseconds', 0)
    if not isinstance(duration, str) or re.fullmatch(r'[\d.\s]*(M|m|Y|y)?', duration):
        return None  # pandas would read '30' as nanoseconds, and '1m' as a minute.
    if stored := re.fullmatch(r'(\d+\.?\d*)(n?)s', duration):  # A saved model needs no pandas.
        return round(float(stored[1]) * (1 if stored[2] else 10**9))
    import pandas as pd

    try:
        return nanoseconds(pd.Timedelta(duration))
    except ValueError:
        return None
