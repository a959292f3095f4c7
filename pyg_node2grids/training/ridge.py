"""Ridge regression in closed form, with its penalty chosen by leave-one-out cross-validation."""

from typing import NamedTuple

import torch
from torch import Tensor

PENALTIES = (0.1, 0.3, 1, 3, 10, 30, 100, 300)  # In units of a row's mean squared length.
MAX_DOUBLE_WIDTH = 256  # Wider inputs are decomposed in float32, which takes half the time.


class Ridge(NamedTuple):
    """A fit whose centred outputs are `(inputs - mean) @ coefficients`."""

    mean: Tensor  # [d]
    coefficients: Tensor  # [d, c]
    left_out: Tensor  # [n, c]: the output for each row, of a fit without that row.


def fit_ridge(inputs: Tensor, targets: Tensor, weight: Tensor) -> Ridge:
    """Fits `[n, c]` targets from `[n, d]` inputs, with a positive `weight` for each row.

    One eigendecomposition serves all penalties, and gives the leave-one-out outputs (Rifkin and
    Lippert, "Notes on Regularized Least Squares", 2007). scikit-learn's `RidgeCV` gives the same
    result, but takes two to five times as long on hundreds of features.
    """
    dtype = torch.double if inputs.size(1) <= MAX_DOUBLE_WIDTH else torch.float
    inputs, targets = inputs.to(dtype), targets.to(dtype)
    share = (weight / weight.sum()).to(dtype)
    mean, root = share @ inputs, (len(share) * share[:, None]).sqrt()
    x = (inputs - mean).mul_(root)
    y = (targets - share @ targets).mul_(root)

    # The scores are the rows in the basis of the principal axes.
    is_wide = x.size(1) > len(x)
    variances, vectors = torch.linalg.eigh(x @ x.t() if is_wide else x.t() @ x)
    variances = variances.clamp(min=0)
    scores = vectors * variances.sqrt() if is_wide else x @ vectors
    products, squares = scores.t() @ y, scores.square()

    residual = torch.empty_like(y)  # All penalties write here, since new memory is slow to get.

    def solve(penalty: float) -> Tensor:
        """Writes `residual`, and returns the `[n, 1]` factors that make it leave-one-out errors."""
        shrinkage = 1 / (variances[:, None] + penalty)
        torch.addmm(y, scores, shrinkage * products, alpha=-1, out=residual)
        leverage = squares @ shrinkage + share[:, None]
        return 1 / (1 - leverage).clamp(min=1e-6)

    def error(penalty: float) -> float:
        factors = solve(penalty)
        return float((residual.norm(dim=1, keepdim=True) * factors).norm())

    unit = max(float(variances.sum()) / len(x), 1e-12)
    best = min((penalty * unit for penalty in PENALTIES), key=error)
    factors = solve(best)
    left_out = y.addcmul_(residual, factors, value=-1).div_(root)
    return Ridge(mean.float(), (x.t() @ residual / best).float(), left_out.float())
