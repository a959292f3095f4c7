"""Reads one graph as a fitted `Relations` says: the columns of nodes and edges, and the hops."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...features import distinct
from ...features.narrow import narrow_columns
from ...graph import Graph, Relation
from ...graph.relations import attribute, edge_features
from ..request import EncoderSettings
from .hops import Hop, joined, sorted_links, take
from .paths import Metapath

if TYPE_CHECKING:
    from .source import Relations


class Reader:
    """All columns are float16."""

    def __init__(self, state: 'Relations', graph: Graph, settings: EncoderSettings) -> None:
        self.state = state
        self.graph = graph
        self.settings = settings
        self._edge_tables = {
            key: edge_features(graph, key, keys) for key, keys in state.edge_keys.items()
        }
        self._of_all: dict[str, Tensor] = {}

    def relation(self, path: Metapath) -> Relation:
        """The last of `path`."""
        return self.state.relations[path[-1]]

    def hop(self, path: Metapath, before: Hop | Tensor) -> Hop:
        """Along the last relation of `path`, from the centres or the ends of the hop `before`."""
        relation, nodes = self.relation(path), before.ends if isinstance(before, Hop) else before
        index = sorted_links(self.graph, relation, relation.store in self.state.edges, nodes)
        return Hop(index, nodes)

    def activity(self, hop: Hop) -> Tensor:
        """`[n, 1]`: the log number of links."""
        return hop.count.double().log1p().half()[:, None]

    def columns(self, node_type: str, nodes: Tensor) -> Tensor:
        """`[n, d]`: the columns of some nodes, with zeros for -1."""
        if node_type in self._of_all:
            return take(self._of_all[node_type], nodes)
        num_nodes = len(self.graph.of_type(node_type))
        is_node = nodes >= 0
        ids, at = distinct(nodes[is_node], num_nodes)
        if 2 * len(ids) > num_nodes:
            self._of_all[node_type] = self._columns(node_type, torch.arange(num_nodes))
            return self.columns(node_type, nodes)
        places = torch.full_like(nodes, -1).masked_scatter_(is_node, at)
        return take(self._columns(node_type, ids), places)

    def _columns(self, node_type: str, ids: Tensor) -> Tensor:
        state, nodes = self.state, self.graph.of_type(node_type)
        parts = []
        if state.node_types:
            types = attribute(self.graph, 'node_type')
            parts.append((types[ids, None] == torch.tensor(state.node_types)).half())
        if node_type in state.nodes:  # An empty type need not have features.
            parts.append(
                narrow_columns(state.nodes[node_type], nodes.raw if len(ids) else None, ids)
            )
        if node_type in state.identities:
            parts.append(state.identities[node_type](nodes, ids))
        return joined(parts, len(ids))

    def edge_columns(self, relation: Relation, hop: Hop) -> Tensor | None:
        """`[entries, e]`, if the edges had features in training."""
        columns = self.state.edges.get(relation.store)
        if columns is None or hop.edges is None:
            return None
        values = narrow_columns(columns, self._edge_tables[relation.store], hop.edges)
        return values if values.size(1) > 0 else None
