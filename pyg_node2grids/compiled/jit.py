"""The decorators that compile a loop once, into numba's cache, to run without the GIL."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from numbers import Number
from typing import Any

import numba
from numba.core.caching import FunctionCache

DAMAGED = (OSError, EOFError, pickle.UnpicklingError)


class OptionalCache(FunctionCache):
    """A cache of compiled code whose failures only cost a compilation.

    numba's own cache fails the call if the disk is full, or if a file was cut short.
    """

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """Returns numba's key, extended by the upper-case constants of the loop's module.

        numba freezes constants into a loop, and would not notice a change in one that is imported.
        """
        names = self._py_func.__globals__.items()
        constants = [pair for pair in names if pair[0].isupper() and isinstance(pair[1], Number)]
        return *super()._index_key(signature, codegen), tuple(sorted(constants))

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except DAMAGED:
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(*DAMAGED):
            super().save_overload(signature, compiled)


def exact_jit(function: Callable[..., Any], **options: Any) -> Any:
    """Compiles `function` so that each operation on floats is done as it is written."""
    loop = numba.njit(nogil=True, error_model='numpy', **options)(function)
    with suppress(RuntimeError):  # No folder is writable, so there can be no cache.
        loop._cache = OptionalCache(function)
    return loop


def jit(function: Callable[..., Any]) -> Any:
    """Compiles `function` with leave to reorder sums, so that it can use vector instructions.

    NaN and infinity keep their meaning.
    """
    return exact_jit(function, fastmath={'reassoc', 'contract', 'nsz'})
