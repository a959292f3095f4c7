"""Opens a classifier that release 0.1.0 pickled, whose modules no longer exist."""

import sys
from types import ModuleType
from typing import Any

from .classifier import Node2GridsClassifier
from .fitted import Fitted
from .migration import upgrade


class _Fields:
    """Takes the fields of a dataclass."""


class _Released(Node2GridsClassifier):
    """Becomes a `Node2GridsClassifier`, by way of format version 1."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = Node2GridsClassifier  # type: ignore[assignment]
        arguments = {key: state[key] for key in ('seed', 'device', 'progress')}
        Node2GridsClassifier.__init__(self, 'default/v1', **arguments, **vars(state['_settings']))
        if (result := state['_result']) is not None:
            saved = vars(result) | {'version': 1, 'weights': result.model.state_dict()}
            saved |= {'settings': vars(result.settings), 'scaler': vars(result.scaler)}
            self._keep(Fitted.from_dict(upgrade(saved), self.device))


def register() -> None:
    """Puts a class under each name that such a pickle holds."""
    for module, name, stand_in in (
        ('classifier', 'Node2GridsClassifier', _Released),
        ('fitted', 'Fitted', _Fields),
        ('scaling', 'Scaler', _Fields),
        ('settings', 'Settings', _Fields),
    ):
        path = f'pyg_node2grids.training.{module}'
        sys.modules[path] = ModuleType(path)
        setattr(sys.modules[path], name, stand_in)
