"""Checks the tables that a user gives, and finds the rows that their ids stand for."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from ..checks import is_frame
from ..graph.ids import EXAMPLES, positions

if TYPE_CHECKING:
    from pandas import DataFrame, Index, Series


def check_name(argument: str, name: object, table: str) -> None:
    """Refuses an `argument` that holds the values of a column in place of its name."""
    if not isinstance(name, Hashable) or isinstance(name, Tensor):
        raise TypeError(
            f"'{argument}' must be the name of a column (got '{type(name).__name__}'). Add the "
            f"values to '{table}' first, as with '{table}.assign(name=values)'"
        )


def check_table(name: str, table: 'DataFrame', columns: list[Any]) -> None:
    """Refuses a `table` that is no DataFrame, lacks one of `columns`, or repeats a name."""
    if not is_frame(table):
        type_name = f'{type(table).__module__.partition(".")[0]}.{type(table).__name__}'
        cure = ": pass '.to_pandas()'" if hasattr(table, 'to_pandas') else ''
        raise TypeError(f"'{name}' must be a pandas DataFrame (got '{type_name}'){cure}")
    if lacking := [column for column in columns if column not in table.columns]:
        raise ValueError(f"'{name}' has no column {lacking}. It has {list(table.columns[:20])}")
    if (names := table.columns.map(str)).has_duplicates:
        raise ValueError(f"'{name}' has several columns named {_a_few(names[names.duplicated()])}")


def check_index(name: str, index: 'Index') -> None:
    """Refuses the index of the table `name` if it has duplicate or missing ids."""
    if index.has_duplicates:
        duplicates = _a_few(index[index.duplicated()])
        raise ValueError(
            f"The index of '{name}' has duplicate ids, such as {duplicates}. If it holds no ids, "
            f"as after 'pandas.concat', pass '{name}.reset_index(drop=True)'"
        )
    if index.nlevels == 1 and index.hasnans:
        raise ValueError(f"The index of '{name}' has a missing id")


def _a_few(values: 'Index') -> list[Any]:
    """Returns the first few distinct `values`, for an error to quote."""
    return values.drop_duplicates()[:EXAMPLES].tolist()


def rows_of(nodes: 'DataFrame', ids: 'Series') -> np.ndarray:
    """Returns the `[n]` row of `nodes` that each of `ids` stands for, or -1 for an unknown id."""
    import pandas as pd

    codes, distinct = pd.factorize(ids)  # Arrow's strings are slow to look up one by one.
    return np.append(positions(nodes.index, pd.Index(distinct, name=ids.name)), -1)[codes]


def unknown_ids(nodes: 'DataFrame', ids: Any, table: str, what: str) -> ValueError:
    """Returns the error for a `Series` or a `MultiIndex` of `ids` that `nodes` lacks.

    Args:
        table: What the error calls `nodes`.
        what: What the error calls the rows that hold `ids`.
    """
    import pandas as pd

    unknown = ids if isinstance(ids, pd.MultiIndex) else pd.Index(ids)
    name = unknown.name if unknown.nlevels == 1 else tuple(unknown.names)
    cure = _cure_for_ids(nodes, unknown, table) if unknown.nlevels == 1 else ''
    return ValueError(
        f"{len(unknown):,} {what} have a {name!r} that is not in the index of '{table}', such as "
        f'{_a_few(unknown)}. The index holds ids such as {_a_few(nodes.index)}.{cure}'
    )


def _cure_for_ids(nodes: 'DataFrame', unknown: 'Index', table: str) -> str:
    """Returns a sentence that says why `unknown` ids may not be in the index, or else ''."""
    import pandas as pd

    if isinstance(nodes.index, pd.RangeIndex):
        for name, column in nodes.items():
            if column.isin(unknown[:100].dropna()).any() and column.is_unique:
                return f" If the column {name!r} holds them, pass '{table}.set_index({name!r})'"
    are_text = [isinstance(next(iter(ids.dropna()), None), str) for ids in (unknown, nodes.index)]
    if are_text[0] != are_text[1] and not unknown.isna().all():
        return ' They are numbers in one table and strings in the other: convert one with .astype'
    return ''


def check_ids_in_columns(nodes: 'DataFrame', table: str, *ends: 'Series', share: float = 1) -> None:
    """Refuses an unnamed index of integers if a column also holds a `share` of the ids in `ends`.

    The user may have forgotten `set_index`. If the ids happen to be row numbers too, no id is
    unknown, and the edges would silently attach to the wrong rows.
    """
    index = nodes.index
    if index.name is not None or index.dtype.kind not in 'iu' or ends[0].count() == 0:
        return
    ends = tuple(ids.dropna() if ids.hasnans else ids for ids in ends)
    for name, column in nodes.items():
        # The first few values rule out most columns cheaply.
        if column.dtype.kind not in 'iuf' or not column.iloc[:1000].is_unique:
            continue
        holds_first_ends = all(ids.iloc[:100].isin(column).mean() >= share for ids in ends)
        if not holds_first_ends or column.hasnans or (column == index).all():
            continue
        if column.is_unique and all(ids.isin(column).mean() >= share for ids in ends):
            raise ValueError(
                f"The edges are matched with the index of '{table}', but the column {name!r} holds "
                f"their ids too. If it has the ids, pass '{table}.set_index({name!r})'. If the "
                f"""index has, name it, as with '{table}.rename_axis("id")'"""
            )


def as_columns(names: Any) -> list[Any]:
    """Returns one column's name, or a list of them, as a list. A tuple is one name."""
    return names if isinstance(names, list) else [names]
