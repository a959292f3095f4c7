"""An estimator tied to one graph, so that scikit-learn sees samples: `X` holds node ids."""

import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from torch_geometric.utils import index_to_mask

from ..checks import as_array, as_tensor, is_missing
from ..compat.states import upgrade_bound
from ..graph import Nodes, read_graph
from ..graph.graph import AnyGraph, target_store
from ..graph.labels import read_weights, relative
from ..graph.nodes import SPLIT_KEY
from ..graph.splitting import check_order, validation_part
from ..tasks import UNKNOWN, Labels, plain_names

LABEL_KEYS = ('y', 'class_names')


def bind(estimator: Any, data: AnyGraph) -> 'Bound':
    """Returns a scikit-learn estimator on a copy of the graph without its labels and its split."""
    kind = BoundRegressor if estimator._is_regressor else BoundClassifier
    graph = read_graph(data, estimator.settings['node_type'])
    data = copy.copy(data)
    target_store(data, graph.node_type).num_nodes = graph.num_nodes
    for store in data.node_stores:
        for key in [key for key in store if key in LABEL_KEYS or SPLIT_KEY.fullmatch(key)]:
            del store[key]
    return kind(clone(estimator), data, graph.node_type)


class Bound:
    """An estimator that is tied to a graph. It has the estimator's parameters.

    Clones share the graph.

    Attributes:
        estimator_: The fitted copy of the estimator.
        graph_: The graph with the labels and the masks that `fit` gave it.
        nodes_: The distinct nodes that `fit` trained or validated on.
    """

    def __init__(self, estimator: Any, graph: AnyGraph, node_type: str | None = None) -> None:
        self.estimator = estimator
        self.graph = graph
        self.node_type = node_type

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade_bound(state))

    @property
    def _samples(self) -> Nodes:
        """The nodes among which `X` chooses."""
        return read_graph(self.graph, self.node_type).target

    @property
    def _is_multi_label(self) -> bool:
        return target_store(self.graph_, self.node_type).y.dim() == 2

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return self.estimator.get_params()

    def set_params(self, **params: Any) -> 'Bound':
        self.estimator.set_params(**params)
        return self

    def __sklearn_clone__(self) -> 'Bound':
        return type(self)(clone(self.estimator), self.graph, self.node_type)

    def __repr__(self, N_CHAR_MAX: int = 0) -> str:
        return f'{self.estimator!r}.bind(a graph of {len(self._samples):,} nodes)'

    def _nodes(self, X: ArrayLike) -> Tensor:
        """Returns the rows of the nodes that `X` names.

        A pandas `Index` holds the user's ids, as does anything that is no number. Other integers
        are rows already.
        """
        nodes: Any = X
        if not hasattr(X, 'get_indexer'):
            nodes = X.cpu().numpy() if isinstance(X, Tensor) else as_array(X)
            if nodes.ndim == 0 or nodes.shape[1:] not in ((), (1,)):
                raise ValueError(f"'X' must be [n, 1] node ids (got shape {list(nodes.shape)})")
            nodes = nodes.reshape(-1)
            if nodes.dtype.kind in 'fu' and (nodes % 1 == 0).all():
                nodes = nodes.astype(np.int64)
            if nodes.dtype == bool:
                raise ValueError("'X' must be [n, 1] node ids, and not a mask")
            are_rows = isinstance(X, Tensor) or self._samples.has('forecast')
            nodes = (
                torch.from_numpy(nodes.copy()) if are_rows and nodes.dtype.kind == 'i' else nodes
            )
        return self._samples.select(nodes, 0, 'X')

    def _fit(
        self, X: ArrayLike, y: Tensor, sample_weight: ArrayLike | None, classes: Any = None
    ) -> 'Bound':
        """Writes the labels `y` onto a copy of the graph, holds some out to validate, and fits."""
        nodes = self._nodes(X)
        graph = copy.copy(self.graph)
        store = target_store(graph, self.node_type)
        size = len(self._samples)
        estimator = clone(self.estimator)
        if len(nodes) != len(y):
            raise ValueError(f"'X' has {len(nodes)} nodes, but 'y' has {len(y)} labels")
        weights = None
        if sample_weight is not None:  # The weights of a node that is listed twice add up.
            given = read_weights(sample_weight, len(nodes))
            weights = given.new_zeros(size).index_add_(0, nodes, given)
            nodes = nodes[given > 0]
            y = y[given > 0]
        unknown = torch.nan if estimator._is_regressor else UNKNOWN
        store.y = y.new_full((size, *y.shape[1:]), unknown).index_put_((nodes,), y)
        store.class_names = classes
        nodes = nodes.unique()
        strata = torch.zeros_like(nodes) if classes is None else store.y[nodes]
        settings = estimator.settings
        read = read_graph(graph, self.node_type, settings['time_attr'])
        parts = validation_part(read, nodes, strata, estimator.seed, settings['label_delay'])
        store.node_names = None  # From here on, all nodes are rows.
        store.train_mask = index_to_mask(nodes[parts[0]], size)
        store.val_mask = index_to_mask(nodes[parts[1]], size)
        self.estimator_ = estimator.fit(graph, sample_weight=weights)
        self.graph_ = graph
        self.nodes_ = nodes
        self.n_features_in_ = 1
        return self

    def _call(self, method: str, X: ArrayLike) -> np.ndarray:
        """Returns the result of the fitted estimator's `method`, with a row for each of `X`."""
        check_is_fitted(self)
        nodes, at = self._nodes(X).unique(return_inverse=True)
        self._check_order(nodes)
        return getattr(self.estimator_, method)(self.graph_, nodes, check=False).cpu()[at].numpy()

    def _check_order(self, nodes: Tensor) -> None:
        """Refuses new nodes that lie in the past of the training nodes.

        scikit-learn scores whatever `predict` returns, so `predict` has to make this check.
        """
        others = nodes[~torch.isin(nodes, self.nodes_)]
        encoder = self.estimator_.encoder
        graph, delay = encoder.read(self.graph_), encoder.settings.label_delay
        check_order(graph, self.nodes_, others, "'X'", delay)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Returns the score by the estimator's `metric`. Higher is better."""
        check_is_fitted(self)
        fitted = self.estimator_._fitted
        nodes = self._nodes(X)
        self._check_order(nodes)
        logits = self.estimator_._infer(fitted.encoder.read(self.graph_), nodes, None).cpu()
        task = fitted.task
        labels = task.encode(self._labels(nodes, y))
        weights = torch.ones(len(nodes))
        if sample_weight is not None:
            weights = read_weights(sample_weight, len(nodes))
        counts = task.is_known(labels) & (weights > 0)
        return fitted.score(logits[counts], labels[counts], relative(weights[counts]))

    def _labels(self, nodes: Tensor, y: ArrayLike) -> Labels:
        """Returns scikit-learn's `y` as the labels of `nodes`."""
        return Labels(nodes, as_tensor('y', y))


class BoundClassifier(Bound, ClassifierMixin, BaseEstimator):
    """A `Node2GridsClassifier` that is tied to a graph."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Bound:
        y = as_array(y)
        if y.ndim == 2 and y.shape[1] > 1:
            self.classes_ = np.arange(y.shape[1])
            if y.shape[1] == 2:  # scikit-learn would take `[0, 1]` for two classes of one label.
                self.classes_ = np.array([[0, 1], [0, 1]])
            return self._fit(X, as_tensor('y', y).float(), sample_weight)
        if is_missing(y).any():
            raise ValueError("'y' has missing labels: leave their nodes out of 'X'")
        check_classification_targets(y)
        self.classes_, codes = np.unique(y.reshape(-1), return_inverse=True)
        return self._fit(X, torch.from_numpy(codes), sample_weight, tuple(self.classes_))

    def predict(self, X: ArrayLike) -> np.ndarray:
        predicted = self._call('predict', X)
        return self.classes_[predicted] if predicted.ndim == 1 else predicted

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        proba = self._call('predict_proba', X).astype(float)
        return proba if self._is_multi_label else proba / proba.sum(1, keepdims=True)

    def _labels(self, nodes: Tensor, y: ArrayLike) -> Labels:
        if self._is_multi_label:
            return super()._labels(nodes, y)
        names, codes = np.unique(as_array(y).reshape(-1), return_inverse=True)
        return Labels(nodes, torch.from_numpy(codes), plain_names(names))


class BoundRegressor(Bound, RegressorMixin, BaseEstimator):
    """A `Node2GridsRegressor` that is tied to a graph."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Bound:
        return self._fit(X, as_tensor('y', y).double(), sample_weight)

    def predict(self, X: ArrayLike) -> np.ndarray:
        return self._call('predict', X)
