"""Seconds and memory of a piece of work."""

import ctypes
import gc
import platform
import resource
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch


def peak_process_mb() -> int:
    """The most that the process has held since it started."""
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)


def anonymous_memory() -> int:
    """Resident bytes that no file backs."""
    info = psutil.Process().memory_info()
    return info.rss - info.shared


def release_memory() -> None:
    """Hands freed memory back to the system, so that reusing it counts as working memory."""
    gc.collect()
    if platform.libc_ver()[0] == 'glibc':
        ctypes.CDLL('libc.so.6').malloc_trim(0)


def peak_memory(work: Callable[[], Any], device: str = 'cpu') -> float:
    """The most megabytes in use during `work`, less those before it. Polled on the CPU."""
    release_memory()
    if device.startswith('cuda'):
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return round((torch.cuda.max_memory_allocated(device) - before) / 1e6, 1)

    readings, done = [anonymous_memory()], threading.Event()

    def poll() -> None:
        while not done.wait(0.002):
            readings.append(anonymous_memory())

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        work()
        readings.append(anonymous_memory())
    finally:
        done.set()
        thread.join()
    return round((max(readings) - readings[0]) / 1e6, 1)


def seconds_of(work: Callable[[], Any], device: str = 'cpu') -> float:
    module = torch.get_device_module(device)
    module.synchronize()
    start = time.perf_counter()
    work()
    module.synchronize()
    return time.perf_counter() - start


def seconds_and_mb(work: Callable[[], Any], device: str = 'cpu') -> tuple[float, float]:
    """`seconds_of` and `peak_memory` of the same call."""
    seconds: list[float] = []
    mb = peak_memory(lambda: seconds.append(seconds_of(work, device)), device)
    return seconds[0], mb


def anonymous_mb() -> float:
    """What the process holds now, without what it has freed."""
    release_memory()
    return anonymous_memory() / 1e6


def spread(seconds: Sequence[float]) -> dict[str, float]:
    values = {'median': statistics.median(seconds), 'min': min(seconds), 'max': max(seconds)}
    return {name: float(f'{value:.4g}') for name, value in values.items()}


def side_by_side(
    works: dict[str, Callable[[], Any]], runs: int, device: str = 'cpu'
) -> dict[str, dict[str, float]]:
    """Times `works` in turns after a warm-up, and takes their peak memory in a pass of its own."""
    first = {name: round(seconds_of(work, device), 4) for name, work in works.items()}
    turns = [[seconds_of(work, device) for work in works.values()] for _ in range(runs)]
    return {
        name: {**spread(seconds), 'first': first[name], 'mb': peak_memory(work, device)}
        for (name, work), seconds in zip(works.items(), zip(*turns, strict=True), strict=True)
    }


def print_times(row: dict[str, Any]) -> None:
    """Prints each timed entry of a row, and its ratio to the first."""
    timed = {name: t for name, t in row.items() if isinstance(t, dict) and 'median' in t}
    base = next(iter(timed.values()))['median']
    print(f'\n{ {k: v for k, v in row.items() if k not in timed and k != "env"} }')
    for name, t in timed.items():
        rest = {k: v for k, v in t.items() if k not in ('median', 'min', 'max')}
        times = f'{t["median"]:.4g} s ({t["min"]:.4g} to {t["max"]:.4g})'
        print(f'  {name:<34}{times:<34}{t["median"] / base:8.2f}x  {rest}', flush=True)
