"""Maps between the user's ids of nodes and their rows, and aligns pandas objects by those ids.

`from_pandas` leaves three attributes. `node_names` has all ids of the table. `node_row` has each
node's position among them, and follows the nodes into a subgraph. `node_has_name` is false for a
node that a transform has added, because transforms pad with zeros.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..checks import as_array, as_node_ids, is_frame
from ..typing import Store

if TYPE_CHECKING:
    from pandas import Index

ID_KEYS = ('node_names', 'node_row', 'node_has_name')
EXAMPLES = 5  # An error shows at most this many ids.
PLAIN_TYPES = {str, int, float, bool, type(None)}


def has_ids(store: Store) -> bool:
    """Returns whether `store` has the ids of `from_pandas`.

    A plain list named `node_names`, such as a user's own or that of a `Batch`, does not count.
    """
    return 'node_row' in store and hasattr(store.get('node_names'), 'get_indexer')


def positions(index: 'Index', ids: 'Index') -> np.ndarray:
    """Returns the position of each of `ids` in the unique `index`, or -1 where it is absent.

    Large integers match exactly.
    """
    are_large = [_is_large(index), _is_large(ids)]
    if any(are_large) and index.dtype != ids.dtype:  # pandas would compare them as floats.
        return index.astype(object).get_indexer(ids.astype(object))
    return index.get_indexer(ids)


def _is_large(ids: 'Index') -> bool:
    """Returns whether `ids` has integers too large for a float to tell apart.

    Raises:
        ValueError: If such ids are floats already, and so have lost digits.
    """
    values = getattr(ids, 'categories', ids)
    if values.dtype == object and values.inferred_type == 'floating':
        values = values.astype(float)
    if values.dtype.kind not in 'iuf' or values.isna().all():
        return False
    is_float = values.dtype.kind == 'f'
    limit = 2**24 if is_float and values.dtype.itemsize == 4 else 2**53
    if -limit < values.min() and values.max() < limit:
        return False
    if is_float:
        where = '' if ids.name is None else f' in {ids.name!r}'
        raise ValueError(
            f'The ids{where} are floats of up to {np.abs(values).max():.3g}, which have lost their '
            "last digits. One blank cell does that: read them again with dtype='Int64' or str"
        )
    return True


def node_names(store: Store, nodes: Tensor) -> 'Index':
    """Returns the ids of the rows `nodes`. A node that was not in the table has a missing id."""
    nodes = nodes.to(store['node_row'].device)
    names = store['node_names'][store['node_row'][nodes].cpu().numpy()]
    if 'node_has_name' not in store or store['node_has_name'][nodes].all():
        return names
    return names.to_flat_index().astype(object).where(store['node_has_name'][nodes].cpu().numpy())


def _all_names(store: Store) -> 'Index':
    return node_names(store, torch.arange(len(store['node_row'])))


def ids_of(stores: Sequence[Store]) -> Store:
    """Returns one store with the ids of the nodes of all graphs.

    It has none if any graph lacks ids.
    """
    if len(stores) == 1:
        return stores[0]
    if not all(has_ids(store) for store in stores):
        return {}
    first, *others = map(_all_names, stores)
    names = first.append(others)
    return {'node_names': names, 'node_row': torch.arange(len(names))}


def _rows_of(store: Store, ids: 'Index') -> np.ndarray:
    """Returns the row of each of `ids`, or -1 for an unknown id."""
    places = positions(store['node_names'], ids)
    node_row = store['node_row'].cpu().numpy()
    is_named = store['node_has_name'].cpu().numpy() if 'node_has_name' in store else None
    known = places[places >= 0]
    is_in_place = (known < len(node_row)).all() and (node_row[known] == known).all()
    if is_in_place and (is_named is None or is_named[known].all()):
        return places  # This shortcut keeps one node's latency independent of the graph's size.
    rows = np.arange(len(node_row)) if is_named is None else np.flatnonzero(is_named)
    lookup = np.full(len(store['node_names']) + 1, -1)
    lookup[node_row[rows]] = rows
    return lookup[places]


def read_nodes(name: str, nodes: Any, store: Store, num_nodes: int, split: int = 0) -> Tensor:
    """Returns the rows that `nodes` stands for, which may be a mask, rows or the user's ids.

    Masks and integers are read by `as_node_ids`. A pandas `Index`, and values that are not numbers,
    are ids.
    """
    if _is_pandas(nodes) and as_array(nodes).dtype.kind == 'b':
        nodes = aligned(name, nodes, store, fill=False)
    if not has_ids(store):
        return as_node_ids(name, nodes, num_nodes, split)

    ids = _as_ids(nodes, store['node_names'])
    if ids is None:
        return _as_rows(name, nodes, store, num_nodes, split)
    if not store['node_names'].is_unique:
        raise ValueError(f"'{name}' holds ids, but the graphs share some. Pass one graph at a time")
    rows = _rows_of(store, ids)
    if (rows < 0).any():
        raise ValueError(f"'{name}' holds unknown ids: {ids[rows < 0][:EXAMPLES].tolist()}")
    return torch.from_numpy(rows).long()


def _as_ids(nodes: Any, names: 'Index') -> 'Index | None':
    """Returns `nodes` as an `Index` of ids, or `None` if they are rows or a mask."""
    import pandas

    if isinstance(nodes, Tensor):
        return None
    if isinstance(nodes, pandas.Index):
        return None if nodes.dtype == bool else nodes
    if isinstance(nodes, (set, frozenset)):
        nodes = sorted(nodes)
    has_tuples = len(names) > 0 and isinstance(names[0], tuple)
    if has_tuples and isinstance(nodes, (list, tuple)) and len(nodes) > 0:
        if isinstance(nodes[0], tuple):
            return pandas.Index(list(nodes))
        if isinstance(nodes, tuple):
            return pandas.Index([nodes])
    values = as_array(nodes).reshape(-1)
    return None if values.dtype.kind in 'biuf' else pandas.Index(values)


def _as_rows(name: str, nodes: Any, store: Store, num_nodes: int, split: int) -> Tensor:
    """Reads `nodes` as a mask or as rows, and raises if they could as well be ids of other nodes.

    A tensor always means rows.
    """
    import pandas

    names = store['node_names']
    is_plain = not isinstance(nodes, Tensor) and as_array(nodes).dtype.kind != 'b'
    if is_plain and 'forecast' in store and names.levels[0].dtype.kind in 'iuf' and np.size(nodes):
        raise ValueError(
            f"The integers in '{name}' may be ids of entities, or rows of examples. For an entity, "
            "call 'forecast(..., entities=...)', or pass pairs of its id and a time. For rows, "
            'pass a tensor or a mask'
        )
    if getattr(names, 'categories', names).inferred_type not in ('integer', 'floating'):
        return as_node_ids(name, nodes, num_nodes, split)
    cure = "For ids, pass a 'pandas.Index' of them"
    try:
        rows = as_node_ids(name, nodes, num_nodes, split)
    except ValueError as error:
        raise ValueError(f'{error}. Plain integers are rows. {cure}') from None
    if not is_plain or not names.is_unique:
        return rows

    asked = rows.cpu().numpy()
    as_ids = _rows_of(store, pandas.Index(asked))
    if (differs := (as_ids >= 0) & (as_ids != asked)).any():
        row = int(asked[differs][0])
        (row_id,) = node_names(store, torch.tensor([row])).tolist()
        raise ValueError(
            f"{row} in '{name}' is the id of one node, and the row of that with the id {row_id}. "
            f'{cure}. For rows, pass a tensor or a mask'
        )
    return rows


def _is_pandas(value: object) -> bool:
    return hasattr(value, 'iloc')


def aligned(name: str, values: Any, store: Store, fill: Any = np.nan) -> Any:
    """Returns a Series or DataFrame in the order of the graph's ids, with `fill` for absent ids.

    Any other value is returned as it is, and so is a pandas object whose index does not hold these
    ids.
    """
    if not _is_pandas(values) or not (has_ids(store) or is_frame(store.get('x'))):
        return values
    import pandas

    ids = _all_names(store) if has_ids(store) else store['x'].index
    index = values.index
    if index.equals(ids):
        return values
    is_plain_range = index.name is None and index.equals(pandas.RangeIndex(len(ids)))
    if not index.is_unique:
        if has_ids(store) and index.isin(ids).any():
            raise ValueError(f"The index of '{name}' has duplicate ids")
        return values

    at = positions(index, ids)
    num_found = int((at >= 0).sum())
    if num_found == 0 or (is_plain_range and num_found < len(ids)):
        return values
    if is_plain_range:
        raise ValueError(
            f"'{name}' has the index 0, 1, 2 and so on, and those are the graph's ids in another "
            "order. If it is in the order of the rows, pass '.to_numpy()'. If the index holds ids, "
            """name it, as with '.rename_axis("id")'"""
        )
    return values.reset_index(drop=True).reindex(at, fill_value=fill)


def portable(index: 'Index') -> 'Index':
    """Returns an equal index of the same type that is pickled as plain values.

    pandas' own pickles name its internals, which `torch.load` and PyG's datasets refuse. The hooks
    are set on this one object, so no other index is affected.
    """
    index = index.copy()
    vars(index)['__reduce_ex__'] = partial(_reduce, index)
    vars(index)['__deepcopy__'] = lambda memo: portable(index)
    return index


def portable_rows(rows: Iterable[tuple[Any, ...]], names: Sequence[str]) -> 'Index':
    """Returns the rows of a small table as a `portable` `MultiIndex`, which PyG passes on."""
    import pandas

    return portable(pandas.MultiIndex.from_tuples(list(rows), names=names))


def _reduce(index: 'Index', protocol: int) -> Any:
    """Tells pickle how to rebuild `index`.

    Ids of an unusual type, such as UUIDs, are left to pandas.
    """
    levels = [_plain_level(index.get_level_values(i)) for i in range(index.nlevels)]
    names = list(index.names)
    types = set(map(type, names)).union(*(map(type, values) for values, _ in levels))
    if types <= PLAIN_TYPES and restore_index(levels, names).equals(index):
        return restore_index, (levels, names)
    return index.__reduce__()


def _plain_level(level: 'Index') -> tuple[list[Any], str]:
    """Returns the values of one level of an index as a list, and the name of its dtype."""
    is_time = level.dtype.kind in 'mM'
    return (level.astype(str) if is_time else level).tolist(), str(level.dtype)


def restore_index(levels: list[tuple[list[Any], str]], names: list[Any]) -> 'Index':
    """Rebuilds a `portable` index from its pickle.

    Users' files name this function, so moving it needs an entry in `compat/old_names.json`.
    """
    import pandas

    parts = [pandas.Index(values, dtype=dtype) for values, dtype in levels]
    index = parts[0] if len(parts) == 1 else pandas.MultiIndex.from_arrays(parts)
    return portable(index.set_names(names))


torch.serialization.add_safe_globals([restore_index])
