"""`Relations`, the source that learns a graph's types and relations."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch_geometric.typing import EdgeType

from ...features import Columns
from ...features.comparison import Table
from ...features.statistics import digest
from ...files import stored_as
from ...graph import Graph, Relation
from ...graph.relations import attribute, edge_features, links_of
from ..effects import Gradients, Named
from ..grids import Grids
from ..needs import Needs, sample_links
from ..request import EncoderSettings, Request
from ..source import SLOT_SETTINGS, Source, bare_center, with_center
from . import fitting
from .blocks import BlockMaker
from .effects import PathEffects
from .identities import Identities
from .labels import LabelMeans
from .paths import Metapath, choose_paths
from .reader import Reader
from .scales import relation_channels


@stored_as('relations')
@dataclass(frozen=True)
class Relations(Source):
    """The source of the blocks along metapaths.

    Attributes:
        relations: All relations of the training graph. A metapath lists positions among them.
        paths: The chosen metapaths, each after the paths that it continues.
        nodes, edges: How each type that has features is read as a few columns.
        edge_keys: The attributes that are the features of those types of edge.
        node_types: The values of `node_type` on a `Data`.
        identities: The vectors that stand for the nodes of types without features.
    """

    relations: tuple[Relation, ...]
    paths: tuple[Metapath, ...]
    nodes: dict[str, Columns]
    edges: dict[EdgeType | None, Columns]
    edge_keys: dict[EdgeType | None, tuple[str, ...]]
    node_types: tuple[int, ...]
    identities: dict[str, Identities]

    ignores = (*SLOT_SETTINGS, 'include_cutoff')

    def after(self, path: Metapath) -> list[Metapath]:
        """Returns the chosen paths that continue `path` by one relation."""
        return [other for other in self.paths if other[:-1] == path]

    def name(self, path: Metapath) -> str:
        """Returns the name that users see for `path`, such as 'author > paper'."""
        return ' > '.join(self.relations[i].name for i in path)

    @classmethod
    def reads(cls, graph: Graph, settings: EncoderSettings) -> bool:
        """Whether the graph has types, or edge features or directions that plain blocks miss."""
        if graph.time_attr is not None:
            return False
        is_typed = graph.node_type is not None
        return is_typed or len(settings.attributes_of(graph)) > 0

    @classmethod
    def fit(cls, request: Request) -> Source:
        graph, settings = request.graph, request.settings
        relations = fitting.find_relations(graph, settings)
        paths = choose_paths(relations, graph.target_type)
        used = [relations[i] for i in sorted({i for path in paths for i in path})]
        types = list(dict.fromkeys([graph.target_type, *(relation.source for relation in used)]))

        center, nodes = fitting.fit_nodes(graph, settings, types)
        edges = fitting.fit_edges(graph, settings, used)
        edge_keys = dict.fromkeys(edges, fitting.EDGE_KEYS)
        node_types = fitting.find_node_types(graph, settings)
        bare = [name for name in types if name not in nodes]
        identities = fitting.fit_identities(request, relations, bare, bool(paths) and not nodes)
        return cls(center, {}, relations, paths, nodes, edges, edge_keys, node_types, identities)

    def needs(self, graph: Graph) -> Needs:
        """Returns the edges and attributes that were read.

        A type of edge that one of the training graphs lacked may be absent later too.
        """
        edge_types = tuple(value for relation in self.relations for value in relation.edge_types)
        by_row = {name for name, known in self.identities.items() if known.ids is None}
        attributes, known_links = {}, {}
        for store in dict.fromkeys(self.relations[path[-1]].store for path in self.paths):
            keys = [*self.edge_keys.get(store, ())]
            if graph.stored_edges(store).has_weights():
                keys.append('edge_weight')
            if edge_types:
                keys.append('edge_type')
            if self.node_types:
                keys.append('node_type')
            if all(graph.stores(store)):
                attributes[store] = tuple(keys)
            if store is not None and by_row & {*store[::2]}:
                known_links[store] = sample_links(graph, store)
        return Needs(attributes, edge_types, known_links)

    def tables(self, request: Request) -> list[Table]:
        graph, tables = request.graph, []
        for name, columns in self.nodes.items():
            nodes = graph.of_type(name)
            raw = graph.raw if name == graph.target_type else nodes.raw
            tables.append(Table(raw if len(nodes) > 0 else None, columns.schema))
        for store, keys in self.edge_keys.items():
            if (schema := self.edges[store].schema).names is not None:
                tables.append(Table(edge_features(graph, store, keys), schema))
        return super().tables(request) + tables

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
            channels = {'center': bare_center(self, training)} | channels
        return replace(self, channels=channels)

    def named_effects(
        self, request: Request, gradients: Gradients, left: dict[str, Tensor]
    ) -> Iterator[Named]:
        yield from super().named_effects(request, gradients, left)
        yield from PathEffects(self, request, gradients, left).named()

    def exact_inputs(self, request: Request, grids: Grids, later: list[Any]) -> list[Any]:
        graph = request.graph
        links = [links_of(graph, relation) for relation in self.relations]
        # The layout of each list, with its gaps, is part of the hash that checkpoints hold.
        edges = [[part.source, part.target, None, None, part.weight] for part in links]
        return [*edges, *self._digests(graph), *self._types(graph), *later]

    def _digests(self, graph: Graph) -> list[Any]:
        """Returns a digest of the features of each type of node and of edge that has any."""
        digests: list[Any] = []
        for name, columns in self.nodes.items():
            digests.append(digest(columns.features(graph.of_type(name).raw, may_convert=False)))
        for store, keys in self.edge_keys.items():
            raw = edge_features(graph, store, keys)
            digests.append(raw and digest(raw.read(self.edges[store].schema)[0]))
        return digests

    def _types(self, graph: Graph) -> list[Tensor]:
        """Returns a list that holds the graph's `node_type`, if that is read."""
        return [attribute(graph, 'node_type')] if self.node_types else []
