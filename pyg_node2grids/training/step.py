"""One training step, as two functions of tensors that read nothing back to the host."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from .. import devices
from ..encoding import Grids
from ..nn import Net
from ..nn.noise import Noise
from ..tasks import Classes, Task
from ..typing import Stored
from .balance import BALANCES
from .batcher import Batcher
from .settings import OPTIMIZERS, TrainingSettings

ALIGNMENT = 4  # Elements, so that each parameter starts at a multiple of 16 bytes.


class Examples(NamedTuple):
    grids: Grids  # Those with a label, and then any that only consistency training draws.
    y: Tensor
    weight: Tensor | None  # Of each label, with a mean of one.


class Step:
    """`accumulate` adds the gradients of a pass, and `update` applies them.

    Both change their tensors in place only, so that a CUDA graph can hold either.

    The first grids of `batcher` are those of `examples`. The others have no label.
    """

    def __init__(
        self,
        model: Net,
        batcher: Batcher,
        examples: Examples,
        task: Task,
        settings: TrainingSettings,
    ) -> None:
        device, y, s = batcher.device, examples.y, settings
        self.model = model
        self.averaged = copy.deepcopy(model) if s.averaging > 0 else model
        self.batcher = batcher
        self.task = task
        self.settings = settings
        self.noise = Noise(s.neighbor_dropout, s.node_dropout, s.feature_dropout, s.label_dropout)
        self.views = s.views if s.consistency > 0 else 1
        self.num_labelled = len(y)
        unknown = y.new_full((len(batcher) - len(y), *y.shape[1:]), task.unknown)
        self.y = torch.cat([y, unknown]).to(device)
        self.sample_weight = self.class_weight = None
        if examples.weight is not None:
            self.sample_weight = F.pad(examples.weight, (0, len(unknown))).to(device)
        if s.class_weight is not None:
            self.class_weight = task.class_weights(s.class_weight).to(device)
        self.generator = torch.Generator(device)
        self.label_loss = torch.zeros((), dtype=torch.double, device=device)  # A running sum.

        # One vector holds all weights and one all gradients, so that one call serves them all.
        is_gpu = devices.is_gpu(device)
        self.layout = FlatLayout(model, by_feature=batcher.x.is_sparse and not is_gpu)
        self.weights = self.layout.bind(model)
        self.mean_weights = self.layout.bind(self.averaged) if s.averaging > 0 else None
        self.gradients = self.weights.new_zeros(self.layout.size + model.out_channels)
        gradients, tally = self.gradients.split([self.layout.size, model.out_channels])
        self.parameters = [model.get_parameter(name) for name in self.layout.shapes]
        self._grads = list(self.layout.views(gradients).values())
        for parameter, grad in zip(self.parameters, self._grads, strict=True):
            parameter.grad = grad
        self.balance = None
        if s.consistency > 0 and isinstance(task, Classes):
            self.balance = BALANCES[s.balance](tally.new_tensor(task.prior), len(y), tally)

        self.lr = self.gradients.new_zeros(())
        self._groups = self.layout.groups(self.weights)
        for group, grad in zip(self._groups, self.layout.groups(gradients), strict=True):
            group.grad = grad if len(group) > 0 else None
        weights, attention = self._groups
        options: dict[str, Any] = (
            {'fused': True} if s.optimizer.startswith('adam') else {'foreach': is_gpu}
        )
        if 'adam' in s.optimizer:
            options['betas'] = 0.9, s.beta2
        self.optimizer = OPTIMIZERS[s.optimizer](
            [{'params': [weights]}, {'params': [attention], 'weight_decay': 0.0}],
            lr=self.lr,
            weight_decay=s.weight_decay,
            capturable=is_gpu,
            **options,
        )
        self.optimizer._warned_capturable_if_run_uncaptured = True  # The first step is eager.
        self._pairs = list(zip(_statistics(self.averaged), _statistics(model), strict=True))

    @devices.retrying
    def accumulate(self, weights: Tensor, rows: Tensor, copied: Tensor | None = None) -> None:
        """`rows` are positions in the batcher. `~row` pads a pass: that grid counts for nothing.

        `weights` are those of each node's label loss and of its disagreement between views.
        """
        task, settings, batcher, views = self.task, self.settings, self.batcher, self.views
        is_real = rows >= 0
        rows = rows.maximum(~rows)
        grids = replace(batcher.batch(rows, copied), generator=self.generator)
        with devices.autocast(batcher.device, batcher.dtype):
            logits = self.model(self.noise(grids, self.model.k, views))
        logits = logits.float()

        y = self.y.index_select(0, rows)
        y = torch.where(is_real.view(-1, *[1] * (y.dim() - 1)), y, task.unknown)
        losses = task.loss(
            logits, torch.cat([y] * views), settings.label_smoothing, self.class_weight
        )
        if self.sample_weight is not None:
            losses = losses * self.sample_weight.index_select(0, rows).repeat(views)
        label_loss = losses.sum() / views
        loss = label_loss * weights[0]
        if settings.consistency > 0:
            logits = logits.view(views, len(rows), -1)
            bias = 0.0 if self.balance is None else self.balance(logits, is_real)
            spread = task.disagreement(logits, settings.temperature, bias)
            loss = loss + (spread * is_real).sum() * weights[1]

        found = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        if not self.layout.by_feature:  # A GPU adds all at once only if they lie alike.
            found = tuple(grad.contiguous() for grad in found)
        with torch.no_grad():  # In torch 2.8, the zeros of an unused weight need a gradient.
            torch._foreach_add_(self._grads, found)
        self.label_loss += label_loss.detach()

    @torch.no_grad()
    def update(self, rates: Tensor) -> None:
        """`rates` are the learning rate, and the share of the new weights in their mean."""
        attention = self.model.attention
        if self.settings.attention_decay > 0 and attention.grad is not None:
            attention.grad.add_(
                attention, alpha=2 * self.settings.attention_decay
            )  # Of the penalty.
        self.lr.copy_(rates[0])
        self.optimizer.step()
        if self.balance is not None:
            self.balance.update()
        self.gradients.zero_()
        if self.mean_weights is not None:
            share = rates[1]
            self.mean_weights.lerp_(self.weights, share)
            for mean, new in self._pairs:
                mean.lerp_(new, share)

    @torch.no_grad()
    def flush_tiny_values(self) -> None:
        """Weight decay drives unused weights to denormal numbers, on which a CPU can crawl."""
        for weight in self._groups:
            weight.copy_(F.hardshrink(weight, 1e-12))
            for moment in self.optimizer.state.get(weight, {}).values():
                moment.copy_(F.hardshrink(moment, 1e-32))

    def tensors(self) -> list[Tensor]:
        """All that the two functions change."""
        moments = [t for state in self.optimizer.state.values() for t in state.values()]
        nets = [t for net in {self.model: 0, self.averaged: 0} for t in net.state_dict().values()]
        shares = [] if self.balance is None else [self.balance.shares]
        return [*nets, *moments, *shares, self.gradients, self.label_loss, self.lr]

    def state_dict(self) -> Stored:
        return {
            'model': copy_of_weights(self.model),
            'averaged': copy_of_weights(self.averaged),
            'moments': self._moments_by_name(),
            'class_shares': None if self.balance is None else self.balance.shares,
        }

    def _moments_by_name(self) -> dict[str, dict[str, Tensor]]:
        """The optimiser's state, as it would be with each parameter on its own."""
        states = [self.optimizer.state[g] for g in self._groups if g in self.optimizer.state]
        found: dict[str, dict[str, Tensor]] = {}
        for key, value in states[0].items() if states else ():
            parts = dict.fromkeys(self.layout.shapes, value)  # A counter is the same for all.
            if value.dim() > 0:
                parts = self.layout.views(torch.cat([state[key] for state in reversed(states)]))
            for name, part in parts.items():
                found.setdefault(name, {})[key] = part.clone(memory_format=torch.contiguous_format)
        return found

    def load_state_dict(self, state: Stored) -> None:
        self.model.load_state_dict(state['model'])
        self.averaged.load_state_dict(state['averaged'])
        if self.balance is not None and state['class_shares'] is not None:
            self.balance.shares.copy_(state['class_shares'])

        moments = state['moments']
        joined: dict[int, dict[str, Tensor]] = {}
        for key, value in next(iter(moments.values()), {}).items():
            parts = [value.clone(), value.clone()]
            if value.dim() > 0:
                vector = self.layout.join({name: each[key] for name, each in moments.items()})
                parts = self.layout.groups(vector)
            for i, group in enumerate(self._groups):
                if len(group) > 0:
                    joined.setdefault(i, {})[key] = parts[i]
        # The optimiser's options are this device's, whichever wrote the file.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {'state': joined})
        for options in self.optimizer.param_groups:
            options['lr'] = self.lr


def copy_of_weights(model: Net) -> dict[str, Tensor]:
    """The `state_dict`, with each tensor on its own and in the usual order."""
    weights = model.state_dict()
    return {name: t.clone(memory_format=torch.contiguous_format) for name, t in weights.items()}


def _statistics(model: Net) -> list[Tensor]:
    """Those of batch normalisation, which are averaged as the weights are."""
    return [t for name, t in model.named_buffers() if 'running_' in name]


class FlatLayout:
    """The place of each trained parameter in a vector. The attention comes first.

    Args:
        by_feature: Whether the weights of one feature lie together, as a sparse `x` reads them.
    """

    def __init__(self, model: Module, by_feature: bool) -> None:
        trained = {name: p.shape for name, p in model.named_parameters() if p.requires_grad}
        self.shapes = dict(sorted(trained.items(), key=lambda item: item[0] != 'attention'))
        self.sizes = [shape.numel() + -shape.numel() % ALIGNMENT for shape in self.shapes.values()]
        self.size = sum(self.sizes)
        self.attention_size = self.sizes[0] if 'attention' in trained else 0
        self.by_feature = by_feature

    def views(self, vector: Tensor) -> dict[str, Tensor]:
        """The part of `vector` for each parameter, in its shape."""
        found = {}
        for (name, shape), part in zip(self.shapes.items(), vector.split(self.sizes), strict=True):
            values = part[: shape.numel()]
            if self.by_feature and len(shape) == 3:
                channels, features, taps = shape
                found[name] = values.view(features, taps, channels).permute(2, 0, 1)
            else:
                found[name] = values.view(shape)
        return found

    @torch.no_grad()
    def join(self, tensors: dict[str, Tensor]) -> Tensor:
        """The inverse of `views`."""
        vector = tensors[next(iter(self.shapes))].new_zeros(self.size)
        for name, view in self.views(vector).items():
            view.copy_(tensors[name])
        return vector

    def bind(self, model: Module) -> Tensor:
        """Turns the parameters of `model` into views of a new vector, and returns that."""
        parameters: dict[str, Tensor] = dict(model.named_parameters())
        vector = self.join(parameters)
        for name, view in self.views(vector).items():
            parameters[name].data = view
        return vector

    def groups(self, vector: Tensor) -> list[Tensor]:
        """The part of all weights but the attention, and that of the attention."""
        return [vector[self.attention_size :], vector[: self.attention_size]]
