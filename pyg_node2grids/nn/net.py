"""The paper's net."""

import torch
from torch import Tensor
from torch.nn import Linear, Parameter
from torch_geometric.data import Data

from ..checks import check_bool, check_float, check_int
from ..encoding.batch import Fusion, GridBatch
from ..encoding.scale_check import ScaleCheck
from ..features import as_features
from ..typing import Matrix
from .base import Net, activation
from .conv import GridConv, LazyGridConv
from .readout import Readout


class Node2GridsNet(Net):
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

    Example:
        >>> from pyg_node2grids import Node2GridsNet
        >>> model = Node2GridsNet(in_channels=5, hidden_channels=16, out_channels=3, k=4)
        >>> model(torch.randn(10, 4, 5)).shape  # Ten grids.
        torch.Size([10, 3])
        >>> model(torch.randn(3, 5), torch.tensor([[0, 1], [1, 2]])).shape  # A graph.
        torch.Size([3, 3])
    """

    # An estimator sets these, so that `model(x, edge_index)` follows its settings.
    _fill = 'fuse'
    _check_scaled: ScaleCheck | None = None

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
        self.act = activation(act)
        self.attention = Parameter(torch.empty(self.heads, positions), requires_grad=self.heads > 0)
        self.lin1 = Linear(conv_channels * (1 if share_slots else positions), self.hidden_channels)
        self.norm = None
        if check_bool('batch_norm', batch_norm):
            self.norm = torch.nn.BatchNorm1d(self.hidden_channels)
        self.lin2 = Linear(self.hidden_channels, self.out_channels)
        self.reset_parameters()

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        r"""Draws all parameters anew, and forgets the cached neighbours."""
        self.conv.reset_parameters(generator)
        torch.nn.init.uniform_(self.attention, -0.1, 0.1, generator)
        for lin in (self.lin1, self.lin2):
            if isinstance(lin, Linear):
                torch.nn.init.xavier_uniform_(lin.weight, generator=generator)
                torch.nn.init.zeros_(lin.bias)
        if self.norm is not None:
            self.norm.reset_parameters()  # type: ignore[operator]
        self._cache = None

    def _embed(self, grids: Tensor | GridBatch) -> Tensor:
        self._check_grids(grids)
        gain = self._gain()
        if self.share_slots:
            gain = gain / len(gain)
        rate = self.conv_dropout if self.training else 0.0
        h = self.conv.read_out(
            grids, Readout(self.act, rate, gain.view(1, 1, -1), self.share_slots)
        )
        return self._normalize(self.lin1(h.flatten(1))).relu()

    def _check_grids(self, grids: Tensor | GridBatch) -> None:
        shape = grids.shape
        if isinstance(grids, GridBatch) and grids.blocks:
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

    def _grids_of_data(self, data: Data) -> Tensor | GridBatch:
        if self._check_scaled is not None and data.x is not None and 'grid_x' not in data:
            self._check_scaled(as_features(data.x))
        return super()._grids_of_data(data)

    def _grids_of_graph(self, x: Matrix, edge_index: Matrix, edge_weight: Matrix) -> GridBatch:
        x = as_features(x)
        if self._check_scaled is not None:
            self._check_scaled(x)
        slots, _ = self._select(x.num_rows, edge_index, edge_weight)
        nodes = torch.arange(x.num_rows, device=x.device)
        fusion = Fusion(self.theta, self._fill).weights(x.dtype, x.device)
        return GridBatch(x, nodes, slots.ids.to(x.device), fusion)
