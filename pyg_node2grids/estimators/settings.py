"""`Settings`: all that one net of an estimator, its encoder and its training can be told."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..checks import check_bool, check_choice, check_int, setting
from ..encoding import EncoderSettings, Fusion, GridEncoder
from ..encoding.grids import FILLS
from ..nn import GridNet, Net, Node2GridsNet
from ..nn.base import NetSettings
from ..tasks import LOSSES
from ..training.settings import TrainingSettings

PAPER_ONLY = ('kernel_size', 'fill', 'share_slots')
# What only the context net reads.
WITHOUT_CONTEXT = {'use_labels': False, 'summaries': False, 'card_channels': 0}
WITHOUT_CONTEXT |= {'use_edge_attr': False, 'use_edge_type': False}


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
        if self.rank == 'walk':
            return self.k
        spare = 2 * self.neighbor_dropout / (1 - self.neighbor_dropout)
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
        names = EncoderSettings.__dataclass_fields__
        encoder = GridEncoder(device=device, **{name: getattr(self, name) for name in names})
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
            if self.net == 'paper':
                common |= {'kernel_size': self.kernel_size, 'share_slots': self.share_slots}
                common['feature_dropout'] = 0.0  # The training step adds the noise on the input.
                net = Node2GridsNet(num_features, *sizes, k=self.k, **common)
                net._fill = self.fill
                net._selection = tuple(self.selection)
                net._check_scaled = encoder.sources[0].scale_check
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
