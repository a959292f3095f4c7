"""The result of training, and its saved form."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..nn import Node2GridsNet
from .scaling import Scaler
from .settings import Settings


@dataclass(frozen=True)
class Fitted:
    settings: Settings
    model: Node2GridsNet
    scaler: Scaler
    multi_label: bool
    history: list[dict[str, float]]

    def to_dict(self) -> dict[str, Any]:
        return {
            'settings': dataclasses.asdict(self.settings),
            'weights': {name: t.cpu() for name, t in self.model.state_dict().items()},
            'scaler': dataclasses.asdict(self.scaler),
            'multi_label': self.multi_label,
            'history': self.history,
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any], device: torch.device) -> 'Fitted':
        # The back end changes no result, and the one that was used may be missing here.
        settings = Settings(**saved['settings'] | {'backend': 'auto'})
        model = restore_net(settings, saved['weights']).to(device)
        return cls(
            settings, model, Scaler(**saved['scaler']), saved['multi_label'], saved['history']
        )


def restore_net(settings: Settings, weights: dict[str, Tensor]) -> Node2GridsNet:
    with torch.device('meta'):  # Draws no random numbers.
        model = settings.net(weights['conv.weight'].size(1), len(weights['lin2.weight']))
    model.load_state_dict(weights, assign=True)
    return model.eval()
