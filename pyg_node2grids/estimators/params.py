"""An estimator's arguments, kept as scikit-learn expects."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from .. import devices
from ..checks import check_bool, check_int
from ..graph.times import Duration
from ..tasks import Labels, Regression, Task
from ..typing import ClassWeight, Metric
from . import presets
from .settings import Settings, storable

if TYPE_CHECKING:
    from sklearn.utils import Tags

Self = TypeVar('Self', bound='Params')


class Params(ABC):
    _tasks: tuple[type[Task], ...]  # Those that this kind of estimator can have.

    @staticmethod
    @abstractmethod
    def _task_of(settings: Settings, parts: Sequence[Labels]) -> Task:
        """The task of the training labels and the validation labels."""

    def __init__(
        self,
        preset: str = 'default',
        *,
        seed: int | None = None,
        device: torch.device | str | None = None,
        progress: bool = True,
        use_labels: bool = True,
        summaries: bool = True,
        rank: str = 'auto',
        metric: Metric = 'auto',
        class_weight: ClassWeight | None = None,
        missing: str = 'auto',
        node_type: str | None = None,
        use_edge_attr: bool = True,
        use_edge_type: bool = True,
        time_attr: str | None = 'auto',
        label_delay: Duration | None = None,
        **overrides: Any,
    ) -> None:
        named: dict[str, Any] = {
            'preset': preset,
            'seed': seed,
            'device': device,
            'progress': progress,
        }
        named |= {'use_labels': use_labels, 'summaries': summaries, 'rank': rank, 'metric': metric}
        named |= {'node_type': node_type, 'time_attr': time_attr, 'label_delay': label_delay}
        named |= {'use_edge_attr': use_edge_attr, 'use_edge_type': use_edge_type}
        self._assign(named | {'class_weight': class_weight, 'missing': missing} | overrides)

    def _assign(self, params: dict[str, Any]) -> None:
        """Changes nothing unless all are valid."""
        if params['seed'] is not None:
            check_int('seed', params['seed'], 0)
        check_bool('progress', params['progress'] or False)
        device = devices.resolve(params['device'])
        options = presets.candidates(params['preset'], _overrides_in(params))
        self._check(next(iter(options.values()))[0])
        self._params = params
        self._candidates = options
        self._preset = params['preset']
        self.seed = params['seed']
        self.device = device
        self.progress = params['progress']
        self._chosen: Settings | None = None  # By the last fit.

    @abstractmethod
    def _check(self, settings: Settings) -> None:
        """Refuses what does not suit the task."""

    def _overrides(self) -> dict[str, Any]:
        return _overrides_in(self._params)

    def _stored_call(self) -> dict[str, Any]:
        """The preset and the overrides, as a file holds them."""
        call = {'preset': self._preset} | self._overrides()
        return {key: storable(value) for key, value in call.items()}

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of all settings. Until :meth:`fit`, those that the problem decides are 'auto'."""
        if self._chosen is None:
            return presets.common_settings(self._candidates)
        return dict(vars(self._chosen))

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The arguments of the constructor: the named ones, and the overrides that were given."""
        params = self._params | {'seed': self.seed, 'progress': self.progress}
        is_moved = devices.resolve(params['device']) != self.device
        return params | {'device': self.device} if is_moved else params

    def set_params(self: Self, **params: Any) -> Self:
        """Sets arguments or any setting for the next :meth:`fit`. A fitted model stays."""
        self._assign(self.get_params() | params)
        return self

    def __sklearn_tags__(self) -> 'Tags':
        from sklearn.utils import ClassifierTags, InputTags, RegressorTags, Tags, TargetTags

        tags = Tags(None, TargetTags(required=False), input_tags=InputTags(two_d_array=False))
        if Regression in self._tasks:
            return replace(tags, estimator_type='regressor', regressor_tags=RegressorTags())
        return replace(
            tags, estimator_type='classifier', classifier_tags=ClassifierTags(multi_label=True)
        )

    def __repr__(self) -> str:
        arguments = [f'{key}={value!r}' for key, value in _changed(self.get_params()).items()]
        return f'{type(self).__name__}({", ".join(arguments)})'


DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(Params).parameters.items()
    if parameter.default is not parameter.empty
} | {'loss': Settings.loss}


def _changed(params: dict[str, Any]) -> dict[str, Any]:
    def is_default(key: str, value: Any) -> bool:
        return key in DEFAULTS and type(value) is type(DEFAULTS[key]) and value == DEFAULTS[key]

    return {key: value for key, value in params.items() if not is_default(key, value)}


def _overrides_in(params: dict[str, Any]) -> dict[str, Any]:
    own = ('preset', 'seed', 'device', 'progress')
    return {key: value for key, value in _changed(params).items() if key not in own}
