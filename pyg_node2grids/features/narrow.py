"""Reads the features of a node or an edge as a few columns, for means and for cards."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..checks import naming
from ..devices import CPU, allocate
from .columns import Columns, leading_components, shuffled_rows
from .matrix import subset
from .scaling import Scaler, column_statistics
from .schema import RawFeatures, Schema

WIDTH, BAG_WIDTH = 64, 128  # The most columns, of a table and of a bag of words.
MIN_COMPONENTS = 16  # If there are more features, so many columns are left for what is no number.
FIT_ROWS, FIT_ELEMENTS = 2**17, 2**27
LIMIT = 16  # In spreads of a column.
RARE_SHARE = 0.05
RARE_SPREAD = 0.25  # A rare category or token is not blown up to the spread of a number.


def narrow_columns(columns: Columns, table: RawFeatures | None, rows: Tensor) -> Tensor:
    """float16 `[n, components]`, or zeros. No bit of a row depends on which others are read."""
    assert columns.basis is not None and columns.offset is not None
    out = allocate((len(rows), len(columns.basis)), torch.half)
    if table is None:
        return out
    x = subset(columns.features(table, may_convert=False), rows)
    basis = columns.basis.double()
    for part, features in x.chunks(CPU):
        values = columns.scaler(features).project(basis) - columns.offset
        if not (is_finite := values.sum(1).isfinite()).all():
            table.refuse_row(int(rows[part][~is_finite][0]))
        out[part] = values.clamp_(-LIMIT, LIMIT)
    return out


def fit_columns(
    table: RawFeatures, schema: Schema, rows: Tensor, scaling: str, missing: str
) -> tuple[Columns, Columns]:
    """Learns from `rows` alone how to read the features: as few columns, and at full width.

    Numbers stay columns of their own while there is room. The rest become components.
    """
    given = table.read(schema)[0]
    most = FIT_ROWS if given.is_sparse else min(FIT_ROWS, FIT_ELEMENTS // given.width)
    rows = rows[:: max(math.ceil(len(rows) / most), 1)]
    sample = table.take(rows)
    with naming(table.name):
        whole = Columns.fit(sample, schema, scaling, missing)
    x = whole.features(sample).apply(Tensor.cpu)

    def with_basis(scaler: Scaler, basis: Tensor, rescales: bool) -> tuple[Columns, Columns]:
        """Centres the columns. If it `rescales`, their mean square becomes 1 as well."""
        values = scaler(shuffled_rows(x, torch.Generator().manual_seed(0))).project(basis.double())
        offset = values.mean(0)
        size = 1.0
        if rescales and len(basis) > 0:
            size = max(float((values - offset).square().mean().sqrt()), 1e-6)
        return replace(whole, scaler=scaler, basis=basis / size, offset=offset / size), whole

    if whole.scaler.norm > 0:
        return with_basis(whole.scaler, leading_components(x, whole.scaler, BAG_WIDTH, 0), True)

    statistics = column_statistics(x)
    is_live = statistics.low < statistics.high
    is_flag = (statistics.low == 0) & (statistics.high == 1)
    is_flag &= (statistics.mean * statistics.num_rows).isclose(statistics.num_nonzero)
    is_flag |= torch.arange(x.width) >= whole.narrow(sample).width  # The tokens.
    is_rare = is_live & ~is_flag & (statistics.num_nonzero < RARE_SHARE * statistics.num_rows)
    if is_rare.sum() > WIDTH - MIN_COMPONENTS:  # So many are counts of words, and no measurements.
        is_flag |= is_rare
    spread = torch.where(is_flag, statistics.spread.clamp(min=RARE_SPREAD), statistics.spread)
    scaler = Scaler(None if x.is_sparse else statistics.mean, torch.where(is_live, 1 / spread, 0))

    numbers = (is_live & ~is_flag).nonzero().view(-1)
    if is_live.sum() > WIDTH and len(numbers) > WIDTH - MIN_COMPONENTS:
        return with_basis(scaler, leading_components(x, scaler, WIDTH, 0), True)
    assert scaler.scale is not None
    others = replace(scaler, scale=scaler.scale * is_flag)
    rank = WIDTH - len(numbers)
    components = leading_components(x, others, rank, rank if is_live.sum() <= WIDTH else 0)
    basis = torch.cat([(numbers[:, None] == torch.arange(x.width)).float(), components])
    return with_basis(scaler, basis, False)
