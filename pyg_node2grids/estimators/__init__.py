"""The classifier and the regressor, their settings and their files."""

from . import pickled
from .classifier import Node2GridsClassifier
from .regressor import Node2GridsRegressor

pickled.register()

__all__ = ['Node2GridsClassifier', 'Node2GridsRegressor']
