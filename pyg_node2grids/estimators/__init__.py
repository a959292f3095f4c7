"""The classifier and the regressor: they read, encode, train and answer."""

from .predictors import Node2GridsClassifier, Node2GridsRegressor

__all__ = ['Node2GridsClassifier', 'Node2GridsRegressor']
