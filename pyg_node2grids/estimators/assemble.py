"""Hands each part of training the few settings that it needs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import devices
from ..features import Scaler, place
from ..nn import ContextNet, Node2GridsNet
from ..training.encoder import NodeSet
from ..training.feed import Feed
from ..training.group import Group
from ..training.loop import Trainer, Validation, derive_seed
from ..training.prepare import Preparation, Problem
from ..training.schedule import Schedule
from ..training.step import Objective, Step, Update
from .settings import Settings

MAX_POOL = 2**15  # A context or a walk for every node would cost more than training does.
ADAPT_NODES = 2**16


def preparation(recipes: Sequence[Settings], num_labels: int) -> Preparation:
    """The one that all `recipes` share."""
    s = recipes[0]
    has_pool = any(recipe.resolved(num_labels).consistency > 0 for recipe in recipes)
    return Preparation(
        s.selection(),
        s.k if s.rank == 'walk' else s.noise().slots_needed(s.k),  # A wider walk is another walk.
        s.scaling,
        s.missing,
        s.inductive,
        pool=(math.inf if s.net == 'paper' else MAX_POOL) if has_pool else 0,
        context=s.net != 'paper',
        use_labels=s.use_labels,
        summaries=s.summaries,
    )


def make_feed(
    nodes: NodeSet, scaler: Scaler, s: Settings, device: torch.device, num_grids: int
) -> Feed:
    """`num_grids` is about how many will be read in all."""
    dtype = devices.working_dtype(device, s.autocast)
    x = place(nodes.x, scaler, device, dtype, num_grids * (s.k + 1))
    return Feed(nodes, x, s.fusion(), device, dtype)


def new_net(problem: Problem, s: Settings, seed: int, weight: Tensor | None) -> Node2GridsNet:
    """An ignored column gets no random numbers, so it changes nothing that is learned."""
    layout, task = problem.encoder.layout, problem.task
    live = problem.encoder.scaler.live_columns(layout.features)
    model, drawn = (
        s.empty_net(layout._replace(features=width), task.out_channels)
        .to_empty(device='cpu')
        .float()
        for width in (layout.features, len(live) or layout.features)
    )
    drawn.reset_parameters(torch.Generator().manual_seed(derive_seed(seed, 0)))
    for ours, theirs in zip(model.state_dict().values(), drawn.state_dict().values(), strict=True):
        if ours.shape == theirs.shape:
            ours.copy_(theirs)
        else:
            ours.zero_()[:, live] = theirs
    if isinstance(model, ContextNet) and (around := problem.train.surroundings) is not None:
        means = around.means[: problem.num_labelled : -(-problem.num_labelled // ADAPT_NODES)]
        prior = task.logits(torch.tensor(task.prior)).clamp(-8, 8)
        model.adapt(means.cpu(), prior if weight is None else prior + weight.log().clamp(-8, 8))
    return model


def make_trainer(
    problem: Problem,
    s: Settings,
    device: torch.device,
    seed: int,
    group: Group,
    weights: dict[str, Tensor] | None = None,
) -> Trainer:
    """`weights` are those of an earlier fit, to go on from."""
    task, scaler, nodes = problem.task, problem.encoder.scaler, problem.val
    s = s.resolved(problem.num_labelled, is_bag=scaler.norm > 0)
    num_grids = (len(problem.train) + (0 if nodes is None else len(nodes))) * s.epochs
    train, val = make_feed(problem.train, scaler, s, device, num_grids), None
    if nodes is not None and nodes.x is problem.train.x:
        val = Feed(nodes, train.x, s.fusion(), device, train.dtype)
    elif nodes is not None:
        val = make_feed(nodes, scaler, s, device, len(nodes) * s.epochs)

    class_weight = None if s.class_weight is None else task.class_weights(s.class_weight)
    model = new_net(problem, s, seed, class_weight)
    if weights is not None:
        model.load_state_dict(weights)
    consistent = s.consistency > 0
    step = Step(
        model.to(device),
        train,
        s.noise(),
        Objective(
            task,
            s.label_smoothing,
            s.views * consistent,
            s.temperature,
            None if class_weight is None else class_weight.to(device),
        ),
        Update(s.optimizer, s.weight_decay, s.attention_decay, s.averaging > 0),
    )
    schedule = Schedule(
        s.epochs,
        s.batch_size,
        s.lr,
        s.schedule == 'cosine',
        s.averaging,
        s.consistency,
        s.consistency_nodes * consistent,
        s.consistency_warmup,
    )
    validation = Validation(val, s.metric_for(task), s.patience, s.calibrates(task))
    return Trainer(step, validation, problem.num_labelled, schedule, seed, group)
