"""The settings of an encoder, and the request that it makes of its sources of blocks."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..checks import Checked, check_bool, check_choice, check_int, setting
from ..features import Features
from ..features.scaling import SCALINGS
from ..features.statistics import ColumnStatistics, column_statistics, digest, stored_statistics
from ..files import PathLike, stored_as
from ..graph import Graph
from ..graph.dates import check_duration
from ..graph.edges import FLOWS
from ..graph.relations import varies
from ..selection import NeighborTable, Selection
from ..selection.select import BACKENDS, RANKS
from ..selection.topology import OfEdges, OfTable, Topology, in_files
from ..tasks import Task
from ..workspace import PROGRESS_DELAY
from .grids import Fusion

MEANS_BYTES = 512  # A node's 64 columns and their means take this much.


def _check_name(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"'{name}' must be a name or None (got {value!r:.60})")
    return value


def _check_delay(name: str, value: object) -> float | str | None:
    """Returns `value` as a duration, which must be positive."""
    if (delay := check_duration(name, value)) in (0, '0.0s'):
        raise ValueError(f"'{name}' must be positive, as no label is known at its own time")
    return delay


@stored_as('encoder_settings')
@dataclass(frozen=True)
class EncoderSettings(Checked):
    """The arguments of `GridEncoder`, which explains them."""

    k: int = setting(16, check_int, 1, is_fixed=True)
    rank: str = setting('auto', check_choice, ('auto', *RANKS))
    second_hop: bool = setting(True, check_bool)
    flow: str = setting('source_to_target', check_choice, ('auto', *FLOWS, 'both'))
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
        """The settings that say how slots are selected."""
        return Selection(self.k, self.second_hop, self.flow, self.backend, self.rank)

    def attributes_of(self, graph: Graph) -> list[str]:
        """Returns which of 'edge_attr', 'edge_type' and 'node_type' are read on a `Data`.

        An attribute is read if the settings allow it, every graph has it, and it is not constant.
        """
        wanted = ['edge_attr'] if self.use_edge_attr else []
        if self.use_edge_type:
            wanted += ['edge_type', 'node_type']
        present = [key for key in wanted if all(key in store for store in graph.stores(None))]
        return [key for key in present if graph.once(('tells', key), partial(varies, graph, key))]


@dataclass(frozen=True)
class Request:
    """The nodes whose grids are wanted, and all that a source needs to know to make them.

    Attributes:
        fusion: The fusion of the paper's grid, if that is the grid to make.
        k: The number of slots to fill. Training may want spare ones.
        table: A table that supplies the edges in place of the graph.
        is_training: Whether the grids are for `fit`, which reads them many times.
        num_training: How many of the first `nodes` a source may learn from.
        y: The labels of those nodes.
        may_tie: Whether a source may know the nodes of this graph by their identity, which makes
            the model transductive.
        work_dir: The folder for what is as large as the graph, if the user has named one.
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
    work_dir: PathLike | None = None

    def bar(self, work: str, total: int | None, unit: str) -> tqdm:
        """Returns a progress bar named `work`, which shows only if `progress` is set."""
        hides = not self.progress
        return tqdm(None, work, total, False, unit=unit, delay=PROGRESS_DELAY, disable=hides)

    def topology(self, expects_weights: bool = False) -> Topology:
        """Returns the edges of a `Data`, or those of the `table`.

        Args:
            expects_weights: Whether the model was trained on weights, so a table must have some.
        """
        graph, rule = self.graph, self.settings.selection
        if self.table is not None:
            return OfTable(self.table, rule, graph.num_nodes, expects_weights)

        def of_graph() -> Topology:
            per_node = MEANS_BYTES if self.fusion is None and self.settings.summaries else 0
            stored = in_files(graph, rule, self.work_dir, per_node, self.progress)
            return stored or OfEdges(graph.edges(rule.flow), rule, self.device)

        return graph.once(rule, of_graph)

    def digest(self, x: Features) -> str:
        """Returns the hash of some features of the graph, which are read for it once in a call."""
        return self.graph.once(('digest', x), partial(digest, x))

    def statistics(self, x: Features) -> ColumnStatistics:
        """Returns the statistics of some features of a `Data`. A `work_dir` keeps them."""
        topology = self.topology()
        if self.work_dir is None:
            return column_statistics(x, topology.device)
        return stored_statistics(x, self.digest(x), topology.workspace)
