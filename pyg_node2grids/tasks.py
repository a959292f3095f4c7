"""What is predicted: the labels, the loss, the score and the answer of each kind of task."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

UNKNOWN = -1


@dataclass(frozen=True)
class Task(ABC):
    """Losses are one number a node, and scores are sums, so that parts of a batch add up."""

    out_channels: int

    @abstractmethod
    def loss(self, logits: Tensor, y: Tensor, smoothing: float = 0.0) -> Tensor:
        """`[n]`, with 0 for an unknown label."""

    @abstractmethod
    def score_terms(self, logits: Tensor, y: Tensor) -> Tensor:
        """The numerator and the denominator of the score."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def logits(self, probabilities: Tensor) -> Tensor: ...

    @abstractmethod
    def predict(self, logits: Tensor) -> Tensor: ...

    def disagreement(self, logits: Tensor, temperature: float) -> Tensor:
        """`[n]`: the squared distance of `[views, n, c]` predictions from their sharpened mean."""
        predicted = self.probabilities(logits)
        target = self.probabilities(self.logits(predicted.detach().mean(0)) / temperature)
        return (predicted - target).square().sum(2).mean(0)


class Classes(Task):
    """One of several classes: `y` is `[n]` ids, and the score is the accuracy."""

    def loss(self, logits: Tensor, y: Tensor, smoothing: float = 0.0) -> Tensor:
        return F.cross_entropy(
            logits, y, reduction='none', ignore_index=UNKNOWN, label_smoothing=smoothing
        )

    def score_terms(self, logits: Tensor, y: Tensor) -> Tensor:
        return torch.stack([(self.predict(logits) == y).sum(), (y >= 0).sum()])

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.log()

    def predict(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)


class MultiLabel(Task):
    """Any of several labels: `y` is `[n, c]` zeros and ones, and the score is the micro-F1."""

    def loss(self, logits: Tensor, y: Tensor, smoothing: float = 0.0) -> Tensor:
        target = y.to(logits.dtype) * (1 - smoothing) + smoothing / 2
        known = (y >= 0).to(logits.dtype)
        return F.binary_cross_entropy_with_logits(logits, target, known, reduction='none').sum(1)

    def score_terms(self, logits: Tensor, y: Tensor) -> Tensor:
        predicted, true = (logits > 0) & (y >= 0), y == 1
        return torch.stack([2 * (predicted & true).sum(), predicted.sum() + true.sum()])

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.logit()

    def predict(self, logits: Tensor) -> Tensor:
        return (logits > 0).long()


def task_of(y: Tensor) -> Task:
    """The task of labels that `read_labels` gave."""
    return MultiLabel(y.size(1)) if y.dim() == 2 else Classes(max(int(y.max()) + 1, 2))


def read_labels(y: Tensor, ids: Tensor) -> Tensor:
    """The labels of the nodes `ids`: int64 `[n]` or int8 `[n, c]`, with -1 where unknown."""
    if y.dim() == 2 and y.size(1) == 1:
        y = y[:, 0]
    y = y.masked_fill(y.isnan(), UNKNOWN) if y.is_floating_point() else y.long()
    bad = (y != y.long()) | (y > 1 if y.dim() == 2 else False)
    if bad.any():
        raise ValueError(
            "'y' must hold class ids, or columns of 0 and 1, with NaN or -1 where unknown "
            f'(got {y[bad][0].item()} for node {int(ids[bad.nonzero()[0, 0]])})'
        )
    y = y.clamp(min=UNKNOWN)
    return y.long() if y.dim() == 1 else y.to(torch.int8)


def is_known(y: Tensor) -> Tensor:
    return y >= 0 if y.dim() == 1 else (y >= 0).any(1)
