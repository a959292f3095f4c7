"""Decides how a graph is read: by the plain blocks, by typed ones, or by both."""

from typing import TYPE_CHECKING, NamedTuple

from ...checks import warn
from ...graph.graph import Graph
from ...graph.relations import readable
from ...graph.times import find_time_attr, time_keys_in

if TYPE_CHECKING:
    from ..state import Options


class Reading(NamedTuple):
    time_attr: str | None
    is_alone: bool  # With types of node or with times, the plain blocks cannot be made.
    attributes: tuple[str, ...]  # Of a `Data`: 'edge_attr', 'edge_type' and 'node_type'.
    is_typed: bool  # Whether there are typed blocks at all.


def how_to_read(graph: Graph, options: 'Options') -> Reading:
    time_attr = find_time_attr(graph, options.time_attr)
    is_alone = graph.node_type is not None or time_attr is not None
    if options.label_delay is not None and time_attr is None:
        raise ValueError("'label_delay' needs times: name their attribute with 'time_attr'")
    if is_alone and options.fusion is not None:
        raise TypeError(
            "The paper's grid has no types and no times, so it cannot read 'HeteroData' or "
            "'time_attr'. Use the preset 'default' or 'best', or a 'GridEncoder'"
        )
    if options.fusion is not None or graph.node_type is not None:
        return Reading(time_attr, is_alone, (), is_alone)

    wanted = {'edge_attr': options.use_edge_attr}
    wanted |= dict.fromkeys(('edge_type', 'node_type'), options.use_edge_type)
    attributes = tuple(key for key in wanted if wanted[key] and _tells_anything(graph, key))
    is_typed = is_alone or len(attributes) > 0 or options.flow == 'both'
    return Reading(time_attr, is_alone, attributes, is_typed)


def _tells_anything(graph: Graph, key: str) -> bool:
    return key in graph.parts[0] and graph.once(
        ('readable', key), lambda: readable(graph.parts, key)
    )


def warn_of_unused_times(graph: Graph, time_attr: str | None) -> None:
    if time_attr != 'auto' or find_time_attr(graph, time_attr) is not None:
        return
    if keys := time_keys_in(graph.wholes[0]):
        name = next((key for key in keys if key != 'input_time'), 'time')
        warn(
            f'The times in {keys} are not used, so each node reads the whole graph, its future '
            f'too. Pass time_attr={name!r} to prevent that, or time_attr=None if it is meant'
        )
