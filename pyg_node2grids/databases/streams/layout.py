"""Sees a graph as a database: which tables it has, and how the rows of one link to another.

Each type of node is a table. A type of edge that gives a node one parent is a link. Any other is a
table of its own, with two links.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch_geometric.typing import EdgeType

from ...encoding.request import EncoderSettings
from ...files import stored_as
from ...graph import Graph
from ...graph.relations import MAX_EDGE_TYPES, PAIR_KEYS, attribute, share_mirrored


@stored_as('link')
@dataclass(frozen=True)
class Link:
    """From the rows of a table to those of `parent`, along the edges of `store`.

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
    """The edges of `store` as rows.

    Attributes:
        keys: The attributes that are its columns.
        edge_types: On a `Data`, the values of `edge_type` that it takes, or else that it `leaves`.
    """

    store: EdgeType | None
    keys: tuple[str, ...]
    edge_types: tuple[int, ...] = ()
    leaves: bool = False


Links = dict[str, dict[str, Link]]  # For each table, by their names.


def find_layout(
    graph: Graph, settings: EncoderSettings, until: float
) -> tuple[Links, dict[str, EdgeTable]]:
    """Links are sorted by name, so that the order of the user's tables is no matter."""
    assert graph.times is not None
    links: Links = {name: {} for name in graph.nodes}
    edge_tables = {}
    for store in _distinct_stores(graph):
        wanted = PAIR_KEYS if settings.use_edge_attr else PAIR_KEYS[1:]
        keys = tuple(key for key in wanted if any(key in each for each in graph.stores(store)))
        ends = graph.ends(store)
        is_bare = store is not None and not keys and store not in graph.times.own
        if store is not None and is_bare and (end := _parents_end(graph, store)) is not None:
            name = store[1] if end == 1 else f'reverse of {store[1]}'
            name = f'{name} {ends[end]}' if name in links[ends[1 - end]] else name
            links[ends[1 - end]][name] = Link(ends[end], store, end)
            continue

        is_read = [not (store and share_mirrored(graph, store, store) == 1), True]
        if store is None:
            is_read = [settings.flow != 'source_to_target', settings.flow != 'target_to_source']
        names = ('source', 'target') if ends[0] == ends[1] else ends
        for name, table in _edge_tables(graph, EdgeTable(store, keys), settings, until).items():
            name = ' '.join(store) if store and name in links else name
            edge_tables[name] = table
            links[name] = {names[end]: Link(ends[end], store, end, is_read[end]) for end in (0, 1)}
    return {name: dict(sorted(links[name].items())) for name in sorted(links)}, edge_tables


def _distinct_stores(graph: Graph) -> list[EdgeType | None]:
    """Of a type of edge and its reverse, the one that has the times or the features."""
    assert graph.times is not None
    own = graph.times.own
    if None in graph.links:
        return [None]

    def preference(key: EdgeType) -> tuple[bool, bool, bool, EdgeType]:
        has_features = any(name in graph.stores(key)[0] for name in PAIR_KEYS)
        return key not in own, not has_features, key[1].startswith('rev_'), key

    declared = graph.declared_links
    made_from = {(frozenset(key[::2]), key[1]) for key in declared}
    found: list[EdgeType] = []
    for key in sorted(filter(None, graph.links), key=preference):
        name = key[1].removeprefix('rev_').removeprefix('rev_')
        if key not in declared and (frozenset(key[::2]), name) in made_from:
            continue
        shares = (
            {} if key in declared else {other: share_mirrored(graph, other, key) for other in found}
        )
        near = [other for other, share in shares.items() if 0.5 < share < 1 and other in own]
        if near and key not in own:
            raise ValueError(
                f'{key} has most edges of {near[0]} in reverse, but no times, so it would show '
                'their future. Delete it, as each type of edge is read both ways, or give it times'
            )
        if 1 not in shares.values():
            found.append(key)
    return [*found]


def _parents_end(graph: Graph, store: EdgeType) -> int | None:
    """The end of which each node at the other has one at most, if there is such an end."""
    edges = graph.stored_edges(store)
    for end, children in ((1, edges.source), (0, edges.target)):
        if children.bincount(minlength=1).max() <= 1:
            return end
    return None


def _edge_tables(
    graph: Graph, whole: EdgeTable, settings: EncoderSettings, until: float
) -> dict[str, EdgeTable]:
    """On a `Data`, one for each of the commonest values of `edge_type` until then."""
    assert graph.times is not None
    if whole.store is not None or 'edge_type' not in settings.attributes_of(graph):
        return {'edges' if whole.store is None else whole.store[1]: whole}
    edges, own = graph.stored_edges(None), graph.times.own
    is_early = own[None].at <= until if None in own else np.ones(len(edges.source), bool)
    for ends in (edges.source, edges.target) if graph.target_type in own else ():
        is_early &= own[graph.target_type].at[ends.cpu().numpy()] <= until
    values, counts = attribute(graph, 'edge_type')[torch.from_numpy(is_early)].unique(
        return_counts=True
    )
    common = values[counts.argsort(descending=True, stable=True)][: MAX_EDGE_TYPES - 1].tolist()
    found = {f'edges of type {value}': EdgeTable(None, whole.keys, (value,)) for value in common}
    return found | {'other edges': EdgeTable(None, whole.keys, tuple(common), leaves=True)}
