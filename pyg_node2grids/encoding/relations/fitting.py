"""What `Relations` learns of a graph: its relations, and how each type's features are read."""

from dataclasses import replace

import torch
from torch_geometric.typing import EdgeType

from ...checks import naming
from ...features import Columns, Schema
from ...features.narrow import fit_columns
from ...graph import Graph, Relation
from ...graph.relations import attribute, edge_features, relations_of
from ..request import EncoderSettings, Request
from .hops import sorted_links
from .identities import MAX_CATEGORIES, Identities, categories, structural_vectors

EDGE_KEYS: tuple[str, ...] = ('edge_attr',)  # The attributes that are the features of an edge.


def find_relations(graph: Graph, settings: EncoderSettings) -> tuple[Relation, ...]:
    """Returns the graph's relations, each with the most links that a node has along it."""
    found = []
    use_edge_type = 'edge_type' in settings.attributes_of(graph)
    for relation in relations_of(graph, settings.flow, use_edge_type):
        links = sorted_links(graph, relation, _has_features(graph, settings, relation.store)).links
        found.append(replace(relation, most_links=int(links.target.bincount(minlength=1).max())))
    return tuple(found)


def _has_features(graph: Graph, settings: EncoderSettings, store: EdgeType | None) -> bool:
    if store is None:
        return 'edge_attr' in settings.attributes_of(graph)
    return settings.use_edge_attr and any('edge_attr' in each for each in graph.stores(store))


def fit_nodes(
    graph: Graph, settings: EncoderSettings, types: list[str]
) -> tuple[Columns, dict[str, Columns]]:
    """Returns how the centres' features are read, and the narrow columns of each of `types`."""
    center, narrow = Columns(Schema.fit(graph.raw)), {}
    for name in types:
        rows, raw = graph.rows(name), graph.of_type(name).raw
        with naming(raw.name):
            schema = Schema.fit(raw.take(rows))
        if schema.has_features and len(rows) > 0:
            narrow[name], whole = fit_columns(raw, schema, rows, settings.scaling, settings.missing)
            center = whole if name == graph.target_type else center
    return center, narrow


def fit_edges(
    graph: Graph, settings: EncoderSettings, used: list[Relation]
) -> dict[EdgeType | None, Columns]:
    """Returns the narrow columns of each type of edge that has features, among those `used`."""
    found = {}
    for store in dict.fromkeys(relation.store for relation in used):
        if not _has_features(graph, settings, store):
            continue
        if (raw := edge_features(graph, store, EDGE_KEYS)) is None:
            where = store or 'their edges'
            raise ValueError(f'Only some of the graphs have {list(EDGE_KEYS)} on {where}')
        rows = [sorted_links(graph, each, True).links.row for each in used if each.store == store]
        read = torch.cat([part for part in rows if part is not None]).unique()
        found[store] = fit_columns(raw, Schema.fit(raw), read, 'auto', 'mean')[0]
    return found


def find_node_types(graph: Graph, settings: EncoderSettings) -> tuple[int, ...]:
    """Returns the values of `node_type` on a `Data`, if that is read."""
    if 'node_type' not in settings.attributes_of(graph):
        return ()
    values = attribute(graph, 'node_type')[graph.rows(graph.target_type)]
    return tuple(values.unique()[:MAX_CATEGORIES].tolist())


def fit_identities(
    request: Request, relations: tuple[Relation, ...], bare: list[str], are_all_bare: bool
) -> dict[str, Identities]:
    """Returns vectors for the nodes of the types that are `bare` of features, where they may be."""
    graph, found = request.graph, {}
    if not request.may_tie or graph.num_graphs > 1 or graph.node_type is None:
        return {}
    if are_all_bare and graph.origin is None:
        found = structural_vectors(graph, [each for each in relations if each.most_links])
    for name in bare:
        found |= categories(graph, name, graph.rows(name))
    return {name: found[name] for name in bare if name in found}
