"""What every kind of task has: its labels, its loss and its answer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..typing import ClassWeight, Name

UNKNOWN = -1


class Labels(NamedTuple):
    nodes: Tensor  # [n]
    values: Tensor  # [n] or [n, c], in the user's number type, or else positions in `classes`.
    classes: tuple[Name, ...] | None = None
    columns: tuple[Name, ...] | None = None  # The names of the `c` columns.

    def renumbered(self, classes: Sequence[Name]) -> Tensor:
        """Positions in other `classes`. A name that is not among them gets `len(classes)`."""
        assert self.classes is not None
        position = {name: i for i, name in enumerate(classes)}
        lookup = [position.get(name, len(classes)) for name in self.classes]
        return torch.tensor([*lookup, UNKNOWN], device=self.values.device)[self.values]


def plain_names(names: Any) -> tuple[Name, ...]:
    """As the types of Python itself, which a file can hold without code."""
    items = (name.item() if isinstance(name, np.generic) else name for name in names)
    return tuple(item if type(item) in (str, int, float, bool) else str(item) for item in items)


def joint_classes(parts: Sequence[Labels]) -> tuple[Name, ...] | None:
    lists = [part.classes for part in parts if part.classes is not None]
    if len(set(lists)) <= 1:
        return lists[0] if lists else None
    return tuple(sorted({name for names in lists for name in names}, key=str))


@dataclass(frozen=True)
class Task(ABC):
    """`y` is what `encode` returns. Losses are one number a node, so that parts add up."""

    out_channels: int
    names: tuple[Name, ...] | None = None  # Of the outputs.
    prior: tuple[float, ...] = ()  # The mean of each output over the training labels.

    unknown: ClassVar[float] = UNKNOWN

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

    def decode(self, outputs: Tensor) -> Tensor:
        """`outputs` or `targets` in the user's units."""
        return outputs.double()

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
        values = labels.values.reshape(len(labels.values), num_columns(labels))
        names = labels.columns
        if labels.classes is not None or values.size(1) != self.out_channels:
            found = 'names' if labels.classes is not None else f'{values.size(1)}'
            raise ValueError(f"'y' must have {self.out_channels} columns of numbers (got {found})")
        if names is None or self.names is None or set(names) != set(self.names):
            return values
        return values[:, [names.index(name) for name in self.names]]


def num_columns(labels: Labels) -> int:
    return labels.values.shape[1:].numel()
