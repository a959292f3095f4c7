"""Losses and scores, as sums over nodes so that parts of a batch add up."""

import torch
import torch.nn.functional as F
from torch import Tensor


def probabilities(logits: Tensor, multi_label: bool) -> Tensor:
    return logits.sigmoid() if multi_label else logits.softmax(-1)


def label_loss(logits: Tensor, y: Tensor, smoothing: float = 0.0) -> Tensor:
    if y.dim() == 1:
        return F.cross_entropy(logits, y, reduction='sum', label_smoothing=smoothing)
    target = y.to(logits.dtype) * (1 - smoothing) + smoothing / 2
    known = (y >= 0).to(logits.dtype)
    return F.binary_cross_entropy_with_logits(logits, target, known, reduction='sum')


def consistency_loss(logits: Tensor, temperature: float, multi_label: bool) -> Tensor:
    """The squared distance of `[views, n, c]` predictions from their sharpened mean."""
    predicted = probabilities(logits, multi_label)
    mean = predicted.detach().mean(0)
    target = probabilities((mean.logit() if multi_label else mean.log()) / temperature, multi_label)
    return (predicted - target).square().sum() / len(logits)


def score_terms(logits: Tensor, y: Tensor) -> Tensor:
    """The numerator and denominator of the accuracy, or for multi-label of the micro-F1."""
    if y.dim() == 1:
        return torch.stack([(logits.argmax(1) == y).sum(), (y >= 0).sum()])
    predicted, true = (logits > 0) & (y >= 0), y == 1
    return torch.stack([2 * (predicted & true).sum(), predicted.sum() + true.sum()])
