"""The labels as the user gave them, and the `Task` that says how a net learns from them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..typing import ClassWeight, Name

UNKNOWN = -1


def first_node(nodes: Tensor) -> str:
    return f'node {int(nodes[0])}'


class Labels(NamedTuple):
    """The labels of some nodes, before a task has encoded them.

    Attributes:
        nodes: The `[n]` nodes.
        values: Their labels, `[n]` or `[n, c]`. These are positions in `classes` if there are any,
            and else numbers in the user's own type.
        classes: The names of the classes, if the labels are names.
        columns: The names of the `c` columns, if they have any.
        name_of: Returns what an error calls the first of some nodes.
    """

    nodes: Tensor
    values: Tensor
    classes: tuple[Name, ...] | None = None
    columns: tuple[Name, ...] | None = None
    name_of: Callable[[Tensor], str] = first_node

    def renumbered(self, classes: Sequence[Name]) -> Tensor:
        """Returns each label's position in other `classes`, or `len(classes)` if it is absent.

        Labels without names of their own are all unknown.
        """
        if self.classes is None:
            return torch.full((len(self.nodes),), UNKNOWN)
        position = {name: i for i, name in enumerate(classes)}
        lookup = [position.get(name, len(classes)) for name in self.classes]
        return torch.tensor([*lookup, UNKNOWN], device=self.values.device)[self.values]


def plain_names(names: Any) -> tuple[Name, ...]:
    """Returns `names` in Python's own types, which a file can hold without code."""
    items = (name.item() if isinstance(name, np.generic) else name for name in names)
    return tuple(item if type(item) in (str, int, float, bool) else str(item) for item in items)


def joint_classes(parts: Sequence[Labels]) -> tuple[Name, ...] | None:
    """Returns the class names of all `parts`, or `None` if no part has any.

    Their order is kept if the parts agree. Otherwise the union is sorted.
    """
    lists = [part.classes for part in parts if part.classes is not None]
    if len(set(lists)) <= 1:
        return lists[0] if lists else None
    return tuple(sorted({name for names in lists for name in names}, key=str))


@dataclass(frozen=True)
class Task(ABC):
    """A kind of prediction, which fixes the form of the labels, the loss and the outputs.

    In all methods, `y` is what `encode` returns. A loss is one number for each node, so that the
    losses of the parts of a batch add up.

    Attributes:
        out_channels: The number of outputs.
        names: The name of each output, if they have names.
        prior: The mean of each output's target over the training labels.
        unknown: The value that stands in `y` for an unknown label.
    """

    out_channels: int
    names: tuple[Name, ...] | None = None
    prior: tuple[float, ...] = ()

    unknown: ClassVar[float] = UNKNOWN

    @property
    @abstractmethod
    def metric(self) -> str:
        """The metric that `metric='auto'` means."""

    @abstractmethod
    def encode(self, labels: Labels) -> Tensor:
        """Checks the user's `labels`, and returns them as `y`."""

    @abstractmethod
    def loss(
        self, logits: Tensor, y: Tensor, smoothing: float = 0.0, weight: Tensor | None = None
    ) -> Tensor:
        """Returns the loss `[n]` of each node, which is 0 for an unknown label.

        `smoothing` is the amount of label smoothing, and `weight` has a class weight for each
        output.
        """

    @abstractmethod
    def targets(self, y: Tensor) -> Tensor:
        """Returns the perfect `outputs`, `[n, out_channels]`, with NaN where they are unknown."""

    @abstractmethod
    def outputs(self, logits: Tensor) -> Tensor:
        """Maps `logits` to probabilities, or to standardised values."""

    @abstractmethod
    def logits(self, outputs: Tensor) -> Tensor:
        """Maps `outputs` back to logits."""

    @abstractmethod
    def predict(self, logits: Tensor) -> Tensor:
        """Returns the predictions, in the shape of the user's labels."""

    def decode(self, outputs: Tensor) -> Tensor:
        """Converts `outputs` or `targets` to the user's units, as float64."""
        return outputs.double()

    def is_known(self, y: Tensor) -> Tensor:
        """Returns a mask `[n]` of the nodes that have at least one known label."""
        return y >= 0 if y.dim() == 1 else (y >= 0).any(1)

    def as_input(self, y: Tensor) -> Tensor:
        """Returns labels as input for a net, with shape `[n, out_channels + 1]`.

        The last column says whether the label is known. Values are multiples of a power of two, so
        that their sums are exact.
        """
        values = self._input_values(self.targets(y)).nan_to_num_(0)
        return torch.cat([values, self.is_known(y)[:, None]], dim=1)

    def typical_input(self) -> Tensor:
        """Returns the prior `[out_channels]` in the form of `as_input`, without the last column."""
        return self._input_values(torch.tensor(self.prior))

    def _input_values(self, targets: Tensor) -> Tensor:
        """Maps `targets` to the values that a net reads."""
        return targets

    def positive(self, first: int = 0, second: int = 1) -> int:
        """Returns which of two classes a metric such as the average precision is of.

        That is 1 or `True`, or else the second. The order of two strings means nothing, so there
        it is the rarer one.
        """
        name = first if self.names is None else self.names[first]
        is_rarer = len(self.prior) > second and self.prior[first] < self.prior[second]
        return first if (is_rarer if isinstance(name, str) else name == 1) else second

    def with_prior(self, y: Tensor, weight: Tensor | None = None) -> 'Task':
        """Returns the task with the weighted mean of the targets of `y` as its `prior`."""
        weight = torch.ones(len(y)) if weight is None else weight
        size = max(2**22 // self.out_channels, 1)
        total, count = torch.zeros(2, self.out_channels)
        for part, part_weight in zip(y.split(size), weight[:, None].split(size), strict=True):
            targets = self.targets(part)
            total += (targets * part_weight).nansum(0)
            count += (~targets.isnan() * part_weight).sum(0)
        return replace(self, prior=tuple(torch.where(count > 0, total / count, 0).tolist()))

    def class_weights(self, class_weight: ClassWeight) -> Tensor:
        """Returns a weight for each output, `[out_channels]`.

        `class_weight` is 'balanced', which means the inverse of the prior, or a mapping from the
        names or ids of classes.
        """
        if not isinstance(class_weight, Mapping):
            prior = torch.tensor(self.prior)
            return torch.where(prior > 0, 1 / prior, 0)
        names = list(range(self.out_channels) if self.names is None else self.names)
        if strange := [name for name in class_weight if name not in names]:
            raise ValueError(f"'class_weight' names {strange}, but the classes are {names}")
        return torch.tensor([float(class_weight.get(name, 1)) for name in names])

    def disagreement(self, logits: Tensor, temperature: float, bias: Tensor | float = 0) -> Tensor:
        """Returns the consistency loss `[n]` of `logits` of shape `[views, n, c]`.

        It is the squared distance of each view's outputs from their mean, which is shifted by
        `bias` and sharpened by `temperature`. This is the consistency regularisation of GRAND (Feng
        et al., "Graph Random Neural Networks for Semi-Supervised Learning on Graphs", 2020).
        """
        predicted = self.outputs(logits)
        target = self.outputs((self.logits(predicted.detach().mean(0)) + bias) / temperature)
        return (predicted - target).square().sum(2).mean(0)

    def _columns(self, labels: Labels) -> Tensor:
        """Returns the values as `[n, out_channels]`, matched by name if the names agree."""
        values = labels.values.reshape(len(labels.values), num_columns(labels))
        names = labels.columns
        if labels.classes is not None or values.size(1) != self.out_channels:
            given = 'names' if labels.classes is not None else f'{values.size(1)}'
            raise ValueError(f"'y' must have {self.out_channels} columns of numbers (got {given})")
        if names is None or self.names is None or set(names) != set(self.names):
            return values
        return values[:, [names.index(name) for name in self.names]]


def num_columns(labels: Labels) -> int:
    """Returns the number of columns of the labels, which is 1 for a vector."""
    return labels.values.shape[1:].numel()
