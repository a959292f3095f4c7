"""The user's graphs as one graph, with its masks and labels."""

from bisect import bisect_right
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import as_graphs, as_node_ids, node_labels
from ..features import as_features, concatenate, sparse_if_it_pays, survey
from ..features.columns import NotFiniteError, Survey
from ..selection import Slots
from ..selection.backends import selection_device
from ..selection.edges import Edges, as_edges, connectivity
from ..selection.select import select_slots
from ..tasks import is_known, read_labels


class Selection(NamedTuple):
    k: int
    second_hop: bool
    flow: str
    backend: str


class Graphs:
    """A graph, or the disjoint union of a list or dataset of them."""

    def __init__(self, data: Any) -> None:
        self.graphs = as_graphs(data)
        parts = [as_features(graph.x) for graph in self.graphs]
        self.sizes = [part.num_rows for part in parts]
        self.starts = list(accumulate(self.sizes, initial=0))[:-1]
        self.x = concatenate(parts)

    def has(self, key: str) -> bool:
        found = [key in graph for graph in self.graphs]
        if any(found) and not all(found):
            raise ValueError(f"Graph {found.index(False)} has no '{key}', but others do")
        return all(found)

    def labelled(self, mask: str, split: int) -> tuple[Tensor, Tensor, Tensor]:
        """The nodes under `mask` (all, without one), those of them with a label, and the labels.

        No other label is read.
        """
        masked, nodes, labels = self.has(mask), [], []
        for graph, size, start in zip(self.graphs, self.sizes, self.starts, strict=True):
            ids = torch.arange(size)
            if masked:
                ids = as_node_ids(mask, graph[mask], size, split).cpu().unique()
            y = node_labels(graph, size).detach()
            labels.append(read_labels(y[ids.to(y.device)].cpu(), ids))
            nodes.append(ids + start)
        if len({y.shape[1:] for y in labels}) > 1:
            raise ValueError("The graphs differ in the number of columns of 'y'")
        ids, y = torch.cat(nodes), torch.cat(labels)
        known = is_known(y)
        return ids, ids[known], y[known]

    def select(
        self, how: Selection, nodes: Tensor, device: torch.device, within: Tensor | None = None
    ) -> Slots:
        """The slots of `nodes`, in the subgraph of the nodes under the mask `within` if given."""
        edges = self._edges(how.flow)
        if how.backend != 'triton':
            device = selection_device(edges, device)
        edges = edges if how.backend == 'numba' else edges.to(device)
        if within is not None and not within.all():
            inside = within.to(edges.source.device)
            keep = inside[edges.source] & inside[edges.target]
            edges = Edges(edges.source.int()[keep], edges.target.int()[keep], edges.num_nodes)
        return select_slots(edges, how.k, nodes, how.second_hop, how.backend)

    def _edges(self, flow: str) -> Edges:
        parts = [
            as_edges(connectivity(graph), size, flow)
            for graph, size in zip(self.graphs, self.sizes, strict=True)
        ]
        if len(parts) == 1:
            return parts[0]
        pairs = list(zip(parts, self.starts, strict=True))
        source = torch.cat([part.source.long() + start for part, start in pairs])
        target = torch.cat([part.target.long() + start for part, start in pairs])
        return Edges(source, target, self.x.num_rows)

    def survey(self, counted: Tensor | None = None) -> Survey:
        """Reads all of `x`, and keeps it in the form that is cheaper to train on."""
        self.x = sparse_if_it_pays(self.x)
        try:
            return survey(self.x, counted)
        except NotFiniteError as error:
            if len(self.graphs) == 1:
                raise
            i = bisect_right(self.starts, error.row) - 1
            raise ValueError(f'{NotFiniteError(error.row - self.starts[i])} of graph {i}') from None
