"""Hands the effects of cards and means on to named columns, for `reasons`."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from ...graph.edges import DIRECTIONS
from ...tasks import Task
from ..blocks import HOPS
from ..dense import Layout
from ..effects import Gradients, Named, of_counts, of_labels, through_basis
from ..request import Request
from ..slots import HopEffects, step_along


def add_directions(hops: HopEffects, request: Request, is_weighted: bool) -> None:
    """Adds the places of the incoming and the outgoing neighbours, which have no slots."""
    for flow, name in DIRECTIONS.items():
        hops.places.append(hops.own @ step_along(request.graph, flow, is_weighted))
        hops.names.append(f'among {name} neighbours')
    hops.pools = F.pad(hops.pools, (0, 0, 0, len(DIRECTIONS)))
    hops.of_hops = F.pad(hops.of_hops, (0, 0, 0, len(DIRECTIONS)))


def add_components(hops: HopEffects, gradients: Gradients, layout: Layout, counts: int) -> None:
    """Adds the effects of the components to those of the features that they are made of.

    Args:
        counts: The number of columns before the components, on a card and in a mean.
    """
    on_blocks, rows = gradients.on_blocks, gradients.rows
    basis, on_slots = hops.columns.basis, on_blocks['slots'].columns
    assert basis is not None and on_slots is not None
    width = 1 + layout.card_components
    card_basis = basis[: max(width - counts, 0)]
    hops.of_own += on_blocks['center'].values[:, 0, counts:] @ card_basis * rows[:, 0]
    hops.of_hops += hops.pools @ (on_slots[..., counts:width] @ card_basis * rows[:, 1:])
    on_means = on_blocks['summaries'].values[..., counts:].clone()
    # The means on the cards are over the second hop.
    on_means[:, 1, : len(card_basis)] += on_slots[..., width + counts :].sum(1)
    for hop, place in enumerate(hops.places):
        hops.of_hops[:, hop] += through_basis(hops.columns, hops.raw, place, on_means[:, hop])


def degrees_and_labels(
    hops: HopEffects, gradients: Gradients, layout: Layout, task: Task, left: dict[str, Tensor]
) -> Iterator[Named]:
    """Yields the columns of degrees and known labels, and takes all plain blocks out of `left`."""
    of_known, of_cards = left.pop('slots').tensor_split([layout.labels + layout.card_labels], dim=2)
    mean_degree = 1 + layout.card_components  # The position of the mean log degree on a card.
    of_degrees = (hops.pools @ of_cards[..., :1])[..., 0]
    of_degrees[:, 1] += of_cards[..., mean_degree : mean_degree + 1].sum((1, 2))
    if layout.summaries:
        of_degrees += left.pop('summaries')[..., 0]
    of_own_degree = left.pop('center')[:, 0, 0]
    yield of_counts(f'number of {hops.neighbors}', hops.own, hops.step, of_own_degree)
    for hop, where in enumerate(hops.names[:HOPS]):
        yield of_counts(f'mean degree {where}', hops.places[hop], hops.step, of_degrees[:, hop])
    for name, row in zip(DIRECTIONS.values(), range(HOPS, layout.means), strict=False):
        counts = hops.places[row].getnnz(1)[:, None]
        yield Named([f'number of {name} neighbours'], counts, of_degrees[:, row, None])

    if layout.labels:
        by_hop = left.pop('labels') + hops.pools @ of_known[..., : layout.labels]
        by_hop[:, 1, : layout.card_labels] += of_known[..., layout.labels :].sum(1)
        for hop, where in enumerate(hops.names):
            yield of_labels(where, task, gradients.blocks['labels'].values[:, hop], by_hop[:, hop])
