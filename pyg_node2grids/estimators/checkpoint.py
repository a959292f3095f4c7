"""Opens a saved model, or a checkpoint: the best model so far, and the state to go on from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .. import files
from ..compat.formats import upgrade
from ..typing import Stored
from .settings import Settings
from .trained import TrainedModel

# These may change on resuming: the first two if the call says so, and the rest with the machine.
LENGTHS = ('epochs', 'patience')
OF_MACHINE = ('backend', 'distributed', 'autocast', 'cuda_graph')


def read_model(path: files.PathLike, device: torch.device) -> tuple[TrainedModel, dict[str, Any]]:
    """The model, and all that the file holds, in the current format."""
    saved = files.read(path, 'model')
    try:
        content = upgrade(saved)
        return TrainedModel.from_dict(content, device), content
    except (KeyError, IndexError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"'{path}' does not hold a whole model of format version {saved['version']}: {error!r}"
        ) from error


@dataclass(frozen=True)
class Checkpoint:
    """A run to resume. Its encoder and settings count, whatever the code's defaults are by now."""

    path: files.PathLike
    content: Stored

    @classmethod
    def read(cls, path: files.PathLike) -> 'Checkpoint | None':
        """The saved run, if there is one. The path must be writable."""
        files.check_writable(path)
        if not files.locate(path).exists():
            return None
        _, content = read_model(path, torch.device('cpu'))
        if 'training' not in content:
            raise ValueError(f"'{path}' is a saved model, not a checkpoint")
        return cls(path, content)

    @property
    def training(self) -> Stored:
        """As from `Run.state_dict`."""
        return self.content['training']

    def recipes(self, call: Stored, meant: Sequence[Settings]) -> list[Settings]:
        """The stored settings of each net. Another run's file is refused, not overwritten.

        Args:
            call: The preset and the overrides that the estimator has now.
            meant: The settings that it would start a new run with.
        """
        stored = [Settings(**recipe) for recipe in self.training['recipes']]
        earlier = self.training['call']
        is_same_preset = call['preset'] == earlier.get('preset')
        keys = list(vars(stored[0]))
        if is_same_preset:  # Where the calls agree, it is the preset that has changed.
            keys = [key for key in keys if call.get(key, ...) != earlier.get(key, ...)]

        differing = {
            key
            for before, now in zip(stored, meant, strict=False)
            for key in keys
            if key not in LENGTHS + OF_MACHINE and before.to_dict()[key] != now.to_dict()[key]
        }
        if not is_same_preset and len(meant) != self.training['num_members']:
            differing.add('preset')
        if differing:
            raise self.refusal(*sorted(differing))

        # A file holds no callable metric.
        taken = [*OF_MACHINE, *(key for key in LENGTHS if key in keys)]
        if callable(meant[0].metric):
            taken.append('metric')
        recipes = []
        for i, recipe in enumerate(stored):
            now = meant[min(i, len(meant) - 1)]
            recipes.append(replace(recipe, **{key: getattr(now, key) for key in taken}))
        return recipes

    def refusal(self, *differences: str, cause: str = '') -> ValueError:
        return ValueError(
            f"The checkpoint '{self.path}' is from a run that differs in {list(differences)}. "
            f'Choose another path, or delete the file. {cause}'.strip()
        )
