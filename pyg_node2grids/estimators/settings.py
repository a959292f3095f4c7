"""What a training run can be told, and the named presets."""

import dataclasses
import inspect
import json
from dataclasses import dataclass
from importlib import resources
from typing import Any

import torch

from ..checks import check_choice, check_float, check_int
from ..features import SCALINGS
from ..grid import Fusion
from ..nn import Node2GridsNet
from ..training.graphs import Selection
from ..training.noise import Noise
from ..training.step import OPTIMIZERS
from ..transform import Node2GridsTransform

AUTOMATIC = ('weight_decay', 'consistency')
COUNTS = ('epochs', 'batch_size', 'consistency_nodes', 'views')
WEIGHTS = ('lr', 'attention_decay', 'temperature', *AUTOMATIC)
RATES = ('feature_dropout', 'node_dropout', 'neighbor_dropout', 'label_smoothing', 'averaging')


@dataclass(frozen=True)
class Settings:
    """Every setting, each explained in docs/api.md.

    A preset in `presets.json` overrides these values, and a saved model holds them all.
    So the default of a field must leave behaviour as it is without that field.
    """

    # The grid.
    k: int = 16
    theta: float = 0.4
    second_hop: bool = True
    fill: str = 'fuse'
    flow: str = 'source_to_target'
    backend: str = 'auto'
    scaling: str = 'auto'
    # The net.
    hidden_channels: int = 64
    conv_channels: int = 32
    kernel_size: int = 2
    heads: int = 50
    act: str | None = 'elu'
    dropout: float = 0.5
    conv_dropout: float = 0.0
    batch_norm: bool = False
    share_slots: bool = False
    # The optimiser.
    optimizer: str = 'adam'
    lr: float = 0.005
    schedule: str = 'constant'
    weight_decay: float = 5e-4  # Or 'auto', until `resolved`.
    attention_decay: float = 0.0
    batch_size: int = 256
    epochs: int = 200
    patience: int | None = 20
    averaging: float = 0.0
    autocast: bool | str = 'auto'
    # Noise, and consistency under it.
    feature_dropout: float = 0.0
    node_dropout: float = 0.0
    neighbor_dropout: float = 0.0
    label_smoothing: float = 0.0
    consistency: float = 0.0  # Or 'auto', until `resolved`.
    consistency_nodes: int = 400
    consistency_warmup: int = 200
    views: int = 2
    temperature: float = 0.5
    # The data.
    inductive: bool = False
    split: int = 0
    distributed: bool = True

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if hasattr(value, 'item'):  # A NumPy number would not load with `weights_only`.
                object.__setattr__(self, name, value.item())
        for name in COUNTS:
            check_int(name, getattr(self, name), 1)
        for name in WEIGHTS:
            if name not in AUTOMATIC or getattr(self, name) != 'auto':
                check_float(name, getattr(self, name))
        for name in RATES:
            if check_float(name, getattr(self, name), 1) == 1:
                raise ValueError(f"'{name}' must be less than 1")
        if self.temperature == 0:
            raise ValueError("'temperature' must be more than 0")
        if self.patience is not None:
            check_int('patience', self.patience, 1)
        check_int('split', self.split, 0)
        check_int('consistency_warmup', self.consistency_warmup, 0)
        check_choice('optimizer', self.optimizer, OPTIMIZERS)
        check_choice('schedule', self.schedule, ('constant', 'cosine'))
        check_choice('scaling', self.scaling, SCALINGS)
        check_choice('autocast', self.autocast, ('auto', True, False))
        # The transform and the net check their own arguments.
        self.transform(materialize=False)
        self.empty_net(1, 1)

    @classmethod
    def from_preset(cls, preset: str, **overrides: Any) -> 'Settings':
        presets = json.loads(resources.files(__package__).joinpath('presets.json').read_text())
        check_choice('preset', preset, presets)
        for name in ('materialize', 'cached'):  # Neither changes a result of the classifier.
            overrides.pop(name, None)
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(set(overrides) - set(names)):
            raise ValueError(f'Unknown settings {unknown}. The settings are {sorted(names)}')
        return cls(**presets[preset] | overrides)

    def resolved(self, num_labels: int) -> 'Settings':
        """Replaces 'auto'. Both regularisers make up for scarce labels, and fade as those grow."""
        automatic: dict[str, Any] = {
            'weight_decay': min(4 / num_labels**1.5, 0.01),
            'consistency': float(num_labels < 500),
        }
        chosen = {name: automatic[name] for name in AUTOMATIC if getattr(self, name) == 'auto'}
        return dataclasses.replace(self, **chosen)

    def selection(self) -> Selection:
        return Selection(**self._arguments_of(Selection))

    def fusion(self) -> Fusion:
        return Fusion(self.theta, self.fill)

    def noise(self) -> Noise:
        return Noise(self.neighbor_dropout, self.node_dropout, self.feature_dropout)

    def empty_net(self, in_channels: int, out_channels: int) -> Node2GridsNet:
        """A net without values, for which no random number is drawn."""
        arguments = self._arguments_of(Node2GridsNet)
        with torch.device('meta'):
            return Node2GridsNet(in_channels, out_channels=out_channels, **arguments)

    def transform(self, materialize: bool) -> Node2GridsTransform:
        arguments = self._arguments_of(Node2GridsTransform)
        return Node2GridsTransform(materialize=materialize, **arguments)

    def _arguments_of(self, cls: type) -> dict[str, Any]:
        names = inspect.signature(cls).parameters
        return {name: value for name, value in vars(self).items() if name in names}
