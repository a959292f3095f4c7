"""The result of training, an encoder and its nets, and the files that hold it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import devices, files
from ..compat.formats import upgrade
from ..devices import CPU, check_memory
from ..encoding import GridEncoder, Grids
from ..nn import Net
from ..nn.wrappers import Blend, InUnits
from ..tasks import Regression, Task, evaluate
from ..tasks.metrics import metric_for, sign_of
from ..training.batcher import Batcher, infer
from ..typing import Stored
from .settings import Settings, storable

BLEND_SCALE = 0.015  # A net that scores this much less on validation weighs `1 / e` as much.

Epochs = list[dict[str, float]]
# These may change on resuming: the first two if the call says so, and the rest with the machine.
LENGTHS = ('epochs', 'patience')
OF_MACHINE = ('backend', 'distributed', 'autocast', 'cuda_graph')


class Member(NamedTuple):
    """One trained net. `best` has several."""

    settings: Settings
    net: Net
    history: Epochs
    score: float  # On validation, or 0 without it.

    @classmethod
    def restore(
        cls,
        settings: Settings,
        weights: dict[str, Tensor],
        history: Epochs,
        encoder: GridEncoder,
        score: float | None = None,
    ) -> 'Member':
        """The `score` is by default the best in `history`."""
        net = settings.empty_net(encoder)
        net.load_state_dict(weights, assign=True)
        if score is None:
            score = max((entry.get('val_score', 0.0) for entry in history), default=0.0)
        return cls(settings, net.eval(), history, score)


class Model:
    """All that an estimator predicts with.

    Attributes:
        net: Gives the logits: one member's net, or the blend of several.
        model: `net` as users get it. For a regression it gives values in the units of `y`.
        lacks_metric: Whether the metric was a function, which a file has not kept.
    """

    lacks_metric = False

    def __init__(self, members: list[Member], encoder: GridEncoder, device: torch.device) -> None:
        assert encoder.task is not None
        self.members = members
        self.encoder = encoder
        self.task: Task = encoder.task
        self.settings = members[0].settings
        self.metric = metric_for(self.settings.metric, self.task, self.settings.class_weight)
        self.history = joint_history([member.history for member in members])

        ranked = sorted(members, key=lambda member: -member.score)
        nets = [member.net.to(device) for member in ranked]
        self.net: Any = nets[0]
        if len(nets) > 2:  # Of one net and its rival, the better one answers.
            weights = [math.exp((each.score - ranked[0].score) / BLEND_SCALE) for each in ranked]
            self.net = Blend(nets, weights, self.task).eval()
        self.model = self.net
        if isinstance(self.task, Regression):
            self.model = InUnits([self.net], self.task).eval()

    def on(self, device: torch.device) -> 'Model':
        """Moves the net, unless it is there."""
        if self.net.lin2.weight.device != device:
            self.net.to(device)
        return self

    def infer(self, grids: Grids, device: torch.device, embeds: bool = False) -> Tensor:
        """The logits `[n, c]`, or the embeddings, on the device of `x`."""
        width = self.net.hidden_channels if embeds else self.task.out_channels
        num_bytes = 8 * len(grids) * width  # Probabilities are made beside the logits.
        what = f'A result of shape [{len(grids):,}, {width:,}]'
        check_memory(what, num_bytes, device, "Ask for fewer 'nodes' at a time.")
        with devices.current(device):
            dtype = devices.working_dtype(device, self.settings.autocast)
            batcher = Batcher(grids, device, dtype, len(grids))
            out = infer(self.on(device).net, batcher, torch.arange(len(grids)), embeds)
        is_finite = out.sum(1).isfinite()
        if not is_finite.all():
            node = int(grids.centers[~is_finite.to(grids.centers.device)][0])
            raise ValueError(f"'x' has a NaN or infinite value at or near node {node}")
        return out.to(grids.x.device)

    def score(self, logits: Tensor, y: Tensor, weight: Tensor | None = None) -> float:
        """By the metric that chose the epoch. Higher is better."""
        if self.lacks_metric:
            raise ValueError(
                "The model's 'metric' was a function, which a file cannot hold. Pass it to 'score'"
            )
        return sign_of(self.metric) * evaluate(self.metric, self.task, logits, y, weight)

    def to_dict(self) -> Stored:
        members = [
            {
                'settings': storable(vars(member.settings)),
                'weights': {name: t.cpu() for name, t in member.net.state_dict().items()},
                'history': member.history,
                'score': member.score,
            }
            for member in self.members
        ]
        lacks_metric = self.lacks_metric or callable(self.metric)
        return {
            'members': members,
            'encoder': self.encoder.state_dict(),
            'lacks_metric': lacks_metric,
        }

    @classmethod
    def from_dict(
        cls, saved: Stored, device: torch.device, backend: str = 'auto', **changes: Any
    ) -> 'Model':
        """The stored back end is not taken: it changes no result, and may be missing here."""
        encoder = GridEncoder(backend=backend, device=device)
        encoder.load_state_dict(saved['encoder'])
        members = []
        for member in saved['members']:
            weights = member['weights']
            if not all(t.isfinite().all() for t in weights.values()):
                raise ValueError('Its weights are not all finite')
            settings = Settings(**member['settings'] | {'backend': backend} | changes)
            members.append(
                Member.restore(settings, weights, member['history'], encoder, member['score'])
            )
        model = cls(members, encoder, device)
        model.lacks_metric = saved['lacks_metric'] and not callable(model.metric)
        return model


def joint_history(histories: list[Epochs]) -> Epochs:
    """The epochs of several nets in one list, numbered through, each with its `member`."""
    if len(histories) == 1:
        return histories[0]
    entries = [entry | {'member': i} for i, history in enumerate(histories) for entry in history]
    return [entry | {'epoch': epoch} for epoch, entry in enumerate(entries, 1)]


def read_model(path: files.PathLike, device: torch.device) -> tuple[Model, dict[str, Any]]:
    """The model, and all that the file holds, in the current format."""
    saved = files.read(path, 'model')
    try:
        content = upgrade(saved)
        return Model.from_dict(content, device), content
    except (KeyError, IndexError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"'{path}' does not hold a whole model of format version {saved['version']}: {error!r}"
        ) from error


@dataclass(frozen=True)
class Checkpoint:
    """A run to resume. Its encoder and settings count, whatever the code's defaults are by now."""

    path: files.PathLike
    content: Stored

    @cached_property
    def model(self) -> Model:
        return Model.from_dict(self.content, CPU)

    @property
    def training(self) -> Stored:
        """As from `Run.state_dict`."""
        return self.content['training']

    def recipes(self, call: Stored, meant: Sequence[Settings]) -> list[Settings]:
        """The stored settings of each net. Another run's file is refused, not overwritten.

        Args:
            call: The preset and the overrides that the estimator has now.
            meant: The settings that it would start a new run with.
        """
        stored = [Settings(**recipe) for recipe in self.training['recipes']]
        earlier = self.training['call']
        is_same_preset = call['preset'] == earlier.get('preset', call['preset'])
        keys = list(vars(stored[0]))
        if is_same_preset:  # Where the calls agree, it is the preset that has changed.
            keys = [key for key in keys if call.get(key, ...) != earlier.get(key, ...)]

        differing = {
            key
            for before, now in zip(stored, meant, strict=False)
            for key in keys
            if key not in LENGTHS + OF_MACHINE and storable(vars(now))[key] != getattr(before, key)
        }
        if not is_same_preset and len(meant) != len(stored):
            differing.add('preset')
        if differing:
            raise self.refusal(*sorted(differing))

        # A file holds no callable metric.
        taken = [*OF_MACHINE, *(key for key in LENGTHS if key in keys)]
        if callable(meant[0].metric):
            taken.append('metric')
        recipes = []
        for i, recipe in enumerate(stored):
            now = meant[min(i, len(meant) - 1)]
            recipes.append(replace(recipe, **{key: getattr(now, key) for key in taken}))
        return recipes

    @contextmanager
    def blaming_the_data(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise self.refusal('data', cause=str(error)) from error

    def refusal(self, *differences: str, cause: str = '') -> ValueError:
        return ValueError(
            f"The checkpoint '{self.path}' is from a run that differs in {list(differences)}. "
            f'Choose another path, or delete the file. {cause}'.strip()
        )
