"""How the features of one type are read. No label has a part in it."""

from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import CPU
from ..files import stored_as
from . import cost
from .matrix import DenseFeatures, Features, LazyFeatures, SparseFeatures, concatenate, map_rows
from .scaling import (
    ColumnStatistics,
    ScaledFeatures,
    Scaler,
    column_statistics,
    first_row_not_finite,
    is_bag,
)
from .schema import MISSING, RawFeatures, Schema
from .tails import Gaps, Tails
from .tokens import with_tokens

DENSITY_ROWS = 256
SAMPLE_ROWS, SAMPLE_ELEMENTS = 2**14, 2**24
POWER_STEPS = 3


@stored_as('columns')
@dataclass(frozen=True)
class Columns:
    """The steps from a table to scaled features, in order. Each appends to those before it.

    Attributes:
        center: Beside tokens, it stands for the scaler's shift, which would fill in their zeros.
        basis: `[components, f]`, which maps scaled features to the few that means and cards hold.
        offset: `[components]`, taken off those.
    """

    schema: Schema
    gaps: Gaps | None = None
    tails: Tails | None = None
    center: Tensor | None = None
    scaler: Scaler = field(default_factory=Scaler)
    basis: Tensor | None = None
    offset: Tensor | None = None

    @classmethod
    def fit(
        cls,
        table: RawFeatures,
        schema: Schema,
        scaling: str,
        missing: str,
        adds_ranks: bool = True,
        device: torch.device = CPU,
    ) -> 'Columns':
        """All but the `basis`. The sums over all rows are taken on `device`."""

        def measure(columns: Columns) -> ColumnStatistics:
            statistics = column_statistics(columns.features(table), device)
            if not statistics.is_finite:
                columns.check_finite(table)
            return statistics

        x, tokens = table.read(schema)
        has_gaps = schema.width > 0 and any(part.marks_gaps for part in table.parts)
        fills_gaps = missing == 'mean' or (missing == 'auto' and has_gaps)
        columns = cls(schema, Gaps.fit(x) if fills_gaps else None)
        statistics = measure(columns)
        is_number = _is_number(schema, statistics)
        numbers = statistics.of(is_number)
        if scaling != 'auto' or not (numbers.low < numbers.high).any() or is_bag(numbers):
            return replace(columns, scaler=Scaler.fit(scaling, statistics))

        if adds_ranks and (tails := Tails.fit(x, statistics.of(slice(x.width)))) is not None:
            first_rank = columns.narrow(table).width
            columns = replace(columns, tails=tails)
            statistics = measure(columns)
            is_number = F.pad(is_number, (0, len(statistics.mean) - len(is_number)))
            is_number[first_rank : first_rank + len(tails.columns)] = True
        if is_number.all():
            return replace(columns, scaler=Scaler.standard(statistics, unit_rows=True))
        scaler = Scaler.by_kind(statistics, is_number)
        if not tokens:
            return replace(columns, scaler=scaler)
        center = (statistics.mean * is_number)[: columns.narrow(table).width]
        return replace(columns, center=center, scaler=replace(scaler, shift=None))

    def narrow(self, table: RawFeatures) -> Features:
        """The unscaled features, but for the tokens."""
        x = table.read(self.schema)[0]
        if self.gaps is not None:
            x = self.gaps(x)
        if self.tails is not None:
            x = self.tails(x)
        if self.center is not None:
            x = map_rows(x, partial(_subtract, self.center.to(x.device)), x.width)
        return x

    def features(self, table: RawFeatures, may_convert: bool = True) -> Features:
        """The unscaled features, and if it `may_convert`, sparse or dense as is cheaper."""
        x = self.narrow(table)
        if tokens := table.read(self.schema)[1]:
            x = with_tokens(x, tokens, table.origin)
        if not may_convert:
            return x
        key = self.schema, self.gaps, self.tails, self.center
        if key not in table.memo:
            table.memo[key] = cheaper_form(x)
        return table.memo[key]

    def check_finite(self, table: RawFeatures) -> None:
        if (row := first_row_not_finite(self.features(table))) is not None:
            table.refuse_row(row)

    def names(self) -> list[str]:
        """The name of each of `features`."""
        names = list(self.schema.values()) or ['x[0]']
        if self.gaps is not None:
            names += [MISSING.format(names[i]) for i in self.gaps.flagged.tolist()]
        if (tails := self.tails) is not None:
            names += [f'rank of {names[i]}' for i in tails.columns.tolist()]
            names += [f'{names[i]} is wild' for i in tails.columns[tails.flagged].tolist()]
        return names + [name for each in self.schema.vocabularies for name in each.names()]

    def origins(self) -> Tensor:
        """For each of `features`, the place of what it is made from, among those of the schema."""
        width = max(len(self.schema.values()), 1)
        found = [torch.arange(width)]
        if self.gaps is not None:
            found.append(self.gaps.flagged)
        if self.tails is not None:
            found += [self.tails.columns, self.tails.columns[self.tails.flagged]]
        num_tokens = sum(len(each.tokens) for each in self.schema.vocabularies)
        return torch.cat([*found, width + torch.arange(num_tokens)])


def _subtract(center: Tensor, rows: Tensor) -> Tensor:
    return (rows - center).to(torch.promote_types(rows.dtype, torch.float))


def _is_number(schema: Schema, statistics: ColumnStatistics) -> Tensor:
    """`[f]`: which features are quantities of `x`, and not categories, flags or tokens."""
    is_number = [name == column for name, column in schema.values().items()] or [True]
    is_changed = (statistics.low < 0) | (statistics.high > 1)  # By the user, in `x`.
    own = torch.tensor(is_number) | is_changed[: len(is_number)]
    return F.pad(own, (0, len(is_changed) - len(own)))


def cheaper_form(x: Features) -> Features:
    """On the host, `x` as sparse if it is mostly zeros, at any size, and else as dense."""
    if x.is_sparse and isinstance(x, LazyFeatures) and x.num_rows > 0:
        x = concatenate([part for _, part in x.chunks()])
    if x.device.type != 'cpu' or x.num_rows == 0:
        return x
    if isinstance(x, SparseFeatures):
        return DenseFeatures(x.dense()) if cost.stores_dense(x, len(x.col)) else x
    ids = torch.randint(x.num_rows, (DENSITY_ROWS,), generator=torch.Generator().manual_seed(0))
    sample = x.take(ids[: max(2**22 // x.width, 1)]).dense()
    if not cost.stores_sparse(x, int(sample.count_nonzero()) / sample.numel()):
        return x
    return concatenate([SparseFeatures.from_dense(part.dense().detach()) for _, part in x.chunks()])


def leading_components(x: Features, scaler: Scaler, rank: int, num_first: int) -> Tensor:
    """`[components, f]`: the columns that vary if they are few, else `rank` directions.

    If there are more than `num_first`, which go on the cards, they come in order of variance.
    """
    live = scaler.live_columns(x.width)
    if len(live) <= min(rank, num_first):
        return (live[:, None] == torch.arange(x.width)).float()

    generator = torch.Generator().manual_seed(0)
    basis = torch.zeros(x.width, min(len(live), rank))
    if len(live) <= rank:
        basis[live] = torch.eye(len(live))
    else:
        basis[live] = torch.randn(len(live), rank, generator=generator)
    sample = shuffled_rows(ScaledFeatures(x, scaler), generator)
    if len(live) > rank:
        basis = _power_steps(basis, live, sample)
    basis = basis.t().contiguous()
    return basis if len(basis) <= num_first else _by_variance(basis, sample)


def _power_steps(basis: Tensor, live: Tensor, sample: Features) -> Tensor:
    """Turns the columns of `basis`, `[f, rank]`, towards the leading directions of `sample`."""
    transposed = sample.transposed() if isinstance(sample, SparseFeatures) else None
    for _ in range(POWER_STEPS):
        scores = sample.project(basis.t())
        if transposed is None:
            basis = sample.dense().t() @ scores
        else:
            basis = transposed.project(scores.t())
        basis[live] = torch.linalg.qr(basis[live]).Q
    return basis


def _by_variance(basis: Tensor, sample: Features) -> Tensor:
    """Turns `basis` so that its first rows keep the most variance."""
    scores = sample.project(basis).double()
    scores -= scores.mean(0)
    turned = torch.linalg.eigh(scores.t() @ scores).eigenvectors.flip(1).t().float() @ basis
    largest = turned.gather(1, turned.abs().argmax(1, keepdim=True))
    return turned * largest.sign()  # The sign of an eigenvector is arbitrary.


def shuffled_rows(x: Features, generator: torch.Generator) -> Features:
    """Some thousand rows at random, on the CPU."""
    size = SAMPLE_ROWS
    if not x.is_sparse:
        size = min(size, max(SAMPLE_ELEMENTS // x.width, 256))
    return x.take(torch.randperm(x.num_rows, generator=generator)[:size]).apply(Tensor.cpu)
