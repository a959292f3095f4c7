import pytest
import torch

from pyg_node2grids.nn.noise import dropout


@pytest.mark.parametrize('p', [0.1, 0.5, 0.9])
def test_dropout_keeps_the_mean(p):
    x = torch.ones(100_001, 3)
    out = dropout(x, p)
    assert (out == 0).float().mean() == pytest.approx(p, abs=0.005)
    assert out.max() == pytest.approx(1 / (1 - p), rel=1e-3)
    assert dropout(x, 0) is x
    assert not dropout(x, 1.0).any()


@pytest.mark.parametrize('p', [0.3, 1e-6])
def test_a_generator_leaves_torchs_own_alone(p, device):
    x, state = torch.ones(1000, device=device), torch.get_rng_state()
    first, second = (dropout(x, p, torch.Generator(device).manual_seed(1)) for _ in range(2))
    assert torch.equal(first, second) and torch.equal(torch.get_rng_state(), state)
