"""A `Graph` with all its types of node, its relations and its times."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.typing import EdgeType
from torch_geometric.utils import index_to_mask

from ..checks import as_tensor, check_ids, warn
from ..features import as_features
from ..features.schema import SCHEMA_KEYS, kinds_of
from .edges import LOW, Edges, edges_of
from .graph import Graph, Inputs, Subgraph
from .ids import ID_KEYS
from .relations import Links, Relation, checked
from .stores import NODE, count_nodes, edge_store, node_view, typed_edges
from .times import times_of

FEATURE_KEYS = ('x', 'num_nodes', *SCHEMA_KEYS, *ID_KEYS)


class TypedGraph:
    """Each part is read when it is first asked for. Nodes are numbered as in the whole graph.

    Attributes:
        graph: The nodes to predict, with their labels and masks.
        target: Their type.
        times: `None` without a `time_attr`.
    """

    def __init__(self, graph: Graph, time_attr: str | None) -> None:
        self.graph = graph.whole if isinstance(graph, Subgraph) else graph
        self.origin = graph.origin  # The only nodes of the target type that may be read.
        self.wholes = self.graph.wholes
        self.is_hetero = self.graph.node_type is not None
        self.target = self.graph.node_type or NODE
        self.times = None if time_attr is None else times_of(self.graph, time_attr)
        self._edge_types: Tensor | None = None
        self._views: dict[str, list[Data]] = {}
        self._tables: dict[tuple[str, Inputs | None], Graph] = {}
        self._edges: dict[EdgeType | None, list[Edges]] = {}

    @contextmanager
    def naming(self, owner: object) -> Iterator[None]:
        """Says in an error about features whose they are."""
        try:
            yield
        except (ValueError, TypeError) as error:
            if owner == NODE:
                raise
            raise type(error)(f'In {owner!r}: {error}') from None

    def views(self, node_type: str) -> list[Data]:
        """The nodes of one type, in each graph."""
        if node_type not in self._views:
            self._views[node_type] = [node_view(data, node_type) for data in self.wholes]
        return self._views[node_type]

    def sizes(self, node_type: str) -> list[int]:
        if node_type == self.target:
            return self.graph.sizes
        return [count_nodes(data, node_type) for data in self.wholes]

    def num_nodes(self, node_type: str) -> int:
        return sum(self.sizes(node_type))

    def table(self, node_type: str, inputs: Inputs | None = None) -> Graph:
        """The features of one type: `inputs`, or else all that it has."""
        if (node_type, inputs) not in self._tables:
            parts = [
                Data(**{key: view[key] for key in FEATURE_KEYS if key in view} | {'num_nodes': n})
                for view, n in zip(self.views(node_type), self.sizes(node_type), strict=True)
            ]
            with self.naming(node_type):
                self._tables[node_type, inputs] = Graph(parts, inputs)
        return self._tables[node_type, inputs]

    def rows_until(self, node_type: str, time: Tensor | None) -> Tensor:
        """The nodes of one type that are there at `time`, if there are times."""
        is_there = torch.ones(self.num_nodes(node_type), dtype=torch.bool)
        if node_type == self.target and self.origin is not None:
            is_there = index_to_mask(self.origin, len(is_there))
        if self.times is not None and time is not None and node_type in self.times.nodes:
            is_there &= self.times.nodes[node_type] <= time
        return is_there.nonzero().view(-1)

    def dates(self, node_type: str, columns: tuple[str, ...]) -> Tensor:
        """float64 `[N, columns]`: the seconds of some columns of dates, with NaN for none."""
        found = []
        for view in self.views(node_type):
            kinds = kinds_of(view)
            stored = [name for name, kind in kinds.items() if kind == 'date']
            table = torch.full((view.num_nodes, len(columns)), torch.nan, dtype=torch.double)
            for i, name in enumerate(columns):
                if name in stored:
                    table[:, i] = view.column_dates[:, stored.index(name)]
                elif view.num_nodes > 0 and not _is_blank(view, name):
                    now = f'holds {kinds[name]!r} values' if name in kinds else 'is missing'
                    raise ValueError(
                        f'The column {name!r} of {node_type!r} held dates in training, but {now}'
                    )
            found.append(table)
        return torch.cat(found)

    def node_types(self) -> Tensor | None:
        """`[N]`: the attribute `node_type` of a `Data`."""
        if not self.graph.has('node_type'):
            return None
        return torch.cat([checked(data, 'node_type') for data in self.wholes]).long()

    def edge_types(self) -> Tensor:
        """`[E]`: the attribute `edge_type` of a `Data`."""
        if self._edge_types is None:
            self._edge_types = torch.cat([checked(d, 'edge_type') for d in self.wholes]).long()
        return self._edge_types

    def edges(self, store: EdgeType | None) -> list[Edges]:
        """The checked edges of one type, in each graph."""
        if store in self._edges:
            return self._edges[store]
        if store is None:
            pairs = zip(self.wholes, self.graph.sizes, strict=True)
            found = [edges_of(data, size, 'source_to_target') for data, size in pairs]
        else:
            found = [typed_edges(data, store) for data in self.wholes]
            for end, node_type in enumerate(store[::2]):
                for edges, size in zip(found, self.sizes(node_type), strict=True):
                    check_ids(f'{store}.edge_index', edges[:2][end], size)
        self._edges[store] = found
        return found

    def links(self, relation: Relation, has_features: bool = False) -> Links:
        """Without loops. Links that have no time, weight or features are there once."""
        store = relation.store
        types = (NODE, NODE) if store is None else store[::2]
        source, target = (self._ends(store, end, name) for end, name in enumerate(types))
        time = self._link_times(store, types, source, target)
        edge = torch.arange(len(source)) if has_features else None
        weight = self._weights(store) if self.times is None else None
        links = Links(source, target, edge, time, weight)

        keep = torch.ones(len(source), dtype=torch.bool)
        if relation.edge_types:
            keep &= torch.isin(self.edge_types(), torch.tensor(relation.edge_types))
        if types[0] == types[1]:
            keep &= source != target
        if self.origin is not None:
            is_there = index_to_mask(self.origin, self.graph.num_nodes)
            for name, ids in zip(types, (source, target), strict=True):
                if name == self.target:
                    keep &= is_there[ids]
        if not keep.all():
            links = links.take(keep)
        if all(part is None for part in links[2:]):
            pairs = (links.source << 32 | links.target).unique()
            links = Links(pairs >> 32, pairs & LOW)
        if relation.is_flipped:
            links = links._replace(source=links.target, target=links.source)
        return links

    def _ends(self, store: EdgeType | None, end: int, node_type: str) -> Tensor:
        parts = [edges[:2][end].cpu().long() for edges in self.edges(store)]
        if len(parts) == 1:
            return parts[0]
        starts = accumulate(self.sizes(node_type), initial=0)
        return torch.cat([ids + start for ids, start in zip(parts, starts, strict=False)])

    def _link_times(
        self, store: EdgeType | None, types: tuple[str, ...], source: Tensor, target: Tensor
    ) -> Tensor | None:
        if self.times is None:
            return None
        time = self.times.edges.get(store)
        for name, ids in zip(types, (source, target), strict=True):
            if name in self.times.nodes:
                of_ends = self.times.nodes[name][ids]
                time = of_ends if time is None else time.maximum(of_ends)
        return time

    def _weights(self, store: EdgeType | None) -> Tensor | None:
        parts = self.edges(store)
        if all(edges.weight is None for edges in parts):
            return None
        weights = [torch.ones(len(e.source)) if e.weight is None else e.weight for e in parts]
        weight = torch.cat([as_tensor('edge_weight', t).cpu().reshape(-1) for t in weights])
        ids = torch.empty(sum(len(edges.source) for edges in parts), device='meta')
        joined = Edges(ids, ids, 0, weight)
        if (flaw := joined.flaw_of_weights()) is not None:
            warn(f"The edge weights are ignored, as 'edge_weight' {flaw}")
        return weight.float() if flaw is None and joined.has_weights() else None

    def edge_table(
        self, store: EdgeType | None, keys: tuple[str, ...], inputs: Inputs | None = None
    ) -> Graph | None:
        """The attributes `keys` of one type of edge, as features. `None` if one is missing."""
        parts = []
        for data, edges in zip(self.wholes, self.edges(store), strict=True):
            if len(edges.source) == 0:
                continue
            values = edge_store(data, store)
            if not all(key in values for key in keys):
                return None
            columns = [as_features(values[key]).dense().detach().cpu() for key in keys]
            for key, column in zip(keys, columns, strict=True):
                if len(column) != len(edges.source):
                    raise ValueError(
                        f"'{key}' of {store or 'the graph'} has {len(column)} rows, but there are "
                        f'{len(edges.source)} edges'
                    )
            parts.append(Data(x=columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)))
        if inputs is not None and parts and parts[0].x.size(1) != inputs.width:
            raise ValueError(
                f'{list(keys)} of {store or "the graph"} have {parts[0].x.size(1)} columns, but '
                f'training has {inputs.width}'
            )
        return Graph(parts, inputs) if parts else None


def _is_blank(view: Data, column: str) -> bool:
    """Whether a table has the column, with no value in it."""
    values = getattr(view, 'column_values', None)
    if values is None or column not in values.names:
        return False
    return len(values.levels[values.names.index(column)]) == 0
