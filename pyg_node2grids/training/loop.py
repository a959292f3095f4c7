"""The training loop: it draws batches, validates, and keeps the best weights."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import devices
from ..metrics import evaluate
from . import calibration
from .feed import Feed, infer
from .group import Group
from .replay import Replay
from .schedule import Schedule
from .step import Step

FLUSH_STEPS = 64


def derive_seed(seed: int, epoch: int, rank: int = 0, stream: int = 0) -> int:
    """Every random draw follows from the seed and the epoch, so a resumed run is the same."""
    return int(np.random.SeedSequence([epoch, rank, stream, seed]).generate_state(1)[0])


class Validation(NamedTuple):
    feed: Feed | None
    metric: Any
    patience: int | None
    calibrates: bool


class Trainer:
    """Trains an epoch at a time. The first `num_labelled` nodes of the step's feed have labels."""

    def __init__(
        self,
        step: Step,
        validation: Validation,
        num_labelled: int,
        schedule: Schedule,
        seed: int,
        group: Group,
    ) -> None:
        self.val, self.metric, self.patience, self.calibrates = validation
        self.step, self.num_labelled = step, num_labelled
        self.schedule, self.seed, self.group = schedule, seed, group
        self.history: list[dict[str, float]] = []
        self.best: dict[str, Tensor] | None = None

        self.is_on_gpu = devices.is_gpu(step.feed.device)
        self.accumulate: Callable[..., None] = step.accumulate
        self.update: Callable[..., None] = step.update
        if self.is_on_gpu:
            self.accumulate = Replay(step.accumulate, step.tensors, step.generator)
            self.update = Replay(step.update, step.tensors, step.generator)

        self.batch_size = min(schedule.batch_size, num_labelled)
        share = math.ceil((schedule.consistency_nodes + self.batch_size) / group.size)
        limit = step.feed.pass_size(step.model.conv.out_channels) // max(step.objective.views, 1)
        # Batch normalisation needs the batch in one piece.
        self.passes = 1 if step.model.has_batch_norm else math.ceil(share / max(limit, 1))
        self.pass_size = math.ceil(share / self.passes)

    @property
    def is_done(self) -> bool:
        """Patience runs out when neither the validation score nor the loss has improved."""
        history = self.history
        if len(history) >= self.schedule.epochs:
            return True
        if not history or self.patience is None or self.val is None:
            return False
        by_score = max(history, key=lambda entry: entry['val_score'])
        by_loss = min(history, key=lambda entry: entry['val_loss'])
        return len(history) - max(by_score['epoch'], by_loss['epoch']) >= self.patience

    def run_epoch(self) -> None:
        epoch, step = len(self.history) + 1, self.step
        self._train(epoch)
        entry = {
            'epoch': epoch,
            'loss': float(self.group.sum_(step.label_loss)) / self.num_labelled,
        }
        self.group.share_buffers(step.averaged)
        logits = None if self.val is None else self._logits(self.val, len(self.val))
        outcomes = [logits] if logits is not None else list(step.averaged.parameters())
        if not (math.isfinite(entry['loss']) and all(t.isfinite().all() for t in outcomes)):
            raise FloatingPointError(
                f"The loss turned NaN or infinite in epoch {epoch}: lower 'lr', or set 'scaling'"
            )
        if logits is not None:
            entry['val_loss'], entry['val_score'] = self._validate(logits)
        best = self.best
        if logits is None or all(_merit(entry) > _merit(e) for e in self.history):
            best = {name: t.clone() for name, t in step.averaged.state_dict().items()}
            if (factor := self._calibration(logits)) != 1:
                torch._foreach_mul_([best['lin2.weight'], best['lin2.bias']], factor)
        self.best, self.history = best, [*self.history, entry]

    def _calibration(self, logits: Tensor | None) -> float:
        """The factor on the logits. Without validation nodes, it only undoes label smoothing."""
        task, smoothing, *_ = self.step.objective
        if not self.calibrates:
            return 1.0
        if logits is not None and len(logits) >= calibration.MIN_NODES:
            assert self.val is not None and self.val.y is not None
            return calibration.best_factor(task, logits, task.targets(self.val.y))
        if smoothing == 0:
            return 1.0
        logits = self._logits(self.step.feed, self.num_labelled, most=1024)
        targets = calibration.unsmoothed(task, logits, smoothing)
        return calibration.best_factor(task, logits, targets, torch.tensor(task.prior))

    def _train(self, epoch: int) -> None:
        step, feed = self.step, self.step.feed
        step.generator.manual_seed(derive_seed(self.seed, epoch, self.group.rank))
        step.model.train()
        step.label_loss.zero_()
        numbers = self.schedule.of_epoch(epoch, self.num_labelled)
        weights, rates = (devices.move(t, feed.device).unbind() for t in numbers)

        plan = self._draw_batches(epoch)
        passes = list(plan.flatten(0, 1))
        if not self.is_on_gpu:  # Shapes may vary, so padding need not be computed.
            padded = (plan[:, :, -1] < 0).flatten().nonzero().view(-1).tolist()
            for i in padded:
                passes[i] = passes[i][passes[i] >= 0]
        arguments = feed.arguments(rows for rows in passes if len(rows) > 0)
        for i in range(len(plan)):
            for rows in passes[i * self.passes : (i + 1) * self.passes]:
                if len(rows) > 0:
                    self.accumulate(weights[i], *next(arguments))
            self.group.sum_(step.gradients)
            self.update(rates[i])
            if not self.is_on_gpu and ((epoch - 1) * len(plan) + i + 1) % FLUSH_STEPS == 0:
                step.flush_tiny_values()

    def _draw_batches(self, epoch: int) -> Tensor:
        """This rank's positions in the feed, `[steps, passes, size]`, with `~row` as padding."""
        feed, n, group = self.step.feed, self.num_labelled, self.group
        shared: dict[str, Any] = {'device': feed.home, 'generator': torch.Generator(feed.home)}
        shared['generator'].manual_seed(derive_seed(self.seed, epoch, 0, 1))
        order, steps = torch.randperm(n, **shared), self.schedule.steps_per_epoch(n)

        def padding(*shape: int) -> Tensor:  # Real nodes, for batch normalisation's sake.
            return ~order[torch.arange(math.prod(shape), device=feed.home) % n].view(shape)

        batches = torch.cat([order, padding(steps * self.batch_size - n)]).view(steps, -1)
        if (drawn := self.schedule.consistency_nodes) > 0:
            batches = torch.cat([torch.randint(n, len(feed), (steps, drawn), **shared), batches], 1)
        width = self.passes * self.pass_size * group.size
        batches = torch.cat([batches, padding(steps, width - batches.size(1))], 1)
        return batches[:, group.rank :: group.size].reshape(steps, self.passes, self.pass_size)

    def _logits(self, feed: Feed, count: int, most: int | None = None) -> Tensor:
        """Of the first `count` nodes, or of at most `most` evenly spaced ones, on every rank."""
        stride = -(-count // (most or count))
        rows, model = torch.arange(0, count, stride, device=feed.home), self.step.averaged
        logits = torch.zeros(len(rows), model.out_channels, device=feed.device)
        for part, at in infer(model, feed, self.group.shard(rows)):
            logits[at // stride] = part
        return self.group.sum_(logits)

    def _validate(self, logits: Tensor) -> tuple[float, float]:
        assert self.val is not None and self.val.y is not None
        objective, y = self.step.objective, self.val.y
        loss = objective.task.loss(logits, y, weight=objective.class_weight).double().mean()
        return float(loss), evaluate(self.metric, objective.task, logits, y)


def _merit(entry: dict[str, float]) -> tuple[float, float]:
    return entry['val_score'], -entry['val_loss']
