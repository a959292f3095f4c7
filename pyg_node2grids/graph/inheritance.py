"""Gives a row without a time of its own the latest time of the rows that it links to."""

from collections.abc import Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
from torch_geometric.typing import EdgeType

from ..devices import CPU
from .times import ALWAYS

if TYPE_CHECKING:
    from .graph import Graph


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
