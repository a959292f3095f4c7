"""The processes that train together. One process alone is a group too."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

T = TypeVar('T')


def current_rank() -> int:
    """Returns this process's rank, which is 0 outside a process group."""
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


class Group:
    """The ranks of distributed training. Under `torchrun`, it starts their process group.

    If it is not `enabled`, or there is no process group, this process is rank 0 of 1.
    """

    def __init__(self, device: torch.device, enabled: bool) -> None:
        enabled = enabled and dist.is_available()
        if enabled and device.type == 'cuda' and (dist.is_initialized() or _under_torchrun()):
            torch.cuda.set_device(device)  # NCCL sends Python objects through the current one.
        if enabled and not dist.is_initialized() and _under_torchrun():
            dist.init_process_group(backend_for(device))
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        enabled = enabled and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if enabled else (0, 1)

    def shard(self, rows: Tensor) -> Tensor:
        """Returns this rank's share of `rows`. Shares may be uneven or empty, and never overlap."""
        return rows[self.rank :: self.size]

    def sum_(self, values: Tensor) -> Tensor:
        """Sums `values` over all ranks in place, and returns them."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def map(self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """Returns `function` of each of `items`, of which each rank computes only its share."""
        share = self.on_all(lambda: [function(item) for item in items[self.rank :: self.size]])
        if self.size == 1:
            return share
        shares: list[Any] = [None] * self.size
        dist.all_gather_object(shares, share)
        return [shares[i % self.size][i // self.size] for i in range(len(items))]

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

    def check_same(self, fingerprint: str) -> None:
        """Raises an error unless all ranks have the same `fingerprint` of their input."""
        fingerprints: list[Any] = [None] * self.size
        dist.all_gather_object(fingerprints, fingerprint)
        if len(set(fingerprints)) > 1:
            raise ValueError(
                'The ranks were given different data or settings. Every rank needs the whole '
                'graph, and a random split needs the same seed on all'
            )

    def share_buffers(self, model: Module) -> None:
        """Gives every rank the buffers that `model` has on rank 0."""
        if self.size > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, src=0)

    @contextmanager
    def naming_failures(self) -> Iterator[None]:
        """Rewords the errors of NCCL and gloo, so that they name their cause and its cure."""
        try:
            yield
        except RuntimeError as error:
            if 'Duplicate GPU' in str(error):
                raise RuntimeError(
                    "Two ranks share a GPU, which NCCL cannot do. Leave out 'device', or start "
                    "the process group yourself with the 'gloo' back end"
                ) from error
            # gloo reports a lost peer as a plain `RuntimeError` from its own source files.
            if self.size > 1 and (isinstance(error, dist.DistError) or 'gloo' in str(error)):
                raise RuntimeError(
                    f'Rank {self.rank} lost contact with another rank, which has probably failed: '
                    'see its output. Checkpoints are whole, and a new run resumes from them'
                ) from error
            raise


def backend_for(device: torch.device) -> str:
    """Returns `'nccl'` if each rank has a GPU of its own, and otherwise `'gloo'`."""
    ranks = int(os.environ.get('LOCAL_WORLD_SIZE', '1'))
    return 'nccl' if device.type == 'cuda' and ranks <= torch.cuda.device_count() else 'gloo'


def _under_torchrun() -> bool:
    return 'RANK' in os.environ and int(os.environ.get('WORLD_SIZE', '1')) > 1


def _attempt(function: Callable[[], Any]) -> tuple[Any, Exception | None]:
    """Returns the result of `function` and `None`, or `None` and its error."""
    try:
        return function(), None
    except Exception as error:
        return None, error
