"""The unfitted values that a graph of `from_pandas` carries beside `x`.

`column_kinds` has a pair (name, kind) for each column. `column_values` has a level for each column
that holds no numbers, with its codes and its vocabulary. Both are a pandas `MultiIndex`, which PyG
passes on unchanged, so a node finds its row of the table through `node_row`.
"""

from collections.abc import Sequence

import numpy as np
from torch_geometric.data import Data

from .columns import Column, Strings
from .names import portable


def store_values(data: Data, columns: Sequence[Column]) -> None:
    import pandas as pd

    if not columns:
        return
    kinds = [(column.name, column.kind) for column in columns]
    data.column_kinds = portable(pd.MultiIndex.from_tuples(kinds, names=['column', 'kind']))
    strings = {column.name: column.strings for column in columns if column.strings is not None}
    if strings:
        # A first level of zeros keeps it a `MultiIndex` in a file, even for one column.
        levels = [[0], *(pd.Index(each.distinct, dtype=object) for each in strings.values())]
        codes = [np.zeros(data.num_nodes, np.int8), *(each.codes for each in strings.values())]
        index = pd.MultiIndex(levels, codes, names=[None, *strings], verify_integrity=False)
        data.column_values = portable(index)


def kinds_of(graph: Data) -> dict[str, str]:
    """The kind of each column, as its own table suggests it."""
    return dict(graph.column_kinds.tolist()) if 'column_kinds' in graph else {}


def strings_of(graph: Data, column: str) -> Strings | None:
    """The values of each node, unless the column holds numbers or is not there."""
    if 'column_values' not in graph or column not in graph.column_values.names:
        return None
    values = graph.column_values
    level = values.names.index(column)
    codes = values.codes[level][graph.node_row.cpu().numpy()].astype(np.int64)
    codes[~graph.node_has_name.cpu().numpy()] = -1
    return Strings(codes, values.levels[level].to_numpy(object))
