"""Rows of `x`, wherever they live. Nothing outside this package knows the kinds of matrix."""

from .context import Context, Layout
from .matrix import Features, concatenate
from .placement import Streamed, cheaper_form, place
from .read import as_features, features_of
from .scaling import SCALINGS, Scaler
from .sums import weighted_sums
from .survey import survey

__all__ = [
    'SCALINGS',
    'Context',
    'Features',
    'Layout',
    'Scaler',
    'Streamed',
    'as_features',
    'cheaper_form',
    'concatenate',
    'features_of',
    'place',
    'survey',
    'weighted_sums',
]
