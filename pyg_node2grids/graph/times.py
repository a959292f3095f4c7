"""Reads when each node and edge appears, and when each example is asked about.

All times of a graph get one unit and one number type, so that they can be compared. Dates become
integer ticks: microseconds since 1970, or nanoseconds if some date needs them.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch_geometric.typing import EdgeType

from ..checks import as_tensor
from ..devices import CPU
from ..typing import Store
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
from .edges import connectivity_key
from .ids import aligned

if TYPE_CHECKING:
    from .graph import Graph

ALWAYS, NEVER = -(2**62), 2**62  # A row without times exists `ALWAYS`. A missing date is `NEVER`.
TIME_KEYS = ('time', 'edge_time')  # Either name reads both.
OTHER_TIME_KEYS = ('t', 'ts', 'timestamp', 'timestamps', 'node_time', 'edge_timestamp', 'times')
LAST_SECOND = 3e11  # The year 9999 is earlier.
UNIX = 1e8  # Larger numbers count some unit since 1970.
DAYS_OF_1970 = (0, 25_569, 2_440_587.5)  # 1970 starts on these days of Unix, Excel and astronomy.
SAMPLE_TIMES = 2**12
UNITS_APART = 100  # Times since 1970 that differ by this factor are in different units.
MONTH_SLACK = 4 * SECONDS_PER_DAY  # Any number of months lasts within this of its mean length.
ASKED = object()  # This key stands for `input_time` among the owners, and equals none of them.

Owner: TypeAlias = str | EdgeType | None  # The owner of times is a type of node or of edge.


class LacksExampleTimes(ValueError):
    """The error for a graph that has times, but none for the nodes to predict."""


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
        return _in_ticks(dates, self.per_second)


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


def time_keys(time_attr: Any) -> tuple[str, ...]:
    """Returns the names of the attributes that the setting `time_attr` reads."""
    return TIME_KEYS if time_attr in TIME_KEYS else (time_attr,)


def read_times(graph: 'Graph', time_attr: str) -> Times:
    """Reads and checks the times of all types of node and edge, and those of the examples."""
    flaws: list[str] = []
    given: dict[Any, list[Dates | Tensor]] = {}  # This has each owner's times in each graph.
    dated: list[tuple[Any, str, Dates]] = []  # These have a zone, or are known to have none.

    def read(owner: Any, key: str, stores: list[Store], sizes: list[int]) -> list[Dates | Tensor]:
        """Returns the attribute `key` of `owner` in each graph, and notes its flaws and zone."""
        name = f'{owner or "data"}.{key}'
        parts = []
        for store, size in zip(stores, sizes, strict=True):
            if key not in store and size > 0:
                raise ValueError(f'Only some of the graphs have times on {owner!r}')
            values = read_time_values(name, aligned(key, store.get(key, torch.arange(0)), store))
            if isinstance(values, Tensor):
                flaws.extend(_flaws_of_numbers(name, values))
                values = _without_padding(values, store, 'node_type' if owner else 'edge_type')
            check_complete(name, values)
            has_zone = isinstance(values, Dates) or (graph.unit == 'seconds' and key == 'time')
            if isinstance(values, Tensor) and graph.unit == 'seconds':
                values = _as_dates(name, values, store.get(f'{key}_detail'), store.get('time_zone'))
            count = len(values.seconds if isinstance(values, Dates) else values)
            if count != size and (key, count) != ('input_time', 1):
                where = owner or 'data'
                raise ValueError(f"'{key}' of {where!r} has {count} times, but needs {size}")
            if has_zone and size > 0 and isinstance(values, Dates):
                dated.append((owner, name, values))
            if count != size:  # A single `input_time` holds for all nodes.
                rows = np.zeros(size, np.int64)
                values = values.take(rows) if isinstance(values, Dates) else values[rows]
            parts.append(values)
        return parts

    for key in reversed(time_keys(time_attr)):  # Where a type has both keys, the first one wins.
        is_of_edges = _is_of_edges(graph, key, flaws)
        for name, nodes in graph.nodes.items():
            if any(key in store for store in nodes.stores) and not is_of_edges:
                given[name] = read(name, key, nodes.stores, nodes.sizes)
        for edge_type, stores in graph.links.items():
            if any(key in store for store in stores) and (edge_type or is_of_edges):
                sizes = [len(part.source) for part in graph.edges_in_each(edge_type)]
                given[edge_type] = read(edge_type, key, stores, sizes)
    if (target := graph.target).has('input_time'):
        given[ASKED] = read(graph.target_type, 'input_time', target.stores, target.sizes)
    if not given:
        raise ValueError(f"No node or edge has the times {time_attr!r}, which 'time_attr' names")
    dated.sort(key=lambda entry: entry[0] != graph.target_type)
    zone = next((dates.zone for *_, dates in dated if dates.is_zoned), None)
    names = {dates.in_zone(zone).is_zoned: name for _, name, dates in dated}
    if len(names) > 1:
        flaws.append(mixed_zones(names[True], names[False]))

    own, per_second = _in_one_form(graph, given, zone)
    if per_second is None:
        flaws.extend(_flaws_of_units(own))
    asked = own.pop(ASKED, None) or own.get(graph.target_type) or _inherited(graph, own)
    return Times(own, asked, per_second, zone, flaws)


def mixed_zones(zoned: str, naive: str) -> str:
    """Returns the message for two attributes or columns of which only one has a time zone."""
    return (
        f'{zoned!r} has dates with a time zone, and {naive!r} dates without. Give all in one form, '
        "as with '.dt.tz_localize'"
    )


def _flaws_of_numbers(name: str, values: Tensor) -> list[str]:
    """Returns a message if numeric times have been rounded, or spell dates such as 20240131."""
    if len(values) == 0:
        return []
    least, most = map(float, values.aminmax())
    if values.is_floating_point() and values.dtype != torch.double and most > 2**24:
        return [f"'{name}' is {values.dtype}, which rounds such times. Make it anew, as int64"]
    for digits, factor in (('%Y%m', 1), ('%Y%m%d', 100), ('%Y%m%d%H%M%S', 10**8)):
        if 190_001 * factor <= least <= most < 210_013 * factor:
            months = values.long() // factor % 100
            if ((months >= 1) & (months <= 12)).all():
                return [
                    f"'{name}' holds numbers such as {int(least)}, which seem to spell dates. "
                    f"Convert it, and any such column, with to_datetime(..., format='{digits}')"
                ]
    return []


def _without_padding(values: Tensor, store: Store, type_key: str) -> Tensor:
    """Returns `values` as int64 or float64, with `ALWAYS` for each type that has no times.

    `to_homogeneous()` pads all rows of such a type with -1 or NaN.
    """
    values = values.double() if values.is_floating_point() else values.long()
    types = store.get(type_key)
    if not isinstance(types, Tensor) or types.shape != values.shape:
        return values
    is_padded = (values == -1) | values.isnan()
    return values.masked_fill(~torch.isin(types.cpu(), types.cpu()[~is_padded]), ALWAYS)


def _as_dates(name: str, seconds: Tensor, detail: Tensor | None, zone: str | None) -> Dates:
    """Converts the seconds since 1970 that a graph of `from_tables` holds back to dates."""
    if len(seconds) > 0 and seconds.max() > LAST_SECOND:
        raise ValueError(
            f"'{name}' is too large for seconds since 1970, which the other times are. Pass dates"
        )
    return Dates.of_stored(seconds, detail, zone or 'UTC')


def _in_one_form(
    graph: 'Graph', given: dict[Any, Any], zone: str | None
) -> tuple[dict[Any, Stamps], int | None]:
    """Returns each owner's times, joined over the graphs, and the number of ticks in a second.

    Dates count microseconds unless some need nanoseconds, because those end in the year 2116.
    """
    all_parts = [part for parts in given.values() for part in parts]
    dates = [part for part in all_parts if isinstance(part, Dates)]
    numbers = [part for part in all_parts if isinstance(part, Tensor) and len(part) > 0]
    if dates and numbers:
        raise ValueError('Some times are dates and others numbers. Give all in one form')
    stamps = {}
    if not dates:
        dtype = torch.double if any(part.is_floating_point() for part in numbers) else torch.long
        for owner, parts in given.items():
            stamps[owner] = Stamps(torch.cat([part.to(dtype) for part in parts]).numpy())
        return stamps, None

    stores = [store for nodes in graph.nodes.values() for store in nodes.stores]
    nanos = [part.nanos for part in dates]
    nanos += [store['column_details'][..., 0] for store in stores if 'column_details' in store]
    per_second = 10**9 if any((values % 1000).any() for values in nanos) else 10**6
    for owner, parts in given.items():
        ticks = [
            _in_ticks(part.in_zone(zone), per_second) for part in parts if isinstance(part, Dates)
        ]
        fields = [np.concatenate(field) for field in zip(*ticks, strict=True)]
        stamps[owner] = Stamps(*fields) if ticks else Stamps(np.arange(0))
    return stamps, per_second


def _in_ticks(dates: Dates, per_second: int) -> Stamps:
    """Converts `dates` to ticks, clipped to lie between `ALWAYS` and `NEVER`."""
    most = NEVER // per_second - 10**8
    ticks = dates.seconds.clip(-most, most) * per_second + dates.nanos // (10**9 // per_second)
    return Stamps(np.where(dates.seconds == NO_DATE, NEVER, ticks), dates.span * per_second)


def _flaws_of_units(stamps: dict[Any, Stamps]) -> list[str]:
    """Returns a message if the numeric times of two owners seem to be in different units."""
    named = {'input_time' if owner is ASKED else owner: at for owner, (at, _) in stamps.items()}
    latest = {owner: float(at.max()) for owner, at in named.items() if at.max(initial=0) > 0}
    if not latest or not are_units_apart(min(latest.values()), max(latest.values())):
        return []
    reach = ', and '.join(f'{owner or "the edges"!r} {at:.3g}' for owner, at in latest.items())
    return [f'The times seem to be in different units: they reach, in {reach}. Give all in one']


def are_units_apart(one: float, other: float) -> bool:
    """Returns whether two times differ as seconds and milliseconds since 1970 do."""
    return max(one, other) > UNIX and max(one, other) > UNITS_APART * min(one, other) > 0


def _is_of_edges(graph: 'Graph', key: str, flaws: list[str]) -> bool:
    """Returns whether the attribute `key` of a `Data` holds the times of edges, not of nodes.

    A `Data` keeps both in one store, so the length of the attribute must tell, or else its name.
    """
    store = graph.stores(None)[0]
    if key not in store:
        return False
    count = len(store[key]) if np.ndim(store[key]) else 1
    num_nodes = graph.target.sizes[0]
    num_edges = len(graph.edges_in_each(None)[0].source) if connectivity_key(store) else 0
    if count not in (num_nodes, num_edges) and not graph.target.has_ids:
        raise ValueError(
            f"'{key}' has {count} times, but there are {num_nodes} nodes and {num_edges} edges"
        )
    is_named = 'edge' in key or 'node' in key or 'edge_time' in store
    if count == num_nodes == num_edges and not is_named:
        flaws.append(
            f"There are as many edges as nodes, so '{key}' may be of either. Name it 'edge_time', "
            "or name it 'node_time' and pass time_attr='node_time'"
        )
    return count == num_edges and (count != num_nodes or 'edge' in key)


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


def inherited_times(graph: 'Graph', own: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns `own`, and the times that other tables of `graph` take from their parents."""
    links = [link for link in graph.inheriting_links if link[0] not in own]
    edges = {link: np.stack(graph.stored_edges(link).to(CPU)[:2]) for link in links}
    return inherit(own, edges, {name: len(nodes) for name, nodes in graph.nodes.items()})


def inherit(
    own: Mapping[str, np.ndarray], edges: Mapping[EdgeType, Any], sizes: Mapping[str, int]
) -> dict[str, np.ndarray]:
    """Returns `own`, and for each row of another table the latest time that its links lead to.

    Args:
        edges: For each link that passes a time on, the `[2, E]` rows of children and of parents.
        sizes: The number of rows of each table.
    """
    times = dict(own)
    for _ in range(len(edges) + 1):  # Only links that form a cycle can need more passes.
        has_changed = False
        for (child, _, parent), (children, parents) in edges.items():
            if parent not in times:
                continue
            before = times.get(child, np.full(sizes[child], ALWAYS, times[parent].dtype))
            after = before.copy()
            np.maximum.at(after, children, times[parent][parents])
            has_changed |= child not in times or bool((after != before).any())
            times[child] = after
        if not has_changed:
            return times
    inner = {link: rows for link, rows in edges.items() if link[2] in times.keys() - own.keys()}
    return times | _along_chains({name: times[name] for name in times if name not in own}, inner)


def _along_chains(
    times: dict[str, np.ndarray], edges: Mapping[EdgeType, Any]
) -> dict[str, np.ndarray]:
    """Returns the latest of the `times` that each row reaches, over chains of any length.

    This is one search for shortest paths, from a source that is nearest to the latest rows.
    """
    from scipy.sparse import csgraph, csr_array

    *starts, size = accumulate(map(len, times.values()), initial=0)
    start = dict(zip(times, starts, strict=True))
    moments, ranks = np.unique(-np.concatenate([*times.values()]), return_inverse=True)
    arcs = [rows + np.array([[start[link[0]]], [start[link[2]]]]) for link, rows in edges.items()]
    children, parents = np.hstack([[np.arange(size), np.full(size, size)], *arcs]).astype(np.int32)
    weights = np.concatenate([ranks + 1.0, np.zeros(len(children) - size)])
    distances = csgraph.dijkstra(
        csr_array((weights, (parents, children)), (size + 1,) * 2), indices=size
    )
    latest = -moments[distances[:size].astype(int) - 1]
    return dict(zip(times, np.split(latest, starts[1:]), strict=True))


def _inherited(graph: 'Graph', own: dict[Any, Stamps]) -> Stamps:
    """Returns the times that the nodes to predict inherit, because they have none of their own."""
    times = inherited_times(graph, {name: stamps.at for name, stamps in own.items()})
    if graph.target_type not in times:
        where = 'data' if graph.node_type is None else f'data[{graph.node_type!r}]'
        raise LacksExampleTimes(
            'The graph has times, but the nodes to predict have none, so nothing tells what '
            f"they may read. Set '{where}.input_time' to one time, or to one for each node. To "
            'read the whole graph, its future too, pass time_attr=None'
        )
    return Stamps(times[graph.target_type])
