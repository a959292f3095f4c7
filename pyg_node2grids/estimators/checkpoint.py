"""Opens a saved model, or a checkpoint: the best model so far, and the state to go on from."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import files
from ..training.prepare import Problem
from .fitted import Fitted
from .migration import fingerprint_v1, upgrade
from .settings import Settings

# These may change on resuming.
FREE_SETTINGS = ('epochs', 'patience', 'backend', 'distributed', 'autocast')


def read_model(path: files.PathLike, device: torch.device) -> tuple[Fitted, dict[str, Any]]:
    """The model, and all that the file holds."""
    saved = files.read(path, 'model')
    try:
        content = upgrade(saved)
        return Fitted.from_dict(content, device), content
    except (KeyError, IndexError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"'{path}' does not hold a whole model of format version {saved['version']}: {error!r}"
        ) from error


def read_checkpoint(path: files.PathLike) -> dict[str, Any] | None:
    """The saved run, if there is one. The path must be writable."""
    files.check_writable(path)
    if not files.locate(path).exists():
        return None
    saved = read_model(path, torch.device('cpu'))[1]
    if 'training' not in saved:
        raise ValueError(f"'{path}' is a saved model, not a checkpoint")
    return saved


def check_same_run(
    path: files.PathLike,
    saved: dict[str, Any],
    recipes: Sequence[Settings],
    seed: int | None,
    problem: Problem,
) -> None:
    """Another run's file is refused, not overwritten."""
    state = saved['training']
    differing: dict[str, int] = {}
    for member, recipe in zip(saved['members'], recipes, strict=False):
        before = Settings(**member['settings']).to_dict()
        now = recipe.to_dict().items()
        differing |= {
            key: 0 for key, value in now if key not in FREE_SETTINGS and before[key] != value
        }
    others = {
        'preset': state.get('num_members', 1) != len(recipes),
        'seed': seed not in (None, state['seed']),
        'task': saved['task']['kind'] != type(problem.task).__name__,
        'data': state['data']
        != (fingerprint_v1(problem) if isinstance(state['data'], int) else problem.fingerprint),
    }
    if names := [*differing, *(name for name, differs in others.items() if differs)]:
        raise ValueError(
            f"The checkpoint '{path}' is from a run that differs in {names}. "
            'Choose another path, or delete the file'
        )
