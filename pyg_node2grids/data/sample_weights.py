"""The one reader of `sample_weight`."""

from typing import Any

import torch
from torch import Tensor

from .arrays import as_tensor


def read_weights(sample_weight: Any, size: int, used: Tensor | None = None) -> Tensor:
    """Float64 `[size]`. Only the values at `used`, or else all, must be valid."""
    weights = as_tensor('sample_weight', sample_weight).detach().cpu().double()
    if weights.shape not in ((size,), (size, 1)):
        raise ValueError(
            f"'sample_weight' must have one value for each of {size} nodes "
            f'(got shape {list(weights.shape)})'
        )
    weights = weights.reshape(size)
    used = torch.arange(size) if used is None else used
    is_valid = weights.isfinite() & (weights >= 0)
    if len(bad := used[~is_valid[used]]) > 0:
        raise ValueError(
            "'sample_weight' must be finite and at least 0 "
            f'(got {weights[bad[0]].item()} in row {int(bad[0])})'
        )
    if len(used) > 0 and not weights[used].any():
        raise ValueError("'sample_weight' is zero for all training nodes or all validation nodes")
    return weights


def relative(weights: Tensor) -> Tensor | None:
    """Float32 with a mean of one, so that their unit changes nothing. `None` if all are equal."""
    if len(weights) == 0 or (weights == weights[0]).all():
        return None
    return (weights / weights.mean()).float()
