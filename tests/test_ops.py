import pytest
import torch
from torch.testing import assert_close

from pyg_node2grids.ops import dropout, weighted_sums


@pytest.mark.parametrize('num_rows', [7, 2**16, 2**16 + 5])
def test_weighted_sums_and_gradient(num_rows, device):
    rows = torch.randn(num_rows, 3, device=device, requires_grad=True)
    index = torch.randint(num_rows, (11, 5, 3), device=device)
    index[0, 0, 0] = num_rows - 1
    weight, grad = torch.randn(2, 11, 5, 3, device=device)
    out, expected = weighted_sums(rows, index, weight), (rows[index] * weight[..., None]).sum(2)
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(t, rows, grad) for t in (out, expected)))


@pytest.mark.parametrize('p', [0.1, 0.5, 0.9])
def test_dropout_keeps_the_mean(p):
    x = torch.ones(100_001, 3)
    out = dropout(x, p)
    assert (out == 0).float().mean() == pytest.approx(p, abs=0.005)
    assert out.max() == pytest.approx(1 / (1 - p), rel=1e-3)
    assert dropout(x, p, training=False) is x
    assert not dropout(x, 1.0).any()
