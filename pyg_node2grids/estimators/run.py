"""One call of `fit`: read the graph, encode it once, and train its nets one after another."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from numpy.typing import ArrayLike

from .. import files
from ..checks import warn
from ..compat import checkpoints as earlier
from ..encoding.encoder import GridEncoder
from ..graph.masks import Split, read_split
from ..graph.stores import features_of
from ..tasks import Classes
from ..training.group import Group
from ..training.loop import Trainer, derive_seed
from ..typing import Graphs
from . import presets
from .assemble import make_trainer
from .checkpoint import Checkpoint
from .edge_signal import edges_look_random
from .params import Params
from .problem import prepare
from .settings import Settings
from .trained import Member, TrainedModel


class Run:
    """Building one does all that `fit` does before it trains.

    Args:
        start: The model of a warm start.
        checkpoint: A run to resume. It goes before `start`.
    """

    def __init__(
        self,
        params: Params,
        data: Graphs,
        val_data: Graphs | None,
        group: Group,
        *,
        start: TrainedModel | None = None,
        checkpoint: Checkpoint | None = None,
        sample_weight: ArrayLike | None = None,
        with_fingerprint: bool = False,
    ) -> None:
        self.device = params.device
        self.group = group
        self.call = params._stored_call()
        self.seed = 0
        self.finished: list[Member] = []
        self.trainer: Trainer | None = None
        self.warm: list[Member] = [] if start is None else start.members  # To go on from.

        saved = None
        if checkpoint is not None:
            saved = TrainedModel.from_dict(checkpoint.content, torch.device('cpu'))
        split = _read(params, data, val_data, sample_weight, saved or start, checkpoint)
        self.recipes = _recipes(params, split, start, checkpoint)
        lead = self.recipes[0]
        encoder = _encoder(lead, split, saved or start, self.device)
        encoder._progress = params.progress and group.rank == 0
        self.problem = prepare(split, self.recipes, encoder, with_fingerprint)
        encoder._progress = False
        if checkpoint is not None and saved is not None:
            self._resume(checkpoint, saved, params.seed)
        elif start is None and lead.try_without_edges and edges_look_random(self.problem.train):
            alone = presets.without_edges(lead, params._candidates, split, params._overrides())
            self.recipes.append(alone)
            if alone.consistency != lead.consistency:  # It needs the grids of unlabelled nodes too.
                self.problem = prepare(split, self.recipes, encoder, with_fingerprint)

    def _resume(self, checkpoint: Checkpoint, saved: TrainedModel, seed: int | None) -> None:
        state = checkpoint.training
        if seed not in (None, state['seed']):
            raise checkpoint.refusal('seed')
        if state['data'] != earlier.fingerprint_like(state['data'], self.problem):
            raise checkpoint.refusal('data')

        current, self.seed = state['num_finished'], state['seed']
        members = [
            member._replace(settings=recipe)
            for member, recipe in zip(saved.members, self.recipes, strict=False)
        ]
        self.finished = members[:current]
        if len(members) == len(self.recipes):  # As after a warm start.
            self.warm = members
        self.trainer = self.next_trainer()
        self.trainer.step.load_state_dict(state['step'])
        self.trainer.best = members[current].net.state_dict()
        self.trainer.history = members[current].history

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint holds beside the model."""
        assert self.trainer is not None
        return {
            'call': self.call,
            'recipes': [recipe.to_dict() for recipe in self.recipes],
            'num_members': len(self.recipes),
            'num_finished': len(self.finished),
            'seed': self.seed,
            'data': self.problem.fingerprint,
            'step': self.trainer.step.state_dict(),
        }

    def signature(self) -> str:
        """What all ranks must agree on."""
        settings = [replace(recipe, backend='auto').to_dict() for recipe in self.recipes]
        weights = [member.net.state_dict() for member in self.warm]
        return files.checksum([self.problem.fingerprint, settings, weights])

    def next_trainer(self) -> Trainer:
        i = len(self.finished)
        seed = self.seed if i == 0 else derive_seed(self.seed, i, stream=2)
        weights = self.warm[i].net.state_dict() if i < len(self.warm) else None
        return make_trainer(self.problem, self.recipes[i], self.device, seed, self.group, weights)

    def epochs(self) -> Iterator[dict[str, float]]:
        """Trains, and yields each new entry of the history."""
        while True:
            if self.trainer is None:
                self.trainer = self.next_trainer()
            before = sum(len(member.history) for member in self.finished)
            while not self.trainer.is_done:
                self.trainer.run_epoch()
                entry = self.trainer.history[-1] | {'epoch': before + len(self.trainer.history)}
                if len(self.recipes) > 1:
                    entry['member'] = len(self.finished)
                yield entry
            if len(self.finished) + 1 == len(self.recipes):
                return
            self.finished, self.trainer = self._trained(), None

    @property
    def is_done(self) -> bool:
        is_last = len(self.finished) + 1 == len(self.recipes)
        return is_last and self.trainer is not None and self.trainer.is_done

    @property
    def num_epochs(self) -> int:
        return sum(len(member.history) for member in self._trained())

    def _trained(self) -> list[Member]:
        """The nets that have had an epoch, each at its best."""
        trainer = self.trainer
        if trainer is None or trainer.best is None or not trainer.history:
            return self.finished
        settings = self.recipes[len(self.finished)]
        history = list(trainer.history)
        current = Member.restore(settings, trainer.best, history, self.problem.encoder)
        return [*self.finished, current]

    def result(self) -> TrainedModel | None:
        """The best model so far, once there is one. A warm start keeps the nets not yet reached."""
        members = self._trained()
        if not members:
            return None
        waiting = [member._replace(history=[]) for member in self.warm[len(members) :]]
        return TrainedModel(members + waiting, self.problem.encoder, self.device)

    def warn_of_missed_classes(self, model: TrainedModel) -> None:
        val, task = self.problem.val, model.task
        if val is None or not isinstance(task, Classes) or self.group.rank > 0:
            return
        held = self.problem.val_y.unique()
        predicted = task.predict(model.infer(val, self.device)).cpu()
        missed = held[~torch.isin(held, predicted)].tolist()
        if missed:
            names = missed if task.names is None else [task.names[i] for i in missed]
            warn(
                f'The model never predicts the classes {names[:10]}, though validation holds them. '
                "If they are rare, pass class_weight='balanced', or rank by 'predict_proba'"
            )


def _read(
    params: Params,
    data: Graphs,
    val_data: Graphs | None,
    sample_weight: ArrayLike | None,
    model: TrainedModel | None,
    checkpoint: Checkpoint | None,
) -> Split:
    """The graphs and labels, with the features and the classes of `model` if there is one."""
    settings = next(iter(params._candidates.values()))[0]
    read = partial(read_split, data, val_data, settings.split, sample_weight=sample_weight)
    if model is None:
        return read(partial(params._task_of, settings), node_type=settings.node_type)
    if checkpoint is not None and not isinstance(model.task, params._tasks):
        raise checkpoint.refusal('task')
    try:
        state = model.encoder._state
        return read(model.task, state.inputs, node_type=state.node_type)
    except ValueError as error:
        if checkpoint is None:
            raise
        raise checkpoint.refusal('data', cause=str(error)) from error


def _recipes(
    params: Params, split: Split, start: TrainedModel | None, checkpoint: Checkpoint | None
) -> list[Settings]:
    """The settings of each net."""
    overrides = params._overrides()
    if start is None:
        recipes = presets.choose(params._candidates, split, overrides)
    else:
        recipes = [presets.continued(member.settings, overrides) for member in start.members]
    if checkpoint is not None:
        recipes = earlier.resumed_recipes(checkpoint, params, split, recipes)

    # These two raise their errors before any long work.
    graph = split.train.graph
    if recipes[0].net == 'paper' and not graph.inputs.has_features:
        features_of(graph.parts[0])
    if recipes[0].class_weight is not None:
        split.task.class_weights(recipes[0].class_weight)
    return recipes


def _encoder(
    settings: Settings, split: Split, model: TrainedModel | None, device: torch.device
) -> GridEncoder:
    """A new encoder, or one that keeps all that the encoder of `model` has learned."""
    options = settings.encoder_options()
    if model is None:
        return GridEncoder._of(options, device)
    return GridEncoder._of(options, device, replace(model.encoder._state, task=split.task))
