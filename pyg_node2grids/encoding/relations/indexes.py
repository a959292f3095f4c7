"""The links of each relation of one graph, which are read and sorted at most once."""

from torch import Tensor
from torch_geometric.typing import EdgeType
from torch_geometric.utils import index_to_mask

from ...graph.relations import Links, Relation
from ...graph.typed_graph import TypedGraph
from .hops import SortedLinks

FEW = 16  # For under one node in so many, only their own links are sorted.


class Indexes:
    def __init__(self, graph: TypedGraph) -> None:
        self.graph = graph
        self.stores_with_features: set[EdgeType | None] = set()
        self._sorted: dict[tuple[str, str, str], SortedLinks] = {}

    def whole(self, relation: Relation) -> SortedLinks:
        if relation[:3] not in self._sorted:
            links = self.links(relation)
            self._sorted[relation[:3]] = SortedLinks(links, self._degree(links))
        return self._sorted[relation[:3]]

    def around(self, relation: Relation, nodes: Tensor) -> SortedLinks:
        """Holds at least the links of `nodes`."""
        num_nodes = self.graph.num_nodes(relation.target)
        if relation[:3] in self._sorted or FEW * len(nodes) > num_nodes:
            return self.whole(relation)
        links = self.links(relation)
        is_asked = index_to_mask(nodes[nodes >= 0], num_nodes)
        return SortedLinks(links.take(is_asked[links.target]), self._degree(links))

    def links(self, relation: Relation) -> Links:
        return self.graph.links(relation, relation.store in self.stores_with_features)

    def _degree(self, links: Links) -> Tensor | None:
        """Ranks the sources. With times it may not, as a degree counts the future."""
        return links.source.bincount() if self.graph.times is None else None
