"""Keeps consistency training from giving all nodes one class."""

import torch
from torch import Tensor

STRENGTH, RATE = 4.0, 0.1
TRUSTED_LABELS = 7  # From this many a class, one may be predicted twice as often as it is labelled.


class Balance:
    """Holds back, in the targets, each class that is predicted far more often than it is labelled.

    `tally` sums the predictions of a step. It lies among the gradients, so all ranks add to it.
    """

    def __init__(self, prior: Tensor, num_labels: int, tally: Tensor) -> None:
        is_seen = prior > 0
        # A few labels say little about the true rates, so an even share is always allowed.
        expected = prior.maximum(is_seen / is_seen.sum())
        slack = 1 + min(num_labels / len(prior) / TRUSTED_LABELS, 1) ** 2
        self.limit = (slack * expected).minimum((1 + expected) / 2).clamp(min=1e-3)
        self.shares = prior.clone()
        self.tally = tally

    @torch.no_grad()
    def __call__(self, logits: Tensor, is_real: Tensor) -> Tensor:
        """Counts `[views, n, c]` predictions, and returns what to add to their targets' logits."""
        self.tally += is_real.to(logits.dtype) @ logits.softmax(2).mean(0)
        return STRENGTH * (self.limit / self.shares).clamp(max=1).log()

    def update(self) -> None:
        self.shares.lerp_(self.tally / self.tally.sum(), RATE)
