"""From graphs to what a net reads. It is fitted on the training graph, and saved with the net."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..features import Features, Layout, Scaler
from ..features.describe import Describer, KnownLabels, Surroundings
from ..features.named import Gaps, Schema
from ..features.profile import Profile
from ..files import checksum
from ..selection import Slots
from ..selection.topology import Topology
from ..tasks import Task
from .graphs import Graphs, Inputs


@dataclass(frozen=True)
class NodeSet:
    x: Features  # Unscaled.
    nodes: Tensor  # [n]
    slots: Slots
    surroundings: Surroundings | None = None
    y: Tensor | None = None  # [n] or [n, c]

    def __len__(self) -> int:
        return len(self.nodes)

    def part(self, rows: slice, y: Tensor) -> 'NodeSet':
        surroundings = self.surroundings and self.surroundings[rows]
        return NodeSet(self.x, self.nodes[rows], self.slots[rows], surroundings, y)


@dataclass(frozen=True)
class Encoder:
    inputs: Inputs
    gaps: Gaps | None
    scaler: Scaler
    describer: Describer | None = None  # The paper's net has none.
    profile: Profile | None = None  # Only the paper's net needs one.
    labels: int = 0  # As in `Layout`.
    is_weighted: bool = False  # Whether training read edge weights.

    @property
    def layout(self) -> Layout:
        width, schema = self.inputs
        width = max(width, 1) if schema is None else len(schema.values())
        width += 0 if self.gaps is None else len(self.gaps.flagged)
        return Layout(width, self.labels, self.describer.num_summaries if self.describer else 0)

    def feature_names(self) -> list[str]:
        width, schema = self.inputs
        names = [f'x[{i}]' for i in range(max(width, 1))]
        names = names if schema is None else [name for name, _ in schema.values()]
        flagged = [] if self.gaps is None else self.gaps.flagged.tolist()
        return names + [f'{names[i]} is missing' for i in flagged]

    def filled(self, x: Features) -> Features:
        return x if self.gaps is None else self.gaps(x)

    def known_labels(
        self, graphs: Graphs, task: Task, column: int, origin: Tensor | None = None
    ) -> KnownLabels | None:
        """`origin` maps the ids of a subgraph to those of `graphs`."""
        read = partial(graphs.label_notes, task=task, split=column)
        notes_of: Callable[[Tensor], Tensor] = read
        if origin is not None:
            notes_of = lambda ids: read(origin[ids.cpu()])  # noqa: E731
        return KnownLabels(notes_of, task.typical_note()) if self.labels else None

    def node_set(
        self,
        x: Features,
        topology: Topology,
        nodes: Tensor,
        k: int,
        labels: KnownLabels | None,
        dtype: torch.dtype = torch.float32,
        keeper: Graphs | None = None,
    ) -> NodeSet:
        """If `keeper` has a memo, the label-free parts are made for all nodes and kept there."""
        describer, summaries = self.describer, None
        if keeper is None or keeper.memo is None:
            slots = topology.slots(nodes, k)
        else:
            everyone = torch.arange(x.num_rows)
            all_slots = keeper.once(('slots', topology.how, k), lambda: topology.slots(everyone, k))
            slots = all_slots[nodes]
            if describer is not None and describer.basis is not None:
                parts = [asdict(part) for part in (describer, self.scaler)]
                summaries = keeper.once(
                    ('summaries', topology.how.flow, topology.how.rank, checksum(parts)),
                    lambda: describer(
                        x, self.scaler, topology.neighbors, everyone, all_slots, None
                    ),
                ).means[nodes]
        if describer is None:
            return NodeSet(x, nodes, slots)
        around = describer(
            x, self.scaler, topology.neighbors, nodes, slots, labels, dtype, summaries
        )
        return NodeSet(x, nodes, slots, around)

    def to_dict(self) -> dict[str, Any]:
        parts: dict[str, Any] = {
            'schema': self.inputs.schema,
            'gaps': self.gaps,
            'scaler': self.scaler,
        }
        parts['describer'] = self.describer
        saved: dict[str, Any] = {name: part and asdict(part) for name, part in parts.items()}
        profile = self.profile and tuple(self.profile)
        saved |= {'width': self.inputs.width, 'profile': profile, 'labels': self.labels}
        return saved | {'is_weighted': self.is_weighted}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> 'Encoder':
        def build(name: str, kind: Callable[..., Any]) -> Any:
            return saved[name] and kind(**saved[name])

        encoder = cls(
            Inputs(saved['width'], build('schema', Schema)),
            build('gaps', Gaps),
            build('scaler', Scaler),
            build('describer', Describer),
            saved['profile'] and Profile(*saved['profile']),
            saved['labels'],
            saved['is_weighted'],
        )
        for vector in (encoder.scaler.shift, encoder.scaler.scale):
            width = encoder.layout.features
            if vector is not None and (vector.shape != (width,) or not vector.isfinite().all()):
                raise ValueError(f'Its scaling is not {width} finite numbers')
        return encoder
