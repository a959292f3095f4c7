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

ALIGNMENT = 4  # Each parameter starts at a multiple of this many elements, which is 16 bytes.


class Examples(NamedTuple):
    """The grids that a net trains or validates on, with their labels.

    Attributes:
        grids: The grids with a label, and then any that only consistency training draws.
        y: The labels.
        weight: The weight of each label, with a mean of one.
        times: The time of each label, if there are times.
    """

    grids: Grids
    y: Tensor
    weight: Tensor | None
    times: Tensor | None = None


class Step:
    """One step of training: `accumulate` adds the gradients of a pass, and `update` applies them.

    Both change their tensors in place only, so that a CUDA graph can hold either. The first grids
    of `batcher` are the labelled ones of `train`, and the others have no label.

    The consistency loss is that of Feng et al., "Graph Random Neural Networks for Semi-Supervised
    Learning on Graphs", 2020.

    Attributes:
        averaged: The net with the exponential moving average of the weights, or else `model`.
        label_loss: The sum of the label losses since it was last zeroed.
    """

    def __init__(
        self, model: Net, batcher: Batcher, train: Examples, task: Task, settings: TrainingSettings
    ) -> None:
        device = batcher.device
        y = train.y
        self.model = model
        self.averaged = copy.deepcopy(model) if settings.averaging > 0 else model
        self.batcher = batcher
        self.task = task
        self.settings = settings
        slot_dropouts = settings.neighbor_dropout, settings.node_dropout
        self.noise = Noise(*slot_dropouts, settings.feature_dropout, settings.label_dropout)
        self.views = settings.views if settings.consistency > 0 else 1
        unknown = y.new_full((len(batcher) - len(y), *y.shape[1:]), task.unknown)
        self.y = torch.cat([y, unknown]).to(device)
        self.sample_weight = self.class_weight = None
        if train.weight is not None:
            self.sample_weight = F.pad(train.weight, (0, len(unknown))).to(device)
        if settings.class_weight is not None:
            self.class_weight = task.class_weights(settings.class_weight).to(device)
        self.generator = torch.Generator(device)
        self.label_loss = torch.zeros((), dtype=torch.double, device=device)

        # One vector holds all weights and one all gradients, so that one call serves them all. The
        # tally of the balance follows the gradients, so that one all-reduce serves both.
        is_gpu = devices.is_gpu(device)
        self.layout = FlatLayout(model, by_feature=batcher.x.is_sparse and not is_gpu)
        self.weights = self.layout.bind(model)
        self.mean_weights = self.layout.bind(self.averaged) if settings.averaging > 0 else None
        self.gradients = self.weights.new_zeros(self.layout.size + model.out_channels)
        gradients, tally = self.gradients.split([self.layout.size, model.out_channels])
        self.parameters = [model.get_parameter(name) for name in self.layout.shapes]
        self._grads = list(self.layout.views(gradients).values())
        for parameter, grad in zip(self.parameters, self._grads, strict=True):
            parameter.grad = grad
        self.balance = None
        if settings.consistency > 0 and isinstance(task, Classes):
            self.balance = BALANCES[settings.balance](tally.new_tensor(task.prior), len(y), tally)

        self.lr = self.gradients.new_zeros(())
        self._groups = self.layout.groups(self.weights)
        for group, grad in zip(self._groups, self.layout.groups(gradients), strict=True):
            group.grad = grad if len(group) > 0 else None
        weights, attention = self._groups
        is_fused = settings.optimizer.startswith('adam')
        options: dict[str, Any] = {'fused': True} if is_fused else {'foreach': is_gpu}
        if 'adam' in settings.optimizer:
            options['betas'] = 0.9, settings.beta2
        self.optimizer = OPTIMIZERS[settings.optimizer](
            [{'params': [weights]}, {'params': [attention], 'weight_decay': 0.0}],
            lr=self.lr,
            weight_decay=settings.weight_decay,
            capturable=is_gpu,
            **options,
        )
        self.optimizer._warned_capturable_if_run_uncaptured = True  # The first step is eager.
        self._statistics = list(zip(_statistics(self.averaged), _statistics(model), strict=True))

    @devices.retrying
    def accumulate(self, weights: Tensor, rows: Tensor, copied: Tensor | None = None) -> None:
        """Adds the gradients of one pass over the grids at the positions `rows` in the batcher.

        A pass is padded with `~row`, and such a grid counts for nothing. `weights` has the weight
        of each node's label loss and of its consistency loss. `copied` goes on to `Batcher.batch`.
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
        y = torch.cat([y] * views)
        losses = task.loss(logits, y, settings.label_smoothing, self.class_weight)
        if self.sample_weight is not None:
            losses = losses * self.sample_weight.index_select(0, rows).repeat(views)
        label_loss = losses.sum() / views
        loss = label_loss * weights[0]
        if settings.consistency > 0:
            logits = logits.view(views, len(rows), -1)
            bias = 0.0 if self.balance is None else self.balance(logits, is_real)
            disagreement = task.disagreement(logits, settings.temperature, bias)
            loss = loss + (disagreement * is_real).sum() * weights[1]

        grads = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        if not self.layout.by_feature:  # A GPU adds them in one kernel only if their strides agree.
            grads = tuple(grad.contiguous() for grad in grads)
        with torch.no_grad():  # In torch 2.8, the zeros of an unused weight need a gradient.
            torch._foreach_add_(self._grads, grads)
        self.label_loss += label_loss.detach()

    @torch.no_grad()
    def update(self, rates: Tensor) -> None:
        """Applies the gradients, zeroes them, and moves the average of the weights.

        `rates` has the learning rate, and the share of the new weights in that average.
        """
        attention = self.model.attention
        if self.settings.attention_decay > 0 and attention.grad is not None:
            # This is the gradient of `attention_decay * Net.attention_penalty()`.
            attention.grad.add_(attention, alpha=2 * self.settings.attention_decay)
        self.lr.copy_(rates[0])
        self.optimizer.step()
        if self.balance is not None:
            self.balance.update()
        self.gradients.zero_()
        if self.mean_weights is not None:
            share = rates[1]
            self.mean_weights.lerp_(self.weights, share)
            for mean, new in self._statistics:
                mean.lerp_(new, share)

    @torch.no_grad()
    def flush_tiny_values(self) -> None:
        """Sets tiny weights and moments to zero.

        Weight decay drives unused weights to denormal numbers, on which a CPU can crawl.
        """
        for weight in self._groups:
            weight.copy_(F.hardshrink(weight, 1e-12))
            for moment in self.optimizer.state.get(weight, {}).values():
                moment.copy_(F.hardshrink(moment, 1e-32))

    def tensors(self) -> list[Tensor]:
        """Returns all tensors that `accumulate` and `update` change."""
        moments = [t for state in self.optimizer.state.values() for t in state.values()]
        nets = [self.model] if self.averaged is self.model else [self.model, self.averaged]
        weights = [t for net in nets for t in net.state_dict().values()]
        shares = [] if self.balance is None else [self.balance.shares]
        return [*weights, *moments, *shares, self.gradients, self.label_loss, self.lr]

    def state_dict(self) -> Stored:
        """Returns what a checkpoint needs to go on, in a form that is free of the flat layout."""
        return {
            'model': copy_of_weights(self.model),
            'averaged': copy_of_weights(self.averaged),
            'moments': self._moments_by_name(),
            'class_shares': None if self.balance is None else self.balance.shares,
        }

    def _moments_by_name(self) -> dict[str, dict[str, Tensor]]:
        """Returns the optimiser's state, as it would be with each parameter on its own."""
        states = [self.optimizer.state[g] for g in self._groups if g in self.optimizer.state]
        if not states:  # The optimiser has taken no step yet.
            return {}
        named: dict[str, dict[str, Tensor]] = {}
        for key, value in states[0].items():
            parts = dict.fromkeys(self.layout.shapes, value)  # A counter is the same for all.
            if value.dim() > 0:
                parts = self.layout.views(torch.cat([state[key] for state in reversed(states)]))
            for name, part in parts.items():
                named.setdefault(name, {})[key] = part.clone(memory_format=torch.contiguous_format)
        return named

    def load_state_dict(self, state: Stored) -> None:
        """Restores what `state_dict` returned, and joins the moments into the flat layout."""
        self.model.load_state_dict(state['model'])
        self.averaged.load_state_dict(state['averaged'])
        if self.balance is not None and state['class_shares'] is not None:
            self.balance.shares.copy_(state['class_shares'])

        moments = state['moments']
        joined: dict[int, dict[str, Tensor]] = {}
        for key, value in next(iter(moments.values()), {}).items():
            parts = [value.clone(), value.clone()]
            if value.dim() > 0:
                vector = self.layout.join({name: held[key] for name, held in moments.items()})
                parts = self.layout.groups(vector)
            for i, group in enumerate(self._groups):
                if len(group) > 0:
                    joined.setdefault(i, {})[key] = parts[i]
        # The optimiser's options are this device's, whichever wrote the file.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {'state': joined})
        for options in self.optimizer.param_groups:
            options['lr'] = self.lr


def copy_of_weights(model: Net) -> dict[str, Tensor]:
    """Returns a copy of the `state_dict`, with each tensor contiguous and on its own."""
    weights = model.state_dict()
    return {name: t.clone(memory_format=torch.contiguous_format) for name, t in weights.items()}


def _statistics(model: Net) -> list[Tensor]:
    """Returns the running statistics of batch normalisation, which are averaged like weights."""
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
        """Returns the part of `vector` for each parameter, as a view in that parameter's shape."""
        views = {}
        for (name, shape), part in zip(self.shapes.items(), vector.split(self.sizes), strict=True):
            values = part[: shape.numel()]
            if self.by_feature and len(shape) == 3:
                channels, features, taps = shape
                views[name] = values.view(features, taps, channels).permute(2, 0, 1)
            else:
                views[name] = values.view(shape)
        return views

    @torch.no_grad()
    def join(self, tensors: dict[str, Tensor]) -> Tensor:
        """Returns a new vector that holds `tensors`. This is the inverse of `views`."""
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
        """Returns two parts of `vector`: all weights but the attention, and the attention.

        The optimiser takes them as two groups, since the attention has no weight decay.
        """
        return [vector[self.attention_size :], vector[: self.attention_size]]
