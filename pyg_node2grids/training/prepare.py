"""What `fit` learns from. It is made once, and does not depend on the net or the optimiser."""

import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.utils import index_to_mask

from ..checks import check_memory
from ..devices import CPU
from ..features import Features, Scaler
from ..selection import Slots
from ..tasks import UNKNOWN, Task, task_of
from .graphs import Graphs, Selection


class Labelled(NamedTuple):
    graphs: Graphs
    masked: Tensor  # The nodes under the mask, with a label or without.
    nodes: Tensor
    y: Tensor


class Labels(NamedTuple):
    train: Labelled
    val: Labelled  # Without nodes if there is nothing to validate on.
    task: Task


@dataclass(frozen=True)
class NodeSet:
    x: Features  # Unscaled.
    nodes: Tensor  # [n]
    slots: Slots
    y: Tensor | None = None  # [n] or [n, c]

    def __len__(self) -> int:
        return len(self.nodes)


@dataclass(frozen=True)
class Problem:
    task: Task
    scaler: Scaler
    train: NodeSet  # The labelled nodes, then the pool that consistency training draws from.
    num_labelled: int
    val: NodeSet | None

    def fingerprint(self) -> int:
        """A checksum of the nodes, their slots and labels, and a few rows of features."""
        first = self.train.nodes[: min(self.num_labelled, 16)]
        crc = zlib.crc32(self.train.x.take(first).dense().detach().float().cpu().numpy().tobytes())
        for part, count in ((self.train, self.num_labelled), (self.val, None)):
            for t in () if part is None else (part.nodes, part.slots.ids, part.y):
                crc = crc if t is None else zlib.crc32(t[:count].cpu().numpy().tobytes(), crc)
        return crc


def read_split(data: Any, val_data: Any, split: int) -> Labels:
    """The training and validation labels. No other label is read."""
    graphs = Graphs(data)
    if len(graphs.graphs) == 1 and val_data is None and not graphs.has('train_mask'):
        raise ValueError(
            "The graph has no 'train_mask'. Split its nodes first, with 'T.RandomNodeSplit()'"
        )
    if graphs.has('val_mask') and not graphs.has('train_mask'):
        raise ValueError("There is a 'val_mask' but no 'train_mask': see 'T.RandomNodeSplit'")
    train = Labelled(graphs, *graphs.labelled('train_mask', split))
    if len(train.nodes) == 0:
        raise ValueError("No training node has a label: check 'train_mask' and 'y'")

    val_graphs = graphs if val_data is None else Graphs(val_data)
    val = Labelled(graphs, train.nodes[:0], train.nodes[:0], train.y[:0])
    if val_data is not None or graphs.has('val_mask'):
        val = Labelled(val_graphs, *val_graphs.labelled('val_mask', split))
        if len(val.nodes) == 0 < len(val.masked):
            raise ValueError("No validation node has a label: check 'val_mask' and 'y'")
    if (graphs.x.width, train.y.shape[1:]) != (val_graphs.x.width, val.y.shape[1:]):
        raise ValueError(
            f"'data' has {graphs.x.width} features and labels of shape {list(train.y.shape)}, "
            f"but 'val_data' has {val_graphs.x.width} and {list(val.y.shape)}"
        )
    return Labels(train, val, task_of(torch.cat([train.y, val.y])))


def check_outputs_fit(task: Task, values_per_output: int) -> None:
    check_memory(
        f"A net for {task.out_channels:,} classes, the largest value of 'y' plus one,",
        16 * task.out_channels * values_per_output,
        CPU,
        'Number the classes from 0 without gaps.',
    )


def prepare(
    labels: Labels,
    selection: Selection,
    device: torch.device,
    *,
    train_slots: int,
    scaling: str,
    inductive: bool,
    with_pool: bool,
) -> Problem:
    """Training nodes get `train_slots` slots, which leaves spare ones if some are to be dropped."""
    train, val, task = labels
    graphs = train.graphs
    within = index_to_mask(train.masked, graphs.x.num_rows) if inductive else None
    scaler = Scaler.fit(scaling, graphs.survey(within))
    if val.graphs is not graphs:
        val.graphs.survey()

    pool = train.masked if inductive else torch.arange(graphs.x.num_rows)
    nodes = torch.cat([train.nodes, pool]) if with_pool else train.nodes
    y = train.y.new_full((len(nodes), *train.y.shape[1:]), UNKNOWN)
    y[: len(train.y)] = train.y

    # One selection serves all nodes that see the same graph. A wider table only adds columns.
    shared = val.nodes if val.graphs is graphs and not inductive else val.nodes[:0]
    wide = selection._replace(k=train_slots)
    slots = graphs.select(wide, torch.cat([nodes, shared]), device, within)
    val_slots = slots[len(nodes) :].narrow(selection.k)
    if len(shared) < len(val.nodes):
        val_slots = val.graphs.select(selection, val.nodes, device)
    return Problem(
        task,
        scaler,
        NodeSet(graphs.x, nodes, slots[: len(nodes)], y),
        len(train.nodes),
        NodeSet(val.graphs.x, val.nodes, val_slots, val.y) if len(val.nodes) else None,
    )
