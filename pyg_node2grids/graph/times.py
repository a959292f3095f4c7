"""The times at which each node and edge appears, and at which each example is asked about.

All times of a graph get one unit and one number type, so that they can be compared. Dates become
integer ticks: microseconds since 1970, or nanoseconds if some date needs them.
"""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch_geometric.typing import EdgeType

from ..checks import as_tensor
from .dates import (
    MONTH,
    NO_DATE,
    SECONDS_PER_DAY,
    Dates,
    months,
    nanoseconds,
    read_dates,
    utc_offsets,
)

ALWAYS, NEVER = -(2**62), 2**62  # A row without times exists `ALWAYS`. A missing date is `NEVER`.
LAST_SECOND = 3e11  # The year 9999 is earlier.
UNIX = 1e8  # Larger numbers count some unit since 1970.
DAYS_OF_1970 = (0, 25_569, 2_440_587.5)  # 1970 starts on these days of Unix, Excel and astronomy.
SAMPLE_TIMES = 2**12
UNITS_APART = 100  # Times since 1970 that differ by this factor are in different units.
MONTH_SLACK = 4 * SECONDS_PER_DAY  # Any number of months lasts within this of its mean length.

Owner: TypeAlias = str | EdgeType | None  # The owner of times is a type of node or of edge.


class Stamps(NamedTuple):
    """The times of one attribute or column.

    Attributes:
        at: The times `[N]`, as int64, or as float64 if the user gave floats.
        span: For dates, their `Dates.span` in ticks.
    """

    at: np.ndarray
    span: np.ndarray | None = None


@dataclass(frozen=True)
class Times:
    """All times of a graph, in one number type.

    Attributes:
        own: The times of each type of node or edge that has any.
        asked: The times at which the nodes to predict are asked about.
        per_second: The number of ticks in a second if the times are dates, and else `None`.
        zone: The time zone of the dates, if they have one. That of the nodes to predict counts.
        flaws: Messages that say why the times may have been misread.
    """

    own: dict[Owner, Stamps]
    asked: Stamps
    per_second: int | None
    zone: str | None
    flaws: list[str]

    @property
    def examples(self) -> Tensor:
        """The times of `asked`, as a tensor `[N]`."""
        return torch.from_numpy(self.asked.at)

    @property
    def is_zoned(self) -> bool:
        return self.zone is not None

    def check(self) -> None:
        """Raises the first of the `flaws`, if there is any."""
        if self.flaws:
            raise ValueError(self.flaws[0])

    def length(self, name: str, duration: float | str) -> float:
        """Converts a result of `check_duration` to the unit of the times. `name` is for errors.

        Months count a little short, which is exact between times that are all a month's start.
        """
        if duration in (0, '0.0s'):
            return 0
        if count := months(duration):
            if not self._count_months():
                raise ValueError(
                    f"'{name}' is {duration}, but a month has no fixed length, and the times are "
                    "no monthly periods. Give it in days, as in '30D'"
                )
            return (count * MONTH - MONTH_SLACK) * (self.per_second or 1)
        if isinstance(duration, str) and self.per_second is not None:
            return -(-(nanoseconds(duration) or 0) * self.per_second // 10**9)
        if not isinstance(duration, str) and self.per_second is None:
            return duration
        if self.per_second is None:
            raise ValueError(
                f"'{name}' is a 'timedelta', but the times are numbers of an unknown unit. Pass a "
                'number in that unit'
            )
        raise ValueError(
            f"'{name}' is the number {duration:g}, but the times are dates. Name its unit, as in "
            f"'{duration:g}D', or pass a 'timedelta'"
        )

    def _count_months(self) -> bool:
        """Whether some times are periods of months, and all examples lie at a month's start."""
        month = (MONTH - MONTH_SLACK) * (self.per_second or 1)
        if not any(span is not None and (span < -month).any() for _, span in self.own.values()):
            return False
        asked = self.on_the_clock(self.asked.at[self.asked.at > ALWAYS]) // self.per_second
        return bool((asked.astype('M8[s]').astype('M8[M]') == asked.astype('M8[s]')).all())

    def on_the_clock(self, ticks: np.ndarray, zone: str | None = None) -> np.ndarray:
        """Returns what the clocks of `zone`, or else of these times, show at `ticks`."""
        zone = zone or self.zone
        if zone in (None, 'UTC') or self.per_second is None:
            return ticks
        return ticks + utc_offsets(ticks // self.per_second, zone) * self.per_second

    def of_dates(self, name: str, dates: Dates) -> Stamps:
        """Converts other `dates` to the ticks of these times. `name` is for errors."""
        if self.per_second is None:
            raise ValueError(
                f"'{name}' holds dates, but the times are numbers, so it cannot be told which lie "
                'in the future. Give both in one form'
            )
        dates = dates.in_zone(self.zone)
        if dates.is_zoned != self.is_zoned and (dates.seconds != NO_DATE).any():
            zoned, naive = (name, 'the times') if dates.is_zoned else ('the times', name)
            raise ValueError(mixed_zones(zoned, naive))
        return in_ticks(dates, self.per_second)


def later(times: np.ndarray, length: float) -> np.ndarray:
    """Returns `times + length`, rounded up. The result is strictly later, except for `ALWAYS`."""
    if times.dtype.kind == 'f':
        moved = np.maximum(times + length, np.nextafter(times, math.inf))
    else:
        moved = times + max(math.ceil(length), 1)
    return np.where(times > ALWAYS, moved, times)


def earlier(times: np.ndarray) -> np.ndarray:
    """Returns the times just before `times`, for a bound that must leave them out."""
    return -later(-times, 0)


def read_time_values(name: str, values: Any) -> Dates | Tensor:
    """Returns `values` as dates, or else as a vector of numbers. `name` is for errors."""
    try:
        dates = read_dates(values)
        return as_tensor(name, values).detach().cpu().reshape(-1) if dates is None else dates
    except TypeError as error:
        raise TypeError(f"{error} or dates. Convert strings with 'pandas.to_datetime'") from None
    except ValueError as error:
        raise ValueError(f"'{name}' cannot be read: {error}") from None


def check_complete(name: str, values: Dates | Tensor) -> None:
    """Raises if any of the times `values` is missing or infinite."""
    numbers = torch.from_numpy(values.seconds) if isinstance(values, Dates) else values
    is_missing = ~numbers.isfinite() if numbers.is_floating_point() else numbers == NO_DATE
    if is_missing.any():
        raise ValueError(
            f"'{name}' lacks {int(is_missing.sum()):,} times, first in row "
            f'{int(is_missing.nonzero()[0])}. Fill them in, or drop those rows'
        )


def mixed_zones(zoned: str, naive: str) -> str:
    """Returns the message for two attributes or columns of which only one has a time zone."""
    return (
        f'{zoned!r} has dates with a time zone, and {naive!r} dates without. Give all in one form, '
        "as with '.dt.tz_localize'"
    )


def in_ticks(dates: Dates, per_second: int) -> Stamps:
    """Converts `dates` to ticks, clipped to lie between `ALWAYS` and `NEVER`."""
    most = NEVER // per_second - 10**8
    ticks = dates.seconds.clip(-most, most) * per_second + dates.nanos // (10**9 // per_second)
    return Stamps(np.where(dates.seconds == NO_DATE, NEVER, ticks), dates.span * per_second)


def are_units_apart(one: float, other: float) -> bool:
    """Returns whether two times differ as seconds and milliseconds since 1970 do."""
    return max(one, other) > UNIX and max(one, other) > UNITS_APART * min(one, other) > 0


def lies_among(numbers: np.ndarray, times: np.ndarray, are_seconds: bool) -> bool:
    """Whether most of the distinct `numbers` are dates among `times`, in one of the usual units.

    Args:
        times: Seconds since 1970, or else numbers. Only large ones can count from 1970.
    """
    numbers, times = (values[:: len(values) // SAMPLE_TIMES + 1] for values in (numbers, times))
    numbers, times = (
        np.unique(numbers[numbers > 0]),
        times[times > (ALWAYS if are_seconds else UNIX)],
    )
    if len(numbers) == 0 or len(times) == 0:
        return False
    first, last = np.quantile(times, [0.01, 0.99])
    if not are_seconds:
        unit = 1000.0 ** max(math.ceil(math.log(last / (LAST_SECOND / 30), 1000)), 0)
        first, last = first / unit, last / unit
    # The range is widened, but stays narrow beside its distance from 0, as few quantities are.
    reach = min(max(last - first, MONTH), abs(last) / 10)
    bounds = np.array([max(first - reach, 0.8 * last), last + reach])
    days = bounds / SECONDS_PER_DAY
    ranges = [bounds * 1000**power for power in range(4)] + [days + day for day in DAYS_OF_1970]
    digits = [re.sub(r'\D', '', str(moment)) for moment in bounds.astype('M8[s]')]
    ranges += [np.array([float(text[:count]) for text in digits]) for count in (6, 8, 12, 14)]
    return any(np.mean((low <= numbers) & (numbers <= high)) > 0.5 for low, high in ranges)
