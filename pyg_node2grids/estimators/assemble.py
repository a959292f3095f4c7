"""Builds a net and its trainer, and hands each part the few settings that it needs."""

from dataclasses import replace

import torch
from torch import Tensor

from .. import devices
from ..nn import Net
from ..tasks.metrics import warn_if_lower_is_better
from ..training.batcher import Batcher
from ..training.group import Group
from ..training.loop import Trainer, Validation, derive_seed
from ..training.schedule import Schedule
from ..training.step import Objective, Step, Update
from .problem import Problem
from .settings import Settings


def new_net(problem: Problem, settings: Settings, seed: int, class_weight: Tensor | None) -> Net:
    """A net with its first weights."""
    state, task = problem.encoder._state, problem.task
    net = settings.empty_net(state.channels, task.out_channels).to_empty(device='cpu').float()

    # An ignored column gets no random numbers, so it changes nothing that is learned.
    live = state.columns.scaler.live_columns(state.layout.features)
    channels = state.channels
    for name, block in channels.items():
        if block.features > 0 and len(live) > 0:
            channels[name] = replace(block, features=len(live))
    drawn = settings.empty_net(channels, task.out_channels).to_empty(device='cpu').float()
    drawn.reset_parameters(torch.Generator().manual_seed(derive_seed(seed, 0)))
    for ours, theirs in zip(net.state_dict().values(), drawn.state_dict().values(), strict=True):
        if ours.shape == theirs.shape:
            ours.copy_(theirs)
        else:
            ours.zero_()[:, live] = theirs

    if settings.net == 'context':  # It starts by predicting the prior.
        bias = task.logits(torch.tensor(task.prior)).clamp(-8, 8)
        if class_weight is not None:
            bias = bias + class_weight.log().clamp(-8, 8)
        net.lin2.bias.data.copy_(bias)
    return net


def make_trainer(
    problem: Problem,
    settings: Settings,
    device: torch.device,
    seed: int,
    group: Group,
    weights: dict[str, Tensor] | None = None,
) -> Trainer:
    """`weights` are those of an earlier fit, to go on from."""
    task, is_bag = problem.task, problem.encoder._state.channels['center'].is_bag
    s = settings.resolved(len(problem.y), is_bag)
    is_consistent = s.consistency > 0

    dtype = devices.working_dtype(device, s.autocast)
    num_val = len(problem.val_y)
    train = Batcher(problem.train, device, dtype, (len(problem.train) + num_val) * s.epochs)
    validation = None
    if problem.val is not None:
        val = Batcher(problem.val, device, dtype, num_val * s.epochs, like=train)
        val_weight = None if problem.val_weight is None else problem.val_weight.to(device)
        metric = s.metric_for(task)
        warn_if_lower_is_better(metric)
        validation = Validation(val, problem.val_y.to(device), metric, s.patience, val_weight)

    class_weight = None if s.class_weight is None else task.class_weights(s.class_weight)
    net = new_net(problem, s, seed, class_weight)
    if weights is not None:
        net.load_state_dict(weights)

    objective = Objective(
        task,
        s.label_smoothing,
        views=s.views if is_consistent else 0,
        temperature=s.temperature,
        balance=s.balance,
        class_weight=None if class_weight is None else class_weight.to(device),
    )
    update = Update(s.optimizer, s.weight_decay, s.attention_decay, averages=s.averaging > 0)
    schedule = Schedule(
        s.epochs,
        s.batch_size,
        s.lr,
        cosine=s.schedule == 'cosine',
        averaging=s.averaging,
        consistency=s.consistency,
        consistency_nodes=s.consistency_nodes if is_consistent else 0,
        consistency_warmup=s.consistency_warmup,
        rounds=s.rounds(len(problem.y)),
    )
    step = Step(net.to(device), train, problem.y, s.noise(), objective, update, problem.weight)
    return Trainer(step, validation, s.calibrates(task), schedule, seed, group, s.cuda_graph)
