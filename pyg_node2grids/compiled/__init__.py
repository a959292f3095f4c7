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

MIN_ELEMENTS = 2**15  # A loop that runs in every training step pays from this size on.
ONCE = 2**6  # Work that is done once must be this many times as large.
NUMBA = 'A compiled loop'  # This names the fast path in warnings and in `devices.fallbacks`.


def load(num_elements: int, *tensors: Tensor) -> ModuleType | None:
    """Returns the module of the loops, or `None` if the plain form must run on `tensors`.

    The loops take float32 on the CPU, and pay only from `MIN_ELEMENTS` elements of work.
    """
    if is_traced() or num_elements < MIN_ELEMENTS or torch.is_autocast_enabled('cpu'):
        return None
    for tensor in tensors:
        if not tensor.is_cpu or devices.is_gpu(tensor.device):
            return None
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            return None
    return _module() if is_usable() else None


def is_usable() -> bool:
    """Returns whether numba may stand in for plain torch."""
    return devices.may_try(NUMBA, devices.CPU) and has_numba()


def is_traced() -> bool:
    """Returns whether torch is recording operations, and would miss the work of a loop."""
    is_captured = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return is_captured or torch._C._are_functorch_transforms_active()


def arrays(*tensors: Tensor) -> tuple[np.ndarray, ...]:
    """Returns the tensors as NumPy arrays, which share the memory of those that are contiguous.

    All are in row-major order, since numba would compile a loop again for any other layout.
    """
    return tuple(tensor.detach().contiguous().numpy() for tensor in tensors)


def in_threads(task: Callable[[T], object], items: Sequence[T]) -> None:
    """Calls `task` on each of `items`, in as many threads as torch uses.

    The threads live only for this call, so unlike numba's own they are safe in a forked process.
    """
    if len(items) == 1:
        task(items[0])
        return
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(task, items))


def over_rows(num_rows: int, size: int, task: Callable[[slice], object]) -> None:
    """Calls `task` in threads, once for each slice of `size` rows."""
    in_threads(task, [slice(start, start + size) for start in range(0, num_rows, size)])


@functools.cache
def _module() -> ModuleType:
    """Returns the loops, each wrapped so that its failure turns all of them off."""
    guarded = ModuleType('loops')
    for name, loop in vars(importlib.import_module(f'{__name__}.loops')).items():
        if callable(loop):
            setattr(guarded, name, devices.blaming(NUMBA, devices.CPU)(loop))
    return guarded


def require_numba() -> None:
    """Raises an `ImportError` that names the cure if numba does not import."""
    try:
        importlib.import_module('numba')
    except (ImportError, OSError) as error:
        raise ImportError(f"numba does not import ({error}): 'pip install -U numba'") from error


@functools.cache
def has_numba() -> bool:
    """Returns whether numba imports, and warns once if it does not."""
    try:
        require_numba()
    except ImportError as error:
        warn(f'{error}. Plain torch runs instead, which is slower.')
        return False
    return True
