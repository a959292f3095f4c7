"""From a table of nodes and a table of edges to a graph."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import coalesce, to_undirected

from ..checks import as_array, as_tensor, check_bool, is_frame, warn
from ..devices import CPU, check_memory, free_memory
from ..features.schema import EXACT_INTEGERS, MISSING, is_coarse
from ..graph.dates import Dates
from ..graph.edges import OTHER_WEIGHT_KEYS
from ..graph.ids import EXAMPLES, portable, positions
from .kinds import ParsedColumn, read_column

if TYPE_CHECKING:
    from pandas import DataFrame, Index, Series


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

    Every column of :obj:`nodes` but :obj:`y` becomes features. :obj:`x` has numbers and booleans
    as they are, dates as days, and categories or strings one-hot. A missing value is zero, beside
    an indicator. Text, lists of tags and large categories travel beside :obj:`x`, where the
    estimators and :class:`GridEncoder` read them.

    Args:
        nodes: One row a node. Its index holds the ids, of any type.
        edges: One row an edge. Its other columns of numbers become :obj:`edge_attr`. Where rows
            repeat an edge, it has their mean.
        source: The column of :obj:`edges` with the id at which an edge starts.
        target: The column with the id at which it ends.
        y: The column of :obj:`nodes` with the labels, or a list of columns.
        weight: The column of :obj:`edges` with the weights. Those of repeated rows add up.
        directed: If :obj:`False`, each edge goes both ways, with the larger of two weights.

    Returns:
        :obj:`x`, :obj:`edge_index`, and if asked for :obj:`y` and :obj:`edge_weight`, with
        :obj:`node_names`, :obj:`feature_names`, :obj:`column_kinds` and :obj:`class_names`.

    Example:
        >>> import pandas as pd
        >>> from pyg_node2grids import from_pandas
        >>> nodes = pd.DataFrame({'age': [30, 40], 'plan': ['a', 'b']}, index=['ann', 'bob'])
        >>> data = from_pandas(nodes, pd.DataFrame({'source': ['ann'], 'target': ['bob']}))
        >>> data.feature_names.tolist(), data.x.tolist()
        (['age', 'plan=a', 'plan=b'], [[30.0, 1.0, 0.0], [40.0, 0.0, 1.0]])
    """
    targets = [] if y is None else y if isinstance(y, list) else [y]
    for name, column in {'source': source, 'target': target, 'weight': weight}.items():
        check_name(name, column, 'edges')
    for column in targets:
        check_name('y', column, 'nodes')
    check_table('nodes', nodes, targets)
    check_table('edges', edges, [source, target] if weight is None else [source, target, weight])
    check_index('nodes', nodes.index)
    data = named_nodes(nodes.index)

    edge_index = torch.stack([rows_of(nodes, edges[column]) for column in (source, target)])
    features = nodes.drop(columns=targets)  # With all columns under a first level of that name.
    check_ids_in_columns(features, 'nodes', edges[source], edges[target])
    if weight is None:
        _check_for_weights(edges)
    values = None if weight is None else _weights(edges[weight])
    directed = check_bool('directed', directed)
    others = edges.drop(columns=[source, target] if weight is None else [source, target, weight])
    _store_edge_columns(data, others, edge_index, directed)
    if values is not None or directed:
        edge_index, values = coalesce(edge_index, values, len(nodes))
    if not directed:
        edge_index, values = to_undirected(edge_index, values, len(nodes), reduce='max')
    data.edge_index, data.edge_weight = edge_index, values

    store_columns(data, 'nodes', features)
    if y is not None:
        data.y, data.class_names = label_values(nodes[y])
    return data


def named_nodes(ids: 'Index') -> Data:
    data = Data(num_nodes=len(ids), node_names=portable(ids))
    data.node_row = torch.arange(len(ids))
    data.node_has_name = torch.ones(len(ids), dtype=torch.bool)
    return data


def store_columns(data: Data, table: str, features: 'DataFrame') -> None:
    """Sets `x`, the names of its features, and the values that travel beside it."""
    import pandas as pd

    columns = [read_column(table, str(name), column) for name, column in features.items()]
    store_values(data, columns)
    data.x, names, origins = _features(table, columns, data.num_nodes)
    if names:
        data.feature_names = portable(pd.Index(names))
        data.feature_columns = portable(pd.Index(origins))


def check_name(argument: str, name: object, table: str) -> None:
    if not isinstance(name, Hashable) or isinstance(name, Tensor):
        raise TypeError(
            f"'{argument}' must be the name of a column (got '{type(name).__name__}'). Add the "
            f"values to '{table}' first, as with '{table}.assign(name=values)'"
        )


def check_table(name: str, table: 'DataFrame', columns: list[Any]) -> None:
    if not is_frame(table):
        found = f'{type(table).__module__.partition(".")[0]}.{type(table).__name__}'
        cure = ": pass '.to_pandas()'" if hasattr(table, 'to_pandas') else ''
        raise TypeError(f"'{name}' must be a pandas DataFrame (got '{found}'){cure}")
    if lacking := [column for column in columns if column not in table.columns]:
        raise ValueError(f"'{name}' has no column {lacking}. It has {list(table.columns[:20])}")
    if (names := table.columns.map(str)).has_duplicates:
        raise ValueError(
            f"'{name}' has several columns named {_examples(names[names.duplicated()])}"
        )


def _examples(values: 'Index') -> list[Any]:
    return values.drop_duplicates()[:EXAMPLES].tolist()


def check_index(name: str, index: 'Index') -> None:
    if index.has_duplicates:
        examples = _examples(index[index.duplicated()])
        raise ValueError(
            f"The index of '{name}' has duplicate ids, such as {examples}. If it holds no ids, as "
            f"after 'pandas.concat', pass '{name}.reset_index(drop=True)'"
        )
    if index.nlevels == 1 and index.hasnans:
        raise ValueError(f"The index of '{name}' has a missing id")


def rows_of(nodes: 'DataFrame', ids: 'Series', table: str = 'nodes', what: str = 'edges') -> Tensor:
    """The row of each of `ids`. An error calls `nodes` by `table`, and the ids' rows `what`."""
    import pandas as pd

    index, name = nodes.index, ids.name
    codes, distinct = pd.factorize(ids)  # Arrow's strings are slow to look up one by one.
    found = np.append(positions(index, pd.Index(distinct, name=name)), -1)[codes]
    if (found >= 0).all():
        return torch.from_numpy(found).long()
    unknown = pd.Index(ids[found < 0])
    problem = (
        f"{len(unknown):,} {what} have a '{name}' that is not in the index of '{table}', such as "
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
            f" If the column {holders[0]!r} holds them, pass '{table}.set_index({holders[0]!r})'"
        )
    elif is_text[0] != is_text[1] and not unknown.isna().all():
        problem += (
            ' They are numbers in one table and strings in the other: convert one with .astype'
        )
    raise ValueError(problem)


def check_ids_in_columns(nodes: 'DataFrame', table: str, *ends: 'Series') -> None:
    """Edges would attach to rows, if the ids happen to be the numbers of rows too."""
    index = nodes.index
    if index.name is not None or index.dtype.kind not in 'iu' or len(ends[0]) == 0:
        return
    for name, column in nodes.items():
        if column.dtype.kind not in 'iuf' or not column.iloc[:1000].is_unique:
            continue
        holds_first_ends = all(ids.iloc[:100].isin(column).all() for ids in ends)
        if not holds_first_ends or column.hasnans or (column == index).all():
            continue
        if column.is_unique and all(ids.isin(column).all() for ids in ends):
            raise ValueError(
                f"The edges are matched with the index of '{table}', but the column {name!r} holds "
                f"all their ids too. If it has the ids, pass '{table}.set_index({name!r})'. If the "
                f"""index has, name it, as with '{table}.rename_axis("id")'"""
            )


def _check_for_weights(edges: 'DataFrame') -> None:
    for name, column in edges.items():
        if str(name).lower() in ('edge_weight', *OTHER_WEIGHT_KEYS) and column.nunique() > 1:
            raise ValueError(
                f"The column {name!r} of 'edges' may hold their weights. Pass weight={name!r}, or "
                'else rename or drop it'
            )


def _store_edge_columns(data: Data, edges: 'DataFrame', edge_index: Tensor, directed: bool) -> None:
    """Sets `edge_attr` in the order of the coalesced edges, and `link_columns`, its names."""
    import pandas as pd

    numeric = [(str(name), column) for name, column in edges.items() if column.dtype.kind in 'biuf']
    if not numeric:
        return
    columns = [read_column('edges', *pair) for pair in numeric]
    is_known = torch.from_numpy(~np.stack([column.is_missing for column in columns], 1))
    zeros = np.zeros(len(edges))
    values = np.stack([zeros if each.numbers is None else each.numbers for each in columns], 1)
    merge = coalesce if directed else to_undirected
    _, (sums, counts) = merge(
        edge_index, [torch.from_numpy(values), is_known.double()], data.num_nodes
    )
    data.edge_attr = (sums / counts).float()
    data.link_columns = portable(pd.Index([column.name for column in columns]))


def _weights(column: 'Series') -> Tensor:
    values = as_tensor(str(column.name), column).float()
    if (bad := ~(values.isfinite() & (values >= 0))).any():
        at = int(bad.nonzero()[0])
        raise ValueError(
            f"The weights in '{column.name}' must be finite and at least 0 "
            f'(got {values[at].item()} in the row {column.index[at]!r})'
        )
    return values.clone()


def _features(
    table: str, columns: list[ParsedColumn], size: int
) -> tuple[Tensor | None, list[str], list[str]]:
    """`x`, the name of each feature, and the column that it comes from."""
    columns = [column for column in columns if column.is_in_x and _fits(table, column, size)]
    pairs = []
    for column in columns:
        suffixes = [''] if column.one_hot is None else [f'={c}' for c in column.one_hot.distinct]
        pairs += [(column.name + suffix, column.name) for suffix in suffixes]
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
        if column.one_hot is None:
            x[:, start] = column.numbers
            start += 1
        else:
            rows = np.flatnonzero(~column.is_missing)
            x[rows, start + column.one_hot.codes[rows]] = 1
            start += len(column.one_hot.distinct)
    for i, column in enumerate(gappy):
        x[:, start + i] = column.is_missing
    return torch.from_numpy(x), [name for name, _ in pairs], [origin for _, origin in pairs]


def _fits(table: str, column: ParsedColumn, size: int) -> bool:
    """A large category is in `x` only for other models' sake, so it must not fill memory."""
    if column.kind != 'large category' or column.one_hot is None:
        return True
    if 4 * size * len(column.one_hot.distinct) <= free_memory(CPU) // 2:
        return True
    warn(
        f"The column {column.name!r} of {table!r} has too many categories for 'x', so only this "
        "package's models read it. Pass it as strings to say so"
    )
    return False


def label_values(labels: Any) -> tuple[Tensor, Any]:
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
    return y if is_coarse(y) else y.float()


def store_values(data: Data, columns: Sequence[ParsedColumn]) -> None:
    """Sets the unfitted values that travel beside `x`.

    `column_kinds` has a pair (name, kind) for each column. `column_values` has a level for each
    column that holds no numbers. Both are a pandas `MultiIndex`, which PyG passes on unchanged.
    `column_numbers` has the `exact_columns` in float64, as float32 is too coarse for them.
    `column_dates` and `column_details` have the dates, as `Dates.stored` and `Dates.detail`.
    """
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
    if dates := [column.dates for column in columns if column.dates is not None]:
        data.column_dates = torch.stack([each.stored for each in dates], dim=1)
        if any(each.needs_detail for each in dates):
            data.column_details = torch.stack([each.detail for each in dates], dim=1)
    numbers = {c.name: torch.from_numpy(c.numbers) for c in columns if c.numbers is not None}
    exact = [
        name
        for name, v in numbers.items()
        if v.abs().max() > EXACT_INTEGERS or is_coarse(v[v != 0])
    ]
    if exact:
        data.exact_columns = portable(pd.Index(exact))
        data.column_numbers = torch.stack([numbers[name] for name in exact], dim=1)


def time_attributes(times: Dates | Tensor) -> dict[str, Tensor]:
    if isinstance(times, Tensor):  # float32 stays, so that `fit` can tell that it has rounded.
        return {'time': times.clone() if times.is_floating_point() else times.long().clone()}
    found = {'time': times.stored if times.nanos.any() else torch.tensor(times.seconds)}
    return found | ({'time_detail': times.detail} if times.needs_detail else {})
