"""All that the classifier and the regressor share."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.explain import Explanation
from tqdm.auto import tqdm

from .. import devices, files
from ..checks import check_bool, warn
from ..compat.estimators import ATTRIBUTES, upgrade_state
from ..compat.formats import upgrade
from ..encoding.encoder import GridEncoder
from ..graph.graph import Graph
from ..graph.stores import check_graph
from ..selection import NeighborTable
from ..tasks import evaluate
from ..tasks.metrics import check_metric
from ..training.group import Group, current_rank
from ..typing import Graphs, Metric, Nodes
from .checkpoint import Checkpoint, read_model
from .explain import explain
from .export import grids_by_block, grids_of_nodes, transformed_graph
from .params import Params
from .run import Run
from .trained import TrainedModel

Self = TypeVar('Self', bound='Estimator')
Callback = Callable[[dict[str, float]], object]


class NotFittedError(RuntimeError, AttributeError):
    """An `AttributeError` too, so that `hasattr(estimator, 'classes_')` is false."""


class Estimator(Params):
    _result: TrainedModel | None = None

    @abstractmethod
    def _columns(self, logits: Tensor) -> dict[Any, Any]:
        """The columns of `predict_frame` by their names, from logits of shape `[n, c]`."""

    @property
    def model(self) -> Any:
        """The net with the best weights. It takes the output of :attr:`encoder` or `transform`."""
        return self._fitted.model

    @property
    def encoder(self) -> GridEncoder:
        """The fitted :class:`GridEncoder`, which maps a graph to the input of :attr:`model`."""
        encoder = self._fitted.encoder
        encoder._device = self.device
        return encoder

    @property
    def history(self) -> list[dict[str, float]]:
        """For each epoch: :obj:`epoch`, :obj:`loss`, :obj:`val_loss` and :obj:`val_score`."""
        return [] if self._result is None else self._result.history

    @property
    def _fitted(self) -> TrainedModel:
        if self._result is None:
            raise NotFittedError("The estimator is not trained yet: call 'fit' or 'load' first")
        return self._result

    def __sklearn_is_fitted__(self) -> bool:
        return self._result is not None

    def _keep(self, fitted: TrainedModel | None) -> None:
        if fitted is not None:
            self._result, self._chosen = fitted, fitted.settings

    def fit(
        self: Self,
        data: Graphs,
        val_data: Graphs | None = None,
        *,
        checkpoint: files.PathLike | None = None,
        callback: Callback | None = None,
        warm_start: bool = False,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        r"""Trains, stops early on validation, and keeps the best weights.

        However it ends, with Ctrl-C or an error too, the estimator keeps the best
        weights so far. Under :obj:`torchrun`, every rank calls this with the same data.

        Args:
            data: A graph with :obj:`train_mask` and :obj:`val_mask`, or a list
                or dataset of graphs. Labels outside the masks are never read.
            val_data: Graph to validate on, in place of :obj:`data.val_mask`.
            checkpoint: A file to write after every epoch, and to resume from
                if it exists.
            callback: Gets each new entry of :attr:`history`. A true result stops training.
            warm_start: Whether to go on from the fitted weights, scaling and classes.
            sample_weight: How much each node of :obj:`data` counts, in training and in
                validation, of shape :obj:`[N]`. Only their ratios matter.
        """
        if callback is not None and not callable(callback):
            raise TypeError(f"'callback' must be callable (got {callback!r})")
        start = self._result if check_bool('warm_start', warm_start) else None
        group = Group(self.device, self.settings['distributed'])
        with group.naming_failures(), devices.current(self.device), torch.enable_grad():
            run = self._prepare(data, val_data, sample_weight, group, start, checkpoint)
            if start is not None and run.is_done:
                warn(
                    f"The checkpoint '{checkpoint}' is of a finished run, so no epoch is trained. "
                    'Its model is taken. For a new warm start, choose another path or delete it'
                )
            try:
                self._train(run, checkpoint, callback)
            finally:
                self._keep(run.result())
        run.warn_of_missed_classes(self._fitted)
        return self

    def _prepare(
        self,
        data: Graphs,
        val_data: Graphs | None,
        sample_weight: ArrayLike | None,
        group: Group,
        start: TrainedModel | None,
        path: files.PathLike | None,
    ) -> Run:
        """Reads and encodes the graph. All ranks end with the same run, or with an error."""
        checkpoint = None if path is None else group.from_first(partial(Checkpoint.read, path))
        make_run = partial(
            Run,
            self,
            data,
            val_data,
            group,
            start=start,
            checkpoint=checkpoint,
            sample_weight=sample_weight,
        )
        run = group.on_all(partial(make_run, with_fingerprint=path is not None or group.size > 1))
        if group.size > 1:
            group.check_same(run.signature())
        if checkpoint is None:
            run.seed = group.from_first(self._draw_seed)
        return run

    def _draw_seed(self) -> int:
        return int(torch.randint(2**62, ()) if self.seed is None else self.seed)

    def _train(self, run: Run, path: files.PathLike | None, callback: Callback | None) -> None:
        def write(path: files.PathLike) -> None:
            model = run.result()
            assert model is not None
            files.write(path, self._content(model) | {'training': run.state_dict()})

        def stops(entry: dict[str, float]) -> bool:
            return callback is not None and bool(callback(entry))

        with tqdm(
            total=sum(recipe.epochs for recipe in run.recipes),
            initial=run.num_epochs,
            unit='epoch',
            disable=not self.progress or run.group.rank != 0,
        ) as bar:
            for entry in run.epochs():
                if path is not None:
                    run.group.from_first(partial(write, path))
                bar.set_postfix({k: v for k, v in entry.items() if k != 'epoch'}, refresh=False)
                bar.update()
                if run.group.from_first(partial(stops, entry)):
                    return

    def _read(
        self, data: Graphs, nodes: Nodes | None, table: NeighborTable | None
    ) -> tuple[Graph, Tensor]:
        graph = self.encoder._read(data, table)
        return graph, graph.nodes(nodes, self._fitted.settings.split)

    def _infer(
        self, graph: Graph, nodes: Tensor, table: NeighborTable | None, embeds: bool = False
    ) -> Tensor:
        """The logits of `nodes`, or their embeddings."""
        model = self._fitted.on(self.device)
        # It saves a tenth of a few nodes' time. Without a table, the graph may keep what is made.
        with nullcontext() if table is None else torch.inference_mode():
            out = model.infer(self.encoder._encode(graph, nodes, table), self.device, embeds)
        return out if table is None else out.clone()

    def predict(
        self, data: Graphs, nodes: Nodes | None = None, *, table: NeighborTable | None = None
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

    def embed(
        self, data: Graphs, nodes: Nodes | None = None, *, table: NeighborTable | None = None
    ) -> Tensor:
        r"""Returns the input of the last layer, of shape :obj:`[n, hidden_channels]`."""
        return self._infer(*self._read(data, nodes, table), table, embeds=True)

    def predict_frame(
        self, data: Graphs, nodes: Nodes | None = None, *, table: NeighborTable | None = None
    ) -> Any:
        r"""Returns the predictions as a :class:`pandas.DataFrame`, indexed by the nodes' names."""
        import pandas

        graph, ids = self._read(data, nodes, table)
        return pandas.DataFrame(
            self._columns(self._infer(graph, ids, table).cpu()), graph.names(ids)
        )

    def score(
        self, data: Graphs, nodes: Nodes | None = None, metric: Metric | None = None
    ) -> float:
        r"""Scores those of :obj:`nodes` that have a label. Higher is better.

        Args:
            nodes: As for :meth:`predict`. By default all, the training nodes too.
            metric: A name or a callable. (default: the estimator's :obj:`metric`)
        """
        task = self._fitted.task
        check_metric('auto' if metric is None else metric)
        if metric in (None, 'auto'):
            metric = self._fitted.settings.metric_for(task)
        graph, ids = self._read(data, nodes, None)
        ids = ids.sort().values
        y = task.encode(graph.labels(ids))
        if not (known := task.is_known(y)).any():
            raise ValueError("None of 'nodes' has a label to score")
        return evaluate(metric, task, self._infer(graph, ids[known], None), y[known])

    def explain(self, data: Data | HeteroData, node: Any, *, target: Any = None) -> Explanation:
        r"""Returns which nodes and features moved the prediction for :obj:`node`.

        :obj:`node_mask`, of shape :obj:`[N, f]`, has the signed effect of each feature of each
        node, by integrated gradients, and :obj:`label_mask` that of each node's label.
        :obj:`edge_mask` has, from 0 to 1, the size of the effect that comes along each edge.
        :obj:`block_effects` has the effect of each block by its name. A model of a
        :obj:`HeteroData` or of times gives only that.

        Args:
            target: The class, label or column of :obj:`y` to explain.
                (default: the most likely class or label, or the first column)
        """
        is_one = isinstance(node, (str, tuple)) or not hasattr(node, '__len__')
        graph, ids = self._read(check_graph(data, typed=True), [node] if is_one else node, None)
        if len(ids) != 1:
            raise ValueError(f"'node' must be one node (got {len(ids)})")
        return explain(self._fitted, graph, ids, target, self.device)

    def transform(
        self,
        data: Data | HeteroData,
        *,
        materialize: bool = True,
        nodes: Nodes | None = None,
        table: NeighborTable | None = None,
    ) -> Data:
        r"""Returns a copy of the graph as :attr:`model` expects it: scaled, and with grids.

        Its :obj:`x` is dense and in memory. With :obj:`nodes` or :obj:`table`, the result
        has only :obj:`grid` and :obj:`n_id`, of just those nodes. So has that of a
        :obj:`HeteroData` or of times, whose :obj:`grid` is a dict of tensors by block.
        """
        materialize = check_bool('materialize', materialize)
        graph, ids = self._read(check_graph(data, typed=True), nodes, table)
        grids = self.encoder._encode(graph, ids, table)
        if not self.encoder._state.is_plain:
            return grids_by_block(grids)
        if nodes is None and table is None:
            return transformed_graph(data, grids, self.encoder._state, materialize)
        return grids_of_nodes(grids, materialize)

    def bind(self, data: Data | HeteroData) -> Any:
        r"""Returns a scikit-learn estimator on this graph. Its :obj:`X` is :obj:`[n, 1]` ids.

        It reads no label of :obj:`data`, and prepares what does not depend on labels once.
        """
        from .bound import bind

        return bind(self, check_graph(data, typed=True))

    def _content(self, model: TrainedModel) -> dict[str, Any]:
        return model.to_dict() | {'params': self._stored_call()}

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

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds what a file does, and no internal class, so it opens in later releases."""
        model = None
        live = {}
        if self._result is not None:
            model = {'version': files.VERSION, **self._result.to_dict()}
            settings = self._result.settings  # A file holds neither of these.
            live = {'metric': settings.metric, 'backend': settings.backend}
        return {
            'params': self.get_params(),
            'model': model,
            'live': live,
            'is_changed': self._chosen is None,  # By `set_params`, since the last fit.
            'others': {key: value for key, value in vars(self).items() if key not in ATTRIBUTES},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrade_state(state)
        Params.__init__(self, **state['params'])
        if state['model'] is not None:
            self._keep(
                TrainedModel.from_dict(upgrade(state['model']), self.device, **state['live'])
            )
        if state['is_changed']:
            self._chosen = None
        vars(self).update(state['others'])
