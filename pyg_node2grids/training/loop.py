"""The training loop: it draws batches, validates, and keeps the best weights, calibrated."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .. import devices
from ..nn import Net
from ..tasks import Task, evaluate
from ..tasks.metrics import metric_for, sign_of
from .batcher import Batcher, infer
from .calibration import MIN_VALIDATED, calibration, is_calibrated, unsmoothing
from .group import Group
from .replay import Replay
from .settings import TrainingSettings
from .step import Examples, Step, copy_of_weights

WARM_UP = 0.02  # The learning rate rises during this share of a cosine schedule.
FLUSH_STEPS = 64  # On the CPU, tiny weights are set to zero once in this many steps.
CALIBRATION_NODES = 1024  # Without validation, calibration reads this many training nodes at most.


def derive_seed(seed: int, epoch: int, rank: int = 0, stream: int = 0) -> int:
    """Returns the seed for one `stream` of random draws, in one epoch and on one rank.

    Every draw follows from such a seed, so a resumed run is the same as an unbroken one.
    """
    return int(np.random.SeedSequence([epoch, rank, stream, seed]).generate_state(1)[0])


def rounds_of(epoch_steps: int, num_labelled: int, batch_size: int) -> int:
    """Returns how often an epoch goes through the labelled nodes, to take `epoch_steps` steps."""
    return math.ceil(epoch_steps / math.ceil(num_labelled / batch_size))


class Trainer:
    """Trains one net, an epoch at a time.

    An epoch goes `rounds` times through the labelled nodes, in `num_steps` steps. In a step, each
    rank takes its share of the batch through the net in `passes` passes of `pass_size` grids.

    Attributes:
        history: An entry for each epoch so far.
        best: The weights of the best epoch, with the last layer scaled to calibrate it.
        factor: The factor by which that layer was scaled.
    """

    def __init__(
        self,
        model: Net,
        train: Examples,
        val: Examples | None,
        task: Task,
        settings: TrainingSettings,
        seed: int,
        group: Group,
    ) -> None:
        device = model.lin2.weight.device
        dtype = devices.working_dtype(device, settings.autocast)
        num_val = 0 if val is None else len(val.y)
        num_grids = (len(train.grids) + num_val) * settings.epochs
        batcher = Batcher(train.grids, device, dtype, num_grids)
        self.step = step = Step(model, batcher, train, task, settings)
        self.val = val
        if val is not None:
            self.val_batcher = Batcher(val.grids, device, dtype, num_val * settings.epochs, batcher)
            self.val_y = val.y.to(device)
            self.val_weight = None if val.weight is None else val.weight.to(device)
        self.task = task
        self.settings = settings
        self.metric = metric_for(settings.metric, task, settings.class_weight)
        self.sign = 1 if val is None else sign_of(self.metric, task, val.y)
        self.seed = seed
        self.group = group
        self.num_labelled = len(train.y)
        self.rounds = rounds_of(settings.epoch_steps, len(train.y), settings.batch_size)
        self.num_steps = self.rounds * math.ceil(len(train.y) / settings.batch_size)
        self.num_drawn = settings.consistency_nodes if settings.consistency > 0 else 0
        self.history: list[dict[str, float]] = []
        self.best: dict[str, Tensor] | None = None
        self.factor = 1.0

        self.is_on_gpu = devices.is_gpu(device)
        self.accumulate: Callable[..., None] = step.accumulate
        self.update: Callable[..., None] = step.update
        if self.is_on_gpu and settings.cuda_graph:
            self.accumulate = Replay(step.accumulate, step.tensors, step.generator)
            self.update = Replay(step.update, step.tensors, step.generator)

        self.batch_size = min(settings.batch_size, self.num_labelled)
        share = math.ceil((self.num_drawn + self.batch_size) / group.size)
        limit = batcher.pass_size(model.conv.out_channels) // step.views
        # Batch normalisation needs the batch in one piece.
        self.passes = 1 if model.has_batch_norm else math.ceil(share / max(limit, 1))
        self.pass_size = math.ceil(share / self.passes)

    @property
    def is_done(self) -> bool:
        """Whether the epochs are used up, or early stopping applies.

        Patience runs out when neither the validation score nor the validation loss has improved.
        """
        history = self.history
        if len(history) >= self.settings.epochs:
            return True
        if not history or self.val is None or self.settings.patience is None:
            return False
        by_score = max(history, key=lambda entry: entry['val_score'])
        by_loss = min(history, key=lambda entry: entry['val_loss'])
        return len(history) - max(by_score['epoch'], by_loss['epoch']) >= self.settings.patience

    def run_epoch(self) -> None:
        """Trains for one epoch, validates, and keeps the weights if they are the best so far."""
        epoch = len(self.history) + 1
        step = self.step
        self._train(epoch)
        loss = float(self.group.sum_(step.label_loss)) / (self.num_labelled * self.rounds)
        entry = {'epoch': epoch, 'loss': loss}
        self.group.share_buffers(step.averaged)

        logits = None if self.val is None else self._logits(self.val_batcher, len(self.val.y))
        outcomes = step.averaged.parameters() if logits is None else [logits]
        if not (math.isfinite(loss) and all(t.isfinite().all() for t in outcomes)):
            raise FloatingPointError(
                f"The loss turned NaN or infinite in epoch {epoch}: lower 'lr', or set 'scaling'"
            )
        if logits is not None:
            entry['val_loss'], entry['val_score'] = self._validate(logits)

        best = self.best
        if logits is None or all(
            epoch_rank(entry) > epoch_rank(earlier) for earlier in self.history
        ):
            best = copy_of_weights(step.averaged)
            self.factor = self._calibration(logits)
            torch._foreach_mul_([best['lin2.weight'], best['lin2.bias']], self.factor)
        # Both change in one statement, so that Ctrl-C leaves them in agreement.
        self.best, self.history = best, [*self.history, entry]

    def _calibration(self, logits: Tensor | None) -> float:
        """Returns the factor on the logits, from the validation `logits` if there are enough.

        Without those, the factor only undoes label smoothing.
        """
        task, settings = self.task, self.settings
        if isinstance(settings.calibrate, float) and logits is None:
            return settings.calibrate
        if not is_calibrated(task, settings):
            return 1.0
        if self.val is not None and logits is not None and len(logits) >= MIN_VALIDATED:
            return calibration(task, logits, self.val)
        if settings.label_smoothing == 0:
            return 1.0
        logits = self._logits(self.step.batcher, self.num_labelled, most=CALIBRATION_NODES)
        return unsmoothing(task, logits, settings.label_smoothing)

    def _train(self, epoch: int) -> None:
        """Takes the steps of one epoch."""
        step, batcher = self.step, self.step.batcher
        step.generator.manual_seed(derive_seed(self.seed, epoch, self.group.rank))
        step.model.train()
        step.label_loss.zero_()
        weights, rates = (devices.move(t, batcher.device).unbind() for t in self.schedule(epoch))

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

    def schedule(self, epoch: int) -> tuple[Tensor, Tensor]:
        """Returns the numbers that change from step to step, as two tensors of `[steps, 2]`.

        The first has the weight of each node's label loss and of its consistency loss. The second
        has the learning rate, and the share of the new weights in their exponential moving average.
        """
        settings, steps = self.settings, self.num_steps
        within = torch.arange(steps, dtype=torch.double)
        step = within + (epoch - 1) * steps
        in_round = within % (steps // self.rounds)
        labelled = (self.num_labelled - in_round * self.batch_size).clamp(max=self.batch_size)
        ramp = ((step + 1) / max(settings.consistency_warmup, 1)).clamp(max=1)
        weights = 1 / labelled, settings.consistency * ramp / (labelled + self.num_drawn)

        factor = torch.ones_like(step)
        if settings.schedule == 'cosine':
            done = (step + 0.5) / (settings.epochs * steps)
            factor = (done / WARM_UP).minimum(0.5 + 0.5 * (math.pi * done).cos())
        rates = settings.lr * factor, 1 - ((1 + step) / (10 + step)).clamp(max=settings.averaging)
        return torch.stack(weights, 1).float(), torch.stack(rates, 1).float()

    def _draw_batches(self, epoch: int) -> Tensor:
        """Returns this rank's positions in the batcher, of shape `[steps, passes, size]`.

        All ranks draw the same batches, and take their shares. Padding is written as `~row`.
        """
        batcher, group = self.step.batcher, self.group
        n, steps = self.num_labelled, self.num_steps
        device = batcher.home
        generator = torch.Generator(device)
        generator.manual_seed(derive_seed(self.seed, epoch, stream=1))
        orders = [torch.randperm(n, generator=generator, device=device) for _ in range(self.rounds)]

        def padding(*shape: int) -> Tensor:
            """Returns padding made of real nodes, since batch normalisation will see it."""
            return ~orders[0][torch.arange(math.prod(shape), device=device) % n].view(shape)

        rest = padding(-n % self.batch_size)
        batches = torch.cat([part for order in orders for part in (order, rest)]).view(steps, -1)
        if self.num_drawn > 0:  # The grids for consistency training follow the labelled ones.
            shape = steps, self.num_drawn
            drawn = torch.randint(n, len(batcher), shape, generator=generator, device=device)
            batches = torch.cat([drawn, batches], 1)
        width = self.passes * self.pass_size * group.size
        batches = torch.cat([batches, padding(steps, width - batches.size(1))], 1)
        return batches[:, group.rank :: group.size].reshape(steps, self.passes, self.pass_size)

    def _logits(self, batcher: Batcher, count: int, most: int | None = None) -> Tensor:
        """Returns the logits of the first `count` grids, or of `most` evenly spaced ones at most.

        The ranks share the work, and each gets the whole result.
        """
        stride = math.ceil(count / (most or count))
        rows = torch.arange(0, count, stride, device=batcher.home)
        model = self.step.averaged
        logits = torch.zeros(len(rows), model.out_channels, device=batcher.device)
        self.group.shard(logits).copy_(infer(model, batcher, self.group.shard(rows)))
        return self.group.sum_(logits)

    def _validate(self, logits: Tensor) -> tuple[float, float]:
        """Returns the validation loss, and the score with its sign so that higher is better."""
        y, weight = self.val_y, self.val_weight
        losses = self.task.loss(logits, y, weight=self.step.class_weight).double()
        loss = losses.mean() if weight is None else (losses * weight).mean()
        score = evaluate(self.metric, self.task, logits, y, weight)
        return float(loss), self.sign * score


def epoch_rank(entry: dict[str, float]) -> tuple[float, float]:
    """Returns the key by which epochs are ranked: the validation score, then the lower loss."""
    return entry['val_score'], -entry['val_loss']
