"""What a training run can be told, and the named presets."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..checks import check_bool, check_choice, check_float, check_int
from ..features import SCALINGS, Layout
from ..grid import FILLS, Fusion
from ..labels import plain_names
from ..metrics import check_metric
from ..nn import ContextNet, MeanNet, Node2GridsNet
from ..selection import Selection
from ..selection.backends import BACKENDS
from ..selection.edges import FLOWS
from ..tasks import Classes, Regression, Task
from ..training.noise import Noise
from ..training.step import OPTIMIZERS

AUTOMATIC = ('weight_decay', 'consistency', 'feature_dropout')
COUNTS = {'epochs': 1, 'batch_size': 1, 'consistency_nodes': 1, 'views': 1}  # The least of each.
COUNTS |= {'split': 0, 'consistency_warmup': 0, 'depth': 0}
WEIGHTS = ('lr', 'attention_decay', 'temperature', 'weight_decay', 'consistency')
RATES = (
    *('feature_dropout', 'node_dropout', 'neighbor_dropout', 'label_dropout'),
    *('label_smoothing', 'averaging'),
)
SWITCHES = ('second_hop', 'inductive', 'distributed', 'use_labels', 'summaries', 'calibrate')
CHOICES = {
    'net': ('paper', 'context', 'mean'),
    'rank': ('auto', 'degree', 'walk'),
    'fill': FILLS,
    'flow': FLOWS,
    'backend': BACKENDS,
    'scaling': SCALINGS,
    'missing': ('auto', 'mean', 'error'),
    'optimizer': OPTIMIZERS,
    'schedule': ('constant', 'cosine'),
    'autocast': ('auto', True, False),
}
# What the nets of a blend have in common, as they read the same grids.
SHARED = (
    *('k', 'second_hop', 'flow', 'backend', 'rank', 'scaling', 'missing', 'use_labels'),
    *('summaries', 'neighbor_dropout', 'inductive', 'split', 'metric', 'class_weight'),
)
# What fitted weights depend on.
SHAPING = (
    *('net', 'k', 'hidden_channels', 'conv_channels', 'kernel_size', 'heads', 'depth'),
    *('batch_norm', 'share_slots', 'use_labels', 'summaries', 'scaling'),
)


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
    rank: str = 'degree'
    scaling: str = 'auto'
    missing: str = 'auto'
    use_labels: bool = False
    summaries: bool = False
    # The net.
    net: str = 'paper'
    depth: int = 0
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
    feature_dropout: float = 0.0  # Or 'auto', until `resolved`.
    label_dropout: float = 0.0
    node_dropout: float = 0.0
    neighbor_dropout: float = 0.0
    label_smoothing: float = 0.0
    consistency: float = 0.0  # Or 'auto', until `resolved`.
    consistency_nodes: int = 400
    consistency_warmup: int = 200
    views: int = 2
    temperature: float = 0.5
    # The objective.
    metric: Any = 'auto'
    class_weight: Any = None
    calibrate: bool = False
    # The data.
    inductive: bool = False
    split: int = 0
    distributed: bool = True

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if name != 'metric':
                object.__setattr__(self, name, storable(value) if not callable(value) else value)
        for name, least in COUNTS.items():
            check_int(name, getattr(self, name), least)
        for name in (*WEIGHTS, *RATES):
            value = getattr(self, name)
            if (name in AUTOMATIC and value == 'auto') or (name == 'consistency' and value is True):
                continue
            if check_float(name, value, 1 if name in RATES else math.inf) == 1 and name in RATES:
                raise ValueError(f"'{name}' must be less than 1")
        for name in SWITCHES:
            check_bool(name, getattr(self, name))
        for name, choices in CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        if self.temperature == 0:
            raise ValueError("'temperature' must be more than 0")
        if self.patience is not None:
            check_int('patience', self.patience, 1)
        check_metric(self.metric)
        if isinstance(self.class_weight, Mapping):
            for weight in self.class_weight.values():
                check_float('class_weight', weight)
        elif self.class_weight not in (None, 'balanced'):
            raise ValueError(
                "'class_weight' must be None, 'balanced', or a mapping from classes to weights "
                f'(got {self.class_weight!r})'
            )
        check_bool('share_slots', self.share_slots)
        self.empty_net(Layout(1), 1)  # The net checks its own arguments.

    def resolved(self, num_labels: int, is_bag: bool = False) -> 'Settings':
        """Replaces 'auto'. The first two make up for scarce labels, and fade as those grow."""
        automatic: dict[str, Any] = {
            'weight_decay': min(4 / num_labels**1.5, 0.01),
            'consistency': float(num_labels < 500),
            'feature_dropout': 0.5 * is_bag,  # A word can be spared, and a measurement cannot.
        }
        chosen = {name: automatic[name] for name in AUTOMATIC if getattr(self, name) == 'auto'}
        return replace(self, **chosen) if chosen else self

    def to_dict(self) -> dict[str, Any]:
        return {name: storable(value) for name, value in vars(self).items()}

    def metric_for(self, task: Task) -> Any:
        if self.metric != 'auto':
            return self.metric
        is_weighted = self.class_weight is not None and isinstance(task, Classes)
        return 'balanced_accuracy' if is_weighted else task.metric

    def calibrates(self, task: Task) -> bool:
        return self.calibrate and self.class_weight is None and not isinstance(task, Regression)

    def selection(self) -> Selection:
        return Selection(**self._arguments_of(Selection))

    def fusion(self) -> Fusion:
        return Fusion(self.theta, self.fill)

    def noise(self) -> Noise:
        labels = self.label_dropout * (self.use_labels and self.net == 'context')
        return Noise(self.neighbor_dropout, self.node_dropout, self.feature_dropout, labels)

    def empty_net(self, layout: Layout, out_channels: int) -> Node2GridsNet:
        """A net without values, for which no random number is drawn."""
        arguments = self._arguments_of(Node2GridsNet)
        arguments['out_channels'] = out_channels
        unfused = {
            key: v for key, v in arguments.items() if key not in ('kernel_size', 'share_slots')
        }
        with torch.device('meta'):
            if self.net == 'paper':
                net = Node2GridsNet(layout.features, **arguments)
            elif self.net == 'mean':
                net = MeanNet(layout, **unfused)
            else:
                net = ContextNet(layout, depth=self.depth, **unfused)
        net._selection, net._fill = self.selection(), self.fill
        return net

    def _arguments_of(self, cls: type) -> dict[str, Any]:
        names = inspect.signature(cls).parameters
        return {name: value for name, value in vars(self).items() if name in names}


def storable(value: Any) -> Any:
    """As the types of Python itself, which load with `weights_only`. No function can be stored."""
    if isinstance(value, Mapping) or hasattr(value, 'to_dict'):
        pairs = dict(value.items())
        return dict(zip(plain_names(pairs), map(storable, pairs.values()), strict=True))
    if callable(value):
        return 'auto'
    if hasattr(value, 'item'):
        return value.item() if math.prod(value.shape) == 1 else value.tolist()
    return value
