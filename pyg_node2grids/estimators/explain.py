"""Which nodes and features moved one prediction.

Integrated gradients run over the node's grid, from scaled features of zero and no known labels.
The means in its context are linear in the nodes around it, so their part is handed on to those.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.explain import Explanation

from ..features import Context, as_features
from ..features.describe import Describer
from ..features.means import Hops
from ..features.views import subset
from ..grid import GridBatch
from ..selection.edges import Edges
from ..tasks import Classes, Regression
from ..training.graphs import Graphs
from .export import scaled_grids
from .fitted import Fitted

STEPS = 64


@torch.inference_mode(False)
@torch.enable_grad()
def explain(
    fitted: Fitted, graphs: Graphs, node: Tensor, target: Any, device: torch.device
) -> Explanation:
    topology, layout, task = (
        fitted.topology(graphs, None, device),
        fitted.encoder.layout,
        fitted.task,
    )
    found = fitted.node_set(graphs, node, topology)
    logits = fitted.infer(found, device).cpu()
    names = list(task.names or range(task.out_channels))
    if target is None:
        target = names[0 if isinstance(task, Regression) else int(logits.argmax())]
    if target not in names:
        raise ValueError(f"'target' must be one of {names} (got {target!r})")

    grids = scaled_grids(fitted, found)
    x, read = grids.x, grids.rows_read()[0].cpu()
    rows = x.take(read).dense()
    on_rows, on_context = _mean_gradients(
        fitted, grids.over(as_features(rows)).to(device), names.index(target)
    )
    features, labels = torch.zeros(x.num_rows, x.width), torch.zeros(x.num_rows)
    features.index_add_(0, read, on_rows * rows.cpu())

    describer, e = fitted.encoder.describer, layout.labels
    if (
        describer is not None
        and grids.context is not None
        and on_context is not None
        and layout.means
    ):
        on_notes, on_means = on_context
        labels.index_add_(0, read, (on_notes * grids.context.notes[0].cpu())[:, :e].sum(1))
        ids, shares = _shares(topology.neighbors, node)
        if describer.basis is not None:
            directions = on_means[:, e + 1 :] @ describer.basis  # [2, f]
            for part, near in subset(x, ids).chunks():
                features[ids[part]] += (shares[:, part].t() @ directions) * near.dense().cpu()
        if known := fitted.encoder.known_labels(graphs, task, fitted.settings.split):
            notes = known.notes_of(ids)
            shares = shares * notes[:, -1] * (ids != node)
            shares = shares / shares.sum(1, keepdim=True).clamp(min=1e-30)
            counts = on_means[:, e - 1 : e] * grids.context.means[0, :, e - 1 : e].cpu()
            effects = on_means[:, : e - 1] @ (notes[:, :-1] - known.typical).t() + counts
            labels[ids] += (shares * effects).sum(0)

    graph, edges = graphs.graphs[0], graphs.edges(fitted.settings.flow).to(torch.device('cpu'))
    explanation = Explanation(
        node_mask=features,
        label_mask=labels,
        edge_mask=_edge_mask(edges, int(node), features.sum(1) + labels),
        edge_index=torch.stack(
            edges[:2] if fitted.settings.flow == 'source_to_target' else edges[1::-1]
        ).long(),
        index=node,
        prediction=task.predict(logits),
        target_name=str(target),
        feature_names=fitted.encoder.feature_names(),
        num_nodes=x.num_rows,
    )
    if 'node_names' in graph:
        explanation.node_names, explanation.node_row = graph.node_names, graph.node_row
    return explanation


def _mean_gradients(
    fitted: Fitted, grid: GridBatch, column: int
) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    """Along the path, for the rows `[1 + k, f]` of one compact `grid`, its notes and its means."""
    rows, e = grid.x.dense(), fitted.encoder.labels
    path = (torch.arange(STEPS, device=rows.device) + 0.5) / STEPS
    batch = grid.map_grids(lambda t: t.expand(STEPS, *t.shape[1:]))
    inputs = [(path[:, None, None] * rows).requires_grad_()]
    if batch.context is not None:
        notes, shares, means = vars(batch.context.scale_labels(path)).values()
        means = torch.cat([means[..., : e + 1], means[..., e + 1 :] * path[:, None, None]], dim=2)
        inputs += [notes.requires_grad_(), means.requires_grad_()]
        batch = replace(batch, context=Context(notes, shares, means))
    logits = fitted.net.eval()(batch.over(as_features(inputs[0].flatten(0, 1))))

    output = logits[:, column]
    if isinstance(fitted.task, Classes):  # The log odds.
        output = output - torch.cat([logits[:, :column], logits[:, column + 1 :]], 1).logsumexp(1)
    elif isinstance(fitted.task, Regression):
        output = output * fitted.task.spread[column]
    grads = torch.autograd.grad(output.mean(), inputs, materialize_grads=True)
    on_rows, *others = (grad.sum(0).cpu() for grad in grads)
    return on_rows, (others[0], others[1]) if others else None


def _shares(neighbors: Any, node: Tensor) -> tuple[Tensor, Tensor]:
    """The nodes within two hops, and `[2, m]`: the weight of each in the two means."""
    node = node.to(neighbors.degree.device)
    ids, hops = Describer.reach(neighbors, node, node, with_hops=True)
    assert isinstance(hops, Hops)
    values = torch.zeros(len(hops.count), 1, device=node.device, requires_grad=True)
    grads = [torch.autograd.grad(t.sum(), values, retain_graph=True)[0] for t in hops.means(values)]
    shares = torch.cat(grads, dim=1).t().cpu()
    at = shares.any(0).nonzero().view(-1)
    return at if ids is None else ids.cpu()[at], shares[:, at]


def _edge_mask(edges: Edges, node: int, effect: Tensor) -> Tensor:
    """Each node's effect lies on its edges to `node`, or else on those to its neighbours."""
    is_near = torch.zeros(edges.num_nodes, dtype=torch.bool)
    is_near[edges.source[edges.target == node]] = True
    on_path = (edges.target == node) | (is_near[edges.target] & ~is_near[edges.source])
    mask = effect.abs()[edges.source] * (on_path & (edges.source != node))
    return mask / mask.max().clamp(min=1e-30) if len(mask) else mask
