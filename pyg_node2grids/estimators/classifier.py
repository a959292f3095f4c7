"""Node classification in three lines."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..selection import NeighborTable
from ..tasks import Classes, Labels, MultiLabel, Task, classification
from ..typing import Graphs, Nodes
from .estimator import Estimator
from .settings import Settings


class Node2GridsClassifier(Estimator):
    r"""Trains on untransformed graphs, and predicts classes or several labels a node.

    Args:
        preset: :obj:`'default'`, :obj:`'best'`, those of earlier releases
            (:obj:`'default/v1'`, :obj:`'default/v2'`, :obj:`'best/v2'`),
            :obj:`'paper/NAME'` or :obj:`'tuned/NAME'` for :obj:`cora`,
            :obj:`citeseer`, :obj:`pubmed` and :obj:`ppi`, or :obj:`'paper/amazon2m'`.
        seed: On the CPU, the same seed gives the same result.
            (default: drawn from torch's generator)
        device: Where to train and predict. (default: the GPU, if there is one)
        progress: Whether to show a progress bar.
        use_labels: Whether the labels under :obj:`train_mask` may be part of the input.
        summaries: Whether means over all neighbours may be part of the input.
        rank: :obj:`'degree'` or :obj:`'walk'`, in place of the preset's choice.
        metric: What chooses the epoch: a name of scikit-learn's, or a callable.
        class_weight: :obj:`'balanced'`, or a mapping from classes to weights.
        missing: :obj:`'mean'` fills NaN in :obj:`x`, and :obj:`'error'` refuses it.
            :obj:`'auto'` fills the gaps of :func:`from_pandas` only.
        node_type: The type of a :obj:`HeteroData` to predict. (default: the one with :obj:`y`)
        use_edge_attr: Whether :obj:`edge_attr` may be read.
        use_edge_type: Whether :obj:`edge_type` and :obj:`node_type` of a :obj:`Data` may be.
        time_attr: The attribute with the times of nodes or edges. A node then reads nothing that
            is later than itself. :obj:`'auto'` takes the times of :func:`from_tables` only.
        label_delay: With times, how long a label takes to be known, as a number or a
            :obj:`timedelta`. Without it, no label is input.
        **overrides: Settings that replace the preset's, such as :obj:`k`,
            :obj:`hidden_channels`, :obj:`epochs` or :obj:`inductive`.

    Example:
        >>> from pyg_node2grids import Node2GridsClassifier
        >>> from pyg_node2grids.datasets import simulated_graph
        >>> data = simulated_graph(300, num_features=10, num_classes=3, num_train=200)
        >>> clf = Node2GridsClassifier(seed=0, epochs=20, progress=False).fit(data)
        >>> clf.predict_proba(data, [0, 5]).shape
        torch.Size([2, 3])
        >>> clf.score(data, 'test_mask') > 0.7
        True
    """

    _tasks = Classes, MultiLabel

    @staticmethod
    def _task_of(settings: Settings, parts: Sequence[Labels]) -> Task:
        return classification(parts)

    def _check(self, settings: Settings) -> None:
        if settings.loss != Settings.loss:
            raise ValueError("'loss' is for the regressor: a classifier learns by cross-entropy")

    @property
    def classes_(self) -> np.ndarray:
        """What each column of :meth:`predict_proba`, and each id of :meth:`predict`, stands for."""
        task = self._fitted.task
        if task.names is None:
            return np.arange(task.out_channels)
        return np.array(task.names, None if len(set(map(type, task.names))) == 1 else object)

    def predict_proba(
        self, data: Graphs, nodes: Nodes | None = None, *, table: NeighborTable | None = None
    ) -> Tensor:
        r"""Returns probabilities of shape :obj:`[n, c]`. The arguments are :meth:`predict`'s."""
        return self._fitted.task.outputs(self._infer(*self._read(data, nodes, table), table))

    def _columns(self, logits: Tensor) -> dict[Any, Any]:
        task, classes = self._fitted.task, self.classes_
        columns = dict(zip(classes.tolist(), task.outputs(logits).numpy().T, strict=True))
        if isinstance(task, MultiLabel):
            return columns
        return {'prediction': classes[task.predict(logits).numpy()], **columns}
