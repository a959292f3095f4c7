"""How much columns say about the target: each alone, and each beside those that are chosen."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tasks import Task

LEAST_RELEVANCE = 0.1  # A column may still matter together with another.
RIDGE = 0.05  # Keeps out a column that the chosen ones all but determine.


def unit_targets(task: Task, y: Tensor) -> Tensor:
    """`[n, c]`. Each column is centred, and has the length 1."""
    targets = task.targets(y)
    return F.normalize((targets - targets.nanmean(0)).nan_to_num(0).float(), dim=0)


def explained(values: Tensor, targets: Tensor | None) -> Tensor:
    """`[d]`: the share of the targets' variance that a parabola in each column explains."""
    if targets is None:
        return torch.zeros(values.size(1))
    linear = F.normalize(values - values.mean(0), dim=0)
    square = linear.square() - linear.square().mean(0)
    square = square - linear * (square * linear).sum(0)
    square = F.normalize(square, dim=0, eps=1e-3 / len(values) ** 0.5)
    share = (targets.t() @ linear).square() + (targets.t() @ square).square()
    return (share.mean(0) - 2 / len(values)).clamp(min=0)  # Less what luck would.


class ForwardSelection:
    """The state of a forward stepwise regression, by Gram-Schmidt orthogonalisation.

    Args:
        targets: `[n, c]`, centred.
        most: The most columns that will be added.

    Attributes:
        residual: `[n, c]`, what the chosen columns leave to explain.
        basis: `[chosen, n]`, which is orthonormal and spans the chosen columns.
    """

    def __init__(self, targets: Tensor, most: int) -> None:
        self.residual = targets
        self._room = targets.new_zeros(most, len(targets))
        self.basis = self._room[:0]

    def add(self, column: Tensor) -> tuple[Tensor, Tensor]:
        """Chooses `column`. Returns the new row of the basis, and its `[c]` part of the targets."""
        count = len(self.basis)
        unit = F.normalize(column - (self.basis @ column) @ self.basis, dim=0)
        self._room[count] = unit
        self.basis = self._room[: count + 1]
        of_targets = unit @ self.residual
        self.residual = self.residual - unit[:, None] * of_targets
        return unit, of_targets
