"""Node classification in three lines."""

import copy
import dataclasses
import os
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data
from tqdm.auto import tqdm

from .. import devices
from ..checks import as_node_ids, check_graph, check_int, check_memory
from ..features import Features, Scaler, as_features, cost, sparse_if_it_pays
from ..nn import Node2GridsNet
from ..selection import NeighborTable
from ..training.feed import infer
from ..training.graphs import Graphs
from ..training.group import Group, current_rank
from ..training.loop import Trainer
from ..training.prepare import NodeSet, Problem, read_split
from . import files
from .assemble import make_feed, make_problem, make_trainer
from .checkpoint import Checkpoint
from .fitted import Fitted, restore_net
from .settings import Settings


class Node2GridsClassifier:
    r"""Trains a :class:`Node2GridsNet` on untransformed graphs, and predicts with it.

    Args:
        preset: :obj:`'default'`, :obj:`'paper/NAME'` or :obj:`'tuned/NAME'` for
            :obj:`cora`, :obj:`citeseer`, :obj:`pubmed` and :obj:`ppi`, or
            :obj:`'paper/amazon2m'`.
        seed: On the CPU, the same seed gives the same result.
            (default: drawn from torch's generator)
        device: Where to train and predict. (default: the GPU, if there is one)
        progress: Whether to show a progress bar.
        **overrides: Settings that replace the preset's, such as :obj:`k`,
            :obj:`hidden_channels`, :obj:`epochs` or :obj:`inductive`.
    """

    def __init__(
        self,
        preset: str = 'default',
        *,
        seed: int | None = None,
        device: torch.device | str | None = None,
        progress: bool = True,
        **overrides: Any,
    ) -> None:
        self._settings = Settings.from_preset(preset, **overrides)
        self.seed = None if seed is None else check_int('seed', seed, 0)
        self.device = devices.resolve(device)
        self.progress = progress
        self._result: Fitted | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of all settings, after the preset and the overrides."""
        return dict(vars(self._settings))

    @property
    def model(self) -> Node2GridsNet:
        """The net with the best weights. It expects the grids of :meth:`transform`."""
        return self._fitted.model

    @property
    def history(self) -> list[dict[str, float]]:
        """For each epoch: :obj:`epoch`, :obj:`loss`, :obj:`val_loss` and :obj:`val_score`."""
        return [] if self._result is None else self._result.history

    @property
    def _fitted(self) -> Fitted:
        if self._result is None:
            raise RuntimeError("The classifier is not trained yet: call 'fit' or 'load' first")
        return self._result

    def fit(
        self,
        data: Any,
        val_data: Any = None,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> 'Node2GridsClassifier':
        r"""Trains a new net, stops early on validation, and keeps the best weights.

        Ctrl-C keeps the best weights so far. Under :obj:`torchrun`, every rank
        calls this with the same data.

        Args:
            data: A graph with :obj:`train_mask` and :obj:`val_mask`, or a list
                or dataset of graphs. Labels outside the masks are never read.
            val_data: Graphs to validate on, in place of :obj:`data.val_mask`.
            checkpoint: A file to write after every epoch, and to resume from
                if it exists.
        """
        device = self.device
        group = Group(device, self._settings.distributed)
        with group.naming_failures(), devices.current(device), torch.enable_grad():
            settings, problem = group.on_all(lambda: self._prepare(data, val_data))
            if group.size > 1:
                group.check_same_data(problem.fingerprint())
            file = None if checkpoint is None else Checkpoint(checkpoint, problem.fingerprint())
            seed, saved = group.from_first(lambda: self._starting_point(file))
            if saved is not None:
                problem = dataclasses.replace(problem, scaler=Scaler(**saved['scaler']))
            trainer = make_trainer(problem, settings, device, seed, group)
            if saved is not None:
                trainer.step.load_state_dict(saved['training'])
                trainer.best, trainer.history = saved['weights'], saved['history']
            try:
                self._run(trainer, problem, file)
            except KeyboardInterrupt:
                self._result = self._best_of(trainer, problem) if trainer.best else self._result
                raise
        self._result = self._best_of(trainer, problem)
        return self

    def _prepare(self, data: Any, val_data: Any) -> tuple[Settings, Problem]:
        labels = read_split(data, val_data, self._settings.split)
        settings = self._settings.resolved(len(labels.train.nodes))
        return settings, make_problem(labels, settings, self.device)

    def _starting_point(self, file: Checkpoint | None) -> tuple[int, dict[str, Any] | None]:
        saved = None if file is None else file.read(self._settings, self.seed)
        if saved is not None:
            return saved['training']['seed'], saved
        return int(torch.randint(2**62, ())) if self.seed is None else self.seed, None

    def _run(self, trainer: Trainer, problem: Problem, file: Checkpoint | None) -> None:
        group = trainer.group
        with tqdm(
            total=self._settings.epochs,
            initial=len(trainer.history),
            unit='epoch',
            disable=not self.progress or group.rank != 0,
        ) as bar:
            while not trainer.is_done:
                trainer.run_epoch()
                if file is not None:
                    group.from_first(lambda: file.write(trainer, self._best_of(trainer, problem)))
                shown = {key: value for key, value in trainer.history[-1].items() if key != 'epoch'}
                bar.set_postfix(shown, refresh=False)
                bar.update()

    def _best_of(self, trainer: Trainer, problem: Problem) -> Fitted:
        assert trainer.best is not None
        model = restore_net(self._settings, trainer.best).to(self.device)
        return Fitted(self._settings, model, problem.scaler, problem.task, trainer.history)

    def predict(
        self, data: Any, nodes: Any = None, *, table: NeighborTable | None = None
    ) -> Tensor:
        r"""Returns class ids :obj:`[n]`, or for multi-label zeros and ones :obj:`[n, c]`.

        Args:
            data: A graph, or a list or dataset of graphs.
            nodes: Ids or a mask, in the concatenation of the graphs. The result
                follows their order. (default: all)
            table: Supplies the neighbours, so that none are selected and
                :obj:`data` needs only :obj:`x`.
        """
        return self._fitted.task.predict(self._logits(data, nodes, table))

    def predict_proba(
        self, data: Any, nodes: Any = None, *, table: NeighborTable | None = None
    ) -> Tensor:
        r"""Returns probabilities of shape :obj:`[n, c]`. The arguments are :meth:`predict`'s."""
        return self._fitted.task.probabilities(self._logits(data, nodes, table))

    def _logits(self, data: Any, nodes: Any, table: NeighborTable | None) -> Tensor:
        fitted, s = self._fitted, self._settings
        graphs = Graphs(data)
        x = self._check_width(graphs.x)
        if nodes is None:
            nodes = torch.arange(x.num_rows, device=x.device)
        else:
            nodes = as_node_ids('nodes', nodes, x.num_rows, s.split)
        if table is None:
            slots = graphs.select(s.selection(), nodes, self.device)
        elif table.k != s.k or table.num_nodes > x.num_rows or not s.second_hop:
            raise ValueError(
                f"{table} must have the classifier's k={s.k} and at most the {x.num_rows} nodes "
                "of 'x', and the classifier must have 'second_hop=True'"
            )
        else:
            slots = table._slots(nodes)

        if not cost.reads_few(x, len(nodes) * (s.k + 1)):
            x = sparse_if_it_pays(x)
        out = torch.empty(len(nodes), fitted.task.out_channels, device=self.device)
        with devices.current(self.device):
            feed = make_feed(NodeSet(x, nodes, slots), fitted.scaler, s, self.device, len(nodes))
            rows = torch.arange(len(nodes), device=feed.home)
            for logits, at in infer(fitted.model, feed, rows):
                out[at] = logits
        if not (finite := out.sum(1).isfinite()).all():
            node = int(nodes[~finite.to(nodes.device)][0])
            raise ValueError(f"'x' has a NaN or infinite value at or near node {node}")
        return out.to(x.device)

    def transform(self, data: Data, *, materialize: bool = True) -> Data:
        r"""Returns a copy of the graph as :attr:`model` expects it: scaled, and with grids.

        Its :obj:`x` is dense and in memory.
        """
        data = copy.copy(check_graph(data))
        x = self._check_width(as_features(data.x))
        cure = "Use 'predict', which reads 'x' in parts."
        check_memory("A scaled copy of 'x'", 8 * x.num_rows * x.width, x.device, cure)
        data.x = self._fitted.scaler.to(x.device)(
            as_features(x.dense().clone()), inplace=True
        ).dense()
        return self._settings.transform(materialize)(data)

    def _check_width(self, x: Features) -> Features:
        if x.width != self.model.in_channels:
            raise ValueError(
                f"'x' has {x.width} features, but the classifier was trained "
                f'on {self.model.in_channels}'
            )
        return x

    def save(self, path: str | os.PathLike[str]) -> None:
        r"""Writes weights, settings and scaling, atomically. Among several ranks, 0 writes."""
        content = self._fitted.to_dict()
        if not self._settings.distributed or current_rank() == 0:
            files.write(path, content)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, device: torch.device | str | None = None
    ) -> 'Node2GridsClassifier':
        r"""Opens a saved model, or the best weights of a checkpoint. No code in it is run."""
        saved = files.read(path)
        classifier = cls(device=device)
        try:
            classifier._result = Fitted.from_dict(saved, classifier.device)
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"'{path}' does not hold a whole model of format version {files.VERSION}: {error!r}"
            ) from error
        classifier._settings = classifier._result.settings
        return classifier
