"""Batches of grids on the device that works on them, wherever the features live."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import devices
from ..devices import free_memory
from ..encoding import Block, Grids
from ..encoding.grids import Projections
from ..features import DenseFeatures, Features, ScaledFeatures, Scaler, as_features, cost, matrix
from ..features.matrix import LARGE_BYTES
from ..nn import Net

T = TypeVar('T')

PREFETCH = 2  # A thread reads this many passes ahead.
ALIGNMENT = 16  # For a GPU, rows of `x` are padded to a multiple of this many columns.
# The size of one pass through the net: it suits a CPU's cache, or bounds a GPU's memory.
CPU_PASS_ELEMENTS = 2**21
GPU_PASS_ELEMENTS = 2**27
MIN_PASS_GRIDS = 256


class Batcher:
    """Turns positions in `grids` into a `Grids` on `device`.

    All but `x` is moved there at once, and `x` too if it fits. If it does not, a thread reads the
    rows of the next passes, which then reach `batch` as `copied`.

    Args:
        dtype: The type of `x` on the device.
        num_grids: About how many grids will be read in all.
        like: Another batcher, whose placed `x` is shared if its grids have the same `x`.
    """

    def __init__(
        self,
        grids: Grids,
        device: torch.device,
        dtype: torch.dtype,
        num_grids: int,
        like: 'Batcher | None' = None,
    ) -> None:
        assert isinstance(grids.x, ScaledFeatures)
        self.device = device
        self.dtype = dtype
        self._unplaced: Features = grids.x
        self._scaler = grids.x.scaler.to(device)
        if like is not None and like._unplaced is grids.x:
            self.x: Features = like.x
        else:
            self.x = place(grids.x, device, dtype, num_grids * (grids.slots.size(1) + 1))
        self.is_streamed = self.x is grids.x.x
        self.home = self.x.device  # Positions are drawn, and rows of `x` read, on this device.
        self._grids = replace(grids, x=self.x).moved(device)
        self._rows = Grids(self.x, grids.centers, grids.slots).moved(self.home)

    def __len__(self) -> int:
        return len(self._grids)

    def batch(self, rows: Tensor, copied: Tensor | None = None) -> Grids:
        """Returns the grids at the positions `rows`, over the `copied` rows of a streamed `x`."""
        grids = self._grids.batch(rows)
        if copied is None:
            return grids
        scaled = self._scaler(as_features(copied), self.dtype).dense()
        padded = F.pad(scaled, (0, -self.x.width % ALIGNMENT))
        return grids.over(DenseFeatures(padded, self.x.width))

    def arguments(self, passes: Iterable[Tensor]) -> Iterator[tuple[Tensor, ...]]:
        """Maps the positions of each pass, on `home`, to the arguments of `batch`."""
        if not self.is_streamed:
            yield from ((rows,) for rows in passes)
            return

        def read(rows: Tensor) -> tuple[Tensor, ...]:
            # A pass is padded with `~row`, which reads the grid `row`.
            ids = self._rows.batch(rows.maximum(~rows)).rows_read().view(-1)
            copied = self.x.take(ids).dense().detach()
            if copied.is_cpu and self.device.type == 'cuda':
                copied = copied.pin_memory()
            return rows, copied

        for tensors in prefetch(map(read, passes)):
            yield tuple(devices.move(t, self.device) for t in tensors)

    def pass_size(self, channels: int, copies_rows: bool = True) -> int:
        """Returns the most grids in one pass through a net whose first layer has `channels`.

        `copies_rows` says whether the pass will copy the rows of `x` that it reads.
        """
        x = self.x
        elements = CPU_PASS_ELEMENTS
        width = channels
        if devices.is_gpu(self.device):
            elements = min(GPU_PASS_ELEMENTS, free_memory(self.device) // 64)
            if self.is_streamed:
                width = max(channels, 4 * x.width)
            elif not x.is_sparse:  # Noise, or the plain form, may yet copy the rows.
                width = max(channels, x.width // 4)
        elif copies_rows and (self.is_streamed or (x.is_large and not x.is_sparse)):
            width = max(channels, x.width)
        card_blocks = [b for b in self._grids.blocks.values() if not isinstance(b, Block)]
        num_cards = sum(block.slots.size(1) for block in card_blocks)
        num_slots = max(num_cards, self._grids.slots.size(1), 1)
        return max(elements // (num_slots * width), MIN_PASS_GRIDS)


def place(scaled: ScaledFeatures, device: torch.device, dtype: torch.dtype, reads: int) -> Features:
    """Scales `x` once and keeps it on `device`, if that fits and pays for `reads` rows.

    An `x` that must stay on another device is returned unscaled.
    """
    x, scaler = scaled.x, scaled.scaler
    if not cost.reads_few(x.num_rows, reads):
        stays_sparse = x.is_sparse and scaler.shift is None
        if devices.is_gpu(device) and not (stays_sparse and cost.stays_sparse_on_gpu(x)):
            width = x.width + -x.width % ALIGNMENT
            if 2 * x.num_rows * width * dtype.itemsize < free_memory(device):
                return _padded(x, scaler.to(device), device, dtype, width)
        elif stays_sparse:
            if 4 * x.num_bytes < free_memory(device):
                return scaler.to(device)(x.apply(lambda t: t.to(device)), dtype)
        elif not x.is_large and 4 * x.num_rows * x.width <= LARGE_BYTES:
            return scaler.to(device)(x.apply(lambda t: t.to(device)), dtype)
    return ScaledFeatures(x, scaler, dtype) if x.device == device else x


def _padded(
    x: Features, scaler: Scaler, device: torch.device, dtype: torch.dtype, width: int
) -> Features:
    """Returns the scaled `x` as a dense matrix on `device`, with its rows padded to `width`."""
    stored = torch.zeros(x.num_rows, width, dtype=dtype, device=device)
    for rows, part in x.split(max(matrix.CHUNK_ELEMENTS[device.type] // width, 1)):
        stored[rows, : x.width] = scaler(part.apply(lambda t: t.to(device))).dense()
    return DenseFeatures(stored, x.width)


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


@devices.retrying
@torch.no_grad()
def infer(model: Net, batcher: Batcher, rows: Tensor, embeds: bool = False) -> Tensor:
    """Returns the float32 logits, or the embeddings, of the grids at the positions `rows`."""
    width = model.hidden_channels if embeds else model.out_channels
    out = torch.empty(len(rows), width, dtype=torch.float, device=batcher.device)
    if any(module.training for module in model.modules()):  # Looking is faster than setting.
        model.eval()
    if len(rows) == 0:
        return out

    conv = model.conv
    projections = Projections(len(rows))
    outputs = conv.out_channels * conv.kernel_size
    copies_rows = not cost.keeps_projection(batcher.x, len(rows) * model.k, outputs)
    size = batcher.pass_size(conv.out_channels, copies_rows)
    passes = batcher.arguments(rows.to(batcher.home).split(size))
    for arguments, part in zip(passes, out.split(size), strict=True):
        grids = batcher.batch(*arguments).narrow(model.k)
        if not grids.is_compact:
            grids = replace(grids, projections=projections)
        with devices.autocast(batcher.device, batcher.dtype):
            part.copy_(model.embed(grids) if embeds else model(grids))
    return out
