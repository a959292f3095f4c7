"""Remembers which rows of a graph with times a model has learned from."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..files import checksum, stored_as
from .dates import CheckedDuration
from .graph import Graph
from .labels import Labelled
from .splitting import longest_gap


@stored_as('trained')
@dataclass(frozen=True)
class Trained:
    """The training rows of a model. Times are in seconds for dates, and else in their own unit.

    Attributes:
        until: The time of the last one.
        gap: How far their labels look ahead.
        size: The number of rows up to the last one in the training graph's order.
        times: A hash of the times of that many rows, which tells the same graph, even if it grows.
        rows: A hash of the rows under `train_mask`.
    """

    until: float
    gap: float = 0.0
    size: int = 0
    times: str = checksum(torch.zeros(0).double())
    rows: str = ''

    @classmethod
    def of(cls, train: Labelled, delay: CheckedDuration) -> 'Trained':
        """Returns the record of the training part of a split, for a model's `label_delay`."""
        graph, masked = train.graph, train.masked
        assert graph.times is not None
        times = _seconds(graph)
        until = float(times[train.nodes].max())
        ticks = graph.times.length('gap', longest_gap(graph, delay) or 0)
        gap = ticks / (graph.times.per_second or 1)
        size = int(masked.max()) + 1
        return cls(until, gap, size, checksum(times[:size]), checksum(masked))

    def after(self, earlier: 'Trained | None') -> 'Trained':
        """Returns the record of a model that had trained on the `earlier` rows before these."""
        if earlier is None:
            return self
        latest = self if self.until >= earlier.until else earlier
        return replace(latest, gap=max(self.gap, earlier.gap))

    def has_seen(self, graph: Graph, nodes: Tensor, split: int) -> Tensor:
        """Returns the `[n]` mask of the `nodes` whose labels training knew, in whole or in part.

        Those are the rows of the training period. But the training graph's own mask tells them
        exactly, and another graph has none, unless it is of tables, whose rows may have moved.
        """
        times = _seconds(graph)
        is_same_graph = checksum(times[: self.size]) == self.times
        if is_same_graph and graph.target.has('train_mask'):
            masked = graph.target.select('train_mask', split)
            if checksum(masked) == self.rows:
                return torch.isin(nodes, masked)
        # The subtraction rounds, so a row that is a whole gap later gets a little slack.
        is_early = (times[nodes] - self.until) <= self.gap * (1 - 1e-6)
        return is_early & (is_same_graph or graph.unit is not None)


def _seconds(graph: Graph) -> Tensor:
    assert graph.times is not None
    return graph.times.examples.double() / (graph.times.per_second or 1)
