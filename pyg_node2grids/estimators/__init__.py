"""The classifier, its settings and its files."""

from .classifier import Node2GridsClassifier

__all__ = ['Node2GridsClassifier']
