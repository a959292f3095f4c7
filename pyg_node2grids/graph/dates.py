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
ISO_DATE = re.compile(r'\s*\d{4}([-/.])(0?[1-9]|1[0-2])\1\d\d?([ T]\d\d?:\d\d.*)?\s*')
ISO_MONTH = re.compile(r'\d{4}-(0[1-9]|1[0-2])')
SAMPLE_VALUES = 1000
MONTH = 2_629_746  # A month has this many seconds on average.
MONTHS = re.compile(r'\s*([1-9]\d*)\s*(M|months?)\s*')
# pandas would read each of these as a fixed length: '30' as nanoseconds, '1m' and 'P1M' as a
# minute, and '1MS' as a millisecond.
NOT_FIXED = re.compile(r'^[\d.\s]*[mYy]?$|^[^T]*\d\s*M[SE]?(?![A-Za-z])')
LAST_OFFSET = 9 * 10**9  # Beyond so many seconds from 1970, no zone's clocks are looked up.
Duration = float | datetime.timedelta | np.timedelta64 | str
CheckedDuration = float | str | None  # `check_duration` returns this form, which files can hold.


class Dates(NamedTuple):
    """A column of dates, as three int64 arrays of shape `[N]`.

    Attributes:
        seconds: The whole seconds since 1970, in UTC. A row without a date has `NO_DATE`.
        nanos: The nanoseconds beyond the whole seconds.
        span: The length of the day in seconds if the date is a midnight, and else 0. A period, such
            as a month, has minus its length.
        zone: The name of the time zone that the dates came with, if any.
    """

    seconds: np.ndarray
    nanos: np.ndarray
    span: np.ndarray
    zone: str | None = None

    @property
    def is_zoned(self) -> bool:
        return self.zone is not None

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
    def of_stored(cls, seconds: Tensor, detail: Tensor | None, zone: str | None = 'UTC') -> 'Dates':
        """Inverts `stored`, for dates that are in `zone` if in any.

        A `detail` that no longer fits the seconds is ignored.
        """
        values = seconds.cpu().numpy()
        zone = zone if detail is not None and detail[:, 2].any() else None
        if detail is not None and len(detail) == len(values):
            nanos, span, _ = detail.cpu().numpy().T
            whole = np.round(values - nanos / 1e9)
            if not (np.abs(whole + nanos / 1e9 - values) > 1e-4).any():
                return cls(_as_integers(whole), nanos, span, zone)
        whole = values
        nanos = np.zeros(len(values), np.int64)
        if values.dtype.kind == 'f':
            whole = np.floor(values)
            nanos = 1000 * np.nan_to_num((values - whole) * 1e6).round().astype(np.int64)
            whole = _as_integers(whole)
        return cls(whole, nanos, _day_spans(whole, nanos), zone)

    def take(self, codes: np.ndarray) -> 'Dates':
        """Returns the dates at the positions `codes`. The position -1 gives a missing date."""
        seconds = np.append(self.seconds, NO_DATE)[codes]
        nanos, span = (np.append(part, 0)[codes] for part in (self.nanos, self.span))
        return Dates(seconds, nanos, span, self.zone)

    def in_zone(self, zone: str | None) -> 'Dates':
        """Returns days or periods that have no time zone as those of `zone`. Others stay."""
        is_known = self.seconds != NO_DATE
        if zone is None or self.is_zoned or not self.span[is_known].all():
            return self
        bounds = self.seconds, self.seconds + np.abs(self.span)
        start, end = (at - utc_offsets(at - utc_offsets(at, zone), zone) for at in bounds)
        span = np.sign(self.span) * (end - start)
        return Dates(np.where(is_known, start, NO_DATE), self.nanos, span, zone)


def utc_offsets(seconds: np.ndarray, zone: str) -> np.ndarray:
    """Returns the `[N]` seconds by which the clocks of `zone` are ahead of UTC at these times."""
    import pandas as pd

    utc = pd.DatetimeIndex(seconds.clip(-LAST_OFFSET, LAST_OFFSET).astype('datetime64[s]'))
    return utc.tz_localize('UTC').tz_convert(zone).tz_localize(None).asi8 - utc.asi8


def are_days(at: np.ndarray, span: np.ndarray, day: int) -> bool:
    """Whether the times that lie at midnight stand for whole days, whatever the others do.

    They do if midnight is more than twice as common as any other time of day.

    Args:
        span: The `Dates.span` of each of the `[N]` times `at`.
        day: The length of a day in their unit.
    """
    others = at[span == 0]
    others = others[:: len(others) // SAMPLE_VALUES + 1]
    commonest = np.unique(others % day, return_counts=True)[1].max(initial=0) / max(len(others), 1)
    num_days = np.count_nonzero(span)
    return bool(num_days > 2 * commonest * (len(span) - num_days) or len(span) == 0)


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
    return Dates(seconds, nanos, span, _zone_name(index.tz))


def _zone_name(zone: Any) -> str | None:
    """Returns a name by which pandas finds `zone` again, or 'UTC' if there is none."""
    import pandas as pd

    if zone is None:
        return None
    offset = zone.utcoffset(None)
    name = str(zone if offset is None else datetime.timezone(offset))
    name = f'dateutil/{zone._filename}' if hasattr(zone, '_filename') else name
    try:
        pd.Timestamp(0, tz=name)
    except (KeyError, ValueError):
        return 'UTC'
    return name


def _from_objects(values: list[Any]) -> Dates:
    """Converts dates one by one.

    A `DatetimeIndex` can hold neither several time zones nor, in nanoseconds, the year 9999.
    """
    import pandas as pd

    stamps = [pd.Timestamp(value) for value in values]
    zones = {stamp.tz for stamp in stamps if stamp is not pd.NaT}
    if None in zones and len(zones) > 1:
        raise ValueError('it holds dates with a time zone and without. Give all in one form')
    moments = np.array([stamp.to_datetime64().astype('datetime64[s]') for stamp in stamps])
    nanos = np.nan_to_num([1000 * stamp.microsecond + stamp.nanosecond for stamp in stamps])
    is_midnight = np.array([stamp.hour == stamp.minute == stamp.second == 0 for stamp in stamps])
    span = SECONDS_PER_DAY * (is_midnight & (nanos == 0))
    zone = _zone_name(zones.pop()) if len(zones) == 1 else 'UTC'
    return Dates(moments.view(np.int64), nanos.astype(np.int64), span, zone)


def _from_periods(periods: Any) -> Dates:
    """Converts a pandas `PeriodIndex`. Each period is dated by its start."""
    starts, ends = (_from_index(bound.to_timestamp()) for bound in (periods, periods + 1))
    return starts._replace(span=np.minimum(starts.seconds - ends.seconds, -1))


def check_duration(name: str, value: Any) -> CheckedDuration:
    """Checks the duration `value` of the argument `name`, and returns it in a storable form.

    That form is `None`, a float of at least 0, a string such as '86400.0s' for a `timedelta`, or
    one such as '3M' for months.
    """
    value = value.item() if isinstance(value, Tensor) else value
    if value is None:
        return None
    if isinstance(value, Real) and not isinstance(value, (bool, np.timedelta64)):
        if 0 <= float(value) < math.inf:
            return float(value)
    elif count := months(value):
        return f'{count}M'
    elif (nanos := nanoseconds(value)) is not None and nanos >= 0:
        return f'{nanos // 10**9}.0s' if nanos % 10**9 == 0 else f'{nanos}ns'
    raise ValueError(
        f"'{name}' must be a duration of at least 0: a 'timedelta', a string such as '30D', or a "
        f'number in the units of the times (got {value!r}). A month or a year has no fixed length: '
        "give it in days, or like '3M' if the times are monthly periods"
    )


def readable(duration: CheckedDuration) -> str:
    """Returns `duration` as text, such as '30D' if it is a whole number of days."""
    days, rest = divmod(nanoseconds(duration) or 0, SECONDS_PER_DAY * 10**9)
    return f'{days}D' if days > 0 and rest == 0 else str(duration)


def months(duration: Any) -> int:
    """Returns the number of months in a `duration` such as '3M', or 0 for any other."""
    match = isinstance(duration, str) and MONTHS.fullmatch(duration)
    return int(match[1]) if match else 0


def nanoseconds(duration: Any) -> int | None:
    """Returns the length of a `timedelta` or a string, or `None` if it has no fixed length."""
    if isinstance(duration, np.timedelta64):
        is_fixed = np.datetime_data(duration.dtype)[0] not in ('Y', 'M', 'generic')
        return int(duration.astype('timedelta64[ns]').view(np.int64)) if is_fixed else None
    if isinstance(duration, datetime.timedelta):
        micros = duration // datetime.timedelta(microseconds=1)
        return 1000 * micros + getattr(duration, 'nanoseconds', 0)
    if not isinstance(duration, str) or NOT_FIXED.search(duration):
        return None
    if stored := re.fullmatch(r'(\d+\.?\d*)(n?)s', duration):  # A saved model needs no pandas.
        return round(float(stored[1]) * (1 if stored[2] else 10**9))
    import pandas as pd

    try:
        return nanoseconds(pd.Timedelta(duration))
    except ValueError:
        return None
