"""Rows of `x`, wherever they live, and how their columns are read."""

from .matrix import DenseFeatures, Features, SparseFeatures, concatenate, subset
from .read import as_features
from .sums import distinct, ranges, weighted_sums

__all__ = [
    'DenseFeatures',
    'Features',
    'SparseFeatures',
    'as_features',
    'concatenate',
    'distinct',
    'ranges',
    'subset',
    'weighted_sums',
]
