"""Which device does the work, how much memory it has left, and whether its fast paths work."""

import functools
import math
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ParamSpec, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from .checks import check_choice, warn

CPU = torch.device('cpu')
CURE = 'Ask for fewer nodes at a time, or drop columns or tables.'
SWITCH = 'NODE2GRIDS_FAST_PATHS'  # As '0', this variable of the environment turns them off.

P = ParamSpec('P')
T = TypeVar('T')

fallbacks: dict[tuple[str, torch.device], str] = {}  # The cause, for each path that was given up.
_passed: set[Hashable] = set()
OWN_CGROUPS = Path('/proc/self/cgroup')
CGROUPS = Path('/sys/fs/cgroup')
# The files of the limit and of the usage, and the keys of cached files in `memory.stat`.
V1 = 'memory.limit_in_bytes', 'memory.usage_in_bytes', ('total_active_file', 'total_inactive_file')
V2 = 'memory.max', 'memory.current', ('active_file', 'inactive_file')


def is_gpu(device: torch.device) -> bool:
    """Whether work is queued, so that shapes should be fixed and no value read back."""
    return device.type == 'cuda'


def is_ampere(device: torch.device) -> bool:
    """Whether it is a GPU of NVIDIA's Ampere generation or a later one."""
    return device.type == 'cuda' and torch.cuda.get_device_capability(device) >= (8, 0)


def runs_kernels(device: torch.device) -> bool:
    """Whether the Triton kernels may run. Triton supports no GPU older than Ampere."""
    return is_gpu(device) and (device.type != 'cuda' or is_ampere(device))


def has_cuda() -> bool:
    """A process that was forked after its parent touched CUDA cannot use it."""
    return not torch.cuda._is_in_bad_fork() and torch.cuda.is_available()


def resolve(device: torch.device | str | None) -> torch.device:
    """The CPU or one GPU. Among several ranks, 'cuda' means this rank's own."""
    device = torch.device(('cuda' if has_cuda() else 'cpu') if device is None else device)
    check_choice('device', device.type, ('cpu', 'cuda'))
    if device.type == 'cpu':
        return CPU
    if not torch.cuda.is_available():
        raise ValueError(f"'{device}' was asked for, but torch finds no GPU: pass device='cpu'")
    if device.index is not None:
        return device
    index = torch.cuda.current_device()
    if 'LOCAL_RANK' in os.environ:
        index = int(os.environ['LOCAL_RANK'])
    elif index == 0 and dist.is_available() and dist.is_initialized():
        index = dist.get_rank()
    return torch.device('cuda', index % torch.cuda.device_count())


def if_present(device: torch.device | str | None) -> torch.device | str | None:
    """Returns a device that a pickle names, or `None` for the default if this machine lacks it."""
    if device is None or torch.device(device).type != 'cuda':
        return device
    count = torch.cuda.device_count() if has_cuda() else 0
    return device if (torch.device(device).index or 0) < count else None


def current(device: torch.device) -> torch.cuda.device:
    """Makes a GPU the one that streams, graphs and kernels use. Does nothing for the CPU."""
    return torch.cuda.device(device if device.type == 'cuda' else -1)


def working_dtype(device: torch.device, autocast: bool | str) -> torch.dtype:
    if autocast == 'auto':
        autocast = is_ampere(device)
    return torch.bfloat16 if autocast else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # Casts that were cached would be stale in a CUDA graph.
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled, cache_enabled=False)


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """Only a copy to a GPU may return early: the host would read its own before it arrives."""
    return tensor.to(device, non_blocking=device.type == 'cuda')


def may_try(name: str, device: torch.device) -> bool:
    """Whether fast paths are on, and the one called `name` has not failed on `device`."""
    return os.environ.get(SWITCH) != '0' and (name, device) not in fallbacks


def works(
    name: str, device: torch.device, check: Callable[[], object], case: Hashable = ()
) -> bool:
    """Whether the fast path `name` passes `check`, which runs once for each device and `case`."""
    if (name, device, case) not in _passed and may_try(name, device):
        try:
            check()
            _passed.add((name, device, case))
        except Exception as error:  # Compilers and drivers raise many kinds.
            give_up(name, device, error)
    return may_try(name, device)


@contextmanager
def blaming(name: str, device: torch.device) -> Iterator[None]:
    """Gives up the fast path `name` if it raises an error, which goes on to `retrying`."""
    try:
        yield
    except Exception as error:
        give_up(name, device, error)
        raise


def retrying(function: Callable[P, T]) -> Callable[P, T]:
    """Makes `function` start again whenever it fails because a fast path was given up."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        num_given_up = len(fallbacks)
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if len(fallbacks) == num_given_up or isinstance(error, Warning):
                raise
        return call(*args, **kwargs)

    return call


def give_up(name: str, device: torch.device, error: Exception) -> None:
    fallbacks[name, device] = cause = f'{type(error).__name__}: {error}'
    warn(f"{name} does not work on '{device}', so a slower form runs instead. {cause}")


def check_agreement(what: str, got: Tensor, expected: Tensor, tolerance: float) -> None:
    error = (got.double() - expected).norm()
    size = expected.double().norm()
    if not error <= tolerance * size:  # NaN fails too.
        raise ArithmeticError(f'{what} differs from the plain form by {float(error / size):.1%}')


def free_memory(device: torch.device) -> int:
    """The bytes that can still be allocated on `device`."""
    if device.type == 'cuda':
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = int(psutil.virtual_memory().available)
    return min([free, *_free_in_cgroups()])  # The host's figure knows nothing of them.


def _free_in_cgroups() -> Iterator[int]:
    """What is left in this process's group and in each group around it, in cgroup v2 and v1."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(':', 2)
        if controllers and 'memory' not in controllers.split(','):
            continue
        limit_file, usage_file, cache_keys = V1 if controllers else V2
        group = Path(path[1:])
        for name in (group, *group.parents):
            folder = CGROUPS / controllers / name
            with suppress(OSError, ValueError):  # Not mounted here, or 'max'.
                limit = int((folder / limit_file).read_text())
                yield max(limit - _used(folder, usage_file, cache_keys), 0)


def _used(folder: Path, usage_file: str, cache_keys: tuple[str, ...]) -> int:
    """By all processes of the group, without the cached files, which make way."""
    try:
        usage = int((folder / usage_file).read_text())
    except OSError:  # A sandbox may show the limit alone.
        own = psutil.Process().memory_info()
        return own.rss - own.shared
    with suppress(OSError):
        counts = dict(line.split() for line in (folder / 'memory.stat').read_text().splitlines())
        usage -= sum(int(counts.get(key, 0)) for key in cache_keys)
    return usage


def check_memory(what: str, num_bytes: int, device: torch.device, cure: str) -> None:
    # Asking the system takes longer than a small allocation does.
    if num_bytes > 2**26 and num_bytes > (free := free_memory(device)):
        raise MemoryError(
            f'{what} needs {num_bytes / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB '
            f"are free on '{device}'. {cure}"
        )


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Returns zeros on the CPU, if there is room for a second copy, as most blocks are joined."""
    what = f'A block of shape {list(shape)}'
    check_memory(what, 2 * math.prod(shape) * dtype.itemsize, CPU, CURE)
    return torch.zeros(shape, dtype=dtype)
