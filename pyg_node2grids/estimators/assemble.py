"""Hands each part of training the few settings that it needs."""

import torch

from .. import devices
from ..features import Scaler, place
from ..training.feed import Feed
from ..training.group import Group
from ..training.loop import Trainer, derive_seed
from ..training.prepare import Labels, NodeSet, Problem, check_outputs_fit, prepare
from ..training.schedule import Schedule
from ..training.step import Objective, Step, Update
from .settings import Settings


def make_problem(labels: Labels, s: Settings, device: torch.device) -> Problem:
    check_outputs_fit(labels.task, s.hidden_channels + s.batch_size)
    return prepare(
        labels,
        s.selection(),
        device,
        train_slots=s.noise().slots_needed(s.k),
        scaling=s.scaling,
        inductive=s.inductive,
        with_pool=s.consistency > 0,
    )


def make_feed(
    nodes: NodeSet, scaler: Scaler, s: Settings, device: torch.device, num_grids: int
) -> Feed:
    """`num_grids` is about how many will be read in all."""
    dtype = devices.working_dtype(device, s.autocast)
    x = place(nodes.x, scaler, device, dtype, num_grids * (s.k + 1))
    return Feed(nodes, x, s.fusion(), device, dtype)


def make_trainer(
    problem: Problem, s: Settings, device: torch.device, seed: int, group: Group
) -> Trainer:
    scaler, nodes = problem.scaler, problem.val
    num_grids = (len(problem.train) + (0 if nodes is None else len(nodes))) * s.epochs
    train, val = make_feed(problem.train, scaler, s, device, num_grids), None
    if nodes is not None and nodes.x is problem.train.x:
        val = Feed(nodes, train.x, s.fusion(), device, train.dtype)
    elif nodes is not None:
        val = make_feed(nodes, scaler, s, device, len(nodes) * s.epochs)

    model = s.empty_net(problem.train.x.width, problem.task.out_channels).to_empty(device='cpu')
    model.float().reset_parameters(torch.Generator().manual_seed(derive_seed(seed, 0)))
    consistent = s.consistency > 0
    step = Step(
        model.to(device),
        train,
        s.noise(),
        Objective(problem.task, s.label_smoothing, s.views * consistent, s.temperature),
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
    return Trainer(step, val, problem.num_labelled, schedule, s.patience, seed, group)
