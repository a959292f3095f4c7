"""Estimators whose input is their output: a scorer of scikit-learn wants an estimator to call."""

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin


class EchoClassifier(ClassifierMixin, BaseEstimator):
    def __init__(self, num_classes: int) -> None:
        self.classes_ = np.arange(num_classes)

    def predict_proba(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities

    def predict(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(1)


class EchoRegressor(RegressorMixin, BaseEstimator):
    def predict(self, values: np.ndarray) -> np.ndarray:
        return values
