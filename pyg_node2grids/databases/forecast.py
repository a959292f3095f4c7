"""Defines `Forecast`, which checks a question about future events and gives it one normal form."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ..checks import check_choice
from ..features.tokens import as_text
from ..graph.dates import SECONDS_PER_DAY, Duration, check_duration, months, nanoseconds, readable

AGGREGATES = ('any', 'count', 'sum', 'mean', 'min', 'max')
DAY = SECONDS_PER_DAY * 10**9  # Durations are counted in nanoseconds.
STEPS_PER_HORIZON = 4  # By default, an entity is asked about this many times in each horizon.
ADD_COLUMN = (
    'For a comparison or a formula, add a column that holds its result, as in '
    "orders['is_large'] = orders['amount'] > 20, and name that"
)


@dataclass(frozen=True)
class Forecast:
    r"""A question about the future of each entity, as the :obj:`y` of :func:`from_tables`.

    It adds the table :obj:`'examples'`: each entity that has had an event, at each of many times
    :obj:`t`, with a label from its events in :obj:`[t, t + horizon)`. The graph comes split by
    time. Its :obj:`latest_mask` holds the examples at :obj:`at`, whose labels are still to come.

    Args:
        entities: The table whose rows are asked about.
        events: A table whose rows lead to those, over up to three links.
        horizon: How far a label looks ahead: a :obj:`timedelta`, a string such as :obj:`'30D'`,
            a number if the times are numbers, or months such as :obj:`'3M'` if they are monthly
            periods.
        aggregate: :obj:`'any'` gives the classes :obj:`'any'` and :obj:`'none'`. :obj:`'count'`,
            :obj:`'sum'`, :obj:`'mean'`, :obj:`'min'` and :obj:`'max'` give a value. The last three
            give no label without events.
        column: What the last four aggregate, named as in :obj:`where`. Missing values are skipped.
        link: The first column of the chain from an event to its entity, if there are several.
        where: For columns, the value or the list of values that an event must have to count.
            A name is sought in the events, and then in the tables that they are joined to.
            :obj:`'orders.status'` also names the table. A value that no row has is refused by
            :meth:`fit`.
        active: An entity is asked about only so long after an event, whatever :obj:`where` says.
        active_in: The table whose rows make an entity an example, and keep it :obj:`active`. With
            the orders, one can ask who will redeem a first coupon. With the entities' own table,
            each is asked about as soon as it exists. (default: the events)
        every: The step between the examples' times, which count back from :obj:`at`.
            (default: a quarter of the horizon, in whole days if that is a day or more)
        at: The time up to which the data is complete. (default: just after the last event, or the
            end of its day if events are dated by day)

    Example:
        >>> import pandas as pd
        >>> from pyg_node2grids import Forecast, from_tables
        >>> orders = pd.DataFrame({'user': ['ann', 'ann', 'bob'] * 10, 'day': range(0, 90, 3)})
        >>> data = from_tables({'users': None, 'orders': orders}, {'orders': {'user': 'users'}},
        ...                    y=Forecast('users', 'orders', 4), time={'orders': 'day'})
        >>> examples = data['examples']
        >>> examples.node_names[examples.latest_mask.numpy()].tolist()
        [('ann', 88), ('bob', 88)]
    """

    entities: str
    events: str
    horizon: Duration
    aggregate: str = 'any'
    column: Hashable | None = None
    _: KW_ONLY
    link: Hashable | None = None
    where: Mapping[Hashable, Any] | None = None
    active: Duration | None = None
    active_in: str | None = None
    every: Duration | None = None
    at: Any = None

    def __post_init__(self) -> None:
        check_choice('aggregate', self.aggregate, AGGREGATES)
        if (self.column is None) != (self.aggregate in ('any', 'count')):
            verb = 'needs a' if self.column is None else 'counts rows, and takes no'
            raise ValueError(f"'{self.aggregate}' {verb} 'column'")
        _check_where(self.where or {})
        if self.where is not None:  # An iterator would give its values only once.
            once = {name: [*v] for name, v in self.where.items() if isinstance(v, Iterator)}
            object.__setattr__(self, 'where', {**self.where, **once})
        self.durations()  # This refuses a duration that is invalid.

    def durations(self) -> dict[str, float | str]:
        """Returns 'horizon', 'every' and any 'active', in the form of `check_duration`."""
        durations: dict[str, float | str] = {}
        for name in ('horizon', 'active', 'every'):
            duration = check_duration(name, getattr(self, name))
            if duration in (0, '0.0s') or (duration is None and name == 'horizon'):
                raise ValueError(f"'{name}' must be positive (got {getattr(self, name)!r})")
            if duration is not None:
                durations[name] = duration
        durations.setdefault('every', _default_step(durations['horizon']))
        return durations

    def filters(self) -> dict[Hashable, list[Any]]:
        """Returns `where`, with a list of values for each column."""
        return {name: _as_list(values) for name, values in (self.where or {}).items()}

    def question(self) -> str:
        """Returns all arguments but `at` as a text, which is the same for equal questions.

        Saved models hold this text and compare it, so its form must not change.
        """
        names = ('entities', 'events', 'aggregate', 'column', 'link', 'active_in')
        parts = {name: getattr(self, name) for name in names}
        parts |= {name: readable(duration) for name, duration in sorted(self.durations().items())}
        filters = self.filters().items()
        where = sorted((str(name), sorted(set(map(as_text, values)))) for name, values in filters)
        parts['where'] = dict(where) or None
        return ', '.join(f'{name}={value}' for name, value in parts.items() if value is not None)


def _check_where(where: Any) -> None:
    """Refuses a `where` that is no dict of plain values or of lists of them."""
    values = where.values() if isinstance(where, Mapping) else None
    if values is None or any(
        callable(value) or isinstance(value, (Mapping, slice)) for value in values
    ):
        raise TypeError(
            f"'where' must be like {{'status': 'paid', 'kind': ['toys', 'games']}}. {ADD_COLUMN}"
        )


def _as_list(values: Any) -> list[Any]:
    is_single = isinstance(values, (str, bytes)) or not np.iterable(values)
    return [values] if is_single else list(values)


def _default_step(horizon: float | str) -> float | str:
    """Returns a quarter of `horizon`, rounded down to a whole number or whole days if it can be."""
    if count := months(horizon):
        return f'{max(count // STEPS_PER_HORIZON, 1)}M'
    if isinstance(horizon, str):
        step = max((nanoseconds(horizon) or 0) // STEPS_PER_HORIZON, 1)
        return check_duration('every', f'{step - step % DAY if step >= DAY else step}ns') or 0
    if horizon % 1 == 0:
        return float(max(horizon // STEPS_PER_HORIZON, 1))
    return horizon / STEPS_PER_HORIZON
