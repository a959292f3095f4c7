"""The tasks whose labels are quantities, and their losses."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..files import stored_as
from .base import UNKNOWN, Labels, Task, num_columns
from .classes import classification

MAX_INPUT = 8  # A label as input is clipped at this many spreads.
MAX_LOG_RATE = 15


class Loss(NamedTuple):
    """A loss function, the `metric` that it optimises, and whether it is robust to outliers."""

    function: Callable[..., Tensor]
    metric: str
    is_robust: bool


LOSSES = {
    'squared_error': Loss(F.mse_loss, 'r2', False),
    'absolute_error': Loss(F.l1_loss, 'neg_mean_absolute_error', True),
    'huber': Loss(F.huber_loss, 'neg_mean_absolute_error', True),
    'poisson': Loss(F.poisson_nll_loss, 'neg_mean_poisson_deviance', False),
}


@stored_as('regression')
@dataclass(frozen=True)
class Regression(Task):
    """Regression, in which `y` and the logits are `[n, t]` and standardised.

    Attributes:
        mean: The centre of each target. Under a robust loss, it is the median.
        spread: The unit of each target: its standard deviation, or under a robust loss the median
            of its absolute deviations that are not zero.
        is_vector: Whether the user's `y` has shape `[N]`.
        is_double: Whether predictions are float64, because `y` is or float32 would lose digits.
        loss_name: The key of the loss in `LOSSES`.
    """

    mean: tuple[float, ...] = ()
    spread: tuple[float, ...] = ()
    is_vector: bool = True
    is_double: bool = False
    loss_name: str = 'squared_error'

    unknown = math.nan

    @property
    def metric(self) -> str:
        return LOSSES[self.loss_name].metric

    def with_prior(self, y: Tensor, weight: Tensor | None = None) -> Task:
        """Returns the task with its `prior`. Under a robust loss, outliers are clipped first."""
        if LOSSES[self.loss_name].is_robust:
            y = y.clamp(-MAX_INPUT, MAX_INPUT)
        return super().with_prior(y, weight)

    def values(self, labels: Labels) -> Tensor:
        """Checks the labels, and returns them as float64 `[n, t]` in the user's units."""
        values = self._columns(labels).double()
        if (bad := values.isinf().any(1)).any():
            node = labels.name_of(labels.nodes[bad])
            raise ValueError(f"'y' is infinite for {node}. Use NaN where it is unknown")
        return values

    def encode(self, labels: Labels) -> Tensor:
        values = self.values(labels)
        return ((values - values.new_tensor(self.mean)) / values.new_tensor(self.spread)).float()

    def loss(
        self, logits: Tensor, y: Tensor, smoothing: float = 0.0, weight: Tensor | None = None
    ) -> Tensor:
        return (self._errors(logits, y.nan_to_num(0)) * ~y.isnan()).mean(1)

    def _errors(self, logits: Tensor, y: Tensor) -> Tensor:
        """Returns the loss `[n, t]` of each value. `y` has no NaN."""
        return LOSSES[self.loss_name].function(logits, y, reduction='none')

    def targets(self, y: Tensor) -> Tensor:
        return y

    def outputs(self, logits: Tensor) -> Tensor:
        return logits

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs

    def in_units(self, logits: Tensor) -> Tensor:
        """Returns the predictions as float64 `[n, t]` in the user's units."""
        return self.decode(self.outputs(logits.double()))

    def decode(self, outputs: Tensor) -> Tensor:
        """Undoes `encode`, in float64."""
        values = outputs.double()
        return values * values.new_tensor(self.spread) + values.new_tensor(self.mean)

    def predict(self, logits: Tensor) -> Tensor:
        values = self.in_units(logits).to(torch.double if self.is_double else torch.float)
        return values[:, 0] if self.is_vector else values

    def is_known(self, y: Tensor) -> Tensor:
        return ~y.isnan().all(1)

    def _input_values(self, targets: Tensor) -> Tensor:
        """Clips the values, and rounds them to multiples of `2**-10`."""
        return (targets.clamp(-MAX_INPUT, MAX_INPUT) * 2**10).round() / 2**10

    def disagreement(self, logits: Tensor, temperature: float, bias: Tensor | float = 0) -> Tensor:
        """Returns the variance among the views. The mean of a quantity is not sharpened."""
        return super().disagreement(logits, 1.0)


@stored_as('counts')
class Counts(Regression):
    """Poisson regression, for values of at least 0. A logit is the log of a rate over the mean."""

    def encode(self, labels: Labels) -> Tensor:
        if (bad := (self.values(labels) < 0).any(1)).any():
            node = labels.name_of(labels.nodes[bad])
            raise ValueError(
                f"loss='poisson' needs a 'y' of at least 0, but that of {node} is negative"
            )
        return super().encode(labels)

    def _errors(self, logits: Tensor, y: Tensor) -> Tensor:
        rates = (1 + self._times_variation(y, 1)).clamp(min=0)
        return super()._errors(logits.clamp(max=MAX_LOG_RATE), rates)

    def outputs(self, logits: Tensor) -> Tensor:
        return self._times_variation(logits.clamp(-MAX_LOG_RATE, MAX_LOG_RATE).exp() - 1, -1)

    def logits(self, outputs: Tensor) -> Tensor:
        return (1 + self._times_variation(outputs, 1)).clamp(min=math.exp(-MAX_LOG_RATE)).log()

    def decode(self, outputs: Tensor) -> Tensor:
        return super().decode(outputs).clamp(min=0)

    def _times_variation(self, values: Tensor, power: int) -> Tensor:
        """Multiplies each column by its coefficient of variation, `spread / mean`, to a `power`.

        It goes column by column, because a CUDA graph cannot copy the factors from the host.
        """
        columns = zip(values.unbind(-1), self.spread, self.mean, strict=True)
        products = [column * (spread / mean) ** power for column, spread, mean in columns]
        return torch.stack(products, -1)


def regression(parts: Sequence[Labels], loss: str = 'squared_error') -> Task:
    """Returns the regression task for `loss`, in the units of `parts[0]`, the training labels."""
    train = parts[0]
    if train.classes is not None:
        examples = list(train.classes[:3])
        raise ValueError(f"'y' holds classes, {examples}: use 'Node2GridsClassifier'")
    task = Regression(num_columns(train), train.columns)
    values = task.values(train)
    mean = values.nanmean(0)
    if len(values) and 0 < mean.isnan().sum() < len(mean):
        column = int(mean.isnan().nonzero()[0])
        raise ValueError(f"Column {column} of 'y' is NaN for every training node")
    spread = (values - mean).square().nanmean(0).sqrt()
    if LOSSES[loss].is_robust and len(values) > 0:  # A few outliers must not set the units.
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
    """Returns the task that the labels suggest.

    It is a regression if the training labels are floats other than just 0, 1 and `UNKNOWN`, and
    else a classification.
    """
    values = parts[0].values
    if values.is_floating_point():
        known = values[~values.isnan()]
        if not torch.isin(known, known.new_tensor([UNKNOWN, 0, 1])).all():
            return regression(parts)
    return classification(parts)


TASK_FINDERS = {'auto': any_task, 'classification': classification, 'regression': regression}
