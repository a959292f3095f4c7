"""How the loops are compiled: once, into numba's cache, and to run without the GIL."""

from collections.abc import Callable
from typing import Any

import numba


def exact_jit(function: Callable[..., Any], **options: Any) -> Any:
    """Each operation on floats is done as it is written."""
    options |= {'nogil': True, 'error_model': 'numpy'}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No folder is writable, so there can be no cache.
        return numba.njit(**options)(function)


def jit(function: Callable[..., Any]) -> Any:
    """Sums may be reordered, to use vector instructions. NaN and infinity stay as they are."""
    return exact_jit(function, fastmath={'reassoc', 'contract', 'nsz'})
