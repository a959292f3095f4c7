"""The result of training, and its saved form."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..features import Scaler
from ..nn import Node2GridsNet
from ..tasks import Classes, MultiLabel, Task
from .settings import Settings


@dataclass(frozen=True)
class Fitted:
    settings: Settings
    model: Node2GridsNet
    scaler: Scaler
    task: Task
    history: list[dict[str, float]]

    def to_dict(self) -> dict[str, Any]:
        return {
            'settings': dataclasses.asdict(self.settings),
            'weights': {name: t.cpu() for name, t in self.model.state_dict().items()},
            'scaler': dataclasses.asdict(self.scaler),
            'multi_label': isinstance(self.task, MultiLabel),
            'history': self.history,
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any], device: torch.device) -> 'Fitted':
        # The back end changes no result, and the one that was used may be missing here.
        settings = Settings(**saved['settings'] | {'backend': 'auto'})
        model = restore_net(settings, saved['weights']).to(device)
        task = (MultiLabel if saved['multi_label'] else Classes)(model.out_channels)
        return cls(settings, model, Scaler(**saved['scaler']), task, saved['history'])


def restore_net(settings: Settings, weights: dict[str, Tensor]) -> Node2GridsNet:
    model = settings.empty_net(weights['conv.weight'].size(1), len(weights['lin2.weight']))
    model.load_state_dict(weights, assign=True)
    return model.eval()
