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
    """Reads the columns and the links of `graph` with the fitted `state`. Columns are float16."""

    def __init__(self, state: 'Relations', graph: Graph, settings: EncoderSettings) -> None:
        self.state = state
        self.graph = graph
        self.settings = settings
        edge_keys = state.edge_keys.items()
        self._raw_edges = {store: edge_features(graph, store, keys) for store, keys in edge_keys}
        self._all_columns: dict[str, Tensor] = {}  # A type that is read mostly is cached whole.

    def relation(self, path: Metapath) -> Relation:
        """Returns the last relation of `path`."""
        return self.state.relations[path[-1]]

    def hop(self, path: Metapath, before: Hop | Tensor) -> Hop:
        """Returns the hop along the last relation of `path`, from centres or a hop's ends."""
        relation = self.relation(path)
        nodes = before.ends if isinstance(before, Hop) else before
        index = sorted_links(self.graph, relation, relation.store in self.state.edges, nodes)
        return Hop(index, nodes)

    def activity(self, hop: Hop) -> Tensor:
        """Returns the log number of links of each node, of shape `[n, 1]`."""
        return hop.count.double().log1p().half()[:, None]

    def columns(self, node_type: str, nodes: Tensor) -> Tensor:
        """Returns the columns of some nodes, of shape `[n, d]`, with zeros for the id -1."""
        if node_type in self._all_columns:
            return take(self._all_columns[node_type], nodes)
        num_nodes = len(self.graph.of_type(node_type))
        is_node = nodes >= 0
        ids, at = distinct(nodes[is_node], num_nodes)
        if 2 * len(ids) > num_nodes:
            self._all_columns[node_type] = self._columns(node_type, torch.arange(num_nodes))
            return self.columns(node_type, nodes)
        places = torch.full_like(nodes, -1).masked_scatter_(is_node, at)
        return take(self._columns(node_type, ids), places)

    def _columns(self, node_type: str, ids: Tensor) -> Tensor:
        """Computes the columns of distinct nodes: one-hot `node_type`, features, and identity."""
        state, nodes = self.state, self.graph.of_type(node_type)
        parts = []
        if state.node_types:
            types = attribute(self.graph, 'node_type')
            parts.append((types[ids, None] == torch.tensor(state.node_types)).half())
        if node_type in state.nodes:
            raw = nodes.raw if len(ids) else None  # An empty type need not have features.
            parts.append(narrow_columns(state.nodes[node_type], raw, ids))
        if node_type in state.identities:
            parts.append(state.identities[node_type](nodes, ids))
        return joined(parts, len(ids))

    def edge_columns(self, relation: Relation, hop: Hop) -> Tensor | None:
        """Returns the `[entries, e]` columns of the links, if they had features in training."""
        columns = self.state.edges.get(relation.store)
        if columns is None or hop.edges is None:
            return None
        values = narrow_columns(columns, self._raw_edges[relation.store], hop.edges)
        return values if values.size(1) > 0 else None
