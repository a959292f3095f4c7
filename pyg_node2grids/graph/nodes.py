"""The nodes of one type: their features, ids, masks and labels."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.utils import index_to_mask

from ..checks import as_array, as_tensor, is_frame, is_missing, naming
from ..features import RawFeatures, as_features
from ..features.schema import Part
from ..features.tokens import Strings
from ..tasks import UNKNOWN, Labels, plain_names
from ..tasks.base import joint_classes
from ..typing import Name, NodeSet, Store
from .dates import Dates
from .ids import aligned, has_ids, ids_of, node_names, read_nodes

HOMOGENEOUS = (
    "'to_homogeneous()' drops 'x', or pads it with NaN, unless every node type has a matrix 'x': "
    "pass the 'HeteroData' itself, or give each type one first."
)
WHOLE_GRAPHS = (
    '. It labels whole graphs, but only nodes are predicted. For graph classification, pool a '
    "net's output with 'global_mean_pool', as examples/graph_classification.py does"
)
# This matches the usual names of a split. Its one group is the part, such as 'train'.
SPLIT_KEY = re.compile(
    r'(?:is_|idx_|mask_)?(train|val|dev|test)(?:ing|id|idation)?(?:_?(?:masks?|idx|index|indices|ids?|nodes))?'
    r'|split(?:s|_idx)?',
    re.IGNORECASE,
)
# `from_pandas` leaves these attributes beside `x`, to describe it.
SCHEMA_KEYS = ('feature_names', 'feature_columns', 'column_kinds', 'column_values', 'exact_columns')
# PyG or this package gives these attributes a meaning.
KNOWN_KEYS = ('x', 'y', 'batch', 'n_id', 'adj_t', 'adj', 'time', 'input_time', 'ptr')
KNOWN_PREFIXES = ('edge_', 'node_', 'grid', 'column_', 'time_')


@dataclass(frozen=True)
class Nodes:
    """The nodes of one type, numbered through all graphs. Rows are read only when asked for.

    Attributes:
        stores: The attributes of the nodes in each graph.
        sizes: The number of nodes in each graph.
        name: The name of the type in a `HeteroData`.
    """

    stores: list[Store]
    sizes: list[int]
    name: str | None = None

    def __len__(self) -> int:
        return sum(self.sizes)

    @property
    def starts(self) -> list[int]:
        """The number of the first node of each graph."""
        return list(accumulate(self.sizes, initial=0))[:-1]

    def _graphs(self) -> Iterator[tuple[Store, int, int]]:
        """Yields the store, the size and the start of each graph."""
        return zip(self.stores, self.sizes, self.starts, strict=True)

    @cached_property
    def raw(self) -> RawFeatures:
        """The features of the nodes, as the graphs hold them."""
        with naming(self.name):
            return RawFeatures(list(map(features_in, self.stores, self.sizes)), self.name)

    def has(self, key: str) -> bool:
        """Returns whether the graphs have the attribute `key`, and raises if only some do."""
        has_key = [key in store for store in self.stores]
        if any(has_key) and not all(has_key):
            raise ValueError(f"Graph {has_key.index(False)} has no '{key}', but others do")
        return all(has_key)

    @property
    def has_ids(self) -> bool:
        """Whether all graphs have the ids that `from_pandas` leaves."""
        return all(map(has_ids, self.stores))

    @property
    def ids(self) -> Store:
        """The attributes that hold the user's ids, if there are any."""
        return ids_of(self.stores)

    def names(self, nodes: Tensor) -> Any:
        """Returns the user's ids of `nodes`, or else their rows, as a pandas `Index`."""
        import pandas

        if self.has_ids:
            return node_names(self.ids, nodes)
        return pandas.Index(nodes.numpy(), name='node')

    def under(self, key: str, split: int) -> Tensor:
        """Returns the nodes that the attribute `key` masks or lists.

        Of a mask of shape `[N, splits]`, the column `split` is read.
        """
        if not self.has(key):
            raise ValueError(f"No attribute '{key}' among {sorted(self.stores[0])}")
        parts = []
        for store, size, start in self._graphs():
            parts.append(read_nodes(key, store[key], store, size, split).cpu() + start)
        return torch.cat(parts)

    def select(self, nodes: NodeSet | None, split: int, name: str = 'nodes') -> Tensor:
        """Returns the nodes that the user's argument `name` stands for. `None` means all."""
        if nodes is None:
            return torch.arange(len(self))
        if isinstance(nodes, str) and (self.has(nodes) or not self.has_ids):
            return self.under(nodes, split).unique()
        return read_nodes(name, nodes, self.ids, len(self), split).cpu()

    def labels(self, nodes: Tensor) -> Labels:
        """Returns the labels of the sorted `nodes`, and reads no other label."""
        cuts = torch.searchsorted(nodes, torch.tensor(self.starts[1:], dtype=torch.long))
        parts = []
        for (store, size, start), ids in zip(self._graphs(), nodes.tensor_split(cuts), strict=True):
            if len(ids) > 0:
                parts.append(read_labels(store, size, ids - start)._replace(nodes=ids))
        # Without any nodes, the first graph still tells the form of the labels.
        labels = join_labels(parts) if parts else read_labels(self.stores[0], self.sizes[0], nodes)
        return labels._replace(name_of=self._name_of) if self.has_ids else labels

    def _name_of(self, nodes: Tensor) -> str:
        """Returns the id of the first of `nodes`. That of an example is an entity and a time."""
        (name,) = self.names(nodes[:1]).tolist()
        return (
            f'the node {name!r}'
            if not isinstance(name, tuple)
            else f'({", ".join(map(str, name))})'
        )

    def are_training(self, nodes: Tensor, split: int) -> Tensor:
        """Returns a mask `[n]` of the `nodes` under the `train_mask` of a graph with labels."""
        gives_labels = ['train_mask' in store and 'y' in store for store in self.stores]
        if not any(gives_labels):
            return torch.zeros(len(nodes), dtype=torch.bool)
        masks = []
        for store, size, has_mask in zip(self.stores, self.sizes, gives_labels, strict=True):
            mask = store['train_mask'] if has_mask else []
            # A plain mask is not scanned, so one node's latency does not grow with the graph.
            if not (isinstance(mask, Tensor) and (mask.dtype, mask.shape) == (torch.bool, (size,))):
                mask = index_to_mask(read_nodes('train_mask', mask, store, size, split), size)
            masks.append(mask)
        mask = masks[0] if len(masks) == 1 else torch.cat([mask.cpu() for mask in masks])
        return mask[nodes.to(mask.device)].cpu()

    def dates(self, column: str) -> list[Dates]:
        """Returns the dates of one column in each graph. A column may be without any value."""
        dates = []
        for store, part in zip(self.stores, self.raw.parts, strict=True):
            stored = [name for name, kind in part.kinds.items() if kind == 'date']
            seconds = torch.full((part.size,), torch.nan, dtype=torch.double)
            detail = None
            if column in stored and 'column_dates' in store:
                seconds = store['column_dates'][:, stored.index(column)]
                if 'column_details' in store:
                    detail = store['column_details'][:, stored.index(column)]
            elif part.size > 0 and (column not in part.strings or len(part.strings[column]()[1])):
                kind = part.kinds.get(column)
                now = 'is missing' if kind is None else f'holds {kind!r} values'
                raise ValueError(
                    f'The column {column!r} of {self.name!r} held dates in training, but {now}'
                )
            dates.append(Dates.of_stored(seconds, detail))
        return dates


def features_in(store: Store, size: int | None = None) -> Part:
    """Reads the `x` of one graph, with its names and the columns that are stored beside it."""
    x = None
    if 'x' in store:
        x = as_features(aligned('x', store['x'], store))
        if size not in (None, x.num_rows):
            raise ValueError(f"'x' has {x.num_rows} rows, but there are {size} nodes")
        size = x.num_rows

    hint = ''
    if 'node_type' in store:
        hint = f"{HOMOGENEOUS} To go on without features, delete 'data.node_type'"
    elif x is None and (others := node_attributes(store, size)):
        hint = (
            f"If {others} are features, stack them into 'data.x', or pass 'group_node_attrs' to "
            "'from_networkx'. If not, delete them"
        )
    names = _feature_names(store, 0 if x is None else x.width)
    kinds = dict(store['column_kinds'].tolist()) if 'column_kinds' in store else {}
    levels = store['column_values'].names if 'column_values' in store else ()
    strings = {name: cache(partial(_strings, store, i)) for i, name in enumerate(levels) if i > 0}
    exact = {}
    if 'exact_columns' in store:
        exact = dict(zip(store['exact_columns'], store['column_numbers'].t(), strict=True))
    marks_gaps = bool(kinds) or 'feature_columns' in store
    notes = dict(store['column_notes'].tolist()) if 'column_notes' in store else {}
    return Part(size or 0, x, names, kinds, strings, marks_gaps, exact, hint, notes)


def _feature_names(store: Store, width: int) -> list[tuple[str, str]] | None:
    """Returns the name of each feature and of its column, or `None` if there are no names."""
    if is_frame(store.get('x')):
        names = list(store['x'].columns)
        is_named = all(isinstance(name, str) for name in names) and len(set(names)) == width
        return [(str(name), str(name)) for name in names] if is_named else None
    has_names = 'feature_columns' in store and width > 0
    if not has_names and 'column_values' not in store and 'column_notes' not in store:
        return None
    if any(isinstance(store.get(key), list) for key in SCHEMA_KEYS) and 'batch' in store:
        raise TypeError("Pass the graphs of 'from_pandas' as a list, and not as a 'Batch'")
    pairs = []
    if has_names:
        pairs = list(zip(store['feature_names'], store['feature_columns'], strict=True))
    if len(pairs) > width:
        raise ValueError(
            f"'x' has {width} columns, but there are {len(pairs)} 'feature_names'. Drop columns "
            "from the table, before 'from_pandas'"
        )
    added = [f'added feature {i}' for i in range(width - len(pairs))]
    return [*pairs, *zip(added, added, strict=True)]


def _strings(store: Store, level: int) -> Strings:
    """Returns the strings of one column, which is a level of the `MultiIndex` `column_values`.

    That index has the rows of the whole table, and `node_row` finds each node among them.
    """
    values = store['column_values']
    codes = values.codes[level][store['node_row'].cpu().numpy()].astype(np.int64)
    codes[~store['node_has_name'].cpu().numpy()] = -1
    return Strings(codes, values.levels[level].to_numpy(object))


def node_attributes(store: Store, num_nodes: int | None) -> list[str]:
    """Returns the attributes that have a value for each node, but no meaning here.

    `from_networkx` leaves such attributes, and errors suggest them as features or labels.
    """
    keys = []
    for key, value in store.items():
        is_array = isinstance(value, (Tensor, np.ndarray, list)) and getattr(value, 'ndim', 1) > 0
        is_known = key in KNOWN_KEYS or key.startswith(KNOWN_PREFIXES) or key.endswith('_mask')
        if is_array and len(value) == num_nodes and not is_known:
            keys.append(key)
    return keys


def read_labels(store: Store, num_nodes: int, nodes: Tensor | None = None) -> Labels:
    """Reads the labels of `nodes` in one graph, or of all its nodes."""
    y: Any = aligned('y', store.get('y'), store)
    if y is None:
        others = node_attributes(store, num_nodes)
        hint = f". If one of {others} holds them, assign it to 'data.y'" if others else ''
        raise ValueError(f"The graph has no labels 'y'{hint}")
    if isinstance(y, list) and y and isinstance(y[0], np.ndarray) and len(y) != num_nodes:
        y = np.concatenate(y)  # PyG batches arrays into a list.
    y = as_array(y) if isinstance(y, (list, tuple)) else y
    shape = list(getattr(y, 'shape', ()))
    if len(shape) not in (1, 2) or shape[0] != num_nodes:
        num_graphs = len(store['ptr']) - 1 if 'ptr' in store else 1
        hint = WHOLE_GRAPHS if shape[:1] in ([], [num_graphs]) else ''
        raise ValueError(
            f"'y' must have one row for each of {num_nodes} nodes (got shape {shape}){hint}"
        )

    names = y.columns if is_frame(y) else store.get('class_names')
    if nodes is None:
        nodes = torch.arange(num_nodes)
    elif isinstance(y, Tensor):
        y = y.detach()[nodes.to(y.device)].cpu()
    else:
        y = getattr(y, 'iloc', y)[nodes.cpu().numpy()]

    if not isinstance(y, Tensor) and (array := as_array(y)).dtype.kind not in 'biuf':
        return Labels(nodes, *_factorize(array))
    values = as_tensor('y', y)
    if names is None or len(shape) == 2:
        fits = names is not None and len(names) == shape[1]
        return Labels(nodes, values, None, plain_names(names) if fits else None)
    if values.is_floating_point() and values.nan_to_num().frac().any():  # The names are stale.
        return Labels(nodes, values)
    values = values.nan_to_num(UNKNOWN).long().clamp(min=UNKNOWN)
    if (values >= len(names)).any():
        raise ValueError(f"'y' holds {int(values.max())}, but there are {len(names)} 'class_names'")
    return Labels(nodes, values, plain_names(names))


def _factorize(array: np.ndarray) -> tuple[Tensor, tuple[Name, ...]]:
    """Returns the position of each label among the sorted class names, and those names."""
    if array.size != len(array):
        raise ValueError("A 'y' of several columns must hold numbers, such as zeros and ones")
    array = array.reshape(-1).astype(str if array.dtype.kind == 'S' else array.dtype).astype(object)
    known = ~is_missing(array)
    labels = array[known].tolist()
    try:
        names = sorted(set(labels))
    except TypeError as error:
        raise ValueError(f"'y' mixes labels of different types: {error}") from None
    position = {name: i for i, name in enumerate(names)}
    codes = np.full(len(array), UNKNOWN)
    codes[known] = list(map(position.__getitem__, labels))
    return torch.from_numpy(codes), plain_names(names)


def join_labels(parts: Sequence[Labels]) -> Labels:
    """Concatenates the labels of several graphs, and numbers their class names alike."""
    if len(parts) == 1:
        return parts[0]
    classes = joint_classes(parts)
    values = [part.values for part in parts]
    if classes is not None:
        if any(part.classes is None and (part.values >= 0).any() for part in parts):
            raise ValueError("Some graphs have names as labels 'y', and others numbers")
        values = [part.renumbered(classes) for part in parts]
    if len({t.shape[1:].numel() for t in values}) > 1 or len({p.columns for p in parts}) > 1:
        raise ValueError("The graphs differ in the columns of 'y'")
    values = [t.reshape(len(t), *values[0].shape[1:]) for t in values]
    nodes = torch.cat([part.nodes for part in parts])
    return Labels(nodes, torch.cat(values), classes, parts[0].columns)
