"""The user's graphs as one graph, with its masks and labels."""

import warnings
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import index_to_mask

from ..checks import as_graphs, as_node_ids, named_nodes
from ..features import Features, as_features, concatenate, features_of
from ..features.named import Schema
from ..features.read import lost_features
from ..labels import Labels, join_labels, read_labels
from ..selection import Selection
from ..selection.edges import Edges, edges_of, join_edges
from ..selection.topology import OfEdges, Topology
from ..tasks import Classes, Task

T = TypeVar('T')

MEMO = '_node2grids_memo'  # A dict of this name on a graph keeps its label-free work between fits.


class Inputs(NamedTuple):
    """The features that a model was trained on."""

    width: int  # 0 if there were none.
    schema: Schema | None = None


class Graphs:
    """A graph, or the disjoint union of a list or dataset of them.

    `x` has the columns of `inputs`. Without features it is one column of zeros.
    """

    def __init__(self, data: Any, inputs: Inputs | None = None, num_nodes: int | None = None):
        self.graphs = as_graphs(data)
        self.memo: dict[Hashable, Any] | None = getattr(self.graphs[0], MEMO, None)
        needs_x = self.has('x') if inputs is None else inputs.width > 0
        parts = [features_of(g) if needs_x else _no_features(g, num_nodes) for g in self.graphs]
        schemas = [Schema.of(g, x.width) for g, x in zip(self.graphs, parts, strict=True)]
        if inputs is None:
            named = [schema for schema in schemas if schema is not None]
            schema = Schema.union(named) if named else None
            inputs = Inputs(len(schema.names) if schema else parts[0].width * needs_x, schema)
            if not needs_x and (hint := lost_features(self.graphs[0], parts[0].num_rows)):
                if 'node_type' in self.graphs[0]:
                    raise ValueError(f"The graph has no node features 'x'. {hint}")
                warnings.warn(f"The graph has no node features 'x'. {hint}", stacklevel=2)
        self.inputs = inputs
        self._edges: dict[str, Edges] = {}
        self.sizes = [part.num_rows for part in parts]
        self.starts = list(accumulate(self.sizes, initial=0))[:-1]
        self.x = concatenate([self._aligned(*pair) for pair in zip(parts, schemas, strict=True)])

    def _aligned(self, x: Features, given: Schema | None) -> Features:
        width, schema = self.inputs
        if width and x.width != width and (schema is None or given is None):
            raise ValueError(f"'x' has {x.width} features, but training has {width}")
        return x if schema is None else schema.align(x, given or schema)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if self.memo is None:
            return make()
        if key not in self.memo:
            self.memo[key] = make()
        return self.memo[key]

    def has(self, key: str) -> bool:
        found = [key in graph for graph in self.graphs]
        if any(found) and not all(found):
            raise ValueError(f"Graph {found.index(False)} has no '{key}', but others do")
        return all(found)

    def _each(self) -> Iterator[tuple[Data, int, int]]:
        return zip(self.graphs, self.sizes, self.starts, strict=True)

    def masked(self, key: str, split: int) -> Tensor:
        """The sorted nodes under the attribute `key`."""
        if not self.has(key):
            raise ValueError(f"No attribute '{key}' among {sorted(self.graphs[0].keys())}")
        parts = [
            as_node_ids(key, graph[key], size, split).cpu().unique() + start
            for graph, size, start in self._each()
        ]
        return torch.cat(parts)

    def nodes(self, nodes: Any, split: int) -> Tensor:
        """Reads the argument `nodes` of an estimator."""
        if nodes is None:
            return torch.arange(self.x.num_rows)
        if isinstance(nodes, str) and (self.has(nodes) or not self.has('node_names')):
            return self.masked(nodes, split)
        graph = self.graphs[0] if len(self.graphs) == 1 else Data()
        return named_nodes('nodes', nodes, graph, self.x.num_rows, split).cpu()

    def labels(self, nodes: Tensor) -> Labels:
        """Of the sorted `nodes`. No other label is read."""
        cuts = torch.searchsorted(nodes, torch.tensor(self.starts[1:], dtype=torch.long))
        parts = list(zip(self._each(), nodes.tensor_split(cuts), strict=True))
        return join_labels(
            [
                read_labels(graph, size, ids - start)._replace(nodes=ids)
                for (graph, size, start), ids in [p for p in parts if len(p[1])] or parts[:1]
            ]
        )

    def label_notes(self, nodes: Tensor, task: Task, split: int) -> Tensor:
        """`Task.notes` of the sorted `nodes`, with zeros outside `train_mask`."""
        nodes, notes = nodes.cpu(), torch.zeros(len(nodes), task.out_channels + 1)
        if not any('train_mask' in graph and 'y' in graph for graph in self.graphs):
            return notes
        try:
            at = self._under_train_mask(nodes, split).nonzero().view(-1)
            y = task.encode(self.labels(nodes[at])) if len(at) else at
        except (ValueError, TypeError) as error:  # A prediction does not need them.
            warnings.warn(f'No labels are used as input. {error}', stacklevel=2)
            return notes
        if isinstance(task, Classes) and (is_new := y >= task.out_channels).any():
            warnings.warn(
                f"{int(is_new.sum())} labels under 'train_mask' are of classes that the model does "
                'not know, and are not used as input',
                stacklevel=2,
            )
            y = y.masked_fill(is_new, task.unknown)
        size = max(2**22 // task.out_channels, 1)
        for rows, part in zip(at.split(size), y.split(size), strict=True) if len(at) else ():
            notes[rows] = task.notes(part)
        return notes

    def _under_train_mask(self, nodes: Tensor, split: int) -> Tensor:
        masks = []
        for graph, size, _ in self._each():
            mask = graph['train_mask'] if 'train_mask' in graph and 'y' in graph else []
            # A plain mask is not scanned, so that one node's latency is not the graph's size.
            if not (isinstance(mask, Tensor) and (mask.dtype, mask.shape) == (torch.bool, (size,))):
                mask = index_to_mask(as_node_ids('train_mask', mask, size, split), size)
            masks.append(mask)
        mask = masks[0] if len(masks) == 1 else torch.cat([mask.cpu() for mask in masks])
        return mask[nodes.to(mask.device)].cpu()

    def edges(self, flow: str) -> Edges:
        if flow not in self._edges:
            parts = [edges_of(graph, size, flow) for graph, size, _ in self._each()]
            self._edges[flow] = join_edges(parts)
        return self._edges[flow]

    def topology(self, how: Selection, device: torch.device) -> Topology:
        return self.once((how, device), lambda: OfEdges(self.edges(how.flow), how, device))

    def describe_row(self, row: int) -> str:
        i = bisect_right(self.starts, row) - 1
        return f'row {row}' if len(self.graphs) == 1 else f'row {row - self.starts[i]} of graph {i}'


def _no_features(graph: Data, num_nodes: int | None) -> Features:
    if graph.x is not None:
        raise ValueError("The model was trained without features, but this graph has an 'x'")
    if 'num_nodes' in graph:
        num_nodes = graph.num_nodes
    elif num_nodes is None:
        num_nodes = len(graph.y) if hasattr(graph.y, '__len__') else graph.num_nodes
    return as_features(torch.zeros(1, 1).expand(num_nodes or 0, 1))
