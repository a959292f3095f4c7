"""Builds a graph from a table of nodes and a table of edges.

`from_tables` shares the checks of a table, and the way in which its columns are stored.
"""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import coalesce, to_undirected

from ..checks import as_array, as_tensor, check_bool, is_frame
from ..devices import CPU, check_memory
from ..features.schema import EXACT_INTEGERS, LEFT_OUT, MISSING, is_coarse
from ..features.tokens import TOKEN_KINDS
from ..graph.dates import Dates
from ..graph.edges import OTHER_WEIGHT_KEYS
from ..graph.ids import EXAMPLES, portable, portable_rows, positions
from .description import Role
from .kinds import ParsedColumn, read_columns
from .problems import Problems

if TYPE_CHECKING:
    from pandas import DataFrame, Index, Series

MAX_ONE_HOT = 2**26  # The categories of one table get at most this many entries of `x`.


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
    estimators and :class:`GridEncoder` read them. :func:`describe_tables` tells what is left out.

    Args:
        nodes: One row a node. Its index holds the ids, of any type.
        edges: One row an edge. Its other numbers, dates and categories become :obj:`edge_attr`.
            Where rows repeat an edge, it has their mean.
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
    labels = [] if y is None else as_columns(y)
    for argument, column in {'source': source, 'target': target, 'weight': weight}.items():
        check_name(argument, column, 'edges')
    for column in labels:
        check_name('y', column, 'nodes')
    edge_columns = [source, target] if weight is None else [source, target, weight]
    check_table('nodes', nodes, labels)
    check_table('edges', edges, edge_columns)
    check_index('nodes', nodes.index)
    data = named_nodes(nodes.index)

    ends = {column: rows_of(nodes, edges[column]) for column in (source, target)}
    for column, rows in ends.items():
        if (rows < 0).any():
            raise unknown_ids(nodes, edges[column][rows < 0], 'nodes', 'edges')
    edge_index = torch.from_numpy(np.stack([ends[source], ends[target]])).long()
    # Where columns have several levels, a label's name drops all the columns under it.
    features = nodes.drop(columns=labels)
    check_ids_in_columns(features, 'nodes', edges[source], edges[target])
    if weight is None:
        _check_for_weights(edges)
    edge_weight = None if weight is None else _read_weights(edges[weight])
    directed = check_bool('directed', directed)
    problems = Problems()
    of_nodes = read_columns('nodes', features, problems, {})
    of_edges = read_columns('edges', edges.drop(columns=edge_columns), problems, {})
    problems.check()
    _store_edge_attr(data, of_edges, edge_index, directed)
    if edge_weight is not None or directed:
        edge_index, edge_weight = coalesce(edge_index, edge_weight, len(nodes))
    if not directed:
        edge_index, edge_weight = to_undirected(edge_index, edge_weight, len(nodes), reduce='max')
    data.edge_index, data.edge_weight = edge_index, edge_weight

    store_columns(data, of_nodes)
    roles = [Role.of('nodes', column) for column in of_nodes.values()]
    roles += [Role('nodes', str(column), '', 'label') for column in labels]
    roles += [Role('edges', str(column), '', 'link') for column in (source, target)]
    roles += [] if weight is None else [Role('edges', str(weight), 'number', 'feature')]
    roles += [Role.of('edges', column) for column in of_edges.values()]
    data.column_roles = portable_rows(roles, Role._fields)
    if y is not None:
        data.y, data.class_names = label_values(nodes[y])
    return data


def named_nodes(ids: 'Index') -> Data:
    """Returns a graph without edges or features, with one node for each of `ids`."""
    data = Data(num_nodes=len(ids), node_names=portable(ids))
    data.node_row = torch.arange(len(ids))
    data.node_has_name = torch.ones(len(ids), dtype=torch.bool)
    return data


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


def _check_for_weights(edges: 'DataFrame') -> None:
    """Refuses a column that is named like weights, though the user has not passed it as such."""
    for name, column in edges.items():
        if str(name).lower() in ('edge_weight', *OTHER_WEIGHT_KEYS) and column.nunique() > 1:
            raise ValueError(
                f"The column {name!r} of 'edges' may hold their weights. Pass weight={name!r}, or "
                'else rename or drop it'
            )


def _read_weights(column: 'Series') -> Tensor:
    """Returns a float32 copy of the `[E]` weights, which must be finite and at least 0."""
    weights = as_tensor(str(column.name), column).float()
    if (is_bad := ~(weights.isfinite() & (weights >= 0))).any():
        row = int(is_bad.nonzero()[0])
        raise ValueError(
            f"The weights in '{column.name}' must be finite and at least 0 "
            f'(got {weights[row].item()} in the row {column.index[row]!r})'
        )
    return weights.clone()


def _store_edge_attr(
    data: Data, parsed: dict[Hashable, ParsedColumn], edge_index: Tensor, directed: bool
) -> None:
    """Sets `edge_attr`, its names in `link_columns`, and their columns in `link_origins`.

    The rows are in the order of the coalesced edges. A repeated edge gets the mean of its known
    values, or NaN if it has none. Categories are one-hot.
    """
    import pandas as pd

    _make_room(parsed)
    columns = [column for column in parsed.values() if column.note != LEFT_OUT]
    if lost := [column.name for column in columns if column.kind in TOKEN_KINDS]:
        raise ValueError(
            f"The columns {lost} of 'edges' hold text, tags or many categories, which 'edge_attr' "
            "cannot. Drop them, or make the edges a table of 'from_tables'"
        )
    features = {}
    for column in columns:
        name, one_hot = column.name, column.one_hot
        if one_hot is None or column.is_missing.all():
            numbers = 0 if column.numbers is None else column.numbers
            features[name, name] = np.where(column.is_missing, np.nan, numbers)
        else:
            for code, value in enumerate(one_hot.distinct):
                features[f'{name}={value}', name] = one_hot.codes == code
    if not features:
        return
    values = torch.from_numpy(np.stack([*features.values()], 1)).double()
    merge = coalesce if directed else to_undirected
    parts = [values.nan_to_num(0), (~values.isnan()).double()]
    _, (sums, counts) = merge(edge_index, parts, data.num_nodes)
    data.edge_attr = (sums / counts).float()
    data.link_columns = portable(pd.Index([name for name, _ in features]))
    data.link_origins = portable(pd.Index([origin for _, origin in features]))


def store_columns(data: Data, parsed: dict[Hashable, ParsedColumn]) -> None:
    """Sets `x`, and the values that travel beside it."""
    _make_room(parsed)
    if columns := [column for column in parsed.values() if column.kind]:
        _store_beside_x(data, columns)
        columns = [column for column in columns if column.note != LEFT_OUT]
        _store_x(data, [c for c in columns if c.one_hot is not None or c.numbers is not None])


def _make_room(parsed: dict[Hashable, ParsedColumn]) -> None:
    """Keeps the categories with the most values out of `x`, in place, if it would be too large."""
    one_hots = {name: c.one_hot for name, c in parsed.items() if c.one_hot and c.note != LEFT_OUT}
    size = 0
    for name in sorted(one_hots, key=lambda name: len(one_hots[name].distinct)):
        size += len(one_hots[name].codes) * len(one_hots[name].distinct)
        if size > MAX_ONE_HOT:
            kind = 'tags' if parsed[name].kind == 'tags' else 'large category'
            parsed[name] = parsed[name]._replace(kind=kind, one_hot=None)


def _store_x(data: Data, columns: list[ParsedColumn]) -> None:
    """Sets `x`, the `feature_names`, and the `feature_columns` that the features come from.

    The numbers and the one-hot categories come first, and then an indicator for each column that
    has missing values. Without any feature, nothing is set.
    """
    import pandas as pd

    features = []  # Each feature has its own name, and the name of its column.
    for column in columns:
        if column.one_hot is None:
            features.append((column.name, column.name))
        else:
            features += [(f'{column.name}={name}', column.name) for name in column.one_hot.distinct]
    incomplete = [column for column in columns if column.is_missing.any()]
    features += [(MISSING.format(column.name), column.name) for column in incomplete]
    if not features:
        return
    num_bytes = 4 * data.num_nodes * len(features)
    check_memory(f'{len(features):,} features', num_bytes, CPU, 'Drop or group categories.')

    x = np.zeros((data.num_nodes, len(features)), np.float32)
    start = 0
    for column in columns:
        if column.one_hot is None:
            x[:, start] = column.numbers
            start += 1
        else:
            rows = np.flatnonzero(~column.is_missing)
            x[rows, start + column.one_hot.codes[rows]] = 1
            start += len(column.one_hot.distinct)
    for i, column in enumerate(incomplete):
        x[:, start + i] = column.is_missing
    data.x = torch.from_numpy(x)
    data.feature_names = portable(pd.Index([name for name, _ in features]))
    data.feature_columns = portable(pd.Index([origin for _, origin in features]))


def _store_beside_x(data: Data, columns: list[ParsedColumn]) -> None:
    """Sets the unfitted values that travel beside `x`.

    `column_kinds` has a pair (name, kind) for each column. `column_values` has a level for each
    column with strings. Both are a pandas `MultiIndex`, which PyG passes on unchanged.
    `column_dates` and `column_details` have the dates, as `Dates.stored` and `Dates.detail`.
    `column_numbers` has the `exact_columns` in float64, as float32 is too coarse for them or as
    `x` leaves them out. `column_notes` has a pair for each entry of `Part.notes`.
    """
    import pandas as pd

    kinds = [(column.name, column.kind) for column in columns]
    data.column_kinds = portable_rows(kinds, ['column', 'kind'])
    if notes := [(column.name, column.note) for column in columns if column.note]:
        data.column_notes = portable_rows(notes, ['column', 'note'])
    strings = {column.name: column.strings for column in columns if column.strings is not None}
    if strings:
        # A first level of zeros keeps it a `MultiIndex` in a file, even for one column.
        levels = [[0], *(pd.Index(distinct, dtype=object) for _, distinct in strings.values())]
        codes = [np.zeros(data.num_nodes, np.int8), *(codes for codes, _ in strings.values())]
        index = pd.MultiIndex(levels, codes, names=[None, *strings], verify_integrity=False)
        data.column_values = portable(index)
    if all_dates := [column.dates for column in columns if column.dates is not None]:
        data.column_dates = torch.stack([dates.stored for dates in all_dates], dim=1)
        if any(dates.needs_detail for dates in all_dates):
            data.column_details = torch.stack([dates.detail for dates in all_dates], dim=1)
    exact = {}
    for column in columns:
        if column.numbers is not None and column.note == LEFT_OUT:
            exact[column.name] = np.where(column.is_missing, np.nan, column.numbers)
        elif column.numbers is not None and _needs_float64(column.numbers):
            exact[column.name] = column.numbers
    if exact:
        data.exact_columns = portable(pd.Index(list(exact)))
        data.column_numbers = torch.from_numpy(np.stack([*exact.values()], 1))


def _needs_float64(numbers: np.ndarray) -> bool:
    """Whether float32 would round `numbers` too much. A 0 may stand for a missing one."""
    if (numbers.astype(np.float32) == numbers).all():
        return False
    values = torch.from_numpy(numbers)
    return bool((values.abs() > EXACT_INTEGERS).any()) or is_coarse(values[values != 0])


def as_columns(names: Any) -> list[Any]:
    """Returns one column's name, or a list of them, as a list. A tuple is one name."""
    return names if isinstance(names, list) else [names]


def label_values(labels: Any) -> tuple[Tensor, Any]:
    """Returns `y` for a column or a frame of labels, and the names of its classes or outputs.

    Numbers stay as they are, with NaN where one is unknown. Names become class ids, with -1.
    """
    import pandas as pd

    if is_frame(labels):
        return _as_floats(as_tensor('y', labels)), portable(labels.columns)
    known = labels.dropna()
    is_categorical = isinstance(labels.dtype, pd.CategoricalDtype)
    are_names = is_categorical or as_array(known).dtype.kind not in 'iuf'
    if are_names and len(known) > 0:
        try:
            codes, names = pd.factorize(labels.astype(object), sort=True)
        except TypeError as error:
            raise ValueError(f"The labels in '{labels.name}' mix types: {error}") from None
        return torch.from_numpy(codes).long(), portable(pd.Index(list(names)))
    y = as_tensor('y', labels.astype(object) if are_names else labels)
    are_class_ids = not y.is_floating_point() and (y >= 0).all()
    return (y.long().clone() if are_class_ids else _as_floats(y)), None


def _as_floats(y: Tensor) -> Tensor:
    """Returns a copy of `y` in float32, or in float64 if its differences would be lost."""
    y = y.to(torch.double, copy=True)
    return y if is_coarse(y) else y.float()


def time_attributes(times: Dates | Tensor) -> dict[str, Any]:
    """Returns the attribute `time` of some nodes, and the detail and zone that their dates need."""
    if isinstance(times, Tensor):  # float32 stays, so that `fit` can tell that it has rounded.
        return {'time': times.clone() if times.is_floating_point() else times.long().clone()}
    time = times.stored if times.nanos.any() else torch.tensor(times.seconds)
    detail = times.detail if times.needs_detail else None
    attributes = {'time': time, 'time_detail': detail, 'time_zone': times.zone}
    return {key: value for key, value in attributes.items() if value is not None}
