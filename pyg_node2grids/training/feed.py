"""Scaled grids on the training device, wherever the features live."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from .. import devices
from ..features import Features, Streamed, as_features, cost
from ..grid import Fusion, GridBatch, Sweep
from ..memory import free_memory
from ..nn import Node2GridsNet
from .encoder import NodeSet

T = TypeVar('T')

PREFETCH = 2
# The size of one pass through the net: it suits a CPU's cache, or bounds a GPU's memory.
CPU_PASS_ELEMENTS, GPU_PASS_ELEMENTS = 2**21, 2**27
MIN_PASS_GRIDS = 256


class Feed:
    """Turns positions in a set of nodes into grids.

    The nodes, slots and labels are on the device. If `x` could not be placed there, a thread
    reads the rows of the next passes, which then reach `grids` as `copied`.
    """

    def __init__(
        self,
        nodes: NodeSet,
        x: Features | Streamed,
        fusion: Fusion,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.x, self.device, self.dtype = x, device, dtype
        self.y = None if nodes.y is None else nodes.y.to(device)
        self.source = x.x if isinstance(x, Streamed) else x
        self.home = self.source.device  # Where batches are drawn.

        def all_grids(at: torch.device) -> GridBatch:
            slots = nodes.slots.apply(lambda t: t.to(at))
            return GridBatch(self.source, nodes.nodes.to(at), slots, fusion.weights(dtype, at))

        self._surroundings = nodes.surroundings and nodes.surroundings.to(device)
        self._all = all_grids(device)
        self._at_home = all_grids(self.home) if isinstance(x, Streamed) else self._all

    def __len__(self) -> int:
        return len(self._all)

    def grids(self, rows: Tensor, copied: Tensor | None = None) -> GridBatch:
        grids = self._all.map_grids(lambda t: t.index_select(0, rows))
        if self._surroundings is not None:
            grids = replace(grids, context=self._surroundings.context(rows, grids.slots))
        if isinstance(self.x, Streamed):
            return grids.over(self.x.receive(as_features(copied)))
        return grids

    def arguments(self, passes: Iterable[Tensor]) -> Iterator[tuple[Tensor, ...]]:
        """Maps the positions of each pass, on `home`, to the arguments of `grids`."""
        if not isinstance(x := self.x, Streamed):
            yield from ((rows,) for rows in passes)
            return

        def read(rows: Tensor) -> tuple[Tensor, ...]:
            grids = self._at_home.map_grids(lambda t: t[rows.maximum(~rows)])  # `~row` pads.
            return rows, x.send(grids.rows_read().view(-1))

        for tensors in prefetch(map(read, passes)):
            yield tuple(devices.move(t, self.device) for t in tensors)

    def pass_size(self, channels: int, copies_rows: bool = True) -> int:
        """The most grids in one pass through a net whose first layer has `channels`."""
        x, elements, width = self.source, CPU_PASS_ELEMENTS, channels
        if devices.is_gpu(self.device):
            elements = min(GPU_PASS_ELEMENTS, free_memory(self.device) // 64)
            if isinstance(self.x, Streamed):
                width = max(channels, 4 * x.width)
            elif not x.is_sparse:  # Noise, or the plain form, may yet copy the rows.
                width = max(channels, x.width // 4)
        elif copies_rows and (isinstance(self.x, Streamed) or (x.is_large and not x.is_sparse)):
            width = max(channels, x.width)
        return max(elements // (self._all.shape[1] * width), MIN_PASS_GRIDS)


@torch.no_grad()
def infer(
    model: Node2GridsNet, feed: Feed, rows: Tensor, method: Callable[..., Tensor] | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields float32 logits, or what `method` gives, a pass at a time with its positions."""
    model.eval()
    conv, sweep = model.conv, Sweep(len(rows))
    outputs = conv.out_channels * conv.kernel_size
    copies_rows = not cost.keeps_projection(feed.source, len(rows) * model.k, outputs)
    passes = rows.to(feed.home).split(feed.pass_size(conv.out_channels, copies_rows))
    for arguments in feed.arguments(passes if len(rows) else ()):
        grids = feed.grids(*arguments).narrow(model.k)
        with devices.autocast(feed.device, feed.dtype):
            logits = (method or model)(grids if grids.is_compact else replace(grids, sweep=sweep))
        yield logits.float(), arguments[0]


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
