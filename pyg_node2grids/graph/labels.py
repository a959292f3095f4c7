"""The one reader of `y`. It converts only the rows that it is asked for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from ..checks import as_array, as_tensor, is_frame, is_missing, node_attributes
from ..tasks import UNKNOWN, Labels, plain_names
from ..tasks.base import joint_classes
from ..typing import Name
from .ids import aligned


def read_labels(graph: Data, num_nodes: int, nodes: Tensor | None = None) -> Labels:
    """The labels of `nodes`, or of all."""
    y: Any = aligned('y', graph.y, graph)
    if y is None:
        others = node_attributes(graph, num_nodes)
        hint = f". If one of {others} holds them, assign it to 'data.y'" if others else ''
        raise ValueError(f"The graph has no labels 'y'{hint}")
    if isinstance(y, list) and y and isinstance(y[0], np.ndarray) and len(y) != num_nodes:
        y = np.concatenate(y)  # PyG batches arrays into a list.
    y = as_array(y) if isinstance(y, (list, tuple)) else y
    shape = list(getattr(y, 'shape', ()))
    if len(shape) not in (1, 2) or shape[0] != num_nodes:
        raise ValueError(f"'y' must have one row for each of {num_nodes} nodes (got shape {shape})")

    names = y.columns if is_frame(y) else getattr(graph, 'class_names', None)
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
    if array.size != len(array):
        raise ValueError("A 'y' of several columns must hold numbers, such as zeros and ones")
    array = array.reshape(-1).astype(str if array.dtype.kind == 'S' else array.dtype).astype(object)
    known = ~is_missing(array)
    found = array[known].tolist()
    try:
        names = sorted(set(found))
    except TypeError as error:
        raise ValueError(f"'y' mixes labels of different types: {error}") from None
    position = {name: i for i, name in enumerate(names)}
    codes = np.full(len(array), UNKNOWN)
    codes[known] = list(map(position.__getitem__, found))
    return torch.from_numpy(codes), plain_names(names)


def join_labels(parts: Sequence[Labels]) -> Labels:
    if len(parts) == 1:
        return parts[0]
    classes = joint_classes(parts)
    values = [part.values for part in parts]
    if classes is not None:
        if any(part.classes is None and (part.values >= 0).any() for part in parts):
            raise ValueError("Some graphs have names as labels 'y', and others numbers")
        values = [
            torch.full((len(part.nodes),), UNKNOWN)
            if part.classes is None
            else part.renumbered(classes)
            for part in parts
        ]
    if len({t.shape[1:].numel() for t in values}) > 1 or len({p.columns for p in parts}) > 1:
        raise ValueError("The graphs differ in the columns of 'y'")
    values = [t.reshape(len(t), *values[0].shape[1:]) for t in values]
    nodes = torch.cat([part.nodes for part in parts])
    return Labels(nodes, torch.cat(values), classes, parts[0].columns)
