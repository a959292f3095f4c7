"""What is predicted: the labels, the loss and the answer of each kind of task."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .data.labels import UNKNOWN, Labels, joint_classes
from .devices import CPU
from .memory import check_memory
from .typing import ClassWeight, Name, Stored

MANY_CLASSES = 100


@dataclass(frozen=True)
class Task(ABC):
    """`y` is what `encode` returns. Losses are one number a node, so that parts add up."""

    out_channels: int
    names: tuple[Name, ...] | None = None  # Of the outputs.
    prior: tuple[float, ...] = ()  # The mean of each output over the training labels.

    unknown: ClassVar[float] = UNKNOWN
    metric: ClassVar[str]
    kind: ClassVar[str]  # Its name in a file.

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

    def with_prior(self, y: Tensor) -> 'Task':
        sums = sum(
            torch.stack([t.nansum(0), (~t.isnan()).sum(0)])
            for t in map(self.targets, y.split(max(2**22 // self.out_channels, 1)))
        )
        total, count = torch.as_tensor(sums)
        return replace(self, prior=tuple((total / count.clamp(min=1)).tolist()))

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

    unknown = math.nan
    kind = 'Regression'
    metric = 'r2'

    def to_dict(self) -> Stored:
        units = {'mean': self.mean, 'spread': self.spread}
        return (
            super().to_dict() | units | {'is_vector': self.is_vector, 'is_double': self.is_double}
        )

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
        return ((logits - y.nan_to_num(0)) * ~y.isnan()).square().mean(1)

    def targets(self, y: Tensor) -> Tensor:
        return y

    def outputs(self, logits: Tensor) -> Tensor:
        return logits

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs

    def in_units(self, logits: Tensor) -> Tensor:
        values = logits.double()
        return values * values.new_tensor(self.spread) + values.new_tensor(self.mean)

    def predict(self, logits: Tensor) -> Tensor:
        values = self.in_units(logits).to(torch.double if self.is_double else torch.float)
        return values[:, 0] if self.is_vector else values

    def is_known(self, y: Tensor) -> Tensor:
        return ~y.isnan().all(1)

    def _input_values(self, targets: Tensor) -> Tensor:
        return (targets.clamp(-8, 8) * 2**10).round() / 2**10

    def disagreement(self, logits: Tensor, temperature: float, bias: Tensor | float = 0) -> Tensor:
        return super().disagreement(logits, 1.0)


def task_from_dict(saved: Stored) -> Task:
    common = saved['out_channels'], saved['names'], saved['prior']
    if saved['kind'] == Regression.kind:
        units = saved['mean'], saved['spread']
        return Regression(*common, *units, saved['is_vector'], saved['is_double'])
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


def regression(parts: Sequence[Labels]) -> Task:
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
    spread = torch.where(spread > 1e-14 * mean.abs(), spread, 1e-9 * mean.abs() + 1e-30)
    is_double = train.values.dtype == torch.double or bool((mean.abs() > 1e4 * spread).any())
    units = tuple(mean.tolist()), tuple(spread.tolist())
    return Regression(len(mean), train.columns, (), *units, train.values.dim() == 1, is_double)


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


def _whole_numbers(y: Tensor, nodes: Tensor, largest: float) -> Tensor:
    y = y.masked_fill(y.isnan(), UNKNOWN) if y.is_floating_point() else y.long()
    if (bad := (y != y.long()) | (y > largest)).any():
        raise ValueError(
            "'y' must hold class ids, or columns of 0 and 1, with NaN or -1 where unknown "
            f'(got {y[bad][0].item()} for node {int(nodes[bad.nonzero()[0, 0]])}). '
            "For a quantity, use 'Node2GridsRegressor'"
        )
    return y.long().clamp(min=UNKNOWN)
