"""Makes the blocks of labels, along the metapaths that return to the type to predict.

A node's own label must not come back to it. So the labels are cross-fitted, as in out-of-fold
target encoding: the labelled nodes are dealt into folds, and along a path that could return to it,
a node reads the labels of the other folds only.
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
FOLD_COLUMNS = 256  # The folds share about this many columns, so many outputs mean fewer folds.
GOLDEN = 2654435761  # Knuth's multiplicative hash, which scatters the nodes over the folds.
MAX_FACTORS = 4  # The labels of neighbours are also weighed by this many of the edges' columns.


class LabelMeans:
    """The means of the known labels around the `nodes` whose grids are made.

    Attributes:
        width: The width of one label, `c + 1`. The last column says whether it is known.
        version: Which version of the labels each of `nodes` reads. Version 0 has all labels, and
            version `1 + f` lacks those of fold `f`.
    """

    def __init__(self, reader: Reader, task: Task, nodes: Tensor) -> None:
        self.reader = reader
        self.task = task
        self.width = task.out_channels + 1
        self.num_folds = 0
        self.version = torch.zeros_like(nodes)
        is_labelled = self._known(nodes)[:, -1] > 0
        if is_labelled.any():
            self.num_folds = min(max(FOLD_COLUMNS // self.width, MIN_FOLDS), MAX_FOLDS)
            self.version = (1 + self._fold(nodes)) * is_labelled

    def _fold(self, nodes: Tensor) -> Tensor:
        """Returns the fold of each of `nodes`, which depends on its id alone."""
        return (nodes * GOLDEN % 2**32) * self.num_folds >> 32

    def _known(self, nodes: Tensor) -> Tensor:
        """Returns the labels of `nodes` as `[m, width]`, with zeros where one is not known."""
        graph = self.reader.graph
        ids, at = distinct(nodes, len(graph.target))
        return known_labels(graph.target, ids, self.task, self.reader.settings.split)[at]

    def _versions(self, nodes: Tensor) -> Tensor:
        """Returns the labels of `nodes` in each version, of shape `[m, versions * width]`."""
        known = self._known(nodes)
        out = allocate((len(nodes), 1 + self.num_folds, self.width), torch.float)
        out[:] = known[:, None]
        if self.num_folds > 0:
            out[torch.arange(len(nodes)), 1 + self._fold(nodes)] = 0
        return out.flatten(1)

    def _own_version(self, values: Tensor, rows: Tensor) -> Tensor:
        """Returns `values[rows]` in the version that each grid reads. `rows` is `[n, j]`."""
        return values.unflatten(1, (-1, self.width))[rows, self.version[:, None]]

    def _shares(self, means: Tensor, count: Tensor) -> Tensor:
        """Returns the mean known label less the typical one, and the log count, or else zeros."""
        known = means[..., -1:]
        shares = (means[..., :-1] / known - self.task.typical_input()).masked_fill_(known <= 0, 0)
        return torch.cat([shares, (known * count[..., None]).double().log1p()], dim=-1).half()

    def _beyond(self, path: Metapath, done: int, before: Hop) -> tuple[Tensor, Tensor]:
        """Returns the means along `path` after its first `done` relations, at `before.ends`.

        The second result is the number of links that each of those nodes has in the next hop.
        """
        if done == len(path):
            return self._versions(before.ends), torch.ones_like(before.ends)
        hop = self.reader.hop(path[: done + 1], before)
        return hop.mean(self._beyond(path, done + 1, hop)[0]), hop.count

    def of_neighbors(self, hop: Hop, edge_columns: Tensor | None) -> Tensor:
        """Returns the block of labels one hop from the centres, of shape `[n, rows, c + 1]`.

        One hop never returns to its start, so it needs no folds. Each row after the first weighs
        the labels by one of the `edge_columns`, so that an edge can speak against its neighbour's
        class.
        """
        known = self._known(hop.ends)
        means = hop.mean(known)
        rows = [self._shares(means, hop.count)]
        known[:, :-1] -= known[:, -1:] * self.task.typical_input()
        if edge_columns is not None:
            for factor in edge_columns.t()[:MAX_FACTORS]:
                weighed = hop.mean(known[:, :-1], factor) / means[:, -1:].clamp(min=1e-9)
                rows.append(torch.cat([weighed.half(), rows[0][:, -1:]], dim=1))
        return torch.stack(rows, dim=1)

    def through(self, path: Metapath, done: int, hop: Hop, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the labels along `path`: a block `[n, 1, c + 1]`, and cards `[n, k, c + 1]`.

        Args:
            done: How many relations of `path` have been followed. `hop` is along the last of them.
            slots: The positions in `hop.ends` of the nodes that get cards, with -1 for none.
        """
        values, count = self._beyond(path, done, hop)
        means = self._own_version(hop.mean(values), torch.arange(len(slots))[:, None])
        on_cards = allocate((*slots.shape, self.width), torch.half)
        if len(values) > 0:
            on_cards = self._shares(self._own_version(values, slots), count[slots])
        on_cards[slots < 0] = 0
        return self._shares(means, hop.count[:, None]), on_cards

    def of_slots(self, hop: Hop, slots: Tensor) -> Tensor:
        """Returns the labels of the nodes in `slots`, as `[n, k, c + 1]`. None is the centre."""
        known = self._known(hop.ends).half()
        return torch.nn.functional.pad(known, (0, 0, 0, 1))[slots]
