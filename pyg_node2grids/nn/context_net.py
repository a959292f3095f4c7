"""The nets of the estimators' default: they read the centre apart from its slots."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Identity, LayerNorm, Linear, ModuleList, Parameter

from ..features import Context, Layout, as_features
from ..grid import GridBatch, described_grids
from ..ops import Finish, Notes, dropout
from ..selection import Slots
from .conv import GridConv
from .net import Node2GridsNet, generator_of


class UnfusedNet(Node2GridsNet):
    """Takes dense grids of shape `[n, 1 + k, layout.width + 2]`, whose first row is the centre."""

    def __init__(self, layout: Layout, hidden_channels: int, out_channels: int, **kwargs: Any):
        super().__init__(
            layout.features,
            hidden_channels,
            out_channels,
            kernel_size=1,
            share_slots=True,
            **kwargs,
        )
        self.layout = layout

    def _read(
        self, x: Any, edge_index: Any, edge_weight: Any
    ) -> tuple[Tensor | GridBatch, Context]:
        """The plain rows, and their context with the noise and the attention in its shares."""
        grids = self._grids(x, edge_index, edge_weight)
        if isinstance(grids, Tensor):
            grids, context = Context.read(grids, self.layout)
            factor = self._gain()
        else:
            assert grids.context is not None
            context, factor = grids.context, self._gain()
            factor = factor if grids.keep is None else factor * grids.keep
            grids = replace(grids, context=None, keep=None, fusion=None)
        return grids, replace(context, shares=context.shares * factor[..., None])

    def _gain(self) -> Tensor:
        # The shares are normalised, so no factor may turn negative.
        return torch.nn.functional.pad(super()._gain().clamp(min=0.01), (1, 0), value=1.0)

    def _check_grids(self, grids: Tensor | GridBatch) -> None:
        shape, expected = list(grids.shape), [1 + self.k, self.layout.width + 2]
        if isinstance(grids, GridBatch) and (context := grids.context) is not None:
            shape[1:] = (
                1 + shape[1],
                shape[2] + context.notes.size(2) + 2 * context.means.size(2) + 2,
            )
        if shape[1:] != expected:
            raise ValueError(
                f'Expected grids of shape [n, {expected[0]}, {expected[1]}] (got {shape}). '
                "This net takes those of 'clf.transform', which scales 'x' and adds the context"
            )

    def _select(self, x: Any, edge_index: Any, edge_weight: Any) -> GridBatch:
        x = as_features(x)
        if x.width != self.layout.width:
            raise ValueError(
                f"'x' has {x.width} columns, but this net takes the {self.layout.width} of "
                "'clf.transform', which scales 'x' and adds the context"
            )
        slots = self._slots(x, edge_index, edge_weight)
        nodes = torch.arange(x.num_rows, device=x.device)
        return described_grids(x.dense(), self.layout, nodes, slots.ids, slots.shares())


class ContextNet(UnfusedNet):
    r"""Joins the centre, its slots pooled by hop, the labels around it and its summaries.

    .. math::
        \mathbf{c} = \mathbf{W}_c \, \mathbf{x}_v, \qquad
        \mathbf{h}_j = \sigma(\mathbf{W} \, \mathbf{x}_{\text{slot } j} +
        \mathbf{L} \, \mathbf{y}_{\text{slot } j} + \boldsymbol{\theta} \odot \mathbf{c})

    Args:
        layout: The widths of the features and of the context.
        depth: The number of residual blocks after the first dense layer.
        **kwargs: Those of :class:`Node2GridsNet`. :obj:`theta` is where the learned one starts.
    """

    shift: Tensor
    scale: Tensor

    def __init__(
        self, layout: Layout, hidden_channels: int, out_channels: int, depth: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(layout, hidden_channels, out_channels, **kwargs)
        width, hidden = self.conv.out_channels, self.hidden_channels
        self.center = GridConv(layout.features, width, 1)
        self.center_degree = Parameter(torch.empty(width))
        self.notes = Parameter(torch.empty(width, layout.notes))
        self.mix = Parameter(torch.empty(width))
        self.labels = Linear(4 * layout.labels - 2, width) if layout.labels else None
        self.summaries = Linear(2 * layout.summaries, width) if layout.summaries else None
        self.lin1 = Linear((3 + bool(layout.labels) + bool(layout.summaries)) * width, hidden)
        self.norm = self.norm or LayerNorm(hidden)
        self.blocks: Any = ModuleList(
            ModuleList([LayerNorm(hidden), Linear(hidden, hidden), Linear(hidden, hidden)])
            for _ in range(depth)
        )
        self.register_buffer('shift', torch.zeros(2, layout.means))
        self.register_buffer('scale', torch.ones(2, layout.means))
        self.reset_parameters()

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        super().reset_parameters(generator)
        if not hasattr(self, 'scale'):  # The base class is still being built.
            return
        self.center.reset_parameters(generator)
        torch.nn.init.normal_(self.center_degree, 0, 0.1, generator)
        torch.nn.init.normal_(self.notes, 0, 0.1, generator)
        torch.nn.init.constant_(self.mix, self.theta)
        for module in self.modules():
            if isinstance(module, Linear):
                torch.nn.init.kaiming_uniform_(module.weight, 5**0.5, generator=generator)
                torch.nn.init.zeros_(module.bias)
            elif isinstance(module, LayerNorm):
                module.reset_parameters()

    @torch.no_grad()
    def adapt(self, means: Tensor, bias: Tensor) -> None:
        """Starts from what the training nodes show: their `means`, and the logits of the prior."""
        self.lin2.bias.copy_(bias)
        if means.numel() == 0:  # Neither labels nor summaries.
            return
        labels = self.layout.labels
        spread, mean = torch.std_mean(means.float(), 0, correction=0)
        self.shift.copy_(mean)[:, :labels] = 0  # Zero stands for a graph that gives no labels.
        size = torch.empty_like(spread)
        size[:, :labels] = (spread.square() + mean.square())[:, :labels].sqrt().clamp(min=0.02)
        size[:, :labels] *= (4 * labels) ** 0.5
        if self.layout.summaries:  # The components keep their proportions.
            parts = spread[:, labels + 1 :]
            size[:, labels:] = parts.norm(dim=1, keepdim=True).clamp(min=1e-3)
            size[:, labels] = spread[:, labels].clamp(min=0.1) * self.layout.summaries**0.5
        self.scale.copy_(1 / size)

    def embed(self, x: Any, edge_index: Any = None, edge_weight: Any = None) -> Tensor:
        rows, context = self._read(x, edge_index, edge_weight)
        generator, noise = generator_of(x), float(self.training)
        notes, labels = context.notes.to(self.notes.dtype), self.layout.labels
        center: Tensor | GridBatch
        slots: Tensor | GridBatch
        if isinstance(rows, Tensor):
            center, slots = rows[:, :1], rows[:, 1:]
        else:
            center = replace(rows, slots=Slots(rows.centers[:, None].int()), is_compact=False)
            slots = rows
        own = self.center(center)[:, 0] + notes[:, 0, -1:] * self.center_degree

        shares = context.shares[:, 1:].transpose(1, 2)
        finish = Finish(
            self.act, 0.0, shares / shares.sum(2, keepdim=True).clamp(min=1e-9), pool=True
        )
        hops = self._convolve(slots, finish, self.mix * own, Notes(notes[:, 1:], self.notes))
        parts = [self.act(own), hops.flatten(1)]

        means = ((context.means - self.shift) * self.scale).to(self.notes.dtype)
        if self.labels is not None:  # A share says more, the more labels it is of.
            weighted = means[..., : labels - 1] * context.means[..., labels - 1 : labels] / 2
            known = torch.cat([means[..., :labels], weighted.to(means.dtype)], dim=2)
            parts.append(self.act(self.labels(known.flatten(1))))
        if self.summaries is not None:
            rate = self.conv_dropout * noise / 3
            summaries = dropout(means[..., labels:].flatten(1), rate, generator)
            parts.append(self.act(self.summaries(summaries)))

        h = dropout(torch.cat(parts, dim=1), self.conv_dropout * noise, generator)
        h = self._normalize(self.lin1(h))
        for norm, lin1, lin2 in self.blocks:
            h = h + lin2(dropout(self.act(lin1(norm(h))), self.dropout * noise, generator))
        return self.act(h)


class MeanNet(UnfusedNet):
    r"""One projection of the weighted mean of centre and slots. It has little to overfit with.

    Args:
        layout: The widths of the features and of the context, which it does not read.
        **kwargs: Those of :class:`Node2GridsNet`. :obj:`theta` is the share that the centre has
            beside its own weight, and :obj:`conv_channels` is :obj:`hidden_channels`.
    """

    def __init__(self, layout: Layout, hidden_channels: int, out_channels: int, **kwargs: Any):
        kwargs['conv_channels'] = hidden_channels
        super().__init__(layout, hidden_channels, out_channels, **kwargs)
        self.lin1 = Identity()  # type: ignore[assignment]
        self.identity = Identity()

    def embed(self, x: Any, edge_index: Any = None, edge_weight: Any = None) -> Tensor:
        rows, context = self._read(x, edge_index, edge_weight)
        rows = rows.with_center() if isinstance(rows, GridBatch) else rows
        shares = context.shares.sum(2)
        shares = shares * ((1 - self.theta) / shares.sum(1, keepdim=True).clamp(min=1e-9))
        shares = torch.cat([shares[:, :1] + self.theta, shares[:, 1:]], dim=1)
        h = self._convolve(rows, Finish(self.identity, 0.0, shares[:, None], pool=True))[:, 0]
        h = dropout(h, self.conv_dropout * self.training, generator_of(x))
        return self.act(self._normalize(h))
