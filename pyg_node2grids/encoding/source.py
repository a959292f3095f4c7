"""What an encoder is told, what each of its sources of blocks does, and the paper's own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..checks import Checked, as_node_ids, check_bool, check_choice, check_int, setting
from ..features import Columns, Features, Scaler, Schema, SparseFeatures
from ..features.scaling import SCALINGS, digest
from ..graph import Graph
from ..graph.dates import check_duration
from ..graph.edges import FLOWS
from ..graph.relations import varies
from ..selection import NeighborTable, Selection, Slots
from ..selection.select import BACKENDS, RANKS
from ..selection.topology import OfEdges, OfTable, Topology, check_table
from ..tasks import Task
from .blocks import Block, Channels, StoredBlock
from .grids import Fusion, Grids
from .needs import Needs

PROGRESS_DELAY = 1  # Seconds. A quicker preparation shows no bar.
SAMPLE_ROWS, SAMPLE_ELEMENTS = 1024, 2**20


def _check_name(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"'{name}' must be a name or None (got {value!r:.60})")
    return value


def _check_delay(name: str, value: object) -> float | str | None:
    if (delay := check_duration(name, value)) in (0, '0.0s'):
        raise ValueError(f"'{name}' must be positive, as no label is known at its own time")
    return delay


@dataclass(frozen=True)
class EncoderSettings(Checked):
    """The arguments of `GridEncoder`, which explains them."""

    k: int = setting(16, check_int, 1, is_fixed=True)
    rank: str = setting('auto', check_choice, ('auto', *RANKS))
    second_hop: bool = setting(True, check_bool)
    flow: str = setting('source_to_target', check_choice, (*FLOWS, 'both'))
    backend: str = setting('auto', check_choice, BACKENDS)
    scaling: str = setting('auto', check_choice, SCALINGS, is_fixed=True)
    missing: str = setting('auto', check_choice, ('auto', 'mean', 'error'))
    use_labels: bool = setting(True, check_bool, is_fixed=True)
    summaries: bool = setting(True, check_bool, is_fixed=True)
    card_channels: int = setting(8, check_int, 0, is_fixed=True)
    split: int = setting(0, check_int, 0)
    node_type: str | None = setting(None, _check_name, also=[None], is_fixed=True)
    use_edge_attr: bool = setting(True, check_bool, is_fixed=True)
    use_edge_type: bool = setting(True, check_bool, is_fixed=True)
    time_attr: str | None = setting('auto', _check_name, also=[None], is_fixed=True)
    label_delay: float | str | None = setting(None, _check_delay, also=[None], is_fixed=True)
    include_cutoff: bool | None = setting(None, check_bool, also=[None], is_fixed=True)

    @property
    def selection(self) -> Selection:
        return Selection(self.k, self.second_hop, self.flow, self.backend, self.rank)

    def attributes_of(self, graph: Graph) -> list[str]:
        """Those of 'edge_attr', 'edge_type' and 'node_type' that are read on a `Data`."""
        wanted = ['edge_attr'] * self.use_edge_attr + [
            'edge_type',
            'node_type',
        ] * self.use_edge_type
        present = [key for key in wanted if all(key in store for store in graph.stores(None))]
        return [key for key in present if graph.once(('tells', key), partial(varies, graph, key))]


@dataclass(frozen=True)
class Request:
    """The nodes whose grids are wanted, and all that a source needs to know to make them.

    Attributes:
        fusion: That of the paper's grid, if that is the one to make.
        k: The slots to fill. Training may want spare ones.
        table: Supplies the edges, in place of the graph.
        num_training: How many of the first `nodes` a source may learn from.
        y: The labels of those.
        may_tie: Whether a source may know the nodes of this graph by their identity.
    """

    graph: Graph
    nodes: Tensor
    settings: EncoderSettings
    fusion: Fusion | None
    task: Task | None
    device: torch.device
    k: int
    table: NeighborTable | None = None
    is_training: bool = False
    progress: bool = False
    num_training: int = 0
    y: Tensor | None = None
    may_tie: bool = True

    def bar(self, work: str, total: int | None, unit: str) -> tqdm:
        hides = not self.progress
        return tqdm(None, work, total, False, unit=unit, delay=PROGRESS_DELAY, disable=hides)

    def topology(self, expects_weights: bool = False) -> Topology:
        """The edges of a `Data`, or those of the `table`."""
        graph, how = self.graph, self.settings.selection
        if self.table is not None:
            return OfTable(self.table, how, graph.num_nodes, expects_weights)
        return graph.once(how, lambda: OfEdges(graph.edges(how.flow), how, self.device))


@dataclass(frozen=True)
class Source(ABC):
    """One way to make blocks, with what it has learned. It holds no label.

    Attributes:
        columns: How it reads the features of the nodes to predict.
        channels: Those of its blocks, once it is `measured`.
    """

    columns: Columns
    channels: dict[str, Channels]

    @classmethod
    @abstractmethod
    def fit(cls, request: Request) -> 'Source':
        """Learns all that `blocks` needs."""

    @abstractmethod
    def needs(self, graph: Graph) -> Needs:
        """What it has read of the training graph, and a later one must have."""

    @abstractmethod
    def blocks(self, request: Request, grids: Grids) -> Grids:
        """Adds its slots and its blocks to `grids`."""

    @abstractmethod
    def measured(self, request: Request, training: Grids) -> 'Source':
        """With its `channels`, from the grids of the training nodes."""

    @abstractmethod
    def exact_inputs(self, request: Request, grids: Grids, later: list[Any]) -> list[Any]:
        """The values that its blocks follow from, with those of the `later` sources.

        Checkpoints hold a hash of them, so they must not change. The blocks' own sums would differ
        between devices.
        """

    def bare_center(self, training: Grids) -> Channels:
        """Those of the centre of `with_center`."""
        return Channels('center', 1, training.x.width, 1, is_bag=self.columns.scaler.norm > 0)


def with_center(grids: Grids, blocks: dict[str, StoredBlock]) -> Grids:
    """Adds `blocks`, and unless there is one, a centre that has only its features."""
    center = Block(torch.zeros(len(grids), 1, 1), weights=torch.ones(len(grids), 1, 1))
    return replace(grids, blocks={'center': center} | grids.blocks | blocks)


@dataclass(frozen=True)
class SlotSource(Source):
    """One that selects slots along the edges of a `Data`."""

    is_weighted: bool  # Whether training read edge weights.

    def needs(self, graph: Graph) -> Needs:
        return Needs({None: ('edge_weight',)} if self.is_weighted else {})

    def select(self, request: Request) -> tuple[Topology, Slots]:
        nodes, table, settings = request.nodes, request.table, request.settings
        topology = request.topology(self.is_weighted)
        if table is not None:
            as_node_ids('nodes', nodes[nodes >= table.num_nodes], table.num_nodes)
            check_table(table, request.graph, settings.flow, settings.rank == 'walk')
        return topology, topology.slots(nodes, request.k)

    def exact_inputs(self, request: Request, grids: Grids, later: list[Any]) -> list[Any]:
        return [digest(self.columns.features(request.graph.table)), grids.slots, *later]


class ScaleCheck(NamedTuple):
    """Tells raw features from scaled ones, for a net that expects the scaled.

    It has the lengths of the mean row, and of a row's distance from it, in training.
    """

    raw: tuple[float, float]
    scaled: tuple[float, float]

    @classmethod
    def fit(cls, x: Features, scaler: Scaler) -> 'ScaleCheck':
        sample = _sample(x)
        return cls(_lengths(sample), _lengths(scaler.to(x.device)(sample)))

    def __call__(self, x: Features) -> None:
        """Masks, as an explainer's, shrink rows. So only a close match or long rows are refused."""
        if x.num_rows == 0 or torch._C._are_functorch_transforms_active():
            return
        found, raw, scaled = (complex(*pair) for pair in (_lengths(_sample(x)), *self))
        if abs(raw - scaled) < 0.05 * abs(scaled):
            return
        ratio = abs(found - raw) / max(abs(found - scaled), 1e-30)
        is_long = min(abs(found), abs(raw)) > 1.5 * abs(scaled)
        is_masked = x.stored is not None and x.stored.requires_grad
        if ratio < 0.1 or (is_long and (ratio < 1 or is_masked)):
            raise ValueError(
                "'x' is not scaled as the net was trained. Pass the graph through 'clf.transform' "
                "first, or call 'clf.predict'"
            )


def _sample(x: Features) -> Features:
    size = min(SAMPLE_ROWS, max(SAMPLE_ELEMENTS // x.width, 64))
    if x.num_rows <= size:
        return x.take(torch.arange(x.num_rows))
    return x.take(torch.randint(x.num_rows, (size,), generator=torch.Generator().manual_seed(0)))


@torch.no_grad()
def _lengths(x: Features) -> tuple[float, float]:
    if isinstance(x, SparseFeatures):
        values = x.value.double()
        mean = x.col.bincount(values).double().norm() / x.num_rows
    else:
        values = x.dense().double()
        mean = values.mean(0).norm()
    return float(mean), float((values.square().sum() / x.num_rows - mean**2).clamp(min=0).sqrt())


@dataclass(frozen=True)
class PaperGrid(SlotSource):
    """The paper's grid: slots that are fused with their centre, and no blocks."""

    lengths: tuple[tuple[float, float], ...] | None  # Those of a `ScaleCheck`.

    @classmethod
    def fit(cls, request: Request) -> Source:
        table, settings, topology = request.graph.table, request.settings, request.topology()
        if not (schema := Schema.fit(table)).has_features:
            table.parts[0].features()  # It raises the error.
        how = settings.scaling, settings.missing, False, topology.device
        columns = Columns.fit(table, schema, *how)
        lengths = ScaleCheck.fit(columns.features(table), columns.scaler)
        return cls(columns, {}, topology.is_weighted, tuple(lengths))

    def blocks(self, request: Request, grids: Grids) -> Grids:
        assert request.fusion is not None
        fusion = request.fusion.weights(torch.float, grids.x.device)
        return replace(grids, slots=self.select(request)[1].ids, fusion=fusion)

    def measured(self, request: Request, training: Grids) -> Source:
        return self
