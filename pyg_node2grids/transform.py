"""The paper's grid, as a PyG transform and as a function of features and neighbours."""

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.data.datapipes import functional_transform
from torch_geometric.transforms import BaseTransform

from . import checks
from .compat.states import upgrade_transform
from .devices import if_present
from .encoding import Fusion, Grids
from .encoding.grids import FILLS, check_grid_memory
from .encoding.storage import store_grid, store_table
from .features import as_features
from .files import PathLike
from .graph import check_graph, read_graph
from .graph.edges import FLOWS, check_for_weights
from .selection import Selection, select_slots
from .selection.select import BACKENDS, RANKS, selection_device
from .selection.topology import in_files
from .typing import Matrix, NodeSet, Stored
from .workspace import check_work_dir


@functional_transform('node2grids')
class Node2GridsTransform(BaseTransform):
    r"""Maps each node to a grid, as in the `"An Uncoupled Training Architecture
    for Large Graph Learning" <https://arxiv.org/abs/2003.09638>`_ paper
    (functional name: :obj:`node2grids`).

    .. math::
        \mathbf{G}_{v, j} = \theta \, \mathbf{x}_v + (1 - \theta) \, \mathbf{x}_{\text{slot } j}

    The slots hold the node's highest-degree neighbours, then their neighbours
    (see :func:`select_neighbors`). The result is a snapshot of the graph, so
    apply this transform last. As :obj:`transform=` it runs on every access;
    as :obj:`pre_transform=` it runs once.

    Args:
        k: The number of slots.
        theta: The weight of the centre, from 0 to 1.
        materialize: If :obj:`True`, sets :obj:`data.grid`, of shape
            :obj:`[N, k, f]`. If :obj:`False`, stores only the neighbour table,
            from which the loaders and the net gather.
        second_hop: Whether neighbours' neighbours fill the free slots.
        fill: An empty slot holds :obj:`theta * x[v]` with :obj:`'fuse'`, zeros
            with :obj:`'zero'`, and :obj:`x[v]` with :obj:`'center'`.
        flow: :obj:`'source_to_target'` or :obj:`'target_to_source'`.
        device: Where selection runs. The output is on the input's device.
            (default: the GPU, if there is one and the graph is large)
        backend: The back end of :func:`select_neighbors`.
        rank: :obj:`'degree'`, or :obj:`'walk'`, which reads :obj:`data.edge_weight`.
        work_dir: A folder in which the edges of a large graph are sorted, and kept for later calls.
            (default: memory, if they fit)

    Example:
        >>> from pyg_node2grids import Node2GridsTransform
        >>> data = Data(x=torch.randn(3, 5), edge_index=torch.tensor([[0, 1], [1, 2]]))
        >>> Node2GridsTransform(k=4, theta=0.4)(data).grid.shape
        torch.Size([3, 4, 5])
    """

    def __init__(
        self,
        k: int = 16,
        theta: float = 0.4,
        *,
        materialize: bool = True,
        second_hop: bool = True,
        fill: str = 'fuse',
        flow: str = 'source_to_target',
        device: torch.device | str | None = None,
        backend: str = 'auto',
        rank: str = 'degree',
        work_dir: PathLike | None = None,
    ) -> None:
        self.k = checks.check_int('k', k, 1)
        self.theta = checks.check_float('theta', theta, 1)
        self.materialize = checks.check_bool('materialize', materialize)
        self.second_hop = checks.check_bool('second_hop', second_hop)
        self.fill = checks.check_choice('fill', fill, FILLS)
        self.flow = checks.check_choice('flow', flow, FLOWS)
        self.device = None if device is None else torch.device(device)
        self.backend = checks.check_choice('backend', backend, BACKENDS)
        self.rank = checks.check_choice('rank', rank, RANKS)
        self.work_dir = check_work_dir(work_dir)

    def forward(self, data: Data) -> Data:
        graph = read_graph(check_graph(data))
        x = graph.raw.parts[0].features()
        edges = graph.edges(self.flow)
        if self.rank == 'walk':
            check_for_weights(graph.stores(None)[0], edges)
        if self.materialize:
            check_grid_memory((x.num_rows, self.k, x.width), x.dtype, x.device)
        selection = Selection(self.k, self.second_hop, self.flow, self.backend, self.rank)
        if (stored := in_files(graph, selection, self.work_dir, 0, progress=True)) is None:
            edges = edges.ranked_by(self.rank)
            slots = select_slots(
                edges, selection, device=self.device or selection_device(edges)
            ).ids
        else:
            slots = stored.table()
        if self.materialize:
            store_grid(data, to_grid(x, slots, self.theta, fill=self.fill))
        else:
            store_table(data, slots.to(x.device), Fusion(self.theta, self.fill))
        return data

    def __setstate__(self, state: Stored) -> None:
        self.__dict__.update(upgrade_transform(state), device=if_present(state['device']))

    def __repr__(self) -> str:
        # PyG compares this text to spot a stale cache, so it names only what changes the result.
        rank = '' if self.rank == 'degree' else f', rank={self.rank!r}'
        return (
            f'{self.__class__.__name__}(k={self.k}, theta={self.theta}, '
            f'materialize={self.materialize}, second_hop={self.second_hop}, '
            f'fill={self.fill!r}, flow={self.flow!r}{rank})'
        )


def to_grid(
    x: Matrix,
    neighbors: Tensor,
    theta: float = 0.4,
    *,
    nodes: NodeSet | None = None,
    fill: str = 'fuse',
) -> Tensor:
    r"""Fuses each node's features with those of its slots (Eq. 1 of the paper).

    .. math::
        \mathbf{G}_{v, j} = \theta \, \mathbf{x}_v + (1 - \theta) \, \mathbf{x}_{\text{slot } j}

    Args:
        x: Dense, sparse or memory-mapped features, of shape :obj:`[N, f]`.
        neighbors: A table of shape :obj:`[n, k]` from :func:`select_neighbors`.
        theta: The weight of the centre, from 0 to 1.
        nodes: The centre of each row, as ids or a mask. (default: all nodes)
        fill: An empty slot holds :obj:`theta * x[v]` with :obj:`'fuse'`, zeros
            with :obj:`'zero'`, and :obj:`x[v]` with :obj:`'center'`.

    Returns:
        Grids of shape :obj:`[n, k, f]`, in the type of :obj:`x` if that is a
        floating-point type, else in float32.

    Example:
        >>> from pyg_node2grids import to_grid
        >>> x = torch.tensor([[0.0], [10.0]])
        >>> to_grid(x, torch.tensor([[1, -1], [0, -1]]), theta=0.5).tolist()
        [[[5.0], [0.0]], [[5.0], [5.0]]]
    """
    theta = checks.check_float('theta', theta, 1)
    checks.check_choice('fill', fill, FILLS)
    features = as_features(x)
    if nodes is None:
        nodes = torch.arange(features.num_rows)
    else:
        nodes = checks.as_node_ids('nodes', nodes, features.num_rows)
    neighbors = checks.as_tensor('neighbors', neighbors)
    if neighbors.dim() != 2 or len(neighbors) != len(nodes) or neighbors.size(1) == 0:
        raise ValueError(
            f"'neighbors' must have shape [{len(nodes)}, k], one row for each centre "
            f"(got {list(neighbors.shape)}). Pass 'nodes' with a table of only some rows"
        )
    checks.check_ids('neighbors', neighbors, features.num_rows, low=-1)
    fusion = Fusion(theta, fill).weights(features.dtype, features.device)
    slots = neighbors.to(features.device, torch.int32)
    return Grids(features, nodes.to(features.device), slots, fusion).dense()
