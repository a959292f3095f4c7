"""Loads the compiled loops of streams when they are first needed, as numba is slow to import."""

import importlib
from types import ModuleType

from ...compiled import require_numba


def stream_loops() -> ModuleType:
    """Returns the module `_loops`. Its loops have no plain form."""
    require_numba()
    return importlib.import_module('._loops', __package__)
