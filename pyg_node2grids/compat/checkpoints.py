"""Supplies what the checkpoints of earlier releases do not hold."""

import zlib
from typing import TYPE_CHECKING

import torch

from ..encoding.placement import ScaledFeatures
from ..estimators import presets
from ..estimators.settings import Settings
from ..graph.graph import Subgraph
from ..graph.masks import Split

if TYPE_CHECKING:
    from ..estimators.checkpoint import Checkpoint
    from ..estimators.params import Params
    from ..estimators.problem import Problem


def resumed_recipes(
    checkpoint: 'Checkpoint', params: 'Params', split: Split, meant: list[Settings]
) -> list[Settings]:
    """`Checkpoint.recipes`, for a file of any format."""
    call = params._stored_call()
    overrides = params._overrides()
    if not checkpoint.training['call']:  # Format 1: the call means what it meant in 0.1.0.
        released = presets.of_first_release(params._preset, overrides)
        meant = meant if released is None else [released]
    recipes = checkpoint.recipes(call, meant)

    if len(recipes) < checkpoint.training['num_members']:  # Format 2: 'best', with nets to come.
        options = presets.candidates('best/v2', overrides | {'net': recipes[0].net})
        recipes += presets.choose(options, split, overrides)[len(recipes) :]
    return recipes


def fingerprint_like(stored: str | int, problem: 'Problem') -> str | int | None:
    """The fingerprint of `problem`, of the kind that `stored` is."""
    if isinstance(stored, str):
        return problem.fingerprint

    # Format 1 has a checksum of the nodes, their slots and labels, and 16 rows of features.
    train = problem.train[: len(problem.y)]
    val = problem.val
    assert isinstance(train.x, ScaledFeatures)
    nodes = train.nodes
    slots = train.slots.cpu()
    tensors = [train.x.x.take(nodes[:16]).dense().detach().float()]
    if isinstance(problem.graph, Subgraph):
        origin = problem.graph.origin
        nodes = origin[nodes]
        slots = torch.where(slots < 0, slots, origin[slots].int())
    tensors += [nodes, slots, problem.y]
    if val is not None:
        tensors += [val.nodes, val.slots, problem.val_y]
    crc = 0
    for tensor in tensors:
        crc = zlib.crc32(tensor.cpu().numpy().tobytes(), crc)
    return crc
