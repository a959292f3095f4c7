"""The fitted steps that turn the raw features of one type into scaled ones. They use no labels."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import CPU
from ..files import stored_as
from . import cost
from .matrix import DenseFeatures, Features, LazyFeatures, SparseFeatures, concatenate, map_rows
from .scaling import ScaledFeatures, Scaler, is_bag
from .schema import MISSING, RawFeatures, Schema
from .statistics import ColumnStatistics, column_statistics, first_row_not_finite
from .tails import Gaps, Tails
from .tokens import with_tokens

DENSITY_ROWS = 256  # The density of `x` is estimated from this many rows.
SAMPLE_ROWS, SAMPLE_ELEMENTS = 2**14, 2**24  # These limit the sample that components are fitted on.
POWER_STEPS = 3

_statistics_on_cpu = partial(column_statistics, device=CPU)


@stored_as('columns')
@dataclass(frozen=True)
class Columns:
    """The steps from raw features to scaled ones, in order.

    `gaps`, `tails` and the tokens of `schema` each append features to those before them.

    Attributes:
        schema: The features that are read, by name.
        gaps: The imputation of missing values, if they are filled.
        tails: The rank transform of the heavy-tailed columns, if there are any.
        center: The means that are subtracted from the dense features when there are tokens. They
            replace the scaler's shift, which would fill in the tokens' zeros.
        scaler: The scaling of all features.
        basis: A matrix `[components, f]` that maps scaled features to the few that means and cards
            hold.
        offset: A vector `[components]` that is subtracted after `basis`.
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
        raw: RawFeatures,
        schema: Schema,
        method: str,
        missing: str,
        adds_ranks: bool = True,
        statistics_of: Callable[[Features], ColumnStatistics] = _statistics_on_cpu,
    ) -> 'Columns':
        """Fits every step except `basis` and `offset`.

        Args:
            method: The setting `scaling`, which is one of `SCALINGS`.
            missing: The setting that says whether NaN is filled or refused.
            adds_ranks: Whether heavy-tailed columns may get a second feature, their ranks.
            statistics_of: Returns the statistics of a matrix, which a caller may have stored.
        """

        def measure(columns: Columns) -> ColumnStatistics:
            features = columns.features(raw)
            statistics = statistics_of(features)
            if statistics.is_finite:
                raw.finite.add(features)
            columns.check_finite(raw)
            return statistics

        x, tokens = raw.read(schema)
        has_gaps = schema.width > 0 and any(part.marks_gaps for part in raw.parts)
        fills_gaps = missing == 'mean' or (missing == 'auto' and has_gaps)
        columns = cls(schema, Gaps.fit(x) if fills_gaps else None)
        statistics = measure(columns)
        is_number = _is_number(schema, statistics)
        numbers = statistics.of(is_number)
        if method != 'auto' or not (numbers.low < numbers.high).any() or is_bag(numbers):
            return replace(columns, scaler=Scaler.fit(method, statistics))

        if adds_ranks and (tails := Tails.fit(x, statistics.of(slice(x.width)))) is not None:
            first_rank = columns.narrow(raw).width
            columns = replace(columns, tails=tails)
            statistics = measure(columns)
            is_number = F.pad(is_number, (0, len(statistics.mean) - len(is_number)))
            is_number[first_rank : first_rank + len(tails.columns)] = True
        if is_number.all():
            return replace(columns, scaler=Scaler.standard(statistics, unit_rows=True))
        scaler = Scaler.by_kind(statistics, is_number)
        if not tokens:
            return replace(columns, scaler=scaler)
        center = (statistics.mean * is_number)[: columns.narrow(raw).width]
        return replace(columns, center=center, scaler=replace(scaler, shift=None))

    def narrow(self, raw: RawFeatures) -> Features:
        """Returns the unscaled features without the tokens."""
        x = raw.read(self.schema)[0]
        if self.gaps is not None:
            x = self.gaps(x)
        if self.tails is not None:
            x = self.tails(x)
        if self.center is not None:
            x = map_rows(x, partial(_subtract, self.center.to(x.device)), x.width)
        return x

    def features(self, raw: RawFeatures, may_convert: bool = True) -> Features:
        """Returns the unscaled features, with the tokens.

        If `may_convert` is true, they are sparse or dense, whichever is cheaper, and `raw` keeps
        them for the next call.
        """
        x = self.narrow(raw)
        if tokens := raw.read(self.schema)[1]:
            x = with_tokens(x, tokens, raw.origin)
        if not may_convert:
            return x
        key = self.schema, self.gaps, self.tails, self.center
        if key not in raw.memo:
            raw.memo[key] = cheaper_form(x)
        return raw.memo[key]

    def check_finite(self, raw: RawFeatures) -> None:
        """Raises if a feature is NaN or infinite after the gaps have been filled."""
        x = self.features(raw)
        if x not in raw.finite and (row := first_row_not_finite(x)) is not None:
            raw.refuse_row(row)

    def names(self) -> list[str]:
        """Returns the name of each column of `features`."""
        names = list(self.schema.values()) or ['x[0]']
        if self.gaps is not None:
            names += [MISSING.format(names[i]) for i in self.gaps.flagged.tolist()]
        if (tails := self.tails) is not None:
            names += [f'rank of {names[i]}' for i in tails.columns.tolist()]
            names += [f'{names[i]} is wild' for i in tails.columns[tails.flagged].tolist()]
        for vocabulary in self.schema.vocabularies:
            names += vocabulary.names()
        return names

    def origins(self) -> Tensor:
        """Returns, for each column of `features`, the position of the value that it is made from.

        The positions count through `Schema.values`, and then through the tokens.
        """
        width = max(len(self.schema.values()), 1)
        parts = [torch.arange(width)]
        if self.gaps is not None:
            parts.append(self.gaps.flagged)
        if self.tails is not None:
            parts += [self.tails.columns, self.tails.columns[self.tails.flagged]]
        num_tokens = sum(len(vocabulary.tokens) for vocabulary in self.schema.vocabularies)
        return torch.cat([*parts, width + torch.arange(num_tokens)])


def _subtract(center: Tensor, rows: Tensor) -> Tensor:
    return (rows - center).to(torch.promote_types(rows.dtype, torch.float))


def _is_number(schema: Schema, statistics: ColumnStatistics) -> Tensor:
    """Returns a mask `[f]` of the features that are quantities, not categories, flags or tokens."""
    is_number = [name == column for name, column in schema.values().items()] or [True]
    # A category outside 0 to 1 is one that the user has overwritten in `x`, so it is a quantity.
    is_changed = (statistics.low < 0) | (statistics.high > 1)
    mask = torch.tensor(is_number) | is_changed[: len(is_number)]
    return F.pad(mask, (0, len(is_changed) - len(mask)))


def cheaper_form(x: Features) -> Features:
    """Returns `x` as a sparse or a dense matrix, whichever `cost` prefers on the CPU."""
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
    """Returns an orthonormal basis `[components, f]` for the scaled features of `x`.

    If at most `rank` columns are live, the basis spans just those. Otherwise it spans about the
    `rank` leading singular directions of a sample. If it has more than `num_first` rows, the number
    that goes on the cards, they are principal axes in order of variance.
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
        basis = _subspace_iteration(basis, live, sample)
    basis = basis.t().contiguous()
    return basis if len(basis) <= num_first else _by_variance(basis, sample)


def _subspace_iteration(basis: Tensor, live: Tensor, sample: Features) -> Tensor:
    """Turns the columns of `basis`, `[f, rank]`, towards the leading directions of `sample`.

    This is randomised subspace iteration (Halko, Martinsson and Tropp, "Finding structure with
    randomness", 2011).
    """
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
    """Rotates the rows of `basis` to the principal axes of `sample`, the largest variance first."""
    scores = sample.project(basis).double()
    scores -= scores.mean(0)
    turned = torch.linalg.eigh(scores.t() @ scores).eigenvectors.flip(1).t().float() @ basis
    largest = turned.gather(1, turned.abs().argmax(1, keepdim=True))
    return turned * largest.sign()  # The sign of an eigenvector is arbitrary.


def shuffled_rows(x: Features, generator: torch.Generator) -> Features:
    """Returns a random sample of at most `SAMPLE_ROWS` distinct rows, on the CPU."""
    size = SAMPLE_ROWS
    if not x.is_sparse:
        size = min(size, max(SAMPLE_ELEMENTS // x.width, 256))
    return x.take(torch.randperm(x.num_rows, generator=generator)[:size]).apply(Tensor.cpu)
