"""Hands the kept columns to a net, each by its rank among the training examples."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ...devices import allocate
from ...features.tails import rank_knots
from ...files import stored_as
from .loops import stream_loops

KNOTS = 64  # The compiled search needs a power of 2.
MIN_GAPS = 0.01  # A column that a larger share of the examples lacks gets a flag for that.


@stored_as('ranks')
@dataclass(frozen=True)
class Ranks:
    """The ranks are a quantile transform, which maps each column to normal scores.

    The map is linear between its knots, and flat beyond them. NaN becomes 0.

    Attributes:
        knots: The ascending float64 `[columns, KNOTS]` quantiles of each column.
        scores: The float64 `[columns, KNOTS]` normal score at each knot.
        flagged: The columns that get an indicator of their missing values. Of those that are
            missing in the same examples, only the first does.
    """

    knots: Tensor
    scores: Tensor
    flagged: tuple[int, ...]

    @classmethod
    def fit(cls, values: list[ndarray]) -> 'Ranks':
        """Learns the map from the `[n]` training values of each column."""
        knots, scores = torch.zeros(2, len(values), KNOTS, dtype=torch.double)
        patterns: dict[bytes, int] = {}
        for i, column in enumerate(values):
            is_gap = np.isnan(column)
            if MIN_GAPS < is_gap.mean() < 1:
                patterns.setdefault(np.packbits(is_gap).tobytes(), i)
            if len(known := np.sort(column[~is_gap])) > 0:
                knots[i], scores[i] = rank_knots(torch.from_numpy(known), KNOTS)
        return cls(knots, scores, tuple(patterns.values()))

    def __call__(self, made: Iterable[tuple[int, ndarray]], size: int) -> Tensor:
        """Returns the float16 `[size, columns + flags]` scores and indicators.

        Args:
            made: The position and the `[size]` values of each column, in any order.
        """
        count = len(self.knots)
        out = allocate((count + len(self.flagged), size), torch.half)
        result = torch.empty(size, dtype=torch.float)
        loops = stream_loops()
        for i, values in made:
            knots, scores = self.knots[i].numpy(), self.scores[i].numpy()
            loops.interpolate(values.astype(float, copy=False), knots, scores, result.numpy())
            out[i] = result
            if i in self.flagged:
                out[count + self.flagged.index(i)] = torch.from_numpy(np.isnan(values))
        return out.t().contiguous()
