"""Joins the typed blocks into grids: beside those of a plain graph, or in their place."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...features.scaling import digest
from ...graph.known_labels import known_labels
from ...graph.relations import flaw_of
from ..blocks import Block, Channels
from ..cards import Cards, CardSlots
from ..grids import NodeGrids
from ..placement import ScaledFeatures
from .hops import allocate
from .indexes import Indexes
from .reader import Reader, warn_of_missing
from .source import TypedBlocks

if TYPE_CHECKING:
    from ..state import State


def centers_only(state: 'State', indexes: Indexes, nodes: Tensor) -> NodeGrids:
    """Grids with the centres' features, and with no slots of a plain graph."""
    graph = indexes.graph
    table = graph.table(graph.target, state.inputs)
    x = state.columns.inputs(table, may_convert=4 * len(nodes) > table.num_nodes)
    scaled = ScaledFeatures(x, state.columns.scaler, torch.float)
    n = len(nodes)
    slots = torch.zeros(n, 0, dtype=torch.int32)
    center = Block(torch.zeros(n, 1, 1), weights=torch.ones(n, 1, 1))
    cards = Cards(torch.zeros(1, 1).expand(table.num_nodes, 1))
    no_cards = CardSlots(cards, nodes, slots, torch.zeros(n, 0, 2))
    return NodeGrids(scaled, nodes, slots, None, {'center': center}, {'slots': no_cards})


def with_typed_blocks(
    grids: NodeGrids, state: 'State', indexes: Indexes | None, nodes: Tensor, progress: bool
) -> NodeGrids:
    """Without `indexes`, the edges are those of a table, which has none of their attributes."""
    typed = state.typed
    assert typed is not None
    attributes = [key for key in typed.edge_keys.get(None, ()) if key == 'edge_attr']
    if any(relation.edge_types for relation in typed.relations):
        attributes.append('edge_type')
    if typed.node_types:
        attributes.append('node_type')
    obstacle = _obstacle(indexes, attributes)
    if indexes is not None and obstacle is None:
        reader = Reader(typed, indexes, state.options.k)
        made = TypedBlocks(reader, state.options, state.task, nodes, progress)
        return replace(grids, blocks=grids.blocks | made.blocks, cards=grids.cards | made.slots)

    if typed.is_alone:  # No other blocks would be left.
        raise ValueError(f'The model was trained with {attributes}, but {obstacle}')
    warn_of_missing(attributes, str(obstacle))
    channels = state.channels
    blank = {name: typical_block(channels[name], len(nodes)) for name in typed.channels}
    return replace(grids, blocks=grids.blocks | blank)


def _obstacle(indexes: Indexes | None, attributes: list[str]) -> str | None:
    """Why no typed block can be made of a `Data`, on whose `attributes` a model was trained."""
    if indexes is None:
        return "a 'NeighborTable' holds none of them"
    graph = indexes.graph.graph
    if 'edge_type' in attributes and not graph.has('edge_type'):
        return 'this graph lacks them'
    return next(filter(None, (flaw_of(graph.wholes, key) for key in attributes)), None)


def typical_block(channels: Channels, n: int) -> Block:
    """One that tells a net nothing: mean columns, no labels, and empty slots."""
    values = allocate((n, channels.rows, channels.width), torch.float)
    values[:] = torch.tensor(channels.shift).view(-1, channels.width)
    if channels.kind == 'cards':
        values = torch.nn.functional.pad(values, (0, 1))
    return Block.of(values, channels)


def exact_inputs(state: 'State', indexes: Indexes) -> list[object]:
    """The values that the typed blocks follow from, for a fingerprint."""
    typed, graph = state.typed, indexes.graph
    assert typed is not None
    found: list[object] = [list(indexes.links(relation)) for relation in typed.relations]
    tables = [graph.table(name, columns.inputs) for name, columns in typed.nodes.items()]
    for table, columns in zip(tables, typed.nodes.values(), strict=True):
        found.append(digest(columns.steps(table, may_convert=False)))
    for store, keys in typed.edge_keys.items():
        edges = graph.edge_table(store, keys)
        found.append(None if edges is None else digest(edges.x))
    found += [graph.dates(name, columns) for name, columns in typed.dates.items()]
    if typed.node_types:
        found.append(graph.node_types())
    if graph.times is not None:
        found.append(graph.times.examples)
    if typed.label_delay is not None and state.task is not None:
        found.append(
            known_labels(graph.graph, torch.arange(graph.graph.num_nodes), state.task, None)
        )
    return found
