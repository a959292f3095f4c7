"""Reads the training and validation labels, and refuses a split that would leak others."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..tasks import Classes, Task
from ..typing import Graphs
from .graph import Graph, Inputs
from .labels import Labels

SPLIT_KEY = re.compile(
    r'(?:is_|idx_|mask_)?(train|val|dev|test)(?:ing|id|idation)?(?:_?(?:masks?|idx|index|indices|ids?|nodes))?'
    r'|split(?:s|_idx)?',
    re.IGNORECASE,
)


class Labelled(NamedTuple):
    graph: Graph
    masked: Tensor  # The nodes under the mask, with a label or without.
    nodes: Tensor
    y: Tensor


class Split(NamedTuple):
    train: Labelled
    val: Labelled  # Without nodes if there is nothing to validate on.
    task: Task


def read_split(
    data: Graphs,
    val_data: Graphs | None,
    column: int,
    task: Task | Callable[[Sequence[Labels]], Task],
    inputs: Inputs | None = None,
) -> Split:
    """Reads the labels under the masks, and no other.

    Args:
        column: Which to take of masks of shape `[N, splits]`.
        task: That of an earlier fit, or a function that finds it from the labels.
        inputs: The features of an earlier fit.
    """
    graph = data if isinstance(data, Graph) else Graph(data, inputs)
    train_nodes = _training_nodes(graph, column, is_alone=val_data is None)
    val_graph = graph if val_data is None else Graph(val_data, graph.inputs)
    val_nodes = _validation_nodes(val_graph, column, is_apart=val_data is not None)
    is_same_graph = val_data is None or val_data is data
    _warn_of_overlaps(graph, train_nodes, val_nodes if is_same_graph else None, column)

    labels = [graph.labels(train_nodes), val_graph.labels(val_nodes)]
    if not isinstance(task, Task):
        task = task(labels)
    train = _labelled(graph, labels[0], task)
    val = _labelled(val_graph, labels[1], task)
    if len(train.nodes) == 0:
        raise ValueError("No training node has a label: check 'train_mask' and 'y'")
    if len(val.nodes) == 0 < len(val.masked):
        raise ValueError("No validation node has a label: check 'val_mask' and 'y'")
    if not task.prior:
        task = task.with_prior(train.y)
    return Split(train, val, task)


def _labelled(graph: Graph, labels: Labels, task: Task) -> Labelled:
    y = task.encode(labels)
    if isinstance(task, Classes) and (is_new := y >= task.out_channels).any():
        raise ValueError(
            f'Node {int(labels.nodes[is_new][0])} has a class that the fitted model does not know. '
            "Train anew, without 'warm_start'"
        )
    known = task.is_known(y)
    return Labelled(graph, labels.nodes, labels.nodes[known], y[known])


def _split_keys(graph: Graph, *parts: str | None) -> list[str]:
    """The attributes whose names say that they hold one of these parts of a split."""
    items = [item for part in graph.parts for item in part.items()]
    keys = {key for key, value in items if _is_collection(value)}
    matches = [match for key in sorted(keys) if (match := SPLIT_KEY.fullmatch(key))]
    return [match[0] for match in matches if (match[1] and match[1].lower()) in parts]


def _is_collection(value: object) -> bool:
    return (
        hasattr(value, '__len__') and not isinstance(value, str) and getattr(value, 'ndim', 1) > 0
    )


def _training_nodes(graph: Graph, column: int, is_alone: bool) -> Tensor:
    if graph.has('train_mask'):
        return graph.masked('train_mask', column)
    if keys := _split_keys(graph, 'train', 'val', 'dev', 'test', None):
        raise ValueError(
            f"There is {keys} but no 'train_mask', so held-out labels would be trained on. "
            "Store the training nodes as 'train_mask', or see 'T.RandomNodeSplit'"
        )
    if len(graph.parts) == 1 and is_alone:
        graph.labels(torch.arange(0))  # `RandomNodeSplit` does nothing without `y`.
        raise ValueError(
            "The graph has no 'train_mask'. Split its nodes first, with 'split_nodes' or "
            "'T.RandomNodeSplit()'"
        )
    return torch.arange(graph.num_nodes)


def _validation_nodes(graph: Graph, column: int, is_apart: bool) -> Tensor:
    if graph.has('val_mask'):
        return graph.masked('val_mask', column)
    if is_apart and (keys := _split_keys(graph, 'val', 'dev', 'test', None)):
        raise ValueError(
            f"'val_data' has {keys} but no 'val_mask', so all its labels would be validated on. "
            "Store the validation nodes as 'val_mask'"
        )
    if keys := _split_keys(graph, 'val', 'dev'):
        warnings.warn(
            f"{keys} is ignored, so nothing is validated. Store it as 'val_mask'", stacklevel=2
        )
    return torch.arange(graph.num_nodes if is_apart else 0)


def _warn_of_overlaps(graph: Graph, train: Tensor, val: Tensor | None, column: int) -> None:
    is_training = torch.zeros(graph.num_nodes, dtype=torch.bool).index_fill_(0, train, True)
    if val is not None and (count := int(is_training[val].sum())):
        warnings.warn(
            f"'val_mask' and 'train_mask' overlap in {count} nodes, so the validation score is "
            'too high',
            stacklevel=2,
        )
    try:
        count = int(is_training[graph.masked('test_mask', column)].sum())
    except (ValueError, TypeError):  # Training does not need it.
        return
    if count:
        warnings.warn(
            f"'test_mask' and 'train_mask' overlap in {count} nodes, so a test score is too high",
            stacklevel=2,
        )
