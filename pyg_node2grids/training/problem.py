"""What `fit` learns from: the training, validation and unlabelled nodes."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..checks import check_memory
from ..features import Features
from .feed import Feed
from .graphs import Graphs
from .scaling import Scaler
from .settings import Settings


@dataclass(frozen=True)
class NodeSet:
    feed: Feed
    nodes: Tensor  # [n]
    neighbors: Tensor  # [n, k], or wider if neighbours are to be dropped.
    y: Tensor  # [n] or [n, c]; empty for unlabelled nodes.

    @classmethod
    def of(cls, feed: Feed, nodes: Tensor, neighbors: Tensor, y: Tensor) -> 'NodeSet':
        home = feed.x.device
        return cls(feed, nodes.to(home), neighbors.to(home), y.to(feed.device))

    def __len__(self) -> int:
        return len(self.nodes)


@dataclass(frozen=True)
class Problem:
    settings: Settings  # With no 'auto' left.
    train: NodeSet
    unlabelled: NodeSet  # Empty without consistency training.
    val: NodeSet | None
    scaler: Scaler
    out_channels: int
    x: Features  # Unscaled.

    @property
    def multi_label(self) -> bool:
        return self.train.y.dim() == 2

    def fingerprint(self) -> int:
        """A checksum of the nodes, their slots and labels, and a few rows of features."""
        sample = self.x.take(self.train.nodes[:16]).dense().detach().float()
        crc = zlib.crc32(sample.cpu().numpy().tobytes())
        for part in [self.train] if self.val is None else [self.train, self.val]:
            for t in (part.nodes, part.neighbors, part.y):
                crc = zlib.crc32(t.cpu().numpy().tobytes(), crc)
        return crc


def build_problem(data: Any, val_data: Any, s: Settings, device: torch.device) -> Problem:
    graphs = Graphs(data, s)
    if len(graphs.graphs) == 1 and val_data is None and not graphs.has('train_mask'):
        raise ValueError(
            "The graph has no 'train_mask'. Split its nodes first, with 'T.RandomNodeSplit()'"
        )
    if graphs.has('val_mask') and not graphs.has('train_mask'):
        raise ValueError("There is a 'val_mask' but no 'train_mask': see 'T.RandomNodeSplit'")
    masked, train, train_y = graphs.labelled('train_mask')
    if len(train) == 0:
        raise ValueError("No training node has a label: check 'train_mask' and 'y'")

    s = s.resolved(len(train))

    val_graphs = graphs if val_data is None else Graphs(val_data, s)
    val, val_y = train[:0], train_y[:0]
    if val_data is not None or graphs.has('val_mask'):
        val_masked, val, val_y = val_graphs.labelled('val_mask')
        if len(val) == 0 < len(val_masked):
            raise ValueError("No validation node has a label: check 'val_mask' and 'y'")
    if (graphs.x.width, train_y.shape[1:]) != (val_graphs.x.width, val_y.shape[1:]):
        raise ValueError(
            f"'data' has {graphs.x.width} features and labels of shape {list(train_y.shape)}, "
            f"but 'val_data' has {val_graphs.x.width} and {list(val_y.shape)}"
        )
    out_channels = _num_outputs(torch.cat([train_y, val_y]), s)
    graphs.check_finite()
    if val_graphs is not graphs:
        val_graphs.check_finite()

    within = masked if s.inductive else None
    scaler = Scaler.fit(s.scaling, graphs.x, within)
    pool = train[:0]
    if s.consistency > 0:
        pool = masked if s.inductive else torch.arange(graphs.x.num_rows)

    # One selection serves all nodes that see the same graph. A wider table only adds columns.
    shared = val if val_graphs is graphs and not s.inductive else val[:0]
    width = math.ceil(s.k * (1 + 2 * s.neighbor_dropout / (1 - s.neighbor_dropout)))
    table = graphs.select(torch.cat([train, pool, shared]), width, device, within)
    train_rows, pool_rows, val_rows = table.split([len(train), len(pool), len(shared)])
    if len(shared) < len(val):
        val_rows = val_graphs.select(val, s.k, device)

    feed = val_feed = Feed(graphs.x, scaler, s, device, len(table) * s.epochs)
    if val_graphs is not graphs:
        val_feed = Feed(val_graphs.x, scaler, s, device, len(val) * s.epochs)
    return Problem(
        s,
        NodeSet.of(feed, train, train_rows, train_y),
        NodeSet.of(feed, pool, pool_rows, train_y[:0]),
        NodeSet.of(val_feed, val, val_rows[:, : s.k], val_y) if len(val) else None,
        scaler,
        out_channels,
        graphs.x,
    )


def _num_outputs(y: Tensor, s: Settings) -> int:
    if y.dim() == 2:
        return y.size(1)
    count = max(int(y.max()) + 1, 2)
    check_memory(
        f"A net for {count:,} classes, the largest value of 'y' plus one,",
        16 * count * (s.hidden_channels + s.batch_size),
        torch.device('cpu'),
        'Number the classes from 0 without gaps.',
    )
    return count
