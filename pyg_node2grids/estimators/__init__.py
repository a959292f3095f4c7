"""The classifier and the regressor: they read, encode, train and answer."""

from .classifier import Node2GridsClassifier
from .regressor import Node2GridsRegressor

__all__ = ['Node2GridsClassifier', 'Node2GridsRegressor']
