"""`Relations`, the source that learns a graph's types and relations."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch_geometric.typing import EdgeType

from ...features import Columns
from ...features.scaling import digest
from ...files import stored_as
from ...graph import Graph, Relation
from ...graph.relations import attribute, edge_features, links_of
from ..effects import Gradients, Named
from ..grids import Grids
from ..needs import Needs, sample_links
from ..request import EncoderSettings, Request
from ..source import Source, bare_center, with_center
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
    """Blocks along paths of relations.

    Attributes:
        nodes, edges: How each type that has features is read as a few columns.
        edge_keys: The attributes that are the features of those types of edge.
        node_types: The values of `node_type` on a `Data`.
    """

    relations: tuple[Relation, ...]
    paths: tuple[Metapath, ...]
    nodes: dict[str, Columns]
    edges: dict[EdgeType | None, Columns]
    edge_keys: dict[EdgeType | None, tuple[str, ...]]
    node_types: tuple[int, ...]
    identities: dict[str, Identities]

    def after(self, path: Metapath) -> list[Metapath]:
        """The paths that are one relation longer."""
        return [other for other in self.paths if other[:-1] == path]

    def name(self, path: Metapath) -> str:
        return ' > '.join(self.relations[i].name for i in path)

    @classmethod
    def reads(cls, graph: Graph, settings: EncoderSettings) -> bool:
        """On a `Data`, it adds to the plain blocks what those cannot tell."""
        if graph.time_attr is not None:
            return False
        is_typed = graph.node_type is not None
        return is_typed or settings.flow == 'both' or len(settings.attributes_of(graph)) > 0

    @classmethod
    def fit(cls, request: Request) -> Source:
        graph, settings = request.graph, request.settings
        relations = fitting.find_relations(graph, settings)
        paths = choose_paths(relations, graph.target_type)
        used = [relations[i] for i in sorted({i for path in paths for i in path})]
        types = list(dict.fromkeys([graph.target_type, *(each.source for each in used)]))

        center, nodes = fitting.fit_nodes(graph, settings, types)
        edges = fitting.fit_edges(graph, settings, used)
        edge_keys = dict.fromkeys(edges, fitting.EDGE_KEYS)
        node_types = fitting.find_node_types(graph, settings)
        bare = [name for name in types if name not in nodes]
        identities = fitting.fit_identities(request, relations, bare, bool(paths) and not nodes)
        return cls(center, {}, relations, paths, nodes, edges, edge_keys, node_types, identities)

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
            channels = {'center': bare_center(self, training)} | channels
        return replace(self, channels=channels)

    def named_effects(
        self, request: Request, found: Gradients, left: dict[str, Tensor]
    ) -> Iterator[Named]:
        yield from super().named_effects(request, found, left)
        yield from PathEffects(self, request, found, left).named()

    def exact_inputs(self, request: Request, grids: Grids, later: list[Any]) -> list[Any]:
        graph = request.graph
        links = [links_of(graph, relation) for relation in self.relations]
        found: list[Any] = [[e.source, e.target, None, None, e.weight] for e in links]
        return [*found, *self._digests(graph), *self._types(graph), *later]

    def _digests(self, graph: Graph) -> list[Any]:
        found: list[Any] = []
        for name, columns in self.nodes.items():
            found.append(digest(columns.features(graph.of_type(name).raw, may_convert=False)))
        for store, keys in self.edge_keys.items():
            table = edge_features(graph, store, keys)
            found.append(table and digest(table.read(self.edges[store].schema)[0]))
        return found

    def _types(self, graph: Graph) -> list[Tensor]:
        return [attribute(graph, 'node_type')] if self.node_types else []
