import pytest
import torch
from torch.testing import assert_close

from pyg_node2grids.encoding.neighborhood.hops import Hops
from pyg_node2grids.graph.edges import as_edges
from pyg_node2grids.selection.adjacency import Adjacency


@pytest.mark.parametrize('is_weighted', [False, True])
def test_equal_dense_products(is_weighted, device):
    edge_index, weight = torch.randint(20, (2, 120)), torch.rand(120) + 0.1
    adj = torch.zeros(20, 20).index_put_(tuple(edge_index.flip(0)), weight, True).fill_diagonal_(0)
    adj = adj if is_weighted else (adj > 0).float()
    count, step = (adj > 0).sum(1, keepdim=True), adj / adj.sum(1, keepdim=True).clamp(min=1e-9)

    at, values = torch.tensor([7, 0, 7, 19]), torch.randint(-2, 3, (20, 3)).float()
    edges = as_edges(edge_index.to(device), 20, weight=weight if is_weighted else None)
    hops, close = (
        Hops(Adjacency(edges).whole, at.to(device)),
        {'atol': 3e-3, 'rtol': 0, 'check_device': False},
    )
    one_hop = hops.first_means(values.to(device))
    ((_, means),) = hops.means(one_hop)
    assert_close(one_hop, step @ values, **close)
    assert_close(means.unbind(1), ((step @ values)[at], (step @ step @ values)[at]), **close)

    values[:, -1] = 1  # Every label is known.
    labels = values.to(device)
    without_returns = (step @ step).fill_diagonal_(0)
    expected = (count * step @ values)[at], (count * without_returns @ values)[at]
    ((_, sums),) = hops.label_sums(labels, hops.returns(labels))
    assert_close(sums.unbind(1), expected, **close)
