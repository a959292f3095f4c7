"""Hands predictions to scikit-learn's scorers, in the form that its own estimators would."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from ..typing import Metric
from .base import Task
from .classes import Classes
from .quantities import Regression

Scorer = Any  # scikit-learn exports no class for them.

RANKINGS = (metrics.roc_auc_score, metrics.average_precision_score)
# These functions take probabilities, though some releases name their parameter `y_pred`.
PROBABILITY_METRICS = ('log_loss', 'brier_score_loss', 'd2_log_loss_score', 'd2_brier_score')
# A metric with one of these endings needs whole rows, as it is not a plain mean over columns.
ROW_METRICS = ('accuracy', 'samples', 'weighted')


class Samples(NamedTuple):
    """The rows that are scored.

    Attributes:
        true: The class ids `[n]`, or the labels or values `[n, c]`.
        outputs: The predicted probabilities or values `[n, c]`.
        weights: The weights `[n]`, if the rows have any.
    """

    true: np.ndarray
    outputs: np.ndarray
    weights: np.ndarray | None

    def rows(self, kept: np.ndarray) -> 'Samples':
        weights = None if self.weights is None else self.weights[kept]
        return Samples(self.true[kept], self.outputs[kept], weights)


class EchoClassifier(ClassifierMixin, BaseEstimator):
    """A classifier whose input is its probabilities, as a scorer needs an estimator to call."""

    def __init__(self, classes: np.ndarray) -> None:
        self.classes_ = classes  # A multi-label task has a row `[0, 1]` for each label.

    def predict_proba(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities

    def predict(self, probabilities: np.ndarray) -> np.ndarray:
        if self.classes_.ndim == 2:
            return (probabilities > 0.5).astype(int)
        return self.classes_[probabilities.argmax(1)]


class EchoRegressor(RegressorMixin, BaseEstimator):
    """A regressor whose input is its prediction."""

    def predict(self, values: np.ndarray) -> np.ndarray:
        return values


def is_scikit_learns(metric: Callable[..., float]) -> bool:
    """Returns whether `metric` is a scorer or a function of scikit-learn, or a `partial` of one."""
    function = metric.func if isinstance(metric, partial) else metric
    return getattr(function, '__module__', '').startswith('sklearn.metrics')


def score(metric: Metric, task: Task, samples: Samples) -> float:
    """Returns the score of `samples` by a name, a scorer or a function of scikit-learn."""
    if isinstance(task, Classes):
        return _of_classes(metric, task, samples)
    return _of_columns(metric, task, samples)


def _as_scorer(metric: Metric) -> Scorer:
    """Returns `metric` as a scorer. A function's signature tells if it takes probabilities."""
    if isinstance(metric, str) or hasattr(metric, '_score_func'):
        return metrics.get_scorer(metric)
    function, options = metric, {}
    if isinstance(metric, partial):
        function, options = metric.func, metric.keywords
    wanted = list(inspect.signature(function).parameters)[1]
    is_soft = function.__name__ in PROBABILITY_METRICS or wanted in ('y_score', 'y_prob', 'y_proba')
    method = 'predict_proba' if is_soft else 'predict'
    return metrics.make_scorer(function, response_method=method, **options)


def _call(scorer: Scorer, estimator: BaseEstimator, samples: Samples) -> float:
    """Calls `scorer` on `samples`, with their weights if it takes weights."""
    if samples.weights is None or not _takes_weights(scorer):
        return scorer(estimator, samples.outputs, samples.true)
    return scorer(estimator, samples.outputs, samples.true, sample_weight=samples.weights)


def _takes_weights(scorer: Scorer) -> bool:
    return 'sample_weight' in inspect.signature(scorer._score_func).parameters


def _of_classes(metric: Metric, task: Classes, samples: Samples) -> float:
    """Returns the score of a task with one class for each node."""
    scorer = _as_scorer(metric)
    is_soft = 'predict_proba' in scorer._response_method
    present = np.unique(samples.true)

    # Not every output is scored, as ids such as 200 and 404 leave many that stand for no class.
    others = np.flatnonzero(task.prior) if task.prior else np.arange(task.out_channels)
    if scorer._score_func in RANKINGS and len(present) > 1:
        others = present
    elif not is_soft:
        others = np.union1d(others, samples.outputs.argmax(1))
    classes = np.union1d(present, others)
    if metric == 'roc_auc' and len(classes) > 2:
        scorer = metrics.get_scorer('roc_auc_ovr')

    # A class that the model does not know has a probability of zero.
    outputs = np.pad(samples.outputs, ((0, 0), (0, 1)))[:, classes.clip(max=task.out_channels)]
    outputs = outputs.clip(min=1e-300)
    outputs /= outputs.sum(1, keepdims=True)
    samples = Samples(np.searchsorted(classes, samples.true), outputs, samples.weights)
    is_lacking = len(present) < len(classes) and scorer._score_func not in RANKINGS
    if is_soft and is_lacking and _takes_weights(scorer):
        samples = _with_every_class(samples)

    labels = _labels(metric, scorer, task, classes)
    order = labels.argsort()
    samples = Samples(labels[samples.true], samples.outputs[:, order], samples.weights)
    return _call(scorer, EchoClassifier(labels[order]), samples)


def _with_every_class(samples: Samples) -> Samples:
    """Adds a row of weight zero for each class, so that scikit-learn knows all classes."""
    n, c = samples.outputs.shape
    weights = np.ones(n) if samples.weights is None else samples.weights
    true = np.concatenate([samples.true, np.arange(c)])
    outputs = np.concatenate([samples.outputs, np.full((c, c), 1 / c)])
    return Samples(true, outputs, np.pad(weights, (0, c)))


def _labels(metric: Metric, scorer: Scorer, task: Task, classes: np.ndarray) -> np.ndarray:
    """Returns the label that the scorer sees for each of `classes`.

    These are the user's own labels where the scorer can use them, and else positions, of which 1 is
    the positive class.
    """
    positions = np.arange(len(classes))
    if task.names is not None and classes[-1] >= len(task.names):
        return positions
    names = classes.tolist() if task.names is None else [task.names[i] for i in classes]
    is_binary = len(classes) == 2
    if isinstance(metric, str):
        if not is_binary:
            return positions
        return positions[::-1] if task.positive(*classes) == classes[0] else positions

    if len(set(map(type, names))) > 1 or any(type(name) is float and name % 1 for name in names):
        return positions  # scikit-learn takes no such labels.
    lacks_positive = is_binary and scorer._get_pos_label() not in (None, *names)
    return positions if lacks_positive and 'labels' not in scorer._kwargs else np.array(names)


def _of_columns(metric: Metric, task: Task, samples: Samples) -> float:
    """Returns the score of a multi-label task or a regression.

    scikit-learn takes no unknown entries, and some of its metrics take only one column. In those
    cases the score is pooled over the known entries, taken on the complete rows, or averaged over
    the columns, as the metric's name asks.
    """
    is_known = ~np.isnan(samples.true) if isinstance(task, Regression) else samples.true >= 0
    is_whole = np.asarray(is_known.all(1))
    name = metric if isinstance(metric, str) else ''
    if not is_whole.all() and name.endswith('_micro'):
        return _of_entries(name.removesuffix('_micro'), task, samples, is_known)

    needs_rows = not name or (name.endswith(ROW_METRICS) and name != 'balanced_accuracy')
    if task.out_channels > 1 and (is_whole.all() or (needs_rows and is_whole.any())):
        estimator: BaseEstimator = EchoRegressor()
        if not isinstance(task, Regression):
            estimator = EchoClassifier(np.tile([0, 1], (task.out_channels, 1)))
        with suppress(ValueError):  # A metric for one column falls through to the mean below.
            return _call(_as_scorer(metric), estimator, samples.rows(is_whole))

    column_metric = name.removesuffix('_macro') or metric
    columns = np.flatnonzero(is_known.any(0))
    masks = (is_known & (np.arange(task.out_channels) == column) for column in columns)
    return float(np.mean([_of_entries(column_metric, task, samples, mask) for mask in masks]))


def _of_entries(metric: Metric, task: Task, samples: Samples, mask: np.ndarray) -> float:
    """Returns the score of the entries under `mask`, `[n, c]`, as if they were one column."""
    weights = None if samples.weights is None else samples.weights[mask.nonzero()[0]]
    true = samples.true[mask]
    outputs = samples.outputs[mask]
    if isinstance(task, Regression):
        return _call(_as_scorer(metric), EchoRegressor(), Samples(true, outputs, weights))
    both = np.stack([1 - outputs, outputs], 1)
    return _call(_as_scorer(metric), EchoClassifier(np.arange(2)), Samples(true, both, weights))
