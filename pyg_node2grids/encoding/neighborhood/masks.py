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
from .directions import Directions
from .hops import Around


class NodeEffects:
    """Shares the effects of one grid's cards and means among the nodes that they are made of.

    Attributes:
        read: The centre and the nodes in its slots, of shape `[1 + k]`.
        ids, weights: The result of `_weights_in_means`.
    """

    def __init__(
        self, request: Request, grids: Grids, gradients: Gradients, layout: Layout
    ) -> None:
        self.request = request
        self.grids = grids
        self.gradients = gradients
        self.layout = layout
        self.read = grids.rows_read()[0].cpu()
        self.ids, self.weights = _weights_in_means(request, layout.means)

    def add_components(self, features: Tensor, basis: Tensor, counts: int) -> None:
        """Adds the effects of the components to the `[N, f]` effects of the `features`.

        Args:
            counts: The number of columns before the components, on a card and in a mean.
        """
        on_own, on_means = _component_gradients(self.gradients.on_blocks, self.layout, counts)
        is_filled = F.pad(self.grids.slots[0].cpu() >= 0, (1, 0), value=True)[:, None]
        features.index_add_(0, self.read, (on_own @ basis) * self.gradients.rows[0] * is_filled)
        for part, x in subset(self.grids.x, self.ids).chunks():
            on_features = self.weights[:, part].t() @ on_means @ basis
            features[self.ids[part]] += on_features * x.dense().cpu()

    def add_labels(self, labels: Tensor) -> None:
        """Adds the effect of each known label to `labels`, which has the shape `[N]`."""
        request, gradients, task = self.request, self.gradients, self.request.task
        assert task is not None
        of_slots = gradients.on_blocks['slots'].values[0] * gradients.blocks['slots'].values[0]
        labels.index_add_(0, self.read[1:], of_slots[:, : self.layout.labels].sum(1))
        known = known_labels(request.graph.target, self.ids, task, request.settings.split)
        known[self.ids == request.nodes] = 0  # The centre's own label is no input.
        labels[self.ids] += _label_effects(gradients, self.layout, task, self.weights, known)


def _weights_in_means(request: Request, count: int) -> tuple[Tensor, Tensor]:
    """Returns the `m` nodes within two hops, and the weight of each in each mean, as a matrix.

    Its rows are the `count` means of the hops and directions, and then that on the card of each
    slot. A mean is linear, so its weights are its gradient.
    """
    node, topology = request.nodes, request.topology()
    around = Around(topology.neighbors, node, topology.slots(node, request.k), True, True)
    shape = len(around.degree), count + request.k
    values = torch.zeros(shape, device=around.device, requires_grad=True)
    hops = around.hops
    one_hop = torch.cat([*hops.first_means(values)])
    ((_, both_hops),) = hops.means(hops.near.rows(one_hop))
    of_slots = one_hop[around.slots[0], count:].diagonal() * (around.weights[0, 1:, 0] > 0)
    total = both_hops[0].diagonal().sum() + of_slots.sum()
    if count > HOPS:
        total = (
            total
            + Directions(request, around).means(hops.near.rows(values))[0].diagonal(HOPS).sum()
        )
    weights = torch.autograd.grad(total, values)[0].t().cpu()
    at = weights.any(0).nonzero().view(-1)
    return around.nodes.cpu()[at], weights[:, at]


def _component_gradients(
    on_blocks: dict[str, Block], layout: Layout, counts: int
) -> tuple[Tensor, Tensor]:
    """Returns the gradients on the `d` components.

    Those of the centre and the slots have the shape `[1 + k, d]`, and those of the means
    `[means + k, d]`.
    """
    on_cards = on_blocks['slots'].values[0, :, layout.labels + layout.card_labels :]
    on_slots, on_card_means = on_cards.tensor_split([1 + layout.card_components], dim=1)
    on_own = torch.cat([on_blocks['center'].values[0], on_slots])

    def components(columns: Tensor) -> Tensor:
        """Returns the components of `columns`, padded with zeros to all `d` of them."""
        return F.pad(columns, (0, layout.summaries - columns.size(1)))[:, counts:]

    on_means = [components(on_blocks['summaries'].values[0]), components(on_card_means)]
    return components(on_own), torch.cat(on_means)


def _label_effects(
    gradients: Gradients, layout: Layout, task: Task, weights: Tensor, known: Tensor
) -> Tensor:
    """Returns the `[m]` effects that the `known` labels, `[m, c + 1]`, have through the means."""
    means = gradients.blocks['labels'].values[0]
    on_means = gradients.on_blocks['labels'].values[0]
    typical = task.typical_input().expand(layout.means, -1)
    if layout.card_labels:  # A card has its mean times the log count, with nothing taken off.
        card_labels = slice(layout.labels, layout.labels + layout.card_labels)
        cards = gradients.blocks['slots'].values[0, :, card_labels]
        on_cards = gradients.on_blocks['slots'].values[0, :, card_labels].clone()
        on_cards[:, :-1] *= cards[:, -1:]
        means = torch.cat([means, cards])
        on_means = torch.cat([on_means, on_cards])
        typical = F.pad(typical, (0, 0, 0, len(means) - layout.means))
    # Each label in a mean gets its own part of the mean, and its weight's part of the count.
    effects = on_means[:, :-1] @ known[:, :-1].t()
    effects -= (on_means[:, :-1] * typical).sum(1, keepdim=True)
    effects += on_means[:, -1:] * means[:, -1:]
    shares = F.normalize(weights[: len(means)] * known[:, -1], p=1, dim=1)
    return (shares * effects).sum(0)
