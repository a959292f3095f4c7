"""`Params`, which keeps an estimator's arguments by scikit-learn's protocol."""

import inspect
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from .. import devices
from ..checks import check_bool, check_int
from ..workspace import check_work_dir
from .presets import read_call
from .settings import Settings

if TYPE_CHECKING:
    from sklearn.utils import Tags

Self = TypeVar('Self', bound='Params')

OWN = ('preset', 'seed', 'device', 'progress', 'work_dir')  # These are no settings of a net.


def named_arguments(variables: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments that a constructor's signature names, from its local `variables`."""
    return {name: variables[name] for name in _defaults(variables['__class__'])}


def _defaults(kind: type) -> dict[str, Any]:
    """Returns the default of each named argument. A user's subclass may name others."""
    ours = next(base for base in kind.__mro__ if base.__module__.startswith(__package__))
    arguments = inspect.signature(ours).parameters.values()
    return {arg.name: arg.default for arg in arguments if arg.default is not arg.empty}


class Params:
    """Keeps the arguments as they were given, and what they mean."""

    _is_regressor = False

    def __init__(self, params: dict[str, Any]) -> None:
        """Checks and keeps `params`. Nothing changes unless all of them are valid."""
        params = _defaults(type(self)) | params
        if params['seed'] is not None:
            check_int('seed', params['seed'], 0)
        check_bool('progress', params['progress'] or False)
        check_work_dir(params['work_dir'])
        device = devices.resolve(params['device'])
        given = {key: value for key, value in self._changed(params).items() if key not in OWN}
        call = read_call(params['preset'], given)
        if self._is_regressor and call.lead.class_weight is not None:
            raise ValueError("'class_weight' is for the classifier: a regression has no classes")
        if not self._is_regressor and call.lead.loss != Settings.loss:
            raise ValueError("'loss' is for the regressor: a classifier learns by cross-entropy")
        self._params = params
        self._call = call
        self.seed = params['seed']
        self.device = device
        self.progress = params['progress']
        self._chosen: Settings | None = None  # The settings that the last fit chose.

    def _changed(self, params: dict[str, Any]) -> dict[str, Any]:
        """Returns those of `params` that differ from their defaults."""
        changed = dict(params)
        for name, default in _defaults(type(self)).items():
            if type(params[name]) is type(default) and params[name] == default:
                del changed[name]
        return changed

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of all settings. Until :meth:`fit`, those that the problem decides are 'auto'."""
        return self._call.common_settings() if self._chosen is None else dict(vars(self._chosen))

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Returns the constructor's named arguments, and the further settings that were given."""
        params = self._params | {'seed': self.seed, 'progress': self.progress}
        is_moved = devices.resolve(params['device']) != self.device
        return params | {'device': self.device} if is_moved else params

    def set_params(self: Self, **params: Any) -> Self:
        """Sets arguments or any setting for the next :meth:`fit`. A fitted model stays."""
        Params.__init__(self, self.get_params() | params)
        return self

    def __sklearn_tags__(self) -> 'Tags':
        from sklearn.utils import ClassifierTags, InputTags, RegressorTags, Tags, TargetTags

        tags = Tags(None, TargetTags(required=False), input_tags=InputTags(two_d_array=False))
        if self._is_regressor:
            return replace(tags, estimator_type='regressor', regressor_tags=RegressorTags())
        classifier_tags = ClassifierTags(multi_label=True)
        return replace(tags, estimator_type='classifier', classifier_tags=classifier_tags)

    def __repr__(self) -> str:
        arguments = [f'{key}={value!r}' for key, value in self._changed(self.get_params()).items()]
        return f'{type(self).__name__}({", ".join(arguments)})'
