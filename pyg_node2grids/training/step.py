"""One training step, as two functions of tensors that read nothing back to the host."""

import copy
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import devices
from ..encoding.batcher import Batcher
from ..nn import Net
from ..nn.noise import Noise
from ..tasks import Classes, Task
from ..typing import Stored
from .balance import BALANCES

OPTIMIZERS = {
    'adam': torch.optim.Adam,
    'adamw': torch.optim.AdamW,
    'nadam': torch.optim.NAdam,
    'rmsprop': torch.optim.RMSprop,
}


class Objective(NamedTuple):
    task: Task
    label_smoothing: float = 0.0
    views: int = 0  # Of consistency training, or 0 without it.
    temperature: float = 1.0
    balance: str = 'limit'
    class_weight: Tensor | None = None


class Update(NamedTuple):
    optimizer: str
    weight_decay: float = 0.0
    attention_decay: float = 0.0
    averages: bool = False


class Step:
    """`accumulate` adds the gradients of a pass, and `update` applies them.

    Both change their tensors in place only, so that a CUDA graph can hold either.

    Args:
        y: The labels of the first grids of `batcher`. The others have none.
    """

    def __init__(
        self,
        model: Net,
        batcher: Batcher,
        y: Tensor,
        noise: Noise,
        objective: Objective,
        update: Update,
    ) -> None:
        device, task = batcher.device, objective.task
        self.model = model
        self.averaged = copy.deepcopy(model) if update.averages else model
        self.batcher = batcher
        self.noise = noise
        self.objective = objective
        self.attention_decay = update.attention_decay
        self.num_labelled = len(y)
        unknown = y.new_full((len(batcher) - len(y), *y.shape[1:]), task.unknown)
        self.y = torch.cat([y, unknown]).to(device)
        self.generator = torch.Generator(device)
        self.label_loss = torch.zeros((), dtype=torch.double, device=device)  # A running sum.

        # One buffer holds all gradients, so that one call clears or exchanges them.
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        sizes = [p.numel() + -p.numel() % 4 for p in self.parameters]  # Aligned to 16 bytes.
        self.gradients = self.parameters[0].new_zeros(sum(sizes) + model.out_channels)
        *parts, tally = self.gradients.split([*sizes, model.out_channels])
        self._grads = []
        for parameter, part in zip(self.parameters, parts, strict=True):
            parameter.grad = part[: parameter.numel()].view_as(parameter)
            self._grads.append(parameter.grad)
        self.balance = None
        if objective.views > 0 and isinstance(task, Classes):
            self.balance = BALANCES[objective.balance](tally.new_tensor(task.prior), len(y), tally)

        self.lr = self.gradients.new_zeros(())
        weights = [p for p in model.parameters() if p is not model.attention]
        is_gpu = devices.is_gpu(device)
        options = {'fused': True} if update.optimizer.startswith('adam') else {'foreach': is_gpu}
        self.optimizer = OPTIMIZERS[update.optimizer](
            [{'params': weights}, {'params': [model.attention], 'weight_decay': 0.0}],
            lr=self.lr,
            weight_decay=update.weight_decay,
            capturable=is_gpu,
            **options,
        )
        self.optimizer._warned_capturable_if_run_uncaptured = True  # The first step is eager.
        self._pairs = list(zip(_floats(self.averaged), _floats(model), strict=True))

    def accumulate(self, weights: Tensor, rows: Tensor, copied: Tensor | None = None) -> None:
        """`rows` are positions in the batcher. A negative one pads: it is read as `~row`, in vain.

        `weights` are those of each node's label loss and of its disagreement between views.
        """
        task, smoothing, views, temperature, _, class_weight = self.objective
        batcher = self.batcher
        copies = max(views, 1)
        is_real = rows >= 0
        rows = rows.maximum(~rows)
        grids = replace(batcher.batch(rows, copied), generator=self.generator)
        with devices.autocast(batcher.device, batcher.dtype):
            logits = self.model(self.noise(grids, self.model.k, copies))
        logits = logits.float()

        y = self.y.index_select(0, rows)
        y = torch.where(is_real.view(-1, *[1] * (y.dim() - 1)), y, task.unknown)
        label_loss = (
            task.loss(logits, torch.cat([y] * copies), smoothing, class_weight).sum() / copies
        )
        loss = label_loss * weights[0]
        if views > 0:
            logits = logits.view(views, len(rows), -1)
            bias = 0.0 if self.balance is None else self.balance(logits, is_real)
            spread = task.disagreement(logits, temperature, bias)
            loss = loss + (spread * is_real).sum() * weights[1]

        found = [grad.contiguous() for grad in torch.autograd.grad(loss, self.parameters)]
        torch._foreach_add_(self._grads, found)
        self.label_loss += label_loss.detach()

    @torch.no_grad()
    def update(self, rates: Tensor) -> None:
        """`rates` are the learning rate, and the share of the new weights in their mean."""
        attention = self.model.attention
        if self.attention_decay > 0 and attention.grad is not None:
            attention.grad.add_(attention, alpha=2 * self.attention_decay)  # Of the penalty.
        self.lr.copy_(rates[0])
        self.optimizer.step()
        if self.balance is not None:
            self.balance.update()
        self.gradients.zero_()
        if self.averaged is not self.model:
            share = rates[1]
            for mean, new in self._pairs:
                mean.lerp_(new, share)

    @torch.no_grad()
    def flush_tiny_values(self) -> None:
        """Weight decay drives unused weights to denormal numbers, on which a CPU can crawl."""
        for weight in self.parameters:
            weight.copy_(F.hardshrink(weight, 1e-12))
            for moment in self.optimizer.state.get(weight, {}).values():
                moment.copy_(F.hardshrink(moment, 1e-32))

    def tensors(self) -> list[Tensor]:
        """All that the two functions change."""
        moments = [t for state in self.optimizer.state.values() for t in state.values()]
        nets = [t for net in {self.model: 0, self.averaged: 0} for t in net.state_dict().values()]
        shares = [] if self.balance is None else [self.balance.shares]
        return [*nets, *moments, *shares, self.gradients, self.label_loss, self.lr]

    def _optimized(self) -> list[str]:
        """The names of the parameters, in the optimiser's order."""
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        return [names[p] for group in self.optimizer.param_groups for p in group['params']]

    def state_dict(self) -> Stored:
        names = self._optimized()
        return {
            'model': self.model.state_dict(),
            'averaged': self.averaged.state_dict(),
            'moments': {
                names[i]: state for i, state in self.optimizer.state_dict()['state'].items()
            },
            'class_shares': None if self.balance is None else self.balance.shares,
        }

    def load_state_dict(self, state: Stored) -> None:
        self.model.load_state_dict(state['model'])
        self.averaged.load_state_dict(state['averaged'])
        if self.balance is not None and state['class_shares'] is not None:
            self.balance.shares.copy_(state['class_shares'])
        # The optimiser's options are this device's, whichever wrote the file.
        names = self._optimized()
        moments = {names.index(name): values for name, values in state['moments'].items()}
        self.optimizer.load_state_dict(
            self.optimizer.state_dict() | {'state': dict(sorted(moments.items()))}
        )
        for group in self.optimizer.param_groups:
            group['lr'] = self.lr


def _floats(model: Net) -> list[Tensor]:
    return [t for t in model.state_dict().values() if t.is_floating_point()]
