"""Reads the labels that `fit` learns from, and those that a model takes as input.

A split that would leak held-out labels is refused.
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
from .splitting import check_negative_quantities

# These bound the search for a feature that is a copy of the target.
MIN_NODES, SAMPLE_NODES = 30, 2048
MAX_WIDTH, MAX_TABLE_WIDTH = 256, 4096  # Wider features are words or embeddings.
COPY_CORRELATION = 1 - 1e-6
COINCIDENCES = 4  # So many nodes can stand out in both a feature and the target by chance.
# These belong to the test of whether only one class is ever reported.
SAMPLE_LABELS = 256
SIGNIFICANCE = 0.001


class Labelled(NamedTuple):
    """The training part or the validation part of a split.

    Attributes:
        graph: The graph that the nodes are in.
        masked: All nodes under the mask, with a label or without.
        nodes: The `[n]` masked nodes that have a label and a weight above zero.
        y: Their labels, as the task encodes them.
        weight: Their weights `[n]` with a mean of one, or `None` if all are equal.
    """

    graph: Graph
    masked: Tensor
    nodes: Tensor
    y: Tensor
    weight: Tensor | None


class Split(NamedTuple):
    """The labels of a fit, and its task. `val` has no nodes if there is nothing to validate on."""

    train: Labelled
    val: Labelled
    task: Task


def read_split(
    graph: Graph,
    val_graph: Graph | None,
    column: int,
    task: Task | Callable[[Sequence[Labels]], Task],
    sample_weight: ArrayLike | None = None,
) -> Split:
    """Reads the labels under the training and validation masks, and no other label.

    Args:
        val_graph: The graph to validate on, if one was given. It may be `graph` itself.
        column: The column to take of masks of shape `[N, splits]`.
        task: The task of an earlier fit, or a function that finds the task from the labels.
        sample_weight: A weight for each node of `graph`. A label of weight zero is not read.
    """
    has_val_data = val_graph is not None
    val_graph = val_graph or graph
    train_nodes = _training_nodes(graph.target, column, has_val_data)
    val_nodes = _validation_nodes(val_graph.target, column, has_val_data)
    _check_overlaps(graph.target, train_nodes, val_nodes if val_graph is graph else None, column)

    sample_weight = aligned('sample_weight', sample_weight, graph.target.ids)
    train_labels, train_weights = _weighted_labels(graph.target, train_nodes, sample_weight)
    val_sample_weight = sample_weight if val_graph is graph else None
    val_labels, val_weights = _weighted_labels(val_graph.target, val_nodes, val_sample_weight)
    if not isinstance(task, Task):
        task = task([train_labels, val_labels])
    if isinstance(task, Regression):
        check_negative_quantities(graph, train_nodes)
    train = _encoded(graph, train_nodes, train_labels, train_weights, task)
    val = _encoded(val_graph, val_nodes, val_labels, val_weights, task)
    if len(train.nodes) == 0:
        raise ValueError("No training node has a label: check 'train_mask' and 'y'")
    if len(val.nodes) == 0 and len(val.masked) > 0:
        raise ValueError("No validation node has a label: check 'val_mask' and 'y'")
    if not task.prior:
        task = task.with_prior(train.y, train.weight)
    return Split(train, val, task)


def _weighted_labels(target: Nodes, nodes: Tensor, sample_weight: Any) -> tuple[Labels, Tensor]:
    """Returns the labels and the weights of those `nodes` whose weight is above zero."""
    if sample_weight is None:
        return target.labels(nodes), torch.ones(len(nodes))
    weights = read_weights(sample_weight, len(target), nodes)[nodes]
    return target.labels(nodes[weights > 0]), weights[weights > 0]


def _encoded(graph: Graph, masked: Tensor, labels: Labels, weights: Tensor, task: Task) -> Labelled:
    """Encodes `labels` for `task`, and keeps the nodes whose label is known."""
    y = task.encode(labels)
    if graph.target.has_ids and labels.classes is None and not isinstance(task, Regression):
        _check_negative_classes(labels.values, y)
    if isinstance(task, Classes) and (is_new := y >= task.out_channels).any():
        raise ValueError(
            f'The fitted model does not know the class of {labels.name_of(labels.nodes[is_new])}. '
            "Train anew, without 'warm_start'"
        )
    known = task.is_known(y)
    return Labelled(graph, masked, labels.nodes[known], y[known], relative(weights[known]))


def _check_negative_classes(values: Tensor, y: Tensor) -> None:
    """Raises if a negative label in a graph of `from_pandas` would be read as unknown.

    A table marks an unknown label as missing, so its -1 is probably a class.
    """
    values = values.reshape(y.shape)
    lost = values[(values < 0) & (y < 0)]
    if len(lost) > 0:
        raise ValueError(
            f'{len(lost):,} labels are {lost.unique()[:5].long().tolist()}, and a negative number '
            "means unknown. If it is a class, convert the column with .astype('category'). If "
            'not, replace it with NaN'
        )


def _split_keys(target: Nodes, *parts: str | None) -> list[str]:
    """Returns the attributes whose names say that they hold one of these `parts` of a split.

    The part `None` stands for a name such as 'split', which may hold all parts.
    """
    keys = {key for store in target.stores for key, value in store.items() if _is_collection(value)}
    matches = filter(None, map(SPLIT_KEY.fullmatch, sorted(keys)))
    return [match[0] for match in matches if (match[1] and match[1].lower()) in parts]


def _is_collection(value: object) -> bool:
    is_scalar = isinstance(value, str) or getattr(value, 'ndim', 1) == 0
    return hasattr(value, '__len__') and not is_scalar


def _training_nodes(target: Nodes, column: int, has_val_data: bool) -> Tensor:
    """Returns the nodes under `train_mask`, or all nodes if whole graphs are for training."""
    if target.has('train_mask'):
        return target.under('train_mask', column).unique()
    if keys := _split_keys(target, 'train', 'val', 'dev', 'test', None):
        raise ValueError(
            f"There is {keys} but no 'train_mask', so held-out labels would be trained on. "
            "Store the training nodes as 'train_mask', or see 'T.RandomNodeSplit'"
        )
    if len(target.stores) == 1 and not has_val_data:
        # A missing `y` is reported first, because `RandomNodeSplit` does nothing without one.
        target.labels(torch.arange(0))
        raise ValueError(
            "The graph has no 'train_mask'. Split its nodes first, with 'split_nodes' or "
            "'T.RandomNodeSplit()'"
        )
    return torch.arange(len(target))


def _validation_nodes(target: Nodes, column: int, has_val_data: bool) -> Tensor:
    """Returns the nodes under `val_mask`. Without one, that is all of `val_data`, or else none."""
    if target.has('val_mask'):
        return target.under('val_mask', column).unique()
    if has_val_data and (keys := _split_keys(target, 'val', 'dev', 'test', None)):
        raise ValueError(
            f"'val_data' has {keys} but no 'val_mask', so all its labels would be validated on. "
            "Store the validation nodes as 'val_mask'"
        )
    if keys := _split_keys(target, 'val', 'dev'):
        raise ValueError(f"There is {keys} but no 'val_mask'. Store it as that, or delete it")
    return torch.arange(len(target) if has_val_data else 0)


def _check_overlaps(target: Nodes, train: Tensor, val: Tensor | None, column: int) -> None:
    """Raises if a node is under two of the masks. `val` is `None` if it is in another graph."""
    masks = {'train_mask': train} if val is None else {'train_mask': train, 'val_mask': val}
    with suppress(ValueError, TypeError):  # Training does not need a valid `test_mask`.
        masks['test_mask'] = target.under('test_mask', column)
    for first, second in combinations(masks, 2):
        if count := int(index_to_mask(masks[first], len(target))[masks[second]].sum()):
            raise ValueError(
                f"'{first}' and '{second}' overlap in {count} nodes, so scores would be too high. "
                'Take those nodes out of one, or delete a mask that is not needed'
            )


def read_weights(sample_weight: Any, size: int, used: Tensor | None = None) -> Tensor:
    """Returns `sample_weight` as float64 `[size]`.

    If `used` is given, only its rows are checked.
    """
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
    """Returns `weights` as float32 with a mean of one, or `None` if all are equal.

    The unit in which the user gave them then changes nothing.
    """
    if len(weights) == 0 or (weights == weights[0]).all():
        return None
    return (weights / weights.mean()).float()


@torch.no_grad()
def check_for_copied_target(
    raw: RawFeatures, schema: Schema, nodes: Tensor, y: Tensor, task: Task
) -> None:
    """Refuses target leakage: a feature that is the target `y` of `nodes` in another form."""
    x = raw.read(schema)[0]
    if len(nodes) < MIN_NODES or x.width > (MAX_TABLE_WIDTH if schema.names else MAX_WIDTH):
        return
    sample = torch.arange(0, len(nodes), -(-len(nodes) // SAMPLE_NODES))
    if isinstance(task, Classes):  # An even sample could miss a rare class.
        rarest = y.bincount()[y].topk(MIN_NODES, largest=False).indices
        sample = torch.cat([sample, rarest]).unique()
    rows = x.take(nodes[sample]).dense().cpu().double()
    if isinstance(task, Classes):
        is_copy = _determines_classes(rows, y[sample])
    else:
        is_copy = _is_linear(rows, task.targets(y[sample]))
    columns = list(schema.values().values())
    if names := list(dict.fromkeys(columns[i] for i in is_copy.nonzero().view(-1).tolist())):
        raise ValueError(
            f"The features {names[:5]} are a copy of the target 'y', so scores would be too high. "
            'Drop them. If they are known before the label is, look the label up from them where '
            "they are present, or make 'y' its difference from them"
        )


def _determines_classes(x: Tensor, y: Tensor) -> Tensor:
    """Returns a mask `[f]` of the features that are constant within each class, but not overall.

    The mask is all false unless those features together tell all classes apart, on more nodes than
    chance would. Neither the largest class nor the first node of another is evidence.
    """
    classes, at, sizes = y.unique(return_inverse=True, return_counts=True)
    one_of_each = x[torch.zeros_like(classes).scatter_(0, at, torch.arange(len(y)))]
    follows = (x == one_of_each[at]).all(0) & (x != x[0]).any(0)
    evidence = len(y) - int(sizes.max()) - (len(classes) - 1)
    if not follows.any() or 3 * len(classes) > len(y) or evidence < COINCIDENCES:
        return torch.zeros_like(follows)
    return follows & (len(one_of_each[:, follows].unique(dim=0)) == len(classes))


def _is_linear(x: Tensor, targets: Tensor) -> Tensor:
    """Returns a mask `[f]` of the features that are an affine function of a column of `targets`."""
    is_whole = ~targets.isnan().any(1)
    if is_whole.sum() < MIN_NODES:
        return torch.zeros(x.size(1), dtype=torch.bool)
    correlations = _winsorized(x[is_whole]).t() @ _winsorized(targets[is_whole].double())
    return (correlations.abs() > COPY_CORRELATION).any(1)


def _winsorized(values: Tensor) -> Tensor:
    """Returns the columns of `values`, `[n, f]`, centred and of length one, with extremes clipped.

    Otherwise one outlier that two columns share would make them perfectly correlated.
    """
    low = values.topk(COINCIDENCES + 1, dim=0, largest=False).values[-1]
    high = values.topk(COINCIDENCES + 1, dim=0).values[-1]
    values = values.clamp(low, high)
    return F.normalize(values - values.mean(0), dim=0)


def known_labels(target: Nodes, nodes: Tensor, task: Task, split: int | None) -> Tensor:
    """Returns the labels of the sorted `nodes` as input for a net, with shape `[n, c + 1]`.

    The rows are those of `Task.as_input`, on the device of `nodes`. A node outside column `split`
    of `train_mask` gets zeros. If `split` is `None`, all labels count, whatever the masks.
    """
    table, row_of = label_table(target, nodes, task, split)
    return table.index_select(0, row_of)


def label_table(
    target: Nodes, nodes: Tensor, task: Task, split: int | None
) -> tuple[Tensor, Tensor]:
    """Returns `known_labels` as a table `[t, c + 1]`, and the int32 `[n]` row of each node in it.

    The last row is zeros, and stands for no label. The nodes of one class share a row.
    """
    at, y = _known(target, nodes.cpu(), task, split)
    rows = torch.arange(len(y))
    if isinstance(task, Classes):
        y, rows = y.unique(return_inverse=True)
    table = torch.zeros(len(y) + 1, task.out_channels + 1, device=nodes.device)
    size = max(2**22 // task.out_channels, 1)
    for start in range(0, len(y), size):
        part = y[start : start + size].to(nodes.device)
        table[start : start + len(part)] = task.as_input(part)
    row_of = torch.full((len(nodes),), len(y), dtype=torch.int32)
    return table, row_of.index_put_((at,), rows.int()).to(nodes.device)


def _known(target: Nodes, nodes: Tensor, task: Task, split: int | None) -> tuple[Tensor, Tensor]:
    """Returns the positions of those `nodes` whose labels are input, and their encoded labels."""
    try:
        at = torch.arange(len(nodes) if target.has('y') else 0)
        if split is not None:
            at = target.are_training(nodes, split).nonzero().view(-1)
        if len(at) == 0:
            return at, at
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
        return at[:0], y[:0]
    is_known = task.is_known(y)
    return at[is_known], y[is_known]


def _reports_one_class(target: Nodes, task: Task, split: int) -> bool:
    """Returns whether all known labels are equal, and the prior makes that too unlikely for chance.

    This happens with positive-unlabelled data, as where only fraud is ever reported. A net would
    take each label nearby for evidence.
    """
    if not task.prior:
        return False
    for stride in (max(len(target) // SAMPLE_LABELS, 1), 1):  # A sample usually has two classes.
        nodes = torch.arange(0, len(target), stride)
        try:
            y = task.encode(target.labels(nodes[target.are_training(nodes, split)]))
        except (ValueError, TypeError):  # The bad label is one that no prediction here reads.
            return False
        y = y[(y >= 0) & (y < task.out_channels)]
        if len(y.unique()) > 1:
            return False
    return task.prior[int(y[0])] ** len(y) < SIGNIFICANCE
