"""The first layer straight from a table: one function before its plain, CPU and Triton forms."""

import importlib
from types import ModuleType

import torch
from torch import Tensor

from .. import devices
from ..features import cost, weighted_sums
from ..grid import GridBatch
from .plain import Finish, Notes, add_terms, convolve

KERNEL = 'The Triton convolution'


def gather_conv(
    grids: GridBatch,
    weight: Tensor,
    bias: Tensor,
    finish: Finish | None = None,
    notes: Notes | None = None,
) -> Tensor:
    """`finish(convolve(grids.dense(), weight, bias, notes))`, by the cheapest way."""
    if (kernel := _kernel_for(grids, weight)) is not None:
        grids = grids if grids.x.stored is not None else grids.compact(distinct=False)
        if (out := kernel.try_gather_conv(grids, weight, bias, finish, notes)) is not None:
            return out

    grids, projected = _project_if_it_pays(grids, weight)
    if projected is None:
        h = convolve(grids.dense(), weight, bias, notes)
    else:
        h = add_terms(_gather(grids, projected, weight.size(2)), bias, notes).to(weight.dtype)
    return h if finish is None else finish(h, grids.generator)


def _kernel_for(grids: GridBatch, weight: Tensor) -> ModuleType | None:
    """The Triton form, unless it has no way or no gradient for this input."""
    x, name = grids.x, f'{__package__}._triton'
    if not devices.is_gpu(x.device) or x.is_sparse or len(grids) == 0:
        return None
    if torch.double in (x.dtype, weight.dtype) or torch._C._are_functorch_transforms_active():
        return None
    if not devices.works(KERNEL, x.device, lambda: importlib.import_module(name)):
        return None
    return importlib.import_module(name)


def _project_if_it_pays(grids: GridBatch, weight: Tensor) -> tuple[GridBatch, Tensor | None]:
    """The convolution is linear, so each row of `x` needs to meet each tap only once."""
    k, outputs, sweep = grids.shape[1], len(weight) * weight.size(2), grids.sweep

    def project() -> Tensor:  # [rows, taps * channels]
        out = grids.x.project(weight.permute(2, 0, 1).flatten(0, 1))
        return out.to(torch.promote_types(out.dtype, torch.float32))

    if sweep is not None and cost.keeps_projection(grids.x, sweep.num_grids * k, outputs):
        if id(weight) not in sweep.projections:
            sweep.projections[id(weight)] = project()
        return grids, sweep.projections[id(weight)]
    reads = len(grids) * k
    if not grids.is_compact and cost.finds_repeats(grids.x, reads, outputs):
        grids = grids.compact(distinct=True)
    return grids, project() if cost.projects_first(grids.x, reads, outputs) else None


def _gather(grids: GridBatch, projected: Tensor, taps: int) -> Tensor:
    index, weight = grids.terms()
    if taps > 1:
        # A position sums `taps * terms` neighbouring entries of the flattened row.
        n, k, terms = index.shape
        shape, within = (
            (n, k - taps + 1, taps * terms),
            torch.arange(taps * terms, device=index.device),
        )
        columns = (
            torch.arange(0, shape[1] * terms, terms, device=index.device)[:, None] + within
        ).view(-1)
        tap = (within // terms).repeat(shape[1])
        index = tap.add(index.flatten(1).gather(1, columns.expand(n, -1)), alpha=taps).view(shape)
        weight = weight.flatten(1).gather(1, columns.expand(n, -1)).view(shape)
    return weighted_sums(projected.view(-1, projected.size(1) // taps), index, weight)
