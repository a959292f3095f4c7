"""The numbers that change from step to step. A step gets them as tensors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

WARM_UP = 0.02  # The share of a cosine schedule in which the rate rises.


class Schedule(NamedTuple):
    epochs: int
    batch_size: int
    lr: float
    cosine: bool = False
    averaging: float = 0.0
    consistency: float = 0.0
    consistency_nodes: int = 0
    consistency_warmup: int = 0
    rounds: int = 1  # How often an epoch goes through the labelled nodes.

    def steps_per_epoch(self, num_labelled: int) -> int:
        return self.rounds * math.ceil(num_labelled / self.batch_size)

    def of_epoch(self, epoch: int, num_labelled: int) -> tuple[Tensor, Tensor]:
        """Two tensors of shape `[steps, 2]`, for an `epoch` that counts from 1.

        The first has the weight of each node's label loss and of its disagreement. The second
        has the learning rate, and the share of the new weights in their running mean.
        """
        steps = self.steps_per_epoch(num_labelled)
        within = torch.arange(steps, dtype=torch.double)
        step = within + (epoch - 1) * steps
        in_round = within % (steps // self.rounds)
        labelled = (num_labelled - in_round * self.batch_size).clamp(max=self.batch_size)
        ramp = ((step + 1) / max(self.consistency_warmup, 1)).clamp(max=1)
        weights = 1 / labelled, self.consistency * ramp / (labelled + self.consistency_nodes)

        factor = torch.ones_like(step)
        if self.cosine:
            done = (step + 0.5) / (self.epochs * steps)
            factor = (done / WARM_UP).minimum(0.5 + 0.5 * (math.pi * done).cos())
        rates = self.lr * factor, 1 - ((1 + step) / (10 + step)).clamp(max=self.averaging)
        return torch.stack(weights, 1).float(), torch.stack(rates, 1).float()
