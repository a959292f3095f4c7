"""When each node and edge appears, and when each example is asked about."""

import datetime
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.typing import EdgeType

from ..checks import as_tensor
from .edges import connectivity, read_connectivity
from .graph import Graph
from .ids import aligned
from .stores import (
    NODE,
    AnyGraph,
    Store,
    count_nodes,
    edge_store,
    is_of_tables,
    node_store,
    typed_edges,
)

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


def storable_duration(value: Any) -> Any:
    """A `timedelta` as a string of seconds. Anything else stays as it is."""
    if isinstance(value, np.timedelta64):
        return f'{float(value / np.timedelta64(1, "s"))}s'
    if isinstance(value, datetime.timedelta):
        return f'{value.total_seconds()}s'
    return value


def check_duration(name: str, value: Any) -> float | str | None:
    """`None`, a positive number, or a positive `timedelta` in its storable form."""
    value = storable_duration(value.item() if isinstance(value, Tensor) else value)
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


def find_time_attr(graph: Graph, time_attr: str | None) -> str | None:
    """What `'auto'` means: the times of `from_tables`, and no others."""
    if time_attr != 'auto':
        return time_attr
    data = graph.wholes[0]
    return 'time' if is_of_tables(data) and time_keys_in(data) else None


def times_of(graph: Graph, time_attr: str) -> 'Times':
    return graph.once(('times', time_attr), lambda: Times(graph, time_attr), is_shared=False)


def time_keys_in(data: AnyGraph) -> list[str]:
    keys = {key for store in data.stores for key in store}
    return sorted(keys & {*TIME_KEYS, 'timestamp', 'timestamps', 'node_time', 'input_time'})


class Times:
    """All times of a graph, in one number type.

    Attributes:
        nodes: `[N]` for each type of node that has times, its own or its parents'.
        edges: `[E]` for each type of edge that has times of its own. That of a `Data` is `None`.
        are_dates: Whether the times are known to be seconds since 1970.
    """

    def __init__(self, graph: Graph, time_attr: str) -> None:
        self._node_type = graph.node_type
        self._keys = TIME_KEYS if time_attr in TIME_KEYS else (time_attr,)
        self._target = graph.node_type or NODE
        self._kinds: set[bool] = set()  # For each attribute that is read, whether it holds dates.

        found = [self._of_part(*pair) for pair in zip(graph.wholes, graph.sizes, strict=True)]
        self.nodes: dict[str, Tensor] = _joined([nodes for nodes, _ in found])
        self.edges: dict[EdgeType | None, Tensor] = _joined([edges for _, edges in found])
        self._inputs = self._input_times(graph)
        if not self.nodes and not self.edges and self._inputs is None:
            raise ValueError(
                f"No node or edge has the times {time_attr!r}, which 'time_attr' names"
            )
        if len(self._kinds) > 1:
            raise ValueError('Some times are dates and others numbers. Give all in one form')
        self.are_dates = True in self._kinds

        self.dtype = torch.long
        every = [*self.nodes.values(), *self.edges.values(), self._inputs]
        if any(t is not None and t.is_floating_point() for t in every):
            self.dtype = torch.double
        self.nodes = {key: t.to(self.dtype) for key, t in self.nodes.items()}
        self.edges = {key: t.to(self.dtype) for key, t in self.edges.items()}

    @property
    def examples(self) -> Tensor:
        """`[N]`: the time at which each node of the target type is asked about."""
        if self._inputs is not None:
            return self._inputs.to(self.dtype)
        if self._target not in self.nodes:
            where = 'data' if self._node_type is None else f'data[{self._target!r}]'
            raise ValueError(
                'The graph has times, but the nodes to predict have none, so nothing tells what '
                f"they may read. Set '{where}.input_time' to one time, or to one for each node"
            )
        return self.nodes[self._target]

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

    def _read(self, data: AnyGraph, name: str, values: Any) -> Tensor:
        are_seconds = is_of_tables(data) and data.linked_tables == 'seconds'
        self._kinds.add(are_seconds or holds_dates(values))
        return as_times(name, values)

    def _of_part(self, data: AnyGraph, size: int) -> tuple[dict[Any, Tensor], dict[Any, Tensor]]:
        if isinstance(data, Data):
            return self._of_plain(data, size)
        nodes, edges = {}, {}
        for name in data.node_types:
            count = count_nodes(data, name)
            if (times := self._of_store(data, node_store(data, name), name, count)) is not None:
                nodes[name] = times
        for key in data.edge_types:
            count = len(typed_edges(data, key).source)
            if (times := self._of_store(data, edge_store(data, key), key, count)) is not None:
                edges[key] = times
        if is_of_tables(data):
            _inherit(data, nodes)
        return nodes, edges

    def _of_store(self, data: AnyGraph, store: Store, owner: object, count: int) -> Tensor | None:
        key = next((key for key in self._keys if key in store), None)
        if key is None:
            return None
        times = self._read(data, f'{owner}.{key}', store[key])
        if len(times) != count:
            raise ValueError(f"'{key}' of {owner!r} has {len(times)} times, but needs {count}")
        return times

    def _of_plain(self, data: Data, size: int) -> tuple[dict[Any, Tensor], dict[Any, Tensor]]:
        num_edges = len(read_connectivity(connectivity(data))[0])
        nodes = {}
        edges: dict[None, Tensor] = {}
        for key in (key for key in self._keys if key in data):
            times = self._read(data, key, aligned(key, data[key], data))
            if len(times) == size and not ('edge' in key and size == num_edges):
                nodes[NODE] = times
            elif len(times) == num_edges:
                edges[None] = times
            else:
                raise ValueError(
                    f"'{key}' has {len(times)} times, but there are {size} nodes and "
                    f'{num_edges} edges'
                )
        return nodes, edges

    def _input_times(self, graph: Graph) -> Tensor | None:
        if not graph.has('input_time'):
            return None
        found = []
        for data, part, size in zip(graph.wholes, graph.parts, graph.sizes, strict=True):
            times = self._read(data, 'input_time', aligned('input_time', part.input_time, part))
            if len(times) not in (1, size):
                raise ValueError(
                    f"'input_time' must be one time, or one for each of {size} nodes "
                    f'(got {len(times)})'
                )
            found.append(times.expand(size))
        return _cat(found)


def _cat(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _joined(parts: list[dict[Any, Tensor]]) -> dict[Any, Tensor]:
    for part in parts:
        if differing := set(part) ^ set(parts[0]):
            raise ValueError(f'Only some of the graphs have times on {list(differing)}')
    return {key: _cat([part[key] for part in parts]) for key in parts[0]}


def _inherit(data: AnyGraph, nodes: dict[str, Tensor]) -> None:
    """Gives each row of a table without times the latest time of its parents."""
    links = [
        (key[0], key[2], typed_edges(data, key))
        for key in data.edge_types
        if key[0] not in nodes and (key[2], f'rev_{key[1]}', key[0]) in data.edge_types
    ]
    has_changed = True
    while has_changed:
        has_changed = False
        for child, parent, edges in links:
            if parent not in nodes:
                continue
            before = nodes.get(child, torch.full((count_nodes(data, child),), ALWAYS))
            dtype = torch.promote_types(before.dtype, nodes[parent].dtype)
            of_parents = nodes[parent][edges.target.cpu()].to(dtype)
            after = before.to(dtype).scatter_reduce(0, edges.source.cpu(), of_parents, 'amax')
            has_changed |= child not in nodes or bool((after != before).any())
            nodes[child] = after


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
