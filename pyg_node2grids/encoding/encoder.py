"""`GridEncoder`, which turns a graph into the input of a net by applying a list of sources."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import zip_longest
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import BaseTransform

from .. import devices, files
from ..checks import check_bool, check_choice
from ..compat.encoders import encoder_arguments, upgrade_encoder
from ..features import Columns, ScaledFeatures, cost
from ..features.comparison import Profile, Table, changed_columns
from ..graph import Graph, read_graph, read_split
from ..graph.graph import as_graphs, check_for_unread, read_later_graph, target_store
from ..graph.labels import check_for_copied_target
from ..graph.trained import Trained
from ..selection import NeighborTable
from ..tasks import Task
from ..tasks.quantities import TASK_FINDERS
from ..typing import Graphs
from .blocks import Channels
from .grids import Fusion, Grids
from .needs import Needs
from .registry import choose_sources
from .request import EncoderSettings, Request
from .source import Source
from .storage import storable_features, store_encoded

MAX_LABEL_OUTPUTS = 256  # Labels are input up to this many outputs. Each takes four numbers a node.
PART_NODES = 2**18  # A graph in files is predicted this many nodes at a time.
FIT_NODES = 2**16  # The most training nodes that `GridEncoder.fit` encodes.


def decided(
    settings: EncoderSettings, graph: Graph, task: Task | None, sources: list[type[Source]]
) -> dict[str, Any]:
    """Returns the settings that the training graph decides, such as which labels are input."""
    chosen: dict[str, Any] = {'label_delay': settings.label_delay}
    for kind in sources:
        chosen |= kind.decide(graph, settings)
    chosen['flow'] = graph.suitable_flow() if settings.flow == 'auto' else settings.flow
    rank = graph.suitable_rank() if settings.rank == 'auto' else settings.rank
    are_few = task is not None and task.out_channels <= MAX_LABEL_OUTPUTS
    has_delay = chosen['label_delay'] is not None
    are_known = has_delay if graph.time_attr else graph.target.has('train_mask')
    return chosen | {'rank': rank, 'use_labels': settings.use_labels and are_few and are_known}


class GridEncoder(BaseTransform):
    r"""Maps each node to the blocks that :class:`GridNet` reads.

    :meth:`fit` learns the scaling and the components of the features. Calling the encoder on a
    graph then gives each node a grid of these blocks:

    * :obj:`'center'`: its own features and its degree;
    * :obj:`'slots'`: the features and the cards of :obj:`k` nodes around it;
    * :obj:`'labels'`: the means of the known labels one hop away and two;
    * :obj:`'summaries'`: the same means of the degrees and of the features' components.

    With edge features or edge types, each relation adds blocks of its own.
    A :obj:`HeteroData` has only those, beside the centre. A graph with times has the centre and
    :obj:`'streams'`: about a hundred columns of each node's past, which :meth:`fit` chooses.

    The known labels are those under :obj:`train_mask`, and a node's own never reaches its grid.

    Args:
        k: The number of slots.
        rank: :obj:`'degree'` or :obj:`'walk'`. :obj:`'auto'` walks if the edges have weights.
        second_hop: Whether neighbours' neighbours fill the free slots.
        flow: :obj:`'source_to_target'`, :obj:`'target_to_source'` or :obj:`'both'`.
            :obj:`'auto'` takes both if the edges are directed.
        backend: The back end of :func:`select_neighbors`.
        scaling: :obj:`'auto'`, :obj:`'none'`, :obj:`'l1'`, :obj:`'l2'` or :obj:`'standard'`.
        missing: :obj:`'mean'` fills NaN in :obj:`x`, and :obj:`'error'` refuses it.
            :obj:`'auto'` fills the gaps of :func:`from_pandas` only.
        use_labels: Whether known labels may be part of the grids.
        summaries: Whether means of degrees and components may be.
        card_channels: The columns on a card: the log degree, and then components. With
            :obj:`0`, a slot has only its node's degree and label.
        split: The column to take from masks of shape :obj:`[N, splits]`.
        node_type: The type of a :obj:`HeteroData` to encode. (default: the one with :obj:`y`)
        use_edge_attr: Whether :obj:`edge_attr` is read.
        use_edge_type: Whether :obj:`edge_type` and :obj:`node_type` of a :obj:`Data` are.
        time_attr: The attribute with the times of nodes or edges. A node then reads nothing that
            is later than itself. :obj:`'auto'` takes :obj:`time` and :obj:`edge_time`.
        include_cutoff: Whether a node reads what has exactly its own time. (default: not in a
            graph of :func:`from_tables`, but in any other)
        label_delay: With times, how long a label takes to be known. Without it, no label is input.
        task: :obj:`'classification'` or :obj:`'regression'`. :obj:`'auto'` takes floats for
            quantities, unless all are 0 or 1.
        device: Where a large graph's edges are read. (default: the GPU, if there is one)

    Example:
        >>> from pyg_node2grids import GridEncoder, GridLoader
        >>> from pyg_node2grids.datasets import simulated_graph
        >>> data = simulated_graph(300, num_features=10)
        >>> encoder = GridEncoder(k=8).fit(data)
        >>> list(encoder.channels)
        ['center', 'slots', 'labels', 'summaries']
        >>> batch = next(iter(GridLoader(encoder(data), 32, input_nodes='train_mask')))
        >>> batch.grid.shape[:2]  # The centre and the slots of each node.
        torch.Size([32, 9])
    """

    def __init__(
        self,
        k: int = 16,
        *,
        rank: str = 'auto',
        second_hop: bool = True,
        flow: str = 'auto',
        backend: str = 'auto',
        scaling: str = 'auto',
        missing: str = 'auto',
        use_labels: bool = True,
        summaries: bool = True,
        card_channels: int = 8,
        split: int = 0,
        node_type: str | None = None,
        use_edge_attr: bool = True,
        use_edge_type: bool = True,
        time_attr: str | None = 'auto',
        label_delay: Any = None,
        include_cutoff: bool | None = None,
        task: str = 'auto',
        device: torch.device | str | None = None,
    ) -> None:
        self.task_name = check_choice('task', task, TASK_FINDERS)
        self.device = devices.resolve(device)
        self.given = EncoderSettings(
            k=k,
            rank=rank,
            second_hop=second_hop,
            flow=flow,
            backend=backend,
            scaling=scaling,
            missing=missing,
            use_labels=use_labels,
            summaries=summaries,
            card_channels=card_channels,
            split=split,
            node_type=node_type,
            use_edge_attr=use_edge_attr,
            use_edge_type=use_edge_type,
            time_attr=time_attr,
            label_delay=label_delay,
            include_cutoff=include_cutoff,
        )
        self.settings = self.given  # `fit` replaces those that the graph decides.
        self.fusion: Fusion | None = None  # An estimator sets one, for the paper's grid.
        self.work_dir: files.PathLike | None = None  # An estimator may set this too.
        self.task: Task | None = None
        self.sources: list[Source] = []
        self.needs = Needs()
        self.profiles: list[Profile | None] = []  # Each table of each source has one.
        self.trained: Trained | None = None  # An estimator sets this, if there are times.

    def fit(self, data: Graphs) -> 'GridEncoder':
        r"""Learns from a graph, or from a list or dataset of graphs, and returns the encoder.

        Labels are read under :obj:`train_mask`, and under :obj:`val_mask` to count the classes.
        If there is no :obj:`train_mask` or no :obj:`y`, the grids get no labels.
        """
        settings = self.given
        graph = read_graph(data, settings.node_type, settings.time_attr)
        nodes = torch.arange(graph.num_nodes)
        task = y = None
        all_have_slots = all(kind.has_slots for kind in choose_sources(graph, settings, False))
        # The sources without slots need labels to scale or to choose their columns.
        reads_labels = settings.use_labels or not all_have_slots
        if reads_labels and graph.target.has('train_mask'):
            nodes = graph.target.select('train_mask', settings.split)
            if graph.target.has('y'):
                split = read_split(graph, None, settings.split, TASK_FINDERS[self.task_name])
                nodes, task, y = split.train.nodes, split.task, split.train.y
        stride = max(math.ceil(len(nodes) / FIT_NODES), 1)
        nodes, y = nodes[::stride], None if y is None else y[::stride]
        self.fit_on(graph, nodes, task, num_training=len(nodes), y=y)
        return self

    def __call__(self, data: Graphs, *, check: bool = True) -> Any:
        return self.forward(copy.copy(data), check)

    def forward(self, data: Graphs, check: bool = True) -> Any:
        r"""Returns a copy of the graph with its grids, for :class:`GridLoader` or the net.

        They are kept in attributes named :obj:`grid_*`, and are not written out. They are a
        snapshot of the features, edges and known labels, so encode again when those change.
        A list or dataset of graphs gives a list. :obj:`check` is as in an estimator's
        :meth:`predict`.
        """
        if not isinstance(data, (Data, HeteroData)):
            return [self(part, check=check) for part in as_graphs(data, typed=True)]
        graph = self.read(data)
        self.columns.check_finite(graph.raw)
        nodes = torch.arange(graph.num_nodes)
        self.compare(graph, nodes, check)
        grids = self.encode(graph, nodes)
        store = target_store(data, graph.node_type)
        x = storable_features(grids.x)
        store_encoded(store, grids, self.fusion, grid_x=x, **self.known(graph))
        return data

    @property
    def channels(self) -> dict[str, Channels]:
        r"""The name and the widths of each block: the first argument of :class:`GridNet`."""
        if self.fusion is not None:
            raise AttributeError("This encoder makes the paper's grid, which has no blocks")
        return {name: block for source in self._fitted for name, block in source.channels.items()}

    def state_dict(self) -> dict[str, Any]:
        r"""Returns the options and all that :meth:`fit` learned, as plain values and tensors."""
        settings = replace(self.settings, backend='auto')  # Another machine may lack the back end.
        options = {'settings': settings, 'fusion': self.fusion}
        learned = {'task': self.task, 'sources': self._fitted, 'needs': self.needs}
        of_training = {'profiles': self.profiles, 'trained': self.trained}
        state = {'version': files.VERSION, **options, **learned, **of_training}
        return copy.deepcopy(files.plain(state))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        r"""Takes the options and all that was learned from the result of :meth:`state_dict`."""
        if state.get('version') not in range(3, files.VERSION + 1):
            raise ValueError(
                "Expected the 'state_dict' of a 'GridEncoder' of format version 3 to "
                f'{files.VERSION} (got version {state.get("version")})'
            )
        saved = files.restored(upgrade_encoder(state))
        columns = saved['sources'][0].columns
        width = len(columns.names())
        for vector in (columns.scaler.shift, columns.scaler.scale):
            if vector is not None and (vector.shape != (width,) or not vector.isfinite().all()):
                raise ValueError(f'Its scaling is not {width} finite numbers')
        self.given = self.settings = replace(saved['settings'], backend=self.given.backend)
        self.fusion, self.task, self.sources = saved['fusion'], saved['task'], saved['sources']
        self.needs, self.profiles, self.trained = (
            saved['needs'],
            saved['profiles'],
            saved['trained'],
        )

    def __getstate__(self) -> dict[str, Any]:
        """Returns plain values only, so that a pickle outlives changes of the code."""
        arguments = vars(self.given) | {'task': self.task_name, 'device': str(self.device)}
        return {'arguments': arguments, 'state': self.state_dict() if self.sources else None}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        arguments = encoder_arguments(saved)
        arguments['device'] = devices.if_present(arguments['device'])
        GridEncoder.__init__(self, **arguments)
        if saved['state'] is not None:
            given = self.given
            self.load_state_dict(saved['state'])
            self.given = given

    def __repr__(self) -> str:
        # PyG compares this text to spot a stale cache, so it tells one fit from another.
        fit = f', fit={files.checksum(self.state_dict())[:8]!r}' if self.sources else ''
        return f'{type(self).__name__}(k={self.settings.k}{fit})'

    # The methods below serve the estimators, and are no part of the API.

    @property
    def _fitted(self) -> list[Source]:
        """The fitted sources. Reading them before `fit` raises a `RuntimeError`."""
        if not self.sources:
            raise RuntimeError("The encoder is not fitted: call 'fit' or 'load_state_dict' first")
        return self.sources

    @property
    def columns(self) -> Columns:
        """The preprocessing of the full-width features of the centres and their slots."""
        return self._fitted[0].columns

    def read(self, data: Graphs, table: NeighborTable | None = None) -> Graph:
        """Reads a later graph, with the node type and the times that the encoder was fitted on."""
        settings, takes_table = self.settings, all(source.has_slots for source in self._fitted)
        if table is not None and not takes_table:
            raise ValueError(
                "A 'NeighborTable' has no types, times or 'edge_attr', so this model cannot use "
                "one. Leave out 'table': only the graph near 'nodes' is encoded"
            )
        num_nodes = getattr(table, 'num_nodes', None)
        return read_later_graph(data, settings.node_type, settings.time_attr, num_nodes)

    def request(self, graph: Graph, nodes: Tensor, **fields: Any) -> Request:
        """Returns the request for the grids of `nodes`. `fields` are further fields of it."""
        fields = {'k': self.settings.k, 'work_dir': self.work_dir} | fields
        return Request(graph, nodes, self.settings, self.fusion, self.task, self.device, **fields)

    @devices.retrying
    def fit_on(self, graph: Graph, nodes: Tensor, task: Task | None, **fields: Any) -> Grids:
        """Fits the sources, and returns the grids of `nodes`. `fields` go to the `Request`."""
        check_for_unread(graph, self.given.time_attr, self.fusion is None)
        kinds = choose_sources(graph, self.given, self.fusion is not None)
        chosen = decided(self.given, graph, task, kinds)
        chosen |= {'node_type': graph.node_type, 'time_attr': graph.time_attr}
        settings = replace(self.given, **chosen)
        request = self.request(graph, nodes, is_training=True, **fields)
        request = replace(request, settings=settings, task=task)

        sources = [kind.fit(request) for kind in kinds]
        sources[0].columns.check_finite(graph.raw)
        if task is not None and request.y is not None:
            labelled = nodes[: request.num_training]
            check_for_copied_target(graph.raw, sources[0].columns.schema, labelled, request.y, task)
        grids = _encode(sources, request)
        training = grids[: request.num_training]
        self.sources = [source.measured(request, training) for source in sources]
        self.needs = reduce(or_, (source.needs(graph) for source in sources))
        learned_from = replace(request, nodes=nodes[: request.num_training])
        self.profiles = list(map(Profile.of, self._tables(learned_from)))
        self.settings, self.task = settings, task
        return grids

    @devices.retrying
    def encode(self, graph: Graph, nodes: Tensor, **fields: Any) -> Grids:
        """Returns the grids of `nodes`. `fields` go to the `Request`."""
        request = self.request(graph, nodes, **fields)
        self.needs.check(graph, request.table is not None)
        return _encode(self._fitted, request)

    def parts(self, graph: Graph, nodes: Tensor, progress: bool) -> Sequence[Tensor]:
        """Returns `nodes` in the parts to encode one by one. Only a graph in files has several."""
        self.needs.check(graph, has_table=False)
        request = self.request(graph, nodes, progress=progress)
        is_on_disk = self._fitted[0].has_slots and request.topology().workspace.is_on_disk
        return nodes.split(PART_NODES) if is_on_disk else [nodes]

    def _tables(self, request: Request) -> list[Table]:
        return [table for source in self._fitted for table in source.tables(request)]

    def compare(self, graph: Graph, nodes: Tensor, check: bool, has_table: bool = False) -> None:
        """Refuses a later graph that is not as training was, unless `check` is off.

        One error names each table and column that has changed where `nodes` read it.
        """
        if not check_bool('check', check) or len(nodes) == 0:
            return
        self.needs.check(graph, has_table)
        request = self.request(graph, nodes)
        changes = [change for source in self._fitted for change in source.changes(request)]
        for table, profile in zip_longest(self._tables(request), self.profiles):
            changes += changed_columns(table, profile)
        if changes:
            lines = ['The data differs from that of training:', *dict.fromkeys(changes)]
            raise ValueError('\n- '.join(lines) + '\nIf that is meant, pass check=False')

    def known(self, graph: Graph) -> dict[str, Tensor]:
        """Returns the attribute `grid_known`, the mask of the nodes whose labels the grids hold.

        The dict is empty if labels are no input, or if times and not a mask say which are known.
        """
        if not self.settings.use_labels or graph.time_attr is not None:
            return {}
        known = graph.target.are_training(torch.arange(graph.num_nodes), self.settings.split)
        return {'grid_known': known.to(graph.raw.read(self.columns.schema)[0].device)}

    def exact_inputs(self, graph: Graph, grids: Grids) -> list[Any]:
        """Returns the values that `grids` follow from, which a checkpoint's fingerprint hashes."""
        inputs: list[Any] = []
        for source in reversed(self._fitted):
            inputs = source.exact_inputs(self.request(graph, grids.centers), grids, inputs)
        return inputs


def _encode(sources: list[Source], request: Request) -> Grids:
    """Returns grids that start with the centres' features, and to which each source has added."""
    columns, raw, nodes = sources[0].columns, request.graph.raw, request.nodes
    reads_few = cost.reads_few(raw.num_rows, len(nodes) * (request.k + 1))
    x = columns.features(raw, may_convert=request.is_training or not reads_few)
    no_slots = torch.zeros(len(nodes), 0, dtype=torch.int32)
    grids = Grids(ScaledFeatures(x, columns.scaler), nodes, no_slots)
    for source in sources:
        grids = source.blocks(request, grids)
    return grids
