"""What is learned about the columns of the training graph: gaps, scaling and components."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..features import Features, SparseFeatures
from ..features.scaling import Scaler
from ..typing import Stored
from .inputs import InputSteps
from .placement import ScaledFeatures

MAX_SUMMARIES = 64  # Columns, the log degree among them.
SAMPLE_ROWS = 2**14
SAMPLE_ELEMENTS = 2**24
POWER_STEPS = 3


@dataclass(frozen=True)
class ColumnTransform:
    """The steps from a row of `x` to a node's columns, in order. No label has a part in them."""

    inputs: InputSteps
    scaler: Scaler
    basis: Tensor | None = None  # [components, f]. Without it there are no summaries.
    degree_mean: float = 0.0  # Of the log degree.
    degree_spread: float = 1.0
    counts_words: bool = False  # Scaling gives all bags one length, so their size gets a column.

    @property
    def num_counts(self) -> int:
        """The columns before the components: the log degree, and the log number of words."""
        return 2 if self.counts_words else 1

    @property
    def num_summaries(self) -> int:
        return 0 if self.basis is None else self.num_counts + len(self.basis)

    def of_features(self, x: Features) -> Tensor:
        """`[m, summaries - 1]`: the columns after the log degree, of `m` unscaled rows."""
        assert self.basis is not None
        if len(self.basis) == 0:
            return torch.zeros(x.num_rows, 0, dtype=torch.float, device=x.device)
        basis = self.basis.to(x.device)
        scaler = self.scaler.to(x.device)
        if (components := scaler.try_project(x, basis)) is not None:
            return components
        x = scaler(x)
        if not self.counts_words:
            return x.project(basis)
        return torch.cat([_num_words(x).float().log1p()[:, None], x.project(basis)], dim=1)

    def log_degree(self, degree: Tensor) -> Tensor:
        """From `[m]` to the standardised column `[m, 1]`."""
        return ((degree.float().log1p() - self.degree_mean) / self.degree_spread)[:, None]

    def to_dict(self) -> Stored:
        return self.inputs.to_dict() | {
            'shift': self.scaler.shift,
            'scale': self.scaler.scale,
            'norm': self.scaler.norm,
            'basis': self.basis,
            'degree_mean': self.degree_mean,
            'degree_spread': self.degree_spread,
            'counts_words': self.counts_words,
        }

    @classmethod
    def from_dict(cls, saved: Stored) -> 'ColumnTransform':
        scaler = Scaler(saved['shift'], saved['scale'], saved['norm'])
        degree = saved['degree_mean'], saved['degree_spread']
        return cls(
            InputSteps.from_dict(saved), scaler, saved['basis'], *degree, saved['counts_words']
        )


def _num_words(x: Features) -> Tensor:
    """`[m]`: the values of each row that are not zero."""
    if not isinstance(x, SparseFeatures):
        return x.dense().count_nonzero(1)
    running_total = F.pad((x.value != 0).cumsum(0), (1, 0))
    return running_total[x.ptr].diff()


def degree_statistics(degree: Tensor) -> tuple[float, float]:
    """The mean and the spread of the log degree."""
    spread, mean = torch.std_mean(degree.double().log1p(), correction=0)
    return float(mean), max(float(spread), 0.1)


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
    sample = sample_rows(ScaledFeatures(x, scaler, torch.float), generator)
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


def sample_rows(x: Features, generator: torch.Generator) -> Features:
    """Some thousand rows at random, on the CPU."""
    size = SAMPLE_ROWS
    if not x.is_sparse:
        size = min(size, max(SAMPLE_ELEMENTS // x.width, 256))
    return x.take(torch.randperm(x.num_rows, generator=generator)[:size]).apply(Tensor.cpu)
