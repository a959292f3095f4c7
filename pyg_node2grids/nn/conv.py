"""The first layer, a convolution over slots: its plain form, and the choice of a faster one.

A tap is one offset of the convolution's kernel, and a position is one place of its output. So `k`
slots under `taps` taps give `k - taps + 1` positions.
"""

import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import GELU, Module, Parameter, Tanh, UninitializedParameter
from torch.nn.modules.lazy import LazyModuleMixin

from .. import compiled, devices
from ..encoding import Grids
from ..encoding.grids import project_taps
from ..features import cost, weighted_sums
from .noise import dropout

GELU_MODULE, TANH_MODULE = GELU(), Tanh()
READOUT_FACTOR = 4  # The compiled readout pays from this many times `compiled.MIN_ELEMENTS` on.
KERNEL = 'The Triton convolution'  # This names the fast path in warnings.


@dataclass
class Readout:
    """The steps after the convolution: the activation, dropout, and a gain for each position."""

    act: Module
    dropout: float
    gain: Tensor  # [1 or n, groups, positions]. Unless it pools, there is one group.
    pool: bool  # Whether each group is summed over the positions, to [n, groups, channels].

    @property
    def is_linear_pool(self) -> bool:
        """Whether the readout is only a weighted sum over the positions."""
        return self.pool and self.dropout == 0 and isinstance(self.act, torch.nn.Identity)

    def acts_as(self, known: Module) -> bool:
        """Returns whether a kernel for `known` may replace `act`, whose hooks it would skip."""
        act = self.act
        if act._forward_hooks or act._forward_pre_hooks or act._backward_hooks:
            return False
        return type(act) is type(known) and act.extra_repr() == known.extra_repr()

    def __call__(self, h: Tensor, generator: torch.Generator | None = None) -> Tensor:
        h = dropout(self.act(h), self.dropout, generator)
        gain = self.gain.to(h.dtype)
        return gain.expand(h.size(0), -1, -1).bmm(h) if self.pool else h * gain.transpose(1, 2)


class CardTerm(NamedTuple):
    """The cards' term in the convolution: a few channels at each position, and their weights."""

    values: Tensor  # [n, positions, e]
    weight: Tensor  # [channels, e]


Terms = Sequence[CardTerm]


def convolve(grid: Tensor, weight: Tensor, bias: Tensor | None, cards: Terms = ()) -> Tensor:
    """Applies `Conv1d` with channels last, from `[n, k, f]` to `[n, positions, channels]`.

    `bias` has shape `[channels]`, or `[n, channels]` if each grid has its own.
    """
    grid = grid.to(weight.dtype)
    shared_bias = bias if bias is not None and bias.dim() == 1 else None
    if weight.size(2) == 1:
        h = F.linear(grid, weight.squeeze(2), shared_bias)
    else:  # Seen as [n, f, 1, k], a grid is already in the channels-last layout.
        image = grid.unsqueeze(1).permute(0, 3, 1, 2)
        h = F.conv2d(image, weight.unsqueeze(2), shared_bias).squeeze(2).transpose(1, 2)
    return add_terms(h, bias if shared_bias is None else None, cards)


def add_terms(h: Tensor, bias: Tensor | None, cards: Terms) -> Tensor:
    """Adds the linear map of each of `cards`, and the bias, to `h`, which it may overwrite."""
    in_place = not torch.is_grad_enabled()  # Autograd would copy a view.
    if cards:
        rows = h.flatten(0, 1)
        for i, (values, weight) in enumerate(cards):
            values = values.flatten(0, 1).to(rows.dtype)
            add = Tensor.addmm_ if in_place or i > 0 else Tensor.addmm
            rows = add(rows, values, weight.t().to(rows.dtype))
        h = rows.view(h.shape)
    if bias is None:
        return h
    bias = bias.unsqueeze(-2).to(h.dtype)
    return h.add_(bias) if in_place else h + bias


def try_readout(z: Tensor, bias: Tensor, readout: Readout) -> Tensor | None:
    """Returns `readout(z + bias[:, None])` from a compiled loop, or `None` if none applies.

    `z` has shape `[n, k, channels]`.
    """
    if readout.dropout > 0 or not readout.acts_as(GELU_MODULE if readout.pool else TANH_MODULE):
        return None
    loops = compiled.load(z.numel() // READOUT_FACTOR, z, bias, readout.gain)
    if loops is None:
        return None
    gain = readout.gain.expand(len(z), -1, -1)
    return _CompiledReadout.apply(z, bias.expand(len(z), -1), gain, readout.pool, loops)


class _CompiledReadout(torch.autograd.Function):
    """The compiled form of `_plain_readout`, which stores no activations for its gradient."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, bias: Tensor, gain: Tensor, pool: bool, loops: Any) -> Tensor:
        ctx.save_for_backward(z, bias, gain)
        ctx.arguments = pool, loops
        # NumPy asks the system for huge pages, which spares a large result most page faults.
        out = np.zeros((len(z), gain.size(1) if pool else z.size(1), z.size(2)), np.float32)
        loops.read_out(*compiled.arrays(z, bias, gain), pool or None, out)
        return torch.from_numpy(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        z, bias, gain = ctx.saved_tensors
        pool, loops = ctx.arguments
        if torch.is_grad_enabled():  # The gradient will be differentiated, which a loop cannot be.
            vjp = torch.func.vjp(partial(_plain_readout, pool), z, bias, gain)[1]
            return *vjp(grad), None, None
        grads = np.empty(z.shape, 'f'), np.zeros(bias.shape, 'f'), np.empty(gain.shape, 'f')
        loops.read_out_gradients(compiled.arrays(z, bias, gain, grad), pool or None, grads)
        return *map(torch.from_numpy, grads), None, None


def _plain_readout(pool: bool, z: Tensor, bias: Tensor, gain: Tensor) -> Tensor:
    """Returns the pools of GELU, as in `GridNet`, or else each position's tanh times its gain."""
    return Readout(GELU_MODULE if pool else TANH_MODULE, 0.0, gain, pool)(z + bias[:, None])


class GridConv(torch.nn.Module):
    """A `Conv1d` with channels last, from `[n, k, f]` to `[n, positions, channels]`."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = kernel_size
        if in_channels > 0:
            self.weight: Tensor = Parameter(torch.empty(out_channels, in_channels, kernel_size))
        else:
            self.weight = UninitializedParameter()
        self.bias = Parameter(torch.empty(out_channels))
        self.reset_parameters()

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Draws the weight by Glorot's uniform rule, and zeroes the bias."""
        if not isinstance(self.weight, UninitializedParameter):
            bound = math.sqrt(6 / (self.weight[0].numel() + self.out_channels))
            torch.nn.init.uniform_(self.weight, -bound, bound, generator)
        torch.nn.init.zeros_(self.bias)

    def forward(
        self,
        grid: Tensor | Grids,
        readout: Readout | None = None,
        shift: Tensor | None = None,
        cards: Terms = (),
    ) -> Tensor:
        """Returns the convolution, followed by any `readout`, which may run in the same kernel.

        `shift`, of shape `[n, channels]`, is added to the bias of each grid.
        """
        self._check_width(grid.shape[2])
        bias = self.bias if shift is None else self.bias + shift
        if isinstance(grid, Grids):
            return gather_conv(grid, self.weight, bias, readout, cards)
        h = convolve(grid, self.weight, bias, cards)
        return h if readout is None else readout(h)

    def of_centers(self, grids: Tensor | Grids) -> Tensor:
        """Returns the convolution of the centres alone, `[n, channels]`. It must have one tap.

        Dense grids have their centres in row 0.
        """
        if isinstance(grids, Tensor):
            return self(grids[:, :1]).squeeze(1)
        if devices.is_gpu(grids.x.device):  # Sparse rows would have no fixed shape.
            return self(grids.only_center()).squeeze(1)
        self._check_width(grids.x.width)
        shared = grids.projections
        if shared is not None and cost.keeps_centers(grids.x, shared.num_grids, len(self.weight)):
            return shared.of(grids.x, self.weight).index_select(0, grids.centers) + self.bias
        return grids.x.project_rows(grids.centers, self.weight.squeeze(2)) + self.bias

    def _check_width(self, width: int) -> None:
        if width != self.weight.size(1):
            raise ValueError(
                f'The input has {width} features, but the net was built for '
                f"{self.weight.size(1)}. If a dataset's 'pre_transform' has changed, pass "
                "'force_reload=True'"
            )

    def read_out(
        self, grid: Tensor | Grids, readout: Readout, shift: Tensor | None = None, cards: Terms = ()
    ) -> Tensor:
        """Returns `readout` of the convolution, fused unless hooks must see the convolution."""
        if self._forward_hooks or self._backward_hooks:
            generator = grid.generator if isinstance(grid, Grids) else None
            return readout(self(grid, shift=shift, cards=cards), generator)
        return self(grid, readout=readout, shift=shift, cards=cards)

    def extra_repr(self) -> str:
        return f'{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}'


class LazyGridConv(LazyModuleMixin, GridConv):
    """A `GridConv` that takes its number of features from its first input."""

    cls_to_become = GridConv

    @torch.inference_mode(False)  # A weight from inference mode could never be trained.
    def initialize_parameters(self, grid: Tensor | Grids, *args: Any, **kwargs: Any) -> None:
        if isinstance(self.weight, UninitializedParameter):
            self.in_channels = grid.shape[2]
            self.weight.materialize((self.out_channels, self.in_channels, self.kernel_size))
            self.reset_parameters()
        self.in_channels = self.weight.size(1)  # A state dict may have set the weight.


def gather_conv(
    grids: Grids, weight: Tensor, bias: Tensor, readout: Readout | None = None, cards: Terms = ()
) -> Tensor:
    """Returns `readout(convolve(grids.dense(), weight, bias, cards))` by the cheapest way.

    That is the Triton kernel where it applies. Otherwise the rows of `x` are pooled first,
    projected first, or gathered first.
    """
    if (kernel := _kernel_for(grids, weight)) is not None:
        grids = grids if grids.x.stored is not None else grids.compact(once=False)
        if (out := kernel.try_gather_conv(grids, weight, bias, readout, cards)) is not None:
            return out

    taps = weight.size(2)
    grids, projected = _project_if_it_pays(grids, weight)
    if readout is not None and readout.is_linear_pool and not cards and taps == 1:
        return _pool_first(grids, projected, weight, bias, readout.gain)
    if projected is not None:
        z = _gather(grids, projected, taps)
    elif grids.x.stored is None and grids.fusion is None and grids.keep is None and taps == 1:
        # Each slot is one plain row, which `x` can project as it makes it.
        z = grids.x.project_rows(grids.rows_read()[:, 1:].flatten(), weight.squeeze(2))
        z = z.unflatten(0, grids.slots.shape) * (grids.slots >= 0)[..., None]
    else:
        z = convolve(grids.dense(), weight, None)
    z = add_terms(z, None, cards).to(weight.dtype)
    if readout is not None and (out := try_readout(z, bias, readout)) is not None:
        return out
    h = add_terms(z, bias, ())
    return h if readout is None else readout(h, grids.generator)


def _kernel_for(grids: Grids, weight: Tensor) -> ModuleType | None:
    """Returns the module of the Triton form, or `None` if it cannot run on this input."""
    x = grids.x
    name = f'{__package__}._triton'
    if not devices.runs_kernels(x.device) or x.is_sparse or len(grids) == 0:
        return None
    if torch.double in (x.dtype, weight.dtype) or torch._C._are_functorch_transforms_active():
        return None
    if not devices.works(KERNEL, x.device, lambda: importlib.import_module(name)):
        return None
    return importlib.import_module(name)


def _project_if_it_pays(grids: Grids, weight: Tensor) -> tuple[Grids, Tensor | None]:
    """Returns the grids, perhaps compacted, and their `x` times each tap, or `None` for that.

    The convolution is linear, so each row of `x` needs to meet each tap only once. The projection
    has shape `[rows, taps * channels]`.
    """
    k = grids.shape[1]
    outputs = len(weight) * weight.size(2)
    shared = grids.projections
    if shared is not None and cost.keeps_projection(grids.x, shared.num_grids * k, outputs):
        return grids, shared.of(grids.x, weight)
    reads = len(grids) * k
    if not grids.is_compact and cost.finds_repeats(grids.x, reads, outputs):
        grids = grids.compact(once=True)
    if not cost.projects_first(grids.x, reads, outputs):
        return grids, None
    return grids, project_taps(grids.x, weight)


def _pool_first(
    grids: Grids, projected: Tensor | None, weight: Tensor, bias: Tensor, gain: Tensor
) -> Tensor:
    """Returns the pools, `[n, groups, channels]`, of a readout that has no activation.

    Each pool is then one weighted sum of rows, so no position is computed on its own.
    """
    if projected is None and grids.x.stored is None:
        grids = grids.compact(once=False)
    index, factor = grids.terms()
    factor = (gain[..., None] * factor[:, None]).flatten(2)  # [n, groups, k * terms]
    index = index.flatten(1)[:, None].expand_as(factor)
    if projected is None:
        pooled = weighted_sums(grids.x.dense(), index, factor)
        h = F.linear(pooled.to(weight.dtype), weight.squeeze(2))
    else:
        h = weighted_sums(projected, index, factor)
    return (h + gain.sum(2, keepdim=True) * bias.unsqueeze(-2)).to(weight.dtype)


def _gather(grids: Grids, projected: Tensor, taps: int) -> Tensor:
    """Returns the convolution without its bias, as weighted sums of the `projected` rows."""
    index, weight = grids.terms()
    if taps > 1:
        # A position sums `taps * terms` neighbouring entries of the flattened row.
        n, k, terms = index.shape
        shape = (n, k - taps + 1, taps * terms)
        starts = torch.arange(shape[1], device=index.device)
        within = torch.arange(shape[2], device=index.device)
        columns = (starts[:, None] * terms + within).view(-1).expand(n, -1)
        tap = (within // terms).repeat(shape[1])
        index = tap.add(index.flatten(1).gather(1, columns), alpha=taps).view(shape)
        weight = weight.flatten(1).gather(1, columns).view(shape)
    return weighted_sums(projected.view(-1, projected.size(1) // taps), index, weight)
