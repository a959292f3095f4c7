"""Finds the parent of each row by its foreign key."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..tables.checks import check_ids_in_columns, check_name, check_table, rows_of, unknown_ids

if TYPE_CHECKING:
    from pandas import DataFrame

ORPHANS = 'orphans'  # Under this key of its `attrs`, a frame counts the keys that became missing.


def key_parts(table: 'DataFrame', key: Hashable) -> tuple[Hashable, ...]:
    """Returns the columns of `key`. A tuple is a composite key, unless it names one column."""
    return key if isinstance(key, tuple) and key not in list(table.columns) else (key,)


def link_name(table: 'DataFrame', key: Hashable) -> str:
    """Returns the name of the link by `key`, which is that of its columns joined by '+'."""
    return '+'.join(map(str, key_parts(table, key)))


def key_values(name: str, table: 'DataFrame', key: Hashable) -> Any:
    """Returns a column or a level of the index as a `Series`, or several as a `MultiIndex`."""
    import pandas as pd

    check_name('A link or a time', key, name)
    columns = []
    for part in key_parts(table, key):
        if part not in table.columns and part in table.index.names:
            columns.append(pd.Series(table.index.get_level_values(part)))
        else:
            check_table(name, table, [part])
            columns.append(table[part])
    return columns[0] if len(columns) == 1 else pd.MultiIndex.from_arrays(columns)


def has_key(keys: Any) -> np.ndarray:
    """Returns the `[n]` mask of the rows that have all parts of their key. '' is no key."""
    if getattr(keys, 'nlevels', 1) > 1:
        return np.min(keys.codes, axis=0) >= 0
    return ~(keys.isna() | (keys.dtype.kind in 'OU' and keys.isin(['']))).to_numpy()


def parent_rows(name: str, keys: Any, parent_name: str, parent: 'DataFrame') -> np.ndarray:
    """Returns the `[n]` row of `parent` that each of the `keys` of the table `name` holds, or -1.

    A key whose parent is gone has none. If that holds for most keys, they are refused.
    """
    if getattr(keys, 'nlevels', 1) == 1:
        rows = rows_of(parent, keys)
    elif parent.index.nlevels != keys.nlevels:
        raise ValueError(
            f'The key {tuple(keys.names)} of {name!r} needs an index of as many levels: pass '
            f"'{parent_name}.set_index([...])'"
        )
    else:
        is_named_alike = set(keys.names) == set(parent.index.names)
        ordered = keys.reorder_levels(parent.index.names) if is_named_alike else keys
        rows = np.where(has_key(keys), parent.index.get_indexer(ordered), -1)
    unknown = keys[rows < 0]
    unknown = unknown[has_key(unknown)]
    if len(unknown) > np.count_nonzero(rows >= 0):
        raise unknown_ids(parent, unknown, parent_name, f'rows of {name!r}')
    if getattr(keys, 'nlevels', 1) == 1:
        check_ids_in_columns(parent, parent_name, keys, share=0.5 if len(unknown) else 1)
    return rows


def table_of_ids(name: str, tables: Any, links: Any) -> 'DataFrame':
    """Returns a table without columns, whose index holds the sorted ids that link to `name`."""
    import pandas as pd

    parts = []
    for child, parents in links.items():
        for column in (column for column in parents if parents[column] == name):
            check_table(child, tables[child], [])
            keys = key_values(child, tables[child], column)
            keys = keys[has_key(keys)]
            ids = keys if isinstance(keys, pd.MultiIndex) else pd.Index(keys).infer_objects()
            ids = ids.unique()
            parts.append(ids.astype(ids.categories.dtype) if hasattr(ids, 'categories') else ids)
    if not parts:
        raise ValueError(f"The table {name!r} is None, but nothing in 'links' refers to it")
    ids = parts[0].append(parts[1:]).unique()
    level_names = [level or name for level in ids.names]
    try:
        return pd.DataFrame(index=ids.sort_values().set_names(level_names))
    except TypeError:
        raise ValueError(
            f'The ids that link to {name!r} mix types, such as numbers and strings. Convert them '
            'with .astype'
        ) from None
