"""Checkpoints: a saved model with the best weights so far, and the state to go on from."""

import dataclasses
import os
from typing import Any

from ..training.loop import Trainer
from . import files
from .fitted import Fitted
from .settings import Settings

# These may change on resuming.
FREE_SETTINGS = ('epochs', 'patience', 'backend', 'distributed', 'autocast')


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str], fingerprint: int) -> None:
        self.path, self.fingerprint = path, fingerprint

    def write(self, trainer: Trainer, fitted: Fitted) -> None:
        state = {'seed': trainer.seed, 'data': self.fingerprint, **trainer.step.state_dict()}
        files.write(self.path, {**fitted.to_dict(), 'training': state})

    def read(self, settings: Settings, seed: int | None) -> dict[str, Any] | None:
        """The saved run, if there is one. Another run's file is refused, not overwritten."""
        if not os.path.exists(self.path):
            return None
        saved = files.read(self.path)
        if 'training' not in saved:
            raise ValueError(f"'{self.path}' is a saved model, not a checkpoint")
        before = dataclasses.asdict(Settings(**saved['settings']))
        differing = [
            name
            for name, value in dataclasses.asdict(settings).items()
            if name not in FREE_SETTINGS and before[name] != value
        ]
        if seed not in (None, saved['training']['seed']):
            differing.append('seed')
        if saved['training']['data'] != self.fingerprint:
            differing.append('data')
        if differing:
            raise ValueError(
                f"The checkpoint '{self.path}' is from a run that differs in {differing}. "
                'Choose another path, or delete the file'
            )
        return saved
