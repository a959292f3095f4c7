import psutil
import pytest
import torch
from helpers import oracle, plain_grid, random_graph
from torch.testing import assert_close

from pyg_node2grids import to_grid

TABLE = torch.tensor([[1, -1], [0, -1], [-1, -1]])
X = torch.tensor([[4.0], [8.0], [16.0]])


@pytest.mark.parametrize(
    ('fill', 'expected'),
    [
        ('fuse', [[7, 1], [5, 2], [4, 4]]),
        ('zero', [[7, 0], [5, 0], [0, 0]]),
        ('center', [[7, 4], [5, 8], [16, 16]]),
    ],
)
def test_by_hand(fill, expected, device):
    assert to_grid(X.to(device), TABLE, 0.25, fill=fill)[..., 0].tolist() == expected
    rows = to_grid(X, TABLE[[2, 0]], 0.25, nodes=[2, 0], fill=fill)
    assert rows[..., 0].tolist() == [expected[2], expected[0]]


@pytest.mark.parametrize('dtype', [torch.double, torch.half, torch.bfloat16, torch.int, torch.bool])
def test_types(dtype):
    x = X.to(dtype)
    expected = plain_grid(x.double(), TABLE, 0.4)
    expected = expected.to(dtype if dtype.is_floating_point else torch.float)
    assert_close(to_grid(x, TABLE), expected)
    assert_close(to_grid(x[:, 0], TABLE), expected)


@pytest.mark.parametrize(
    'form',
    [
        torch.Tensor.to_sparse_coo,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        torch.Tensor.numpy,
        lambda x: x.t().contiguous().t(),
        lambda x: x.flip(0).numpy()[::-1],
    ],
)
def test_forms_of_x_in_chunks(form, monkeypatch):
    monkeypatch.setattr('pyg_node2grids.encoding.grids.CHUNK_ELEMENTS', 150)
    data = random_graph()
    x, table = data.x.relu(), oracle(data.edge_index, 4, 30)
    assert_close(to_grid(form(x), table), plain_grid(x, table, 0.4))


def test_gradient():
    x = torch.randn(3, 2, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: to_grid(x, TABLE), x)


@pytest.mark.skipif(psutil.virtual_memory().available < 8e9, reason='needs 8 GB of memory')
def test_past_two_to_the_31_elements():
    x = torch.randn(1025, 2048).half()
    table = torch.randint(1025, (1025, 1024))
    out = to_grid(x, table, 0.5)
    assert out.numel() > 2**31
    assert_close(out[-1], ((x[-1].float() + x[table[-1]].float()) / 2).half())


def test_too_large_is_refused_before_allocating():
    with pytest.raises(MemoryError, match=r'12,000\.0 GB.*materialize=False'):
        to_grid(torch.zeros(1, 1).expand(3, 10**9), torch.zeros(3, 1000, dtype=torch.long))


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ({'theta': 1.5}, 'from 0 to 1'),
        ({'theta': float('nan')}, 'from 0 to 1'),
        ({'fill': 'mean'}, 'fuse'),
        ({'neighbors': TABLE[:2]}, "Pass 'nodes'"),
        ({'neighbors': TABLE + 2}, 'node id 3'),
        ({'neighbors': TABLE - 1}, 'node id -2'),
        ({'x': None}, 'needs none.*T.OneHotDegree'),
        ({'x': X[..., None]}, 'num_features'),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        to_grid(**{'x': X, 'neighbors': TABLE} | arguments)
