"""The source of the block of labels: what the known labels one hop away and two say."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .hops import Part


def label_means(parts: Iterable[Part], n: int, typical: Tensor, dtype: torch.dtype) -> Tensor:
    """`[n, 2, c + 1]`: in each hop, the mean known label less the `typical`, and the log count.

    `parts` are from `Hops.label_sums`, so a centre's own label is left out. A hop without labels
    is zeros.
    """
    means = typical.new_empty(n, 2, len(typical) + 1, dtype=dtype)
    for part, sums in parts:
        count = sums[..., -1:]
        shares = (sums[..., :-1] / count - typical).masked_fill_(count == 0, 0)
        means[part] = torch.cat([shares, count.log1p()], dim=2)
    return means
