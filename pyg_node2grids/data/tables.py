"""From a table of nodes and a table of edges to a graph."""

import datetime
import warnings
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import coalesce, to_undirected

from ..devices import CPU
from ..memory import check_memory
from .arrays import as_array, as_tensor, is_frame
from .checks import check_bool
from .names import portable
from .schema import MISSING

if TYPE_CHECKING:
    from pandas import DataFrame, Index, Series

MAX_CATEGORIES = 200  # Of a column of strings.
MIN_ROWS_OF_IDS = 50  # In a smaller table, any column may happen to be unique.
EXAMPLES = 5


def from_pandas(
    nodes: 'DataFrame',
    edges: 'DataFrame',
    *,
    source: Hashable = 'source',
    target: Hashable = 'target',
    y: Any = None,
    weight: Hashable | None = None,
    directed: bool = False,
) -> Data:
    r"""Builds a graph from two :class:`pandas.DataFrame` objects.

    Every column of :obj:`nodes` but :obj:`y` becomes features: numbers and booleans as they
    are, dates as days, and categories or strings one-hot. A missing value is zero, beside an
    indicator; the estimators fill it with the column's mean in training.

    Args:
        nodes: One row a node. Its index holds the ids, of any type.
        edges: One row an edge.
        source: The column of :obj:`edges` with the id at which an edge starts.
        target: The column with the id at which it ends.
        y: The column of :obj:`nodes` with the labels, or a list of columns.
        weight: The column of :obj:`edges` with the weights. Those of repeated rows add up.
        directed: If :obj:`False`, each edge goes both ways, with the larger of two weights.

    Returns:
        :obj:`x`, :obj:`edge_index`, and if asked for :obj:`y` and :obj:`edge_weight`, with
        :obj:`node_names`, :obj:`feature_names` and :obj:`class_names` beside them.

    Example:
        >>> import pandas as pd
        >>> from pyg_node2grids import from_pandas
        >>> nodes = pd.DataFrame({'age': [30, 40], 'plan': ['a', 'b']}, index=['ann', 'bob'])
        >>> data = from_pandas(nodes, pd.DataFrame({'source': ['ann'], 'target': ['bob']}))
        >>> data.feature_names.tolist(), data.x.tolist()
        (['age', 'plan=a', 'plan=b'], [[30.0, 1.0, 0.0], [40.0, 0.0, 1.0]])
    """
    import pandas as pd

    targets = [] if y is None else y if isinstance(y, list) else [y]
    _check_table('nodes', nodes, targets)
    _check_table('edges', edges, [source, target] if weight is None else [source, target, weight])
    _check_ids(nodes.index)
    data = Data(
        num_nodes=len(nodes), node_names=portable(nodes.index), node_row=torch.arange(len(nodes))
    )

    edge_index = torch.stack([_positions(nodes, edges[column]) for column in (source, target)])
    values = None if weight is None else _weights(edges[weight])
    if values is not None or check_bool('directed', directed):
        edge_index, values = coalesce(edge_index, values, len(nodes))
    if not check_bool('directed', directed):
        edge_index, values = to_undirected(edge_index, values, len(nodes), reduce='max')
    data.edge_index, data.edge_weight = edge_index, values

    columns = [_encode(str(name), column) for name, column in nodes.items() if name not in targets]
    data.x, names, origins = _features([column for column in columns if column], len(nodes))
    if names:
        data.feature_names = portable(pd.Index(names))
        data.feature_columns = portable(pd.Index(origins))
    if y is not None:
        data.y, data.class_names = _labels(nodes[y])
    return data


def _check_table(name: str, table: 'DataFrame', columns: list[Any]) -> None:
    if not is_frame(table):
        raise TypeError(f"'{name}' must be a pandas DataFrame (got '{type(table).__name__}')")
    if lacking := [column for column in columns if column not in table.columns]:
        raise ValueError(f"'{name}' has no column {lacking}. It has {list(table.columns[:20])}")
    if (names := table.columns.map(str)).has_duplicates:
        raise ValueError(
            f"'{name}' has several columns named {_examples(names[names.duplicated()])}"
        )


def _examples(values: 'Index') -> list[Any]:
    return values.drop_duplicates()[:EXAMPLES].tolist()


def _check_ids(index: 'Index') -> None:
    if index.has_duplicates:
        examples = _examples(index[index.duplicated()])
        raise ValueError(f"The index of 'nodes' has duplicate ids, such as {examples}")
    if index.nlevels == 1 and index.hasnans:
        raise ValueError("The index of 'nodes' has a missing id")


def _positions(nodes: 'DataFrame', ids: 'Series') -> Tensor:
    import pandas as pd

    index, name = nodes.index, ids.name
    found = index.get_indexer(ids)
    if (found >= 0).all():
        return torch.from_numpy(found).long()
    unknown = pd.Index(ids[found < 0])
    problem = (
        f"{len(unknown):,} edges have a '{name}' that is not in the index of 'nodes', such as "
        f'{_examples(unknown)}. The index holds ids such as {_examples(index)}.'
    )
    is_text = [isinstance(next(iter(values.dropna()), None), str) for values in (unknown, index)]
    holders = [
        c
        for c in nodes.columns
        if nodes[c].isin(unknown[:100].dropna()).any() and nodes[c].is_unique
    ]
    if holders and isinstance(index, pd.RangeIndex):
        problem += (
            f" If the column {holders[0]!r} holds them, pass 'nodes.set_index({holders[0]!r})'"
        )
    elif is_text[0] != is_text[1] and not unknown.isna().all():
        problem += (
            ' They are numbers in one table and strings in the other: convert one with .astype'
        )
    raise ValueError(problem)


def _weights(column: 'Series') -> Tensor:
    values = as_tensor(str(column.name), column).float()
    if (bad := ~(values.isfinite() & (values >= 0))).any():
        at = int(bad.nonzero()[0])
        raise ValueError(
            f"The weights in '{column.name}' must be finite and at least 0 "
            f'(got {values[at].item()} in the row {column.index[at]!r})'
        )
    return values.clone()


class Column(NamedTuple):
    name: str
    values: np.ndarray  # Numbers, or positions in `categories`.
    categories: list[str] | None
    is_missing: np.ndarray


def _encode(name: str, column: 'Series') -> Column | None:
    import pandas as pd

    is_missing = column.isna().to_numpy()
    is_declared = isinstance(column.dtype, pd.CategoricalDtype)
    if is_missing.all():
        return Column(name, np.full(len(column), -1), [], is_missing)
    if not is_declared and (numbers := _numbers(column)) is not None:
        if (np.abs(numbers) > np.finfo(np.float32).max).any():
            raise ValueError(
                f"The column '{name}' has an infinite value, or one too large for float32"
            )
        return Column(name, np.where(is_missing, 0, numbers), None, is_missing)

    try:
        codes, found = pd.factorize(column)
    except TypeError as error:
        raise TypeError(f"The column '{name}' must hold single values: {error}") from None
    count = len(found)
    known = len(column) - int(is_missing.sum())
    is_unique = known >= MIN_ROWS_OF_IDS and count > 0.9 * known
    if is_unique or count > MAX_CATEGORIES:
        is_kept = is_declared and not is_unique
        cure = "Drop it, parse its dates or numbers, group rare values, or make it a 'category'"
        warnings.warn(
            f"The column '{name}' has {count:,} different values, so "
            + (f'it becomes {count:,} features' if is_kept else f'it is left out. {cure}'),
            stacklevel=4,
        )
        if not is_kept:
            return None
    # Whole numbers turn into floats when a value is missing, and keep their names.
    texts = [str(int(v) if isinstance(v, float) and v.is_integer() else v) for v in found]
    categories, position = np.unique(texts, return_inverse=True)
    return Column(name, np.where(is_missing, -1, position[codes]), categories.tolist(), is_missing)


def _numbers(column: 'Series') -> np.ndarray | None:
    """As float64 with NaN where one is missing, unless the values are no quantities."""
    import pandas as pd

    first = column.dropna().iloc[0]
    day = pd.Timedelta(days=1)
    if isinstance(first, pd.Period):
        column = column.dt.to_timestamp()
        first = first.to_timestamp()
    if isinstance(first, datetime.date):
        column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz='UTC')
    if isinstance(first, (datetime.date, datetime.timedelta)):
        return (pd.to_timedelta(column) / day).to_numpy(float, na_value=np.nan)
    if isinstance(first, str):
        return None
    array = as_array(column)
    return array.astype(float) if array.dtype.kind in 'biuf' else None


def _features(columns: list[Column], size: int) -> tuple[Tensor | None, list[str], list[str]]:
    """`x`, the name of each feature, and the column that it comes from."""
    pairs = [
        (column.name + suffix, column.name)
        for column in columns
        for suffix in ([''] if column.categories is None else [f'={c}' for c in column.categories])
    ]
    gappy = [column for column in columns if column.is_missing.any()]
    pairs += [(MISSING.format(column.name), column.name) for column in gappy]
    if not pairs:
        return None, [], []
    check_memory(
        f'{len(pairs):,} features', 4 * size * len(pairs), CPU, 'Drop or group categories.'
    )
    x = np.zeros((size, len(pairs)), np.float32)
    start = 0
    for column in columns:
        if column.categories is None:
            x[:, start] = column.values
        else:
            rows = np.flatnonzero(~column.is_missing)
            x[rows, start + column.values[rows]] = 1
        start += 1 if column.categories is None else len(column.categories)
    for i, column in enumerate(gappy):
        x[:, start + i] = column.is_missing
    return torch.from_numpy(x), [name for name, _ in pairs], [origin for _, origin in pairs]


def _labels(labels: Any) -> tuple[Tensor, Any]:
    """Numbers stay as they are, with NaN where unknown. Names become ids, with -1."""
    import pandas as pd

    if is_frame(labels):
        return _floats(as_tensor('y', labels)), portable(labels.columns)
    known = labels.dropna()
    is_named = (
        isinstance(labels.dtype, pd.CategoricalDtype) or as_array(known).dtype.kind not in 'iuf'
    )
    if is_named and len(known):
        try:
            codes, names = pd.factorize(labels.astype(object), sort=True)
        except TypeError as error:
            raise ValueError(f"The labels in '{labels.name}' mix types: {error}") from None
        return torch.from_numpy(codes).long(), portable(pd.Index(list(names)))
    y = as_tensor('y', labels.astype(object) if is_named else labels)
    return y.long().clone() if not y.is_floating_point() and (y >= 0).all() else _floats(y), None


def _floats(y: Tensor) -> Tensor:
    """In float32, unless that would lose the differences between the values."""
    y = y.to(torch.double, copy=True)
    errors, spreads = ((y - other).abs().nanmean(0) for other in (y.float(), y.nanmean(0)))
    return y if (errors > 1e-5 * spreads).any() else y.float()
