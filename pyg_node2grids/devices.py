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
SWITCH = 'NODE2GRIDS_FAST_PATHS'  # Setting this environment variable to '0' turns fast paths off.

P = ParamSpec('P')
T = TypeVar('T')

fallbacks: dict[tuple[str, torch.device], str] = {}  # The cause, for each path that was given up.
_passed: set[Hashable] = set()  # The name, device and case of each check that `works` has passed.
OWN_CGROUPS = Path('/proc/self/cgroup')
CGROUPS = Path('/sys/fs/cgroup')
# Each version of cgroups has a file for the limit, one for the usage, and keys in `memory.stat`
# for the page cache.
V1 = 'memory.limit_in_bytes', 'memory.usage_in_bytes', ('total_active_file', 'total_inactive_file')
V2 = 'memory.max', 'memory.current', ('active_file', 'inactive_file')


def is_gpu(device: torch.device) -> bool:
    """Whether `device` queues its work, so that shapes should be fixed and no value read back."""
    return device.type == 'cuda'


def is_ampere(device: torch.device) -> bool:
    """Whether `device` is a GPU of NVIDIA's Ampere generation or a later one."""
    return device.type == 'cuda' and torch.cuda.get_device_capability(device) >= (8, 0)


def runs_kernels(device: torch.device) -> bool:
    """Whether the Triton kernels may run. Triton supports no GPU older than Ampere."""
    return is_gpu(device) and (device.type != 'cuda' or is_ampere(device))


def has_cuda() -> bool:
    """Whether this process can use CUDA. It cannot if it was forked after its parent did."""
    return not torch.cuda._is_in_bad_fork() and torch.cuda.is_available()


def resolve(device: torch.device | str | None) -> torch.device:
    """Returns the CPU, or one GPU with its index. Among several ranks, 'cuda' is the rank's own."""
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
    """Returns a context in which streams, graphs and kernels use `device`, if that is a GPU."""
    return torch.cuda.device(device if device.type == 'cuda' else -1)


def working_dtype(device: torch.device, autocast: bool | str) -> torch.dtype:
    """Returns the dtype that a net computes in. 'auto' means bfloat16 on Ampere and later GPUs."""
    if autocast == 'auto':
        autocast = is_ampere(device)
    return torch.bfloat16 if autocast else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Returns a context of mixed precision in `dtype`, which does nothing for float32."""
    # The cache is off because cached casts would be stale in a CUDA graph.
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled, cache_enabled=False)


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns `tensor` on `device`.

    Only a copy to a GPU is asynchronous, as the host could read its own copy before it arrives.
    """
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
        except Exception as error:  # Compilers and drivers raise many kinds of error.
            give_up(name, device, error)
    return may_try(name, device)


@contextmanager
def blaming(name: str, device: torch.device) -> Iterator[None]:
    """Gives up the fast path `name` if the body raises an error, which goes on to `retrying`."""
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
    """Turns the fast path `name` off on `device` for the rest of the process, with a warning."""
    fallbacks[name, device] = cause = f'{type(error).__name__}: {error}'
    warn(f"{name} does not work on '{device}', so a slower form runs instead. {cause}")


def check_agreement(what: str, got: Tensor, expected: Tensor, tolerance: float) -> None:
    """Raises an `ArithmeticError` if the relative L2 error of `got` is over `tolerance`."""
    error = (got.double() - expected).norm()
    size = expected.double().norm()
    if not error <= tolerance * size:  # NaN fails too.
        raise ArithmeticError(f'{what} differs from the plain form by {float(error / size):.1%}')


def free_memory(device: torch.device) -> int:
    """Returns the number of bytes that can still be allocated on `device`."""
    if device.type == 'cuda':
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = int(psutil.virtual_memory().available)
    return min([free, *_free_in_cgroups()])  # The host's figure ignores a container's limit.


def _free_in_cgroups() -> Iterator[int]:
    """Yields the bytes left in this process's cgroup and in each of its ancestors, in v1 and v2."""
    if not OWN_CGROUPS.exists():
        return
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(':', 2)
        if controllers and 'memory' not in controllers.split(','):
            continue
        limit_file, usage_file, cache_keys = V1 if controllers else V2
        group = Path(path[1:])
        for name in (group, *group.parents):
            folder = CGROUPS / controllers / name
            with suppress(OSError, ValueError):  # The group is not mounted, or its limit is 'max'.
                limit = int((folder / limit_file).read_text())
                yield max(limit - _used(folder, usage_file, cache_keys), 0)


def _used(folder: Path, usage_file: str, cache_keys: tuple[str, ...]) -> int:
    """Returns the bytes that a cgroup's processes use, less the page cache, which can be freed."""
    try:
        usage = int((folder / usage_file).read_text())
    except OSError:  # A sandbox may show the limit alone.
        process = psutil.Process().memory_info()
        return process.rss - process.shared
    with suppress(OSError):
        counts = dict(line.split() for line in (folder / 'memory.stat').read_text().splitlines())
        usage -= sum(int(counts.get(key, 0)) for key in cache_keys)
    return usage


def check_memory(what: str, num_bytes: int, device: torch.device, cure: str) -> None:
    """Raises a `MemoryError` that names `what` and the `cure`, unless `num_bytes` are free."""
    # Asking the system takes longer than a small allocation does.
    if num_bytes > 2**26 and num_bytes > (free := free_memory(device)):
        raise MemoryError(
            f'{what} needs {num_bytes / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB '
            f"are free on '{device}'. {cure}"
        )


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Returns zeros on the CPU. It wants room for two copies, as most blocks are concatenated."""
    what = f'A block of shape {list(shape)}'
    check_memory(what, 2 * math.prod(shape) * dtype.itemsize, CPU, CURE)
    return torch.zeros(shape, dtype=dtype)
