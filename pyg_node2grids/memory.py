"""How much memory is left, so that an error can come before an allocation."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

OWN_CGROUPS = Path('/proc/self/cgroup')
CGROUPS = Path('/sys/fs/cgroup')


def free_memory(device: torch.device) -> int:
    """The bytes that can still be allocated on `device`."""
    if device.type == 'cuda':
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = int(psutil.virtual_memory().available)
    if limits := list(_cgroup_limits()):  # The host's figure knows nothing of them.
        used = psutil.Process().memory_info()
        return min(free, min(limits) - (used.rss - used.shared))
    return free


def _cgroup_limits() -> Iterator[int]:
    """Those of this process's group and of each group around it, in cgroup v2 and v1."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(':', 2)
        if controllers and 'memory' not in controllers.split(','):
            continue
        name = 'memory.limit_in_bytes' if controllers else 'memory.max'
        group = Path(path[1:])
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # Not mounted here, or 'max'.
                yield int((CGROUPS / controllers / folder / name).read_text())


def check_memory(what: str, num_bytes: int, device: torch.device, cure: str) -> None:
    # Asking the system takes longer than a small allocation does.
    if num_bytes > 2**26 and num_bytes > (free := free_memory(device)):
        raise MemoryError(
            f'{what} needs {num_bytes / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB '
            f"are free on '{device}'. {cure}"
        )
