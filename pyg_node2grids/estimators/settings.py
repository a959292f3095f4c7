"""An estimator's arguments, and from a preset and overrides to the settings that they may mean.

An entry of `presets.json` is a recipe, or has `recipes`: for each net that may lead, a list of
changes to the recipe of that net in its `base`, on top of the `changes` that all such nets share.
"""

import json
import math
from dataclasses import dataclass, replace
from functools import cache
from importlib import resources
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from .. import devices
from ..checks import check_bool, check_choice, check_int, setting
from ..compat.calls import RETIRED
from ..encoding import EncoderSettings, Fusion, GridEncoder
from ..encoding.grids import FILLS
from ..encoding.source import PaperGrid
from ..nn import GridNet, Net, Node2GridsNet
from ..nn.base import NetSettings
from ..tasks import LOSSES
from ..training.settings import TrainingSettings

OF_CONTEXT = ('classes', 'streams')  # Recipes for a plain graph's classes, and for times.
PAPER_ONLY = ('kernel_size', 'fill', 'share_slots')
# What only the context net reads.
WITHOUT_CONTEXT = {'use_labels': False, 'summaries': False, 'card_channels': 0}
WITHOUT_CONTEXT |= {'use_edge_attr': False, 'use_edge_type': False}
if TYPE_CHECKING:
    from sklearn.utils import Tags

Self = TypeVar('Self', bound='Params')

OWN = {'preset': 'default', 'seed': None, 'device': None, 'progress': True}
# The settings that `get_params` lists even if they were not given.
LISTED = (
    *('use_labels', 'summaries', 'rank', 'metric', 'class_weight', 'missing', 'node_type'),
    *('use_edge_attr', 'use_edge_type', 'time_attr', 'label_delay', 'include_cutoff'),
)


@dataclass(frozen=True)
class Settings(EncoderSettings, NetSettings, TrainingSettings):
    """Those of one net. docs/api.md explains each, and a saved model holds them all, by name."""

    net: str = setting('paper', check_choice, ('paper', 'context', 'mean'), is_fixed=True)
    fill: str = setting('fuse', check_choice, FILLS)
    try_without_edges: bool = setting(False, check_bool)
    loss: str = setting('squared_error', check_choice, LOSSES, is_fixed=True, is_shared=True)
    inductive: bool = setting(False, check_bool, is_shared=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.net == 'paper':
            check_int('kernel_size', self.kernel_size, 1, self.k)
        elif given := [key for key in PAPER_ONLY if getattr(self, key) != getattr(Settings, key)]:
            raise ValueError(f"Only the paper's net has {given}: pass net='paper'")

    @property
    def shared(self) -> dict[str, Any]:
        """What the nets of one fit have in common, as they read the same grids."""
        names = [*EncoderSettings.__dataclass_fields__, *self.noted('is_shared')]
        return {name: getattr(self, name) for name in names}

    @property
    def training_slots(self) -> int:
        """More than `k` if some are to be dropped, but not for a walk, which would be another."""
        spare = (
            0 if self.rank == 'walk' else 2 * self.neighbor_dropout / (1 - self.neighbor_dropout)
        )
        return math.ceil(self.k * (1 + spare))

    def resolved(self, num_labels: int, is_bag: bool = False) -> 'Settings':
        """As training takes them. The first two make up for scarce labels."""
        automatic: dict[str, Any] = {
            'weight_decay': min(4 / num_labels**1.5, 0.01),
            'consistency': float(num_labels < 500),
            'feature_dropout': 0.5 if is_bag else 0.0,  # A word can be spared, a measurement not.
        }
        chosen = {name: value for name, value in automatic.items() if getattr(self, name) == 'auto'}
        if not self.use_labels or self.net != 'context':
            chosen['label_dropout'] = 0.0
        return replace(self, **chosen)

    def new_encoder(self, device: torch.device) -> GridEncoder:
        encoder = GridEncoder(
            device=device, **{n: getattr(self, n) for n in EncoderSettings.__dataclass_fields__}
        )
        encoder.fusion = Fusion(self.theta, self.fill) if self.net == 'paper' else None
        return encoder

    def empty_net(self, encoder: GridEncoder, num_features: int | None = None) -> Net:
        """A net without values, for which no random number is drawn."""
        assert encoder.task is not None
        names = 'conv_channels', 'act', 'theta', 'heads', 'batch_norm', 'dropout', 'conv_dropout'
        common = {name: getattr(self, name) for name in names}
        sizes = self.hidden_channels, encoder.task.out_channels
        num_features = num_features or len(encoder.columns.names())
        with torch.device('meta'):
            if isinstance(source := encoder.sources[0], PaperGrid):
                common |= {'kernel_size': self.kernel_size, 'share_slots': self.share_slots}
                common['feature_dropout'] = 0.0  # The training step adds the noise on the input.
                net = Node2GridsNet(num_features, *sizes, k=self.k, **common)
                net._fill, net._selection, net._check_scaled = (
                    self.fill,
                    tuple(self.selection),
                    source.lengths,
                )
                return net
            channels = {
                name: replace(block, features=num_features) if block.features else block
                for name, block in encoder.channels.items()
            }
            # The training step adds the noise on the input.
            common |= {'feature_dropout': 0.0, 'node_dropout': 0.0, 'label_dropout': 0.0}
            return GridNet(
                channels, *sizes, depth=self.depth, pool_first=self.net == 'mean', **common
            )


def storable(settings: dict[str, Any]) -> dict[str, Any]:
    """A file can hold no function, so a `metric` that is one becomes 'auto'."""
    return {name: 'auto' if callable(value) else value for name, value in settings.items()}


@cache
def all_presets() -> dict[str, Any]:
    return json.loads(resources.files(__package__).joinpath('presets.json').read_text())


class Call(NamedTuple):
    """What an estimator was told.

    Attributes:
        overrides: The checked settings that replace the preset's.
        candidates: The recipes that a problem may get, by the net that leads them. Those of
            `OF_CONTEXT` are of the context net too.
    """

    preset: str
    overrides: dict[str, Any]
    candidates: dict[str, list[Settings]]

    @property
    def lead(self) -> Settings:
        """Of the first candidate, for the settings that all share."""
        return next(iter(self.candidates.values()))[0]

    def stored(self) -> dict[str, Any]:
        return {'preset': self.preset} | storable(self.overrides)

    def common_settings(self) -> dict[str, Any]:
        """Those of the leading net, with 'auto' for those that depend on the problem."""
        leads = [vars(recipes[0]) for recipes in self.candidates.values()]
        return {
            key: value if all(other[key] == value for other in leads) else 'auto'
            for key, value in leads[0].items()
        }


def read_call(preset: str, given: dict[str, Any]) -> Call:
    presets = all_presets()
    if isinstance(preset, str) and preset in RETIRED:
        now = ', '.join(f'{key}={value!r}' for key, value in RETIRED[preset].items())
        raise ValueError(f"The preset '{preset}' is no longer offered. In its place, pass {now}")
    preset = check_choice('preset', preset, presets)
    entry = presets[preset]

    def is_left_open(name: str, value: Any) -> bool:
        """'auto' leaves a setting to the preset, unless a single recipe can take it as a value."""
        is_value = name in ('weight_decay', 'consistency', 'feature_dropout', 'scaling')
        is_auto = (
            isinstance(value, str) and value == 'auto' and name in Settings.__dataclass_fields__
        )
        return is_auto and not (is_value and 'recipes' not in entry)

    overrides = {
        name: Settings.check(name, v) for name, v in given.items() if not is_left_open(name, v)
    }
    if 'recipes' not in entry:
        settings = Settings(**entry | overrides)
        return Call(preset, overrides, {settings.net: [settings]})

    leads = [net for net in entry['recipes'] if net != 'paper']
    if 'net' in overrides:
        leads = [check_choice('net', overrides['net'], entry['recipes'])]
        leads += [key for key in OF_CONTEXT if leads == ['context'] and key in entry['recipes']]
    bases = presets[entry.get('base', preset)]['recipes']
    candidates = {}
    for lead in leads:
        recipes: list[Settings] = []
        for member in entry['recipes'][lead]:
            net = 'streams' if lead == 'streams' else member.get('net', lead)
            changes = entry.get('changes', {}).get(net, {})
            values = bases[net][0] | changes | member | overrides
            if values.get('try_without_edges') == 'auto':  # Unless the call has chosen the net.
                values['try_without_edges'] = 'net' not in overrides
            recipes.append(
                Settings(
                    **values
                    | {'net': bases[net][0]['net']}
                    | (recipes[0].shared if recipes else {})
                )
            )
        candidates[lead] = recipes
    return Call(preset, overrides, candidates)


DEFAULTS = OWN | {name: getattr(Settings, name) for name in (*LISTED, 'loss')}


class Params:
    _is_regressor = False

    def __init__(
        self,
        preset: str = 'default',
        *,
        seed: int | None = None,
        device: torch.device | str | None = None,
        progress: bool = True,
        **settings: Any,
    ) -> None:
        listed = {name: DEFAULTS[name] for name in LISTED + ('loss',) * self._is_regressor}
        own = {'preset': preset, 'seed': seed, 'device': device, 'progress': progress}
        self._assign(own | listed | settings)

    def _assign(self, params: dict[str, Any]) -> None:
        """Changes nothing unless all are valid."""
        if params['seed'] is not None:
            check_int('seed', params['seed'], 0)
        check_bool('progress', params['progress'] or False)
        device = devices.resolve(params['device'])
        given = {key: value for key, value in _changed(params).items() if key not in OWN}
        call = read_call(params['preset'], given)
        if self._is_regressor and call.lead.class_weight is not None:
            raise ValueError("'class_weight' is for the classifier: a regression has no classes")
        if not self._is_regressor and 'loss' in call.overrides:
            raise ValueError("'loss' is for the regressor: a classifier learns by cross-entropy")
        self._params = params
        self._call = call
        self.seed = params['seed']
        self.device = device
        self.progress = params['progress']
        self._chosen: Settings | None = None  # By the last fit.

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of all settings. Until :meth:`fit`, those that the problem decides are 'auto'."""
        return self._call.common_settings() if self._chosen is None else dict(vars(self._chosen))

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
        if self._is_regressor:
            return replace(tags, estimator_type='regressor', regressor_tags=RegressorTags())
        return replace(
            tags, estimator_type='classifier', classifier_tags=ClassifierTags(multi_label=True)
        )

    def __repr__(self) -> str:
        arguments = [f'{key}={value!r}' for key, value in _changed(self.get_params()).items()]
        return f'{type(self).__name__}({", ".join(arguments)})'


def _changed(params: dict[str, Any]) -> dict[str, Any]:
    def is_default(key: str, value: Any) -> bool:
        return key in DEFAULTS and type(value) is type(DEFAULTS[key]) and value == DEFAULTS[key]

    return {key: value for key, value in params.items() if not is_default(key, value)}
