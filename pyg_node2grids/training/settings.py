"""The settings of training, with their checks."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..checks import Checked, check_bool, check_choice, check_float, check_int, setting
from ..tasks import plain_names
from ..tasks.metrics import check_metric
from ..typing import ClassWeight, Metric, Name
from .balance import BALANCES

OPTIMIZERS = {
    'adam': torch.optim.Adam,
    'adamw': torch.optim.AdamW,
    'nadam': torch.optim.NAdam,
    'rmsprop': torch.optim.RMSprop,
}
AUTO = ['auto']  # `fit` replaces this value before it trains.


def _check_rate(name: str, value: object) -> float:
    if (rate := check_float(name, value, 1)) == 1:
        raise ValueError(f"'{name}' must be less than 1")
    return rate


def _check_positive(name: str, value: object) -> float:
    if (number := check_float(name, value)) == 0:
        raise ValueError(f"'{name}' must be more than 0")
    return number


def _check_calibration(name: str, value: object) -> bool | float:
    """Accepts a bool, or the factor itself as a float, for a fit with nothing to validate on."""
    return _check_positive(name, value) if isinstance(value, float) else check_bool(name, value)


def _check_class_weight(name: str, value: Any) -> dict[Name, float]:
    if not hasattr(value, 'items'):
        raise ValueError(
            f"'{name}' must be None, 'balanced', or a mapping from classes to weights "
            f'(got {value!r})'
        )
    pairs = dict(value.items())
    weights = [check_float(name, w.item() if isinstance(w, Tensor) else w) for w in pairs.values()]
    return dict(zip(plain_names(pairs), weights, strict=True))


@dataclass(frozen=True)
class TrainingSettings(Checked):
    """The settings of the optimiser, the noise and the objective. docs/api.md explains each."""

    optimizer: str = setting('adam', check_choice, OPTIMIZERS)
    lr: float = setting(0.005, check_float)
    beta2: float = setting(0.999, _check_rate)
    schedule: str = setting('constant', check_choice, ('constant', 'cosine'))
    weight_decay: float = setting(5e-4, check_float, also=AUTO)
    attention_decay: float = setting(0.0, check_float)
    batch_size: int = setting(256, check_int, 1, also=AUTO)
    epochs: int = setting(200, check_int, 1, also=AUTO)
    epoch_steps: int = setting(1, check_int, 1)
    patience: int | None = setting(20, check_int, 1, also=[*AUTO, None])
    auto_patience: int = setting(18, check_int, 1)
    averaging: float = setting(0.0, _check_rate)
    autocast: bool | str = setting('auto', check_choice, ('auto', True, False))
    cuda_graph: bool = setting(True, check_bool)
    distributed: bool = setting(True, check_bool)
    # Noise, and consistency under it.
    feature_dropout: float = setting(0.0, _check_rate, also=AUTO)
    label_dropout: float = setting(0.0, _check_rate)
    node_dropout: float = setting(0.0, _check_rate)
    neighbor_dropout: float = setting(0.0, _check_rate, is_shared=True)
    label_smoothing: float = setting(0.0, _check_rate)
    consistency: float = setting(0.0, check_float, also=AUTO)
    consistency_nodes: int = setting(400, check_int, 1)
    consistency_warmup: int = setting(200, check_int, 0)
    views: int = setting(2, check_int, 1)
    temperature: float = setting(0.5, _check_positive)
    balance: str = setting('limit', check_choice, BALANCES)
    # The objective.
    metric: Metric = setting('auto', check_metric, is_shared=True)
    class_weight: ClassWeight | None = setting(
        None, _check_class_weight, also=[None, 'balanced'], is_shared=True
    )
    calibrate: bool | float = setting(False, _check_calibration)
