"""The first layer straight from a table: one function before its plain, CPU and Triton forms."""

import importlib
from collections.abc import Sequence
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import devices
from ..data.features import cost, weighted_sums
from ..encoding.batch import GridBatch, project_taps
from ._cpu import try_readout
from .plain import Cards, Readout, add_terms, convolve

KERNEL = 'The Triton convolution'


def gather_conv(
    grids: GridBatch,
    weight: Tensor,
    bias: Tensor,
    readout: Readout | None = None,
    cards: Sequence[Cards] = (),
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
