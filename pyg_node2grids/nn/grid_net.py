"""`GridNet`, the net over named blocks."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import BatchNorm1d, LayerNorm, Linear, ModuleDict, ModuleList, Parameter

from ..checks import check_bool, check_float
from ..encoding import PLAIN, Block, Channels, Grids
from ..encoding.blocks import LOGITS
from ..encoding.dense import Layout, unpack
from ..encoding.registry import block_layers, output_layers
from ..encoding.source import BlockLayer
from ..features import as_features
from ..typing import Matrix
from . import layers
from .base import Net, NetSettings
from .conv import GridConv
from .noise import Noise

# Whole typed blocks are dropped at this multiple of `conv_dropout`, so that the net relies on none.
BLOCK_DROPOUT = 1.5
POOLS = 2  # The slots of the first hop are pooled apart from the rest.
CURE = "This net takes those of its 'GridEncoder', or of 'clf.transform'"


class GridNet(Net):
    r"""A net with one small layer for each block of a :class:`GridEncoder`'s grids.

    .. math::
        \mathbf{c} &= \mathbf{W}_c \, \mathbf{x}_v

        \mathbf{h}_j &= \sigma(\mathbf{W} \, \mathbf{x}_{\text{slot } j} +
        \mathbf{U} \, \text{card}_j + \boldsymbol{\theta} \odot \mathbf{c})

        \mathbf{y} &= \mathrm{MLP}([\sigma(\mathbf{c}), \text{mean of } \mathbf{h}_j
        \text{ in each hop}, \sigma(\mathbf{W}_b \, \text{means}_b) \text{ for each block } b])

    :obj:`model(batch)` takes a batch of :class:`GridLoader` or :class:`GridDataset`, an encoded
    graph, or dense grids of shape :obj:`[n, 1 + k, channels]`, and returns logits of shape
    :obj:`[n, out_channels]`. For a :obj:`HeteroData` or a graph with times, dense grids are a
    dict of tensors by the names of the blocks. The defaults are those of the estimators.

    Args:
        channels: The blocks' names and widths, from :attr:`GridEncoder.channels`.
        hidden_channels: The width of the dense layers, and of :meth:`embed`.
        out_channels: The number of classes, labels or values.
        conv_channels: The width of each block's layer.
        depth: The number of residual blocks after the first dense layer.
        act: The activation :math:`\sigma`, named as for :class:`Node2GridsNet`.
        theta: Where :math:`\boldsymbol{\theta}` starts.
        heads: The number of attention heads, which weigh the slots by their position.
        batch_norm: Whether to normalise over the batch, and not over the channels.
        pool_first: If :obj:`True`, the net is one layer on the weighted mean of the features of
            centre and slots, which has little to overfit with. :obj:`theta` is then the share
            that the centre has beside its own weight.
        dropout: The dropout rate after the dense layers.
        conv_dropout: The dropout rate after the blocks' layers.
        feature_dropout: The dropout rate on the features. :obj:`'auto'` is 0.5 for a bag of
            words, else 0.
        node_dropout: The share of the slots that training leaves out.
        label_dropout: The share of the grids from which training hides all labels.

    Example:
        >>> from pyg_node2grids import GridEncoder, GridLoader, GridNet
        >>> from pyg_node2grids.datasets import simulated_graph
        >>> data = simulated_graph(300, num_features=10, num_classes=3)
        >>> encoder = GridEncoder(k=8).fit(data)
        >>> model = GridNet(encoder.channels, hidden_channels=128, out_channels=3)
        >>> batch = next(iter(GridLoader(encoder(data), 32, input_nodes='train_mask')))
        >>> model(batch).shape, model.embed(batch).shape
        (torch.Size([32, 3]), torch.Size([32, 128]))
    """

    def __init__(
        self,
        channels: Mapping[str, Channels],
        hidden_channels: int,
        out_channels: int,
        *,
        conv_channels: int = 32,
        depth: int = 1,
        act: str | None = 'gelu',
        theta: float = 0.5,
        heads: int = 50,
        batch_norm: bool = False,
        pool_first: bool = False,
        dropout: float = 0.3,
        conv_dropout: float = 0.2,
        feature_dropout: float | str = 'auto',
        node_dropout: float = 0.0,
        label_dropout: float = 0.25,
    ) -> None:
        settings = NetSettings(
            theta=theta,
            depth=depth,
            hidden_channels=hidden_channels,
            conv_channels=conv_channels,
            heads=heads,
            act=act,
            dropout=dropout,
            conv_dropout=conv_dropout,
            batch_norm=batch_norm,
        )
        super().__init__(settings, out_channels)
        self.depth = settings.depth
        if not isinstance(channels, Mapping) or 'center' not in channels:
            raise TypeError(
                f"'channels' must be those of a fitted 'GridEncoder' (got {channels!r:.60}). "
                "For a number of features, see 'Node2GridsNet'"
            )
        self.channels = dict(channels)
        self.k = max((c.rows for c in channels.values() if c.kind in ('slots', 'cards')), default=1)
        self.pool_first = check_bool('pool_first', pool_first)
        if feature_dropout == 'auto':
            feature_dropout = 0.5 if channels['center'].is_bag else 0.0
        self.feature_dropout = check_float('feature_dropout', feature_dropout, 1)
        self.node_dropout = check_float('node_dropout', node_dropout, 1)
        self.label_dropout = check_float('label_dropout', label_dropout, 1)

        hidden = self.hidden_channels
        self.attention = Parameter(torch.empty(self.heads, self.k), requires_grad=self.heads > 0)
        self.norm = BatchNorm1d(hidden) if batch_norm else None
        self.means = ModuleDict()
        self.residuals = ModuleList()
        self.typed = ModuleList()  # A `ModuleDict` would refuse some blocks' names.
        self.slots: layers.SlotLayer | layers.PoolLayer | None = None
        self.shortcut: layers.ShortcutLayer | None = None
        if self.pool_first:
            if 'slots' not in channels:
                raise ValueError("The mean net cannot read 'HeteroData' or times")
            self.slots = layers.PoolLayer(channels['slots'], hidden, self.theta)
        else:
            self.lin1 = Linear(self._add_block_layers(), hidden)
            if any(block.shortcuts for block in channels.values()):
                self.shortcut = layers.ShortcutLayer(self.channels, hidden)
            if self.norm is None:
                self.norm = LayerNorm(hidden)
            self.residuals.extend(layers.Residual(hidden) for _ in range(depth))
        self.lin2 = Linear(hidden, self.out_channels)
        self.reset_parameters()

    def _add_block_layers(self) -> int:
        """Gives each block a layer by its kind, and returns the width of all their outputs."""
        width = self.conv_channels
        self.center = layers.CenterLayer(self.channels['center'], width)
        widths = [width]
        source_layers = block_layers()
        for name, block in self.channels.items():
            if name == 'center' or not _is_input(block):
                continue
            if block.kind in source_layers:
                self.typed.append(source_layers[block.kind](block))
            elif block.kind == 'slots':
                self.slots = layers.SlotLayer(block, width, self.theta)
            elif block.kind == 'cards':
                self.typed.append(layers.CardLayer(block, width, self.theta))
            elif name in PLAIN:
                self.means[name] = layers.MeansLayer(block, width)
            else:
                self.typed.append(layers.MeansLayer(block, width))
            pools = POOLS if block.kind == 'slots' else 1
            widths.append(block.width if block.kind in source_layers else pools * width)
        return sum(widths)

    @property
    def has_output_layer(self) -> bool:
        """Whether a block corrects the outputs, so the last layer need not learn their mean."""
        return any(block.kind in output_layers() for block in self.channels.values())

    @property
    def conv(self) -> GridConv:
        return self.center.conv if self.slots is None else self.slots.conv

    @property
    def _layout(self) -> Layout:
        """The place of each block in a dense grid."""
        return Layout.of(self.channels['center'].features, self.channels)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        r"""Draws all parameters anew."""
        if self.slots is not None:
            self.slots.reset_parameters(generator)
        torch.nn.init.uniform_(self.attention, -0.1, 0.1, generator)
        if isinstance(self.norm, (BatchNorm1d, LayerNorm)):
            self.norm.reset_parameters()
        if self.pool_first:
            torch.nn.init.xavier_uniform_(self.lin2.weight, generator=generator)
            torch.nn.init.zeros_(self.lin2.bias)
            return
        modules: list[Any] = [self.center, *self.means.values(), *self.typed, *self.residuals]
        for module in modules:
            module.reset_parameters(generator)
        if self.shortcut is not None:
            self.shortcut.reset_parameters(generator)
        layers.reset_linear(self.lin1, generator)
        layers.reset_linear(self.lin2, generator)

    def forward(
        self, x: Any, edge_index: Matrix = None, edge_weight: Matrix = None, batch: Matrix = None
    ) -> Tensor:
        r"""Returns the logits, of shape :obj:`[n, out_channels]`."""
        grids = self._grids(x, edge_index, edge_weight)
        out = super().forward(grids)
        for name, block in self.channels.items():
            if (layer := output_layers().get(block.kind)) is not None:
                out = layer(out, self._blocks_of(grids)[name], block)
        return out

    def _blocks_of(self, grids: Any) -> dict[str, Block]:
        """Returns the blocks of `grids` by their names, without noise."""
        if isinstance(grids, Grids):
            return unpack(grids.blocks, self.channels)
        return self._read_dense(grids)[1]

    def _embed(self, grids: Any) -> Tensor:
        rows, blocks = self._read(grids)
        gain = self._gain().clamp(min=0.01)  # The weights are normalised, so none may be negative.
        if isinstance(self.slots, layers.PoolLayer):
            h = self.slots(rows, blocks['center'], blocks['slots'], gain)
            return self.act(self._normalize(self._drop(h, self.conv_dropout, rows)))

        center = self.center(rows, blocks['center'])
        parts = [self.act(center)]
        if self.slots is not None:
            parts.append(self.slots(rows, blocks['slots'], center, gain, self.act))
        drop = partial(self._drop, p=self.conv_dropout / 3, grids=rows)
        parts += [self.act(layer(blocks[name], drop)) for name, layer in self.means.items()]
        parts += self._embed_typed(rows, blocks, center, gain)

        h = self.lin1(self._drop(torch.cat(parts, dim=1), self.conv_dropout, rows))
        if self.shortcut is not None:
            h = h + self.shortcut(blocks)
        h = self._normalize(h)
        for residual in self.residuals:
            h = residual(h, self.act, partial(self._drop, p=self.dropout, grids=rows))
        return self.act(h)

    def _embed_typed(
        self, rows: layers.GridFeatures, blocks: dict[str, Block], center: Tensor, gain: Tensor
    ) -> list[Tensor]:
        """Returns the outputs of the layers in `typed`, in parts of shape `[n, channels]`."""
        drop = partial(self._drop, p=self.conv_dropout, grids=rows)
        others = {name: c for name, c in self.channels.items() if name not in PLAIN}
        names = [name for name, block in others.items() if _is_input(block)]
        pooled, columns = [], []
        for name, layer in zip(names, self.typed, strict=True):
            if isinstance(layer, BlockLayer):
                columns.append(layer(blocks[name]))
            elif isinstance(layer, layers.CardLayer):
                pooled.append(layer(blocks[name], center, gain, self.act))
            else:
                pooled.append(self.act(layer(blocks[name], drop)))
        if not pooled:
            return columns
        h = torch.stack(pooled, dim=1)
        rate = min(BLOCK_DROPOUT * self.conv_dropout, 0.5)
        keep = self._drop(torch.ones_like(h[..., :1]), rate, rows)
        return [(h * keep).flatten(1), *columns]

    def _read(self, grids: Any) -> tuple[layers.GridFeatures, dict[str, Block]]:
        """Returns the features and the checked blocks, both under noise in training."""
        noise = Noise(0.0, self.node_dropout, self.feature_dropout, self.label_dropout)
        is_noisy = self.training and any(noise)
        if isinstance(grids, Grids):
            blocks = unpack(grids.blocks, self.channels)
            if torch.is_autocast_enabled('cpu'):  # The CPU's autocast cannot concatenate float16.
                blocks = {name: block.apply(Tensor.float) for name, block in blocks.items()}
            self._check_blocks(blocks)
            grids = replace(grids, blocks=blocks)
        else:
            rows, blocks = self._read_dense(grids)
            if not is_noisy:
                return rows, blocks
            # Noise works on `Grids`, so each row of the dense grids becomes a row of an `x`.
            at = torch.arange(len(rows) * rows.size(1), device=rows.device).view(rows.shape[:2])
            x = as_features(rows.flatten(0, 1))
            grids = Grids(x, at[:, 0], at[:, 1:].int(), blocks=blocks, is_compact=True)
        if is_noisy:
            grids = noise(grids, self.k)
        return replace(grids, blocks={}), grids.blocks

    def _read_dense(self, grid: Tensor | dict[str, Tensor]) -> tuple[Tensor, dict[str, Block]]:
        """Splits dense grids into their features, `[n, rows, f]`, and their blocks."""
        if isinstance(grid, Tensor):
            rows = 1 if self.slots is None else 1 + self.k
            width = self._layout.width + POOLS
            if grid.shape[1:] != (rows, width):
                raise ValueError(
                    f'Expected grids of shape [n, {rows}, {width}] (got {list(grid.shape)}). {CURE}'
                )
            features, blocks = self._layout.read_grid(grid)
            return features, unpack(blocks, self.channels)
        if self.slots is not None or set(grid) != set(self.channels):
            raise TypeError(f'Expected grids with the blocks {list(self.channels)}. {CURE}')
        blocks = {name: Block.of(grid[name], block) for name, block in self.channels.items()}
        # In a dict, the centre has only its features, so its one column is zero.
        zeros = grid['center'].new_zeros(grid['center'].size(0), 1, 1)
        blocks['center'] = Block(zeros, weights=zeros + 1)
        self._check_blocks(blocks)
        return grid['center'], blocks

    def _check_blocks(self, blocks: dict[str, Block]) -> None:
        for name, block in self.channels.items():
            given = blocks[name].channels() if name in blocks else None
            shape = None if given is None else (given.rows, given.width)
            if shape != (block.rows, block.width):
                raise ValueError(
                    f"Expected grids with a block '{name}' of {block.rows} rows and {block.width} "
                    f'channels (got {shape}). {CURE}'
                )

    def _grids_of_graph(self, x: Matrix, edge_index: Matrix, edge_weight: Matrix) -> Grids:
        raise TypeError(
            "A 'GridNet' takes no 'edge_index'. Call it as 'model(encoder(data))', or as "
            "'clf.model(clf.transform(data))'"
        )


def _is_input(block: Channels) -> bool:
    """Whether the block feeds the hidden layers."""
    return block.kind != LOGITS and block.kind not in output_layers()
