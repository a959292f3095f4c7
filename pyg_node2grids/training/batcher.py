"""Batches of grids on the device that works on them, wherever the features live."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from .. import devices
from ..devices import free_memory
from ..encoding.batch import GridBatch, Projections
from ..encoding.grids import NodeGrids
from ..encoding.placement import ScaledFeatures, Streamed, place
from ..features import Features, as_features, cost
from ..nn import Net

T = TypeVar('T')

PREFETCH = 2
# The size of one pass through the net: it suits a CPU's cache, or bounds a GPU's memory.
CPU_PASS_ELEMENTS = 2**21
GPU_PASS_ELEMENTS = 2**27
MIN_PASS_GRIDS = 256


class Batcher:
    """Turns positions in `grids` into a `GridBatch` on `device`.

    All but `x` is moved there at once, and `x` too if it fits. If it does not, a thread reads the
    rows of the next passes, which then reach `batch` as `copied`.

    Args:
        dtype: The type of `x` on the device.
        num_grids: About how many grids will be read in all.
        like: A batcher whose `x` is shared, if it has the same.
    """

    def __init__(
        self,
        grids: NodeGrids,
        device: torch.device,
        dtype: torch.dtype,
        num_grids: int,
        like: 'Batcher | None' = None,
    ) -> None:
        assert isinstance(grids.x, ScaledFeatures)
        self.device = device
        self.dtype = dtype
        self._unplaced: Features = grids.x
        self.x: Features | Streamed
        if like is not None and like._unplaced is grids.x:
            self.x = like.x
        else:
            self.x = place(grids.x, device, dtype, num_grids * (grids.slots.size(1) + 1))
        self.source = self.x.x if isinstance(self.x, Streamed) else self.x
        self.home = self.source.device  # Where positions are drawn, and rows of `x` read.
        self._grids = replace(grids, x=self.source).to(device)
        self._rows = NodeGrids(self.source, grids.nodes, grids.slots).to(self.home)

    def __len__(self) -> int:
        return len(self._grids)

    def batch(self, rows: Tensor, copied: Tensor | None = None) -> GridBatch:
        grids = self._grids.batch(rows)
        if isinstance(self.x, Streamed):
            return grids.over(self.x.receive(as_features(copied)))
        return grids

    def arguments(self, passes: Iterable[Tensor]) -> Iterator[tuple[Tensor, ...]]:
        """Maps the positions of each pass, on `home`, to the arguments of `batch`."""
        x = self.x
        if not isinstance(x, Streamed):
            yield from ((rows,) for rows in passes)
            return

        def read(rows: Tensor) -> tuple[Tensor, ...]:
            grids = self._rows.batch(rows.maximum(~rows))  # `~row` pads.
            return rows, x.send(grids.rows_read().view(-1))

        for tensors in prefetch(map(read, passes)):
            yield tuple(devices.move(t, self.device) for t in tensors)

    def pass_size(self, channels: int, copies_rows: bool = True) -> int:
        """The most grids in one pass through a net whose first layer has `channels`."""
        x = self.source
        is_streamed = isinstance(self.x, Streamed)
        elements, width = CPU_PASS_ELEMENTS, channels
        if devices.is_gpu(self.device):
            elements = min(GPU_PASS_ELEMENTS, free_memory(self.device) // 64)
            if is_streamed:
                width = max(channels, 4 * x.width)
            elif not x.is_sparse:  # Noise, or the plain form, may yet copy the rows.
                width = max(channels, x.width // 4)
        elif copies_rows and (is_streamed or (x.is_large and not x.is_sparse)):
            width = max(channels, x.width)
        num_slots = sum(each.slots.size(1) for each in self._grids.cards.values())
        num_slots = max(num_slots, self._grids.slots.size(1), 1)
        return max(elements // (num_slots * width), MIN_PASS_GRIDS)


def prefetch(items: Iterator[T]) -> Iterator[T]:
    """Yields `items`, while a thread makes the next ones."""
    with ThreadPoolExecutor(1) as pool:
        pending: deque[Future[T | None]] = deque()
        while True:
            while len(pending) <= PREFETCH:
                pending.append(pool.submit(lambda: next(items, None)))
            if (item := pending.popleft().result()) is None:
                return
            yield item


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
