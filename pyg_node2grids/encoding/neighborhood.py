"""The source of a plain graph's blocks: the centre, the slots' cards, and means over two hops."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import check_memory
from ..features import Columns, Features, ScaledFeatures, Schema, SparseFeatures, subset
from ..features.columns import leading_components
from ..features.sums import row_sums
from ..graph import known_labels
from .blocks import HOPS, Block, Cards, CardSlots, StoredBlock
from .grids import Grids
from .hops import Around, center_weights, label_weights
from .source import Request, SlotSource, Source

MAX_SUMMARIES = 64  # Columns, the log degree among them.
GROUP = 32  # Columns that are summed at once.
HALF_PRECISION_ELEMENTS = 2**26  # Training keeps more means than this in float16.
SCALE_NODES, CARD_GRIDS = 2**16, 2**12  # The most training nodes that scales are taken from.
CARD_SHARE_SCALE = 3.0  # The shares of the classes around a slot vary less than its columns do.


@dataclass(frozen=True)
class Neighborhood(SlotSource):
    """A node stands in means and on cards by its log degree, and then by its components."""

    degree_mean: float  # Of the log degree.
    degree_spread: float
    counts_words: bool  # Scaling gives all bags one length, so their size gets a column.

    @property
    def num_counts(self) -> int:
        """The columns before the components: the log degree, and the log number of words."""
        return 2 if self.counts_words else 1

    @property
    def num_summaries(self) -> int:
        return 0 if self.columns.basis is None else self.num_counts + len(self.columns.basis)

    @classmethod
    def fit(cls, request: Request) -> Source:
        table, settings, topology = request.graph.table, request.settings, request.topology()
        how = settings.scaling, settings.missing, True, topology.device
        columns = Columns.fit(table, Schema.fit(table), *how)
        spread, mean = torch.std_mean(topology.neighbors.degree.double().log1p(), correction=0)

        counts_words = False
        if settings.summaries:
            has_cards = settings.card_channels > 0
            counts = 2 if has_cards and columns.scaler.norm > 0 else 1
            on_cards = max(settings.card_channels - counts, 0) if has_cards else MAX_SUMMARIES
            x = columns.features(table)
            basis = leading_components(x, columns.scaler, MAX_SUMMARIES - counts, on_cards)
            columns = replace(columns, basis=basis)
            counts_words = counts == 2 and len(basis) > 0
        degree = float(mean), max(float(spread), 0.1)
        return cls(columns, {}, topology.is_weighted, *degree, counts_words)

    def blocks(self, request: Request, grids: Grids) -> Grids:
        settings, task, n = request.settings, request.task, len(request.nodes)
        topology, slots = self.select(request)
        num_labels = task.out_channels + 1 if settings.use_labels and task is not None else 0
        num_means = n * HOPS * (num_labels + self.num_summaries)
        is_large = request.is_training and num_means > HALF_PRECISION_ELEMENTS
        dtype = torch.half if is_large and settings.scaling != 'none' else torch.float
        has_cards = settings.card_channels > 0
        on_cards = num_labels + 2 * min(settings.card_channels, self.num_summaries)
        check_memory(
            f'The context of {n:,} nodes',
            num_means * dtype.itemsize + 4 * n * on_cards * has_cards,
            topology.neighbors.degree.device,
            "Pass 'use_labels=False' or 'summaries=False', or ask for fewer nodes at a time.",
        )
        has_means = num_labels + self.num_summaries > 0
        around = Around(topology.neighbors, request.nodes, slots, has_means, has_cards)

        assert isinstance(grids.x, ScaledFeatures)
        cards, summaries = self._summaries(around, grids.x.x, settings.card_channels, dtype)
        card_slots = CardSlots(cards, around.centers, around.slots, around.weights[:, 1:])
        center = Block(cards.columns[around.centers, None], weights=around.weights[:, :1, :1])
        blocks: dict[str, StoredBlock] = {'center': center, 'slots': card_slots}
        if num_labels:
            blocks['slots'], blocks['labels'] = _with_labels(request, around, card_slots, dtype)
        if summaries is not None:
            blocks['summaries'] = Block(summaries)
        return replace(grids, slots=slots.ids, blocks=blocks)

    @torch.no_grad()
    def _summaries(
        self, around: Around, x: Features, card_channels: int, dtype: torch.dtype
    ) -> tuple[Cards, Tensor | None]:
        """From unscaled `x`: the cards without labels, and the means `[n, 2, summaries]`."""
        log_degree = (
            around.degree.float().log1p()[:, None] - self.degree_mean
        ) / self.degree_spread
        if self.columns.basis is None:
            return Cards(log_degree), None
        x = x if around.ids is None else subset(x, around.ids)
        means = log_degree.new_empty(len(around.centers), HOPS, self.num_summaries, dtype=dtype)
        groups = [log_degree.new_empty(x.num_rows, out.size(2)) for out in means.split(GROUP, 2)]
        for rows, part in x.chunks(around.device):
            values = torch.cat([log_degree[rows], *self._of_features(part)], dim=1)
            for group, own in zip(groups, values.split(GROUP, dim=1), strict=True):
                group[rows] = own

        columns, column_means = [], []
        for i, out in enumerate(means.split(GROUP, dim=2)):
            values = groups.pop(0)  # So that its memory is freed.
            one_hop = around.hops.first_means(values)
            for rows, both_hops in around.hops.means(one_hop):
                out[rows] = both_hops
            if (width := card_channels - i * GROUP) > 0:
                columns.append(values[:, :width].clone())
                column_means.append(one_hop[:, :width].clone())
            del values, one_hop
        if not columns:
            return Cards(log_degree), means
        return Cards(torch.cat(columns, dim=1), None, torch.cat(column_means, dim=1)), means

    def _of_features(self, x: Features) -> list[Tensor]:
        """The columns after the log degree, of some unscaled rows."""
        basis, scaler = self.columns.basis, self.columns.scaler.to(x.device)
        if basis is None or len(basis) == 0:
            return []
        basis = basis.to(x.device)
        if (components := scaler.try_project(x, basis)) is not None:
            return [components]
        x = scaler(x)
        words = [_num_words(x).float().log1p()[:, None]] if self.counts_words else []
        return [*words, x.project(basis)]

    def measured(self, request: Request, training: Grids) -> Source:
        """Learns the `shift` and the `scale` that bring each block to a length of about 1."""
        sample = training[:: math.ceil(len(training) / SCALE_NODES)]
        few = sample[:: math.ceil(len(sample) / CARD_GRIDS)].batch().blocks
        center, slots = few['center'].channels(), few['slots'].channels()
        if sample.blocks['slots'].cards.column_means is not None:
            own = self._scales(few['center'].columns[:, 0], 1)
            center = few['center'].channels(*own)
            slots = few['slots'].channels(*self._card_scales(few['slots'], own))

        features, is_bag = training.x.width, self.columns.scaler.norm > 0
        channels = {
            'center': replace(center, kind='center', features=features, is_bag=is_bag),
            'slots': replace(slots, kind='slots', rows=request.settings.k, features=features),
        }
        if (labels := sample.blocks.get('labels')) is not None:  # No shift: 0 must stay no labels.
            size = labels.values.float().square().mean(0).sqrt().clamp(min=0.02)
            channels['labels'] = labels.channels(None, 1 / (size * (4 * size.size(1)) ** 0.5))
        if (means := sample.blocks.get('summaries')) is not None:
            hops = [self._scales(hop, self.num_summaries**-0.5) for hop in means.values.unbind(1)]
            channels['summaries'] = means.channels(*torch.cat(hops, dim=1))
        return replace(self, channels=channels)

    def _scales(self, values: Tensor, count_spread: float) -> Tensor:
        """`[2, d]`: the shift and the scale of `[n, d]` columns.

        Each count gets `count_spread`. The components keep their proportions, at a length of 1.
        """
        if len(values) < 2:
            return torch.tensor([[0.0], [1.0]]).expand(2, values.size(1))
        counts = self.num_counts
        spread, mean = torch.std_mean(values.float().cpu(), dim=0, correction=0)
        size = torch.empty_like(spread)
        size[:counts] = spread[:counts].clamp(min=0.1) / count_spread
        size[counts:] = spread[counts:].norm().clamp(min=1e-3)
        return torch.stack([mean, 1 / size])

    def _card_scales(self, slots: Block, own: Tensor) -> Tensor:
        """As `_scales`. A slot's `own` columns are scaled as the centre's are."""
        assert slots.columns is not None and slots.weights is not None
        is_first_hop = slots.weights[..., 0] > 0
        means = self._scales(slots.columns[is_first_hop][:, own.size(1) :], 1)
        width = slots.channels().labels
        labels = torch.stack([torch.zeros(width), torch.ones(width)])
        labels[1, width // 2 : -1] = CARD_SHARE_SCALE
        return torch.cat([labels, own, means], dim=1)

    def exact_inputs(self, request: Request, grids: Grids, later: list[Any]) -> list[Any]:
        neighbors, cards = request.topology().neighbors, grids.blocks['slots'].cards
        labels = cards.columns[:, :0] if cards.labels is None else cards.labels
        found = super().exact_inputs(request, grids, later)
        return [*found, neighbors.whole, neighbors.degree, labels]


def _with_labels(
    request: Request, around: Around, slots: CardSlots, dtype: torch.dtype
) -> tuple[CardSlots, Block]:
    """The slots with labels on their cards, and the block of labels, `[n, 2, c + 1]`.

    That has, in each hop, the mean known label less the typical one, and the log count. A centre's
    own label is left out of both. A hop without labels is zeros.
    """
    graph, settings, task = request.graph, request.settings, request.task
    assert task is not None
    nodes = graph.in_whole(around.nodes).to(around.device)
    known = known_labels(graph.target, nodes, task, settings.split)
    returns = around.hops.returns(known)  # Its sort is done before more memory is taken.
    label_sums = own_weights = None
    if settings.card_channels > 0:
        edges = label_weights(around.edges)
        label_sums = row_sums(*edges, known)
        own_weights = center_weights(edges, around.centers, around.slots, known)

    typical = task.typical_input().to(around.device)
    means = typical.new_empty(len(around.centers), HOPS, known.size(1), dtype=dtype)
    for rows, sums in around.hops.label_sums(known, returns, label_sums):
        count = sums[..., -1:]
        shares = (sums[..., :-1] / count - typical).masked_fill_(count == 0, 0)
        means[rows] = torch.cat([shares, count.log1p()], dim=2)
    cards = replace(slots.cards, labels=known, label_sums=label_sums)
    return replace(slots, cards=cards, center_weights=own_weights), Block(labels=means)


def _num_words(x: Features) -> Tensor:
    """`[m]`: the values of each row that are not zero."""
    if not isinstance(x, SparseFeatures):
        return x.dense().count_nonzero(1)
    running_total = F.pad((x.value != 0).cumsum(0), (1, 0))
    return running_total[x.ptr].diff()
