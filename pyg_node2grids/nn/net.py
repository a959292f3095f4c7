"""The Node2Grids net."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Parameter
from torch_geometric.nn.resolver import activation_resolver

from ..checks import check_bool, check_choice, check_float, check_graph, check_int
from ..features import Features, as_features
from ..features.profile import Profile
from ..grid import Fusion, GridBatch
from ..ops import Finish, Notes, dropout
from ..selection import Selection, Slots
from ..selection.adjacency import scramble
from ..selection.edges import as_edges
from ..selection.select import select_slots
from ..storage import StoredTable, read_grids
from .conv import GridConv, LazyGridConv

ACTIVATIONS = ('elu', 'relu', 'relu6', 'leaky_relu', 'gelu', 'silu', 'tanh', 'softmax', 'none')


class Node2GridsNet(torch.nn.Module):
    r"""The CNN from the `"An Uncoupled Training Architecture for Large Graph
    Learning" <https://arxiv.org/abs/2003.09638>`_ paper (Eq. 2).

    .. math::
        \mathbf{H} &= \sigma(\mathrm{Conv}(\mathbf{G})) \odot
        \left(1 + \frac{1}{h} \sum_{t=1}^h \mathbf{a}_t \right)

        \mathbf{y} &= \mathbf{W}_2 \, \mathrm{ReLU}(\mathbf{W}_1 \, \mathrm{vec}(\mathbf{H}))

    :obj:`model(grid)`, :obj:`model(data)` and :obj:`model(x, edge_index)` all
    return logits of shape :obj:`[n, out_channels]`. From a table, the last
    two build no grids on a GPU, nor on the CPU where projecting :obj:`x` first
    is cheaper.

    Args:
        in_channels: The number of features, or :obj:`-1` to take it from the
            first input.
        hidden_channels: The width of the first dense layer.
        out_channels: The number of classes or labels.
        k: The number of slots.
        theta: The weight of the centre in :obj:`model(x, edge_index)`.
        conv_channels: The width of the convolution.
        kernel_size: The number of slots that the convolution spans.
        heads: The number of attention heads; :obj:`0` turns attention off.
        act: The activation :math:`\sigma`: :obj:`'elu'`, :obj:`'relu'`,
            :obj:`'relu6'`, :obj:`'leaky_relu'`, :obj:`'gelu'`, :obj:`'silu'`,
            :obj:`'tanh'`, :obj:`'softmax'` (over channels), or :obj:`None`.
        dropout: The dropout rate after the first dense layer.
        conv_dropout: The dropout rate after the convolution.
        cached: If :obj:`True`, :obj:`model(x, edge_index)` selects neighbours
            on its first call only. For a graph that does not change.
        batch_norm: Whether the first dense layer has batch normalisation.
        share_slots: Whether the first dense layer has the same weights for
            every slot, which makes it read their attention-weighted mean.
    """

    # An estimator sets these, so that `model(x, edge_index)` follows its settings.
    _selection: Selection | None = None
    _fill = 'fuse'
    _check_scaled: Profile | None = None
    _cache: tuple[Slots, int] | None = None  # With the signature of its edges.

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        *,
        k: int = 16,
        theta: float = 0.4,
        conv_channels: int = 64,
        kernel_size: int = 2,
        heads: int = 50,
        act: str | None = 'elu',
        dropout: float = 0.5,
        conv_dropout: float = 0.0,
        cached: bool = False,
        batch_norm: bool = False,
        share_slots: bool = False,
    ) -> None:
        super().__init__()
        if in_channels != -1:
            in_channels = check_int('in_channels', in_channels, 1)
        self.hidden_channels = check_int('hidden_channels', hidden_channels, 1)
        self.out_channels = check_int('out_channels', out_channels, 1)
        self.k = check_int('k', k, 1)
        self.theta = check_float('theta', theta, 1)
        self.heads = check_int('heads', heads, 0)
        self.dropout = check_float('dropout', dropout, 1)
        self.conv_dropout = check_float('conv_dropout', conv_dropout, 1)
        self.cached = check_bool('cached', cached)
        self.share_slots = check_bool('share_slots', share_slots)
        conv_channels = check_int('conv_channels', conv_channels, 1)
        kernel_size = check_int('kernel_size', kernel_size, 1, self.k)
        positions = self.k - kernel_size + 1

        conv = LazyGridConv if in_channels == -1 else GridConv
        self.conv = conv(in_channels, conv_channels, kernel_size)
        self.act = _activation('none' if act is None else act)
        self.attention = Parameter(torch.empty(self.heads, positions), requires_grad=self.heads > 0)
        self.lin1 = Linear(conv_channels * (1 if share_slots else positions), self.hidden_channels)
        self.norm: Any = None
        if check_bool('batch_norm', batch_norm):
            self.norm = torch.nn.BatchNorm1d(self.hidden_channels)
        self.lin2 = Linear(self.hidden_channels, self.out_channels)
        self.reset_parameters()

    @property
    def in_channels(self) -> int:
        return self.conv.in_channels

    @property
    def has_batch_norm(self) -> bool:
        return hasattr(self.norm, 'running_mean')

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Draws all parameters anew, and forgets the cached neighbours."""
        self.conv.reset_parameters(generator)
        torch.nn.init.uniform_(self.attention, -0.1, 0.1, generator)
        for lin in (self.lin1, self.lin2):
            if isinstance(lin, Linear):
                torch.nn.init.xavier_uniform_(lin.weight, generator=generator)
                torch.nn.init.zeros_(lin.bias)
        if self.norm is not None:
            self.norm.reset_parameters()
        self._cache = None

    def forward(self, x: Any, edge_index: Any = None, edge_weight: Any = None) -> Tensor:
        """Returns the logits of grids, of a transformed graph or batch, or of a plain graph."""
        h = self.embed(x, edge_index, edge_weight)
        return self.lin2(dropout(h, self.dropout if self.training else 0.0, generator_of(x)))

    def embed(self, x: Any, edge_index: Any = None, edge_weight: Any = None) -> Tensor:
        """Returns the input of the last layer, of shape :obj:`[n, hidden_channels]`."""
        grids, gain = self._grids(x, edge_index, edge_weight), self._gain()
        gain = gain / len(gain) if self.share_slots else gain
        rate = self.conv_dropout if self.training else 0.0
        h = self._convolve(grids, Finish(self.act, rate, gain.view(1, 1, -1), self.share_slots))
        return self._normalize(self.lin1(h.flatten(1))).relu()

    def _gain(self) -> Tensor:
        return 1 + self.attention.mean(0) if self.heads else 1 + self.attention.sum(0)

    def _convolve(
        self,
        grids: Tensor | GridBatch,
        finish: Finish,
        shift: Tensor | None = None,
        notes: Notes | None = None,
    ) -> Tensor:
        if self.conv._forward_hooks or self.conv._backward_hooks:  # They see the convolution alone.
            return finish(self.conv(grids, shift=shift, notes=notes), generator_of(grids))
        return self.conv(grids, finish=finish, shift=shift, notes=notes)

    def _normalize(self, h: Tensor) -> Tensor:
        if (norm := self.norm) is None:
            return h
        if type(norm) is torch.nn.BatchNorm1d and norm.training and len(h) <= 1:
            # A last batch of one node has no variance, and uses the running statistics.
            return F.batch_norm(h, norm.running_mean, norm.running_var, norm.weight, norm.bias)
        return norm(h)

    def attention_penalty(self) -> Tensor:
        """The sum of the squared attention weights, to add to the loss (Eq. 3)."""
        return self.attention.square().sum()

    def _grids(self, x: Any, edge_index: Any, edge_weight: Any) -> Tensor | GridBatch:
        if edge_index is not None:
            if torch.jit.is_tracing():  # It would keep this graph's neighbours for every other.
                raise RuntimeError("Selection cannot be traced: use 'torch.export' on grids")
            return self._select(x, edge_index, edge_weight)
        if not isinstance(x, (Tensor, GridBatch)):
            if self._check_scaled is not None and check_graph(x).x is not None:
                self._check_scaled(as_features(x.x))
            x = read_grids(check_graph(x))
            x = x.grids() if isinstance(x, StoredTable) else x
        self._check_grids(x)
        return x

    def _check_grids(self, grids: Tensor | GridBatch) -> None:
        shape = grids.shape
        if len(shape) != 3:
            raise ValueError(
                f'Expected grids of shape [n, k, f] (got {list(shape)}). '
                "For plain features, call 'model(x, edge_index)'"
            )
        if shape[1] != self.k:
            raise ValueError(
                f'The grids have k={shape[1]} slots, but the net was built for k={self.k}. '
                "If a dataset's 'pre_transform' has changed, pass 'force_reload=True'"
            )

    def _select(self, x: Any, edge_index: Any, edge_weight: Any) -> GridBatch:
        x = as_features(x)
        if self._check_scaled is not None:
            self._check_scaled(x)
        slots, nodes = self._slots(x, edge_index, edge_weight), torch.arange(x.num_rows)
        fusion = Fusion(self.theta, self._fill).weights(x.dtype, x.device)
        return GridBatch(x, nodes.to(x.device), slots, fusion)

    def _slots(self, x: Features, edge_index: Any, edge_weight: Any) -> Slots:
        how, cache = self._selection or Selection(self.k), self._cache if self.cached else None
        if cache is not None and len(cache[0].ids) != x.num_rows:
            raise ValueError(
                f"The net has cached a graph of {len(cache[0].ids)} nodes, but 'x' has "
                f"{x.num_rows} rows. Pass 'cached=False' if the graph changes"
            )
        edges = as_edges(edge_index, x.num_rows, how.flow, edge_weight).ranked_by(how.rank)
        signature = 0
        if self.cached:  # It does not depend on the order of the edges.
            mixed = scramble(edges.source.long(), -31 * edges.target.long())
            signature = int((mixed ^ mixed >> 15).sum()) + len(mixed)
        if cache is not None and cache[1] != signature:
            warnings.warn(
                'The edges have changed, but the net keeps its cached neighbours. Set '
                "'model.cached = False' to select anew",
                stacklevel=2,
            )
        slots, signature = cache or (select_slots(edges, how), signature)
        slots = slots.apply(lambda t: t.to(x.device))
        self._cache = (slots, signature) if self.cached else None
        return slots


def generator_of(x: Any) -> torch.Generator | None:
    return x.generator if isinstance(x, GridBatch) else None


def _activation(name: str) -> torch.nn.Module:
    check_choice('act', name, ACTIVATIONS)
    if name == 'softmax':
        return torch.nn.Softmax(dim=-1)
    return torch.nn.Identity() if name == 'none' else activation_resolver(name)
