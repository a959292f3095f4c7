"""The source of the block of labels: what the known labels one hop away and two say."""

import torch
from torch import Tensor

from .hops import Hops


def label_means(hops: Hops, known: Tensor, typical: Tensor, dtype: torch.dtype) -> Tensor:
    """`[n, 2, c + 1]`: in each hop, the mean known label less the `typical`, and the log count.

    `known` has `Task.as_input` for each node. A centre's own label is left out, and a hop without
    labels is zeros.
    """
    means = known.new_empty(len(hops.at), 2, known.size(1), dtype=dtype)
    for hop, sums in enumerate(hops.label_sums(known)):
        count = sums[:, -1:]
        shares = sums[:, :-1].div_(count).sub_(typical.to(sums.device))
        means[:, hop, :-1] = shares.masked_fill_(count == 0, 0)
        means[:, hop, -1:] = count.log1p()
    return means
