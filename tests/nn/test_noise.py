import pytest
import torch

from pyg_node2grids.encoding.grids import Fusion, Grids
from pyg_node2grids.features import as_features
from pyg_node2grids.nn.noise import Noise


def grids_of(x, row, count):
    ids = torch.tensor([row], dtype=torch.int32).repeat(count, 1)
    fusion = Fusion(0.25).weights(x.dtype, x.device)
    return Grids(as_features(x), torch.zeros(count, dtype=torch.long), ids, fusion)


def test_dropped_neighbors_make_room():
    slots = Noise(neighbors=0.25)(grids_of(torch.ones(12), range(12), 2000), 3, 1).slots
    assert slots.shape == (2000, 3) and (slots.diff() > 0).all()
    assert (slots[:, 0] == 0).float().mean() == pytest.approx(0.75, abs=0.03)


def test_input_noise_keeps_the_mean_and_differs_by_view():
    grids = grids_of(torch.ones(3, 500), [1, 2], 2000)
    assert Noise(nodes=0.5)(grids, 2, 1).dense().unique().tolist() == [0, 0.5, 1.5, 2]
    noisy = Noise(features=0.5)(grids, 2, views=2).dense()
    assert noisy.mean() == pytest.approx(1, abs=0.05)
    assert torch.equal(noisy[0], noisy[1999]) and not torch.equal(noisy[0], noisy[2000])
