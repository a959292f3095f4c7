"""The processes that train together. One process alone is a group too."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

T = TypeVar('T')


def current_rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


class Group:
    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.device = device
        enabled = enabled and dist.is_available()
        if enabled and not dist.is_initialized() and _under_torchrun():
            if device.type == 'cuda':
                torch.cuda.set_device(device)
            dist.init_process_group('nccl' if device.type == 'cuda' else 'gloo')
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        enabled = enabled and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if enabled else (0, 1)

    def shard(self, rows: Tensor) -> Tensor:
        """This process's share. Shares may be uneven or empty, and never overlap."""
        return rows[self.rank :: self.size]

    def sum(self, values: Tensor) -> list[float]:
        if self.size > 1:
            dist.all_reduce(values)
        return values.tolist()

    def from_first(self, function: Callable[[], T]) -> T:
        """Runs `function` on rank 0, and gives every rank its result or its error."""
        if self.size == 1:
            return function()
        box = [_attempt(function) if self.rank == 0 else None]
        dist.broadcast_object_list(box, src=0)
        result, error = box[0]  # type: ignore[misc]
        if error is not None:
            raise error
        return result

    def on_all(self, function: Callable[[], T]) -> T:
        """Runs `function` on every rank. If it fails on one, it fails on all."""
        if self.size == 1:
            return function()
        result, error = _attempt(function)
        errors: list[Any] = [None] * self.size
        dist.all_gather_object(errors, None if error is None else repr(error))
        if error is not None:
            raise error
        for rank, text in enumerate(errors):
            if text is not None:
                raise RuntimeError(f'Rank {rank} failed, so training stopped: {text}')
        return result

    def check_same_data(self, fingerprint: int) -> None:
        fingerprints: list[Any] = [None] * self.size
        dist.all_gather_object(fingerprints, fingerprint)
        if len(set(fingerprints)) > 1:
            raise ValueError(
                'The ranks were given different data or settings. Every rank needs the whole '
                'graph, and a random split needs the same seed on all'
            )

    def wrap(self, model: Module) -> Module:
        return model if self.size == 1 else DistributedDataParallel(model)

    def accumulate(self, wrapped: Module, more_follows: bool) -> AbstractContextManager[Any]:
        """Holds back the exchange of gradients until the last part of a batch."""
        is_parallel = isinstance(wrapped, DistributedDataParallel)
        return wrapped.no_sync() if is_parallel and more_follows else nullcontext()  # type: ignore[operator]

    def share_buffers(self, model: Module) -> None:
        for buffer in model.buffers() if self.size > 1 else ():
            dist.broadcast(buffer, src=0)

    @contextmanager
    def naming_failures(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            # gloo reports a lost peer as a plain `RuntimeError` from its own source files.
            if self.size > 1 and (isinstance(error, dist.DistError) or 'gloo' in str(error)):
                raise RuntimeError(
                    f'Rank {self.rank} lost contact with another rank, which has probably failed: '
                    'see its output. Checkpoints are whole, and a new run resumes from them'
                ) from error
            raise


def _under_torchrun() -> bool:
    return 'RANK' in os.environ and int(os.environ.get('WORLD_SIZE', '1')) > 1


def _attempt(function: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return function(), None
    except Exception as error:
        return None, error
