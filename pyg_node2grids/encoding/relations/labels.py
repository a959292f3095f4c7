"""The source of the blocks of labels, along the paths that return to the type to predict.

A node's own label must not come back to it. So the labelled nodes are dealt into folds, and along a
path that could return to it, a node reads the labels of the other folds only.
"""

import torch
from torch import Tensor

from ...features import distinct
from ...graph import known_labels
from ...tasks import Task
from .hops import Hop, allocate
from .paths import Metapath
from .reader import Reader

MAX_FOLDS, MIN_FOLDS = 16, 4
FOLD_COLUMNS = 256  # With many outputs there are fewer folds.
GOLDEN = 2654435761  # Multiplying by it scatters the nodes over the folds.
MAX_FACTORS = 4  # The edges' columns by which the labels of neighbours are also weighed.


class LabelMeans:
    """For the `nodes` whose grids are made."""

    def __init__(self, reader: Reader, task: Task, nodes: Tensor) -> None:
        self.reader = reader
        self.task = task
        self.width = task.out_channels + 1
        self.num_folds = 0
        self.version = torch.zeros_like(nodes)  # 0 has all labels, and `1 + f` not fold `f`.
        is_labelled = self._known(nodes)[:, -1] > 0
        if is_labelled.any():
            self.num_folds = min(max(FOLD_COLUMNS // self.width, MIN_FOLDS), MAX_FOLDS)
            self.version = (1 + self._fold(nodes)) * is_labelled

    def _fold(self, nodes: Tensor) -> Tensor:
        return (nodes * GOLDEN % 2**32) * self.num_folds >> 32

    def _known(self, nodes: Tensor) -> Tensor:
        graph = self.reader.graph
        ids, at = distinct(nodes, len(graph.target))
        return known_labels(graph.target, ids, self.task, self.reader.settings.split)[at]

    def _versions(self, nodes: Tensor) -> Tensor:
        """`[m, versions * width]`: the labels of `nodes` in each version."""
        known = self._known(nodes)
        out = allocate((len(nodes), 1 + self.num_folds, self.width), torch.float)
        out[:] = known[:, None]
        if self.num_folds > 0:
            out[torch.arange(len(nodes)), 1 + self._fold(nodes)] = 0
        return out.flatten(1)

    def _own_version(self, values: Tensor, rows: Tensor) -> Tensor:
        """`values[rows]` in the version of each grid. `rows` is `[n, j]`."""
        return values.unflatten(1, (-1, self.width))[rows, self.version[:, None]]

    def _shares(self, means: Tensor, count: Tensor) -> Tensor:
        """The mean known label less the typical one, and the log count. No label is zeros."""
        known = means[..., -1:]
        shares = (means[..., :-1] / known - self.task.typical_input()).masked_fill_(known <= 0, 0)
        return torch.cat([shares, (known * count[..., None]).double().log1p()], dim=-1).half()

    def _beyond(self, path: Metapath, done: int, before: Hop) -> tuple[Tensor, Tensor]:
        """The means along `path` after its first `done` relations, and the next hop's counts."""
        if done == len(path):
            return self._versions(before.ends), torch.ones_like(before.ends)
        hop = self.reader.hop(path[: done + 1], before)
        return hop.mean(self._beyond(path, done + 1, hop)[0]), hop.count

    def of_neighbors(self, hop: Hop, edge_columns: Tensor | None) -> Tensor:
        """`[n, rows, c + 1]`, where `hop` starts at the centres, and reaches other nodes only.

        Each row after the first weighs the labels by one of the `edge_columns`, so that an edge
        can speak against its neighbour's class.
        """
        known = self._known(hop.ends)
        means = hop.mean(known)
        rows = [self._shares(means, hop.count)]
        known[:, :-1] -= known[:, -1:] * self.task.typical_input()
        for factor in () if edge_columns is None else edge_columns.t()[:MAX_FACTORS]:
            weighed = hop.mean(known[:, :-1], factor) / means[:, -1:].clamp(min=1e-9)
            rows.append(torch.cat([weighed.half(), rows[0][:, -1:]], dim=1))
        return torch.stack(rows, dim=1)

    def through(self, path: Metapath, done: int, hop: Hop, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The block `[n, 1, c + 1]`, and `[n, k, c + 1]` for the cards in `slots`.

        `hop` is along the relation `done` of `path`, counted from 1.
        """
        values, count = self._beyond(path, done, hop)
        means = self._own_version(hop.mean(values), torch.arange(len(slots))[:, None])
        on_cards = allocate((*slots.shape, self.width), torch.half)
        if len(values) > 0:
            on_cards = self._shares(self._own_version(values, slots), count[slots])
        on_cards[slots < 0] = 0
        return self._shares(means, hop.count[:, None]), on_cards

    def of_slots(self, hop: Hop, slots: Tensor) -> Tensor:
        """`[n, k, c + 1]`: the labels of the nodes in `slots`, none of which is the centre."""
        known = self._known(hop.ends).half()
        return torch.nn.functional.pad(known, (0, 0, 0, 1))[slots]
