"""The grids and labels that `fit` learns from. All nets of one fit share them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..encoding.encoder import GridEncoder
from ..encoding.grids import NodeGrids
from ..files import checksum
from ..graph.graph import Graph, Subgraph
from ..graph.masks import Split
from ..graph.times import find_time_attr, times_of
from ..tasks import Task
from .settings import Settings

MAX_POOL = 2**15  # Blocks or a walk for every node would cost more than training does.


@dataclass(frozen=True)
class Problem:
    task: Task
    encoder: GridEncoder
    graph: Graph  # That of `train`: a subgraph, if training is inductive.
    train: NodeGrids  # The labelled nodes, then the pool that consistency training draws from.
    y: Tensor  # Of the labelled nodes.
    val: NodeGrids | None
    val_y: Tensor
    weight: Tensor | None  # Of each label in `y`,
    val_weight: Tensor | None  # and in `val_y`.
    fingerprint: str | None  # Of all that training reads.


def prepare(
    split: Split, recipes: Sequence[Settings], encoder: GridEncoder, with_fingerprint: bool
) -> Problem:
    """Encodes the nodes of `split`. An `encoder` that is not fitted yet is fitted on the way."""
    train, val, task = split
    lead = recipes[0]
    graph = train.graph
    labelled = train.nodes
    if lead.inductive and len(train.masked) < graph.num_nodes:
        graph = Subgraph(graph, train.masked)
        labelled = torch.searchsorted(train.masked, labelled)

    # One pass serves all nodes that see the same graph.
    pool = _pool(recipes, graph.num_nodes, len(labelled))
    if len(pool) > 0 and (time_attr := find_time_attr(graph, lead.time_attr)) is not None:
        times = times_of(train.graph, time_attr).examples
        pool = pool[times[graph.in_whole(pool)] <= times[train.nodes].max()]
    parts = [labelled, pool]
    num_train = sum(map(len, parts))
    if val.graph is graph:
        parts.append(val.nodes)
    if encoder._fitted is None:
        is_one_graph = val.graph is train.graph
        grids = encoder._fit(
            graph, task, torch.cat(parts), len(labelled), lead.training_slots, train.y, is_one_graph
        )
    else:
        encoder._check_finite(graph)
        grids = encoder._encode(graph, torch.cat(parts), k=lead.training_slots, training=True)
    encoded = [(graph, grids)]

    val_grids = None
    if len(val.nodes) > 0 and val.graph is graph:
        val_grids = grids[num_train:].narrow(lead.k)
    elif len(val.nodes) > 0:
        encoder._check_finite(val.graph)
        val_grids = encoder._encode(val.graph, val.nodes, training=True)
        encoded.append((val.graph, val_grids))

    fingerprint = None
    if with_fingerprint:  # Checkpoints hold it, so it must not change.
        inputs = [value for pair in encoded for value in encoder._exact_inputs(*pair)]
        inputs += [part.weight for part in (train, val) if part.weight is not None]
        fingerprint = checksum([inputs, labelled, train.y, val.nodes, val.y, task.names])
    return Problem(
        task,
        encoder,
        graph,
        grids[:num_train],
        train.y,
        val_grids,
        val.y,
        train.weight,
        val.weight,
        fingerprint,
    )


def _pool(recipes: Sequence[Settings], num_nodes: int, num_labelled: int) -> Tensor:
    """The nodes that consistency training draws from, if any net uses it."""
    if not any(recipe.resolved(num_labelled).consistency > 0 for recipe in recipes):
        return torch.arange(0)
    if recipes[0].net == 'paper' or num_nodes <= MAX_POOL:
        return torch.arange(num_nodes)
    return torch.randperm(num_nodes, generator=torch.Generator().manual_seed(0))[:MAX_POOL]
