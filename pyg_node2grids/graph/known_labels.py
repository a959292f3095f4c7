"""The labels that a model may read as input."""

import torch
from torch import Tensor
from torch_geometric.utils import index_to_mask

from ..checks import warn
from ..tasks import Classes, Task
from .graph import Graph, Subgraph
from .ids import read_nodes

SAMPLE_NODES = 256
UNLIKELY = 0.001


def known_labels(graph: Graph, nodes: Tensor, task: Task, split: int | None) -> Tensor:
    """`Task.as_input` of the sorted `nodes`, `[n, c + 1]`, with zeros outside `train_mask`.

    It is made on the device of `nodes`. Without a `split`, labels count whatever the masks.
    """
    if isinstance(graph, Subgraph):
        return known_labels(graph.whole, graph.origin[nodes.cpu()].to(nodes.device), task, split)
    known = torch.zeros(len(nodes), task.out_channels + 1, device=nodes.device)
    nodes = nodes.cpu()
    try:
        if split is None:
            at = torch.arange(len(nodes) if graph.has('y') else 0)
        else:
            at = _is_training(graph, nodes, split).nonzero().view(-1)
        if len(at) == 0:
            return known
        y = task.encode(graph.labels(nodes[at]))
    except (ValueError, TypeError) as error:  # A prediction does not need them.
        warn(f'No labels are used as input. {error}')
        return known
    if isinstance(task, Classes) and (is_new := y >= task.out_channels).any():
        warn(
            f"{int(is_new.sum())} labels under 'train_mask' are of classes that the model does "
            'not know, and are not used as input'
        )
        y = y.masked_fill(is_new, task.unknown)
    if isinstance(task, Classes) and split is not None and len(y[y >= 0].unique()) == 1:
        _warn_of_one_class(graph, task, split)
    size = max(2**22 // task.out_channels, 1)
    for rows, part in zip(at.split(size), y.split(size), strict=True):
        known[rows.to(known.device)] = task.as_input(part.to(known.device))
    return known


def _warn_of_one_class(graph: Graph, task: Classes, split: int) -> None:
    """Where only one class is reported, the net takes every label nearby for evidence."""
    if not task.prior:
        return
    for stride in (max(graph.num_nodes // SAMPLE_NODES, 1), 1):  # A sample mostly settles it.
        nodes = torch.arange(0, graph.num_nodes, stride)
        try:
            y = task.encode(graph.labels(nodes[_is_training(graph, nodes, split)]))
        except (ValueError, TypeError):  # Of a label that no prediction here reads.
            return
        y = y[(y >= 0) & (y < task.out_channels)]
        if len(y.unique()) > 1:
            return
    only = int(y[0])
    if task.prior[only] ** len(y) < UNLIKELY:
        name = only if task.names is None else task.names[only]
        warn(
            f"All {len(y):,} labels under 'train_mask' are of the class {name!r}, unlike in "
            'training, so predictions lean to it. Give labels of every class, or none, by '
            "deleting 'train_mask'"
        )


def _is_training(graph: Graph, nodes: Tensor, split: int) -> Tensor:
    gives_labels = ['train_mask' in part and 'y' in part for part in graph.parts]
    if not any(gives_labels):
        return torch.zeros(len(nodes), dtype=torch.bool)
    masks = []
    for part, size, has_mask in zip(graph.parts, graph.sizes, gives_labels, strict=True):
        mask = part['train_mask'] if has_mask else []
        # A plain mask is not scanned, so that one node's latency is not the graph's size.
        if not (isinstance(mask, Tensor) and (mask.dtype, mask.shape) == (torch.bool, (size,))):
            mask = index_to_mask(read_nodes('train_mask', mask, part, size, split), size)
        masks.append(mask)
    mask = masks[0] if len(masks) == 1 else torch.cat([mask.cpu() for mask in masks])
    return mask[nodes.to(mask.device)].cpu()
