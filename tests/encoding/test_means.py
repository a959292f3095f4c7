import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch_geometric.data import Data

from pyg_node2grids import GridEncoder
from pyg_node2grids.encoding.neighborhood.hops import Hops, Subset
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
    hops = Hops(Adjacency(edges).whole, at.to(device), Subset(None))
    close = {'atol': 3e-3, 'rtol': 0, 'check_device': False}
    (one_hop,) = hops.first_means(values.to(device))
    ((_, means),) = hops.means(one_hop)
    assert_close(one_hop, step @ values, **close)
    assert_close(means.unbind(1), ((step @ values)[at], (step @ step @ values)[at]), **close)

    y, is_known = torch.arange(20) % 3, torch.arange(20) % 4 < 3
    data = Data(edge_index=edge_index, y=y, train_mask=is_known, num_nodes=20)
    data.edge_weight = weight if is_weighted else None
    encoder = GridEncoder(k=4, flow='source_to_target', device=device).fit(data)
    found = encoder.encode(encoder.read(data.to(device)), at).blocks['labels'].labels
    known = F.pad(F.one_hot(y), (0, 1), value=1).float() * is_known[:, None]
    without_returns = (step @ step).fill_diagonal_(0)
    sums = torch.stack([count * step @ known, count * without_returns @ known], dim=1)[at]
    shares = (sums[..., :3] / sums[..., 3:] - torch.tensor(encoder.task.prior)).nan_to_num(0)
    assert_close(found, torch.cat([shares, sums[..., 3:].log1p()], dim=2), **close)
