"""`Estimator`, which holds all that the classifier and the regressor share."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.explain import Explanation

from .. import devices, files
from ..checks import check_bool, check_choice, check_int
from ..compat.calls import upgrade_state
from ..compat.formats import upgrade
from ..encoding import GridEncoder
from ..encoding.dense import write_by_block, write_grid
from ..encoding.storage import transformed_graph
from ..graph import Graph, check_graph
from ..selection import NeighborTable
from ..tasks import Regression, evaluate
from ..tasks.metrics import check_metric
from ..training.group import current_rank
from ..typing import Graphs, Metric, NodeSet
from .explanation import explain
from .fit import Callback, Fit
from .model import Model, read_model
from .params import Params
from .reasons import feature_frame, reasons
from .report import report

Self = TypeVar('Self', bound='Estimator')
# An estimator's own attributes. A pickle keeps any others, such as a subclass's, as they are.
ATTRIBUTES = ('_params', '_call', '_chosen', '_result', 'seed', 'device', 'progress')


class NotFittedError(RuntimeError, AttributeError):
    """The estimator has no model yet.

    This is an `AttributeError` too, so that `hasattr(estimator, 'classes_')` is false.
    """


class Estimator(Params, ABC):
    """The base of the classifier and the regressor: fitting, predicting, explaining and saving."""

    _result: Model | None = None

    @abstractmethod
    def _columns(self, logits: Tensor) -> dict[Any, Any]:
        """Returns the columns of `predict_frame` by their names, from `[n, c]` logits."""

    @property
    def model(self) -> Any:
        """The net with the best weights. It takes the output of :attr:`encoder` or `transform`."""
        return self._fitted.model

    @property
    def encoder(self) -> GridEncoder:
        """The fitted :class:`GridEncoder`, which maps a graph to the input of :attr:`model`."""
        encoder = self._fitted.encoder
        encoder.device, encoder.work_dir = self.device, self._params['work_dir']
        return encoder

    @property
    def history(self) -> list[dict[str, float]]:
        """Each epoch's :obj:`epoch`, :obj:`loss`, :obj:`val_loss` and :obj:`val_score`."""
        return [] if self._result is None else self._result.history

    @property
    def _fitted(self) -> Model:
        """The trained `Model`. Reading it before `fit` raises a `NotFittedError`."""
        if self._result is None:
            raise NotFittedError("The estimator is not trained yet: call 'fit' or 'load' first")
        return self._result

    def __sklearn_is_fitted__(self) -> bool:
        return self._result is not None

    def _keep(self, fitted: Model | None) -> None:
        """Makes `fitted` the estimator's model, unless it is `None`."""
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

        With nothing to validate on, and enough labels, it first holds some out to learn how long
        to train, and then trains on all.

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
        fit = Fit(
            call=self._call,
            is_regressor=self._is_regressor,
            device=self.device,
            seed=self.seed,
            progress=self.progress,
            work_dir=self._params['work_dir'],
            start=start,
            keep=self._keep,
            content_of=self._content,
        )
        run = fit.run(data, val_data, sample_weight, checkpoint, callback)
        run.warn_of_missed_classes(self._fitted)
        return self

    def _read(
        self, data: Graphs, nodes: NodeSet | None, table: NeighborTable | None, check: bool
    ) -> tuple[Graph, Tensor]:
        """Returns the user's graph as the encoder reads it, and `nodes` as ids."""
        graph = self.encoder.read(data, table)
        ids = graph.target.select(nodes, self._fitted.settings.split)
        self.encoder.compare(graph, ids, check, table is not None)
        return graph, ids

    def _infer(
        self, graph: Graph, nodes: Tensor, table: NeighborTable | None, embeds: bool = False
    ) -> Tensor:
        """Returns the logits of `nodes`, or with `embeds` their embeddings."""
        model, encoder = self._fitted.on(self.device), self.encoder
        parts = encoder.parts(graph, nodes, self.progress) if table is None else [nodes]
        # A table serves a few nodes at a time, where inference mode saves a tenth of the latency.
        with nullcontext() if table is None else torch.inference_mode():
            grids = (encoder.encode(graph, part, table=table) for part in parts)
            out = list(map(partial(model.infer, device=self.device, embeds=embeds), grids))
        return out[0] if table is None and len(out) == 1 else torch.cat(out)

    def predict(
        self,
        data: Graphs,
        nodes: NodeSet | None = None,
        *,
        table: NeighborTable | None = None,
        check: bool = True,
    ) -> Tensor:
        r"""Returns class ids :obj:`[n]`, zeros and ones :obj:`[n, c]`, or a regression's values.

        Args:
            data: A graph, or a list or dataset of graphs. The labels under its
                :obj:`train_mask`, if it has one, are part of the input.
            nodes: Ids, a mask, or a mask's name, in the concatenation of the graphs.
                The result follows their order. (default: all)
            table: Supplies the edges, so that only those near :obj:`nodes` are read.
            check: Whether to compare tables with those of training, and to refuse a feed that has
                stopped, a history that is too short, or a column that is empty or in another unit.
        """
        return self._fitted.task.predict(self._infer(*self._read(data, nodes, table, check), table))

    def embed(
        self,
        data: Graphs,
        nodes: NodeSet | None = None,
        *,
        table: NeighborTable | None = None,
        check: bool = True,
    ) -> Tensor:
        r"""Returns the input of the last layer, of shape :obj:`[n, hidden_channels]`."""
        return self._infer(*self._read(data, nodes, table, check), table, embeds=True)

    def predict_frame(
        self,
        data: Graphs,
        nodes: NodeSet | None = None,
        *,
        table: NeighborTable | None = None,
        check: bool = True,
    ) -> Any:
        r"""Returns the predictions as a :class:`pandas.DataFrame`, indexed by the nodes' names."""
        import pandas

        graph, ids = self._read(data, nodes, table, check)
        logits = self._infer(graph, ids, table).cpu()
        return pandas.DataFrame(self._columns(logits), graph.target.names(ids))

    def forecast(
        self, source: Any, *, at: Any = None, entities: Any = None, check: bool = True
    ) -> Any:
        r"""Asks the :class:`Forecast` of training of a later database.

        The model reads the tables that it needs, by the keys, links and times that it has stored.

        Args:
            source: The database, in any form that :func:`read_tables` takes.
            at: The time to ask at. (default: just after the last event in :obj:`source`)
            entities: The ids to score, with or without an earlier event. (default: those that the
                :class:`Forecast` would ask about)
            check: As in :meth:`predict`.

        Returns:
            The frame of :meth:`predict_frame`, indexed by the entities' ids. Its
            :obj:`attrs['at']` is the time that was asked at.
        """
        check = check_bool('check', check)
        data = self.encoder.sources[0].latest_examples(source, at, entities, check)
        frame = self.predict_frame(data, 'latest_mask', check=check)
        frame.attrs['at'] = frame.index[0][-1]
        return frame.droplevel(-1)

    def feature_frame(
        self, data: Graphs, nodes: NodeSet | None = None, *, check: bool = True
    ) -> Any:
        r"""Returns the named columns of :meth:`reasons` in your units, as a :class:`DataFrame`.

        It has a row for each of :obj:`nodes`, and NaN where a column has no value. The names hold
        only letters, digits and underscores, so that other learners take them.
        """
        return feature_frame(self._fitted, *self._read(data, nodes, None, check), self.device)

    def score(
        self,
        data: Graphs,
        nodes: NodeSet | None = None,
        metric: Metric | None = None,
        *,
        check: bool = True,
    ) -> float:
        r"""Scores those of :obj:`nodes` that have a label. Higher is better.

        With times, it skips the rows that the model was trained on, and those whose labels overlap
        theirs, unless :obj:`nodes` is :obj:`'train_mask'`.

        Args:
            nodes: The nodes, in any form that :meth:`predict` takes.
                (default: :obj:`test_mask`, or all of a graph that has no masks)
            metric: A name, or a callable, whose own value is returned.
                (default: the estimator's :obj:`metric`, negated if it is a loss)
        """
        metric = check_metric('metric', 'auto' if metric is None else metric)
        _, _, logits, y = self._scored(data, nodes, check)
        if metric == 'auto':
            return self._fitted.score(logits, y)
        return evaluate(metric, self._fitted.task, logits, y)

    def _scored(
        self, data: Graphs, nodes: NodeSet | None, check: bool
    ) -> tuple[Graph, Tensor, Tensor, Tensor]:
        """Returns the graph, and the ids, logits and labels of the `nodes` that have a label."""
        task, graph = self._fitted.task, self.encoder.read(data)
        if nodes is None and graph.target.has('test_mask'):
            nodes = 'test_mask'
        elif nodes is None and graph.target.has('train_mask'):
            raise ValueError(
                "The graph has no 'test_mask', and its training nodes would score too high. Say "
                "which 'nodes' to score, such as 'val_mask'"
            )
        ids = graph.target.select(nodes, self._fitted.settings.split).sort().values
        y = task.encode(graph.target.labels(ids))
        if not (counts := task.is_known(y)).any():
            raise ValueError("None of 'nodes' has a label to score")
        trained = self.encoder.trained
        if trained is not None and not (isinstance(nodes, str) and nodes == 'train_mask'):
            counts &= ~trained.has_seen(graph, ids, self._fitted.settings.split)
        if not counts.any():
            raise ValueError(
                "The model was trained on all of these 'nodes', or on labels that overlap theirs, "
                "so they would score too high. Score later ones, or ask for 'train_mask'"
            )
        self.encoder.compare(graph, ids[counts], check)
        return graph, ids[counts], self._infer(graph, ids[counts], None), y[counts]

    def report(
        self,
        data: Graphs,
        nodes: NodeSet | None = 'test_mask',
        *,
        by: str | None = None,
        check: bool = True,
    ) -> Any:
        r"""Returns the usual scores of the model and of simple rules, as a :class:`DataFrame`.

        The rules are the training labels' mean, or under a robust loss their median, and with
        times the last and the mean label of each node's entity. Those read the labels that are
        :obj:`label_delay` old, or else the split's gap. Errors and losses are positive.
        For two classes, the header and :obj:`attrs['positive']` name the one that the average
        precision is of. Trained rows are skipped as in :meth:`score`.

        Args:
            by: With :obj:`'time'`, each date has rows of its own, and a column :obj:`count`.
        """
        is_by_time = check_choice('by', by, (None, 'time')) is not None
        return report(self._fitted, *self._scored(data, nodes, check), is_by_time)

    def reasons(
        self,
        data: Graphs,
        nodes: NodeSet | None = None,
        *,
        top: int | None = 3,
        target: Any = None,
        check: bool = True,
    ) -> Any:
        r"""Returns the columns that moved each prediction the most, as a :class:`DataFrame`.

        It has :obj:`top` rows for each node, strongest first: the name of a :obj:`column`, the
        node's :obj:`value` and the :obj:`typical` one, and the :obj:`effect` on the chance of
        :obj:`target` or in the units of :obj:`y`. Typical is the median among the graph's training
        nodes, or else all, and for zeros and ones the mean.

        Args:
            top: The number of columns for each node, or :obj:`None` for all but the words and the
                categories that it lacks.
            target: The class, label or column of :obj:`y` to explain.
                (default: each node's own most likely class or label, or the first column)
        """
        top = None if top is None else check_int('top', top, 1)
        return reasons(
            self._fitted, *self._read(data, nodes, None, check), top, target, self.device
        )

    def explain(
        self, data: Data | HeteroData, node: Any, *, target: Any = None, check: bool = True
    ) -> Explanation:
        r"""Returns which nodes and features moved the prediction for :obj:`node`.

        :obj:`node_mask`, of shape :obj:`[N, f]`, has the signed effect of each feature of each
        node, by integrated gradients, and :obj:`label_mask` that of each node's label.
        :obj:`edge_mask` has, from 0 to 1, the size of the effect that comes along each edge.
        :obj:`block_effects` has the effect of each block by its name. A model of a
        :obj:`HeteroData` gives only that, and one of times has each kept column's there.

        Args:
            target: The class, label or column of :obj:`y` to explain.
                (default: the most likely class or label, or the first column)
        """
        is_one = isinstance(node, (str, tuple)) or not hasattr(node, '__len__')
        graph, ids = self._read(
            check_graph(data, typed=True), [node] if is_one else node, None, check
        )
        if len(ids) != 1:
            raise ValueError(f"'node' must be one node (got {len(ids)})")
        return explain(self._fitted, graph, ids, target, self.device)

    def transform(
        self,
        data: Data | HeteroData,
        *,
        materialize: bool = True,
        nodes: NodeSet | None = None,
        table: NeighborTable | None = None,
        check: bool = True,
    ) -> Data:
        r"""Returns a copy of the graph as :attr:`model` expects it: scaled, and with grids.

        Its :obj:`x` has the scaled features, densely. With :obj:`nodes` or :obj:`table`, the result
        has only :obj:`grid` and :obj:`n_id`, of just those nodes. So has that of a
        :obj:`HeteroData` or of times, whose :obj:`grid` is a dict of tensors by block.
        """
        materialize = check_bool('materialize', materialize)
        graph, ids = self._read(check_graph(data, typed=True), nodes, table, check)
        grids = self.encoder.encode(graph, ids, table=table)
        grids = grids.moved(grids.x.device)
        if grids.shape[1] == 0:  # Without slots of features, one tensor would be mostly padding.
            grid: Any = write_by_block(grids)
        elif nodes is None and table is None:
            known = self.encoder.known(graph)
            return transformed_graph(data, grids, self.encoder.fusion, materialize, **known)
        else:
            grid = write_grid(grids.batch()) if materialize else grids.batch().compact(once=False)
        return Data(grid=grid, n_id=grids.centers, num_nodes=len(grids))

    def bind(self, data: Data | HeteroData) -> Any:
        r"""Returns a scikit-learn estimator on this graph. Its :obj:`X` is :obj:`[n, 1]` ids.

        It reads no label of :obj:`data`.
        """
        from .bound import bind

        return bind(self, check_graph(data, typed=True))

    def _content(self, model: Model) -> dict[str, Any]:
        """Returns what a saved model's file holds. A checkpoint adds the state of training."""
        return model.to_dict() | {'params': self._call.stored(), 'seed': self.seed}

    def save(self, path: files.PathLike) -> None:
        r"""Writes weights, settings and scaling, atomically. Among several ranks, 0 writes."""
        content = self._content(self._fitted)
        if not self._call.lead.distributed or current_rank() == 0:
            files.write(path, content)

    @classmethod
    def load(
        cls: type[Self],
        path: files.PathLike,
        *,
        device: torch.device | str | None = None,
        work_dir: files.PathLike | None = None,
    ) -> Self:
        r"""Opens a saved model, or the best weights of a checkpoint. No code in it is run."""
        fitted, saved = read_model(path, devices.resolve(device))
        if isinstance(fitted.task, Regression) != cls._is_regressor:
            other = 'Classifier' if cls._is_regressor else 'Regressor'
            raise ValueError(f"'{path}' holds a 'Node2Grids{other}', not a '{cls.__name__}'")
        params = {key: value for key, value in saved['params'].items() if key != 'backend'}
        params |= {} if work_dir is None else {'work_dir': work_dir}
        estimator = cls(seed=saved['seed'], device=device, **params)  # type: ignore[call-arg]
        estimator._keep(fitted)
        return estimator

    def __getstate__(self) -> dict[str, Any]:
        """Returns what a file holds, and no internal class, so later releases open a pickle."""
        model = None
        live = {}
        if self._result is not None:
            model = {'version': files.VERSION, **self._result.to_dict()}
            settings = self._result.settings  # A file holds no callable metric and no back end.
            live = {'metric': settings.metric, 'backend': settings.backend}
        return {
            'version': files.VERSION,
            'params': self.get_params(),
            'model': model,
            'live': live,
            'is_changed': self._chosen is None,  # Whether `set_params` ran since the last fit.
            'others': {key: value for key, value in vars(self).items() if key not in ATTRIBUTES},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrade_state(state)
        device = devices.if_present(state['params'].get('device'))
        Params.__init__(self, state['params'] | {'device': device})
        if state['model'] is not None:
            self._keep(Model.from_dict(upgrade(state['model']), self.device, **state['live']))
        if state['is_changed']:
            self._chosen = None
        vars(self).update(state['others'])
