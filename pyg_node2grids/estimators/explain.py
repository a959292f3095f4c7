"""Which nodes and features moved one prediction.

Integrated gradients run over the node's grid, from scaled features of zero and no known labels.
Means and components are linear in the nodes around it, so their effects are handed on to those.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.explain import Explanation

from ..devices import CPU, check_memory
from ..encoding import PLAIN, Block, Grids
from ..encoding.blocks import HOPS, LEVEL, STREAMS
from ..encoding.dense import Layout, layout_of
from ..encoding.hops import Around
from ..encoding.neighborhood import Neighborhood
from ..encoding.relations.source import typical_block
from ..encoding.source import SlotSource
from ..encoding.streams.source import Streams
from ..features import as_features, subset
from ..graph import Edges, Graph, known_labels
from ..graph.ids import ID_KEYS
from ..tasks import Classes, Regression, Task
from .model import Model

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
    names = list(task.names or range(task.out_channels))
    if target is None:
        target = names[0 if isinstance(task, Regression) else int(logits.argmax())]
    if target not in names:
        raise ValueError(f"'target' must be one of {names} (got {target!r})")

    grid = grids.moved(grids.x.device).batch()
    read = grid.rows_read()[0].cpu()
    rows = grid.x.take(read).dense()
    grid = grid.over(as_features(rows))
    starts = _starts(model, grid.to('cpu'))
    on_rows, on_blocks = _mean_gradients(model, grid.to(device), starts, names.index(target))
    grid = grid.to('cpu')
    effects = _block_effects(grid, starts, on_rows, on_blocks)
    if isinstance(source, Streams) and source.kept:
        of_ranks = _columns(on_blocks[STREAMS]) * (
            _columns(grid.blocks[STREAMS]) - starts[STREAMS][0]
        )
        on_level = _columns(on_blocks[LEVEL]) if LEVEL in on_blocks else None
        (found,) = source.by_column(encoder.request(graph, node), of_ranks, on_level).tolist()
        effects = defaultdict(float, center=effects['center'])
        for name, effect in zip(source.names(), found, strict=True):
            effects[name] += effect
    explanation = Explanation(
        block_effects=dict(effects),
        index=node,
        prediction=task.predict(logits),
        target_name=str(target),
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
    features.index_add_(0, read, on_rows * rows.cpu())

    layout = layout_of(grids)
    if layout.labels:
        slots = _labels(on_blocks['slots']) * _labels(grid.blocks['slots'])
        labels.index_add_(0, read[1:], slots[:, : layout.labels].sum(1))
    if layout.labels or layout.summaries:
        ids, weights = _weights_in_means(model, graph, node)
    if isinstance(source, Neighborhood) and (basis := source.columns.basis) is not None:
        on_own, on_means = _component_gradients(on_blocks, layout, source.num_counts)
        is_filled = F.pad(grid.slots[0] >= 0, (1, 0), value=True)[:, None]
        features.index_add_(0, read, (on_own @ basis) * rows.cpu() * is_filled)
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


def _starts(model: Model, grid: Grids) -> dict[str, Tensor]:
    """Where the path starts, for the columns of each block of one `grid`."""
    card_means = layout_of(grid).card_means
    counts = getattr(model.encoder.sources[0], 'num_counts', 1)
    starts = {}
    for name, block in grid.blocks.items():
        if block.columns is None:
            continue
        if name not in PLAIN:
            starts[name] = _columns(typical_block(model.encoder.channels[name], 1))[None]
            continue
        stays = torch.zeros(block.columns.size(2))
        stays[:counts] = 1  # The numbers of neighbours and of words stay as they are.
        if name == 'slots' and card_means:
            stays[card_means : card_means + counts] = 1
        starts[name] = block.columns * stays
    return starts


def _block_effects(
    grid: Grids,
    starts: dict[str, Tensor],
    on_rows: Tensor,
    on_blocks: dict[str, Block],
) -> dict[str, float]:
    of_rows = (on_rows * grid.x.dense()).sum(1)
    effects = {'center': float(of_rows[0]), 'slots': float(of_rows[1:].sum())}
    for name, block in grid.blocks.items():
        effect = effects.get(name, 0.0)
        if block.columns is not None:
            effect += float((_columns(on_blocks[name]) * (block.columns - starts[name])).sum())
        if block.labels is not None:
            effect += float((_labels(on_blocks[name]) * block.labels).sum())
        effects[name] = effect
    return {name: effects[name] for name in grid.blocks or effects}


def _labels(block: Block) -> Tensor:
    """`[rows, labels]`, of the block of one grid."""
    assert block.labels is not None
    return block.labels[0]


def _columns(block: Block) -> Tensor:
    assert block.columns is not None
    return block.columns[0]


def _mean_gradients(
    model: Model, grid: Grids, starts: dict[str, Tensor], column: int
) -> tuple[Tensor, dict[str, Block]]:
    """Along the path, for the rows `[1 + k, f]` of one compact `grid`, and for its blocks."""
    rows = grid.x.dense()
    path = ((torch.arange(STEPS, device=rows.device) + 0.5) / STEPS)[:, None, None]
    batch = grid.map_grids(lambda t: t.expand(STEPS, *t.shape[1:]))

    blocks = {}
    for name, block in batch.blocks.items():
        columns, labels = block.columns, block.labels
        if columns is not None:
            start = starts[name].to(rows.device)
            columns = (start + (columns - start) * path).requires_grad_()
        if labels is not None:
            labels = (labels * path).requires_grad_()
        blocks[name] = Block(columns, labels, block.weights)
    x = (path * rows).requires_grad_()
    logits = model.net.eval()(replace(batch, blocks=blocks).over(as_features(x.flatten(0, 1))))

    inputs = [x, *(t for b in blocks.values() for t in (b.columns, b.labels) if t is not None)]
    output = _explained(model.task, logits, column).mean()
    grads = torch.autograd.grad(output, inputs, materialize_grads=True)
    found = {t: grad.sum(0, keepdim=True).cpu() for t, grad in zip(inputs, grads, strict=True)}
    on_blocks = {
        name: Block(found.get(block.columns), found.get(block.labels))  # type: ignore[arg-type]
        for name, block in blocks.items()
    }
    return found[x][0], on_blocks


def _explained(task: Task, logits: Tensor, column: int) -> Tensor:
    """The log odds of a class or label, or a value in its units."""
    output = logits[:, column]
    if isinstance(task, Classes):
        others = torch.cat([logits[:, :column], logits[:, column + 1 :]], dim=1)
        return output - others.logsumexp(1)
    if isinstance(task, Regression):
        return task.outputs(logits)[:, column] * task.spread[column]
    return output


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
