import pytest
import torch

from pyg_node2grids.features import as_features
from pyg_node2grids.grid import Fusion, GridBatch
from pyg_node2grids.selection import Slots
from pyg_node2grids.training.noise import Noise


def grids_of(x, row, count, first=None):
    ids = torch.tensor([row], dtype=torch.int32).repeat(count, 1)
    slots = Slots(ids, None if first is None else torch.full((count,), first))
    fusion = Fusion(0.25).weights(x.dtype, x.device)
    return GridBatch(as_features(x), torch.zeros(count, dtype=torch.long), slots, fusion)


def test_dropped_neighbors_make_room():
    slots = Noise(neighbors=0.25)(grids_of(torch.ones(12), range(12), 2000, first=2), 3, 1).slots
    assert slots.ids.shape == (2000, 3) and (slots.ids.diff() > 0).all()
    assert (slots.ids[:, 0] == 0).float().mean() == pytest.approx(0.75, abs=0.03)
    assert torch.equal(slots.first, (slots.ids < 2).sum(1))


def test_input_noise_keeps_the_mean_and_differs_by_view():
    grids = grids_of(torch.ones(3, 500), [1, 2], 2000)
    assert Noise(nodes=0.5)(grids, 2, 1).dense().unique().tolist() == [0, 0.5, 1.5, 2]
    noisy = Noise(features=0.5)(grids, 2, views=2).dense()
    assert noisy.mean() == pytest.approx(1, abs=0.05)
    assert torch.equal(noisy[0], noisy[1999]) and not torch.equal(noisy[0], noisy[2000])
