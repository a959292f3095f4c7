"""What the paper's net and `GridNet` share: their inputs, their attention and their last layer."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Module, Parameter
from torch_geometric.data import Data
from torch_geometric.nn.resolver import activation_resolver

from ..checks import check_choice, warn
from ..encoding.batch import GridBatch
from ..encoding.grids import NodeGrids
from ..encoding.storage import read_grids
from ..graph.edges import Edges, as_edges
from ..graph.stores import check_graph, encoded_view
from ..selection import Selection, Slots, select_slots
from ..selection.adjacency import scramble
from ..typing import Matrix
from .conv import GridConv
from .noise import dropout

Grids = Any  # A tensor, a `GridBatch`, or a dict of tensors by the names of the blocks.

ACTIVATIONS = ('elu', 'relu', 'relu6', 'leaky_relu', 'gelu', 'silu', 'tanh', 'softmax', 'none')


class Net(Module, ABC):
    """A net over grids. A subclass turns them into the embeddings that `lin2` reads."""

    k: int
    hidden_channels: int
    out_channels: int
    heads: int
    dropout: float
    attention: Parameter
    conv: GridConv  # The layer that reads the slots' features.
    norm: Module | None
    lin2: Linear

    cached = False
    _selection: Selection | None = None  # An estimator's, for `model(x, edge_index)`.
    _cache: tuple[Slots, int] | None = None  # With the signature of its edges.

    @abstractmethod
    def reset_parameters(self, generator: torch.Generator | None = None) -> None: ...

    @abstractmethod
    def _embed(self, grids: Grids) -> Tensor: ...

    @abstractmethod
    def _grids_of_graph(self, x: Matrix, edge_index: Matrix, edge_weight: Matrix) -> GridBatch: ...

    def forward(
        self, x: Any, edge_index: Matrix | None = None, edge_weight: Matrix | None = None
    ) -> Tensor:
        r"""Returns the logits, of shape :obj:`[n, out_channels]`.

        Args:
            x: Dense grids, a batch of a loader, or a transformed graph. With :obj:`edge_index`,
                one row for each node.
            edge_index: The edges, of shape :obj:`[2, E]`, or a sparse matrix.
            edge_weight: One value an edge, for a net whose slots are ranked by a walk.
        """
        h = self.embed(x, edge_index, edge_weight)
        h = self._drop(h, self.dropout, x)
        if not torch.is_autocast_enabled(h.device.type):
            return self.lin2(h)
        with torch.autocast(h.device.type, enabled=False):  # In 8 bits, many logits would tie.
            return self.lin2(h.to(self.lin2.weight.dtype))

    def embed(
        self, x: Any, edge_index: Matrix | None = None, edge_weight: Matrix | None = None
    ) -> Tensor:
        r"""Returns the input of the last layer, of shape :obj:`[n, hidden_channels]`."""
        if edge_index is not None:
            if torch.jit.is_tracing():  # It would keep this graph's neighbours for every other.
                raise RuntimeError("Selection cannot be traced: use 'torch.export' on grids")
            return self._embed(self._grids_of_graph(x, edge_index, edge_weight))
        if isinstance(x, (Tensor, GridBatch)) or (isinstance(x, dict) and 'center' in x):
            return self._embed(x)
        return self._embed(self._grids_of_data(encoded_view(check_graph(x, typed=True))))

    def attention_penalty(self) -> Tensor:
        r"""Returns the sum of the squared attention weights, to add to the loss (Eq. 3)."""
        return self.attention.square().sum()

    @property
    def in_channels(self) -> int:
        return self.conv.in_channels

    @property
    def has_batch_norm(self) -> bool:
        return hasattr(self.norm, 'running_mean')

    def _gain(self) -> Tensor:
        """The factor of each position: 1 plus the mean of the heads."""
        if self.heads == 0:
            return 1 + self.attention.sum(0)
        return 1 + self.attention.mean(0)

    def _drop(self, h: Tensor, p: float, grids: object) -> Tensor:
        """Dropout in training, which draws from the generator of `grids` if they have one."""
        if not self.training:
            return h
        return dropout(h, p, grids.generator if isinstance(grids, GridBatch) else None)

    def _normalize(self, h: Tensor) -> Tensor:
        norm = self.norm
        if norm is None:
            return h
        if type(norm) is torch.nn.BatchNorm1d and norm.training and len(h) <= 1:
            # A last batch of one node has no variance, and uses the running statistics.
            return F.batch_norm(h, norm.running_mean, norm.running_var, norm.weight, norm.bias)
        return norm(h)

    def _grids_of_data(self, data: Data) -> Tensor | GridBatch:
        if 'grid_batch' in data:
            parts = data.grid_batch
            if isinstance(parts, GridBatch):
                return parts
            return parts[0] if len(parts) == 1 else data.grid  # PyG's loader collates to a list.
        if 'grid' in data:
            return data.grid
        grids, _ = read_grids([data])
        assert isinstance(grids, NodeGrids)
        return grids.batch()

    def _select(
        self, num_nodes: int, edge_index: Matrix, edge_weight: Matrix
    ) -> tuple[Slots, Edges]:
        """The slots of all nodes, and the checked edges."""
        how = self._selection or Selection(self.k)
        cache = self._cache if self.cached else None
        if cache is not None and len(cache[0].ids) != num_nodes:
            raise ValueError(
                f"The net has cached a graph of {len(cache[0].ids)} nodes, but 'x' has "
                f"{num_nodes} rows. Pass 'cached=False' if the graph changes"
            )
        edges = as_edges(edge_index, num_nodes, how.flow, edge_weight).ranked_by(how.rank)
        if not self.cached:
            self._cache = None
            return select_slots(edges, how), edges

        mixed = scramble(edges.source.long(), -31 * edges.target.long())
        signature = int((mixed ^ mixed >> 15).sum()) + len(mixed)  # The same in any order.
        if cache is None:
            cache = self._cache = select_slots(edges, how), signature
        elif cache[1] != signature:
            warn(
                'The edges have changed, but the net keeps its cached neighbours. Set '
                "'model.cached = False' to select anew"
            )
        return cache[0], edges


def activation(name: str | None) -> Module:
    if name is None or name == 'none':
        return torch.nn.Identity()
    check_choice('act', name, ACTIVATIONS)
    if name == 'softmax':
        return torch.nn.Softmax(dim=-1)
    return activation_resolver(name)
