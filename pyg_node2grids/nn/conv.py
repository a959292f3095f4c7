"""The convolution over slots: on dense grids, or straight from a table by the cheapest form."""

import importlib
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter, UninitializedParameter
from torch.nn.modules.lazy import LazyModuleMixin

from .. import devices
from ..encoding.batch import GridBatch, project_taps
from ..features import cost, weighted_sums
from .readout import CardTerm, Readout, add_terms, convolve, try_readout

KERNEL = 'The Triton convolution'


class GridConv(torch.nn.Module):
    """`Conv1d` with channels last: `[n, k, f]` to `[n, k - kernel_size + 1, channels]`."""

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
        if not isinstance(self.weight, UninitializedParameter):
            bound = math.sqrt(6 / (self.weight[0].numel() + self.out_channels))
            torch.nn.init.uniform_(self.weight, -bound, bound, generator)
        torch.nn.init.zeros_(self.bias)

    def forward(
        self,
        grid: Tensor | GridBatch,
        readout: Readout | None = None,
        shift: Tensor | None = None,
        cards: Sequence[CardTerm] = (),
    ) -> Tensor:
        """With `readout`, what follows may run in the same kernel. `shift` is `[n, channels]`."""
        self._check_width(grid.shape[2])
        bias = self.bias if shift is None else self.bias + shift
        if isinstance(grid, GridBatch):
            return gather_conv(grid, self.weight, bias, readout, cards)
        h = convolve(grid, self.weight, bias, cards)
        return h if readout is None else readout(h)

    def of_centers(self, grids: Tensor | GridBatch) -> Tensor:
        """`[n, channels]`, of the centres alone. A tensor has them in row 0."""
        if isinstance(grids, Tensor):
            return self(grids[:, :1]).squeeze(1)
        if devices.is_gpu(grids.x.device):  # Sparse rows would have no fixed shape.
            return self(grids.only_center()).squeeze(1)
        self._check_width(grids.x.width)
        return project_centers(grids, self.weight) + self.bias

    def _check_width(self, width: int) -> None:
        if width != self.weight.size(1):
            raise ValueError(
                f'The input has {width} features, but the net was built for '
                f"{self.weight.size(1)}. If a dataset's 'pre_transform' has changed, pass "
                "'force_reload=True'"
            )

    def read_out(
        self,
        grid: Tensor | GridBatch,
        readout: Readout,
        shift: Tensor | None = None,
        cards: Sequence[CardTerm] = (),
    ) -> Tensor:
        """The convolution and then `readout`, in one kernel unless hooks must see it alone."""
        if self._forward_hooks or self._backward_hooks:
            generator = grid.generator if isinstance(grid, GridBatch) else None
            return readout(self(grid, shift=shift, cards=cards), generator)
        return self(grid, readout=readout, shift=shift, cards=cards)

    def extra_repr(self) -> str:
        return f'{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}'


class LazyGridConv(LazyModuleMixin, GridConv):
    """Becomes a `GridConv` on its first input."""

    cls_to_become = GridConv

    @torch.inference_mode(False)  # Or the weight could never be trained.
    def initialize_parameters(self, grid: Tensor | GridBatch, *args: Any, **kwargs: Any) -> None:
        if isinstance(self.weight, UninitializedParameter):
            self.in_channels = grid.shape[2]
            self.weight.materialize((self.out_channels, self.in_channels, self.kernel_size))
            self.reset_parameters()
        self.in_channels = self.weight.size(1)  # A state dict may have set the weight.


def gather_conv(
    grids: GridBatch,
    weight: Tensor,
    bias: Tensor,
    readout: Readout | None = None,
    cards: Sequence[CardTerm] = (),
) -> Tensor:
    """`readout(convolve(grids.dense(), weight, bias, cards))`, by the cheapest way."""
    if (kernel := _kernel_for(grids, weight)) is not None:
        grids = grids if grids.x.stored is not None else grids.compact(distinct=False)
        if (out := kernel.try_gather_conv(grids, weight, bias, readout, cards)) is not None:
            return out

    is_linear_pool = readout is not None and not cards and readout.is_linear_pool
    grids, projected = _project_if_it_pays(grids, weight)
    if readout is not None and is_linear_pool and weight.size(2) == 1:
        return _pool_first(grids, projected, weight, bias, readout.gain)
    if projected is not None:
        z = _gather(grids, projected, weight.size(2))
    elif grids.x.stored is None and _has_plain_rows(grids) and weight.size(2) == 1:
        z = grids.x.project_rows(grids.rows_read()[:, 1:].flatten(), weight.squeeze(2))
        z = z.unflatten(0, grids.slots.shape) * (grids.slots >= 0)[..., None]
    else:
        z = convolve(grids.dense(), weight, None)
    z = add_terms(z, None, cards).to(weight.dtype)
    if readout is not None and (out := try_readout(z, bias, readout)) is not None:
        return out
    h = add_terms(z, bias, ())
    return h if readout is None else readout(h, grids.generator)


def project_centers(grids: GridBatch, weight: Tensor) -> Tensor:
    """`[n, channels]`: the centres' rows of `x` times a `weight` of one tap, on the CPU."""
    kept = grids.projections
    if kept is not None and cost.keeps_centers(grids.x, kept.num_grids, len(weight)):
        return kept.of(grids.x, weight).index_select(0, grids.centers)
    return grids.x.project_rows(grids.centers, weight.squeeze(2))


def _has_plain_rows(grids: GridBatch) -> bool:
    return grids.fusion is None and grids.keep is None


def _kernel_for(grids: GridBatch, weight: Tensor) -> ModuleType | None:
    """The Triton form, unless it has no way or no gradient for this input."""
    x = grids.x
    name = f'{__package__}._triton'
    if not devices.runs_kernels(x.device) or x.is_sparse or len(grids) == 0:
        return None
    if torch.double in (x.dtype, weight.dtype) or torch._C._are_functorch_transforms_active():
        return None
    if not devices.works(KERNEL, x.device, lambda: importlib.import_module(name)):
        return None
    return importlib.import_module(name)


def _project_if_it_pays(grids: GridBatch, weight: Tensor) -> tuple[GridBatch, Tensor | None]:
    """The convolution is linear, so each row of `x` needs to meet each tap only once."""
    k = grids.shape[1]
    outputs = len(weight) * weight.size(2)
    kept = grids.projections
    if kept is not None and cost.keeps_projection(grids.x, kept.num_grids * k, outputs):
        return grids, kept.of(grids.x, weight)
    reads = len(grids) * k
    if not grids.is_compact and cost.finds_repeats(grids.x, reads, outputs):
        grids = grids.compact(distinct=True)
    if not cost.projects_first(grids.x, reads, outputs):
        return grids, None
    return grids, project_taps(grids.x, weight)


def _pool_first(
    grids: GridBatch, projected: Tensor | None, weight: Tensor, bias: Tensor, gain: Tensor
) -> Tensor:
    """Without an activation, the pooled rows are one weighted sum."""
    if projected is None and grids.x.stored is None:
        grids = grids.compact(distinct=False)
    index, factor = grids.terms()
    factor = (gain[..., None] * factor[:, None]).flatten(2)  # [n, groups, k * terms]
    index = index.flatten(1)[:, None].expand_as(factor)
    if projected is None:
        h = F.linear(
            weighted_sums(grids.x.dense(), index, factor).to(weight.dtype), weight.squeeze(2)
        )
    else:
        h = weighted_sums(projected, index, factor)
    return (h + gain.sum(2, keepdim=True) * bias.unsqueeze(-2)).to(weight.dtype)


def _gather(grids: GridBatch, projected: Tensor, taps: int) -> Tensor:
    index, weight = grids.terms()
    if taps > 1:
        # A position sums `taps * terms` neighbouring entries of the flattened row.
        n, k, terms = index.shape
        shape = (n, k - taps + 1, taps * terms)
        device = index.device
        starts = torch.arange(shape[1], device=device)
        within = torch.arange(shape[2], device=device)
        columns = (starts[:, None] * terms + within).view(-1)
        tap = (within // terms).repeat(shape[1])
        index = tap.add(index.flatten(1).gather(1, columns.expand(n, -1)), alpha=taps).view(shape)
        weight = weight.flatten(1).gather(1, columns.expand(n, -1)).view(shape)
    return weighted_sums(projected.view(-1, projected.size(1) // taps), index, weight)
