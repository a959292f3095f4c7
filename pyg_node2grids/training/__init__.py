"""The classifier, and the one training loop behind it."""

from .classifier import Node2GridsClassifier

__all__ = ['Node2GridsClassifier']
