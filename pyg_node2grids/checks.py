"""Argument checks that the public entry points share."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

MAX_NODES = 2**31 - 1  # Tables are stored as int32.
HETERO = "'HeteroData' is not supported: call 'data.to_homogeneous()' first"


def check_int(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, Tensor) and value.numel() == 1:  # As from `y.max() + 1`.
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        allowed = f'of at least {low}' if high == math.inf else f'from {low} to {high}'
        raise ValueError(f"'{name}' must be an integer {allowed} (got {value!r})")
    return int(value)


def check_float(name: str, value: Any, high: float = math.inf) -> float:
    if not isinstance(value, Real) or not (math.isfinite(value) and 0 <= float(value) <= high):
        allowed = 'of at least 0' if high == math.inf else f'from 0 to {high}'
        raise ValueError(f"'{name}' must be a number {allowed} (got {value!r})")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in list(choices):
        raise ValueError(f"'{name}' must be one of {list(choices)} (got {value!r})")


def check_ids(name: str, ids: Tensor, num_nodes: int, low: int = 0) -> int:
    """Checks that `ids` are node ids, and returns the largest (-1 if there is none)."""
    if ids.numel() == 0:
        return -1
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise ValueError(f"'{name}' must hold integer node ids (got {ids.dtype})")
    least, most = map(int, ids.aminmax())
    if least < low or most >= num_nodes:
        raise ValueError(
            f"'{name}' holds the node id {least if least < low else most}, "
            f'but ids must be at least 0 and less than {num_nodes}'
        )
    return most


def as_node_ids(name: str, nodes: Any, num_nodes: int, split: int = 0) -> Tensor:
    """Turns ids, a mask, or column `split` of an `[N, splits]` mask into int64 ids."""
    nodes = torch.as_tensor(nodes)
    # PyTorch's own indexing reads uint8 as a mask too.
    if nodes.dtype in (torch.bool, torch.uint8):
        if nodes.dim() not in (1, 2) or len(nodes) != num_nodes:
            raise ValueError(
                f"The mask '{name}' has shape {list(nodes.shape)}, but there are {num_nodes} nodes"
            )
        masks = nodes if nodes.dim() == 2 else nodes[:, None]
        split = check_int('split', split, 0, masks.size(1) - 1) if nodes.dim() == 2 else 0
        return masks[:, split].nonzero().view(-1)
    if nodes.dim() > 1:
        raise ValueError(
            f"'{name}' must be a boolean mask or a vector of node ids "
            f'(got {nodes.dtype} of shape {list(nodes.shape)})'
        )
    check_ids(name, nodes, num_nodes)
    if name.endswith('_mask') and len(nodes) == num_nodes > 2 and int(nodes.max()) <= 1:
        raise ValueError(f"'{name}' holds only 0 and 1, which would be read as ids: use .bool()")
    return nodes.reshape(-1).long()


def check_graph(data: Any) -> Data:
    if isinstance(data, HeteroData):
        raise TypeError(HETERO)
    if not isinstance(data, Data):
        raise TypeError(f"Expected a 'Data' object (got '{type(data).__name__}')")
    return data


def as_graphs(data: Any) -> list[Data]:
    """Reads a graph, or each graph of a list or dataset, exactly once."""
    if isinstance(data, (Data, HeteroData)) or not hasattr(data, '__len__'):
        return [check_graph(data)]
    if len(data) == 0:
        raise ValueError('Expected at least one graph (got an empty list or dataset)')
    return [check_graph(data[i]) for i in range(len(data))]


def node_labels(graph: Data, num_nodes: int) -> Tensor:
    if graph.y is None:
        raise ValueError("A graph has no labels 'y'")
    y = torch.as_tensor(graph.y)
    if y.dim() not in (1, 2) or len(y) != num_nodes:
        raise ValueError(
            f"'y' must have one row for each of {num_nodes} nodes (got shape {list(y.shape)})"
        )
    return y


def free_memory(device: torch.device) -> int:
    """The bytes that can still be allocated on `device`."""
    if device.type == 'cuda':
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    try:  # A container's limit is not part of the host's figure.
        limit = int(Path('/sys/fs/cgroup/memory.max').read_text())
    except (OSError, ValueError):
        return int(free)
    used = psutil.Process().memory_info()
    return int(min(free, limit - (used.rss - used.shared)))


def check_memory(what: str, num_bytes: int, device: torch.device, cure: str) -> None:
    # Asking the system takes longer than a small allocation does.
    if num_bytes > 2**26 and num_bytes > (free := free_memory(device)):
        raise MemoryError(
            f'{what} needs {num_bytes / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB '
            f"are free on '{device}'. {cure}"
        )
