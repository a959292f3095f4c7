"""The names of nodes, features and classes, as a pandas `Index` that `weights_only` can load."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from pandas import Index

PLAIN_TYPES = {str, int, float, bool, type(None)}


def portable(index: 'Index') -> 'Index':
    """An equal index, of the same type, that is pickled as plain values.

    pandas' own pickles name its internals, which `torch.load` and PyG's datasets refuse. The
    hooks are on this one object, so no other index is affected.
    """
    index = index.copy()
    vars(index)['__reduce_ex__'] = partial(_reduce, index)
    vars(index)['__deepcopy__'] = lambda memo: portable(index)
    return index


def _reduce(index: 'Index', protocol: int) -> Any:
    """Ids of an unusual type, such as UUIDs, are left to pandas."""
    levels = [_plain_level(index.get_level_values(i)) for i in range(index.nlevels)]
    names = list(index.names)
    is_plain = all(set(map(type, values)) <= PLAIN_TYPES for values, _ in [*levels, (names, '')])
    if is_plain and restore_index(levels, names).equals(index):
        return restore_index, (levels, names)
    return index.__reduce__()


def _plain_level(level: 'Index') -> tuple[list[Any], str]:
    is_time = level.dtype.kind in 'mM'
    return (level.astype(str) if is_time else level).tolist(), str(level.dtype)


def restore_index(levels: list[tuple[list[Any], str]], names: list[Any]) -> 'Index':
    """Users' files name this function, so it must stay where it is."""
    import pandas

    found = [pandas.Index(values, dtype=dtype) for values, dtype in levels]
    index = found[0] if len(found) == 1 else pandas.MultiIndex.from_arrays(found)
    return portable(index.set_names(names))


torch.serialization.add_safe_globals([restore_index])
