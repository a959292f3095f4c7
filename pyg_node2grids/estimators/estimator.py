"""All that the classifier and the regressor share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.explain import Explanation
from tqdm.auto import tqdm

from .. import devices, files
from ..checks import check_bool, check_graph, node_names
from ..labels import Labels
from ..metrics import check_metric, evaluate
from ..selection import NeighborTable
from ..tasks import Task
from ..training.graphs import Graphs
from ..training.group import Group, current_rank
from .checkpoint import read_checkpoint, read_model
from .explain import explain
from .export import grids_of_nodes, transformed_graph
from .fitted import Fitted
from .params import Params
from .run import Run
from .settings import storable

Self = TypeVar('Self', bound='Estimator')
Callback = Callable[[dict[str, float]], Any]


class NotFittedError(RuntimeError, AttributeError):
    """An `AttributeError` too, so that `hasattr(estimator, 'classes_')` is false."""


class Estimator(Params, ABC):
    _result: Fitted | None = None
    _tasks: tuple[type[Task], ...]

    @staticmethod
    @abstractmethod
    def _task_of(parts: Sequence[Labels]) -> Task: ...

    @abstractmethod
    def _columns(self, logits: Tensor) -> dict[Any, Any]:
        """Those of `predict_frame`."""

    @property
    def model(self) -> Any:
        """The net with the best weights. It expects the grids of :meth:`transform`."""
        return self._fitted.model

    @property
    def history(self) -> list[dict[str, float]]:
        """For each epoch: :obj:`epoch`, :obj:`loss`, :obj:`val_loss` and :obj:`val_score`."""
        return [] if self._result is None else self._result.history

    @property
    def _fitted(self) -> Fitted:
        if self._result is None:
            raise NotFittedError("The estimator is not trained yet: call 'fit' or 'load' first")
        return self._result

    def _keep(self, fitted: Fitted | None) -> None:
        if fitted is not None:
            self._result, self._chosen = fitted, fitted.settings

    def fit(
        self: Self,
        data: Any,
        val_data: Any = None,
        *,
        checkpoint: files.PathLike | None = None,
        callback: Callback | None = None,
        warm_start: bool = False,
    ) -> Self:
        r"""Trains, stops early on validation, and keeps the best weights.

        However it ends, with Ctrl-C or an error too, the estimator keeps the best
        weights so far. Under :obj:`torchrun`, every rank calls this with the same data.

        Args:
            data: A graph with :obj:`train_mask` and :obj:`val_mask`, or a list
                or dataset of graphs. Labels outside the masks are never read.
            val_data: Graphs to validate on, in place of :obj:`data.val_mask`.
            checkpoint: A file to write after every epoch, and to resume from
                if it exists.
            callback: Gets each new entry of :attr:`history`. A true result stops training.
            warm_start: Whether to go on from the fitted weights, scaling and classes.
        """
        if callback is not None and not callable(callback):
            raise TypeError(f"'callback' must be callable (got {callback!r})")
        start = self._result if check_bool('warm_start', warm_start) else None
        group = Group(self.device, self.settings['distributed'])
        with group.naming_failures(), devices.current(self.device), torch.enable_grad():
            saved = group.from_first(
                lambda: None if checkpoint is None else read_checkpoint(checkpoint)
            )
            options = {'with_fingerprint': checkpoint is not None or group.size > 1}
            run = group.on_all(
                lambda: Run(
                    self, data, val_data, self._task_of, group, start=start, saved=saved, **options
                )
            )
            if group.size > 1:
                group.check_same(run.signature())
            seed = group.from_first(lambda: None if self.seed is None else int(self.seed))
            if saved is not None and checkpoint is not None:
                run.resume(checkpoint, saved, seed)
            else:
                run.seed = group.from_first(
                    lambda: int(torch.randint(2**62, ())) if seed is None else seed
                )
            try:
                self._train(run, checkpoint, callback)
                self._keep(run.result())
            except BaseException:
                self._keep(run.result())
                raise
        run.warn_of_missed_classes(self._fitted)
        return self

    def _train(
        self, run: Run, checkpoint: files.PathLike | None, callback: Callback | None
    ) -> None:
        def write(path: files.PathLike) -> None:
            fitted = run.result()
            assert fitted is not None
            files.write(path, self._content(fitted) | {'training': run.state_dict()})

        with tqdm(
            total=sum(recipe.epochs for recipe in run.recipes),
            initial=run.num_epochs,
            unit='epoch',
            disable=not self.progress or run.group.rank != 0,
        ) as bar:
            for entry in run.epochs():
                if checkpoint is not None:
                    run.group.from_first(partial(write, checkpoint))
                bar.set_postfix({k: v for k, v in entry.items() if k != 'epoch'}, refresh=False)
                bar.update()
                if run.group.from_first(lambda: bool(callback and callback(entry))):  # noqa: B023
                    return

    def _infer(self, graphs: Graphs, nodes: Tensor, table: Any, embeds: bool = False) -> Tensor:
        fitted = self._fitted
        found = fitted.node_set(graphs, nodes, fitted.topology(graphs, table, self.device))
        return fitted.infer(found, self.device, embeds)

    def _read(self, data: Any, nodes: Any, table: NeighborTable | None) -> tuple[Graphs, Tensor]:
        graphs = self._fitted.read(data, table)
        return graphs, graphs.nodes(nodes, self._fitted.settings.split)

    def predict(
        self, data: Any, nodes: Any = None, *, table: NeighborTable | None = None
    ) -> Tensor:
        r"""Returns class ids :obj:`[n]`, zeros and ones :obj:`[n, c]`, or a regression's values.

        Args:
            data: A graph, or a list or dataset of graphs. The labels under its
                :obj:`train_mask`, if it has one, are part of the input.
            nodes: Ids, a mask, or a mask's name, in the concatenation of the graphs.
                The result follows their order. (default: all)
            table: Supplies the edges, so that only those near :obj:`nodes` are read.
        """
        return self._fitted.task.predict(self._infer(*self._read(data, nodes, table), table))

    def embed(self, data: Any, nodes: Any = None, *, table: NeighborTable | None = None) -> Tensor:
        r"""Returns the input of the last layer, of shape :obj:`[n, hidden_channels]`."""
        return self._infer(*self._read(data, nodes, table), table, embeds=True)

    def predict_frame(
        self, data: Any, nodes: Any = None, *, table: NeighborTable | None = None
    ) -> Any:
        r"""Returns the predictions as a :class:`pandas.DataFrame`, indexed by the nodes' names."""
        import pandas

        graphs, ids = self._read(data, nodes, table)
        index = pandas.Index(ids.numpy(), name='node')
        if graphs.has('node_names'):
            pairs = zip(graphs.graphs, graphs.sizes, strict=True)
            first, *others = (node_names(graph, torch.arange(size)) for graph, size in pairs)
            index = (first.append(others) if others else first)[ids.numpy()]
        return pandas.DataFrame(self._columns(self._infer(graphs, ids, table).cpu()), index)

    def score(self, data: Any, nodes: Any = None, metric: Any = None) -> float:
        r"""Scores those of :obj:`nodes` that have a label. Higher is better.

        Args:
            nodes: As for :meth:`predict`. By default all, the training nodes too.
            metric: A name or a callable. (default: the estimator's :obj:`metric`)
        """
        task = self._fitted.task
        check_metric('auto' if metric is None else metric)
        if metric in (None, 'auto'):
            metric = self._fitted.settings.metric_for(task)
        graphs, ids = self._read(data, nodes, None)
        ids = ids.sort().values
        y = task.encode(graphs.labels(ids))
        if not (known := task.is_known(y)).any():
            raise ValueError("None of 'nodes' has a label to score")
        return evaluate(metric, task, self._infer(graphs, ids[known], None), y[known])

    def explain(self, data: Data, node: Any, *, target: Any = None) -> Explanation:
        r"""Returns which nodes and features moved the prediction for :obj:`node`.

        :obj:`node_mask`, of shape :obj:`[N, f]`, has the signed effect of each feature of each
        node, by integrated gradients, and :obj:`label_mask` that of each node's label.
        :obj:`edge_mask` has, from 0 to 1, the size of the effect that comes along each edge.

        Args:
            target: The class, label or column of :obj:`y` to explain.
                (default: the most likely class or label, or the first column)
        """
        graphs, ids = self._read(check_graph(data), node if torch.is_tensor(node) else [node], None)
        if len(ids) != 1:
            raise ValueError(f"'node' must be one node (got {len(ids)})")
        return explain(self._fitted, graphs, ids, target, self.device)

    def transform(
        self,
        data: Data,
        *,
        materialize: bool = True,
        nodes: Any = None,
        table: NeighborTable | None = None,
    ) -> Data:
        r"""Returns a copy of the graph as :attr:`model` expects it: scaled, and with grids.

        Its :obj:`x` is dense and in memory. With :obj:`nodes` or :obj:`table`, the result
        has only :obj:`grid` and :obj:`n_id`, of just those nodes.
        """
        fitted, materialize = self._fitted, check_bool('materialize', materialize)
        graphs, ids = self._read(check_graph(data), nodes, table)
        found = fitted.node_set(graphs, ids, fitted.topology(graphs, table, self.device))
        if nodes is None and table is None:
            return transformed_graph(fitted, data, found, materialize)
        return grids_of_nodes(fitted, found, materialize)

    def bind(self, data: Data) -> Any:
        r"""Returns a scikit-learn estimator on this graph. Its :obj:`X` is :obj:`[n, 1]` ids.

        It reads no label of :obj:`data`, and prepares what does not depend on labels once.
        """
        from .bound import bind

        return bind(self, check_graph(data))

    def _content(self, fitted: Fitted) -> dict[str, Any]:
        params = {key: storable(value) for key, value in self._overrides().items()}
        return fitted.to_dict() | {'params': {'preset': self._preset, **params}}

    def save(self, path: files.PathLike) -> None:
        r"""Writes weights, settings and scaling, atomically. Among several ranks, 0 writes."""
        content = self._content(self._fitted)
        if not self.settings['distributed'] or current_rank() == 0:
            files.write(path, content)

    @classmethod
    def load(
        cls: type[Self], path: files.PathLike, *, device: torch.device | str | None = None
    ) -> Self:
        r"""Opens a saved model, or the best weights of a checkpoint. No code in it is run."""
        fitted, saved = read_model(path, devices.resolve(device))
        if not isinstance(fitted.task, cls._tasks):
            other = 'Regressor' if 'Classifier' in cls.__name__ else 'Classifier'
            raise ValueError(f"'{path}' holds a 'Node2Grids{other}', not a '{cls.__name__}'")
        params = {key: value for key, value in saved['params'].items() if key != 'backend'}
        estimator = cls(device=device, **params)
        estimator._keep(fitted)
        return estimator
