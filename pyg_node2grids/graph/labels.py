"""The labels that are read: those that `fit` learns from, and those that a model takes as input.

A split that would leak others is refused.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor
from torch_geometric.utils import index_to_mask

from ..checks import as_tensor, warn
from ..features import RawFeatures, Schema
from ..tasks import Classes, Labels, Regression, Task
from .graph import Graph
from .ids import aligned
from .nodes import SPLIT_KEY, Nodes

MIN_NODES, SAMPLE_NODES = 30, 2048
MAX_WIDTH, MAX_TABLE_WIDTH = 256, 4096  # Wider features are words or embeddings.
EQUAL = 1 - 1e-6  # A correlation.
SAMPLE_LABELS = 256
UNLIKELY = 0.001


class Labelled(NamedTuple):
    graph: Graph
    masked: Tensor  # The nodes under the mask, with a label or without.
    nodes: Tensor
    y: Tensor
    weight: Tensor | None  # Of each of `nodes`, with a mean of one.


class Split(NamedTuple):
    train: Labelled
    val: Labelled  # Without nodes if there is nothing to validate on.
    task: Task


def read_split(
    graph: Graph,
    val_graph: Graph | None,
    column: int,
    task: Task | Callable[[Sequence[Labels]], Task],
    sample_weight: ArrayLike | None = None,
) -> Split:
    """Reads the labels under the masks, and no other.

    Args:
        val_graph: The graph to validate on, if one was given. It may be `graph` itself.
        column: Which to take of masks of shape `[N, splits]`.
        task: That of an earlier fit, or a function that finds it from the labels.
        sample_weight: One for each node of `graph`. A label of weight zero is not read.
    """
    train_nodes = _training_nodes(graph.target, column, is_alone=val_graph is None)
    val_nodes = _validation_nodes((val_graph or graph).target, column, val_graph is not None)
    val_graph = val_graph or graph
    _check_overlaps(graph.target, train_nodes, val_nodes if val_graph is graph else None, column)

    sample_weight = aligned('sample_weight', sample_weight, graph.target.ids)
    train_labels, train_weights = _weighted_labels(graph.target, train_nodes, sample_weight)
    val_labels, val_weights = _weighted_labels(
        val_graph.target, val_nodes, sample_weight if val_graph is graph else None
    )
    if not isinstance(task, Task):
        task = task([train_labels, val_labels])
    train = _labelled(graph, train_nodes, train_labels, train_weights, task)
    val = _labelled(val_graph, val_nodes, val_labels, val_weights, task)
    if len(train.nodes) == 0:
        raise ValueError("No training node has a label: check 'train_mask' and 'y'")
    if len(val.nodes) == 0 < len(val.masked):
        raise ValueError("No validation node has a label: check 'val_mask' and 'y'")
    if not task.prior:
        task = task.with_prior(train.y, train.weight)
    return Split(train, val, task)


def _weighted_labels(
    target: Nodes, nodes: Tensor, sample_weight: ArrayLike | None
) -> tuple[Labels, Tensor]:
    """The labels and the weights of those of `nodes` that weigh anything."""
    if sample_weight is None:
        return target.labels(nodes), torch.ones(len(nodes))
    weights = read_weights(sample_weight, len(target), nodes)[nodes]
    return target.labels(nodes[weights > 0]), weights[weights > 0]


def _labelled(
    graph: Graph, masked: Tensor, labels: Labels, weights: Tensor, task: Task
) -> Labelled:
    y = task.encode(labels)
    if graph.target.has_ids and labels.classes is None and not isinstance(task, Regression):
        _check_negative_classes(labels.values, y)
    if isinstance(task, Classes) and (is_new := y >= task.out_channels).any():
        raise ValueError(
            f'Node {int(labels.nodes[is_new][0])} has a class that the fitted model does not know. '
            "Train anew, without 'warm_start'"
        )
    known = task.is_known(y)
    return Labelled(graph, masked, labels.nodes[known], y[known], relative(weights[known]))


def _check_negative_classes(values: Tensor, y: Tensor) -> None:
    """A table has a missing value for an unknown label, so its -1 is likely a class."""
    values = values.reshape(y.shape)
    lost = values[(values < 0) & (y < 0)]
    if len(lost) > 0:
        raise ValueError(
            f'{len(lost):,} labels are {lost.unique()[:5].long().tolist()}, and a negative number '
            "means unknown. If it is a class, convert the column with .astype('category'). If "
            'not, replace it with NaN'
        )


def _split_keys(target: Nodes, *parts: str | None) -> list[str]:
    """The attributes whose names say that they hold one of these parts of a split."""
    items = [item for part in target.stores for item in part.items()]
    keys = {key for key, value in items if _is_collection(value)}
    matches = [match for key in sorted(keys) if (match := SPLIT_KEY.fullmatch(key))]
    return [match[0] for match in matches if (match[1] and match[1].lower()) in parts]


def _is_collection(value: object) -> bool:
    return (
        hasattr(value, '__len__') and not isinstance(value, str) and getattr(value, 'ndim', 1) > 0
    )


def _training_nodes(target: Nodes, column: int, is_alone: bool) -> Tensor:
    if target.has('train_mask'):
        return target.under('train_mask', column).unique()
    if keys := _split_keys(target, 'train', 'val', 'dev', 'test', None):
        raise ValueError(
            f"There is {keys} but no 'train_mask', so held-out labels would be trained on. "
            "Store the training nodes as 'train_mask', or see 'T.RandomNodeSplit'"
        )
    if len(target.stores) == 1 and is_alone:
        target.labels(torch.arange(0))  # `RandomNodeSplit` does nothing without `y`.
        raise ValueError(
            "The graph has no 'train_mask'. Split its nodes first, with 'split_nodes' or "
            "'T.RandomNodeSplit()'"
        )
    return torch.arange(len(target))


def _validation_nodes(target: Nodes, column: int, is_apart: bool) -> Tensor:
    if target.has('val_mask'):
        return target.under('val_mask', column).unique()
    if is_apart and (keys := _split_keys(target, 'val', 'dev', 'test', None)):
        raise ValueError(
            f"'val_data' has {keys} but no 'val_mask', so all its labels would be validated on. "
            "Store the validation nodes as 'val_mask'"
        )
    if keys := _split_keys(target, 'val', 'dev'):
        raise ValueError(f"There is {keys} but no 'val_mask'. Store it as that, or delete it")
    return torch.arange(len(target) if is_apart else 0)


def _check_overlaps(target: Nodes, train: Tensor, val: Tensor | None, column: int) -> None:
    masks = {'train_mask': train} | ({} if val is None else {'val_mask': val})
    with suppress(ValueError, TypeError):  # Training does not need it.
        masks['test_mask'] = target.under('test_mask', column)
    for first, second in combinations(masks, 2):
        if count := int(index_to_mask(masks[first], len(target))[masks[second]].sum()):
            raise ValueError(
                f"'{first}' and '{second}' overlap in {count} nodes, so scores would be too high. "
                'Take those nodes out of one, or delete a mask that is not needed'
            )


def read_weights(sample_weight: Any, size: int, used: Tensor | None = None) -> Tensor:
    """Float64 `[size]`. Only the values at `used`, or else all, must be valid."""
    weights = as_tensor('sample_weight', sample_weight).detach().cpu().double()
    if weights.shape not in ((size,), (size, 1)):
        raise ValueError(
            f"'sample_weight' must have one value for each of {size} nodes "
            f'(got shape {list(weights.shape)})'
        )
    weights = weights.reshape(size)
    used = torch.arange(size) if used is None else used
    is_valid = weights.isfinite() & (weights >= 0)
    if len(bad := used[~is_valid[used]]) > 0:
        raise ValueError(
            "'sample_weight' must be finite and at least 0 "
            f'(got {weights[bad[0]].item()} in row {int(bad[0])})'
        )
    if len(used) > 0 and not weights[used].any():
        raise ValueError("'sample_weight' is zero for all training nodes or all validation nodes")
    return weights


def relative(weights: Tensor) -> Tensor | None:
    """Float32 with a mean of one, so that their unit changes nothing. `None` if all are equal."""
    if len(weights) == 0 or (weights == weights[0]).all():
        return None
    return (weights / weights.mean()).float()


@torch.no_grad()
def warn_of_copied_target(
    table: RawFeatures, schema: Schema, nodes: Tensor, y: Tensor, task: Task
) -> None:
    """Of a feature that is the target in another form, as every score would then be perfect."""
    x = table.read(schema)[0]
    if len(nodes) < MIN_NODES or x.width > (MAX_TABLE_WIDTH if schema.names else MAX_WIDTH):
        return
    stride = -(-len(nodes) // SAMPLE_NODES)
    rows = x.take(nodes[::stride]).dense().cpu().double()
    y = y[::stride]
    is_copy = (
        _gives_classes(rows, y) if isinstance(task, Classes) else _is_linear(rows, task.targets(y))
    )
    columns = list(schema.values().values())
    if names := list(dict.fromkeys(columns[i] for i in is_copy.nonzero().view(-1).tolist())):
        warn(
            f"The features {names[:5]} are a copy of the target 'y', so scores will be too high. "
            'Drop them, unless they are known before the label is'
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


def known_labels(target: Nodes, nodes: Tensor, task: Task, split: int | None) -> Tensor:
    """`Task.as_input` of the sorted `nodes`, `[n, c + 1]`, with zeros outside `train_mask`.

    It is made on the device of `nodes`. Without a `split`, labels count whatever the masks.
    """
    known = torch.zeros(len(nodes), task.out_channels + 1, device=nodes.device)
    nodes = nodes.cpu()
    try:
        at = torch.arange(len(nodes) if target.has('y') else 0)
        if split is not None:
            at = target.are_training(nodes, split).nonzero().view(-1)
        if len(at) == 0:
            return known
        y = task.encode(target.labels(nodes[at]))
    except (ValueError, TypeError) as error:
        raise type(error)(
            f"The model reads the known labels, but cannot: {error}. Mend them, or delete 'y'"
        ) from None
    if isinstance(task, Classes) and (is_new := y >= task.out_channels).any():
        warn(
            f"{int(is_new.sum())} labels under 'train_mask' are of classes that the model does "
            'not know, and are not used as input'
        )
        y = y.masked_fill(is_new, task.unknown)
    is_one_class = isinstance(task, Classes) and len(y[y >= 0].unique()) == 1
    if is_one_class and split is not None and _reports_one_class(target, task, split):
        return known
    size = max(2**22 // task.out_channels, 1)
    for rows, part in zip(at.split(size), y.split(size), strict=True):
        known[rows.to(known.device)] = task.as_input(part.to(known.device))
    return known


def _reports_one_class(target: Nodes, task: Task, split: int) -> bool:
    """Whether chance cannot explain that all known labels are equal, as where only fraud is known.

    A net would take each label nearby for evidence.
    """
    if not task.prior:
        return False
    for stride in (max(len(target) // SAMPLE_LABELS, 1), 1):  # A sample mostly settles it.
        nodes = torch.arange(0, len(target), stride)
        try:
            y = task.encode(target.labels(nodes[target.are_training(nodes, split)]))
        except (ValueError, TypeError):  # Of a label that no prediction here reads.
            return False
        y = y[(y >= 0) & (y < task.out_channels)]
        if len(y.unique()) > 1:
            return False
    return task.prior[int(y[0])] ** len(y) < UNLIKELY
