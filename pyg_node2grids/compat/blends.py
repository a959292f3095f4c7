"""Joins the nets of a model of formats 2 to 4 as those did."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..nn.wrappers import Wrapper
from ..tasks import Task
from ..typing import Matrix

BLEND_SCALE = 0.015  # A net that scored this much less on validation weighs `1 / e` as much.


class Blend(Wrapper):
    """An ensemble that returns the logits of the weighted mean of its nets' outputs.

    The net with the largest weight comes first.
    """

    def __init__(self, nets: Sequence[Module], weights: Sequence[float], task: Task) -> None:
        super().__init__(nets, task)
        self.weights = [weight / sum(weights) for weight in weights]

    def forward(
        self, x: Any, edge_index: Matrix | None = None, edge_weight: Matrix | None = None
    ) -> Tensor:
        outputs = [self.task.outputs(net(x, edge_index, edge_weight).float()) for net in self.nets]
        weighted = [output * weight for output, weight in zip(outputs, self.weights, strict=True)]
        return self.task.logits(torch.stack(weighted).sum(0))


def join_by_scores(members: Sequence[Any], task: Task) -> Module:
    """Returns the better of two nets, or the `Blend` of more."""
    ranked = sorted(members, key=lambda member: -member.score)
    if len(ranked) <= 2:
        return ranked[0].net
    weights = [math.exp((member.score - ranked[0].score) / BLEND_SCALE) for member in ranked]
    return Blend([member.net for member in ranked], weights, task)
