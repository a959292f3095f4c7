import torch
import torch.nn.functional as F

from pyg_node2grids.encoding.blocks import Block, Channels
from pyg_node2grids.encoding.relations.scales import forward_selection
from pyg_node2grids.nn.layers import ShortcutLayer


def select(values, y):
    return forward_selection(values, F.normalize(y - y.mean(0), dim=0))


def test_finds_columns_that_only_tell_together():
    x = torch.randn(2000, 50)
    x[:, 0] = 0  # A constant column, and below, a copy.
    x[:, 3] = x[:, 7] + 0.5 * x[:, 3]  # So column 7 alone says nothing about their difference.
    x[:, 4] = x[:, 3]
    sizes = select(x.clone(), (x[:, 3] - x[:, 7])[:, None])
    assert sizes.nonzero().view(-1).tolist() == [3, 7]
    torch.testing.assert_close(sizes[7], (x[:, 7].std() / x[:, 3].std()).sqrt())


def test_takes_nothing_from_noise_or_for_a_constant_target():
    chosen = [select(torch.randn(500, 200), torch.randn(500, 3)).sum() for _ in range(5)]
    assert chosen == [0] * 5
    assert select(torch.randn(50, 4), torch.ones(50, 1)).tolist() == [0] * 4


def test_the_layer_reads_its_values_bounded_and_scaled():
    scales = {'shift': (0, 0, 1, 0), 'scale': (1, 1, 2, 1)}
    channels = {
        'a': Channels('means', 2, columns=2, **scales, shortcuts=((2, 0.5),)),
        'b': Channels('means', 2, columns=2, **scales),
        'c': Channels('means', 2, columns=2, **scales, shortcuts=((0, 1.0), (3, 0.25))),
    }
    layer = ShortcutLayer(channels, 3)
    layer.reset_parameters()
    layer.lin.weight.data = torch.eye(3)
    blocks = {'a': torch.tensor([[[9, 9], [2.5, 9]]]), 'c': torch.tensor([[[-1.0, 9], [9, 100]]])}
    assert layer({name: Block(v) for name, v in blocks.items()}).tolist() == [[1.5, -1, 1]]
