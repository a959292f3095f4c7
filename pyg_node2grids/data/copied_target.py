"""Warns of a feature that is the target in another form, as every score would then be perfect."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tasks import Classes, Task
from .graph import Graph

MIN_NODES, MAX_NODES = 30, 2048
MAX_WIDTH, MAX_TABLE_WIDTH = 256, 4096  # Wider features are words or embeddings.
EQUAL = 1 - 1e-6  # A correlation.


@torch.no_grad()
def warn_of_copied_target(graph: Graph, nodes: Tensor, y: Tensor, task: Task) -> None:
    """`y` has the labels of `nodes`, as `task` encodes them."""
    schema = graph.inputs.schema
    max_width = MAX_WIDTH if schema is None else MAX_TABLE_WIDTH
    if len(nodes) < MIN_NODES or graph.x.width > max_width:
        return
    stride = -(-len(nodes) // MAX_NODES)
    x = graph.x.take(nodes[::stride]).dense().cpu().double()
    y = y[::stride]
    is_copy = _gives_classes(x, y) if isinstance(task, Classes) else _is_linear(x, task.targets(y))
    columns = is_copy.nonzero().view(-1).tolist()
    if not columns:
        return
    names = [f'x[{i}]' if schema is None else schema.values()[i][1] for i in columns]
    warnings.warn(
        f"The features {list(dict.fromkeys(names))[:5]} are a copy of the target 'y', so scores "
        'will be too high. Drop them, unless they are known before the label is',
        stacklevel=5,
    )


def _gives_classes(x: Tensor, y: Tensor) -> Tensor:
    """`[f]`: the features that have one value a class, if together they tell all classes apart."""
    classes, at = y.unique(return_inverse=True)
    one_of_each = x[torch.zeros_like(classes).scatter_(0, at, torch.arange(len(y)))]
    follows = (x == one_of_each[at]).all(0) & (x != x[0]).any(0)
    if not follows.any() or 3 * len(classes) > len(y):
        return torch.zeros_like(follows)
    return follows & (len(one_of_each[:, follows].unique(dim=0)) == len(classes))


def _is_linear(x: Tensor, targets: Tensor) -> Tensor:
    """`[f]`: the features that are a column of `targets` in other units."""
    is_whole = ~targets.isnan().any(1)
    if is_whole.sum() < MIN_NODES:
        return torch.zeros(x.size(1), dtype=torch.bool)
    x, targets = (
        F.normalize(t - t.mean(0), dim=0) for t in (x[is_whole], targets[is_whole].double())
    )
    return ((x.t() @ targets).abs() > EQUAL).any(1)
