"""Joins the sources of blocks into the grids of a graph with one type of node and of edge."""

import torch
from torch import Tensor

from ..devices import check_memory
from ..files import checksum
from ..graph.graph import Graph
from ..graph.known_labels import known_labels
from ..selection import Slots
from ..selection.topology import Topology
from .blocks import Block
from .cards import Cards, CardSlots, center_weights, label_weights
from .dense import HOPS
from .grids import NodeGrids
from .hops import row_sums
from .label_means import label_means
from .neighborhood import Neighborhood
from .placement import ScaledFeatures
from .state import State
from .summaries import Summaries, summarize


def plain_grids(
    state: State,
    graph: Graph,
    x: ScaledFeatures,
    topology: Topology,
    nodes: Tensor,
    k: int,
    dtype: torch.dtype,
) -> NodeGrids:
    """The grids of `nodes`, with `k` slots and with means in `dtype`. Two hops are read."""
    options, layout = state.options, state.layout
    slots = _slots(graph, topology, nodes, k)
    if options.fusion is not None:
        return NodeGrids(x, nodes, slots.ids, options.fusion.weights(torch.float, x.device))

    num_means = HOPS * (layout.labels + layout.summaries)
    check_memory(
        f'The context of {len(nodes):,} nodes',
        len(nodes)
        * (num_means * dtype.itemsize + 4 * (layout.card_labels + 2 * layout.card_means)),
        topology.neighbors.degree.device,
        "Pass 'use_labels=False' or 'summaries=False', or ask for fewer nodes at a time.",
    )
    has_cards = options.card_channels > 0
    around = Neighborhood(topology.neighbors, nodes, slots, num_means > 0, has_cards)

    summaries = _summaries(state, graph, x, topology, around, nodes, dtype)
    means = {}
    if layout.summaries:
        means['summaries'] = Block(summaries['means'])

    known = label_sums = own_weights = None
    if layout.labels and state.task is not None:
        known = known_labels(graph, around.nodes.to(around.device), state.task, options.split)
        returns = around.hops.returns(known)  # Its sort is done before more memory is taken.
        if has_cards:
            edges = label_weights(around.edges)
            label_sums = row_sums(edges, known)
            own_weights = center_weights(edges, around.centers, around.slots, known)
        typical = state.task.typical_input().to(around.device)
        sums = around.hops.label_sums(known, returns, label_sums)
        means['labels'] = Block(labels=label_means(sums, len(nodes), typical, dtype))

    cards = Cards(summaries['columns'], known, summaries.get('column_means'), label_sums)
    center = Block(cards.columns[around.centers, None], weights=around.weights[:, :1, :1])
    card_slots = CardSlots(cards, around.centers, around.slots, around.weights[:, 1:], own_weights)
    return NodeGrids(x, nodes, slots.ids, None, {'center': center, **means}, {'slots': card_slots})


# A graph that is fitted on again and again, as under `bind`, keeps the next two for all its nodes.
# They are dicts of tensors, so that they travel with it to other processes.


def _slots(graph: Graph, topology: Topology, nodes: Tensor, k: int) -> Slots:
    if not graph.is_reused:
        return topology.slots(nodes, k)
    key = 'slots', checksum([topology.how, k])
    kept = graph.once(key, lambda: vars(topology.slots(torch.arange(graph.num_nodes), k)))
    return Slots(**kept)[nodes]


def _summaries(
    state: State,
    graph: Graph,
    x: ScaledFeatures,
    topology: Topology,
    around: Neighborhood,
    nodes: Tensor,
    dtype: torch.dtype,
) -> Summaries:
    columns, card_channels = state.columns, state.options.card_channels
    if not graph.is_reused or columns.basis is None:
        return summarize(around, x.x, columns, card_channels, dtype)

    def of_all_nodes() -> Summaries:
        everyone = torch.arange(graph.num_nodes)
        slots = _slots(graph, topology, everyone, around.slots.size(1))
        whole = Neighborhood(topology.neighbors, everyone, slots, True, False)
        return summarize(whole, x.x, columns, card_channels, torch.float)

    key = 'summaries', checksum([topology.how, columns.to_dict(), card_channels])
    kept = graph.once(key, of_all_nodes)
    found: Summaries = {'means': kept['means'][nodes], 'columns': kept['columns'][around.nodes]}
    if 'column_means' in kept:
        found['column_means'] = kept['column_means'][around.nodes]
    return found
