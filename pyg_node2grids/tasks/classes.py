"""The tasks whose labels are classes, with either one class for each node or any number."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import CPU, check_memory
from ..files import stored_as
from ..typing import ClassWeight, Name
from .base import UNKNOWN, Labels, Task, joint_classes, num_columns

MANY_CLASSES = 100


@stored_as('classes')
class Classes(Task):
    """Multi-class classification, in which `y` holds one class id for each node."""

    metric = 'accuracy'

    def encode(self, labels: Labels) -> Tensor:
        """Returns class ids `[n]`. A class that the task lacks gets `out_channels` or more."""
        if labels.classes is not None:
            return labels.renumbered(self.names or range(self.out_channels))
        if num_columns(labels) != 1:
            raise ValueError(f"'y' must be one column of classes (got {num_columns(labels)})")
        if self.names is not None and all(type(name) in (int, float) for name in self.names):
            return _by_value(labels.values.reshape(-1), self.names)
        return _whole_numbers(labels.values.reshape(-1), labels, math.inf)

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
        """Returns the class weights, scaled so that their mean over the training labels is one."""
        weight = super().class_weights(class_weight)
        return weight / (weight @ torch.tensor(self.prior)).clamp(min=1e-30)


@stored_as('one_hot')
class OneHot(Classes):
    """Multi-class classification whose labels and predictions are one-hot rows for the user."""

    def encode(self, labels: Labels) -> Tensor:
        rows = _whole_numbers(self._columns(labels), labels, 1)
        count = (rows == 1).sum(1)
        if (bad := (count != 1) & (rows >= 0).any(1)).any():
            raise ValueError(
                f"Each row of 'y' had one 1 in training, but {labels.name_of(labels.nodes[bad])} "
                f'has {int(count[bad][0])}. Use -1 or NaN in all columns of an unknown label'
            )
        return rows.argmax(1).masked_fill(count == 0, UNKNOWN)

    def predict(self, logits: Tensor) -> Tensor:
        return F.one_hot(logits.argmax(1), self.out_channels)


@stored_as('multi_label')
class MultiLabel(Task):
    """Multi-label classification, in which `y` is `[n, c]`, with 1, 0, or -1 for unknown.

    A class weight applies to the ones of its column.
    """

    metric = 'f1_micro'

    def encode(self, labels: Labels) -> Tensor:
        return _whole_numbers(self._columns(labels), labels, 1).to(torch.int8)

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
        """Maps the labels to -1 and +1, so that an unknown label can be 0."""
        return 2 * targets - 1

    def class_weights(self, class_weight: ClassWeight) -> Tensor:
        """Returns the weight of a 1 in each column. 'balanced' is the ratio of zeros to ones."""
        weight = super().class_weights(class_weight)
        return weight if isinstance(class_weight, Mapping) else (weight - 1).clamp(min=1e-3)


def classification(parts: Sequence[Labels]) -> Task:
    """Returns the kind of classification that `parts`, the training and validation labels, show."""
    if (width := num_columns(parts[0])) > 1:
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
    y = y[task.is_known(y)]
    if y.dim() == 2 and len(y) > 1 and ((y == 1).sum(1) == 1).all() and (y >= 0).all():
        task, y = OneHot(width, parts[0].columns), y.argmax(1)
    _check_classes(task, y)
    if task.names is None:
        check_negatives(torch.cat([part.values.reshape(-1) for part in parts]))
    return task


def check_negatives(y: Tensor) -> None:
    """Raises if `y` has several negative integers, which then cannot all mean unknown."""
    if len(negatives := y[y < 0].unique()) > 1:
        raise ValueError(
            f"'y' has the negative integers {negatives[:5].long().tolist()}, and a negative class "
            "means unknown. Pass quantities as floats, and classes as a 'category' or from 0"
        )


def _check_classes(task: Task, y: Tensor) -> None:
    """Raises if the known labels `y` have only one class, or look like a quantity."""
    distinct = y[y >= 0].unique() if y.dim() == 1 else [v for v in (0, 1) if (y == v).any()]
    if len(distinct) == 1:
        raise ValueError(
            "Only one class has labels in 'y'. A negative value means unknown, so turn labels of "
            "-1 and +1 into 0 and 1 with '(y > 0).long()'"
        )
    are_ids = type(task) is Classes and task.names is None
    has_gaps = are_ids and task.out_channels > 2 * len(distinct)
    if has_gaps and len(distinct) > min(MANY_CLASSES, max(len(y) / 5, 20)):
        raise ValueError(
            f"'y' has {len(distinct)} scattered values among {len(y)} labels. For a quantity, use "
            "'Node2GridsRegressor'. Number classes from 0 without gaps, or pass a 'category'"
        )


def _by_value(values: Tensor, names: Sequence[Name]) -> Tensor:
    """Returns the position of each of `values` among class `names` that are numbers.

    Any other value is unknown if it is negative or NaN, and else gets `len(names)`.
    """
    distinct, at = values.nan_to_num(-math.inf, neginf=-math.inf).unique(return_inverse=True)
    position = {name: i for i, name in enumerate(names)}
    ids = [position.get(value, UNKNOWN if value < 0 else len(names)) for value in distinct.tolist()]
    return torch.tensor(ids, dtype=torch.long)[at]


def _whole_numbers(y: Tensor, labels: Labels, largest: float) -> Tensor:
    """Checks that `y` holds integers up to `largest`, and returns them as int64.

    NaN and negative numbers become `UNKNOWN`. `labels` is for the error.
    """
    y = y.masked_fill(y.isnan(), UNKNOWN) if y.is_floating_point() else y.long()
    if (bad := (y != y.long()) | (y > largest)).any():
        raise ValueError(
            "'y' must hold class ids, or columns of 0 and 1, with NaN or -1 where unknown "
            f'(got {y[bad][0].item()} for {labels.name_of(labels.nodes[bad.nonzero()[:, 0]])}). '
            "For a quantity, use 'Node2GridsRegressor'"
        )
    return y.long().clamp(min=UNKNOWN)
