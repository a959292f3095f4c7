"""When each node and edge appears, and when each example is asked about."""

import datetime
import math
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.typing import EdgeType

from ..checks import as_tensor
from ..typing import Store
from .ids import aligned

if TYPE_CHECKING:
    from .graph import Graph

ALWAYS = -(2**62)  # The time of what has none.
TIME_KEYS = ('time', 'edge_time')  # Either name reads both.
Duration = float | datetime.timedelta | np.timedelta64 | str  # A file has seconds as '86400.0s'.


def holds_dates(values: Any) -> bool:
    if isinstance(values, Tensor):
        return False
    if getattr(getattr(values, 'dtype', None), 'kind', 'O') != 'O':
        return values.dtype.kind == 'M'
    items = np.asarray(values, dtype=object).reshape(-1)
    first = next((item for item in items if item is not None and item == item), None)
    return isinstance(first, (datetime.date, np.datetime64)) or hasattr(first, 'to_timestamp')


def seconds_of(days: np.ndarray) -> Tensor:
    return torch.from_numpy(np.round(days * SECONDS_PER_DAY, 6))


def as_times(name: str, values: Any) -> Tensor:
    """A vector of int64 or float64. Dates become seconds since 1970, in UTC."""
    if holds_dates(values):
        import pandas

        dates = pandas.Series(values if np.ndim(values) == 1 else np.reshape(values, -1))
        times = seconds_of(days_of(dates))
        if not times.frac().any():
            times = times.long()
    else:
        try:
            times = as_tensor(name, values).detach().cpu().reshape(-1)
        except TypeError as error:
            raise TypeError(
                f"{error} or dates. Convert strings with 'pandas.to_datetime'"
            ) from None
    times = times.double() if times.is_floating_point() else times.long()
    is_missing = ~times.isfinite() | (times <= ALWAYS)  # As an integer, NaT is the least int64.
    if is_missing.any():
        raise ValueError(
            f"'{name}' lacks {int(is_missing.sum()):,} times, first in row "
            f'{int(is_missing.nonzero()[0])}. Fill them in, or drop those rows'
        )
    return times


def check_duration(name: str, value: Any) -> float | str | None:
    """`None`, a positive number, or a positive `timedelta` in its storable form."""
    if isinstance(value, Tensor):
        value = value.item()
    elif isinstance(value, np.timedelta64):
        value = f'{float(value / np.timedelta64(1, "s"))}s'
    elif isinstance(value, datetime.timedelta):
        value = f'{value.total_seconds()}s'
    if value is None:
        return None
    length = math.nan
    if isinstance(value, str) and value.endswith('s') and value[:-1].replace('.', '', 1).isdigit():
        length = float(value[:-1])
    elif isinstance(value, Real) and not isinstance(value, bool):
        length = value = float(value)
    if not 0 < length < math.inf:
        raise ValueError(
            f"'{name}' must be a positive number in the units of the times, or a positive "
            f"'timedelta' (got {value!r})"
        )
    return value


def later(times: Tensor, length: float) -> Tensor:
    """`times + length`, rounded up so that it is never `times` itself."""
    if not times.is_floating_point():
        return times + math.ceil(length)
    return (times + length).maximum(times.nextafter(times.new_tensor(math.inf)))


SECONDS_PER_DAY = 86_400


def days_of(dates: Any) -> np.ndarray:
    """Since 1970, in UTC. Nanoseconds are avoided, as they end before the year 9999."""
    import pandas as pd

    if isinstance(dates.dtype, (np.dtype, pd.DatetimeTZDtype)) and dates.dtype.kind == 'M':
        moments = pd.to_datetime(dates, utc=True).dt.tz_localize(None).to_numpy('datetime64[us]')
        return (moments - np.datetime64(0, 'us')) / np.timedelta64(1, 'D')
    codes, found = pd.factorize(dates)
    starts = (v.to_timestamp() if isinstance(v, pd.Period) else pd.Timestamp(v) for v in found)
    return np.array([*(start.timestamp() for start in starts), np.nan])[codes] / SECONDS_PER_DAY


def time_keys_in(graph: 'Graph') -> list[str]:
    stores = [each.stores[0] for each in graph.nodes.values()] + [
        s[0] for s in graph.links.values()
    ]
    keys = {key for store in stores for key in store}
    return sorted(keys & {*TIME_KEYS, 'timestamp', 'timestamps', 'node_time', 'input_time'})


@dataclass(frozen=True)
class Times:
    """All times of a graph, in one number type.

    Attributes:
        nodes: `[N]` for each type of node that has times, its own or its parents'.
        edges: `[E]` for each type of edge that has times of its own.
        examples: `[N]`, the time at which each node of the target type is asked about.
        are_dates: Whether the times are known to be seconds since 1970.
    """

    nodes: dict[str, Tensor]
    edges: dict[EdgeType | None, Tensor]
    examples: Tensor
    are_dates: bool

    @property
    def owners(self) -> tuple[str | EdgeType | None, ...]:
        """The types of node and of edge that have times."""
        return *self.nodes, *self.edges

    def length(self, name: str, duration: float | str) -> float:
        """The result of `check_duration`, in the units of the times."""
        if not isinstance(duration, str):
            return duration
        if not self.are_dates:
            raise ValueError(
                f"'{name}' is a 'timedelta', but the times are numbers of an unknown unit. Pass a "
                'number in that unit'
            )
        return float(duration[:-1])


def read_times(graph: 'Graph', time_attr: str) -> Times:
    keys = TIME_KEYS if time_attr in TIME_KEYS else (time_attr,)
    kinds = set()  # For each attribute that is read, whether it holds dates.

    def read(owner: object, stores: list[Store], sizes: list[int], key: str) -> Tensor:
        found = []
        for store, size in zip(stores, sizes, strict=True):
            if key not in store:
                raise ValueError(f'Only some of the graphs have times on {owner!r}')
            kinds.add(graph.unit == 'seconds' or holds_dates(store[key]))
            times = as_times(f'{owner}.{key}', aligned(key, store[key], store))
            if len(times) != size and (key, len(times)) != ('input_time', 1):
                raise ValueError(f"'{key}' of {owner!r} has {len(times)} times, but needs {size}")
            found.append(times.expand(size))
        return found[0] if len(found) == 1 else torch.cat(found)

    nodes, edges = {}, {}
    for key in reversed(keys):  # The first name counts, where a type has both.
        for name, each in graph.nodes.items():
            if any(key in store for store in each.stores) and not _is_of_edges(graph, key):
                nodes[name] = read(name, each.stores, each.sizes, key)
        for edge_type, stores in graph.links.items():
            if any(key in store for store in stores) and (edge_type or _is_of_edges(graph, key)):
                sizes = [len(part.source) for part in graph.edges_in_each(edge_type)]
                edges[edge_type] = read(edge_type or 'data', stores, sizes, key)
    if graph.unit is not None:
        _inherit(graph, nodes)

    target = graph.target
    examples = nodes.get(graph.target_type)
    if target.has('input_time'):
        examples = read(graph.target_type, target.stores, target.sizes, 'input_time')
    if examples is None and not nodes and not edges:
        raise ValueError(f"No node or edge has the times {time_attr!r}, which 'time_attr' names")
    if examples is None:
        where = 'data' if target.name is None else f'data[{target.name!r}]'
        raise ValueError(
            'The graph has times, but the nodes to predict have none, so nothing tells what '
            f"they may read. Set '{where}.input_time' to one time, or to one for each node"
        )
    if len(kinds) > 1:
        raise ValueError('Some times are dates and others numbers. Give all in one form')
    if any(t.is_floating_point() for t in (*nodes.values(), *edges.values(), examples)):
        nodes = {key: t.double() for key, t in nodes.items()}
        edges = {key: t.double() for key, t in edges.items()}
        examples = examples.double()
    return Times(nodes, edges, examples, True in kinds)


def _is_of_edges(graph: 'Graph', key: str) -> bool:
    """A `Data` keeps the times of nodes and edges side by side, so their number must tell."""
    if key not in graph.stores(None)[0]:
        return False
    count = len(as_times(key, graph.stores(None)[0][key]))
    num_nodes, num_edges = graph.target.sizes[0], len(graph.edges_in_each(None)[0].source)
    if count not in (num_nodes, num_edges) and not graph.target.has_ids:
        raise ValueError(
            f"'{key}' has {count} times, but there are {num_nodes} nodes and {num_edges} edges"
        )
    return count == num_edges and (count != num_nodes or 'edge' in key)


def _inherit(graph: 'Graph', nodes: dict[str, Tensor]) -> None:
    """Gives each row of a table without times the latest time of its parents."""
    links = [
        (key[0], key[2], graph.stored_edges(key))
        for key in graph.links
        if key and key[0] not in nodes and (key[2], f'rev_{key[1]}', key[0]) in graph.links
    ]
    has_changed = True
    while has_changed:
        has_changed = False
        for child, parent, edges in links:
            if parent not in nodes:
                continue
            before = nodes.get(child, torch.full((len(graph.nodes[child]),), ALWAYS))
            dtype = torch.promote_types(before.dtype, nodes[parent].dtype)
            of_parents = nodes[parent][edges.target.cpu()].to(dtype)
            after = before.to(dtype).scatter_reduce(0, edges.source.cpu(), of_parents, 'amax')
            has_changed |= child not in nodes or bool((after != before).any())
            nodes[child] = after
