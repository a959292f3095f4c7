"""When each node and edge appears, and when each example is asked about, as comparable ticks."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch_geometric.typing import EdgeType

from ..checks import as_tensor
from ..devices import CPU
from ..typing import Store
from .dates import NO_DATE, Dates, nanoseconds, read_dates
from .edges import connectivity_key
from .ids import aligned

if TYPE_CHECKING:
    from .graph import Graph

ALWAYS, NEVER = -(2**62), 2**62  # The time of what has none, and of a date that is missing.
TIME_KEYS = ('time', 'edge_time')  # Either name reads both.
OTHER_TIME_KEYS = ('t', 'ts', 'timestamp', 'timestamps', 'node_time', 'edge_timestamp', 'times')
LAST_SECOND = 3e11  # The year 9999 is earlier.
UNIX = 1e8  # Larger numbers count some unit since 1970.
UNITS_APART = 100

Owner: TypeAlias = str | EdgeType | None  # A type of node or of edge.


class LacksExampleTimes(ValueError):
    pass


class Stamps(NamedTuple):
    """The times of one attribute or column, as int64 ticks, or as the float64 that they were."""

    at: np.ndarray
    span: np.ndarray | None = None  # Of dates, as `Dates.span` but in ticks.


@dataclass(frozen=True)
class Times:
    """All times of a graph, in one number type.

    Attributes:
        own: Those of each type of node or edge that has any.
        asked: Those at which the nodes of the target type are asked about.
        per_second: The ticks in a second, if the times are dates.
        is_zoned: Whether those have a time zone.
        flaws: Why the times may mean something else than they are read as.
    """

    own: dict[Owner, Stamps]
    asked: Stamps
    per_second: int | None
    is_zoned: bool
    flaws: list[str]

    @property
    def examples(self) -> Tensor:
        return torch.from_numpy(self.asked.at)

    def check(self) -> None:
        if self.flaws:
            raise ValueError(self.flaws[0])

    def length(self, name: str, duration: float | str) -> float:
        """The result of `check_duration`, in ticks."""
        if duration in (0, '0.0s'):
            return 0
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

    def of_dates(self, dates: Dates) -> Stamps:
        assert self.per_second is not None
        return _in_ticks(dates, self.per_second)


def later(times: np.ndarray, length: float) -> np.ndarray:
    """`times + length`, rounded up. It is never `times` itself, unless that is `ALWAYS`."""
    if times.dtype.kind == 'f':
        moved = np.maximum(times + length, np.nextafter(times, math.inf))
    else:
        moved = times + max(math.ceil(length), 1)
    return np.where(times > ALWAYS, moved, times)


def earlier(times: np.ndarray) -> np.ndarray:
    """Returns the times just before `times`, for a bound that must leave them out."""
    return -later(-times, 0)


def read_time_values(name: str, values: Any) -> Dates | Tensor:
    """Dates, or else a vector of numbers."""
    try:
        dates = read_dates(values)
        return as_tensor(name, values).detach().cpu().reshape(-1) if dates is None else dates
    except TypeError as error:
        raise TypeError(f"{error} or dates. Convert strings with 'pandas.to_datetime'") from None
    except ValueError as error:
        raise ValueError(f"'{name}' cannot be read: {error}") from None


def check_complete(name: str, values: Dates | Tensor) -> None:
    numbers = torch.from_numpy(values.seconds) if isinstance(values, Dates) else values
    is_missing = ~numbers.isfinite() if numbers.is_floating_point() else numbers == NO_DATE
    if is_missing.any():
        raise ValueError(
            f"'{name}' lacks {int(is_missing.sum()):,} times, first in row "
            f'{int(is_missing.nonzero()[0])}. Fill them in, or drop those rows'
        )


def read_times(graph: 'Graph', time_attr: str) -> Times:
    flaws: list[str] = []
    given: dict[Any, list[Dates | Tensor]] = {}  # For each owner, those in each graph.
    zones: dict[bool, str] = {}

    def read(owner: Any, key: str, stores: list[Store], sizes: list[int]) -> list[Dates | Tensor]:
        found, name = [], f'{owner or "data"}.{key}'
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
                values = _as_dates(name, values, store.get(f'{key}_detail'))
            count = len(values.seconds if isinstance(values, Dates) else values)
            if count != size and (key, count) != ('input_time', 1):
                raise ValueError(
                    f"'{key}' of {owner or 'data'!r} has {count} times, but needs {size}"
                )
            if has_zone and size > 0 and isinstance(values, Dates):
                zones[values.is_zoned] = name
            if count != size:
                rows = np.zeros(size, np.int64)
                values = values.take(rows) if isinstance(values, Dates) else values[rows]
            found.append(values)
        return found

    for key in reversed(TIME_KEYS if time_attr in TIME_KEYS else (time_attr,)):
        is_of_edges = _is_of_edges(graph, key, flaws)
        for name, each in graph.nodes.items():  # The first name counts, where a type has both.
            if any(key in store for store in each.stores) and not is_of_edges:
                given[name] = read(name, key, each.stores, each.sizes)
        for edge_type, stores in graph.links.items():
            if any(key in store for store in stores) and (edge_type or is_of_edges):
                sizes = [len(part.source) for part in graph.edges_in_each(edge_type)]
                given[edge_type] = read(edge_type, key, stores, sizes)
    if not given and not graph.target.has('input_time'):
        raise ValueError(f"No node or edge has the times {time_attr!r}, which 'time_attr' names")
    if graph.target.has('input_time'):
        given[...] = read(graph.target_type, 'input_time', graph.target.stores, graph.target.sizes)
    if len(zones) > 1:
        flaws.append(mixed_zones(zones[True], zones[False]))

    own, per_second = _in_one_form(graph, given, flaws)
    asked = own.pop(..., own.get(graph.target_type)) or _inherited(graph, own)
    return Times(own, asked, per_second, True in zones, flaws)


def mixed_zones(zoned: str, naive: str) -> str:
    return (
        f'{zoned!r} has dates with a time zone, and {naive!r} dates without. Give all in one form, '
        "as with '.dt.tz_localize'"
    )


def _flaws_of_numbers(name: str, values: Tensor) -> list[str]:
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
    """`to_homogeneous()` gives -1 or NaN to all rows of a type that has no times."""
    values = values.double() if values.is_floating_point() else values.long()
    types = store.get(type_key)
    if not isinstance(types, Tensor) or types.shape != values.shape:
        return values
    is_padded = (values == -1) | values.isnan()
    return values.masked_fill(~torch.isin(types.cpu(), types.cpu()[~is_padded]), ALWAYS)


def _as_dates(name: str, seconds: Tensor, detail: Tensor | None) -> Dates:
    if len(seconds) > 0 and seconds.max() > LAST_SECOND:
        raise ValueError(
            f"'{name}' is too large for seconds since 1970, which the other times are. Pass dates"
        )
    return Dates.of_stored(seconds, detail)


def _in_one_form(
    graph: 'Graph', given: dict[Any, list[Any]], flaws: list[str]
) -> tuple[dict[Any, Stamps], int | None]:
    """Dates count microseconds, unless some need nanoseconds, which end in the year 2116."""
    parts = [
        part for each in given.values() for part in each if isinstance(part, Dates) or len(part)
    ]
    are_dates = {isinstance(part, Dates) for part in parts}
    if len(are_dates) > 1:
        raise ValueError('Some times are dates and others numbers. Give all in one form')
    if True not in are_dates:
        dtype = torch.double if any(part.is_floating_point() for part in parts) else torch.long
        joined = {
            key: torch.cat([t.to(dtype) for t in each]).numpy() for key, each in given.items()
        }
        flaws.extend(_flaws_of_units(joined))
        return {key: Stamps(values) for key, values in joined.items()}, None

    stores = [store for each in graph.nodes.values() for store in each.stores]
    nanos = [part.nanos for part in parts]
    nanos += [store['column_details'][..., 0] for store in stores if 'column_details' in store]
    per_second = 10**9 if any((each % 1000).any() for each in nanos) else 10**6
    found = {}
    for key, each in given.items():
        ticks = [_in_ticks(part, per_second) for part in each if isinstance(part, Dates)]
        found[key] = (
            Stamps(*map(np.concatenate, zip(*ticks, strict=True)))
            if ticks
            else Stamps(np.arange(0))
        )
    return found, per_second


def _in_ticks(dates: Dates, per_second: int) -> Stamps:
    most = NEVER // per_second - 10**8
    ticks = dates.seconds.clip(-most, most) * per_second + dates.nanos // (10**9 // per_second)
    return Stamps(np.where(dates.seconds == NO_DATE, NEVER, ticks), dates.span * per_second)


def _flaws_of_units(numbers: dict[Any, np.ndarray]) -> list[str]:
    sizes = {'input_time' if k is ... else k: float(t.max()) for k, t in numbers.items() if len(t)}
    sizes = {key: size for key, size in sizes.items() if size > 0}
    if not sizes or not are_units_apart(min(sizes.values()), max(sizes.values())):
        return []
    found = ', and '.join(f'{key or "the edges"!r} {size:.3g}' for key, size in sizes.items())
    return [f'The times seem to be in different units: they reach, in {found}. Give all in one']


def are_units_apart(one: float, other: float) -> bool:
    """As seconds and milliseconds since 1970 are."""
    return max(one, other) > UNIX and max(one, other) > UNITS_APART * min(one, other) > 0


def _is_of_edges(graph: 'Graph', key: str, flaws: list[str]) -> bool:
    """A `Data` keeps the times of nodes and edges side by side, so their number must tell."""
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


def inherited_times(graph: 'Graph', own: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Adds the tables without times that link to others: a row has the latest of its parents'."""
    found = dict(own)
    links = [
        (key, graph.stored_edges(key).to(CPU)) for key in graph.declared_links if key[0] not in own
    ]
    has_changed = True
    while has_changed:
        has_changed = False
        for (child, _, parent), edges in links:
            if parent not in found:
                continue
            before = found.get(child, np.full(len(graph.nodes[child]), ALWAYS, found[parent].dtype))
            after = before.copy()
            np.maximum.at(after, edges.source.numpy(), found[parent][edges.target.numpy()])
            has_changed |= child not in found or bool((after != before).any())
            found[child] = after
    return found


def _inherited(graph: 'Graph', own: dict[Any, Stamps]) -> Stamps:
    """The times of examples that have none of their own."""
    found = inherited_times(graph, {name: stamps.at for name, stamps in own.items()})
    if graph.target_type not in found:
        where = 'data' if graph.node_type is None else f'data[{graph.node_type!r}]'
        raise LacksExampleTimes(
            'The graph has times, but the nodes to predict have none, so nothing tells what '
            f"they may read. Set '{where}.input_time' to one time, or to one for each node. To "
            'read the whole graph, its future too, pass time_attr=None'
        )
    return Stamps(found[graph.target_type])
