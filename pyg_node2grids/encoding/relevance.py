"""Measures how much columns say about the target, each alone or beside those already chosen."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tasks import Task

LEAST_RELEVANCE = 0.1  # A column that is useless alone may still matter together with another.
RIDGE = 0.05  # This penalty keeps out a column that is nearly collinear with the chosen ones.


def unit_targets(task: Task, y: Tensor) -> Tensor:
    """Returns the labels as `[n, c]` targets, with each column centred and of length 1."""
    targets = task.targets(y)
    return F.normalize((targets - targets.nanmean(0)).nan_to_num(0).float(), dim=0)


def r_squared(values: Tensor, targets: Tensor | None) -> Tensor:
    """Returns the R² of a quadratic regression of the targets on each column alone, as `[d]`.

    Args:
        values: The columns, of shape `[n, d]`.
        targets: The result of `unit_targets`. Without targets, every R² is 0.
    """
    if targets is None:
        return torch.zeros(values.size(1))
    linear = F.normalize(values - values.mean(0), dim=0)
    square = linear.square() - linear.square().mean(0)
    square = square - linear * (square * linear).sum(0)
    square = F.normalize(square, dim=0, eps=1e-3 / len(values) ** 0.5)
    share = (targets.t() @ linear).square() + (targets.t() @ square).square()
    # Two useless regressors would explain about `2 / n` by chance.
    return (share.mean(0) - 2 / len(values)).clamp(min=0)


class ForwardSelection:
    """The state of a forward stepwise regression, by Gram-Schmidt orthogonalisation.

    See Hastie, Tibshirani and Friedman, "The Elements of Statistical Learning", 2009, section 3.3.

    Args:
        targets: The centred targets, of shape `[n, c]`.
        most: The most columns that will be added.

    Attributes:
        residual: What the chosen columns leave to explain, of shape `[n, c]`.
        basis: An orthonormal basis of the chosen columns, of shape `[chosen, n]`.
    """

    def __init__(self, targets: Tensor, most: int) -> None:
        self.residual = targets
        self._buffer = targets.new_zeros(most, len(targets))
        self.basis = self._buffer[:0]

    def add(self, column: Tensor) -> tuple[Tensor, Tensor]:
        """Adds a column `[n]`. Returns the new row of the basis, and its `[c]` coefficients."""
        count = len(self.basis)
        unit = F.normalize(column - (self.basis @ column) @ self.basis, dim=0)
        self._buffer[count] = unit
        self.basis = self._buffer[: count + 1]
        coefficients = unit @ self.residual
        self.residual = self.residual - unit[:, None] * coefficients
        return unit, coefficients
