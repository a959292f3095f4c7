"""What `Neighborhood` learns: the components of the features, and the scales of its blocks."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...features import Columns, Schema
from ...features.columns import leading_components
from ..blocks import Block, Channels
from ..grids import Grids
from ..request import Request

MAX_SUMMARIES = 64  # The most columns in a mean, the log degree among them.
SCALE_NODES, CARD_GRIDS = 2**16, 2**12  # The most training nodes that scales are taken from.
CARD_SHARE_SCALE = 3.0  # The shares of the classes around a slot vary less than its columns do.


def fit_columns(request: Request) -> tuple[Columns, bool]:
    """Returns how the features are read, and whether the number of words gets a column."""
    raw, settings = request.graph.raw, request.settings
    options = settings.scaling, settings.missing
    columns = Columns.fit(raw, Schema.fit(raw), *options, statistics_of=request.statistics)
    if not settings.summaries:
        return columns, False
    has_cards = settings.card_channels > 0
    counts = 2 if has_cards and columns.scaler.norm > 0 else 1
    on_cards = max(settings.card_channels - counts, 0) if has_cards else MAX_SUMMARIES
    x = columns.features(raw)
    basis = leading_components(x, columns.scaler, MAX_SUMMARIES - counts, on_cards)
    return replace(columns, basis=basis), counts == 2 and len(basis) > 0


def fit_degrees(request: Request) -> tuple[float, float]:
    """Returns the mean and the standard deviation of the log degree."""
    log_degree = request.topology().neighbors.degree.double().log1p()
    spread, mean = torch.std_mean(log_degree, correction=0)
    return float(mean), max(float(spread), 0.1)


def fit_channels(training: Grids, k: int, counts: int, is_bag: bool) -> dict[str, Channels]:
    """Returns each block's channels, with the shift and scale that give it a length of about 1.

    Args:
        counts: The number of columns before the components.
    """
    sample = training[:: math.ceil(len(training) / SCALE_NODES)]
    few = sample[:: math.ceil(len(sample) / CARD_GRIDS)].batch().blocks
    center, slots = few['center'].channels(), few['slots'].channels()
    if sample.blocks['slots'].cards.column_means is not None:
        center_scales = _scales(few['center'].columns[:, 0], counts, 1)
        center = few['center'].channels(*center_scales)
        slots = few['slots'].channels(*_card_scales(few['slots'], center_scales, counts))

    channels = {
        'center': replace(center, kind='center', features=training.x.width, is_bag=is_bag),
        'slots': replace(slots, kind='slots', rows=k, features=training.x.width),
    }
    if (labels := sample.blocks.get('labels')) is not None:
        # Labels get no shift, as 0 must keep meaning that none is known.
        size = labels.values.float().square().mean(0).sqrt().clamp(min=0.02)
        channels['labels'] = labels.channels(None, 1 / (size * (4 * size.size(1)) ** 0.5))
    if (means := sample.blocks.get('summaries')) is not None:
        hops = [_scales(hop, counts, hop.size(1) ** -0.5) for hop in means.values.unbind(1)]
        channels['summaries'] = means.channels(*torch.cat(hops, dim=1))
    return channels


def _scales(values: Tensor, counts: int, count_spread: float) -> Tensor:
    """Returns the shift and the scale of `[n, d]` columns, stacked as `[2, d]`.

    The first `counts` columns get the standard deviation `count_spread`. The components after them
    keep their proportions, at a joint length of 1.
    """
    if len(values) < 2:
        return torch.tensor([[0.0], [1.0]]).expand(2, values.size(1))
    spread, mean = torch.std_mean(values.float().cpu(), dim=0, correction=0)
    size = torch.empty_like(spread)
    size[:counts] = spread[:counts].clamp(min=0.1) / count_spread
    size[counts:] = spread[counts:].norm().clamp(min=1e-3)
    return torch.stack([mean, 1 / size])


def _card_scales(slots: Block, center_scales: Tensor, counts: int) -> Tensor:
    """Returns the `_scales` of cards. A slot's own columns are scaled as the centre's are."""
    assert slots.columns is not None and slots.weights is not None
    is_first_hop = slots.weights[..., 0] > 0
    means = _scales(slots.columns[is_first_hop][:, center_scales.size(1) :], counts, 1)
    width = slots.channels().labels
    labels = torch.stack([torch.zeros(width), torch.ones(width)])
    labels[1, width // 2 : -1] = CARD_SHARE_SCALE
    return torch.cat([labels, center_scales, means], dim=1)
