"""Reads the rows of `x`, wherever they live, and turns its columns into scaled features."""

from .columns import Columns
from .matrix import DenseFeatures, Features, SparseFeatures, as_features, concatenate, subset
from .scaling import ScaledFeatures, Scaler
from .schema import RawFeatures, Schema
from .sums import distinct, ranges, weighted_sums
