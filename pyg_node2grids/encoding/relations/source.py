"""`Relations`, the source that learns a graph's types and relations."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.typing import EdgeType

from ...checks import naming
from ...features import Columns, Schema
from ...features.scaling import digest
from ...graph import Graph, Relation
from ...graph.relations import (
    attribute,
    edge_table,
    links_of,
    relations_of,
)
from ..blocks import Block, Channels
from ..grids import Grids
from ..needs import Needs, sample_links
from ..source import EncoderSettings, Request, Source, with_center
from .blocks import BlockMaker
from .columns import (
    MAX_CATEGORIES,
    Identities,
    categories,
    fit_columns,
    structural_vectors,
)
from .hops import allocate, sorted_links
from .labels import LabelMeans
from .paths import Path, choose_paths
from .reader import Reader
from .scales import relation_channels


@dataclass(frozen=True)
class Relations(Source):
    """Blocks along paths of relations.

    Attributes:
        nodes, edges: How each type that has features is read as a few columns.
        edge_keys: The attributes that are the features of those types of edge.
        node_types: The values of `node_type` on a `Data`.
    """

    relations: tuple[Relation, ...]
    paths: tuple[Path, ...]
    nodes: dict[str, Columns]
    edges: dict[EdgeType | None, Columns]
    edge_keys: dict[EdgeType | None, tuple[str, ...]]
    node_types: tuple[int, ...]
    identities: dict[str, Identities]

    def after(self, path: Path) -> list[Path]:
        """The paths that are one relation longer."""
        return [other for other in self.paths if other[:-1] == path]

    def name(self, path: Path) -> str:
        return ' > '.join(self.relations[i].name for i in path)

    @classmethod
    def fit(cls, request: Request) -> Source:
        graph, settings, target = request.graph, request.settings, request.graph.target_type
        attributes = settings.attributes_of(graph)
        relations = relations_of(graph, settings.flow, 'edge_type' in attributes)
        edge_keys = _edge_keys(graph, settings.use_edge_attr, attributes)
        links = [sorted_links(graph, each, each.store in edge_keys) for each in relations]
        counts = [int(index.links.target.bincount(minlength=1).max()) for index in links]
        relations = [replace(r, most_links=n) for r, n in zip(relations, counts, strict=True)]

        paths = choose_paths(relations, target)
        used = sorted({i for path in paths for i in path})
        types = list(dict.fromkeys([target, *(relations[i].source for i in used)]))

        fitted = {name: _fit_nodes(graph, name, settings) for name in types}
        nodes = {name: pair[0] for name, pair in fitted.items() if pair is not None}
        edges = {}
        for store in dict.fromkeys(
            relations[i].store for i in used if relations[i].store in edge_keys
        ):
            rows = [links[i].links.row for i in used if relations[i].store == store]
            edges[store] = _fit_edges(graph, store, edge_keys[store], rows)

        node_types = []
        if 'node_type' in attributes:
            values = attribute(graph, 'node_type')[graph.rows(target)]
            node_types = values.unique()[:MAX_CATEGORIES].tolist()
        identities = {}
        if request.may_tie and graph.num_graphs == 1 and graph.node_type is not None:
            if not nodes and paths and graph.origin is None:
                identities = structural_vectors(graph, [r for r in relations if r.most_links])
            for name in (name for name in types if name not in nodes):
                identities |= categories(graph, name, graph.rows(name))

        own = fitted[target]
        return cls(
            Columns(Schema.fit(graph.table)) if own is None else own[1],
            {},
            tuple(relations),
            paths,
            nodes,
            edges,
            {store: edge_keys[store] for store in edges},
            tuple(node_types),
            {name: identities[name] for name in types if name in identities},
        )

    def needs(self, graph: Graph) -> Needs:
        """A type of edge that a training graph lacked may be absent later too."""
        edge_types = tuple(value for each in self.relations for value in each.edge_types)
        by_row = {name for name, known in self.identities.items() if known.ids is None}
        attributes, known_links = {}, {}
        for store in dict.fromkeys(self.relations[path[-1]].store for path in self.paths):
            keys = [*self.edge_keys.get(store, ())]
            keys += ['edge_weight'] * graph.stored_edges(store).has_weights()
            keys += ['edge_type'] * bool(edge_types) + ['node_type'] * bool(self.node_types)
            if all(graph.stores(store)):
                attributes[store] = tuple(keys)
            if store is not None and by_row & {*store[::2]}:
                known_links[store] = sample_links(graph, store)
        return Needs(attributes, edge_types, known_links)

    def blocks(self, request: Request, grids: Grids) -> Grids:
        reader = Reader(self, request.graph, request.settings)
        nodes = request.graph.in_whole(request.nodes)
        labels = None
        if request.settings.use_labels and request.task is not None:
            labels = LabelMeans(reader, request.task, nodes)
        with request.bar('Encoding', len(self.paths), 'path') as bar:
            return with_center(grids, BlockMaker(reader, labels, bar).make(nodes))

    def measured(self, request: Request, training: Grids) -> Source:
        channels = relation_channels(training, request.task, request.y)
        if 'slots' not in training.blocks:
            channels = {'center': self.bare_center(training)} | channels
        return replace(self, channels=channels)

    def exact_inputs(self, request: Request, grids: Grids, later: list[Any]) -> list[Any]:
        graph = request.graph
        links = [links_of(graph, relation) for relation in self.relations]
        found: list[Any] = [[e.source, e.target, None, None, e.weight] for e in links]
        return [*found, *self._digests(graph), *self._types(graph), *later]

    def _digests(self, graph: Graph) -> list[Any]:
        found: list[Any] = []
        for name, columns in self.nodes.items():
            found.append(digest(columns.features(graph.of_type(name).table, may_convert=False)))
        for store, keys in self.edge_keys.items():
            table = edge_table(graph, store, keys)
            found.append(table and digest(table.read(self.edges[store].schema)[0]))
        return found

    def _types(self, graph: Graph) -> list[Tensor]:
        return [attribute(graph, 'node_type')] if self.node_types else []


def _edge_keys(
    graph: Graph, use_edge_attr: bool, attributes: list[str]
) -> dict[EdgeType | None, tuple[str, ...]]:
    """The attributes that are the features of each type of edge."""
    return {
        edge_type: ('edge_attr',)
        for edge_type, stores in graph.links.items()
        if (use_edge_attr if edge_type else 'edge_attr' in attributes)
        and any('edge_attr' in store for store in stores)
    }


def _fit_nodes(
    graph: Graph, node_type: str, settings: EncoderSettings
) -> tuple[Columns, Columns] | None:
    rows, table = graph.rows(node_type), graph.of_type(node_type).table
    with naming(table.name):
        schema = Schema.fit(table.take(rows))
    if not schema.has_features or len(rows) == 0:
        return None
    return fit_columns(table, schema, rows, settings.scaling, settings.missing)


def _fit_edges(
    graph: Graph, store: EdgeType | None, keys: tuple[str, ...], rows: list[Tensor | None]
) -> Columns:
    table = edge_table(graph, store, keys)
    if table is None:
        raise ValueError(f'Only some of the graphs have {list(keys)} on {store or "their edges"}')
    used = torch.cat([part for part in rows if part is not None]).unique()
    return fit_columns(table, Schema.fit(table), used, 'auto', 'mean')[0]


def typical_block(channels: Channels, n: int) -> Block:
    """One that tells a net nothing: mean columns, no labels, and empty slots."""
    values = allocate((n, channels.rows, channels.width), torch.float)
    values[:] = torch.tensor(channels.shift).view(-1, channels.width)
    if channels.kind == 'cards':
        values = torch.nn.functional.pad(values, (0, 1))
    return Block.of(values, channels)
