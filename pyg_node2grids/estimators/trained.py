"""The result of training: an encoder and its nets, and their stored form."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import devices
from ..devices import check_memory
from ..encoding.encoder import GridEncoder
from ..encoding.grids import NodeGrids
from ..encoding.state import State
from ..nn import Net, Node2GridsNet
from ..nn.wrappers import Blend, InUnits
from ..tasks import Regression, Task
from ..training.batcher import Batcher, infer
from ..typing import Stored
from .settings import Settings

BLEND_SCALE = 0.015  # A net that scores this much less on validation weighs `1 / e` as much.

History = list[dict[str, float]]


class Member(NamedTuple):
    """One trained net. `best` has several."""

    settings: Settings
    net: Net
    history: History
    score: float  # On validation, or 0 without it.

    @classmethod
    def restore(
        cls,
        settings: Settings,
        weights: dict[str, Tensor],
        history: History,
        encoder: GridEncoder,
        score: float | None = None,
    ) -> 'Member':
        """The `score` is by default the best in `history`."""
        state = encoder._state
        assert state.task is not None
        net = settings.empty_net(state.channels, state.task.out_channels)
        net.load_state_dict(weights, assign=True)
        if isinstance(net, Node2GridsNet):
            net._check_scaled = state.scale_check
        if score is None:
            score = max((entry.get('val_score', 0.0) for entry in history), default=0.0)
        return cls(settings, net.eval(), history, score)


class TrainedModel:
    """All that an estimator predicts with.

    Attributes:
        net: Gives the logits: one member's net, or the blend of several.
        model: `net` as users get it. For a regression it gives values in the units of `y`.
    """

    def __init__(self, members: list[Member], encoder: GridEncoder, device: torch.device) -> None:
        assert encoder._state.task is not None
        self.members = members
        self.encoder = encoder
        self.task: Task = encoder._state.task
        self.settings = members[0].settings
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

    def on(self, device: torch.device) -> 'TrainedModel':
        """Moves the net, unless it is there."""
        if self.net.lin2.weight.device != device:
            self.net.to(device)
        return self

    def infer(self, grids: NodeGrids, device: torch.device, embeds: bool = False) -> Tensor:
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
            node = int(grids.nodes[~is_finite.to(grids.nodes.device)][0])
            raise ValueError(f"'x' has a NaN or infinite value at or near node {node}")
        return out.to(grids.x.device)

    def to_dict(self) -> Stored:
        members = [
            {
                'settings': member.settings.to_dict(),
                'weights': {name: t.cpu() for name, t in member.net.state_dict().items()},
                'history': member.history,
                'score': member.score,
            }
            for member in self.members
        ]
        return {'members': members, 'encoder': self.encoder._state.to_dict()}

    @classmethod
    def from_dict(
        cls, saved: Stored, device: torch.device, backend: str = 'auto', **changes: Any
    ) -> 'TrainedModel':
        """The stored back end is not taken: it changes no result, and may be missing here."""
        state = State.from_dict(saved['encoder'])
        encoder = GridEncoder._of(replace(state.options, backend=backend), device, state)
        members = []
        for member in saved['members']:
            weights = member['weights']
            if not all(t.isfinite().all() for t in weights.values()):
                raise ValueError('Its weights are not all finite')
            settings = Settings(**member['settings'] | {'backend': backend} | changes)
            members.append(
                Member.restore(settings, weights, member['history'], encoder, member['score'])
            )
        return cls(members, encoder, device)


def joint_history(histories: list[History]) -> History:
    """The epochs of several nets in one list, numbered through, each with its `member`."""
    if len(histories) == 1:
        return histories[0]
    entries = [entry | {'member': i} for i, history in enumerate(histories) for entry in history]
    return [entry | {'epoch': epoch} for epoch, entry in enumerate(entries, 1)]
