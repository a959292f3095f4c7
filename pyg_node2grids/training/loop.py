"""The training loop: it draws batches, validates, and keeps the best weights."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import devices
from ..tasks import evaluate
from ..typing import Metric
from . import calibration
from .batcher import Batcher, infer
from .group import Group
from .replay import Replay
from .schedule import Schedule
from .step import Step, copy_of_weights

FLUSH_STEPS = 64
CALIBRATION_NODES = 1024


def derive_seed(seed: int, epoch: int, rank: int = 0, stream: int = 0) -> int:
    """Every random draw follows from the seed and the epoch, so a resumed run is the same."""
    return int(np.random.SeedSequence([epoch, rank, stream, seed]).generate_state(1)[0])


class Validation(NamedTuple):
    batcher: Batcher
    y: Tensor
    metric: Metric
    patience: int | None
    weight: Tensor | None = None  # Of each node, with a mean of one.


class Trainer:
    """Trains an epoch at a time.

    Attributes:
        history: An entry for each epoch so far.
        best: The weights of the best epoch, with the last layer scaled if it `calibrates`.
    """

    def __init__(
        self,
        step: Step,
        validation: Validation | None,
        calibrates: bool,
        schedule: Schedule,
        seed: int,
        group: Group,
        cuda_graph: bool = True,
    ) -> None:
        self.step = step
        self.val = validation
        self.calibrates = calibrates
        self.schedule = schedule
        self.seed = seed
        self.group = group
        self.num_labelled = step.num_labelled
        self.history: list[dict[str, float]] = []
        self.best: dict[str, Tensor] | None = None

        self.is_on_gpu = devices.is_gpu(step.batcher.device)
        self.accumulate: Callable[..., None] = step.accumulate
        self.update: Callable[..., None] = step.update
        if self.is_on_gpu and cuda_graph:
            self.accumulate = Replay(step.accumulate, step.tensors, step.generator)
            self.update = Replay(step.update, step.tensors, step.generator)

        self.batch_size = min(schedule.batch_size, self.num_labelled)
        share = math.ceil((schedule.consistency_nodes + self.batch_size) / group.size)
        limit = step.batcher.pass_size(step.model.conv.out_channels) // max(step.objective.views, 1)
        # Batch normalisation needs the batch in one piece.
        self.passes = 1 if step.model.has_batch_norm else math.ceil(share / max(limit, 1))
        self.pass_size = math.ceil(share / self.passes)

    @property
    def is_done(self) -> bool:
        """Patience runs out when neither the validation score nor the loss has improved."""
        history = self.history
        if len(history) >= self.schedule.epochs:
            return True
        if not history or self.val is None or self.val.patience is None:
            return False
        by_score = max(history, key=lambda entry: entry['val_score'])
        by_loss = min(history, key=lambda entry: entry['val_loss'])
        return len(history) - max(by_score['epoch'], by_loss['epoch']) >= self.val.patience

    def run_epoch(self) -> None:
        epoch = len(self.history) + 1
        step = self.step
        self._train(epoch)
        loss = float(self.group.sum_(step.label_loss)) / (self.num_labelled * self.schedule.rounds)
        entry = {'epoch': epoch, 'loss': loss}
        self.group.share_buffers(step.averaged)

        logits = None
        outcomes: list[Tensor] = list(step.averaged.parameters())
        if self.val is not None:
            logits = self._logits(self.val.batcher, len(self.val.y))
            outcomes = [logits]
        if not (math.isfinite(loss) and all(t.isfinite().all() for t in outcomes)):
            raise FloatingPointError(
                f"The loss turned NaN or infinite in epoch {epoch}: lower 'lr', or set 'scaling'"
            )
        if logits is not None:
            entry['val_loss'], entry['val_score'] = self._validate(logits)

        best = self.best
        if logits is None or all(_merit(entry) > _merit(earlier) for earlier in self.history):
            best = copy_of_weights(step.averaged)
            if (factor := self._calibration(logits)) != 1:
                torch._foreach_mul_([best['lin2.weight'], best['lin2.bias']], factor)
        self.best, self.history = best, [*self.history, entry]  # In one step, for Ctrl-C's sake.

    def _calibration(self, logits: Tensor | None) -> float:
        """The factor on the logits. Without validation nodes, it only undoes label smoothing."""
        task, smoothing, *_ = self.step.objective
        if not self.calibrates:
            return 1.0
        if logits is not None and len(logits) >= calibration.MIN_NODES:
            assert self.val is not None
            return calibration.best_factor(task, logits, task.targets(self.val.y), self.val.weight)
        if smoothing == 0:
            return 1.0
        logits = self._logits(self.step.batcher, self.num_labelled, most=CALIBRATION_NODES)
        targets = calibration.unsmoothed(task, logits, smoothing)
        weight = self.step.sample_weight
        if weight is not None:
            weight = weight[: self.num_labelled : math.ceil(self.num_labelled / CALIBRATION_NODES)]
        return calibration.best_factor(task, logits, targets, weight, logits.new_tensor(task.prior))

    def _train(self, epoch: int) -> None:
        step, batcher = self.step, self.step.batcher
        step.generator.manual_seed(derive_seed(self.seed, epoch, self.group.rank))
        step.model.train()
        step.label_loss.zero_()
        numbers = self.schedule.of_epoch(epoch, self.num_labelled)
        weights, rates = (devices.move(t, batcher.device).unbind() for t in numbers)

        plan = self._draw_batches(epoch)
        passes = list(plan.flatten(0, 1))
        if not self.is_on_gpu:  # Shapes may vary, so padding need not be computed.
            padded = (plan[:, :, -1] < 0).flatten().nonzero().view(-1).tolist()
            for i in padded:
                passes[i] = passes[i][passes[i] >= 0]
        arguments = batcher.arguments(rows for rows in passes if len(rows) > 0)
        for i in range(len(plan)):
            for rows in passes[i * self.passes : (i + 1) * self.passes]:
                if len(rows) > 0:
                    self.accumulate(weights[i], *next(arguments))
            self.group.sum_(step.gradients)
            self.update(rates[i])
            if not self.is_on_gpu and ((epoch - 1) * len(plan) + i + 1) % FLUSH_STEPS == 0:
                step.flush_tiny_values()

    def _draw_batches(self, epoch: int) -> Tensor:
        """This rank's positions in the batcher, `[steps, passes, size]`, with `~row` as padding."""
        batcher, n, group = self.step.batcher, self.num_labelled, self.group
        shared: dict[str, Any] = {
            'device': batcher.home,
            'generator': torch.Generator(batcher.home),
        }
        shared['generator'].manual_seed(derive_seed(self.seed, epoch, 0, 1))
        orders = [torch.randperm(n, **shared) for _ in range(self.schedule.rounds)]
        steps = self.schedule.steps_per_epoch(n)

        def padding(*shape: int) -> Tensor:  # Real nodes, for batch normalisation's sake.
            return ~orders[0][torch.arange(math.prod(shape), device=batcher.home) % n].view(shape)

        rest = padding(-n % self.batch_size)
        batches = torch.cat([part for order in orders for part in (order, rest)]).view(steps, -1)
        if (drawn := self.schedule.consistency_nodes) > 0:
            batches = torch.cat(
                [torch.randint(n, len(batcher), (steps, drawn), **shared), batches], 1
            )
        width = self.passes * self.pass_size * group.size
        batches = torch.cat([batches, padding(steps, width - batches.size(1))], 1)
        return batches[:, group.rank :: group.size].reshape(steps, self.passes, self.pass_size)

    def _logits(self, batcher: Batcher, count: int, most: int | None = None) -> Tensor:
        """Of the first `count` nodes, or of at most `most` evenly spaced ones, on every rank."""
        stride = math.ceil(count / (most or count))
        rows = torch.arange(0, count, stride, device=batcher.home)
        model = self.step.averaged
        logits = torch.zeros(len(rows), model.out_channels, device=batcher.device)
        self.group.shard(logits).copy_(infer(model, batcher, self.group.shard(rows)))
        return self.group.sum_(logits)

    def _validate(self, logits: Tensor) -> tuple[float, float]:
        """The loss and the score."""
        assert self.val is not None
        objective, y = self.step.objective, self.val.y
        losses = objective.task.loss(logits, y, weight=objective.class_weight).double()
        if self.val.weight is not None:
            losses = losses * self.val.weight
        score = evaluate(self.val.metric, objective.task, logits, y, self.val.weight)
        return float(losses.mean()), score


def _merit(entry: dict[str, float]) -> tuple[float, float]:
    return entry['val_score'], -entry['val_loss']
