"""Reads and checks the attributes of a graph that hold times, and makes its `Times` of them."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..typing import Store
from .dates import Dates
from .edges import connectivity_key
from .ids import aligned
from .inheritance import inherited_times
from .times import (
    ALWAYS,
    LAST_SECOND,
    Stamps,
    Times,
    are_units_apart,
    check_complete,
    in_ticks,
    mixed_zones,
    read_time_values,
)

if TYPE_CHECKING:
    from .graph import Graph

TIME_KEYS = ('time', 'edge_time')  # Either name reads both.
OTHER_TIME_KEYS = ('t', 'ts', 'timestamp', 'timestamps', 'node_time', 'edge_timestamp', 'times')
ASKED = object()  # This key stands for `input_time` among the owners, and equals none of them.


class LacksExampleTimes(ValueError):
    """The error for a graph that has times, but none for the nodes to predict."""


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
            in_ticks(part.in_zone(zone), per_second) for part in parts if isinstance(part, Dates)
        ]
        fields = [np.concatenate(field) for field in zip(*ticks, strict=True)]
        stamps[owner] = Stamps(*fields) if ticks else Stamps(np.arange(0))
    return stamps, per_second


def _flaws_of_units(stamps: dict[Any, Stamps]) -> list[str]:
    """Returns a message if the numeric times of two owners seem to be in different units."""
    named = {'input_time' if owner is ASKED else owner: at for owner, (at, _) in stamps.items()}
    latest = {owner: float(at.max()) for owner, at in named.items() if at.max(initial=0) > 0}
    if not latest or not are_units_apart(min(latest.values()), max(latest.values())):
        return []
    reach = ', and '.join(f'{owner or "the edges"!r} {at:.3g}' for owner, at in latest.items())
    return [f'The times seem to be in different units: they reach, in {reach}. Give all in one']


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
