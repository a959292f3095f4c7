"""How a net reads the kept columns: each by its rank among the training examples."""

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

KNOTS = 64  # A power of 2.
MIN_GAPS = 0.01  # The share of examples without a value, from which that gets a flag.


@stored_as('ranks')
@dataclass(frozen=True)
class Ranks:
    """Maps each column to normal scores, linearly between knots and flat beyond. NaN becomes 0.

    Attributes:
        knots, scores: float64 `[columns, KNOTS]`, ascending.
        flagged: One column for each pattern of gaps, which also gets a flag.
    """

    knots: Tensor
    scores: Tensor
    flagged: tuple[int, ...]

    @classmethod
    def fit(cls, values: list[ndarray]) -> 'Ranks':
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
        """float16 `[size, columns + flags]`, from each column's place and its values."""
        loops, count = stream_loops(), len(self.knots)
        out = allocate((count + len(self.flagged), size), torch.half)
        scores = torch.empty(size, dtype=torch.float)
        for i, values in made:
            loops.interpolate(
                values.astype(float, copy=False),
                self.knots[i].numpy(),
                self.scores[i].numpy(),
                scores.numpy(),
            )
            out[i] = scores
            if i in self.flagged:
                out[count + self.flagged.index(i)] = torch.from_numpy(np.isnan(values))
        return out.t().contiguous()
