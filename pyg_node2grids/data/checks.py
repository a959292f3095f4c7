"""Argument checks that the public entry points share."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.data import Data, HeteroData

from .arrays import as_tensor

MAX_NODES = 2**31 - 1  # Tables are stored as int32.
HETERO = (
    "The paper's grid has one type of node. For 'HeteroData', use 'GridEncoder' and 'GridNet', or "
    "an estimator, or call 'data.to_homogeneous()' first"
)


def check_int(name: str, value: object, low: int, high: float = math.inf) -> int:
    if isinstance(value, Tensor) and value.numel() == 1:  # As from `y.max() + 1`.
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        allowed = f'of at least {low}' if high == math.inf else f'from {low} to {high}'
        raise ValueError(f"'{name}' must be an integer {allowed} (got {value!r})")
    return int(value)


def check_float(name: str, value: object, high: float = math.inf) -> float:
    number = float(value) if isinstance(value, Real) and value is not True else math.nan
    if not (math.isfinite(number) and 0 <= number <= high):
        allowed = 'of at least 0' if high == math.inf else f'from 0 to {high}'
        raise ValueError(f"'{name}' must be a number {allowed} (got {value!r})")
    return number


def check_bool(name: str, value: object) -> bool:
    if not isinstance(value, (Integral, np.bool_)) or value not in (0, 1):
        raise ValueError(f"'{name}' must be True or False (got {value!r})")
    return bool(value)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise ValueError(f"'{name}' must be one of {list(choices)} (got {value!r})")


def check_ids(name: str, ids: Tensor, num_nodes: int, low: int = 0) -> int:
    """Checks that `ids` are node ids, and returns the largest (-1 if there is none)."""
    if ids.numel() == 0:
        return -1
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise ValueError(f"'{name}' must hold integer node ids (got {ids.dtype}): use .long()")
    least, most = map(int, ids.aminmax())
    if least < low or most >= num_nodes:
        raise ValueError(
            f"'{name}' holds the node id {least if least < low else most}, "
            f'but ids must be at least 0 and less than {num_nodes}'
        )
    return most


def as_node_ids(name: str, nodes: Any, num_nodes: int, split: int = 0) -> Tensor:
    """The one reader of node sets: ids, a mask, or column `split` of an `[N, splits]` mask."""
    nodes = as_tensor(name, sorted(nodes) if isinstance(nodes, (set, frozenset)) else nodes)
    is_as_long = nodes.dim() in (1, 2) and len(nodes) == num_nodes
    # PyTorch's own indexing reads uint8 as a mask too.
    if nodes.dtype in (torch.bool, torch.uint8):
        if not is_as_long or (nodes.dtype == torch.uint8 and (nodes > 1).any()):
            raise ValueError(
                f"The mask '{name}' is {nodes.dtype} of shape {list(nodes.shape)}, but must have "
                f'True or False for each of {num_nodes} nodes. For ids, use .long()'
            )
        masks = nodes if nodes.dim() == 2 else nodes[:, None]
        split = check_int('split', split, 0, masks.size(1) - 1) if nodes.dim() == 2 else 0
        return masks[:, split].nonzero().view(-1)
    could_be_ids = num_nodes <= 2 and nodes.dim() == 1 and not nodes.is_floating_point()
    if is_as_long and num_nodes and not could_be_ids:
        values = nodes.nan_to_num(0)
        if ((values == 0) | (values == 1)).all():
            raise ValueError(
                f"'{name}' has a 0 or 1 for each node, which would be read as ids. For a mask, "
                'fill any gaps and use .bool(), or .astype(bool)'
            )
    if nodes.dim() > 1:
        raise ValueError(
            f"'{name}' must be a boolean mask or a vector of node ids "
            f'(got {nodes.dtype} of shape {list(nodes.shape)})'
        )
    check_ids(name, nodes, num_nodes)
    return nodes.reshape(-1).long()


def check_graph(data: object, typed: bool = False) -> Data:
    """With `typed`, it may be a `HeteroData`."""
    if isinstance(data, HeteroData) and not typed:
        raise TypeError(HETERO)
    if not isinstance(data, (Data, HeteroData)):
        raise TypeError(f"Expected a 'Data' object (got '{type(data).__name__}')")
    return data


def as_graphs(data: Any, typed: bool = False) -> list[Data]:
    """Reads a graph, or each graph of a list or dataset, exactly once."""
    if isinstance(data, DataLoader):
        raise TypeError(
            "Pass the dataset, 'loader.dataset', and not a loader: batches are made here"
        )
    if not isinstance(data, (Data, HeteroData)) and hasattr(data, 'shape'):
        raise TypeError(
            f"Expected a graph (got '{type(data).__name__}'). 'from_pandas' makes one of tables. "
            "For scikit-learn's tools, pass them 'estimator.bind(data)', with node ids as 'X'"
        )
    if isinstance(data, (Data, HeteroData, dict)) or not hasattr(data, '__len__'):
        return [check_graph(data, typed)]
    if len(data) == 0:
        raise ValueError('Expected at least one graph (got an empty list or dataset)')
    return [check_graph(data[i], typed) for i in range(len(data))]


def node_attributes(graph: Data, num_nodes: int) -> list[str]:
    """Those with a value for each node and no meaning here, as `from_networkx` leaves them."""
    ours = ('x', 'y', 'batch', 'n_id', 'adj_t', 'adj', 'time', 'input_time')
    return [
        key
        for key, value in graph.items()
        if isinstance(value, (Tensor, np.ndarray, list))
        and getattr(value, 'ndim', 1) > 0
        and len(value) == num_nodes
        and key not in ours
        and not key.startswith(('edge_', 'node_', 'grid'))
        and not key.endswith('_mask')
    ]
