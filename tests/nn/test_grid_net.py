"""`GridNet` with one channel a layer, on values worked out by hand."""

import math

import pytest
import torch

from pyg_node2grids import GridNet
from pyg_node2grids.encoding.blocks import Block, Channels
from pyg_node2grids.nn.layers import MeansLayer

CHANNELS = {'center': Channels('center', 1, 1, 1), 'slots': Channels('slots', 3, 1, 1)}
# Each row has a feature, the log degree, and the weights in the two pools.
GRID = torch.tensor([[[2.0, 1, 1, 0], [4, 0, 1, 0], [-9, 2, 1, 0], [6, 1, 0, 1]]])


def net(hidden=1, **options):
    """Every weight is 1 and every bias 0. The attention triples the weight of the first slot."""
    options = {'conv_channels': 1, 'depth': 0, 'heads': 2, 'act': 'relu'} | options
    model = GridNet(CHANNELS, hidden, 1, **options).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if not name.endswith('mix'):
            parameter.fill_(0 if name.endswith('bias') else 1)
    model.attention.copy_(torch.tensor([[1.0, 0, 0], [3, 0, 0]]))
    return model


def test_the_centre_and_the_two_pools():
    model, seen = net(theta=0.5), []
    model.lin1.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0][0].tolist()))
    model(GRID)
    center = 2 + 1
    slots = [4 + 0 + center / 2, 0, 6 + 1 + center / 2]  # The second is negative before the ReLU.
    assert seen == pytest.approx([center, (3 * slots[0] + slots[1]) / 4, slots[2]])


def test_the_mean_net():
    mean = (2 + 3 * 4 - 9 + 6) / 6
    assert float(net(pool_first=True, theta=0.25)(GRID)) == pytest.approx(0.25 * 2 + 0.75 * mean)


def test_a_residual_block_adds_to_its_input():
    model = net(hidden=2, depth=1)
    model.lin1.weight[1] = 0  # The layer norms then give (1, -1).
    model.residuals[0].lin1.weight.copy_(torch.tensor([[2.0, 0], [0, 1]]))  # (2, 0) after ReLU.
    model.residuals[0].lin2.weight.copy_(torch.tensor([[1.0, 5], [4, 5]]))
    assert model.embed(GRID)[0].tolist() == pytest.approx([1 + 2, -1 + 8], rel=1e-4)


def test_the_layer_of_summaries_standardises_them():
    layer = MeansLayer(Channels('means', 2, columns=1, shift=(1, 2), scale=(10, 100)), 1)
    layer.lin.load_state_dict({'weight': torch.ones(1, 2), 'bias': torch.zeros(1)})
    assert layer(Block(torch.tensor([[[3.0], [5.0]]])), lambda h: h).item() == 20 + 300


def test_the_layer_of_labels_weighs_a_share_by_its_count():
    layer = MeansLayer(Channels('labels', 1, labels=2, scale=(2, 3)), 3)
    layer.lin.load_state_dict({'weight': torch.eye(3), 'bias': torch.zeros(3)})
    out = layer(Block(labels=torch.tensor([[[0.25, math.log(5)]]])), None)
    assert out[0].tolist() == pytest.approx([0.5, 3 * math.log(5), 0.25 * math.log(5)])


def test_cards_are_standardised():
    channels = dict(CHANNELS)
    channels['slots'] = Channels('slots', 3, 1, columns=1, shift=(1,), scale=(10,))
    model, plain = GridNet(channels, 4, 2).eval(), GridNet(CHANNELS, 4, 2).eval()
    plain.load_state_dict(model.state_dict(), strict=False)
    by_hand = GRID.clone()
    by_hand[0, 1:, 1] = torch.tensor([-10, 10, 0])
    torch.testing.assert_close(model(GRID), plain(by_hand))
