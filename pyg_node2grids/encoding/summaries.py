"""The source of the block of summaries: one- and two-hop means of degrees and components."""

from typing import TypedDict

import torch
from torch import Tensor

from ..features import Features, subset
from .columns import ColumnTransform
from .neighborhood import Neighborhood

GROUP = 32  # Columns that are summed at once.


class Summaries(TypedDict, total=False):
    """All that follows from columns, for the `n` centres and `m` nodes of a neighbourhood."""

    means: Tensor  # [n, 2, summaries]
    columns: Tensor  # [m, 1 + components], of `Cards`.
    column_means: Tensor  # [m, 1 + components], of `Cards`.


@torch.no_grad()
def summarize(
    around: Neighborhood,
    x: Features,
    transform: ColumnTransform,
    card_channels: int,
    dtype: torch.dtype,
) -> Summaries:
    """`x` is unscaled. The cards get the first `card_channels` columns, and means are `dtype`."""
    log_degree = transform.log_degree(around.degree)
    if transform.basis is None:
        return {'columns': log_degree}
    if around.ids is not None:
        x = subset(x, around.ids)
    groups = _columns_in_groups(x, transform, log_degree)

    shape = len(around.centers), 2, transform.num_summaries
    means = torch.empty(shape, dtype=dtype, device=around.device)
    columns, column_means = [], []
    for i, out in enumerate(means.split(GROUP, dim=2)):
        values = groups.pop(0)  # So that its memory is freed.
        one_hop = around.hops.first_means(values)
        for part, both_hops in around.hops.means(one_hop):
            out[part] = both_hops
        if (width := card_channels - i * GROUP) > 0:
            columns.append(values[:, :width].clone())
            column_means.append(one_hop[:, :width].clone())
        del values, one_hop
    if not columns:
        return {'means': means, 'columns': log_degree}
    return {
        'means': means,
        'columns': torch.cat(columns, dim=1),
        'column_means': torch.cat(column_means, dim=1),
    }


def _columns_in_groups(x: Features, transform: ColumnTransform, log_degree: Tensor) -> list[Tensor]:
    """The log degree and the components of each row of `x`, split into groups of columns."""
    total = transform.num_summaries
    widths = [min(GROUP, total - start) for start in range(0, total, GROUP)]
    groups = [log_degree.new_empty(x.num_rows, width) for width in widths]
    for rows, part in x.chunks(log_degree.device):
        of_features = transform.of_features(part)
        columns = torch.cat([log_degree[rows], of_features], dim=1)
        for group, values in zip(groups, columns.split(GROUP, dim=1), strict=True):
            group[rows] = values
    return groups
