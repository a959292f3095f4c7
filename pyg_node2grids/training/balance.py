"""Corrections that keep consistency training from giving all nodes one class."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class Balance(ABC):
    """A running measure of how often each class is predicted, and a bias that corrects it.

    The bias is added to the logits of the targets of consistency training.

    Args:
        prior: The share of each class among the labels, of shape `[c]`.
        num_labels: The number of labelled nodes.
        tally: The sum of a step's predictions, of shape `[c]`. It lies in the vector of the
            gradients, so it is summed over all ranks with them.
    """

    def __init__(self, prior: Tensor, num_labels: int, tally: Tensor) -> None:
        self.shares = prior.clone()
        self.tally = tally

    @abstractmethod
    def __call__(self, logits: Tensor, is_real: Tensor) -> Tensor:
        """Tallies the `[views, n, c]` predictions that are no padding. Returns the bias, `[c]`."""

    @abstractmethod
    def update(self) -> None:
        """Takes a whole step's tally into the predicted shares."""


class DistributionAlignment(Balance):
    """Moves each class's share of the predictions towards its share of the labels.

    This is distribution alignment (Berthelot et al., "ReMixMatch: Semi-Supervised Learning with
    Distribution Alignment and Augmentation Anchoring", 2020), made weak enough for a large class to
    stay large. It follows the last step alone, since a moving average would lag and make the shares
    swing.
    """

    STRENGTH = 0.2
    FEW_LABELS = 10  # A class with more is held in place by its labels, so the bias fades.
    SHARPNESS = 10  # A node counts for little but its likeliest class.

    def __init__(self, prior: Tensor, num_labels: int, tally: Tensor) -> None:
        super().__init__(prior, num_labels, tally)
        self.is_seen = prior > 0
        # A few labels say little about the true rates, so their counts are smoothed additively.
        counts = (prior * num_labels + self.FEW_LABELS) * self.is_seen
        self.expected = counts / counts.sum()
        labels_per_class = num_labels / int(self.is_seen.sum())
        self.strength = self.STRENGTH * min(self.FEW_LABELS / labels_per_class, 1)
        if labels_per_class < 2:  # A class with a single label is the first to vanish.
            self.strength *= 2

    @torch.no_grad()
    def __call__(self, logits: Tensor, is_real: Tensor) -> Tensor:
        votes = (self.SHARPNESS * logits.softmax(2).mean(0).log()).softmax(1)
        self.tally += is_real.to(logits.dtype) @ votes
        bias = self.strength * (self.expected / self.shares.clamp(min=1e-3)).log()
        return bias.where(self.is_seen, 0)

    def update(self) -> None:
        self.shares.copy_(self.tally / self.tally.sum())


class ShareLimit(Balance):
    """Holds back each class that is predicted far more often than it is labelled."""

    STRENGTH = 4.0
    RATE = 0.1
    TRUSTED_LABELS = 7  # From so many labels a class, up to twice the expected share is allowed.

    def __init__(self, prior: Tensor, num_labels: int, tally: Tensor) -> None:
        super().__init__(prior, num_labels, tally)
        is_seen = prior > 0
        # A few labels say little about the true rates, so an even share is always allowed.
        expected = prior.maximum(is_seen / is_seen.sum())
        slack = 1 + min(num_labels / len(prior) / self.TRUSTED_LABELS, 1) ** 2
        self.limit = (slack * expected).minimum((1 + expected) / 2).clamp(min=1e-3)

    @torch.no_grad()
    def __call__(self, logits: Tensor, is_real: Tensor) -> Tensor:
        self.tally += is_real.to(logits.dtype) @ logits.softmax(2).mean(0)
        return self.STRENGTH * (self.limit / self.shares).clamp(max=1).log()

    def update(self) -> None:
        self.shares.lerp_(self.tally / self.tally.sum(), self.RATE)


BALANCES: dict[str, type[Balance]] = {'pull': DistributionAlignment, 'limit': ShareLimit}
