"""The source of a plain graph's blocks: the centre, the slots' cards, and means over two hops."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...devices import check_memory
from ...features import Features, ScaledFeatures, SparseFeatures, subset
from ...files import stored_as
from ...tasks import Regression, Task
from ..blocks import HOPS, Block, Cards, CardSlots, StoredBlock
from ..dense import Layout
from ..effects import Gradients, Named
from ..grids import Grids
from ..request import Request
from ..slots import HopEffects, SlotSource
from . import fitting
from .directions import Directions
from .effects import add_components, add_directions, degrees_and_labels
from .hops import Around, Subset
from .labels import KnownLabels
from .masks import NodeEffects
from .means import NodeColumns

HALF_PRECISION_ELEMENTS = 2**26  # Training keeps more means than this in float16.


@stored_as('neighborhood')
@dataclass(frozen=True)
class Neighborhood(SlotSource):
    """The source of the blocks 'center', 'slots', 'labels' and 'summaries'.

    In means and on cards, a node is described by its log degree, and then by the principal
    components of its features.

    Attributes:
        degree_mean, degree_spread: The mean and the standard deviation of the log degree.
        counts_words: Whether the log number of words gets a column, since scaling gives all bags of
            words one length.
        is_directed: Whether the means over the two hops are followed by two more: over the incoming
            neighbours and over the outgoing ones. Those begin with their number, not their degree.
        picks_cards: Whether training makes only the cards that it reads. The fingerprint in a
            checkpoint of an earlier format covers those of all nodes.
    """

    degree_mean: float
    degree_spread: float
    counts_words: bool
    is_directed: bool = False
    picks_cards: bool = False

    nets = ('context', 'mean')

    @property
    def num_counts(self) -> int:
        """The number of columns before the components: the log degree, and any word count."""
        return 2 if self.counts_words else 1

    @property
    def num_summaries(self) -> int:
        """The number of columns in the block 'summaries', or 0 if there is no such block."""
        return 0 if self.columns.basis is None else self.num_counts + len(self.columns.basis)

    @classmethod
    def recipe(cls, task: Task) -> str:
        return 'context' if isinstance(task, Regression) else 'classes'

    @classmethod
    def fit(cls, request: Request) -> 'Neighborhood':
        is_weighted = request.topology().is_weighted
        columns, counts_words = fitting.fit_columns(request)
        degrees, is_directed = fitting.fit_degrees(request), request.settings.flow == 'both'
        return cls(columns, {}, is_weighted, *degrees, counts_words, is_directed, picks_cards=True)

    def measured(self, request: Request, training: Grids) -> 'Neighborhood':
        is_bag = self.columns.scaler.norm > 0
        channels = fitting.fit_channels(training, request.settings.k, self.num_counts, is_bag)
        return replace(self, channels=channels)

    def blocks(self, request: Request, grids: Grids) -> Grids:
        """Selects the slots, and adds the centre, the cards and the means over two hops."""
        settings, task, n = request.settings, request.task, len(request.nodes)
        topology, slots = self.select(request)
        num_labels = task.out_channels + 1 if settings.use_labels and task is not None else 0
        num_means = n * HOPS * (1 + self.is_directed) * (num_labels + self.num_summaries)
        is_large = request.is_training and num_means > HALF_PRECISION_ELEMENTS
        dtype = torch.half if is_large and settings.scaling != 'none' else torch.float
        has_cards, has_means = settings.card_channels > 0, num_labels + self.num_summaries > 0
        on_cards = num_labels + 2 * min(settings.card_channels, self.num_summaries)
        size = num_means * dtype.itemsize + (4 * n * on_cards if has_cards else 0)
        cure = "Pass 'work_dir', 'use_labels=False' or 'summaries=False', or ask for fewer nodes."
        workspace = topology.workspace
        if not workspace.is_on_disk:
            check_memory(
                f'The context of {n:,} nodes', size, topology.neighbors.degree.device, cure
            )
        around = Around(topology.neighbors, request.nodes, slots, has_means, has_cards)
        if request.is_training and not self.picks_cards:
            around.with_cards = Subset(None)

        assert isinstance(grids.x, ScaledFeatures)
        directions = Directions(request, around) if self.is_directed and has_means else None
        cards, summaries = self._summaries(request, around, directions, grids.x.x, dtype)
        centers, of_slots = map(around.with_cards.places, (around.centers, around.slots))
        card_slots = CardSlots(cards, centers, of_slots, around.weights[:, 1:])
        center = Block(cards.columns[centers, None], weights=around.weights[:, :1, :1])
        blocks: dict[str, StoredBlock] = {'center': center, 'slots': card_slots}
        if num_labels:
            known = KnownLabels(request, around, workspace)
            blocks['slots'] = known.onto(card_slots, around.with_cards, has_cards)
            blocks['labels'] = known.means(directions, dtype)
        if summaries is not None:
            blocks['summaries'] = Block(summaries)
        return replace(grids, slots=slots.ids, blocks=blocks)

    @torch.no_grad()
    def _summaries(
        self,
        request: Request,
        around: Around,
        directions: Directions | None,
        x: Features,
        dtype: torch.dtype,
    ) -> tuple[Cards, Tensor | None]:
        """Returns the cards without labels, and `[n, rows, summaries]` means. `x` is unscaled."""
        with_cards = around.with_cards
        if self.columns.basis is None:
            return Cards(self._log_degree(with_cards.rows(around.degree))), None
        x = x if around.ids is None else subset(x, around.ids)

        def values_of(rows: slice, part: Features) -> Tensor:
            return torch.cat([self._log_degree(around.degree[rows]), *self._of_features(part)], 1)

        fitted = self.columns, self.degree_mean, self.degree_spread, self.counts_words
        nodes = NodeColumns(request, around, x, self.num_summaries, values_of, fitted)
        shape = len(around.centers), HOPS * (1 + self.is_directed), self.num_summaries
        means = request.topology().workspace.empty(shape, dtype, around.device)
        columns, column_means = [], []
        for group, one_hop in nodes.first_means():
            for rows, both_hops in around.hops.means(around.hops.near.rows(one_hop)):
                means[rows, :HOPS, group] = both_hops
            if directions is not None:
                means[:, HOPS:, group] = directions.means(nodes.values(group, around.hops.near))
            if (width := request.settings.card_channels - group.start) > 0:
                columns.append(nodes.values(group, with_cards)[:, :width].clone())
                column_means.append(with_cards.rows(one_hop)[:, :width].clone())
            del one_hop
        if directions is not None:
            means[:, HOPS:, :1] = self._log_degree(directions.counts)
        if not columns:
            return Cards(self._log_degree(with_cards.rows(around.degree))), means
        return Cards(torch.cat(columns, dim=1), None, torch.cat(column_means, dim=1)), means

    def _log_degree(self, degree: Tensor) -> Tensor:
        """Returns the standardised log of each `degree`, with a last dimension of size 1."""
        return (degree.float().log1p()[..., None] - self.degree_mean) / self.degree_spread

    def _of_features(self, x: Features) -> list[Tensor]:
        """Returns the columns that follow the log degree, for some unscaled rows."""
        basis, scaler = self.columns.basis, self.columns.scaler.to(x.device)
        if basis is None or len(basis) == 0:
            return []
        basis = basis.to(x.device)
        if (components := scaler.try_project(x, basis)) is not None:
            return [components]
        x = scaler(x)
        words = [_num_words(x).float().log1p()[:, None]] if self.counts_words else []
        return [*words, x.project(basis)]

    def exact_inputs(self, request: Request, grids: Grids, later: list[Any]) -> list[Any]:
        neighbors, cards = request.topology().neighbors, grids.blocks['slots'].cards
        labels = cards.columns[:, :0] if cards.labels is None else cards.labels
        inputs = super().exact_inputs(request, grids, later)
        if self.is_directed:
            inputs.append(request.graph.edges('source_to_target').hash_sum())
        return [*inputs, neighbors.whole, neighbors.degree, labels]

    def neutral(self, name: str, columns: Tensor) -> Tensor:
        """Returns a baseline whose components are 0, and which keeps the degree and word count."""
        baseline = torch.zeros_like(columns)
        # The means on a card begin with counts too.
        starts = [0, Layout.of(0, self.channels).card_means] if name == 'slots' else [0]
        for start in starts:
            counts = slice(start, start + self.num_counts)
            baseline[..., counts] = columns[..., counts]
        return baseline

    def node_effects(
        self, request: Request, grids: Grids, gradients: Gradients
    ) -> tuple[Tensor, Tensor]:
        features, labels = super().node_effects(request, grids, gradients)
        layout = Layout.of(0, self.channels)
        through_means = NodeEffects(request, grids, gradients, layout)
        if self.columns.basis is not None:
            through_means.add_components(features, self.columns.basis, self.num_counts)
        if layout.labels:
            through_means.add_labels(labels)
        return features, labels

    def named_effects(
        self, request: Request, gradients: Gradients, left: dict[str, Tensor]
    ) -> Iterator[Named]:
        assert request.task is not None
        hops, layout = HopEffects(self, request, gradients), Layout.of(0, self.channels)
        if layout.means > HOPS:
            add_directions(hops, request, self.is_weighted)
        if layout.summaries:
            add_components(hops, gradients, layout, self.num_counts)
        yield from degrees_and_labels(hops, gradients, layout, request.task, left)
        yield from hops.named()


def _num_words(x: Features) -> Tensor:
    """Returns the number of nonzero values in each row of `x`."""
    if not isinstance(x, SparseFeatures):
        return x.dense().count_nonzero(1)
    running_total = F.pad((x.value != 0).cumsum(0), (1, 0))
    return running_total[x.ptr].diff()
