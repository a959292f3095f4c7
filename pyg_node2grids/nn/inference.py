"""Runs a net over many grids, a pass at a time."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from .. import devices
from ..data.features import cost
from ..encoding.batch import Projections
from ..encoding.batcher import Batcher
from .base import Net


@torch.no_grad()
def infer(model: Net, batcher: Batcher, rows: Tensor, embeds: bool = False) -> Tensor:
    """The float32 logits, or the embeddings, of the grids at the positions `rows`."""
    width = model.hidden_channels if embeds else model.out_channels
    out = torch.empty(len(rows), width, dtype=torch.float, device=batcher.device)
    if any(module.training for module in model.modules()):  # Looking is faster than setting.
        model.eval()
    start = 0
    for part in _passes(model, batcher, rows, embeds):
        out[start : start + len(part)] = part
        start += len(part)
    return out


def _passes(model: Net, batcher: Batcher, rows: Tensor, embeds: bool) -> Iterator[Tensor]:
    if len(rows) == 0:
        return
    conv = model.conv
    projections = Projections(len(rows))
    outputs = conv.out_channels * conv.kernel_size
    copies_rows = not cost.keeps_projection(batcher.source, len(rows) * model.k, outputs)
    passes = rows.to(batcher.home).split(batcher.pass_size(conv.out_channels, copies_rows))
    for arguments in batcher.arguments(passes):
        grids = batcher.batch(*arguments).narrow(model.k)
        if not grids.is_compact:
            grids = replace(grids, projections=projections)
        with devices.autocast(batcher.device, batcher.dtype):
            out = model.embed(grids) if embeds else model(grids)
        yield out
