"""Reads one graph as a fitted `Relations` says: the columns of nodes and edges, and the hops."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...checks import warn
from ...features import distinct
from ...graph import Graph, Relation
from ...graph.relations import attribute, edge_table
from ...graph.times import SECONDS_PER_DAY
from ..source import EncoderSettings
from .columns import check_same_nodes, narrow_columns
from .hops import Bags, History, Hop, Queries, SortedLinks, allocate, joined, sorted_links, take
from .paths import Path, has_times, log_age

if TYPE_CHECKING:
    from .source import Relations
MAX_DATES = 4  # Of one table, the columns of dates that count as events.
LATEST = (1, 4, 16)  # Windows of so many links,
SPANS = (3, 5)  # and of these of the relation's spans. The last window has all links.


class Reader:
    """All columns are float16."""

    def __init__(self, state: 'Relations', graph: Graph, settings: EncoderSettings) -> None:
        self.state = state
        self.graph = graph
        self.settings = settings
        self._edge_tables = {
            key: edge_table(graph, key, keys) for key, keys in state.edge_keys.items()
        }
        self._has_node_types = len(state.node_types) > 0 and graph.target.has('node_type')
        self._of_all: dict[str, Tensor] = {}

    def check(self) -> None:
        """That the graph has what training had."""
        state, graph = self.state, self.graph
        stores = {self.relation(path).store for path in state.paths}
        lacking: list[object] = [store for store in stores if not all(graph.stores(store))]
        for store, table in self._edge_tables.items():
            width = state.edges[store].schema.width
            if table is not None and (found := table.parts[0].features().width) != width:
                keys = list(state.edge_keys[store])
                raise ValueError(
                    f'{keys} of {store or "the graph"} have {found} columns, but training has '
                    f'{width}'
                )
            if table is None and self._has_rows(store):
                lacking += [
                    key if store is None else (store, key) for key in state.edge_keys[store]
                ]
        if state.node_types and not self._has_node_types:
            lacking.append('node_type')
        if lacking:
            warn_of_missing(lacking)

        if known := [value for relation in state.relations for value in relation.edge_types]:
            types = attribute(graph, 'edge_type')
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
            check_same_nodes(graph, self.relation(state.paths[0]), state.known_links)

    def _has_rows(self, owner: str | tuple[str, str, str] | None) -> bool:
        if isinstance(owner, str):
            return len(self.graph.of_type(owner)) > 0
        return any(len(edges.source) > 0 for edges in self.graph.edges_in_each(owner))

    def relation(self, path: Path) -> Relation:
        """The last of `path`."""
        return self.state.relations[path[-1]]

    def links(self, relation: Relation, nodes: Tensor) -> SortedLinks:
        """At least those of `nodes`."""
        return sorted_links(self.graph, relation, relation.store in self.state.edges, nodes)

    def dates(self, node_type: str, names: tuple[str, ...]) -> Tensor:
        return self.graph.of_type(node_type).dates(names)

    def hop(self, path: Path, queries: Queries) -> Hop:
        """Along the last relation of `path`."""
        relation = self.relation(path)
        index = self.links(relation, queries.nodes)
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
        if is_first and (any(map(has_times, beyond)) or self.settings.label_delay or is_dated):
            return Bags(index, queries, most=self.settings.k)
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
        num_nodes = len(self.graph.of_type(node_type))
        is_node = nodes >= 0
        ids, at = distinct(nodes[is_node], num_nodes)
        if 2 * len(ids) > num_nodes:
            self._of_all[node_type] = self._columns(node_type, torch.arange(num_nodes))
            return self.columns(node_type, nodes, width)
        places = torch.full_like(nodes, -1).masked_scatter_(is_node, at)
        return take(self._columns(node_type, ids)[:, :width], places)

    def _columns(self, node_type: str, ids: Tensor) -> Tensor:
        state, nodes = self.state, self.graph.of_type(node_type)
        parts = []
        if state.node_types:
            one_hot = allocate((len(ids), len(state.node_types)), torch.half)
            if self._has_node_types:
                types = attribute(self.graph, 'node_type')
                one_hot[:] = types[ids, None] == torch.tensor(state.node_types)
            parts.append(one_hot)
        if node_type in state.nodes:  # An empty type need not have features.
            parts.append(
                narrow_columns(state.nodes[node_type], nodes.table if len(ids) else None, ids)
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
        return times.nodes.get(node_type, torch.zeros(0, dtype=times.examples.dtype))

    def ages(self, node_type: str, nodes: Tensor, times: Tensor | None) -> Tensor:
        """For each column of dates, whether a node has one by its time, and the log days since.

        `nodes` is `[n]` or `[n, k]`, and the result has a dimension more.
        """
        names = self.state.dates.get(node_type)
        if names is None or times is None:
            return allocate((*nodes.shape, 0), torch.half)
        dates = take(self.dates(node_type, names), nodes, torch.nan)
        days = (times.view(-1, *[1] * nodes.dim()) - dates) / SECONDS_PER_DAY
        is_known = days >= 0
        return torch.cat([is_known, days.where(is_known, 0).log1p()], dim=-1).half()


def warn_of_missing(lacking: Sequence[object], cause: str = 'this graph lacks them') -> None:
    warn(
        f'The model was trained with {sorted(map(str, lacking))}, but {cause}, so it predicts '
        'without them'
    )


class Windows:
    """Collects means over the windows of a `History`. Those of a second hop get only two."""

    def __init__(self, hop: History, spans: tuple[float, ...]) -> None:
        self.near: list[Tensor] = []
        self.far: list[Tensor] = []
        self._hop = hop
        self._sizes = [*map(hop.latest, LATEST), *(hop.within(spans[i]) for i in SPANS), hop.count]

    def add(self, values: Tensor, is_near: bool) -> None:
        if is_near:
            self.near.append(self._hop.means(values, self._sizes))
        else:
            self.far.append(self._hop.means(values, [self._sizes[1], self._sizes[-1]]))


def activity_over_time(reader: Reader, path: Path, queries: Queries, hop: History) -> Tensor:
    """How often and how lately: of the links, and of each date that their sources have."""
    relation = reader.relation(path)
    histories = [hop]
    if names := reader.state.dates.get(relation.source, ())[:MAX_DATES]:
        links = reader.links(relation, queries.nodes).links
        for dates in reader.dates(relation.source, names)[links.source].t():
            dated = links.take(~dates.isnan())
            dates = dates[~dates.isnan()]
            if dated.time is not None:
                dates = dates if dated.time.is_floating_point() else dates.ceil().long()
                dated = dated._replace(time=dated.time.maximum(dates))
            histories.append(reader.history(SortedLinks(dated), queries))

    parts = []
    for history in histories:
        counts = [*map(history.within, relation.spans[:-1]), history.count]
        parts.append(torch.stack(counts, dim=1).double().log1p().half())
        sizes = [*(history.count.clamp(max=count) for count in LATEST), history.count]
        parts.append(log_age(history.ages(history.earliest(sizes)), relation))
    return torch.cat(parts, dim=1)
