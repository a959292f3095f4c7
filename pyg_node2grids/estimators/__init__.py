"""The classifier and the regressor, which read a graph, encode it, train and predict."""

from .predictors import Node2GridsClassifier, Node2GridsRegressor
