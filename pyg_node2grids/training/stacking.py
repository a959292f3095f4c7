"""Stacking: weights for the logits of several models, from labels that none of them has seen.

The weights are at least 0, as in Breiman, "Stacked Regressions" (1996).
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..tasks import Regression, Task

MAX_LOGITS = 2**17  # Of each model, about this many logits are read at most.
MIN_GAIN = 0.002  # A further member must take this share off the loss.


class Objective(NamedTuple):
    """The loss of the task on `n` labels, with the weights of those labels and of the classes."""

    task: Task
    y: Tensor
    weight: Tensor | None
    class_weight: Tensor | None

    def fit(self, logits: list[Tensor], is_mean: bool = False) -> tuple[list[float], float]:
        """Returns the best weight for each of the `[n, c]` logits, and the mean loss under those.

        With `is_mean`, the loss is that of the weighted mean. Otherwise it is that of the weighted
        sum, and the squared weights count as much as one label, which keeps like members alike.
        """
        from scipy.optimize import minimize

        rows = slice(None, None, math.ceil(logits[0].numel() / MAX_LOGITS))
        stacked, y = torch.stack([each[rows] for each in logits], dim=2), self.y[rows]
        weight = 1.0 if self.weight is None else self.weight[rows]

        def loss(weights: Tensor) -> Tensor:
            weights = weights / weights.sum().clamp(min=1e-9) if is_mean else weights
            losses = self.task.loss(stacked @ weights, y, weight=self.class_weight)
            return (losses * weight).double().mean()

        @torch.enable_grad()
        def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
            weights = torch.tensor(values, dtype=torch.float, requires_grad=True)
            total = loss(weights) + (0 if is_mean else weights.square().sum() / len(y))
            return total.item(), torch.autograd.grad(total, weights)[0].double().numpy()

        start = np.full(len(logits), 1 / len(logits))
        bounds = [(0, None)] * len(logits)
        best = minimize(cost, start, jac=True, method='L-BFGS-B', bounds=bounds, tol=1e-6).x
        return best.tolist(), float(loss(torch.tensor(best, dtype=torch.float)))

    def select(self, members: dict[Any, Tensor], first: Any) -> dict[Any, float]:
        """Adds members to the `first` while that lowers the loss. Their weights add up to 1."""
        # A factor on logits is left to calibration. Values get none, as it would learn a season.
        fit = partial(self.fit, is_mean=isinstance(self.task, Regression))
        chosen = {first: 1.0}
        least = fit([members[first]])[1]
        while others := [name for name in members if name not in chosen]:
            fits = {name: fit([members[each] for each in (*chosen, name)]) for name in others}
            name = min(fits, key=lambda name: fits[name][1])
            weights, loss = fits[name]
            if not loss < least - MIN_GAIN * abs(least) or sum(weights) == 0:
                break
            chosen, least = dict(zip([*chosen, name], weights, strict=True)), loss
        return {name: weight / sum(chosen.values()) for name, weight in chosen.items()}
