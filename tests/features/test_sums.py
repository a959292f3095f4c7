import pytest
import torch
from torch.testing import assert_close

from pyg_node2grids import devices
from pyg_node2grids.features import weighted_sums


@pytest.mark.parametrize('as_on_a_gpu', [False, True])
@pytest.mark.parametrize('num_rows', [7, 2**16, 2**16 + 5])
def test_weighted_sums_and_gradients(num_rows, as_on_a_gpu, device, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr(devices, 'is_gpu', lambda device: True)
    rows = torch.randn(num_rows, 3, device=device, requires_grad=True)
    index = torch.randint(num_rows, (11, 5, 3), device=device)
    index[0, 0, 0] = num_rows - 1
    weight, grad = torch.randn(2, 11, 5, 3, device=device)
    weight.requires_grad_()
    out, expected = weighted_sums(rows, index, weight), (rows[index] * weight[..., None]).sum(2)
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(t, (rows, weight), grad) for t in (out, expected)))
