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
from .identities import Identities, spectral_embedding

MAX_CATEGORIES = 64  # A type with at most this many nodes is one-hot encoded, as is `node_type`.
EDGE_KEYS: tuple[str, ...] = ('edge_attr',)  # The attributes that are the features of an edge.


def find_relations(graph: Graph, settings: EncoderSettings) -> tuple[Relation, ...]:
    """Returns the graph's relations, each with the most links that a node has along it."""
    relations = []
    use_edge_type = 'edge_type' in settings.attributes_of(graph)
    for relation in relations_of(graph, settings.flow, use_edge_type):
        links = sorted_links(graph, relation, _has_features(graph, settings, relation.store)).links
        most_links = int(links.target.bincount(minlength=1).max())
        relations.append(replace(relation, most_links=most_links))
    return tuple(relations)


def _has_features(graph: Graph, settings: EncoderSettings, store: EdgeType | None) -> bool:
    """Whether the edges of the type `store` have features that the settings let a model read."""
    if store is None:
        return 'edge_attr' in settings.attributes_of(graph)
    return settings.use_edge_attr and any('edge_attr' in edges for edges in graph.stores(store))


def fit_nodes(
    graph: Graph, settings: EncoderSettings, types: list[str]
) -> tuple[Columns, dict[str, Columns]]:
    """Returns how the centres' features are read, and the narrow columns of each of `types`."""
    center = Columns(Schema.fit(graph.raw))
    narrow = {}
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
    narrow = {}
    for store in dict.fromkeys(relation.store for relation in used):
        if not _has_features(graph, settings, store):
            continue
        if (raw := edge_features(graph, store, EDGE_KEYS)) is None:
            where = store or 'their edges'
            raise ValueError(f'Only some of the graphs have {list(EDGE_KEYS)} on {where}')
        relations = [relation for relation in used if relation.store == store]
        rows = [sorted_links(graph, relation, True).links.row for relation in relations]
        read = torch.cat([part for part in rows if part is not None]).unique()
        narrow[store] = fit_columns(raw, Schema.fit(raw), read, 'auto', 'mean')[0]
    return narrow


def find_node_types(graph: Graph, settings: EncoderSettings) -> tuple[int, ...]:
    """Returns the values of `node_type` on a `Data`, if that is read."""
    if 'node_type' not in settings.attributes_of(graph):
        return ()
    values = attribute(graph, 'node_type')[graph.rows(graph.target_type)]
    return tuple(values.unique()[:MAX_CATEGORIES].tolist())


def fit_identities(
    request: Request, relations: tuple[Relation, ...], bare: list[str], are_all_bare: bool
) -> dict[str, Identities]:
    """Returns vectors for the nodes of the `bare` types, which have no features.

    A type with few nodes gets one-hot vectors. If no type has features, the others get a spectral
    embedding. Both tie the model to one graph, so nothing is returned where that is not allowed.
    """
    graph = request.graph
    if not request.may_tie or graph.num_graphs > 1 or graph.node_type is None:
        return {}
    identities = {}
    if are_all_bare and graph.origin is None:
        identities = spectral_embedding(graph, relations)
    for name in bare:
        rows = graph.rows(name)
        if name != graph.target_type and 1 < len(rows) <= MAX_CATEGORIES:
            one_hot = 2 * torch.eye(len(rows))
            identities[name] = Identities.of(graph.nodes[name], one_hot, rows, may_grow=False)
    return {name: identities[name] for name in bare if name in identities}
