"""The classifier and the regressor."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..files import PathLike
from ..graph.dates import Duration
from ..selection import NeighborTable
from ..tasks import MultiLabel
from ..typing import ClassWeight, Graphs, Metric, NodeSet
from .estimator import Estimator
from .params import named_arguments


class Node2GridsClassifier(Estimator):
    r"""Trains on untransformed graphs, and predicts classes or several labels a node.

    Args:
        preset: :obj:`'default'`, :obj:`'best'` or :obj:`'paper'`. To repeat experiments, it is
            :obj:`'paper/NAME'` or :obj:`'tuned/NAME'` for :obj:`cora`,
            :obj:`citeseer`, :obj:`pubmed` and :obj:`ppi`, or :obj:`'paper/amazon2m'`.
        seed: On the CPU, the same seed gives the same result.
            (default: drawn from torch's generator)
        device: Where to train and predict. (default: the GPU, if there is one)
        progress: Whether to show a progress bar.
        work_dir: A folder for the sorted edges and the means of a large :obj:`Data`. They are kept
            there for later calls, and shared among processes. (default: memory, if they fit)
        net: :obj:`'context'`, :obj:`'mean'` or :obj:`'paper'`. Here and in the settings down to
            :obj:`lr`, :obj:`'auto'` leaves the choice to the preset.
        k: The number of slots.
        theta: The weight of the centre in each slot.
        rank: How slots are chosen: by :obj:`'degree'`, or by a random :obj:`'walk'`.
        flow: The edges that a node reads: :obj:`'source_to_target'`, :obj:`'target_to_source'`
            or :obj:`'both'`. On directed edges, :obj:`'auto'` takes both, unless one direction
            is clearly better on validation.
        epochs: The most epochs.
        patience: Training stops after so many epochs without progress, or with :obj:`None` never.
        batch_size: The labelled nodes in a step.
        hidden_channels: The width of the dense layers.
        dropout: The dropout rate after the dense layers.
        lr: The learning rate.
        weight_decay: The optimiser's weight decay. (default: the preset's)
        scaling: :obj:`'auto'`, :obj:`'none'`, :obj:`'l1'`, :obj:`'l2'` or :obj:`'standard'`.
            (default: the preset's)
        metric: What chooses the epoch: a name of scikit-learn's, or a callable.
        class_weight: :obj:`'balanced'`, or a mapping from classes to weights.
        missing: :obj:`'mean'` fills NaN in :obj:`x`, and :obj:`'error'` refuses it.
            :obj:`'auto'` fills the gaps of :func:`from_pandas` only.
        use_labels: Whether the labels under :obj:`train_mask` may be part of the input.
        summaries: Whether means over all neighbours may be part of the input.
        inductive: Whether training reads only the subgraph of the training nodes.
        split: The column to take from masks of shape :obj:`[N, splits]`.
        node_type: The type of a :obj:`HeteroData` to predict. (default: the one with :obj:`y`)
        use_edge_attr: Whether :obj:`edge_attr` may be read.
        use_edge_type: Whether :obj:`edge_type` and :obj:`node_type` of a :obj:`Data` may be.
        time_attr: The attribute with the times of nodes or edges. A node then reads nothing that
            is later than itself. :obj:`'auto'` takes :obj:`time` and :obj:`edge_time`.
        include_cutoff: Whether a node reads what has exactly its own time. (default: not in a
            graph of :func:`from_tables`, but in any other)
        label_delay: With times, how long a label takes to be known, as a number or a
            :obj:`timedelta`. Without it, no label is input.
        **settings: Advanced settings, such as :obj:`depth` or :obj:`optimizer`. The manual's page
            on the API lists them.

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

    def __init__(
        self,
        preset: str = 'default',
        *,
        seed: int | None = None,
        device: torch.device | str | None = None,
        progress: bool = True,
        work_dir: PathLike | None = None,
        net: str = 'auto',
        k: int | str = 'auto',
        theta: float | str = 'auto',
        rank: str = 'auto',
        flow: str = 'auto',
        epochs: int | str = 'auto',
        patience: int | str | None = 'auto',
        batch_size: int | str = 'auto',
        hidden_channels: int | str = 'auto',
        dropout: float | str = 'auto',
        lr: float | str = 'auto',
        weight_decay: float | str | None = None,
        scaling: str | None = None,
        metric: Metric = 'auto',
        class_weight: ClassWeight | None = None,
        missing: str = 'auto',
        use_labels: bool = True,
        summaries: bool = True,
        inductive: bool | str = 'auto',
        split: int = 0,
        node_type: str | None = None,
        use_edge_attr: bool = True,
        use_edge_type: bool = True,
        time_attr: str | None = 'auto',
        label_delay: Duration | None = None,
        include_cutoff: bool | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(named_arguments(locals()) | settings)

    @property
    def classes_(self) -> np.ndarray:
        """What each column of :meth:`predict_proba`, and each id of :meth:`predict`, stands for."""
        task = self._fitted.task
        if task.names is None:
            return np.arange(task.out_channels)
        return np.array(task.names, None if len(set(map(type, task.names))) == 1 else object)

    def predict_proba(
        self,
        data: Graphs,
        nodes: NodeSet | None = None,
        *,
        table: NeighborTable | None = None,
        check: bool = True,
    ) -> Tensor:
        r"""Returns probabilities of shape :obj:`[n, c]`. The arguments are :meth:`predict`'s."""
        return self._fitted.task.outputs(self._infer(*self._read(data, nodes, table, check), table))

    def _columns(self, logits: Tensor) -> dict[Any, Any]:
        task, classes = self._fitted.task, self.classes_
        columns = dict(zip(classes.tolist(), task.outputs(logits).numpy().T, strict=True))
        if isinstance(task, MultiLabel):
            return columns
        return {'prediction': classes[logits.argmax(1).numpy()], **columns}


class Node2GridsRegressor(Estimator):
    r"""Predicts one or several real values a node, in the units of :obj:`y`.

    :obj:`y` has shape :obj:`[N]` or :obj:`[N, t]`, with NaN where a value is unknown.
    The arguments are those of :class:`Node2GridsClassifier`, but for :obj:`class_weight`.

    Args:
        loss: :obj:`'squared_error'` learns the mean, and :obj:`'absolute_error'` the median.
            :obj:`'huber'` lies between them. :obj:`'poisson'` learns the mean of a :obj:`y`
            of at least 0, and predicts positive values. The default :obj:`metric` follows it:
            :obj:`'r2'`, the negative mean absolute error, or the negative Poisson deviance.

    Example:
        >>> from pyg_node2grids import Node2GridsRegressor
        >>> from pyg_node2grids.datasets import simulated_graph
        >>> data = simulated_graph(300, num_features=10, num_train=200)
        >>> data.y = 100 * data.x[:, 0] + data.x[:, 1]
        >>> Node2GridsRegressor(seed=0, epochs=5, progress=False).fit(data).predict(data).shape
        torch.Size([300])
    """

    _is_regressor = True

    def __init__(
        self,
        preset: str = 'default',
        *,
        seed: int | None = None,
        device: torch.device | str | None = None,
        progress: bool = True,
        work_dir: PathLike | None = None,
        net: str = 'auto',
        k: int | str = 'auto',
        theta: float | str = 'auto',
        rank: str = 'auto',
        flow: str = 'auto',
        epochs: int | str = 'auto',
        patience: int | str | None = 'auto',
        batch_size: int | str = 'auto',
        hidden_channels: int | str = 'auto',
        dropout: float | str = 'auto',
        lr: float | str = 'auto',
        weight_decay: float | str | None = None,
        scaling: str | None = None,
        metric: Metric = 'auto',
        loss: str = 'squared_error',
        missing: str = 'auto',
        use_labels: bool = True,
        summaries: bool = True,
        inductive: bool | str = 'auto',
        split: int = 0,
        node_type: str | None = None,
        use_edge_attr: bool = True,
        use_edge_type: bool = True,
        time_attr: str | None = 'auto',
        label_delay: Duration | None = None,
        include_cutoff: bool | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(named_arguments(locals()) | settings)

    def _columns(self, logits: Tensor) -> dict[Any, Any]:
        task = self._fitted.task
        values = task.predict(logits).reshape(len(logits), task.out_channels).numpy().T
        if task.out_channels == 1:
            return {'prediction': values[0]}
        return dict(zip(task.names or range(task.out_channels), values, strict=True))
