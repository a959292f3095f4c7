"""Lets validation choose among a fit's nets and linear members, and weigh those that it keeps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from ..encoding import GridEncoder
from ..nn.linear import Coefficients, LinearMember
from ..nn.wrappers import Ensemble
from ..tasks import Regression
from ..training.calibration import MIN_VALIDATED, calibration, is_calibrated
from ..training.linear import weighted_sum
from ..training.stacking import Objective
from ..training.step import Examples
from .settings import Settings

LINEAR = 'linear'  # The name of the stacked ridge regressions. A net's name is its number.
MIN_JUDGED = 20  # Fewer validation labels cannot tell members apart.
MIN_LABELS = 250  # With fewer training labels, none can be held out.

Weights = dict[Any, float]  # The weight of each member's logits, by its name.


class Mix(NamedTuple):
    """How a model's members make one prediction.

    Attributes:
        coefficients: The weighted sum of the linear members. It is empty if none was kept.
    """

    weights: Weights
    coefficients: Coefficients

    @classmethod
    def of(cls, weights: Weights, linear: dict[str, Coefficients]) -> 'Mix':
        terms = [(weights.get(name, 0.0), member) for name, member in linear.items()]
        return cls(weights, weighted_sum(terms))

    def ranking(self, num_nets: int) -> list[int]:
        """Returns the numbers of the kept nets, the heaviest first. One net always stays."""
        first, *others = sorted(range(num_nets), key=lambda i: -self.weights.get(i, 0.0))
        return [first, *(i for i in others if self.weights.get(i, 0.0) > 0)]

    def module(self, nets: Sequence[Module], encoder: GridEncoder) -> Module:
        """Returns the one module that gives the logits. A net that is alone is that module."""
        assert encoder.task is not None
        kept = self.ranking(len(nets))
        if len(kept) == 1 and not self.coefficients:
            return nets[kept[0]]
        linear = LinearMember(encoder.channels, self.coefficients) if self.coefficients else None
        weights = [self.weights.get(i, 0.0) for i in kept]
        return Ensemble([nets[i] for i in kept], weights, linear, encoder.task)


def judged_weights(
    logits: dict[Any, Tensor], best: int, val: Examples, encoder: GridEncoder, settings: Settings
) -> Weights:
    """Returns the weights that validation gives, from each member's `[n, c]` logits there.

    Args:
        best: The net with the best score, to which other members are added.
    """
    task = encoder.task
    assert task is not None
    weight = None if val.weight is None else val.weight.cpu()
    weights = Objective(task, val.y.cpu(), weight, settings.class_weights(task)).select(
        logits, best
    )
    if len(weights) == 1 or len(val.y) < MIN_VALIDATED or not is_calibrated(task, settings):
        return weights
    blended = sum(weight * logits[name] for name, weight in weights.items())
    factor = calibration(task, blended, val)  # type: ignore[arg-type]
    return {name: factor * weight for name, weight in weights.items()}


def even_weights(num_nets: int, train: Examples, encoder: GridEncoder, has_linear: bool) -> Weights:
    """Returns the weights for a fit that has nothing to judge by.

    The linear member gets half where it is known to be a match for the nets: on few labels of
    classes, if no times make its leave-one-out scores too good.
    """
    is_match = has_linear and len(train.y) < MIN_LABELS and encoder.settings.time_attr is None
    share = 0.5 if is_match and not isinstance(encoder.task, Regression) else 0.0
    return dict.fromkeys(range(num_nets), (1 - share) / num_nets) | {LINEAR: share}
