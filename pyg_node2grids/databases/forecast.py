"""`Forecast`: a question about each entity's next events, checked and in one normal form."""

from collections.abc import Hashable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ..checks import check_choice
from ..features.tokens import as_text
from ..graph.dates import SECONDS_PER_DAY, Duration, check_duration, nanoseconds

AGGREGATES = ('any', 'count', 'sum', 'mean', 'min', 'max')
DAY = SECONDS_PER_DAY * 10**9
STEPS_PER_HORIZON = 4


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
            or a number if the times are numbers.
        aggregate: :obj:`'any'` gives the classes :obj:`'any'` and :obj:`'none'`. :obj:`'count'`,
            :obj:`'sum'`, :obj:`'mean'`, :obj:`'min'` and :obj:`'max'` give a value. The last three
            give no label without events.
        column: What the last four aggregate, named as in :obj:`where`. Missing values are skipped.
        link: The first column of the chain from an event to its entity, if there are several.
        where: For columns, the value or the list of values that an event must have to count.
            A name is sought in the events, and then in the tables that they are joined to.
            :obj:`'orders.status'` also names the table.
        active: An entity is asked about only so long after an event, whatever :obj:`where` says.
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
    every: Duration | None = None
    at: Any = None

    def __post_init__(self) -> None:
        check_choice('aggregate', self.aggregate, AGGREGATES)
        if (self.column is None) != (self.aggregate in ('any', 'count')):
            verb = 'needs a' if self.column is None else 'counts rows, and takes no'
            raise ValueError(f"'{self.aggregate}' {verb} 'column'")
        if not isinstance(self.where or {}, Mapping) or any(
            callable(value) or isinstance(value, Mapping) for value in (self.where or {}).values()
        ):
            raise TypeError(
                "'where' must be like {'status': 'paid', 'category': ['toys', 'games']}"
            )
        self.durations()

    def durations(self) -> dict[str, float | str]:
        """Those that it has, as from `check_duration`."""
        found: dict[str, float | str] = {}
        for name in ('horizon', 'active', 'every'):
            duration = check_duration(name, getattr(self, name))
            if duration in (0, '0.0s') or (duration is None and name == 'horizon'):
                raise ValueError(f"'{name}' must be positive (got {getattr(self, name)!r})")
            found |= {} if duration is None else {name: duration}
        return found | {'every': found.get('every') or _usual_step(found['horizon'])}

    def filters(self) -> dict[Hashable, list[Any]]:
        """`where`, with a list for each column."""
        return {
            name: list(values)
            if np.iterable(values) and not isinstance(values, (str, bytes))
            else [values]
            for name, values in (self.where or {}).items()
        }

    def question(self) -> str:
        """All but `at`, in one text for equal questions. Models store it, so it must not change."""
        filters = sorted(
            (str(name), sorted({*map(as_text, v)})) for name, v in self.filters().items()
        )
        parts = {
            name: getattr(self, name)
            for name in ('entities', 'events', 'aggregate', 'column', 'link')
        }
        parts |= {name: _readable(duration) for name, duration in sorted(self.durations().items())}
        parts['where'] = dict(filters) or None
        return ', '.join(f'{name}={value}' for name, value in parts.items() if value is not None)


def _usual_step(horizon: float | str) -> float | str:
    if not isinstance(horizon, str):
        return (
            float(max(horizon // STEPS_PER_HORIZON, 1))
            if horizon % 1 == 0
            else horizon / STEPS_PER_HORIZON
        )
    step = max((nanoseconds(horizon) or 0) // STEPS_PER_HORIZON, 1)
    return check_duration('every', f'{step - step % DAY if step >= DAY else step}ns') or 0


def _readable(duration: float | str) -> str:
    nanos = nanoseconds(duration)
    return f'{nanos // DAY}D' if nanos is not None and nanos % DAY == 0 else str(duration)
