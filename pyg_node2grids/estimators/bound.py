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
from torch_geometric.data import Data
from torch_geometric.utils import index_to_mask

from .. import files
from ..checks import as_array, as_tensor, is_missing
from ..encoding.encoder import GridEncoder
from ..features.schema import SCHEMA_KEYS
from ..graph.edges import OTHER_WEIGHT_KEYS
from ..graph.graph import MEMO, Graph
from ..graph.ids import ID_KEYS, read_nodes
from ..graph.masks import read_weights, relative
from ..graph.splitting import by_time, held_out
from ..graph.stores import NODE, AnyGraph, node_store, node_view
from ..graph.times import TIME_KEYS, Times, find_time_attr
from ..tasks import UNKNOWN, Labels, Regression, evaluate, plain_names
from .presets import for_graph

VALIDATION_SHARE = 0.2
KEPT = (
    'x',
    'edge_index',
    'adj_t',
    'adj',
    *('edge_weight', 'edge_attr', 'edge_type', 'node_type', 'input_time', *TIME_KEYS),
    *OTHER_WEIGHT_KEYS,
    *ID_KEYS,
    *SCHEMA_KEYS,
)
LABEL_KEYS = ('y', 'class_names', 'train_mask', 'val_mask', 'test_mask')


def bind(estimator: Any, data: AnyGraph) -> 'Bound':
    kind = BoundRegressor if Regression in estimator._tasks else BoundClassifier
    settings = estimator.settings
    graph = Graph(data, node_type=settings['node_type'])
    if graph.node_type is not None:
        data = _with_memo(data, {})
        data[graph.node_type].num_nodes = graph.num_nodes
        for store in data.node_stores:
            for key in LABEL_KEYS:
                store[key] = None
        return kind(clone(estimator), data, graph.node_type)

    kept = {key: data[key] for key in (*KEPT, settings['time_attr']) if key in data}
    data = _with_memo(Data(**kept, num_nodes=graph.num_nodes), {})
    # Done now, this work travels with the graph to the workers of a parallel search.
    graph = Graph(data)
    options = estimator._candidates
    lead = for_graph(options.get('context') or next(iter(options.values())), graph)[0]
    if not lead.inductive and find_time_attr(graph, lead.time_attr) is None:
        encoder = GridEncoder._of(lead.encoder_options(), estimator.device)
        encoder._fit(graph, None, torch.arange(1), 1, lead.training_slots)
    return kind(clone(estimator), data)


def _with_memo(data: AnyGraph, memo: dict[Any, Any]) -> AnyGraph:
    data = copy.copy(data)
    setattr(data, MEMO, memo)
    return data


class Bound:
    """Its parameters are those of the estimator. Its clones share the graph."""

    node_type: str | None = None  # Earlier pickles have none.

    def __init__(self, estimator: Any, graph: AnyGraph, node_type: str | None = None) -> None:
        self.estimator = estimator
        self.graph = graph
        self.node_type = node_type

    @property
    def _samples(self) -> Data:
        """The nodes that `X` names."""
        return node_view(self.graph, self.node_type)

    @property
    def _is_multi_label(self) -> bool:
        return node_store(self.graph_, self.node_type or NODE).y.dim() == 2

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return self.estimator.get_params()

    def set_params(self, **params: Any) -> 'Bound':
        self.estimator.set_params(**params)
        return self

    def __sklearn_clone__(self) -> 'Bound':
        return type(self)(clone(self.estimator), self.graph, self.node_type)

    def __getstate__(self) -> dict[str, Any]:
        """Of the kept work, only dicts of tensors travel, and only to the same format version."""
        state = dict(vars(self))
        kept = {key: item for key, item in getattr(self.graph, MEMO).items() if type(item) is dict}
        for name in {'graph', 'graph_'} & set(state):
            state[name] = _with_memo(state[name], {})
        return state | {'kept': {files.VERSION: kept}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        memo = state.pop('kept', {}).get(files.VERSION, {})
        for name in {'graph', 'graph_'} & set(state):
            state[name] = _with_memo(state[name], memo)
        vars(self).update(state)

    def __repr__(self, N_CHAR_MAX: int = 0) -> str:
        return f'{self.estimator!r}.bind(a graph of {self._samples.num_nodes:,} nodes)'

    def _nodes(self, X: ArrayLike) -> Tensor:
        """An `Index` holds ids, as does what is no number. Other integers are rows."""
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
        return read_nodes('X', nodes, self._samples, self._samples.num_nodes).cpu()

    def _fit(
        self,
        X: ArrayLike,
        y: Tensor,
        sample_weight: ArrayLike | None,
        unknown: float,
        classes: Any = None,
    ) -> 'Bound':
        nodes = self._nodes(X)
        graph = copy.copy(self.graph)
        store = node_store(graph, self.node_type or NODE)
        size = self._samples.num_nodes
        estimator = clone(self.estimator)
        if len(nodes) != len(y):
            raise ValueError(f"'X' has {len(nodes)} nodes, but 'y' has {len(y)} labels")
        weights = None
        if sample_weight is not None:  # Those of a node that is listed twice add up.
            given = read_weights(sample_weight, len(nodes))
            weights = given.new_zeros(size).index_add_(0, nodes, given)
            nodes = nodes[given > 0]
            y = y[given > 0]
        store.y = y.new_full((size, *y.shape[1:]), unknown).index_put_((nodes,), y)
        store.class_names = classes
        nodes = nodes.unique()
        is_held = self._held_out(
            graph, nodes, torch.zeros_like(nodes) if classes is None else store.y[nodes]
        )
        store.node_names = None  # From here on, all nodes are rows.
        store.train_mask = index_to_mask(nodes[~is_held], size)
        store.val_mask = index_to_mask(nodes[is_held], size)
        self.estimator_ = estimator.fit(graph, sample_weight=weights)
        self.graph_ = graph
        self.n_features_in_ = 1
        return self

    def _held_out(self, data: AnyGraph, nodes: Tensor, strata: Tensor) -> Tensor:
        """`[n]`: the nodes to validate on. With times, they are the latest."""
        time_attr = self.estimator.settings['time_attr']
        if self.node_type is not None or time_attr not in ('auto', None):
            graph = Graph(data)
            if (time_attr := find_time_attr(graph, time_attr)) is not None:
                times = Times(graph, time_attr).examples[nodes]
                if len(times.unique()) > 1:
                    return by_time(times, [VALIDATION_SHARE])[1]
        return held_out(strata, [VALIDATION_SHARE], self.estimator.seed)[0]

    def _call(self, method: str, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        nodes, at = self._nodes(X).unique(return_inverse=True)
        return getattr(self.estimator_, method)(self.graph_, nodes).cpu()[at].numpy()

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """By the estimator's `metric`."""
        check_is_fitted(self)
        fitted = self.estimator_._fitted
        nodes = self._nodes(X)
        logits = self.estimator_._infer(fitted.encoder._read(self.graph_), nodes, None).cpu()
        task = fitted.task
        labels = task.encode(self._labels(nodes, y))
        weights = torch.ones(len(nodes))
        if sample_weight is not None:
            weights = read_weights(sample_weight, len(nodes))
        counts = task.is_known(labels) & (weights > 0)
        metric = fitted.settings.metric_for(task)
        return evaluate(metric, task, logits[counts], labels[counts], relative(weights[counts]))

    def _labels(self, nodes: Tensor, y: ArrayLike) -> Labels:
        return Labels(nodes, as_tensor('y', y))


class BoundClassifier(Bound, ClassifierMixin, BaseEstimator):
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
            return self._fit(X, as_tensor('y', y).float(), sample_weight, UNKNOWN)
        if is_missing(y).any():
            raise ValueError("'y' has missing labels: leave their nodes out of 'X'")
        check_classification_targets(y)
        self.classes_, codes = np.unique(y.reshape(-1), return_inverse=True)
        return self._fit(X, torch.from_numpy(codes), sample_weight, UNKNOWN, tuple(self.classes_))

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
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Bound:
        return self._fit(X, as_tensor('y', y).double(), sample_weight, torch.nan)

    def predict(self, X: ArrayLike) -> np.ndarray:
        return self._call('predict', X)
