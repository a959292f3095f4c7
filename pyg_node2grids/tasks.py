"""What is predicted: the labels, the loss and the answer of each kind of task."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .data.labels import UNKNOWN, Labels, joint_classes
from .devices import CPU
from .memory import check_memory
from .typing import ClassWeight, Name, Stored

MANY_CLASSES = 100
MAX_INPUT = 8  # Spreads, of a value as input.
MAX_LOG_RATE = 15


class Loss(NamedTuple):
    function: Callable[..., Tensor]
    metric: str  # The one that it is best for.
    is_robust: bool


LOSSES = {
    'squared_error': Loss(F.mse_loss, 'r2', False),
    'absolute_error': Loss(F.l1_loss, 'neg_mean_absolute_error', True),
    'huber': Loss(F.huber_loss, 'neg_mean_absolute_error', True),
    'poisson': Loss(F.poisson_nll_loss, 'neg_mean_poisson_deviance', False),
}


@dataclass(frozen=True)
class Task(ABC):
    """`y` is what `encode` returns. Losses are one number a node, so that parts add up."""

    out_channels: int
    names: tuple[Name, ...] | None = None  # Of the outputs.
    prior: tuple[float, ...] = ()  # The mean of each output over the training labels.

    unknown: ClassVar[float] = UNKNOWN
    kind: ClassVar[str]  # Its name in a file.

    @property
    @abstractmethod
    def metric(self) -> str:
        """What `metric='auto'` means."""

    @abstractmethod
    def encode(self, labels: Labels) -> Tensor: ...

    @abstractmethod
    def loss(
        self, logits: Tensor, y: Tensor, smoothing: float = 0.0, weight: Tensor | None = None
    ) -> Tensor:
        """`[n]`, with 0 for an unknown label. `weight` has a value for each output."""

    @abstractmethod
    def targets(self, y: Tensor) -> Tensor:
        """`[n, out_channels]`: the perfect `outputs`, with NaN where they are unknown."""

    @abstractmethod
    def outputs(self, logits: Tensor) -> Tensor:
        """Probabilities, or standardised values."""

    @abstractmethod
    def logits(self, outputs: Tensor) -> Tensor: ...

    @abstractmethod
    def predict(self, logits: Tensor) -> Tensor: ...

    def to_dict(self) -> Stored:
        return {
            'kind': self.kind,
            'out_channels': self.out_channels,
            'names': self.names,
            'prior': self.prior,
        }

    def is_known(self, y: Tensor) -> Tensor:
        return y >= 0 if y.dim() == 1 else (y >= 0).any(1)

    def as_input(self, y: Tensor) -> Tensor:
        """Labels as input, `[n, out_channels + 1]`. The last column says whether one is known.

        Values lie on a coarse lattice, so that their sums are exact.
        """
        values = self._input_values(self.targets(y)).nan_to_num_(0)
        return torch.cat([values, self.is_known(y)[:, None]], dim=1)

    def typical_input(self) -> Tensor:
        """`[out_channels]`: the mean of `as_input` over the training labels."""
        return self._input_values(torch.tensor(self.prior))

    def _input_values(self, targets: Tensor) -> Tensor:
        return targets

    def with_prior(self, y: Tensor, weight: Tensor | None = None) -> 'Task':
        weight = torch.ones(len(y)) if weight is None else weight
        size = max(2**22 // self.out_channels, 1)
        total, count = torch.zeros(2, self.out_channels)
        for part, part_weight in zip(y.split(size), weight[:, None].split(size), strict=True):
            targets = self.targets(part)
            total += (targets * part_weight).nansum(0)
            count += (~targets.isnan() * part_weight).sum(0)
        return replace(self, prior=tuple(torch.where(count > 0, total / count, 0).tolist()))

    def class_weights(self, class_weight: ClassWeight) -> Tensor:
        """Of 'balanced', or of a mapping from the names or ids of classes."""
        if not isinstance(class_weight, Mapping):
            prior = torch.tensor(self.prior)
            return torch.where(prior > 0, 1 / prior, 0)
        names = list(range(self.out_channels) if self.names is None else self.names)
        if strange := [name for name in class_weight if name not in names]:
            raise ValueError(f"'class_weight' names {strange}, but the classes are {names}")
        return torch.tensor([float(class_weight.get(name, 1)) for name in names])

    def disagreement(self, logits: Tensor, temperature: float, bias: Tensor | float = 0) -> Tensor:
        """`[n]`: the squared distance of `[views, n, c]` predictions from their sharpened mean."""
        predicted = self.outputs(logits)
        target = self.outputs((self.logits(predicted.detach().mean(0)) + bias) / temperature)
        return (predicted - target).square().sum(2).mean(0)

    def _columns(self, labels: Labels) -> Tensor:
        """The values as `[n, out_channels]`, matched by name if both sides have names."""
        values = labels.values.reshape(len(labels.values), _width(labels))
        names = labels.columns
        if labels.classes is not None or values.size(1) != self.out_channels:
            found = 'names' if labels.classes is not None else f'{values.size(1)}'
            raise ValueError(f"'y' must have {self.out_channels} columns of numbers (got {found})")
        if names is None or self.names is None or set(names) != set(self.names):
            return values
        return values[:, [names.index(name) for name in self.names]]


class Classes(Task):
    """One of several classes: `y` is `[n]` ids."""

    kind = 'Classes'
    metric = 'accuracy'

    def encode(self, labels: Labels) -> Tensor:
        """A class that is none of this task's gets an id of `out_channels` or more."""
        if labels.classes is not None:
            return labels.renumbered(self.names or range(self.out_channels))
        if _width(labels) != 1:
            raise ValueError(f"'y' must be one column of classes (got {_width(labels)})")
        if self.names is not None and all(type(name) in (int, float) for name in self.names):
            return _by_value(labels.values.reshape(-1), self.names)
        return _whole_numbers(labels.values.reshape(-1), labels.nodes, math.inf)

    def loss(
        self, logits: Tensor, y: Tensor, smoothing: float = 0.0, weight: Tensor | None = None
    ) -> Tensor:
        loss = F.cross_entropy(
            logits, y, reduction='none', ignore_index=UNKNOWN, label_smoothing=smoothing
        )
        return loss if weight is None else loss * weight[y]

    def targets(self, y: Tensor) -> Tensor:
        one_hot = (y[:, None] == torch.arange(self.out_channels, device=y.device)).float()
        return one_hot.masked_fill_(y[:, None] < 0, torch.nan)

    def outputs(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs.clamp(min=1e-30).log()

    def predict(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def class_weights(self, class_weight: ClassWeight) -> Tensor:
        weight = super().class_weights(class_weight)
        return weight / (weight @ torch.tensor(self.prior)).clamp(min=1e-30)


class MultiLabel(Task):
    """Any of several labels: `y` is `[n, c]` zeros and ones. A class weight is that of a one."""

    kind = 'MultiLabel'
    metric = 'f1_micro'

    def encode(self, labels: Labels) -> Tensor:
        return _whole_numbers(self._columns(labels), labels.nodes, 1).to(torch.int8)

    def loss(
        self, logits: Tensor, y: Tensor, smoothing: float = 0.0, weight: Tensor | None = None
    ) -> Tensor:
        target = y.to(logits.dtype) * (1 - smoothing) + smoothing / 2
        factor = (y >= 0).to(logits.dtype)
        factor = factor if weight is None else torch.where(y == 1, weight, factor)
        return F.binary_cross_entropy_with_logits(logits, target, factor, reduction='none').sum(1)

    def targets(self, y: Tensor) -> Tensor:
        return y.float().masked_fill_(y < 0, torch.nan)

    def outputs(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs.clamp(1e-30, 1 - 1e-7).logit()

    def predict(self, logits: Tensor) -> Tensor:
        return (logits > 0).long()

    def _input_values(self, targets: Tensor) -> Tensor:
        return 2 * targets - 1

    def class_weights(self, class_weight: ClassWeight) -> Tensor:
        weight = super().class_weights(class_weight)
        return weight if isinstance(class_weight, Mapping) else (weight - 1).clamp(min=1e-3)


@dataclass(frozen=True)
class Regression(Task):
    """Real values: `y` is `[n, t]` and standardised, and so are the logits."""

    mean: tuple[float, ...] = ()
    spread: tuple[float, ...] = ()
    is_vector: bool = True  # Whether the user's `y` is `[N]`,
    is_double: bool = False  # and whether float32 would lose its digits.
    loss_name: str = 'squared_error'

    unknown = math.nan
    kind = 'Regression'

    @property
    def metric(self) -> str:
        return LOSSES[self.loss_name].metric

    def to_dict(self) -> Stored:
        units = {'mean': self.mean, 'spread': self.spread}
        form = {'is_vector': self.is_vector, 'is_double': self.is_double}
        return super().to_dict() | units | form | {'loss': self.loss_name}

    def with_prior(self, y: Tensor, weight: Tensor | None = None) -> Task:
        if LOSSES[self.loss_name].is_robust:
            y = y.clamp(-MAX_INPUT, MAX_INPUT)
        return super().with_prior(y, weight)

    def values(self, labels: Labels) -> Tensor:
        """`[n, t]` in the user's units."""
        values = self._columns(labels).double()
        if (bad := values.isinf().any(1)).any():
            node = int(labels.nodes[bad][0])
            raise ValueError(f"'y' is infinite for node {node}. Use NaN where it is unknown")
        return values

    def encode(self, labels: Labels) -> Tensor:
        values = self.values(labels)
        return ((values - values.new_tensor(self.mean)) / values.new_tensor(self.spread)).float()

    def loss(
        self, logits: Tensor, y: Tensor, smoothing: float = 0.0, weight: Tensor | None = None
    ) -> Tensor:
        errors = LOSSES[self.loss_name].function(logits, y.nan_to_num(0), reduction='none')
        return (errors * ~y.isnan()).mean(1)

    def targets(self, y: Tensor) -> Tensor:
        return y

    def outputs(self, logits: Tensor) -> Tensor:
        return logits

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs

    def in_units(self, logits: Tensor) -> Tensor:
        return self.decode(self.outputs(logits.double()))

    def decode(self, y: Tensor) -> Tensor:
        """Undoes `encode`, in float64."""
        values = y.double()
        return values * values.new_tensor(self.spread) + values.new_tensor(self.mean)

    def predict(self, logits: Tensor) -> Tensor:
        values = self.in_units(logits).to(torch.double if self.is_double else torch.float)
        return values[:, 0] if self.is_vector else values

    def is_known(self, y: Tensor) -> Tensor:
        return ~y.isnan().all(1)

    def _input_values(self, targets: Tensor) -> Tensor:
        return (targets.clamp(-MAX_INPUT, MAX_INPUT) * 2**10).round() / 2**10

    def disagreement(self, logits: Tensor, temperature: float, bias: Tensor | float = 0) -> Tensor:
        return super().disagreement(logits, 1.0)


class Counts(Regression):
    """Values of at least 0 under the Poisson loss. A logit is the log of a rate over the mean."""

    def encode(self, labels: Labels) -> Tensor:
        if (bad := (self.values(labels) < 0).any(1)).any():
            node = int(labels.nodes[bad][0])
            raise ValueError(
                f"loss='poisson' needs a 'y' of at least 0, but that of node {node} is negative"
            )
        return super().encode(labels)

    def loss(
        self, logits: Tensor, y: Tensor, smoothing: float = 0.0, weight: Tensor | None = None
    ) -> Tensor:
        rates = (1 + self._times_variation(y.nan_to_num(0), 1)).clamp(min=0)
        errors = LOSSES[self.loss_name].function(
            logits.clamp(max=MAX_LOG_RATE), rates, reduction='none'
        )
        return (errors * ~y.isnan()).mean(1)

    def outputs(self, logits: Tensor) -> Tensor:
        return self._times_variation(logits.clamp(-MAX_LOG_RATE, MAX_LOG_RATE).exp() - 1, -1)

    def logits(self, outputs: Tensor) -> Tensor:
        return (1 + self._times_variation(outputs, 1)).clamp(min=math.exp(-MAX_LOG_RATE)).log()

    def decode(self, y: Tensor) -> Tensor:
        return super().decode(y).clamp(min=0)

    def _times_variation(self, values: Tensor, power: int) -> Tensor:
        """Column by column, as a CUDA graph cannot copy the factors from the host."""
        columns = zip(values.unbind(-1), self.spread, self.mean, strict=True)
        return torch.stack(
            [column * (spread / mean) ** power for column, spread, mean in columns], -1
        )


def task_from_dict(saved: Stored) -> Task:
    common = saved['out_channels'], saved['names'], saved['prior']
    if saved['kind'] == Regression.kind:
        units = saved['mean'], saved['spread']
        loss = saved.get('loss', 'squared_error')  # Format 2 has no other.
        kind = Counts if loss == 'poisson' else Regression
        return kind(*common, *units, saved['is_vector'], saved['is_double'], loss)
    return {Classes.kind: Classes, MultiLabel.kind: MultiLabel}[saved['kind']](*common)


def classification(parts: Sequence[Labels]) -> Task:
    """The task of the training labels and the validation labels."""
    if (width := _width(parts[0])) > 1:
        task: Task = MultiLabel(width, parts[0].columns)
    elif (names := joint_classes(parts)) is not None:
        task = Classes(len(names), names)
    else:
        largest = torch.cat([*map(Classes(0).encode, parts), torch.ones(1, dtype=torch.long)]).max()
        task = Classes(int(largest) + 1)
    what = f"A net for {task.out_channels:,} classes, the largest value of 'y' plus one,"
    cure = "Number the classes from 0 without gaps, or use 'Node2GridsRegressor' for a quantity."
    check_memory(what, 2**13 * task.out_channels, CPU, cure)
    y = torch.cat([task.encode(part) for part in parts])
    _check_classes(y[task.is_known(y)])
    return task


def _check_classes(y: Tensor) -> None:
    distinct = y[y >= 0].unique() if y.dim() == 1 else [v for v in (0, 1) if (y == v).any()]
    if len(distinct) == 1:
        raise ValueError(
            "Only one class has labels in 'y'. A negative value means unknown, so turn labels of "
            "-1 and +1 into 0 and 1 with '(y > 0).long()'"
        )
    if y.dim() == 2 and len(y) > 1 and ((y == 1).sum(1) == 1).all():
        warnings.warn(
            "Each row of 'y' has exactly one 1, but several columns are learned as independent "
            "labels. If they are one-hot classes, pass 'y.argmax(1)'",
            stacklevel=2,
        )
    elif len(distinct) > min(MANY_CLASSES, max(len(y) / 5, 20)):
        warnings.warn(
            f"'y' has {len(distinct)} classes among {len(y)} labels. If it is a count or another "
            "quantity, use 'Node2GridsRegressor'",
            stacklevel=2,
        )


def regression(parts: Sequence[Labels], loss: str = 'squared_error') -> Task:
    """The units are those of the training labels, which come first."""
    train = parts[0]
    if train.classes is not None:
        raise ValueError(
            f"'y' holds classes, {list(train.classes[:3])}: use 'Node2GridsClassifier'"
        )
    task = Regression(_width(train), train.columns)
    values = task.values(train)
    mean = values.nanmean(0)
    if len(values) and 0 < mean.isnan().sum() < len(mean):
        column = int(mean.isnan().nonzero()[0])
        raise ValueError(f"Column {column} of 'y' is NaN for every training node")
    spread = (values - mean).square().nanmean(0).sqrt()
    if LOSSES[loss].is_robust and len(values) > 0:  # A few wild values must not set the units.
        mean = values.nanmedian(0).values
        distances = (values - mean).abs()
        spread = distances.where(distances > 0, torch.nan).nanmedian(0).values.nan_to_num(0)
    spread = torch.where(spread > 1e-14 * mean.abs(), spread, 1e-9 * mean.abs() + 1e-30)
    is_double = train.values.dtype == torch.double or bool((mean.abs() > 1e4 * spread).any())
    units = tuple(mean.tolist()), tuple(spread.tolist())
    kind = Counts if loss == 'poisson' else Regression
    if kind is Counts and (mean <= 0).any():
        raise ValueError("loss='poisson' needs a 'y' of at least 0, and not all zeros")
    return kind(len(mean), train.columns, (), *units, train.values.dim() == 1, is_double, loss)


def any_task(parts: Sequence[Labels]) -> Task:
    """A regression if the training labels are floats, and not all 0 or 1. Else a classification."""
    values = parts[0].values
    if values.is_floating_point():
        known = values[~values.isnan()]
        if not torch.isin(known, known.new_tensor([UNKNOWN, 0, 1])).all():
            return regression(parts)
    return classification(parts)


TASK_FINDERS = {'auto': any_task, 'classification': classification, 'regression': regression}


def _width(labels: Labels) -> int:
    return labels.values.shape[1:].numel()


def _by_value(values: Tensor, names: Sequence[Name]) -> Tensor:
    """Positions among classes that are numbers. Another negative number is unknown."""
    distinct, at = values.nan_to_num(-math.inf, neginf=-math.inf).unique(return_inverse=True)
    position = {name: i for i, name in enumerate(names)}
    found = [
        position.get(value, UNKNOWN if value < 0 else len(names)) for value in distinct.tolist()
    ]
    return torch.tensor(found, dtype=torch.long)[at]


def _whole_numbers(y: Tensor, nodes: Tensor, largest: float) -> Tensor:
    y = y.masked_fill(y.isnan(), UNKNOWN) if y.is_floating_point() else y.long()
    if (bad := (y != y.long()) | (y > largest)).any():
        raise ValueError(
            "'y' must hold class ids, or columns of 0 and 1, with NaN or -1 where unknown "
            f'(got {y[bad][0].item()} for node {int(nodes[bad.nonzero()[0, 0]])}). '
            "For a quantity, use 'Node2GridsRegressor'"
        )
    return y.long().clamp(min=UNKNOWN)
