"""Scaled grids on the training device, wherever the features live."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from ..checks import free_memory
from ..features import LARGE_BYTES, DenseFeatures, Features, SparseFeatures
from ..grid import LazyGrid, fill_weight
from .scaling import Scaler
from .settings import Settings

T = TypeVar('T')

MAX_SPARSE_DENSITY = 0.05  # Above this, a dense product is faster on a CPU.
PREFETCH = 2
# The size of one pass through the net: it suits a CPU's cache, or bounds a GPU's memory.
PASS_ELEMENTS = {'cpu': 2**21, 'cuda': 2**24}


class Feed:
    """Turns rows of a table into grids.

    A small `x` is scaled once. A large or memory-mapped one is left as it is, and its rows are
    scaled as they are read; if it does not fit on the GPU, a thread reads them ahead of use.
    """

    def __init__(
        self,
        x: Features,
        scaler: Scaler,
        settings: Settings,
        device: torch.device,
        num_grids: int,
    ) -> None:
        self.settings, self.device = settings, device
        self.scaler: Scaler | None = scaler.to(device)
        few_reads = num_grids * (settings.k + 1) * 8 < x.num_rows  # As in serving.

        to_gpu = device.type == 'cuda' and x.device != device
        if to_gpu and not few_reads and 2 * x.num_bytes < free_memory(device):
            x = x.apply(lambda t: t.detach().to(device))
        stays_sparse = isinstance(x, SparseFeatures) and scaler.shift is None
        is_small = not x.is_large and (stays_sparse or 4 * x.num_rows * x.width <= LARGE_BYTES)
        if x.device == device and is_small and not few_reads:
            x, self.scaler = self.scaler(_sparse_if_it_pays(x, scaler)), None
        self.x = x

        width = max(settings.conv_channels, 0 if self.scaler is None else x.width)
        self.pass_size = max(PASS_ELEMENTS[device.type] // (settings.k * width), 256)

    def __call__(self, batches: Iterable[tuple[Tensor, Tensor, T]]) -> Iterator[tuple[LazyGrid, T]]:
        """Maps `(nodes, neighbors, extra)` to `(grids, extra)`."""
        read = ((self._read(nodes, neighbors), extra) for nodes, neighbors, extra in batches)
        for grid, extra in read if self.x.device == self.device else prefetch(read):
            if self.x.device != self.device:
                grid = grid.apply(lambda t: t.to(self.device, non_blocking=t.is_cpu))
            if self.scaler is not None:
                grid = replace(grid, x=self.scaler(grid.x, inplace=True))
            yield grid, extra

    @torch.no_grad()
    def _read(self, nodes: Tensor, neighbors: Tensor) -> LazyGrid:
        theta = self.settings.theta
        grid = LazyGrid.from_table(
            self.x, nodes, neighbors, theta, fill_weight(self.settings.fill, theta)
        )
        if self.scaler is not None:
            grid = grid.compact(distinct=False)
        if self.x.device.type == 'cpu' and self.device.type == 'cuda':
            grid = grid.apply(Tensor.pin_memory)
        return grid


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


def _sparse_if_it_pays(x: Features, scaler: Scaler) -> Features:
    if not isinstance(x, DenseFeatures) or x.device.type != 'cpu' or scaler.shift is not None:
        return x
    dense = x.dense().detach()
    if dense.count_nonzero() >= MAX_SPARSE_DENSITY * dense.numel():
        return x
    return SparseFeatures.from_tensor(dense)
