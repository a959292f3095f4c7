"""Rows of `x`, wherever they live. Nothing outside this package knows the kinds of matrix."""

from .columns import survey
from .matrix import Features, as_features, concatenate
from .placement import Streamed, place, sparse_if_it_pays
from .scaling import SCALINGS, Scaler
from .sums import weighted_sums

__all__ = [
    'SCALINGS',
    'Features',
    'Scaler',
    'Streamed',
    'as_features',
    'concatenate',
    'place',
    'sparse_if_it_pays',
    'survey',
    'weighted_sums',
]
