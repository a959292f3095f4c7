"""The classifier and the regressor, their settings and their files."""

from .classifier import Node2GridsClassifier
from .regressor import Node2GridsRegressor

__all__ = ['Node2GridsClassifier', 'Node2GridsRegressor']
