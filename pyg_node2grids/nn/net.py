"""`Node2GridsNet`, the paper's net."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Parameter
from torch_geometric.data import Data

from .. import compiled
from ..checks import check_bool, check_choice, check_float, check_int
from ..compat.nets import set_form
from ..encoding import Fusion, Grids
from ..encoding.grids import FILLS
from ..features import as_features
from ..features.columns import cheaper_form
from ..features.scale_check import ScaleCheck
from ..graph import read_graph
from ..graph.edges import FLOWS
from ..selection import Selection, Slots, select_slots
from ..selection.adjacency import scramble
from ..selection.select import RANKS
from ..typing import Matrix, Store
from .base import Net, NetSettings
from .conv import GridConv, LazyGridConv, Readout
from .noise import drop_features

FADING = 0.5  # The attention on a position starts as this negative power of it.
KEPT_FEATURES = 256  # `feature_dropout='auto'` keeps about this many features.
MAX_FEATURE_DROPOUT = 0.5


class Node2GridsNet(Net):
    r"""The CNN from the `"An Uncoupled Training Architecture for Large Graph
    Learning" <https://arxiv.org/abs/2003.09638>`_ paper (Eq. 2).

    .. math::
        \mathbf{H} &= \sigma(\mathrm{Conv}(\mathbf{G})) \odot
        \left(1 + \frac{1}{h} \sum_{t=1}^h \mathbf{a}_t \right)

        \mathbf{y} &= \mathbf{W}_2 \, \mathrm{ReLU}(\mathbf{W}_1 \, \mathrm{vec}(\mathbf{H}) / p)

    Here :math:`p` is the number of positions. At first, the attention favours the early ones, and
    :math:`\mathbf{W}_1` is the same for all, so that few labels are enough.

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
        theta: The weight of the centre in :obj:`model(x, edge_index)`. Grids have their own.
        conv_channels: The width of the convolution.
        kernel_size: The number of slots that the convolution spans.
        heads: The number of attention heads; :obj:`0` turns attention off.
        act: The activation :math:`\sigma`: :obj:`'elu'`, :obj:`'relu'`,
            :obj:`'relu6'`, :obj:`'leaky_relu'`, :obj:`'gelu'`, :obj:`'silu'`,
            :obj:`'tanh'`, :obj:`'softmax'` (over channels), or :obj:`None`.
            :obj:`'auto'` is :obj:`'tanh'`, or :obj:`'elu'` with weights from before release 0.4.
        dropout: The dropout rate after the first dense layer.
        conv_dropout: The dropout rate after the convolution.
        feature_dropout: The dropout rate on the input. :obj:`'auto'` keeps about 256 features,
            and at least half.
        cached: If :obj:`True`, :obj:`model(x, edge_index)` selects neighbours
            only when the edges have changed.
        batch_norm: Whether the first dense layer has batch normalisation.
        share_slots: Whether the first dense layer has the same weights for
            every slot, which makes it read their attention-weighted mean.
        second_hop: Whether neighbours' neighbours fill the free slots. This and the next three
            are the options of :class:`Node2GridsTransform`, for :obj:`model(x, edge_index)`.
        fill: What an empty slot holds: :obj:`'fuse'`, :obj:`'zero'` or :obj:`'center'`.
        flow: :obj:`'source_to_target'`, :obj:`'target_to_source'` or :obj:`'both'`.
        rank: :obj:`'degree'`, or :obj:`'walk'`, which reads :obj:`edge_weight`.

    Example:
        >>> from pyg_node2grids import Node2GridsNet
        >>> model = Node2GridsNet(in_channels=5, hidden_channels=16, out_channels=3, k=4)
        >>> model(torch.randn(10, 4, 5)).shape  # Ten grids.
        torch.Size([10, 3])
        >>> model(torch.randn(3, 5), torch.tensor([[0, 1], [1, 2]])).shape  # A graph.
        torch.Size([3, 3])
    """

    _check_scaled: tuple[Any, ...] | None = None  # An estimator sets the fields of a `ScaleCheck`.
    _cache: tuple[Slots, object] | None = None  # The last slots, and what they were selected from.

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
        act: str | None = 'auto',
        dropout: float = 0.0,
        conv_dropout: float = 0.0,
        feature_dropout: float | str = 'auto',
        cached: bool = False,
        batch_norm: bool = False,
        share_slots: bool = False,
        second_hop: bool = True,
        fill: str = 'fuse',
        flow: str = 'source_to_target',
        rank: str = 'degree',
    ) -> None:
        settings = NetSettings(
            theta=theta,
            hidden_channels=hidden_channels,
            conv_channels=conv_channels,
            heads=heads,
            act='tanh' if act == 'auto' else act,
            dropout=dropout,
            conv_dropout=conv_dropout,
            batch_norm=batch_norm,
        )
        super().__init__(settings, out_channels)
        self.share_slots = check_bool('share_slots', share_slots)
        self._act_name = act
        if feature_dropout != 'auto':
            feature_dropout = check_float('feature_dropout', feature_dropout, 1)
        self.feature_dropout: Any = feature_dropout
        if in_channels != -1:
            in_channels = check_int('in_channels', in_channels, 1)
        self.k = check_int('k', k, 1)
        self.second_hop = check_bool('second_hop', second_hop)
        self.fill = check_choice('fill', fill, FILLS)
        self.flow = check_choice('flow', flow, (*FLOWS, 'both'))
        self.rank = check_choice('rank', rank, RANKS)
        self.cached = check_bool('cached', cached)
        self.kernel_size = check_int('kernel_size', kernel_size, 1, self.k)
        positions = self.k - self.kernel_size + 1

        conv = LazyGridConv if in_channels == -1 else GridConv
        self.slot_conv = conv(in_channels, self.conv_channels, self.kernel_size)
        self.attention = Parameter(torch.empty(self.heads, positions), requires_grad=self.heads > 0)
        width = self.conv_channels * (1 if share_slots else positions)
        self.lin1 = Linear(width, self.hidden_channels)
        self.norm = torch.nn.BatchNorm1d(self.hidden_channels) if batch_norm else None
        self.lin2 = Linear(self.hidden_channels, self.out_channels)
        self.register_buffer('positions', torch.tensor(positions))
        self._divisor = positions  # The dense layer reads the mean over the positions.
        self.reset_parameters()

    @property
    def conv(self) -> GridConv:
        return self.slot_conv

    @torch.no_grad()
    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        r"""Draws all parameters anew, and forgets the cached neighbours."""
        self.conv.reset_parameters(generator)
        set_form(self, sums=False)
        position = torch.arange(1, self.attention.size(1) + 1, device=self.attention.device)
        torch.nn.init.uniform_(self.attention, -0.1, 0.1, generator)
        self.attention.add_(position**-FADING - 1)
        for lin, width in ((self.lin1, self.conv_channels), (self.lin2, self.hidden_channels)):
            if isinstance(lin, Linear):
                drawn = lin.weight.new_empty(lin.out_features, width)
                torch.nn.init.xavier_uniform_(drawn, generator=generator)
                lin.weight.copy_(drawn.repeat(1, lin.in_features // width))
                torch.nn.init.zeros_(lin.bias)
        if self.norm is not None:
            self.norm.reset_parameters()  # type: ignore[operator]
        self._cache = None

    def _embed(self, grids: Tensor | Grids) -> Tensor:
        self._check_grids(grids)
        gain = self._gain() / self._divisor
        if self.training:
            grids = self._drop_features(grids)
        rate = self.conv_dropout if self.training else 0.0
        readout = Readout(self.act, rate, gain.view(1, 1, -1), self.share_slots)
        h = self.conv.read_out(grids, readout)
        return self._normalize(self.lin1(h.flatten(1))).relu()

    def _drop_features(self, grids: Tensor | Grids) -> Tensor | Grids:
        """Applies the dropout on the input, at the rate that `feature_dropout` stands for."""
        rate = self.feature_dropout
        if rate == 'auto':
            rate = min(max(1 - KEPT_FEATURES / grids.shape[2], 0), MAX_FEATURE_DROPOUT)
        if isinstance(grids, Tensor):
            return self._drop(grids if grids.is_floating_point() else grids.float(), rate, grids)
        return drop_features(grids, rate, 1) if rate > 0 else grids

    def _check_grids(self, grids: Tensor | Grids) -> None:
        shape = grids.shape
        if isinstance(grids, Grids) and grids.blocks:
            raise ValueError("These are the grids of a 'GridEncoder', which 'GridNet' reads")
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

    def _grids_of_data(self, data: Store) -> Tensor | Grids:
        if self._check_scaled is not None and 'x' in data and 'grid_x' not in data:
            ScaleCheck(*self._check_scaled)(as_features(data['x']))
        return super()._grids_of_data(data)

    def _grids_of_graph(self, x: Matrix, edge_index: Matrix, edge_weight: Matrix) -> Grids:
        x = as_features(x)
        if self._check_scaled is not None:
            ScaleCheck(*self._check_scaled)(x)
        slots = self._select(x.num_rows, edge_index, edge_weight)
        nodes = torch.arange(x.num_rows, device=x.device)
        fusion = Fusion(self.theta, self.fill).weights(x.dtype, x.device)
        # Mostly zeros are projected far faster from a sparse copy, but get no gradient through it.
        # The copy is made anew in each call, so it follows any change of `x`.
        rows = x.stored
        if rows is not None and not rows.requires_grad and compiled.load(rows.numel(), rows):
            x = cheaper_form(x)
        return Grids(x, nodes, slots.ids.to(x.device), fusion)

    def _select(self, num_nodes: int, edge_index: Matrix, edge_weight: Matrix) -> Slots:
        """Returns the slots of all nodes, from the cache if it is on and the edges are the same."""
        data = Data(edge_index=edge_index, edge_weight=edge_weight, num_nodes=num_nodes)
        edges = read_graph(data).edges(self.flow).ranked_by(self.rank)
        # Selection runs in every step, so numba pays on far smaller graphs than 'auto' assumes.
        backend = 'numba' if compiled.load(self.k * len(edges.source), edges.source) else 'auto'
        selection = Selection(self.k, self.second_hop, self.flow, backend, self.rank)
        if not self.cached or edges.weight is not None:
            return select_slots(edges, selection)

        mixed = scramble(edges.source.long(), -31 * edges.target.long())
        checksum = int((mixed ^ mixed >> 15).sum()) + len(mixed)  # A sum ignores the order.
        key = checksum, num_nodes, selection
        cache = self._cache
        if cache is None or cache[1] != key:
            cache = self._cache = select_slots(edges, selection), key
        return cache[0]
