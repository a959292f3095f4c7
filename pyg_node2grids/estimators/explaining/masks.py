"""Which nodes and features moved one prediction.

Integrated gradients run over the node's grid, from scaled features of zero and no known labels.
Means and components are linear in the nodes around it, so their effects are handed on to those.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.explain import Explanation

from ...devices import CPU, check_memory
from ...encoding import PLAIN, Block, Grids
from ...encoding.blocks import HOPS
from ...encoding.dense import Layout, layout_of
from ...encoding.hops import Around
from ...encoding.neighborhood import Neighborhood
from ...encoding.relations.source import typical_block
from ...encoding.source import SlotSource
from ...encoding.streams.source import Streams
from ...features import as_features, subset
from ...graph import Edges, Graph, known_labels
from ...graph.ids import ID_KEYS
from ...tasks import Task
from ..model import Model
from .gradients import Inputs, explained_outputs, inputs_of, integrate, stream_effects

STEPS = 64


@torch.inference_mode(False)
@torch.enable_grad()
def explain(
    model: Model, graph: Graph, node: Tensor, target: Any, device: torch.device
) -> Explanation:
    """`node` has shape `[1]`. See `Estimator.explain`."""
    encoder, task = model.encoder, model.task
    source, settings = encoder.sources[0], encoder.settings
    has_slots = isinstance(source, SlotSource)  # Only their effects can be handed on to nodes.
    feature_names = encoder.columns.names()
    shape = graph.num_nodes if has_slots else 1, len(feature_names)
    on_path = 4 * STEPS * (1 + settings.k)  # Rows of inputs and their gradients.
    check_memory(
        f"An explanation, with a 'node_mask' of shape {list(shape)},",
        4 * (shape[0] + on_path) * shape[1],
        CPU,
        "Explain the node in a subgraph of three hops around it: see 'k_hop_subgraph'.",
    )
    grids = encoder.encode(graph, node)
    logits = model.infer(grids, device).cpu()
    output = explained_outputs(task, logits, target)
    grid = grids.moved(grids.x.device).batch()
    found = integrate(model, grid, output, _starts(model, grid))
    grid = replace(grid, x=as_features(found.rows[0])).to('cpu')
    read, rows = grid.rows_read()[0], found.rows[0]
    on_rows, on_blocks = found.on_rows[0], found.on_blocks

    of_rows = found.of_rows[0].sum(1)
    effects = {'center': float(of_rows[0])} | (
        {'slots': float(of_rows[1:].sum())} if has_slots else {}
    )
    if isinstance(source, Streams) and source.kept:
        by_column = stream_effects(source, encoder.request(graph, node), found)[0].tolist()
        named = zip(source.names(), by_column, strict=True)
    else:
        named = zip(
            grid.blocks, (float(found.effects(name).sum()) for name in grid.blocks), strict=True
        )
    for name, effect in named:
        effects[name] = effects.get(name, 0.0) + effect
    explanation = Explanation(
        block_effects=effects,
        index=node,
        prediction=task.predict(logits),
        target_name=str((task.names or range(task.out_channels))[int(output)]),
        num_nodes=graph.num_nodes,
    )
    if graph.target.has_ids:
        explanation.update(
            {key: graph.target.ids[key] for key in ID_KEYS if key in graph.target.ids}
        )
    if not has_slots:
        return explanation

    features = torch.zeros(graph.num_nodes, rows.size(1))
    labels = torch.zeros(graph.num_nodes)
    features.index_add_(0, read, on_rows * rows)

    layout = layout_of(grids)
    if layout.labels:
        slots = _labels(on_blocks['slots']) * _labels(grid.blocks['slots'])
        labels.index_add_(0, read[1:], slots[:, : layout.labels].sum(1))
    if layout.labels or layout.summaries:
        ids, weights = _weights_in_means(model, graph, node)
    if isinstance(source, Neighborhood) and (basis := source.columns.basis) is not None:
        on_own, on_means = _component_gradients(on_blocks, layout, source.num_counts)
        is_filled = F.pad(grid.slots[0] >= 0, (1, 0), value=True)[:, None]
        features.index_add_(0, read, (on_own @ basis) * rows * is_filled)
        for part, x in subset(grids.x, ids).chunks():
            features[ids[part]] += (weights[:, part].t() @ on_means @ basis) * x.dense().cpu()
    if layout.labels:
        known = known_labels(graph.target, ids, task, settings.split) * (ids != node)[:, None]
        labels[ids] += _label_effects(grid, on_blocks, layout, task, weights, known)

    edges = graph.edges(settings.flow).to(torch.device('cpu'))
    edge_index = torch.stack([edges.source, edges.target]).long()
    edge_mask = _edge_mask(edges, int(node), features.sum(1) + labels)
    if settings.flow == 'target_to_source':
        edge_index = edge_index.flip(0)
    if settings.flow == 'both':  # Each edge stands twice, and has the larger effect.
        edge_index = edge_index[:, : edge_index.size(1) // 2]
        edge_mask = edge_mask.view(2, -1).amax(0)
    masks = {'node_mask': features, 'label_mask': labels, 'edge_mask': edge_mask}
    return explanation.update(masks | {'edge_index': edge_index, 'feature_names': feature_names})


def _starts(model: Model, grid: Grids) -> Inputs:
    """Where the way to one `grid` starts, the same for each step."""
    card_means = layout_of(grid).card_means
    counts = getattr(model.encoder.sources[0], 'num_counts', 1)
    starts = {}
    for (name, part), values in inputs_of(grid).items():
        start: Any = torch.zeros_like(values)
        if part == 'columns' and name not in PLAIN:
            start = typical_block(model.encoder.channels[name], 1).columns
        elif part == 'columns':  # The numbers of neighbours and of words stay as they are.
            for first in (0, card_means if name == 'slots' else 0):
                start[..., first : first + counts] = values[..., first : first + counts]
        starts[name, part] = start.expand(STEPS, -1, -1)
    return starts


def _labels(block: Block) -> Tensor:
    """`[rows, labels]`, of the block of one grid."""
    assert block.labels is not None
    return block.labels[0]


def _columns(block: Block) -> Tensor:
    assert block.columns is not None
    return block.columns[0]


def _weights_in_means(model: Model, graph: Graph, node: Tensor) -> tuple[Tensor, Tensor]:
    """The `m` nodes within two hops, and `[2 + k, m]`: the weight of each in each mean.

    The means are those of the two hops, and then that on the card of each slot.
    """
    request = model.encoder.request(graph, node)
    topology = request.topology()
    around = Around(topology.neighbors, node, topology.slots(node, request.k), True, True)
    shape = len(around.degree), HOPS + request.k
    values = torch.zeros(shape, device=around.device, requires_grad=True)
    one_hop = around.hops.first_means(values)
    ((_, both_hops),) = around.hops.means(one_hop)
    of_slots = one_hop[around.slots[0], HOPS:].diagonal() * (around.weights[0, 1:, 0] > 0)
    total = both_hops[0].diagonal().sum() + of_slots.sum()
    weights = torch.autograd.grad(total, values)[0].t().cpu()
    at = weights.any(0).nonzero().view(-1)
    return around.nodes.cpu()[at], weights[:, at]


def _component_gradients(
    on_blocks: dict[str, Block], layout: Layout, counts: int
) -> tuple[Tensor, Tensor]:
    """For the components of centre and slots, `[1 + k, d]`, and of the means, `[2 + k, d]`."""
    width = 1 + layout.card_components
    on_slots, on_card_means = _columns(on_blocks['slots']).tensor_split([width], dim=1)
    on_own = torch.cat([_columns(on_blocks['center']), on_slots])

    def components(columns: Tensor) -> Tensor:
        return F.pad(columns, (0, layout.summaries - columns.size(1)))[:, counts:]

    on_means = [components(_columns(on_blocks['summaries'])), components(on_card_means)]
    return components(on_own), torch.cat(on_means)


def _label_effects(
    grid: Grids,
    on_blocks: dict[str, Block],
    layout: Layout,
    task: Task,
    weights: Tensor,
    known: Tensor,
) -> Tensor:
    """`[m]`: the effect of each of the `known` labels, `[m, c + 1]`, through the means."""
    means = _labels(grid.blocks['labels'])
    on_means = _labels(on_blocks['labels'])
    typical = task.typical_input().expand(HOPS, -1)
    if layout.card_labels:  # A card has its mean times the log count, with nothing taken off.
        cards = _labels(grid.blocks['slots'])[:, layout.labels :]
        on_cards = _labels(on_blocks['slots'])[:, layout.labels :].clone()
        on_cards[:, :-1] *= cards[:, -1:]
        means = torch.cat([means, cards])
        on_means = torch.cat([on_means, on_cards])
        typical = F.pad(typical, (0, 0, 0, len(means) - HOPS))
    # Each label in a mean gets its own part of the mean, and its weight's part of the count.
    effects = on_means[:, :-1] @ known[:, :-1].t()
    effects -= (on_means[:, :-1] * typical).sum(1, keepdim=True)
    effects += on_means[:, -1:] * means[:, -1:]
    shares = F.normalize(weights[: len(means)] * known[:, -1], p=1, dim=1)
    return (shares * effects).sum(0)


def _edge_mask(edges: Edges, node: int, effect: Tensor) -> Tensor:
    """Each node's effect lies on its edges to `node`, or else on those to its neighbours."""
    is_near = torch.zeros(edges.num_nodes, dtype=torch.bool)
    is_near[edges.source[edges.target == node]] = True
    on_path = (edges.target == node) | (is_near[edges.target] & ~is_near[edges.source])
    mask = effect.abs()[edges.source] * (on_path & (edges.source != node))
    return mask / mask.max().clamp(min=1e-30) if len(mask) else mask
