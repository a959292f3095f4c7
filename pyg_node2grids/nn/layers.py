"""The layers of `GridNet`: a small one for each kind of block, and the residual block."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Identity, LayerNorm, Linear, Module, Parameter
from torch_geometric.nn.inits import reset

from ..encoding import Block, Channels, Grids
from .conv import CardTerm, GridConv, Readout

GridFeatures = Tensor | Grids  # The features of centres and slots. A tensor is `[n, 1 + k, f]`.
Drop = Callable[[Tensor], Tensor]  # A `Drop` is dropout at the net's rate, with its generator.

# Standardised values are clipped here, since later times can bring values that training never saw.
LIMIT = 4.0


class Standardize(Module):
    """Applies the `shift` and the `scale` of `channels` to values of shape `[n, rows, width]`.

    If the channels have a `relevance`, the result is also clipped and multiplied by it.
    """

    shift: Tensor
    scale: Tensor
    relevance: Tensor

    def __init__(self, channels: Channels) -> None:
        super().__init__()
        self.channels = channels
        self.register_buffer('shift', torch.empty(channels.rows, channels.width))
        self.register_buffer('scale', torch.empty(channels.rows, channels.width))
        if channels.relevance:
            self.register_buffer('relevance', torch.empty(channels.rows, channels.width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.shift.zero_()
        self.scale.fill_(1)
        for name, buffer in self.named_buffers():
            if values := getattr(self.channels, name):
                buffer.copy_(buffer.new_tensor(values).view(-1, self.channels.width))

    def forward(self, values: Tensor) -> Tensor:
        values = ((values - self.shift) * self.scale).to(self.scale.dtype)
        if not self.channels.relevance:
            return values
        return values.clamp(-LIMIT, LIMIT) * self.relevance


class CenterLayer(Module):
    """A linear map of the centre's features and columns, to `[n, out_channels]`."""

    def __init__(self, channels: Channels, out_channels: int) -> None:
        super().__init__()
        self.conv = GridConv(channels.features, out_channels, 1)
        self.standardize = Standardize(channels) if channels.scale else Identity()
        self.columns = Parameter(torch.empty(out_channels, channels.width))

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        self.conv.reset_parameters(generator)
        reset(self.standardize)
        torch.nn.init.normal_(self.columns, 0, 0.1, generator)

    def forward(self, rows: GridFeatures, block: Block) -> Tensor:
        columns = self.standardize(block.values).squeeze(1).to(self.columns.dtype)
        return self.conv.of_centers(rows) + F.linear(columns, self.columns)


class SlotLayer(Module):
    """Maps each slot's features and card, adds some of the centre, activates, and pools.

    Args:
        theta: How much of the centre is added at first. It is learned for each channel.
    """

    def __init__(self, channels: Channels, out_channels: int, theta: float) -> None:
        super().__init__()
        self.theta = theta
        self.conv = GridConv(channels.features, out_channels, 1)
        self.standardize = Standardize(channels) if channels.scale else Identity()
        self.cards = Parameter(torch.empty(out_channels, channels.width))
        self.mix = Parameter(torch.empty(out_channels))

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        self.conv.reset_parameters(generator)
        reset(self.standardize)
        torch.nn.init.normal_(self.cards, 0, 0.1, generator)
        torch.nn.init.constant_(self.mix, self.theta)

    def forward(
        self, rows: GridFeatures, block: Block, center: Tensor, gain: Tensor, act: Module
    ) -> Tensor:
        """Returns the pools side by side, of shape `[n, pools * out_channels]`.

        `center` has shape `[n, out_channels]`, and `gain` has shape `[k]`.
        """
        assert block.weights is not None
        weights = block.weights.transpose(1, 2) * gain
        weights = weights / weights.sum(2, keepdim=True).clamp(min=1e-9)
        slots = rows[:, 1:] if isinstance(rows, Tensor) else rows
        readout = Readout(act, 0.0, weights, pool=True)
        return self.conv.read_out(slots, readout, self.mix * center, self._cards(block)).flatten(1)

    def _cards(self, block: Block) -> list[CardTerm]:
        """Returns the standardised columns and labels of the cards, each with its weights.

        The labels can be many and have no shift, so their weights are scaled in their place.
        """
        assert block.columns is not None
        columns = block.columns
        num_labels = self.cards.size(1) - columns.size(2)
        label_weight, column_weight = self.cards.split([num_labels, columns.size(2)], dim=1)
        if isinstance(self.standardize, Standardize):
            shift, scale = self.standardize.shift, self.standardize.scale
            columns = (columns - shift[:, num_labels:]) * scale[:, num_labels:]
            label_weight = label_weight * scale[0, :num_labels]
        cards = [CardTerm(columns, column_weight)]
        if block.labels is not None:
            cards.append(CardTerm(block.labels, label_weight))
        return cards


class PoolLayer(Module):
    """A linear map of the weighted mean of the features of the centre and the slots.

    Args:
        theta: The share that the centre has beside its own weight.
    """

    def __init__(self, channels: Channels, out_channels: int, theta: float) -> None:
        super().__init__()
        self.theta = theta
        self.conv = GridConv(channels.features, out_channels, 1)
        self.identity = Identity()

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        self.conv.reset_parameters(generator)

    def forward(self, rows: GridFeatures, center: Block, slots: Block, gain: Tensor) -> Tensor:
        """Returns the map of the mean, of shape `[n, out_channels]`. `gain` has shape `[k]`."""
        assert center.weights is not None and slots.weights is not None
        if self.theta == 1:  # The slots have no share, so they need not be read.
            return self.conv.of_centers(rows)
        center_weight = center.weights.sum(2)
        slot_weights = slots.weights.sum(2) * gain
        total = center_weight + slot_weights.sum(1, keepdim=True)
        factor = (1 - self.theta) / total.clamp(min=1e-9)
        weights = torch.cat([center_weight * factor + self.theta, slot_weights * factor], dim=1)
        if isinstance(rows, Grids):
            rows = rows.with_center()
        readout = Readout(self.identity, 0.0, weights[:, None], pool=True)
        return self.conv.read_out(rows, readout).squeeze(1)


class MeansLayer(Module):
    """A linear map of a block of means, to `[n, out_channels]`."""

    def __init__(self, channels: Channels, out_channels: int) -> None:
        super().__init__()
        self.has_labels = channels.kind == 'labels'
        width = 2 * channels.width - 1 if self.has_labels else channels.width
        self.standardize = Standardize(channels)
        self.lin = Linear(channels.rows * width, out_channels)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        self.standardize.reset_parameters()
        reset_linear(self.lin, generator)

    def forward(self, block: Block, drop: Drop) -> Tensor:
        unscaled = block.values
        values = self.standardize(unscaled)
        if not self.has_labels:
            return self.lin(drop(values.flatten(1)))
        # A class's share is better evidence when it comes from more labels.
        shares = values[..., :-1]
        log_count = unscaled[..., -1:].to(values.dtype)
        return self.lin(torch.cat([values, shares * log_count / 2], dim=2).flatten(1))


class CardLayer(Module):
    """Maps the card in each slot of one relation, adds some of the centre, activates, and pools."""

    def __init__(self, channels: Channels, out_channels: int, theta: float) -> None:
        super().__init__()
        self.theta = theta
        self.standardize = Standardize(channels)
        self.lin = Linear(channels.width, out_channels)
        self.mix = Parameter(torch.empty(out_channels))

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        self.standardize.reset_parameters()
        reset_linear(self.lin, generator)
        torch.nn.init.constant_(self.mix, self.theta)

    def forward(self, block: Block, center: Tensor, gain: Tensor, act: Module) -> Tensor:
        """Returns the weighted mean over the slots, in the shape of `center`.

        `center` has shape `[n, out_channels]`, and `gain` has shape `[k]`.
        """
        assert block.weights is not None
        weights = block.weights * gain[: block.rows, None]
        h = act(self.lin(self.standardize(block.values)) + (self.mix * center)[:, None])
        return (h * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


class ShortcutLayer(Module):
    """A linear map of the `shortcuts` of all blocks, to `[n, out_channels]`."""

    places: Tensor

    def __init__(self, channels: dict[str, Channels], out_channels: int) -> None:
        super().__init__()
        self.counts = {name: len(c.shortcuts) for name, c in channels.items() if c.shortcuts}
        shortcuts = [(c, at, factor) for c in channels.values() for at, factor in c.shortcuts]
        self._places = [at for _, at, _ in shortcuts]
        width = len(shortcuts)
        self.register_buffer('places', torch.empty(width, dtype=torch.long))
        shift = tuple(block.shift[at] for block, at, _ in shortcuts)
        scale = tuple(block.scale[at] for block, at, _ in shortcuts)
        relevance = tuple(factor for _, _, factor in shortcuts)
        joined = Channels('means', 1, columns=width, shift=shift, scale=scale, relevance=relevance)
        self.standardize = Standardize(joined)
        self.lin = Linear(width, out_channels)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        self.places.copy_(self.places.new_tensor(self._places))
        self.standardize.reset_parameters()
        reset_linear(self.lin, generator)

    def forward(self, blocks: dict[str, Block]) -> Tensor:
        places = self.places.split(list(self.counts.values()))
        values = (blocks[name].values.flatten(1) for name in self.counts)
        parts = [block.index_select(1, at) for block, at in zip(values, places, strict=True)]
        return self.lin(self.standardize(torch.cat(parts, dim=1)))


class Residual(Module):
    """A residual block, which adds a two-layer MLP of its normalised input to that input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = LayerNorm(channels)
        self.lin1 = Linear(channels, channels)
        self.lin2 = Linear(channels, channels)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        self.norm.reset_parameters()
        reset_linear(self.lin1, generator)
        reset_linear(self.lin2, generator)

    def forward(self, h: Tensor, act: Module, drop: Drop) -> Tensor:
        return h + self.lin2(drop(act(self.lin1(self.norm(h)))))


def reset_linear(lin: Linear, generator: torch.Generator | None) -> None:
    """Draws the weight of `lin` as torch does, but from `generator`, and zeroes its bias."""
    torch.nn.init.kaiming_uniform_(lin.weight, 5**0.5, generator=generator)
    torch.nn.init.zeros_(lin.bias)
