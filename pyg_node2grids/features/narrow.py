"""Reduces the features of a type of node or edge to a few columns, for means and for cards."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..checks import naming
from ..devices import CPU, allocate
from .columns import Columns, leading_components, shuffled_rows
from .matrix import subset
from .scaling import Scaler
from .schema import RawFeatures, Schema
from .statistics import column_statistics

WIDTH, BAG_WIDTH = 64, 128  # Tabular features and bags of words get at most this many columns.
MIN_COMPONENTS = 16  # If features exceed `WIDTH`, this many columns are kept for the categories.
FIT_ROWS, FIT_ELEMENTS = 2**17, 2**27  # These limit the sample that is fitted on.
LIMIT = 16  # Values are clipped at this many standard deviations.
RARE_SHARE = 0.05  # A column is rare if a smaller share of its values is not zero.
RARE_SPREAD = 0.25  # A rare category or token is not blown up to the spread of a number.


def narrow_columns(columns: Columns, raw: RawFeatures | None, rows: Tensor) -> Tensor:
    """Returns the reduced features of `rows` as float16 `[n, components]`, or zeros without `raw`.

    A row's result is the same to the bit, whichever other rows are read with it.
    """
    assert columns.basis is not None and columns.offset is not None
    out = allocate((len(rows), len(columns.basis)), torch.half)
    if raw is None:
        return out
    x = subset(columns.features(raw, may_convert=False), rows)
    basis = columns.basis.double()
    for part, features in x.chunks(CPU):
        values = columns.scaler(features).project(basis) - columns.offset
        if not (is_finite := values.sum(1).isfinite()).all():
            raw.refuse_row(int(rows[part][~is_finite][0]))
        out[part] = values.clamp_(-LIMIT, LIMIT)
    return out


def fit_columns(
    raw: RawFeatures, schema: Schema, rows: Tensor, scaling: str, missing: str
) -> tuple[Columns, Columns]:
    """Fits, on `rows` alone, how the features are read.

    Each number keeps a column of its own while there is room. The other features are reduced to
    their principal components.

    Returns:
        The steps that end in a few columns, and the steps that keep the full width.
    """
    given = raw.read(schema)[0]
    most = FIT_ROWS if given.is_sparse else min(FIT_ROWS, FIT_ELEMENTS // given.width)
    rows = rows[:: max(math.ceil(len(rows) / most), 1)]
    sample = raw.take(rows)
    with naming(raw.name):
        whole = Columns.fit(sample, schema, scaling, missing)
    x = whole.features(sample).apply(Tensor.cpu)

    def with_basis(scaler: Scaler, basis: Tensor, rescales: bool) -> tuple[Columns, Columns]:
        """Returns both results, with centred columns. `rescales` sets their mean square to 1."""
        values = scaler(shuffled_rows(x, torch.Generator().manual_seed(0))).project(basis.double())
        offset = values.mean(0)
        size = 1.0
        if rescales and len(basis) > 0:
            size = max(float((values - offset).square().mean().sqrt()), 1e-6)
        return replace(whole, scaler=scaler, basis=basis / size, offset=offset / size), whole

    if whole.scaler.norm > 0:  # The features are a bag of words, or the user has chosen a norm.
        return with_basis(whole.scaler, leading_components(x, whole.scaler, BAG_WIDTH, 0), True)

    statistics = column_statistics(x)
    is_live = statistics.low < statistics.high
    is_flag = (statistics.low == 0) & (statistics.high == 1)
    is_flag &= (statistics.mean * statistics.num_rows).isclose(statistics.num_nonzero)
    is_flag |= torch.arange(x.width) >= whole.narrow(sample).width  # Tokens count as flags.
    is_rare = is_live & ~is_flag & (statistics.num_nonzero < RARE_SHARE * statistics.num_rows)
    if is_rare.sum() > WIDTH - MIN_COMPONENTS:  # So many rare columns must be counts of words.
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
