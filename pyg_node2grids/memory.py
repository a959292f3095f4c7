"""How much memory is left, so that an error can come before an allocation."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

OWN_CGROUPS = Path('/proc/self/cgroup')
CGROUPS = Path('/sys/fs/cgroup')
# The files of the limit and of the usage, and the keys of cached files in `memory.stat`.
V1 = 'memory.limit_in_bytes', 'memory.usage_in_bytes', ('total_active_file', 'total_inactive_file')
V2 = 'memory.max', 'memory.current', ('active_file', 'inactive_file')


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
