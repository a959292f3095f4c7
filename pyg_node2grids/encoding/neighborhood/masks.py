"""Hands the effects of cards and means on to nodes, for `explain`.

Means and components are linear in the nodes around a centre, so each node gets its part.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...features import subset
from ...graph import known_labels
from ...tasks import Task
from ..blocks import HOPS, Block
from ..dense import Layout
from ..effects import Gradients
from ..grids import Grids
from ..request import Request
from .hops import Around


class NodeEffects:
    """Adds to the effects of all nodes on the prediction for the one node of `request`."""

    def __init__(self, request: Request, grids: Grids, found: Gradients, layout: Layout) -> None:
        self.request, self.grids, self.found, self.layout = request, grids, found, layout
        self.read = grids.rows_read()[0].cpu()
        self.ids, self.weights = _weights_in_means(request)

    def add_components(self, features: Tensor, basis: Tensor, counts: int) -> None:
        """Adds to `features`, `[N, f]`. Cards and means have `counts` columns before components."""
        on_own, on_means = _component_gradients(self.found.on_blocks, self.layout, counts)
        is_filled = F.pad(self.grids.slots[0].cpu() >= 0, (1, 0), value=True)[:, None]
        features.index_add_(0, self.read, (on_own @ basis) * self.found.rows[0] * is_filled)
        for part, x in subset(self.grids.x, self.ids).chunks():
            on_features = self.weights[:, part].t() @ on_means @ basis
            features[self.ids[part]] += on_features * x.dense().cpu()

    def add_labels(self, labels: Tensor) -> None:
        """Adds to `labels`, `[N]`."""
        request, found, task = self.request, self.found, self.request.task
        assert task is not None
        of_slots = _labels(found.on_blocks['slots']) * _labels(found.blocks['slots'])
        labels.index_add_(0, self.read[1:], of_slots[:, : self.layout.labels].sum(1))
        known = known_labels(request.graph.target, self.ids, task, request.settings.split)
        known[self.ids == request.nodes] = 0
        labels[self.ids] += _label_effects(found, self.layout, task, self.weights, known)


def _labels(block: Block) -> Tensor:
    """`[rows, labels]`, of the block of one grid."""
    assert block.labels is not None
    return block.labels[0]


def _columns(block: Block) -> Tensor:
    assert block.columns is not None
    return block.columns[0]


def _weights_in_means(request: Request) -> tuple[Tensor, Tensor]:
    """The `m` nodes within two hops, and `[2 + k, m]`: the weight of each in each mean.

    The means are those of the two hops, and then that on the card of each slot.
    """
    node, topology = request.nodes, request.topology()
    around = Around(topology.neighbors, node, topology.slots(node, request.k), True, True)
    shape = len(around.degree), HOPS + request.k
    values = torch.zeros(shape, device=around.device, requires_grad=True)
    one_hop = around.hops.first_means(values)
    ((_, both_hops),) = around.hops.means(one_hop)
    of_slots = one_hop[around.slots[0], HOPS:].diagonal() * (around.weights[0, 1:, 0] > 0)
    total = both_hops[0].diagonal().sum() + of_slots.sum()
    weights = torch.autograd.grad(total, values)[0].t().cpu()
    at = weights.any(0).nonzero().view(-1)
    return around.nodes.cpu()[at], weights[:, at]


def _component_gradients(
    on_blocks: dict[str, Block], layout: Layout, counts: int
) -> tuple[Tensor, Tensor]:
    """For the components of centre and slots, `[1 + k, d]`, and of the means, `[2 + k, d]`."""
    width = 1 + layout.card_components
    on_slots, on_card_means = _columns(on_blocks['slots']).tensor_split([width], dim=1)
    on_own = torch.cat([_columns(on_blocks['center']), on_slots])

    def components(columns: Tensor) -> Tensor:
        return F.pad(columns, (0, layout.summaries - columns.size(1)))[:, counts:]

    on_means = [components(_columns(on_blocks['summaries'])), components(on_card_means)]
    return components(on_own), torch.cat(on_means)


def _label_effects(
    found: Gradients, layout: Layout, task: Task, weights: Tensor, known: Tensor
) -> Tensor:
    """`[m]`: the effect of each of the `known` labels, `[m, c + 1]`, through the means."""
    means = _labels(found.blocks['labels'])
    on_means = _labels(found.on_blocks['labels'])
    typical = task.typical_input().expand(HOPS, -1)
    if layout.card_labels:  # A card has its mean times the log count, with nothing taken off.
        cards = _labels(found.blocks['slots'])[:, layout.labels :]
        on_cards = _labels(found.on_blocks['slots'])[:, layout.labels :].clone()
        on_cards[:, :-1] *= cards[:, -1:]
        means = torch.cat([means, cards])
        on_means = torch.cat([on_means, on_cards])
        typical = F.pad(typical, (0, 0, 0, len(means) - HOPS))
    # Each label in a mean gets its own part of the mean, and its weight's part of the count.
    effects = on_means[:, :-1] @ known[:, :-1].t()
    effects -= (on_means[:, :-1] * typical).sum(1, keepdim=True)
    effects += on_means[:, -1:] * means[:, -1:]
    shares = F.normalize(weights[: len(means)] * known[:, -1], p=1, dim=1)
    return (shares * effects).sum(0)
