"""`GridEncoder`, the only route from a graph to what a net reads."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import BaseTransform

from .. import devices, files
from ..checks import check_choice
from ..graph.graph import Graph
from ..graph.masks import read_split
from ..graph.stores import as_graphs
from ..graph.times import Duration, storable_duration
from ..tasks.quantities import TASK_FINDERS
from ..typing import Graphs
from .blocks import Channels
from .graph_encoder import GraphEncoder, sample_stride
from .relations.reading import how_to_read
from .state import Options, State
from .storage import GRAPH_KEYS, NODE_KEYS, store_encoded


class GridEncoder(GraphEncoder, BaseTransform):
    r"""Maps each node to the blocks that :class:`GridNet` reads.

    :meth:`fit` learns the scaling and the components of the features. Calling the encoder on a
    graph then gives each node a grid of these blocks:

    * :obj:`'center'`: its own features and its degree;
    * :obj:`'slots'`: the features and the cards of :obj:`k` nodes around it;
    * :obj:`'labels'`: the means of the known labels one hop away and two;
    * :obj:`'summaries'`: the same means of the degrees and of the features' components.

    With edge features, edge types or :obj:`flow='both'`, each relation adds blocks of its own.
    A :obj:`HeteroData` or a graph with times has only those, beside the centre.

    The known labels are those under :obj:`train_mask`, and a node's own never reaches its grid.

    Args:
        k: The number of slots.
        rank: :obj:`'degree'` or :obj:`'walk'`. :obj:`'auto'` walks if the edges have weights.
        second_hop: Whether neighbours' neighbours fill the free slots.
        flow: :obj:`'source_to_target'`, :obj:`'target_to_source'` or :obj:`'both'`.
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
            is later than itself. :obj:`'auto'` takes the times of :func:`from_tables` only.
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
        flow: str = 'source_to_target',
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
        label_delay: Duration | None = None,
        task: str = 'auto',
        device: torch.device | str | None = None,
    ) -> None:
        check_choice('task', task, TASK_FINDERS)
        options = Options(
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
            label_delay=storable_duration(label_delay),
        )
        super().__init__(options, devices.resolve(device))
        self._task_name = task

    def fit(self, data: Graphs) -> 'GridEncoder':
        r"""Learns from a graph, or from a list or dataset of graphs, and returns the encoder.

        Labels are read under :obj:`train_mask`, and under :obj:`val_mask` to count the classes.
        If there is no :obj:`train_mask` or no :obj:`y`, the grids get no labels.
        """
        options = self._options
        graph = Graph(data, node_type=options.node_type)
        task = y = None
        nodes = torch.arange(graph.num_nodes)
        is_typed = how_to_read(graph, options).is_typed
        if (options.use_labels or is_typed) and graph.has('train_mask') and graph.has('y'):
            split = read_split(graph, None, options.split, TASK_FINDERS[self._task_name])
            nodes, y, task = split.train.nodes, split.train.y, split.task
        elif is_typed and graph.has('train_mask'):
            nodes = graph.masked('train_mask', options.split)
        stride = sample_stride(len(nodes))
        nodes = nodes[::stride]
        self._fit(graph, task, nodes, len(nodes), y=None if y is None else y[::stride])
        return self

    def forward(self, data: Graphs) -> Any:
        r"""Returns a copy of the graph with its grids, for :class:`GridLoader` or the net.

        They are kept in attributes named :obj:`grid_*`, and are not written out. They are a
        snapshot of the features, edges and known labels, so encode again when those change.
        A list or dataset of graphs gives a list.
        """
        if not isinstance(data, (Data, HeteroData)):
            return [self(part) for part in as_graphs(data, typed=True)]
        graph = self._read(data)
        self._check_finite(graph)
        grids = self._encode(graph, torch.arange(graph.num_nodes))
        nodes = store_encoded(graph.parts[0], grids, self._state.layout, self._state.options.fusion)
        if graph.node_type is None:
            return nodes
        for key in NODE_KEYS + GRAPH_KEYS:
            data[graph.node_type][key] = getattr(nodes, key, None)
        return data

    @property
    def channels(self) -> dict[str, Channels]:
        r"""The name and the widths of each block: the first argument of :class:`GridNet`."""
        if self._state.options.fusion is not None:
            raise AttributeError("This encoder makes the paper's grid, which has no blocks")
        return self._state.channels

    def state_dict(self) -> dict[str, Any]:
        r"""Returns the options and all that :meth:`fit` learned, as plain values and tensors."""
        return copy.deepcopy({'version': files.VERSION, **self._state.to_dict()})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        r"""Takes the options and all that was learned from the result of :meth:`state_dict`."""
        if state.get('version') != files.VERSION:
            raise ValueError(
                f"Expected the 'state_dict' of a 'GridEncoder' of format version {files.VERSION} "
                f'(got version {state.get("version")})'
            )
        fitted = State.from_dict(torch.utils._pytree.tree_map_only(Tensor, Tensor.cpu, state))
        self._options = replace(fitted.options, backend=self._options.backend)
        self._fitted = replace(fitted, options=self._options)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds plain values only, so that it outlives changes of the code."""
        return {
            'options': self._options.to_dict(),
            'backend': self._options.backend,
            'task': self._task_name,
            'device': str(self._device),
            'state': None if self._fitted is None else self.state_dict(),
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        device = saved['device'] if devices.has_cuda() else 'cpu'
        GridEncoder.__init__(self, backend=saved['backend'], task=saved['task'], device=device)
        if saved['state'] is not None:
            self.load_state_dict(saved['state'])
        self._options = replace(Options.from_dict(saved['options']), backend=saved['backend'])

    def __repr__(self) -> str:
        # PyG compares this text to spot a stale cache, so it tells one fit from another.
        if self._fitted is None:
            return f'{type(self).__name__}(k={self._options.k})'
        fit = files.checksum(self._fitted.to_dict())[:8]
        return f'{type(self).__name__}(k={self._options.k}, fit={fit!r})'
