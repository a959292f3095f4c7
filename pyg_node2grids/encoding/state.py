"""What an encoder is told, what it learns in `fit`, and the stored form of both."""

from dataclasses import dataclass, field, replace

import torch

from ..checks import check_bool, check_choice, check_int
from ..features.scaling import SCALINGS
from ..graph.edges import FLOWS
from ..graph.graph import Graph, Inputs
from ..graph.times import check_duration, find_time_attr
from ..selection import Selection
from ..selection.select import BACKENDS
from ..tasks import Task
from ..tasks.quantities import task_from_dict
from ..typing import Stored
from .batch import Fusion
from .blocks import Channels, Scale
from .columns import ColumnTransform
from .dense import Layout, packed_width
from .relations.state import TypedState
from .scale_check import ScaleCheck

MAX_LABEL_OUTPUTS = 256  # Each takes four numbers a node.


@dataclass(frozen=True)
class Options:
    """The arguments of `GridEncoder`. With a `fusion`, it makes the paper's grid and no blocks."""

    k: int
    rank: str
    second_hop: bool
    flow: str
    backend: str
    scaling: str
    missing: str
    use_labels: bool
    summaries: bool
    card_channels: int
    split: int
    node_type: str | None = None
    use_edge_attr: bool = False
    use_edge_type: bool = False
    time_attr: str | None = 'auto'
    label_delay: float | str | None = None
    fusion: Fusion | None = None

    def __post_init__(self) -> None:
        for name, least in (('k', 1), ('card_channels', 0), ('split', 0)):
            object.__setattr__(self, name, check_int(name, getattr(self, name), least))
        for name in ('second_hop', 'use_labels', 'summaries', 'use_edge_attr', 'use_edge_type'):
            object.__setattr__(self, name, check_bool(name, getattr(self, name)))
        object.__setattr__(self, 'label_delay', check_duration('label_delay', self.label_delay))
        for name in ('node_type', 'time_attr'):
            if not isinstance(getattr(self, name), (str, type(None))):
                raise ValueError(
                    f"'{name}' must be a name or None (got {getattr(self, name)!r:.60})"
                )
        check_choice('rank', self.rank, ('auto', 'degree', 'walk'))
        check_choice('flow', self.flow, (*FLOWS, 'both'))
        check_choice('backend', self.backend, BACKENDS)
        check_choice('scaling', self.scaling, SCALINGS)
        check_choice('missing', self.missing, ('auto', 'mean', 'error'))

    @property
    def selection(self) -> Selection:
        return Selection(self.k, self.second_hop, self.flow, self.backend, self.rank)

    def for_graph(self, graph: Graph, task: Task | None) -> 'Options':
        """Decides the ranking, and whether there are labels to use."""
        rank = graph.suitable_rank(self.flow) if self.rank == 'auto' else self.rank
        return replace(
            self, rank=rank, use_labels=self.use_labels and self.gives_labels(graph, task)
        )

    def gives_labels(self, graph: Graph, task: Task | None) -> bool:
        """Whether the labels of a training graph can be input."""
        if task is None or task.out_channels > MAX_LABEL_OUTPUTS:
            return False
        if find_time_attr(graph, self.time_attr) is not None:
            return self.label_delay is not None
        return graph.has('train_mask')

    def to_dict(self) -> Stored:
        """Without the back end: it changes no result, and may be missing on another machine."""
        return {
            'k': self.k,
            'rank': self.rank,
            'second_hop': self.second_hop,
            'flow': self.flow,
            'scaling': self.scaling,
            'missing': self.missing,
            'use_labels': self.use_labels,
            'summaries': self.summaries,
            'card_channels': self.card_channels,
            'split': self.split,
            'node_type': self.node_type,
            'use_edge_attr': self.use_edge_attr,
            'use_edge_type': self.use_edge_type,
            'time_attr': self.time_attr,
            'label_delay': self.label_delay,
            'fusion': None if self.fusion is None else (self.fusion.theta, self.fusion.fill),
        }

    @classmethod
    def from_dict(cls, saved: Stored) -> 'Options':
        options = cls(**saved, backend='auto')
        return (
            options if options.fusion is None else replace(options, fusion=Fusion(*options.fusion))
        )


@dataclass(frozen=True)
class State:
    """A fitted encoder. It holds no label."""

    options: Options  # With none left to decide.
    inputs: Inputs
    columns: ColumnTransform
    task: Task | None
    is_weighted: bool  # Whether training read edge weights.
    scale_check: ScaleCheck | None = None  # Only the paper's net needs one.
    block_scales: dict[str, Scale] = field(default_factory=dict)
    typed: TypedState | None = None

    @property
    def node_type(self) -> str | None:
        return None if self.typed is None else self.typed.node_type

    @property
    def is_plain(self) -> bool:
        """Whether it has the blocks of a plain graph. Typed ones may stand beside them."""
        return self.typed is None or not self.typed.is_alone

    def feature_names(self) -> list[str]:
        """The name of each feature that the net reads."""
        width, schema = self.inputs
        names = [f'x[{i}]' for i in range(max(width, 1))]
        if schema is not None:
            names = [name for name, _ in schema.values()] or names
        gaps, tails = self.columns.inputs.gaps, self.columns.inputs.tails
        if gaps is not None:
            names += [f'{names[i]} is missing' for i in gaps.flagged.tolist()]
        if tails is not None:
            names += [f'rank of {names[i]}' for i in tails.columns.tolist()]
            names += [f'{names[i]} is wild' for i in tails.columns[tails.flagged].tolist()]
        for vocabulary in () if schema is None else schema.vocabularies:
            names += vocabulary.names()
        return names

    @property
    def layout(self) -> Layout:
        width, schema = self.inputs
        features = max(width if schema is None else len(schema.values()), 1)
        features += self.columns.inputs.num_added
        if schema is not None:
            features += sum(len(vocabulary.tokens) for vocabulary in schema.vocabularies)
        packed = 0 if self.typed is None else packed_width(self.typed.channels)
        if not self.is_plain:
            return Layout(features, packed=packed)
        labels = 0
        if self.options.use_labels and self.task is not None:
            labels = self.task.out_channels + 1
        summaries, cards = self.columns.num_summaries, self.options.card_channels
        card_labels = labels if cards else 0
        return Layout(features, labels, summaries, card_labels, min(cards, summaries), packed)

    @property
    def channels(self) -> dict[str, Channels]:
        found = self.layout.channels(self.options.k, is_bag=self.columns.scaler.norm > 0)
        if not self.is_plain:
            del found['slots']
        if self.typed is not None:
            found |= self.typed.channels
        for name, (shift, scale) in self.block_scales.items():
            found[name] = replace(found[name], shift=shift, scale=scale)
        return found

    def to_dict(self) -> Stored:
        """Plain values and tensors. The keys are part of the file format."""
        return {
            'options': self.options.to_dict(),
            **self.inputs.to_dict(),
            'columns': self.columns.to_dict(),
            'task': None if self.task is None else self.task.to_dict(),
            'is_weighted': self.is_weighted,
            'scale_check': None if self.scale_check is None else tuple(self.scale_check),
            'block_scales': dict(self.block_scales),
            'typed': None if self.typed is None else self.typed.to_dict(),
        }

    @classmethod
    def from_dict(cls, saved: Stored) -> 'State':
        typed, task, scale_check = saved['typed'], saved['task'], saved['scale_check']
        state = cls(
            Options.from_dict(saved['options']),
            Inputs.from_dict(saved),
            ColumnTransform.from_dict(saved['columns']),
            None if task is None else task_from_dict(task),
            saved['is_weighted'],
            None if scale_check is None else ScaleCheck(*scale_check),
            dict(saved['block_scales']),
            None if typed is None else TypedState.from_dict(typed),
        )
        width = state.layout.features
        for vector in (state.columns.scaler.shift, state.columns.scaler.scale):
            if vector is not None and (
                vector.shape != (width,) or not torch.isfinite(vector).all()
            ):
                raise ValueError(f'Its scaling is not {width} finite numbers')
        return state
