"""Node regression."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..tasks import Labels, Regression, Task, regression
from .estimator import Estimator
from .settings import Settings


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

    _tasks = (Regression,)

    def __init__(
        self, preset: str = 'default', *, loss: str = 'squared_error', **options: Any
    ) -> None:
        super().__init__(preset, loss=loss, **options)

    @staticmethod
    def _task_of(settings: Settings, parts: Sequence[Labels]) -> Task:
        return regression(parts, settings.loss)

    def _check(self, settings: Settings) -> None:
        if settings.class_weight is not None:
            raise ValueError("'class_weight' is for the classifier: a regression has no classes")

    def _columns(self, logits: Tensor) -> dict[Any, Any]:
        task = self._fitted.task
        values = task.predict(logits).reshape(len(logits), task.out_channels).numpy().T
        if task.out_channels == 1:
            return {'prediction': values[0]}
        return dict(zip(task.names or range(task.out_channels), values, strict=True))
