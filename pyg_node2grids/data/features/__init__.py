"""Rows of `x`, wherever they live: dense, sparse, memory-mapped, or in several graphs."""

from .matrix import Features, concatenate
from .read import as_features, features_of
from .sums import weighted_sums

__all__ = ['Features', 'as_features', 'concatenate', 'features_of', 'weighted_sums']
