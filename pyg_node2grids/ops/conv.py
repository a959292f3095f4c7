"""The first layer straight from a table: one function before its plain, CPU and Triton forms."""

import importlib
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import devices
from ..data.features import cost, weighted_sums
from ..encoding.batch import GridBatch
from .plain import Cards, Readout, add_terms, convolve

KERNEL = 'The Triton convolution'


def gather_conv(
    grids: GridBatch,
    weight: Tensor,
    bias: Tensor,
    readout: Readout | None = None,
    cards: Cards | None = None,
) -> Tensor:
    """`readout(convolve(grids.dense(), weight, bias, cards))`, by the cheapest way."""
    if (kernel := _kernel_for(grids, weight)) is not None:
        grids = grids if grids.x.stored is not None else grids.compact(distinct=False)
        if (out := kernel.try_gather_conv(grids, weight, bias, readout, cards)) is not None:
            return out

    grids, projected = _project_if_it_pays(grids, weight)
    if readout is not None and cards is None and readout.is_linear_pool and weight.size(2) == 1:
        return _pool_first(grids, projected, weight, bias, readout.gain)
    if projected is None:
        h = convolve(grids.dense(), weight, bias, cards)
    else:
        h = add_terms(_gather(grids, projected, weight.size(2)), bias, cards).to(weight.dtype)
    return h if readout is None else readout(h, grids.generator)


def _kernel_for(grids: GridBatch, weight: Tensor) -> ModuleType | None:
    """The Triton form, unless it has no way or no gradient for this input."""
    x = grids.x
    name = f'{__package__}._triton'
    if not devices.is_gpu(x.device) or x.is_sparse or len(grids) == 0:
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

    def project() -> Tensor:  # [rows, taps * channels]
        out = grids.x.project(weight.permute(2, 0, 1).flatten(0, 1))
        return out.to(torch.promote_types(out.dtype, torch.float32))

    if kept is not None and cost.keeps_projection(grids.x, kept.num_grids * k, outputs):
        if id(weight) not in kept.by_weight:
            kept.by_weight[id(weight)] = project()
        return grids, kept.by_weight[id(weight)]
    reads = len(grids) * k
    if not grids.is_compact and cost.finds_repeats(grids.x, reads, outputs):
        grids = grids.compact(distinct=True)
    return grids, project() if cost.projects_first(grids.x, reads, outputs) else None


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
            weighted_sums(grids.x.dense(), index, factor).to(weight.dtype), weight[:, :, 0]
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
