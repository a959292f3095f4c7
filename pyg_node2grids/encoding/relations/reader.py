"""Reads one graph by a `TypedState`: the columns of its nodes and edges, and its hops."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...checks import warn
from ...features import distinct
from ...graph.relations import Relation
from ...graph.stores import edge_store
from ...graph.times import SECONDS_PER_DAY
from . import identities
from .hops import Bags, History, Hop, Queries, SortedLinks, allocate, take
from .indexes import Indexes
from .paths import Path, has_times, log_age
from .state import TypedState


class Reader:
    """All columns are float16. Building one checks that the graph has what training had."""

    def __init__(self, state: TypedState, indexes: Indexes, k: int) -> None:
        self.state = state
        self.indexes = indexes
        self.graph = indexes.graph
        self.k = k
        indexes.stores_with_features = set(state.edges)
        self._edge_tables = {
            store: self.graph.edge_table(store, state.edge_keys[store], columns.inputs)
            for store, columns in state.edges.items()
        }
        self._node_types = self.graph.node_types() if state.node_types else None
        self._of_all: dict[str, Tensor] = {}
        self._check()

    def _check(self) -> None:
        state, graph = self.state, self.graph
        stores = {self.relation(path).store for path in state.paths}
        lacking: list[object] = [
            store for store in stores if not all(edge_store(data, store) for data in graph.wholes)
        ]
        for store, table in self._edge_tables.items():
            if table is None and self._has_rows(store):
                lacking += [
                    key if store is None else (store, key) for key in state.edge_keys[store]
                ]
        if state.node_types and self._node_types is None:
            lacking.append('node_type')
        if lacking:
            warn_of_missing(lacking)

        if known := [value for relation in state.relations for value in relation.edge_types]:
            types = graph.edge_types()
            if new := types[~torch.isin(types, torch.tensor(known))].unique().tolist():
                warn(f"Training had no 'edge_type' {new[:10]}, so no relation reads those edges")

        if graph.times is not None:
            lost = [key for key in state.timed if key not in graph.times.owners]
            if lost := [key or 'the edges' for key in lost if self._has_rows(key)]:
                raise ValueError(f'{lost} had times in training, but have none here')
            if state.are_dates != graph.times.are_dates:
                before, now = ('dates', 'numbers') if state.are_dates else ('numbers', 'dates')
                raise ValueError(f'The times were {before} in training, but are {now} here')
        if state.known_links is not None:
            identities.check_same_nodes(graph, self.relation(state.paths[0]), state.known_links)

    def _has_rows(self, owner: str | tuple[str, str, str] | None) -> bool:
        if isinstance(owner, str):
            return self.graph.num_nodes(owner) > 0
        return any(len(edges.source) > 0 for edges in self.graph.edges(owner))

    def relation(self, path: Path) -> Relation:
        """The last of `path`."""
        return self.state.relations[path[-1]]

    def hop(self, path: Path, queries: Queries) -> Hop:
        """Along the last relation of `path`."""
        relation = self.relation(path)
        index = self.indexes.around(relation, queries.nodes)
        if queries.times is None:
            return Bags(index, queries)
        if relation.is_join:
            return Bags(index, queries, most=1)
        if has_times(relation):
            return self.history(index, queries)
        # Links without times would give what lies beyond them no time to be read at.
        is_first = all(self.state.relations[i].is_join for i in path[:-1])
        beyond = [self.relation(other) for other in self.state.paths if other[: len(path)] == path]
        is_dated = relation.source in self.state.dates
        if is_first and (any(map(has_times, beyond)) or self.state.label_delay or is_dated):
            return Bags(index, queries, most=self.k)
        if index.links.time is not None:  # It had none in training.
            raise ValueError(f'{relation.name!r} has times here, but had none in training')
        return Bags(index, queries)

    def history(self, index: SortedLinks, queries: Queries) -> History:
        assert queries.times is not None
        if index.links.time is None:  # An empty type need not have times.
            index = SortedLinks(index.links._replace(time=queries.times[:0]))
        return History(index, queries)

    def activity(self, hop: Hop) -> Tensor:
        """`[n, 1]`: the log number of links."""
        return hop.count.double().log1p().half()[:, None]

    def recency(self, hop: Hop, relation: Relation) -> Tensor:
        """`[n, 1]`: the log time since the latest link, if there are times. Else `[n, 0]`."""
        if not isinstance(hop, History):
            return allocate((len(hop.count), 0), torch.half)
        return log_age(hop.ages(hop.slots(1)[0]), relation)

    def columns(self, node_type: str, nodes: Tensor, width: int | None = None) -> Tensor:
        """`[n, d]`: the first `width` columns of some nodes, with zeros for -1."""
        if node_type in self._of_all:
            return take(self._of_all[node_type][:, :width], nodes)
        num_nodes = self.graph.num_nodes(node_type)
        is_node = nodes >= 0
        ids, at = distinct(nodes[is_node], num_nodes)
        if 2 * len(ids) > num_nodes:
            self._of_all[node_type] = self._columns(node_type, torch.arange(num_nodes))
            return self.columns(node_type, nodes, width)
        places = torch.full_like(nodes, -1).masked_scatter_(is_node, at)
        return take(self._columns(node_type, ids)[:, :width], places)

    def _columns(self, node_type: str, ids: Tensor) -> Tensor:
        state, graph = self.state, self.graph
        parts = []
        if state.node_types:
            one_hot = allocate((len(ids), len(state.node_types)), torch.half)
            if self._node_types is not None:
                one_hot[:] = self._node_types[ids, None] == torch.tensor(state.node_types)
            parts.append(one_hot)
        if (columns := state.nodes.get(node_type)) is not None:
            if len(ids) == 0:  # An empty type need not have features.
                parts.append(allocate((0, columns.width), torch.half))
            else:
                table = graph.table(node_type, columns.inputs)
                with graph.naming(node_type):
                    parts.append(columns(table, ids))
        if node_type in state.identities:
            parts.append(state.identities[node_type](graph, node_type, ids))
        return joined(parts, len(ids))

    def edge_columns(self, relation: Relation, hop: Hop) -> Tensor | None:
        """`[entries, e]`, if the edges had features in training."""
        columns = self.state.edges.get(relation.store)
        if columns is None or hop.edges is None or columns.width == 0:
            return None
        table = self._edge_tables[relation.store]
        if table is None:
            return allocate((len(hop.edges), columns.width), torch.half)
        with self.graph.naming(relation.store or 'edge_attr'):
            return columns(table, hop.edges)

    def since(self, starts: Tensor | None, at: Tensor, times: Tensor | None) -> Tensor:
        """`[n, 1]`: the log time since `starts[at]`. It is `[n, 0]` if there are no `starts`."""
        timed = [relation for relation in self.state.relations if has_times(relation)]
        if starts is None or times is None or not timed:
            return allocate((len(at), 0), torch.half)
        ages = (times - take(starts, at)).double().clamp(min=0).masked_fill(at < 0, torch.inf)
        return log_age(ages, min(timed, key=lambda relation: relation.spans))[:, None]

    def node_times(self, node_type: str) -> Tensor | None:
        """If the type had any in training."""
        times = self.graph.times
        if times is None or node_type not in self.state.timed:
            return None
        return times.nodes.get(node_type, torch.zeros(0, dtype=times.dtype))

    def ages(self, node_type: str, nodes: Tensor, times: Tensor | None) -> Tensor:
        """For each column of dates, whether a node has one by its time, and the log days since.

        `nodes` is `[n]` or `[n, k]`, and the result has a dimension more.
        """
        names = self.state.dates.get(node_type)
        if names is None or times is None:
            return allocate((*nodes.shape, 0), torch.half)
        dates = take(self.graph.dates(node_type, names), nodes, torch.nan)
        days = (times.view(-1, *[1] * nodes.dim()) - dates) / SECONDS_PER_DAY
        is_known = days >= 0
        return torch.cat([is_known, days.where(is_known, 0).log1p()], dim=-1).half()


def joined(parts: list[Tensor], n: int) -> Tensor:
    """Side by side. One part is not copied."""
    parts = [part for part in parts if part.size(-1) > 0] or [allocate((n, 0), torch.half)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


def warn_of_missing(lacking: Sequence[object], cause: str = 'this graph lacks them') -> None:
    warn(
        f'The model was trained with {sorted(map(str, lacking))}, but {cause}, so it predicts '
        'without them'
    )
