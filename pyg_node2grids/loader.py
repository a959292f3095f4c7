"""`GridDataset` and `GridLoader`, which serve mini-batches of nodes with their grids."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset, get_worker_info
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from .checks import check_bool
from .encoding import Grids
from .encoding.dense import write_grid
from .encoding.storage import check_known_labels, encoded_nodes, read_grids
from .graph.nodes import join_labels, read_labels
from .typing import Graphs, NodeSet

CUDA_IN_WORKER = "Workers cannot read CUDA data: pass 'num_workers=0', or keep the data on the CPU"


class EncodedBatch(Data):
    """A batch of an encoded graph. A net reads `grid_batch`, which is far smaller than `grid`."""

    @property
    def grid(self) -> Tensor:
        """The dense grids, `[n, 1 + k, channels]`, written out when they are asked for."""
        parts = self.grid_batch if isinstance(self.grid_batch, list) else [self.grid_batch]
        return torch.cat([write_grid(part) for part in parts])


class GridDataset(Dataset[Data]):
    r"""The nodes of transformed graphs, one item a node.

    An item or a batch has :obj:`grid` of shape :obj:`[n, k, f]`, :obj:`y` if
    the graphs have labels, and :obj:`n_id`, the ids in the concatenation of
    the graphs. In PyG's own :class:`~torch_geometric.loader.DataLoader` a batch
    is gathered at once and so reports :obj:`batch_size == 1`: use
    :obj:`batch.num_nodes`, or :class:`GridLoader`.

    Args:
        data: A graph after :class:`Node2GridsTransform` or a :class:`GridEncoder`, or a list
            or dataset of them. Each is read once.
        input_nodes: A mask, ids, or the name of an attribute that holds either,
            such as :obj:`'train_mask'`. (default: all nodes)
        split: The column to take from a mask of shape :obj:`[N, splits]`.

    Example:
        >>> from pyg_node2grids import GridDataset, Node2GridsTransform
        >>> data = Data(x=torch.randn(3, 5), edge_index=torch.tensor([[0, 1], [1, 2]]))
        >>> dataset = GridDataset(Node2GridsTransform(k=4)(data))
        >>> next(iter(DataLoader(dataset, batch_size=2))).grid.shape
        torch.Size([2, 4, 5])
    """

    _materialize = True  # `GridLoader` may turn this off.
    _is_encoded = False

    def __init__(self, data: Graphs, input_nodes: NodeSet | None = None, *, split: int = 0) -> None:
        encoded = encoded_nodes(data)
        for store in encoded.stores:
            check_known_labels(store, split)
        self._grids = read_grids(encoded.stores)
        self._is_encoded = 'grid_x' in encoded.stores[0]
        self._device = (self._grids if isinstance(self._grids, Tensor) else self._grids.x).device
        self._y = None
        if any('y' in store for store in encoded.stores):
            self._y = join_labels(list(map(read_labels, encoded.stores, encoded.sizes))).values
        if isinstance(input_nodes, str):
            nodes = encoded.under(input_nodes, split)
        else:
            nodes = encoded.select(input_nodes, split, 'input_nodes')
        self._nodes = nodes.to(self._device)

    def __len__(self) -> int:
        return len(self._nodes)

    def __getitem__(self, index: int) -> Data:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Data]:
        """Returns a list of one `Data` that holds all `indices`, which are gathered at once."""
        if self._device.type == 'cuda' and get_worker_info() is not None:
            raise ValueError(CUDA_IN_WORKER)
        n_id = self._nodes[torch.as_tensor(indices, dtype=torch.long)]
        y = None if self._y is None else self._y[n_id.to(self._y.device)]
        values = {'y': y, 'n_id': n_id, 'num_nodes': len(n_id)}
        if isinstance(self._grids, Tensor):
            return [Data(grid=self._grids.index_select(0, n_id), **values)]
        grids = self._grids.batch(n_id)
        if not self._materialize:
            return [Data(grid=_portable(grids), **values)]
        if self._is_encoded:
            return [EncodedBatch(grid_batch=_portable(grids), **values)]
        return [Data(grid=write_grid(grids), **values)]

    def __repr__(self) -> str:
        return f'{self.__class__.__name__}({len(self)})'


class GridLoader(DataLoader):
    r"""A :class:`~torch_geometric.loader.DataLoader` over a :class:`GridDataset`,
    whose batches report their true :obj:`batch_size`.

    Args:
        data: What :class:`GridDataset` takes, or a ready :class:`GridDataset`,
            or a :class:`~torch.utils.data.ConcatDataset` or
            :class:`~torch.utils.data.Subset` of those.
        batch_size: The number of nodes in a batch.
        shuffle: Whether to reshuffle the nodes in every epoch.
        input_nodes: See :class:`GridDataset`.
        split: See :class:`GridDataset`.
        materialize: If :obj:`False`, the grids of a table are not written out.
            :obj:`batch.grid` is then no tensor, and only the net can read it.
        **kwargs: Further arguments of :class:`torch.utils.data.DataLoader`.

    Example:
        >>> from pyg_node2grids import GridLoader, Node2GridsTransform
        >>> data = Data(x=torch.randn(3, 5), edge_index=torch.tensor([[0, 1], [1, 2]]))
        >>> [batch.batch_size for batch in GridLoader(Node2GridsTransform(k=4)(data), 2)]
        [2, 1]
    """

    def __init__(
        self,
        data: Graphs,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        input_nodes: NodeSet | None = None,
        split: int = 0,
        materialize: bool = True,
        **kwargs: Any,
    ) -> None:
        kwargs.pop('dataset', None)  # Lightning passes it when it rebuilds a loader.
        if kwargs.pop('collate_fn', None) not in (None, _collate):
            raise ValueError(
                "A batch is gathered at once: leave out 'collate_fn', and apply it to each batch"
            )
        if not _grid_datasets(data):
            data = GridDataset(data, input_nodes, split=split)
            data._materialize = check_bool('materialize', materialize)
        elif input_nodes is not None:
            raise ValueError("Pass 'input_nodes' to the 'GridDataset', which is already built")
        elif not materialize and any(part._materialize for part in _grid_datasets(data)):
            raise ValueError("With 'materialize=False', pass the graphs and not a 'GridDataset'")
        on_cuda = any(part._device.type == 'cuda' for part in _grid_datasets(data))
        if on_cuda and kwargs.get('num_workers', 0) > 0:
            raise ValueError(CUDA_IN_WORKER)
        self.data = data
        super().__init__(data, batch_size, shuffle, **kwargs)
        self.collate_fn = _collate  # PyG discards the argument of that name.


def _grid_datasets(data: object) -> list[GridDataset]:
    """Returns the `GridDataset`s that `data` is or wraps. The list is empty for graphs."""
    if isinstance(data, Subset):
        return _grid_datasets(data.dataset)
    if isinstance(data, ConcatDataset):
        return [inner for part in data.datasets for inner in _grid_datasets(part)]
    return [data] if isinstance(data, GridDataset) else []


def _collate(items: list[Data]) -> Data:
    """Joins the items of a batch, and sets its true size. A `GridDataset` gives a single item."""
    batch = items[0]
    if len(items) > 1:
        keys = ['grid', 'n_id'] if batch.y is None else ['grid', 'y', 'n_id']
        batch = Data(**{key: torch.cat([getattr(item, key) for item in items]) for key in keys})
    batch.num_nodes = batch.batch_size = len(batch.n_id)
    return batch


def _portable(grids: Grids) -> Grids:
    """Returns `grids` over only the rows that they read, to send from a worker or to a GPU."""
    if grids.x.device.type == 'cuda':
        return grids
    ids, at = grids.rows_read().unique(return_inverse=True)
    return grids.over(grids.x.take(ids), at)
