"""What a training run can be told."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from ..checks import check_bool, check_choice, check_float, check_int
from ..encoding.batch import FILLS, Fusion
from ..encoding.blocks import Channels
from ..encoding.dense import Layout
from ..encoding.state import Options
from ..graph.times import storable_duration
from ..nn import GridNet, Net, Node2GridsNet
from ..nn.noise import Noise
from ..tasks import LOSSES, Classes, Regression, Task, plain_names
from ..tasks.metrics import check_metric
from ..training.balance import BALANCES
from ..training.step import OPTIMIZERS
from ..typing import ClassWeight, Metric

AUTOMATIC = ('weight_decay', 'consistency', 'feature_dropout')
COUNTS = {'epochs': 1, 'batch_size': 1, 'consistency_nodes': 1, 'views': 1}  # The least of each.
COUNTS |= {'consistency_warmup': 0, 'depth': 0, 'epoch_steps': 1}
WEIGHTS = ('lr', 'attention_decay', 'temperature', 'weight_decay', 'consistency')
RATES = (
    *('feature_dropout', 'node_dropout', 'neighbor_dropout', 'label_dropout'),
    *('label_smoothing', 'averaging'),
)
SWITCHES = (
    *('inductive', 'distributed', 'calibrate', 'share_slots', 'try_without_edges'),
    'cuda_graph',
)
CHOICES = {
    'net': ('paper', 'context', 'mean'),
    'fill': FILLS,
    'loss': LOSSES,
    'optimizer': OPTIMIZERS,
    'balance': BALANCES,
    'schedule': ('constant', 'cosine'),
    'autocast': ('auto', True, False),
}
TYPED = ('node_type', 'use_edge_attr', 'use_edge_type', 'time_attr', 'label_delay')
# What the nets of a blend have in common, as they read the same grids.
SHARED = (
    *('k', 'second_hop', 'flow', 'backend', 'rank', 'scaling', 'missing', 'use_labels'),
    *('summaries', 'card_channels', 'neighbor_dropout', 'inductive', 'split', 'metric'),
    *('class_weight', 'loss', *TYPED),
)
# What fitted weights depend on.
SHAPING = (
    *('net', 'k', 'hidden_channels', 'conv_channels', 'kernel_size', 'heads', 'depth'),
    *('batch_norm', 'share_slots', 'use_labels', 'summaries', 'card_channels', 'scaling'),
    *('loss', *TYPED),
)


@dataclass(frozen=True)
class Settings:
    """Every setting, each explained in docs/api.md.

    A preset in `presets.json` overrides these values, and a saved model holds them all.
    So the default of a field must leave behaviour as it is without that field. The names are
    public, and are the keys of the file format too.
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
    card_channels: int = 0
    # Types and times.
    node_type: str | None = None
    use_edge_attr: bool = False
    use_edge_type: bool = False
    time_attr: str | None = 'auto'
    label_delay: float | str | None = None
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
    try_without_edges: bool = False
    # The optimiser.
    optimizer: str = 'adam'
    lr: float = 0.005
    schedule: str = 'constant'
    weight_decay: float = 5e-4  # Or 'auto', until `resolved`.
    attention_decay: float = 0.0
    batch_size: int = 256
    epochs: int = 200
    epoch_steps: int = 1
    patience: int | None = 20
    averaging: float = 0.0
    autocast: bool | str = 'auto'
    cuda_graph: bool = True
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
    balance: str = 'limit'
    # The objective.
    loss: str = 'squared_error'  # Of a regression.
    metric: Metric = 'auto'
    class_weight: ClassWeight | None = None
    calibrate: bool = False
    # The data.
    inductive: bool = False
    split: int = 0
    distributed: bool = True

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if name != 'metric' and not callable(value):
                object.__setattr__(self, name, storable(value))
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
        # The encoder and the net check their own arguments.
        self.empty_net(Layout(1).channels(self.encoder_options().k), 1)

    def resolved(self, num_labels: int, is_bag: bool = False) -> 'Settings':
        """Replaces 'auto'. The first two make up for scarce labels, and fade as those grow."""
        automatic: dict[str, Any] = {
            'weight_decay': min(4 / num_labels**1.5, 0.01),
            'consistency': float(num_labels < 500),
            'feature_dropout': 0.5 if is_bag else 0.0,  # A word can be spared, a measurement not.
        }
        chosen = {name: automatic[name] for name in AUTOMATIC if getattr(self, name) == 'auto'}
        return replace(self, **chosen) if chosen else self

    def rounds(self, num_labels: int) -> int:
        """How often an epoch goes through the labelled nodes, to take `epoch_steps` steps."""
        return math.ceil(self.epoch_steps / math.ceil(num_labels / self.batch_size))

    def to_dict(self) -> dict[str, Any]:
        return {name: storable(value) for name, value in vars(self).items()}

    def metric_for(self, task: Task) -> Any:
        if self.metric != 'auto':
            return self.metric
        is_weighted = self.class_weight is not None and isinstance(task, Classes)
        return 'balanced_accuracy' if is_weighted else task.metric

    def calibrates(self, task: Task) -> bool:
        return self.calibrate and self.class_weight is None and not isinstance(task, Regression)

    def encoder_options(self) -> Options:
        names = [field.name for field in fields(Options) if field.name != 'fusion']
        options = Options(**{name: getattr(self, name) for name in names})
        if self.net != 'paper':
            return options
        no_blocks: dict[str, Any] = {'use_labels': False, 'summaries': False, 'card_channels': 0}
        return replace(options, fusion=Fusion(self.theta, self.fill), **no_blocks)

    def noise(self) -> Noise:
        reads_labels = self.use_labels and self.net == 'context'
        labels = self.label_dropout if reads_labels else 0.0
        return Noise(self.neighbor_dropout, self.node_dropout, self.feature_dropout, labels)

    @property
    def training_slots(self) -> int:
        """More than `k` if some are to be dropped, but not for a walk, which would be another."""
        return self.k if self.rank == 'walk' else self.noise().slots_needed(self.k)

    def empty_net(self, channels: dict[str, Channels], out_channels: int) -> Net:
        """A net without values, for which no random number is drawn."""
        names = 'conv_channels', 'act', 'theta', 'heads', 'batch_norm', 'dropout', 'conv_dropout'
        common = {name: getattr(self, name) for name in names}
        sizes = self.hidden_channels, out_channels
        net: Net
        with torch.device('meta'):
            if self.net == 'paper':
                common |= {'kernel_size': self.kernel_size, 'share_slots': self.share_slots}
                net = Node2GridsNet(channels['slots'].features, *sizes, k=self.k, **common)
                net._fill = self.fill
            else:  # The training step adds the noise on the input.
                common |= {'feature_dropout': 0.0, 'node_dropout': 0.0, 'label_dropout': 0.0}
                pool_first = self.net == 'mean'
                net = GridNet(channels, *sizes, depth=self.depth, pool_first=pool_first, **common)
        net._selection = self.encoder_options().selection
        return net


def storable(value: Any) -> Any:
    """As the types of Python itself, which load with `weights_only`. No function can be stored."""
    if isinstance(value, Mapping) or hasattr(value, 'to_dict'):
        pairs = dict(value.items())
        return dict(zip(plain_names(pairs), map(storable, pairs.values()), strict=True))
    if callable(value):
        return 'auto'
    value = storable_duration(value)
    if hasattr(value, 'item'):
        return value.item() if math.prod(value.shape) == 1 else value.tolist()
    return value
