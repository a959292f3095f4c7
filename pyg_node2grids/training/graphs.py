"""The user's graphs as one graph, with its masks and labels."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..checks import as_graphs, as_node_ids, node_labels
from ..features import SparseFeatures, as_features, concatenate
from ..selection.edges import Edges, as_edges, connectivity
from ..selection.select import select_rows, selection_device
from .settings import Settings

SCAN_ELEMENTS = 2**22


class Graphs:
    """A graph, or the disjoint union of a list or dataset of them."""

    def __init__(self, data: Any, settings: Settings) -> None:
        self.graphs = as_graphs(data)
        self.settings = settings
        parts = [as_features(graph.x) for graph in self.graphs]
        self.sizes = [part.num_rows for part in parts]
        self.starts = list(accumulate(self.sizes, initial=0))[:-1]
        self.x = concatenate(parts)

    def has(self, key: str) -> bool:
        found = [key in graph for graph in self.graphs]
        if any(found) and not all(found):
            raise ValueError(f"Graph {found.index(False)} has no '{key}', but others do")
        return all(found)

    def labelled(self, mask: str) -> tuple[Tensor, Tensor, Tensor]:
        """The nodes under `mask` (all, without one), those of them with a label, and the labels.

        No other label is read. Labels are `[n]` class ids, or `[n, c]` with -1 where unknown.
        """
        masked, nodes, labels = self.has(mask), [], []
        for graph, size, start in zip(self.graphs, self.sizes, self.starts, strict=True):
            ids = torch.arange(size)
            if masked:
                ids = as_node_ids(mask, graph[mask], size, self.settings.split).cpu().unique()
            y = node_labels(graph, size).detach()
            labels.append(_check_labels(y[ids.to(y.device)].cpu(), ids))
            nodes.append(ids + start)
        if len({y.shape[1:] for y in labels}) > 1:
            raise ValueError("The graphs differ in the number of columns of 'y'")
        ids, y = torch.cat(nodes), torch.cat(labels)
        known = y >= 0 if y.dim() == 1 else (y >= 0).any(1)
        return ids, ids[known], y[known]

    def select(
        self, nodes: Tensor, k: int, device: torch.device, within: Tensor | None = None
    ) -> Tensor:
        """The int32 rows of `nodes`, in the subgraph of the nodes `within` if given."""
        s = self.settings
        edges = self._edges()
        if within is not None and len(within) < edges.num_nodes:
            inside = torch.zeros(edges.num_nodes, dtype=torch.bool, device=edges.source.device)
            inside[within] = True
            keep = inside[edges.source] & inside[edges.target]
            edges = Edges(edges.source.int()[keep], edges.target.int()[keep], edges.num_nodes)
        if device.type == 'cuda' and selection_device(edges).type != 'cuda':
            device = torch.device('cpu')
        return select_rows(edges, k, nodes, s.second_hop, s.backend, device=device).int()

    def _edges(self) -> Edges:
        parts = [
            as_edges(connectivity(graph), size, self.settings.flow)
            for graph, size in zip(self.graphs, self.sizes, strict=True)
        ]
        if len(parts) == 1:
            return parts[0]
        pairs = list(zip(parts, self.starts, strict=True))
        source = torch.cat([part.source.long() + start for part, start in pairs])
        target = torch.cat([part.target.long() + start for part, start in pairs])
        return Edges(source, target, self.x.num_rows)

    def check_finite(self) -> None:
        for i, graph in enumerate(self.graphs):
            row = _first_bad_row(graph.x)
            if row is not None:
                where = f' of graph {i}' if len(self.graphs) > 1 else ''
                raise ValueError(f"'x' has a NaN or infinite value in row {row}{where}")


def _first_bad_row(x: Any) -> int | None:
    features = as_features(x)
    if isinstance(features, SparseFeatures):
        bad = ~features.value.isfinite()
        return int(features.rows()[bad][0]) if bad.any() else None
    if not features.dense().is_floating_point() or features.num_rows == 0:
        return None
    step = max(SCAN_ELEMENTS // features.width, 1)
    for i, part in enumerate(features.dense().detach().split(step)):
        if not torch.stack(part.aminmax()).isfinite().all():  # One pass, and no copy.
            return i * step + int((~part.isfinite()).any(1).nonzero()[0])
    return None


def _check_labels(y: Tensor, ids: Tensor) -> Tensor:
    if y.dim() == 2 and y.size(1) == 1:
        y = y[:, 0]
    y = y.masked_fill(y.isnan(), -1) if y.is_floating_point() else y.long()
    bad = (y != y.long()) | (y > 1 if y.dim() == 2 else False)
    if bad.any():
        raise ValueError(
            "'y' must hold class ids, or columns of 0 and 1, with NaN or -1 where unknown "
            f'(got {y[bad][0].item()} for node {int(ids[bad.nonzero()[0, 0]])})'
        )
    y = y.clamp(min=-1)
    return y.long() if y.dim() == 1 else y.to(torch.int8)
