"""Loops that numba compiles for the CPU. Each stands in for a few plain torch operations.

Only work that is large enough runs them, so a small job never waits for the compiler.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from .. import devices
from ..checks import warn

T = TypeVar('T')

MIN_ELEMENTS = 2**15  # In the tensor that a loop writes or reads in each training step.
ONCE = 2**6  # Work that is done once must be this many times as large.
NUMBA = 'A compiled loop'


def load(num_elements: int, *tensors: Tensor) -> ModuleType | None:
    """The module of the loops, or `None` if the plain form must run on `tensors`."""
    if is_traced() or num_elements < MIN_ELEMENTS or torch.is_autocast_enabled('cpu'):
        return None
    for tensor in tensors:
        if not tensor.is_cpu or devices.is_gpu(tensor.device):
            return None
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            return None
    return _module() if is_usable() else None


def is_usable() -> bool:
    """Whether numba may stand in for plain torch."""
    return devices.may_try(NUMBA, devices.CPU) and has_numba()


def is_traced() -> bool:
    """Whether torch is recording operations, and would miss the work of a loop."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def arrays(*tensors: Tensor) -> list[np.ndarray]:
    """Each in row-major order, since numba would compile a loop again for another."""
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def in_threads(task: Callable[[T], object], items: Sequence[T]) -> None:
    """The threads live for this call. So unlike numba's own, they are safe in a forked process."""
    if len(items) == 1:
        task(items[0])
        return
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(task, items))


def over_rows(num_rows: int, size: int, task: Callable[[slice], object]) -> None:
    """Calls `task` in threads, with each run of `size` rows."""
    in_threads(task, [slice(start, start + size) for start in range(0, num_rows, size)])


@functools.cache
def _module() -> ModuleType:
    """Returns the loops, of which any that fails gives all of them up."""
    guarded, guard = ModuleType('loops'), devices.blaming(NUMBA, devices.CPU)
    loops = vars(importlib.import_module(f'{__name__}.loops'))
    vars(guarded).update({name: guard(each) for name, each in loops.items() if callable(each)})
    return guarded


def require_numba() -> None:
    try:
        importlib.import_module('numba')
    except (ImportError, OSError) as error:
        raise ImportError(f"numba does not import ({error}): 'pip install -U numba'") from error


@functools.cache
def has_numba() -> bool:
    try:
        require_numba()
    except ImportError as error:
        warn(f'{error}. Plain torch runs instead, which is slower.')
        return False
    return True
