"""One call of `fit`: its nets, trained one after another on one preparation."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from .. import files
from ..features import Scaler, features_of
from ..labels import Labels
from ..tasks import Classes, Task
from ..training.group import Group
from ..training.loop import Trainer, derive_seed
from ..training.prepare import prepare
from ..training.split import read_split
from . import presets
from .assemble import make_trainer, preparation
from .checkpoint import check_same_run
from .fitted import Fitted, Member
from .params import Params
from .settings import SHAPING, Settings


class Run:
    def __init__(
        self,
        params: Params,
        data: Any,
        val_data: Any,
        task_of: Callable[[Sequence[Labels]], Task],
        group: Group,
        *,
        start: Fitted | None = None,
        saved: dict[str, Any] | None = None,
        with_fingerprint: bool = False,
    ) -> None:
        """Reads and prepares the graphs. It goes on from the model `start`, or from `saved`."""
        self.device, self.group, self.start = params.device, group, start
        overrides, options = params._overrides(), params._candidates
        column = next(iter(options.values()))[0].split
        if start is None:
            split = read_split(data, val_data, column, task_of)
        else:
            split = read_split(data, val_data, column, start.task, start.encoder.inputs)
            if not start.task.prior:  # A file of format 1 has none.
                split = split._replace(task=start.task.with_prior(split.train.y))

        self.is_released = saved is not None and saved['training'].get('released_presets', False)
        if self.is_released and (old := presets.released(params._preset, overrides)):
            self.recipes = [old]
        elif start is not None:
            self.recipes = [_continued(member.settings, overrides) for member in start.members]
        else:
            self.recipes = presets.choose(options, split, overrides)
        if self.recipes[0].net == 'paper' and split.train.graphs.inputs.width == 0:
            features_of(split.train.graphs.graphs[0])  # Raises the error with advice.
        if self.recipes[0].class_weight is not None:
            split.task.class_weights(self.recipes[0].class_weight)

        how = preparation(self.recipes, len(split.train.nodes))
        encoder = None if start is None else start.encoder
        self.problem = prepare(split, how, self.device, encoder, with_fingerprint)
        self.finished: list[Member] = []
        self.trainer: Trainer | None = None
        self.seed = 0

    def signature(self) -> str:
        """What all ranks must agree on."""
        settings = [replace(s, backend='auto').to_dict() for s in self.recipes]
        start = self.start and self.start.to_dict()
        return files.checksum([self.problem.fingerprint, settings, start])

    def resume(self, path: files.PathLike, saved: dict[str, Any], seed: int | None) -> None:
        check_same_run(path, saved, self.recipes, seed, self.problem)
        if self.is_released:  # Its statistics came from a sample of the rows.
            encoder = replace(self.problem.encoder, scaler=Scaler(**saved['encoder']['scaler']))
            self.problem = replace(self.problem, encoder=encoder)
        self.seed, (*finished, last) = saved['training']['seed'], saved['members']
        self.finished = [
            self._member(i, m['weights'], m['history']) for i, m in enumerate(finished)
        ]
        trainer = self.next_trainer()
        trainer.step.load_state_dict(saved['training'])
        trainer.best, trainer.history = last['weights'], last['history']
        self.trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        assert self.trainer is not None
        return self.trainer.step.state_dict() | {
            'seed': self.seed,
            'data': self.problem.fingerprint,
            'num_members': len(self.recipes),
            'released_presets': self.is_released,
        }

    def epochs(self) -> Iterator[dict[str, float]]:
        """Trains, and yields each new entry of the history."""
        while True:
            trainer = self.trainer = self.trainer or self.next_trainer()
            before = sum(len(member.history) for member in self.finished)
            while not trainer.is_done:
                trainer.run_epoch()
                entry = trainer.history[-1] | {'epoch': before + len(trainer.history)}
                yield entry | {'member': len(self.finished)} if len(self.recipes) > 1 else entry
            if len(self.finished) + 1 == len(self.recipes):
                return
            self.finished, self.trainer = self._members(), None

    @property
    def num_epochs(self) -> int:
        return sum(len(member.history) for member in self._members())

    def next_trainer(self) -> Trainer:
        i = len(self.finished)
        seed = derive_seed(self.seed, i, stream=2) if i else self.seed
        weights = None if self.start is None else self.start.members[i].net.state_dict()
        return make_trainer(self.problem, self.recipes[i], self.device, seed, self.group, weights)

    def _member(self, i: int, weights: Any, history: Any) -> Member:
        problem = self.problem
        return Member.restore(self.recipes[i], weights, history, problem.encoder, problem.task)

    def _members(self) -> list[Member]:
        trainer, i = self.trainer, len(self.finished)
        if trainer is None or trainer.best is None or not trainer.history:
            return self.finished
        return [*self.finished, self._member(i, trainer.best, list(trainer.history))]

    def result(self) -> Fitted | None:
        """The best model so far, once there is one."""
        members, problem = self._members(), self.problem
        return Fitted(members, problem.encoder, problem.task, self.device) if members else None

    def warn_of_missed_classes(self, fitted: Fitted) -> None:
        val, task = self.problem.val, fitted.task
        if val is None or val.y is None or not isinstance(task, Classes) or self.group.rank > 0:
            return
        held = val.y.unique()
        missed = held[
            ~torch.isin(held, task.predict(fitted.infer(val, self.device)).cpu())
        ].tolist()
        if missed:
            names = missed if task.names is None else [task.names[i] for i in missed]
            warnings.warn(
                f'The model never predicts the classes {names[:10]}, though validation holds them. '
                "If they are rare, pass class_weight='balanced', or rank by 'predict_proba'",
                stacklevel=3,
            )


def _continued(settings: Settings, overrides: dict[str, Any]) -> Settings:
    """The settings of a fitted net, with the overrides that its weights can follow."""
    given = presets.explicit(overrides)
    for key in ('use_labels', 'summaries'):  # They allow, and the first fit has decided.
        given = {name: value for name, value in given.items() if (name, value) != (key, True)}
    changed = replace(settings, **given)
    if differing := [key for key in SHAPING if getattr(changed, key) != getattr(settings, key)]:
        raise ValueError(f"'warm_start' keeps the fitted net, so {differing} cannot change")
    return changed
