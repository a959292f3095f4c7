"""`SlotSource`, the base of the sources that select slots along the edges of a `Data`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..checks import as_node_ids
from ..devices import CPU
from ..graph import Edges, Graph
from ..graph.edges import DIRECTIONS
from ..selection import Slots
from ..selection.topology import Topology, check_table
from .effects import Gradients, Named, Place, of_features, own_place, step_of
from .grids import Grids
from .needs import Needs
from .request import EncoderSettings, Request
from .source import Source


@dataclass(frozen=True)
class SlotSource(Source):
    """A source whose slots hold nodes, so that effects can be handed on to nodes and edges."""

    is_weighted: bool  # Whether training read edge weights.

    has_slots = True
    ignores = ('include_cutoff',)

    @classmethod
    def reads(cls, graph: Graph, settings: EncoderSettings) -> bool:
        return graph.node_type is None and graph.time_attr is None

    def needs(self, graph: Graph) -> Needs:
        return Needs({None: ('edge_weight',)} if self.is_weighted else {})

    def select(self, request: Request) -> tuple[Topology, Slots]:
        """Returns the edges that are read, and the slots of the requested nodes."""
        nodes, table, settings = request.nodes, request.table, request.settings
        topology = request.topology(self.is_weighted)
        if table is not None:
            # This raises the usual error for any node that the table lacks.
            as_node_ids('nodes', nodes[nodes >= table.num_nodes], table.num_nodes)
            check_table(table, request.graph, settings.flow, settings.rank == 'walk')
        return topology, topology.slots(nodes, request.k)

    def exact_inputs(self, request: Request, grids: Grids, later: list[Any]) -> list[Any]:
        return [request.digest(self.columns.features(request.graph.raw)), grids.slots, *later]

    def named_effects(
        self, request: Request, gradients: Gradients, left: dict[str, Tensor]
    ) -> Iterator[Named]:
        return HopEffects(self, request, gradients).named()

    def node_effects(
        self, request: Request, grids: Grids, gradients: Gradients
    ) -> tuple[Tensor, Tensor]:
        """Returns the effects on one prediction of all features, `[N, f]`, and labels, `[N]`."""
        features = torch.zeros(request.graph.num_nodes, grids.x.width)
        features.index_add_(0, grids.rows_read()[0].cpu(), gradients.on_rows[0] * gradients.rows[0])
        return features, torch.zeros(len(features))

    def masks(self, request: Request, grids: Grids, gradients: Gradients) -> dict[str, Any]:
        """Returns the effects on all nodes' features and labels, and along all edges."""
        features, labels = self.node_effects(request, grids, gradients)
        flow = request.settings.flow
        edges = request.graph.edges(flow).to(CPU)
        edge_index = torch.stack([edges.source, edges.target]).long()
        edge_mask = _edge_mask(edges, int(request.nodes), features.sum(1) + labels)
        if flow == 'target_to_source':
            edge_index = edge_index.flip(0)
        if flow == 'both':  # Each edge stands twice, and has the larger effect.
            edge_index = edge_index[:, : edge_index.size(1) // 2]
            edge_mask = edge_mask.view(2, -1).amax(0)
        masks = {'node_mask': features, 'label_mask': labels, 'edge_mask': edge_mask}
        return masks | {'edge_index': edge_index, 'feature_names': self.columns.names()}


def step_along(graph: Graph, flow: str, is_weighted: bool) -> Place:
    """Returns the place in which each node of a `Data` reads its neighbours."""
    edges = graph.edges(flow)
    edges = edges if is_weighted else edges._replace(weight=None)
    return step_of(edges.take(edges.source != edges.target), graph.num_nodes, graph.num_nodes)


class HopEffects:
    """The effects of the features of `n` nodes, and of the nodes one hop and two hops away.

    Attributes:
        own: The place in which each of the `n` nodes reads itself.
        step: The place in which each node of the graph reads its neighbours.
        neighbors: The words for those neighbours.
        places, names: The places in which the `n` nodes read the first hop and the second, and the
            words for each. A source may add more.
        pools: A mask of shape `[n, 2, k]`, with a 1 for the slots of each hop.
        of_own: The effects of the nodes' own features, of shape `[n, f]`.
        of_hops: The effects of the features in each hop, of shape `[n, 2, f]`.
    """

    def __init__(self, source: SlotSource, request: Request, gradients: Gradients) -> None:
        graph = request.graph
        self.columns, self.raw = source.columns, graph.raw
        self.own = own_place(request.nodes, graph.num_nodes)
        self.step = step_along(graph, request.settings.flow, source.is_weighted)
        self.neighbors = _name_of_neighbors(graph, request.settings.flow)
        self.names = [f'among {self.neighbors}', 'two hops away']
        self.places = [self.own @ self.step, self.own @ self.step @ self.step]
        weights = request.topology().slots(request.nodes, request.k).pool_weights().cpu()
        self.pools = (weights[:, 1:] > 0).float().transpose(1, 2)
        self.of_own = gradients.of_rows[:, 0].clone()
        self.of_hops = self.pools @ gradients.of_rows[:, 1:]

    def named(self) -> Iterator[Named]:
        """Yields the columns of the nodes' own features, and of their means in each hop."""
        yield of_features('{}', self.columns, self.raw, self.own, self.of_own)
        for hop, where in enumerate(self.names):
            name = f'mean of {{}} {where}'
            yield of_features(name, self.columns, self.raw, self.places[hop], self.of_hops[:, hop])


def _name_of_neighbors(graph: Graph, flow: str) -> str:
    """Returns the words for the neighbours under `flow`, with their direction if that matters."""
    if flow in DIRECTIONS and graph.is_directed():
        return f'{DIRECTIONS[flow]} neighbours'
    return 'neighbours'


def _edge_mask(edges: Edges, node: int, effect: Tensor) -> Tensor:
    """Returns the size of the effect along each edge, scaled so that the largest is 1.

    A neighbour's `effect` lies on its edges to `node`, and that of any other node on its edges to
    the neighbours.
    """
    is_near = torch.zeros(edges.num_nodes, dtype=torch.bool)
    is_near[edges.source[edges.target == node]] = True
    on_path = (edges.target == node) | (is_near[edges.target] & ~is_near[edges.source])
    mask = effect.abs()[edges.source] * (on_path & (edges.source != node))
    return mask / mask.max().clamp(min=1e-30) if len(mask) else mask
