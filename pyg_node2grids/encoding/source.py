"""`Source` is all that the encoder, the nets and the estimators ask of one way to make blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import HeteroData

from ..features import Columns
from ..features.comparison import Table
from ..graph import Graph, Split
from ..tasks import Task
from ..typing import Metric, Stored
from .blocks import Block, Channels, StoredBlock
from .effects import Gradients, Named, of_features, own_place
from .grids import Grids
from .needs import Needs
from .request import EncoderSettings, Request

# An output layer maps a net's `[n, c]` outputs, a block and its channels to corrected outputs.
OutputLayer = Callable[[Tensor, Block, Channels], Tensor]
# These settings act only on slots that hold the nodes of a `Data`.
SLOT_SETTINGS = ('rank', 'second_hop', 'neighbor_dropout', 'node_dropout')
NO_FORECAST = (
    "'forecast' needs a model that release 0.5.0 or later has trained on a 'Forecast'. With this "
    "one, make the graph yourself, as with 'from_tables', and call 'predict_frame'"
)


class BlockLayer(Module, ABC):
    """A source's own layer for one kind of block. It is made from the block's `Channels`."""

    @abstractmethod
    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Sets all parameters and buffers, which may have no values yet."""

    @abstractmethod
    def forward(self, block: Block) -> Tensor:
        """Returns a value for each of the block's columns, of shape `[n, width]`."""


@dataclass(frozen=True)
class Source(ABC):
    """One way to make blocks, with what it has learned. A source holds no label.

    A new source needs a tag from `stored_as`, and a line in `registry.py`.

    Attributes:
        columns: The preprocessing of the features of the nodes to predict.
        channels: The widths of the source's blocks, once it is `measured`.
        has_slots: Whether the source fills slots with nodes of a `Data`, whose features the net
            reads.
        nets: The nets that can read the source's blocks.
        ignores: The settings that have no effect on its blocks, or on how a net reads them.
        presets: Further lists of recipes for each preset, by their names, as in `presets.json`.
        layers: A layer for each kind of block that `GridNet` does not know.
        output_layers: A layer for each kind of block that corrects the net's outputs.
    """

    columns: Columns
    channels: dict[str, Channels]

    has_slots: ClassVar[bool] = False
    nets: ClassVar[tuple[str, ...]] = ('context',)
    ignores: ClassVar[tuple[str, ...]] = ()
    presets: ClassVar[Mapping[str, Stored]] = {}
    layers: ClassVar[Mapping[str, Callable[[Channels], BlockLayer]]] = {}
    output_layers: ClassVar[Mapping[str, OutputLayer]] = {}

    # Choosing sources and settings, before the fit.

    @classmethod
    @abstractmethod
    def reads(cls, graph: Graph, settings: EncoderSettings) -> bool:
        """Whether a new model of this graph gets this source."""

    @classmethod
    def recipe(cls, task: Task) -> str:
        """Returns the name of the recipes that suit the source. A model's last source is asked."""
        return 'context'

    @classmethod
    def metric(cls, graph: Graph, task: Task) -> Metric:
        """Returns what `metric='auto'` means, or 'auto' to leave that to the task."""
        return 'auto'

    @classmethod
    def decide(cls, graph: Graph, settings: EncoderSettings) -> dict[str, Any]:
        """Returns those of the encoder's settings that the graph decides."""
        return {}

    @classmethod  # noqa: B027
    def check_split(cls, split: Split, settings: EncoderSettings) -> None:
        """Raises an error if the split leaks, so that its scores would be too high."""

    # Fitting and encoding.

    @classmethod
    @abstractmethod
    def fit(cls, request: Request) -> 'Source':
        """Returns a new source that has learned all that `blocks` needs."""

    @abstractmethod
    def blocks(self, request: Request, grids: Grids) -> Grids:
        """Returns `grids` with the source's slots and blocks added."""

    @abstractmethod
    def measured(self, request: Request, training: Grids) -> 'Source':
        """Returns a copy with its `channels`, from the grids of the training nodes."""

    @abstractmethod
    def needs(self, graph: Graph) -> Needs:
        """Returns what the source has read of the training graph, which later graphs need too."""

    @abstractmethod
    def exact_inputs(self, request: Request, grids: Grids, later: list[Any]) -> list[Any]:
        """Returns the values that the blocks follow from, with those of the `later` sources.

        Checkpoints hold a hash of these values, so they must not change. The blocks themselves
        would not do, as their sums differ between devices.
        """

    @property
    def scale_check(self) -> tuple[Any, ...] | None:
        """The values of a `ScaleCheck`, for a net that users may call on a graph's own `x`."""
        return None

    # Serving.

    def tables(self, request: Request) -> list[Table]:
        """Returns the tables whose columns the source reads, always in the same order."""
        reads_center = self.has_slots or 'center' in self.channels
        return [Table(request.graph.raw, self.columns.schema)] if reads_center else []

    def changes(self, request: Request) -> Iterator[str]:
        """Yields a sentence for each way in which a later graph's rows differ from training's."""
        yield from ()

    def latest_examples(self, source: Any, at: Any, entities: Any, check: bool) -> HeteroData:
        """Returns the graph of a later database, for `forecast`, which explains the arguments."""
        raise ValueError(NO_FORECAST)

    # Explaining.

    def named_values(self, request: Request) -> dict[str, Any] | None:
        """Returns the `[n]` values of each named column, if that is quicker without effects."""
        return None

    def neutral(self, name: str, columns: Tensor) -> Tensor:
        """Returns the baseline of `explain` for the `[1, rows, d]` columns of one of its blocks."""
        channels = self.channels[name]
        if not channels.shift:
            return torch.zeros_like(columns)
        typical = columns.new_tensor(channels.shift).view(-1, channels.width)
        return typical[:, channels.labels :].expand_as(columns)

    def block_effects(self, request: Request, gradients: Gradients) -> list[tuple[str, float]]:
        """Returns the effect of each of the source's blocks on one prediction."""
        return [(name, float(gradients.effects(name).sum())) for name in self.channels]

    def masks(self, request: Request, grids: Grids, gradients: Gradients) -> dict[str, Any]:
        """Returns the masks of one node's `Explanation`. Only the first source is asked."""
        return {}

    def named_effects(
        self, request: Request, gradients: Gradients, left: dict[str, Tensor]
    ) -> Iterator[Named]:
        """Hands the effects of the source's blocks on to columns that a user can read.

        Args:
            gradients: The integrated gradients of the grids of `request.nodes`.
            left: The effects of the blocks that have no columns yet. The source removes its own.
        """
        if 'center' in self.channels:
            del left['center']
            own = own_place(request.nodes, request.graph.num_nodes)
            yield of_features('{}', self.columns, request.graph.raw, own, gradients.of_rows[:, 0])

    def baselines(self, request: Request) -> dict[str, Tensor]:
        """Returns the `[n, c]` outputs of simple rules for `report`, with NaN for no answer."""
        return {}


def bare_center(source: Source, training: Grids) -> Channels:
    """Returns the channels of the centre that `with_center` adds."""
    return Channels('center', 1, training.x.width, 1, is_bag=source.columns.scaler.norm > 0)


def with_center(grids: Grids, blocks: dict[str, StoredBlock]) -> Grids:
    """Returns `grids` with `blocks` added, and if it has no centre, one with only its features."""
    center = Block(torch.zeros(len(grids), 1, 1), weights=torch.ones(len(grids), 1, 1))
    return replace(grids, blocks={'center': center} | grids.blocks | blocks)
