"""Stores the parsed columns, labels and times of a table as the attributes of a graph."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import coalesce, to_undirected

from ..checks import as_array, as_tensor, is_frame
from ..devices import CPU, check_memory
from ..features.schema import EXACT_INTEGERS, LEFT_OUT, MISSING, is_coarse
from ..features.tokens import TOKEN_KINDS
from ..graph.dates import Dates
from ..graph.ids import portable, portable_rows
from .kinds import ParsedColumn

if TYPE_CHECKING:
    from pandas import Index

MAX_ONE_HOT = 2**26  # The categories of one table get at most this many entries of `x`.


def named_nodes(ids: 'Index') -> Data:
    """Returns a graph without edges or features, with one node for each of `ids`."""
    data = Data(num_nodes=len(ids), node_names=portable(ids))
    data.node_row = torch.arange(len(ids))
    data.node_has_name = torch.ones(len(ids), dtype=torch.bool)
    return data


def store_edge_attr(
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
