"""`Run` trains the nets of one fit one after another, and blends them with its linear members."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import files
from ..checks import warn
from ..encoding import GridEncoder
from ..nn import Net
from ..nn.linear import Coefficients
from ..tasks import Classes
from ..training.group import Group
from ..training.linear import prior_logits
from ..training.loop import Trainer, derive_seed
from ..training.step import Examples
from ..typing import Stored
from .blend import LINEAR, MIN_JUDGED, Mix, Weights, even_weights, judged_weights
from .model import Member, Model
from .presets import Call
from .settings import Settings, storable


@dataclass
class Run:
    """The nets of one fit, and the grids and labels that they all learn from.

    Attributes:
        recipes: The settings of each net, in the order of training.
        fingerprint: A hash of all that training reads, if a checkpoint or another rank needs it.
        warm: The fitted nets that a warm start goes on from.
        linear: The linear members, by their names.
        weights: The members' weights from an earlier run, for want of validation.
        finished: The nets that were trained before the current one.
        trainer: The trainer of the current net.
        factors: The factor on the logits that temperature scaling found for each finished net.
    """

    call: Call
    recipes: list[Settings]
    encoder: GridEncoder
    train: Examples
    val: Examples | None
    fingerprint: str | None
    device: torch.device
    group: Group
    warm: list[Member]
    linear: dict[str, Coefficients]
    weights: Weights | None
    seed: int = 0
    finished: list[Member] = field(default_factory=list)
    trainer: Trainer | None = None
    factors: list[float] = field(default_factory=list)
    _logits: dict[Any, tuple[int | None, Tensor]] = field(default_factory=dict)

    def next_trainer(self) -> Trainer:
        """Returns a trainer for the first net that is not finished."""
        i, task = len(self.finished), self.encoder.task
        assert task is not None
        seed = self.seed if i == 0 else derive_seed(self.seed, i, stream=2)
        settings = self.recipes[i].resolved(len(self.train.y), self.encoder.columns.scaler.norm > 0)
        net = new_net(self.encoder, settings, seed)
        if i < len(self.warm):
            net.load_state_dict(self.warm[i].net.state_dict())
        return Trainer(net.to(self.device), self.train, self.val, task, settings, seed, self.group)

    def epochs(self) -> Iterator[dict[str, float]]:
        """Trains the nets one after another, and yields each new entry of the history."""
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
            self.factors.append(self.trainer.factor)
            if len(self.finished) + 1 == len(self.recipes):
                return
            self.finished, self.trainer = self.trained(), None

    @property
    def is_done(self) -> bool:
        """Whether the last net has finished training."""
        is_last = len(self.finished) + 1 == len(self.recipes)
        return is_last and self.trainer is not None and self.trainer.is_done

    @property
    def num_epochs(self) -> int:
        """The number of epochs that all nets together have had."""
        return sum(len(member.history) for member in self.trained())

    def trained(self) -> list[Member]:
        """Returns the nets that have had an epoch, each with its best weights."""
        trainer = self.trainer
        if trainer is None or trainer.best is None or not trainer.history:
            return self.finished
        settings = self.recipes[len(self.finished)]
        history = list(trainer.history)
        current = Member.restore(settings, trainer.best, history, self.encoder)
        return [*self.finished, current]

    def result(self) -> Model | None:
        """Returns the best model so far, or `None` before the first epoch.

        A warm start keeps the fitted nets that training has not reached yet.
        """
        members = self.trained()
        if not members:
            return None
        waiting = [member._replace(history=[]) for member in self.warm[len(members) :]]
        members = members + waiting
        return Model(
            members, Mix.of(self._weights(members), self.linear), self.encoder, self.device
        )

    def _weights(self, members: list[Member]) -> Weights:
        """Returns the weight of each net of `members`, and of each linear member."""
        if len(members) == 1 and not self.linear:
            return {0: 1.0}
        if self.val is None or len(self.val.y) < MIN_JUDGED:
            even = even_weights(len(members), self.train, self.encoder, LINEAR in self.linear)
            return self.weights or even
        logits = {
            name: self._validate(name, members) for name in (*range(len(members)), *self.linear)
        }
        best = max(range(len(members)), key=lambda i: members[i].score)
        return judged_weights(logits, best, self.val, self.encoder, self.recipes[0])

    def _validate(self, name: Any, members: list[Member]) -> Tensor:
        """Returns the validation logits of one member. They are kept until a net has changed."""
        assert self.val is not None
        version = None if name in self.linear else len(members[name].history)
        if name not in self._logits or self._logits[name][0] != version:
            alone = Model(members, Mix.of({name: 1.0}, self.linear), self.encoder, self.device)
            self._logits[name] = version, alone.infer(self.val.grids, self.device).cpu()
        return self._logits[name][1]

    def warn_of_missed_classes(self, model: Model) -> None:
        """Warns if validation holds classes that `model` never predicts there."""
        val, task = self.val, model.task
        if val is None or not isinstance(task, Classes) or self.group.rank > 0:
            return
        held = val.y.unique()
        predicted = model.infer(val.grids, self.device).argmax(1).cpu()
        missed = held[~torch.isin(held, predicted)].tolist()
        if missed:
            names = missed if task.names is None else [task.names[i] for i in missed]
            warn(
                f'The model never predicts the classes {names[:10]}, though validation holds them. '
                "If they are rare, pass class_weight='balanced', or rank by 'predict_proba'"
            )

    def signature(self) -> str:
        """Returns a hash of what all ranks must agree on: data, settings and warm weights."""
        settings = [storable(vars(recipe)) | {'backend': None} for recipe in self.recipes]
        return files.checksum([self.fingerprint, settings, [m.net.state_dict() for m in self.warm]])

    def state_dict(self) -> Stored:
        """Returns what a checkpoint holds beside the model."""
        assert self.trainer is not None
        return {
            'call': self.call.stored(),
            'recipes': [storable(vars(recipe)) for recipe in self.recipes],
            'num_finished': len(self.finished),
            'seed': self.seed,
            'weights': self.weights,
            'data': self.fingerprint,
            'step': self.trainer.step.state_dict(),
        }

    def resume(self, state: Stored, saved: Model) -> None:
        """Restores the run from its `state_dict`, and from the model that was `saved` with it."""
        current, self.seed, self.weights = state['num_finished'], state['seed'], state['weights']
        pairs = zip(saved.members, self.recipes, strict=False)
        members = [member._replace(settings=recipe) for member, recipe in pairs]
        self.finished = members[:current]
        if len(members) == len(self.recipes):  # The run may have been a warm start.
            self.warm = members
        self.trainer = self.next_trainer()
        self.trainer.step.load_state_dict(state['step'])
        self.trainer.best = members[current].net.state_dict()
        self.trainer.history = members[current].history


def new_net(encoder: GridEncoder, settings: Settings, seed: int) -> Net:
    """Returns a net with its initial weights, which are drawn from `seed`."""
    task, width = encoder.task, len(encoder.columns.names())
    assert task is not None
    # An ignored column gets no random numbers, so it changes nothing that is learned.
    live = encoder.columns.scaler.live_columns(width)
    net = settings.empty_net(encoder, len(live)).to_empty(device='cpu').float()
    net.reset_parameters(torch.Generator().manual_seed(derive_seed(seed, 0)))
    if 0 < len(live) < width:
        drawn, net = net, settings.empty_net(encoder).to_empty(device='cpu').float()
        for ours, theirs in zip(
            net.state_dict().values(), drawn.state_dict().values(), strict=True
        ):
            if ours.shape == theirs.shape:
                ours.copy_(theirs)
            else:
                ours.zero_()[:, live] = theirs

    if settings.net == 'context' and not net.has_output_layer:  # The net starts at the prior.
        net.lin2.bias.data.copy_(prior_logits(task, settings.class_weights(task)))
    return net
