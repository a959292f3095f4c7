"""`Settings` is all that one net of an estimator, its encoder and its training can be told."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..checks import check_bool, check_choice, check_int, setting
from ..encoding import EncoderSettings, Fusion, GridEncoder
from ..encoding.grids import FILLS
from ..nn import GridNet, Net, Node2GridsNet
from ..nn.base import NetSettings
from ..tasks import LOSSES, Task
from ..training.settings import TrainingSettings

PAPER_ONLY = ('kernel_size', 'fill', 'share_slots')
# These values turn off the input that only the context net reads.
WITHOUT_CONTEXT = {'use_labels': False, 'summaries': False, 'card_channels': 0}
WITHOUT_CONTEXT |= {'use_edge_attr': False, 'use_edge_type': False}


@dataclass(frozen=True)
class Settings(EncoderSettings, NetSettings, TrainingSettings):
    """The settings of one net. docs/api.md explains each, and a saved model holds them all."""

    net: str = setting('paper', check_choice, ('paper', 'context', 'mean'), is_fixed=True)
    fill: str = setting('fuse', check_choice, FILLS)
    linear: bool = setting(False, check_bool)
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
        """The settings that the nets of one fit have in common, as they read the same grids."""
        names = [*EncoderSettings.__dataclass_fields__, *self.noted('is_shared')]
        return {name: getattr(self, name) for name in names}

    @property
    def training_slots(self) -> int:
        """The number of slots that training selects.

        It is more than `k` if neighbours are to be dropped. A walk gets no spare slots, since its
        course depends on their number.
        """
        if self.rank == 'walk':
            return self.k
        spare = 2 * self.neighbor_dropout / (1 - self.neighbor_dropout)
        return math.ceil(self.k * (1 + spare))

    def resolved(self, num_labels: int, is_bag: bool = False) -> 'Settings':
        """Returns the settings as training takes them, with a number for each 'auto'.

        Weight decay and consistency training make up for scarce labels.
        """
        automatic: dict[str, Any] = {
            'weight_decay': min(4 / num_labels**1.5, 0.01),
            'consistency': float(num_labels < 500),
            'feature_dropout': 0.5 if is_bag else 0.0,  # A word can be spared, a measurement not.
        }
        chosen = {name: value for name, value in automatic.items() if getattr(self, name) == 'auto'}
        if not self.use_labels or self.net != 'context':
            chosen['label_dropout'] = 0.0
        return replace(self, **chosen)

    def class_weights(self, task: Task) -> Tensor | None:
        """Returns the `[c]` weights that `class_weight` stands for, if it is set."""
        return None if self.class_weight is None else task.class_weights(self.class_weight)

    def new_encoder(self, device: torch.device) -> GridEncoder:
        """Returns an encoder with these settings, which is not fitted yet."""
        names = EncoderSettings.__dataclass_fields__
        encoder = GridEncoder(device=device, **{name: getattr(self, name) for name in names})
        encoder.fusion = Fusion(self.theta, self.fill) if self.net == 'paper' else None
        return encoder

    def empty_net(self, encoder: GridEncoder, num_features: int | None = None) -> Net:
        """Returns a net on the meta device, so it has no values and draws no random number."""
        assert encoder.task is not None
        names = 'conv_channels', 'act', 'theta', 'heads', 'batch_norm', 'dropout', 'conv_dropout'
        options = {name: getattr(self, name) for name in names}
        options['feature_dropout'] = 0.0  # The training step adds the noise on the input.
        sizes = self.hidden_channels, encoder.task.out_channels
        num_features = num_features or len(encoder.columns.names())
        with torch.device('meta'):
            if self.net == 'paper':
                for name in (*PAPER_ONLY, 'second_hop', 'flow', 'rank'):
                    options[name] = getattr(self, name)
                net = Node2GridsNet(num_features, *sizes, k=self.k, **options)
                net._check_scaled = encoder.sources[0].scale_check
                return net
            channels = {
                name: replace(block, features=num_features) if block.features else block
                for name, block in encoder.channels.items()
            }
            options |= {'depth': self.depth, 'pool_first': self.net == 'mean'}
            return GridNet(channels, *sizes, node_dropout=0.0, label_dropout=0.0, **options)


def storable(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns `settings` as a file holds them: a `metric` that is a function becomes 'auto'."""
    return {name: 'auto' if callable(value) else value for name, value in settings.items()}
