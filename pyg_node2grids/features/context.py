"""What a grid carries beside the features of its centre and slots, and its place in a tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Layout(NamedTuple):
    """The widths of the parts. A node's row is its features, its notes, and two hops of means."""

    features: int
    labels: int = 0  # The outputs, and one more for whether a label is known.
    summaries: int = 0

    @property
    def notes(self) -> int:
        return self.labels + 1

    @property
    def means(self) -> int:
        return self.labels + self.summaries

    @property
    def width(self) -> int:
        return self.features + self.notes + 2 * self.means

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The features, the notes, and the means as `[..., 2, means]`."""
        start = self.features + self.notes
        means = rows[..., start : self.width].unflatten(-1, (2, self.means))
        return rows[..., : self.features], rows[..., self.features : start], means


@dataclass(frozen=True)
class Context:
    notes: Tensor  # [n, 1 + k, labels + 1]: the label, which the centre lacks, and the log degree.
    shares: Tensor  # [n, 1 + k, 2], as from `Slots.shares`.
    means: Tensor  # [n, 2, labels + summaries], over one hop and two.

    @classmethod
    def gather(cls, notes: Tensor, rows: Tensor, shares: Tensor, means: Tensor) -> 'Context':
        """`rows` are those of the centre and the slots in `notes`, or -1 for an empty slot."""
        found = F.embedding(rows.clamp(min=0), notes) * (rows >= 0)[..., None]
        found[:, 0, :-1] = 0
        return cls(found, shares, means)

    def apply(self, function: Callable[[Tensor], Tensor]) -> 'Context':
        return Context(function(self.notes), function(self.shares), function(self.means))

    def over_slots(self, function: Callable[[Tensor], Tensor]) -> 'Context':
        """Maps `function` over the `[n, k, channels]` of the slots."""
        parts = (torch.cat([t[:, :1], function(t[:, 1:])], 1) for t in (self.notes, self.shares))
        return Context(next(parts), next(parts), self.means)

    def scale_labels(self, factor: Tensor) -> 'Context':
        """Multiplies all that each grid knows of labels by its `factor`."""
        labels, factor = self.notes.size(2) - 1, factor[:, None, None]
        notes, means = (
            torch.cat([t[..., :labels] * factor, t[..., labels:]], 2)
            for t in (self.notes, self.means)
        )
        return Context(notes, self.shares, means)

    def write(self, rows: Tensor) -> Tensor:
        """The dense grid `[n, 1 + k, layout.width + 2]`. Only the centre's row has means."""
        means = rows.new_zeros(*rows.shape[:2], 2 * self.means.size(2))
        means[:, 0] = self.means.flatten(1)
        return torch.cat([rows, self.notes, means, self.shares], dim=2)

    @classmethod
    def read(cls, grid: Tensor, layout: Layout) -> tuple[Tensor, 'Context']:
        rows, notes, means = layout.split(grid)
        return rows, cls(notes, grid[..., layout.width :], means[:, 0])
