"""The result of training: what it predicts with, and its saved form."""

import math
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import devices
from ..checks import as_node_ids
from ..features import cheaper_form, cost
from ..nn import Node2GridsNet
from ..nn.wrappers import Blend, InUnits
from ..selection import NeighborTable
from ..selection.topology import OfTable, Topology
from ..tasks import TASKS, Regression, Task
from ..training.encoder import Encoder, NodeSet
from ..training.feed import infer
from ..training.graphs import Graphs
from .assemble import make_feed
from .settings import Settings

BLEND_SCALE = 0.015  # A net that scores this much less on validation weighs `1 / e` as much.

History = list[dict[str, float]]


class Member(NamedTuple):
    settings: Settings
    net: Node2GridsNet
    history: History

    @classmethod
    def restore(
        cls, s: Settings, weights: dict[str, Tensor], history: History, encoder: Encoder, task: Task
    ) -> 'Member':
        net = s.empty_net(encoder.layout, task.out_channels)
        net.load_state_dict(weights, assign=True)
        net._check_scaled = encoder.profile
        return cls(s, net.eval(), history)

    @property
    def score(self) -> float:
        return max(entry.get('val_score', 0.0) for entry in self.history) if self.history else 0.0


class Fitted:
    def __init__(self, members: list[Member], encoder: Encoder, task: Task, device: torch.device):
        self.members, self.encoder, self.task = members, encoder, task
        self.settings, self.history = (
            members[0].settings,
            joint_history([m.history for m in members]),
        )
        ranked = sorted(members, key=lambda member: -member.score)
        weights = [math.exp((member.score - ranked[0].score) / BLEND_SCALE) for member in ranked]
        nets = [member.net.to(device) for member in ranked]
        self.net: Any = nets[0] if len(nets) == 1 else Blend(nets, weights, task).eval()
        self.model = InUnits([self.net], task).eval() if isinstance(task, Regression) else self.net

    def read(self, data: Any, table: NeighborTable | None) -> Graphs:
        return Graphs(data, self.encoder.inputs, getattr(table, 'num_nodes', None))

    def topology(
        self, graphs: Graphs, table: NeighborTable | None, device: torch.device
    ) -> Topology:
        how = self.settings.selection()
        if table is None:
            return graphs.topology(how, device)
        return OfTable(table, how, graphs.x.num_rows)

    def node_set(self, graphs: Graphs, nodes: Tensor, topology: Topology) -> NodeSet:
        s, encoder = self.settings, self.encoder
        if isinstance(topology, OfTable):
            as_node_ids('nodes', nodes[nodes >= topology.table.num_nodes], topology.table.num_nodes)
        if encoder.is_weighted and not topology.is_weighted:
            warnings.warn(
                "The model was trained with 'edge_weight', but all edges weigh the same here. "
                "A 'NeighborTable' holds no weights",
                stacklevel=4,
            )
        x = encoder.filled(graphs.x)
        if not cost.reads_few(x, len(nodes) * (s.k + 1)):
            x = graphs.once(('x', encoder.gaps is None), lambda: cheaper_form(x))
        labels = encoder.known_labels(graphs, self.task, s.split)
        keeper = None if isinstance(topology, OfTable) else graphs
        return encoder.node_set(x, topology, nodes, s.k, labels, keeper=keeper)

    def infer(self, nodes: NodeSet, device: torch.device, embeds: bool = False) -> Tensor:
        """The logits, or the embeddings, on the device of `x`."""
        net = self.net.to(device)
        function: Callable[[Any], Tensor] = net.embed if embeds else net
        width = net.hidden_channels if embeds else net.out_channels
        out = torch.empty(len(nodes), width, device=device)
        with devices.current(device):
            feed = make_feed(nodes, self.encoder.scaler, self.settings, device, len(nodes))
            for part, at in infer(net, feed, torch.arange(len(nodes), device=feed.home), function):
                out[at] = part
        if not (finite := out.sum(1).isfinite()).all():
            node = int(nodes.nodes[~finite.to(nodes.nodes.device)][0])
            raise ValueError(f"'x' has a NaN or infinite value at or near node {node}")
        return out.to(nodes.x.device)

    def to_dict(self) -> dict[str, Any]:
        members = [
            {
                'settings': settings.to_dict(),
                'weights': {name: t.cpu() for name, t in net.state_dict().items()},
                'history': history,
            }
            for settings, net, history in self.members
        ]
        task = {'kind': type(self.task).__name__, 'fields': asdict(self.task)}
        return {'members': members, 'encoder': self.encoder.to_dict(), 'task': task}

    @classmethod
    def from_dict(cls, saved: dict[str, Any], device: torch.device) -> 'Fitted':
        encoder = Encoder.from_dict(saved['encoder'])
        task, members = TASKS[saved['task']['kind']](**saved['task']['fields']), []
        for member in saved['members']:
            if not all(t.isfinite().all() for t in member['weights'].values()):
                raise ValueError('Its weights are not all finite')
            # The back end changes no result, and the one that was used may be missing here.
            settings = replace(Settings(**member['settings']), backend='auto')
            members.append(
                Member.restore(settings, member['weights'], member['history'], encoder, task)
            )
        return cls(members, encoder, task, device)


def joint_history(histories: list[History]) -> History:
    """The epochs of several nets are counted on, and say which `member` they belong to."""
    if len(histories) == 1:
        return histories[0]
    entries = [entry | {'member': i} for i, history in enumerate(histories) for entry in history]
    return [entry | {'epoch': epoch} for epoch, entry in enumerate(entries, 1)]
