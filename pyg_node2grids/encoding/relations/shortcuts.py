"""Finds the few columns that together say most about the target.

A net reads its blocks under heavy dropout, so that it relies on none. That blurs a target which
follows closely from a few columns, such as the difference of two sums. Those get a shortcut.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_COLUMNS = 32
LUCK = 2  # The best of `d` useless columns explains about `2 * log(d) / n` of the variance.
RIDGE = 0.05  # Keeps out a column that the chosen ones all but determine.


def forward_selection(values: Tensor, targets: Tensor) -> Tensor:
    """Adds one column at a time to a linear regression, while it explains more than luck would.

    Args:
        values: `[n, d]`. It is overwritten.
        targets: `[n, c]`, centred.

    Returns:
        `[d]`: the root of each column's coefficient, with 1 for the largest and 0 if not chosen.
    """
    n, d = values.shape
    x = F.normalize(values.sub_(values.mean(0)), dim=0, out=values)
    basis = x[:, :0]  # Orthonormal, and spans the chosen columns.
    covariance = targets.t() @ x  # Of what is not yet explained, with each column.
    unexplained = float(targets.square().sum())
    free = x.norm(dim=0).square()  # The share of each column that lies outside the basis.
    chosen: list[int] = []
    while len(chosen) < min(MAX_COLUMNS, d):
        gain, best = (covariance.square().sum(0) / (free + RIDGE)).max(0)
        if gain <= max(LUCK * math.log(d + 1) / n * unexplained, 1e-5):
            break
        chosen.append(int(best))
        column = x[:, best, None]
        direction = F.normalize(column - basis @ (basis.t() @ column), dim=0)
        basis = torch.cat([basis, direction], dim=1)
        of_targets, of_columns = targets.t() @ direction, direction.t() @ x
        covariance -= of_targets @ of_columns
        unexplained -= float(of_targets.square().sum())
        free = (free - of_columns[0].square()).clamp(min=0)

    sizes = torch.zeros(d)
    if chosen:
        coefficients = torch.linalg.solve(basis.t() @ x[:, chosen], basis.t() @ targets).norm(dim=1)
        sizes[chosen] = (coefficients / coefficients.max()).sqrt()
    return sizes
