"""Sees a graph as a database: which tables it has, and how the rows of one link to another.

Each type of node is a table. A type of edge that gives a node one parent is a link. Any other is a
table of its own, with two links.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch_geometric.typing import EdgeType

from ...encoding.request import Request
from ...files import stored_as
from ...graph import Graph
from ...graph.relations import MAX_EDGE_TYPES, PAIR_KEYS, attribute, share_mirrored


@stored_as('link')
@dataclass(frozen=True)
class Link:
    """A link leads from each row of a table to one row of `parent`, along the edges of `store`.

    Attributes:
        end: The row of `edge_index` that holds the parent.
        is_read: Whether the parent reads the rows that link to it.
    """

    parent: str
    store: EdgeType | None
    end: int
    is_read: bool = True


@stored_as('edge_table')
@dataclass(frozen=True)
class EdgeTable:
    """An edge table has a row for each edge of `store`.

    Attributes:
        keys: The attributes of the edges that are its columns.
        edge_types: On a `Data`, the values of `edge_type` that it takes. Without any, it takes all.
        leaves: Whether it takes all values but those of `edge_types` instead.
    """

    store: EdgeType | None
    keys: tuple[str, ...]
    edge_types: tuple[int, ...] = ()
    leaves: bool = False

    @property
    def attributes(self) -> tuple[str, ...]:
        """Returns all attributes of the edges that the table reads."""
        return (*self.keys, 'edge_type') if self.edge_types else self.keys


Links = dict[str, dict[str, Link]]  # Each table has its links by their names.


def find_layout(request: Request, until: float) -> tuple[Links, dict[str, EdgeTable]]:
    """Returns the links of each table of the request's graph, and the tables that hold edges.

    Tables and links are sorted by name, so that the order of the user's tables does not matter.

    Args:
        until: The time of the last training example.
    """
    graph, settings = request.graph, request.settings
    assert graph.times is not None
    timed = graph.times.own  # These types of node and of edge have times.
    links: Links = {name: {} for name in graph.nodes}
    edge_tables = {}
    wanted = PAIR_KEYS if settings.use_edge_attr else PAIR_KEYS[1:]
    for store in _distinct_stores(graph, timed):
        keys = tuple(key for key in wanted if any(key in given for given in graph.stores(store)))
        ends = graph.ends(store)
        is_bare = not keys and store not in timed
        if store is not None and is_bare and (end := _parent_end(graph, store)) is not None:
            child, parent = ends[1 - end], ends[end]
            name = store[1] if end == 1 else f'reverse of {store[1]}'
            name = f'{name} {parent}' if name in links[child] else name
            links[child][name] = Link(parent, store, end)
            continue

        if store is None:
            is_read = [settings.flow != 'source_to_target', settings.flow != 'target_to_source']
        else:  # If each edge is stored both ways, its source would only read it a second time.
            is_read = [share_mirrored(graph, store, store) != 1, True]
        names = ('source', 'target') if ends[0] == ends[1] else ends
        for name, table in _edge_tables(request, EdgeTable(store, keys), until).items():
            name = ' '.join(store) if store and name in links else name
            edge_tables[name] = table
            links[name] = {names[end]: Link(ends[end], store, end, is_read[end]) for end in (0, 1)}
    return {name: dict(sorted(links[name].items())) for name in sorted(links)}, edge_tables


def _distinct_stores(graph: Graph, timed: dict) -> list[EdgeType | None]:
    """Returns the types of edge, without those that only repeat another in reverse.

    Of a type and its reverse, the one that has the times or the features stays.
    """
    if None in graph.links:
        return [None]

    def preference(key: EdgeType) -> tuple[bool, bool, bool, EdgeType]:
        has_features = any(name in graph.stores(key)[0] for name in PAIR_KEYS)
        return key not in timed, not has_features, key[1].startswith('rev_'), key

    # The reverses of the links of `from_tables` are known by name, and need no comparison.
    declared = graph.declared_links
    declared_names = {(frozenset(key[::2]), key[1]) for key in declared}
    distinct: list[EdgeType] = []
    for key in sorted(filter(None, graph.links), key=preference):
        name = key[1].removeprefix('rev_').removeprefix('rev_')  # `ToUndirected` adds a second.
        if key in declared:
            distinct.append(key)
        elif (frozenset(key[::2]), name) not in declared_names:
            shares = {other: share_mirrored(graph, other, key) for other in distinct}
            near = [other for other, share in shares.items() if 0.5 < share < 1 and other in timed]
            if near and key not in timed:
                raise ValueError(
                    f'{key} has most edges of {near[0]} in reverse, but no times, so it would '
                    'show their future. Delete it, as each type of edge is read both ways, or '
                    'give it times'
                )
            if 1 not in shares.values():
                distinct.append(key)
    return [*distinct]


def _parent_end(graph: Graph, store: EdgeType) -> int | None:
    """Returns the row of `edge_index` that holds parents, if each child has one at most."""
    edges = graph.stored_edges(store)
    for end, children in ((1, edges.source), (0, edges.target)):
        if children.bincount(minlength=1).max() <= 1:
            return end
    return None


def _edge_tables(request: Request, whole: EdgeTable, until: float) -> dict[str, EdgeTable]:
    """Returns the `whole` table by its name, or on a `Data` with an `edge_type` its parts.

    Each of the values that are commonest `until` then gets a table, and one holds all the others.
    """
    graph = request.graph
    assert graph.times is not None
    if whole.store is not None or 'edge_type' not in request.settings.attributes_of(graph):
        return {'edges' if whole.store is None else whole.store[1]: whole}
    edges = graph.stored_edges(None)
    stamps = graph.times.own
    is_early = stamps[None].at <= until if None in stamps else np.ones(len(edges.source), bool)
    if graph.target_type in stamps:  # An edge is no earlier than its ends.
        for ends in (edges.source, edges.target):
            is_early &= stamps[graph.target_type].at[ends.cpu().numpy()] <= until
    early_types = attribute(graph, 'edge_type')[torch.from_numpy(is_early)]
    values, counts = early_types.unique(return_counts=True)
    by_count = values[counts.argsort(descending=True, stable=True)]
    common = by_count[: MAX_EDGE_TYPES - 1].tolist()
    tables = {f'edges of type {value}': EdgeTable(None, whole.keys, (value,)) for value in common}
    return tables | {'other edges': EdgeTable(None, whole.keys, tuple(common), leaves=True)}
