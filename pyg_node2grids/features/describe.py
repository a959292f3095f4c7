"""Computes the context of a set of nodes, once: log degrees, known labels and summaries."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..memory import check_memory
from ..selection import Slots
from ..selection.adjacency import Neighbors
from .context import Context
from .matrix import Features, SparseFeatures
from .means import Hops
from .placement import ScaledFeatures
from .scaling import Scaler
from .views import subset

MAX_SUMMARIES = 64  # Columns, the log degree among them.
BLOCK = 32  # Columns that are summed at once.
SAMPLE_ROWS, SAMPLE_ELEMENTS, POWER_STEPS = 2**14, 2**24, 3


class KnownLabels(NamedTuple):
    notes_of: Callable[[Tensor], Tensor]  # Maps ids to `Task.notes`.
    typical: Tensor  # The mean note of a known label, without its last column.


@dataclass(frozen=True)
class Surroundings:
    """The contexts of `n` nodes, with each note stored once."""

    notes: Tensor  # [m, labels + 1]
    rows: Tensor  # int32 [n, 1 + k], in `notes`.
    means: Tensor  # [n, 2, labels + summaries]

    def __getitem__(self, part: slice) -> 'Surroundings':
        return Surroundings(self.notes, self.rows[part], self.means[part])

    def to(self, device: torch.device) -> 'Surroundings':
        return Surroundings(self.notes.to(device), self.rows.to(device), self.means.to(device))

    def context(self, at: Tensor, slots: Slots) -> Context:
        """Of the positions `at`, which have `slots`."""
        rows = self.rows[:, : 1 + slots.ids.size(1)].index_select(0, at)
        means = self.means.index_select(0, at).float()
        return Context.gather(self.notes, rows, slots.shares(), means)


@dataclass(frozen=True)
class Describer:
    """What the context takes from the training graph. No label has a part in it."""

    degree_mean: float  # Of the log degree.
    degree_spread: float
    basis: Tensor | None  # [components, f]. Without it there are no summaries.

    @classmethod
    def fit(cls, x: Features, scaler: Scaler, degree: Tensor, summaries: bool) -> 'Describer':
        spread, mean = torch.std_mean(degree.double().log1p(), correction=0)
        basis = _leading_components(x, scaler) if summaries else None
        return cls(float(mean), max(float(spread), 0.1), basis)

    @property
    def num_summaries(self) -> int:
        return 0 if self.basis is None else len(self.basis) + 1

    @torch.no_grad()
    def __call__(
        self,
        x: Features,
        scaler: Scaler,
        neighbors: Neighbors,
        nodes: Tensor,
        slots: Slots,
        labels: KnownLabels | None,
        dtype: torch.dtype = torch.float32,
        summaries: Tensor | None = None,
    ) -> Surroundings:
        """Reads only what lies within two hops. `summaries` may hold those of `nodes` already."""
        device, width = neighbors.degree.device, 0 if labels is None else len(labels.typical) + 1
        nodes = nodes.to(device)
        read = torch.cat([nodes[:, None].int(), slots.ids.to(device)], dim=1)
        size = len(nodes) * 2 * (width + self.num_summaries) * dtype.itemsize
        cure = "Pass 'use_labels=False' or 'summaries=False', or ask for fewer nodes at a time."
        check_memory(f'The context of {len(nodes):,} nodes', size, device, cure)
        means = torch.empty(len(nodes), 2, width + self.num_summaries, dtype=dtype, device=device)

        ids, hops = self.reach(neighbors, nodes, read, with_hops=means.size(2) > 0)
        if ids is not None:
            x, read = subset(x, ids), torch.searchsorted(ids, read).int().masked_fill_(read < 0, -1)
        degree = neighbors.degree if ids is None else neighbors.degree[ids]
        notes = ((degree.float().log1p() - self.degree_mean) / self.degree_spread)[:, None]

        if summaries is not None:
            means[:, :, width:] = summaries
        elif self.basis is not None and hops is not None:
            self._summarize(
                ScaledFeatures(x, scaler, torch.float), notes, hops, means[:, :, width:]
            )
        if labels is not None:
            known = labels.notes_of(torch.arange(len(degree)) if ids is None else ids).to(device)
            for hop, sums in enumerate(() if hops is None else hops.label_sums(known)):
                count = sums[:, -1:]
                shares = sums[:, :-1].div_(count).sub_(labels.typical.to(device))
                means[:, hop, : width - 1] = shares.masked_fill_(count == 0, 0)
                means[:, hop, width - 1 : width] = count.log1p()
            notes = torch.cat([known, notes], dim=1)
        return Surroundings(notes, read, means)

    @staticmethod
    def reach(
        neighbors: Neighbors, nodes: Tensor, read: Tensor, with_hops: bool
    ) -> tuple[Tensor | None, Hops | None]:
        """The sorted ids that the context depends on, or `None` for all, and the hops in those."""
        if len(nodes) == 0 or not with_hops:
            is_many = read.numel() > len(neighbors.degree)
            return None if is_many else read[read >= 0].unique().long(), None
        ids, graph = neighbors.around(nodes, read.view(-1))
        return ids, Hops(graph, nodes if ids is None else torch.searchsorted(ids, nodes))

    def _summarize(self, x: Features, log_degree: Tensor, hops: Hops, out: Tensor) -> None:
        assert self.basis is not None
        basis, widths = self.basis.to(x.device), [t.size(2) for t in out.split(BLOCK, dim=2)]
        blocks = [log_degree.new_empty(x.num_rows, width) for width in widths]
        for rows, part in x.chunks():
            found = part.project(basis).to(out.device) if len(basis) else log_degree[rows, :0]
            columns = torch.cat([log_degree[rows], found], dim=1)
            for block, values in zip(blocks, columns.split(BLOCK, dim=1), strict=True):
                block[rows] = values
        for target in out.split(BLOCK, dim=2):
            target[:, 0], target[:, 1] = hops.means(blocks.pop(0))


def _leading_components(x: Features, scaler: Scaler) -> Tensor:
    """The columns that count, if they are few. Else their span, by power steps on a sample."""
    live, rank = scaler.live_columns(x.width), MAX_SUMMARIES - 1
    if len(live) <= rank:
        return (live[:, None] == torch.arange(x.width)).float()
    generator, scaled = torch.Generator().manual_seed(0), ScaledFeatures(x, scaler, torch.float)
    size = (
        SAMPLE_ROWS if scaled.is_sparse else min(SAMPLE_ROWS, max(SAMPLE_ELEMENTS // x.width, 256))
    )
    basis = torch.zeros(x.width, rank)
    basis[live] = torch.randn(len(live), rank, generator=generator)
    sample = scaled.take(torch.randperm(x.num_rows, generator=generator)[:size]).apply(Tensor.cpu)
    transposed = sample.transposed() if isinstance(sample, SparseFeatures) else None
    for _ in range(POWER_STEPS):
        scores = sample.project(basis.t())
        basis = (
            sample.dense().t() @ scores if transposed is None else transposed.project(scores.t())
        )
        basis[live] = torch.linalg.qr(basis[live]).Q
    return basis.t().contiguous()
