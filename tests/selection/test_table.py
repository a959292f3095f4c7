import pickle
import random

import pytest
import torch
from helpers import oracle

from pyg_node2grids import NeighborTable, select_neighbors
from pyg_node2grids.selection import _kernels


@pytest.mark.parametrize('seed', range(40))
def test_equals_a_fresh_selection(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    n, k, skew = rng.randint(0, 40), rng.randint(1, 8), rng.choice([1, 2])
    edges = (torch.rand(2, rng.randint(0, 3 * n)) ** skew * n).long()
    table = NeighborTable(edges, k, n)
    for _ in range(25):
        before = table.neighbors
        n += rng.choice([0, 0, 1, 3])
        new = (torch.rand(2, rng.randint(0, min(n, 6))) ** skew * n).long()
        changed = table.add_edges(new, n)
        edges = torch.cat([edges, new], dim=1)
        after = oracle(edges, k, n)
        assert torch.equal(table.neighbors, after)
        differs = (after[: len(before)] != before).any(1).nonzero().view(-1).tolist()
        assert changed.tolist() == differs + list(range(len(before), n))


def test_grows_to_the_largest_id(device):
    table = NeighborTable(torch.tensor([[0], [1]], device=device), 2)
    assert table.add_edges(torch.tensor([[1], [3]])).tolist() == [2, 3]
    assert table[[3, 0]].tolist() == [[1, 0], [-1, -1]]
    assert table.neighbors.device.type == device
    assert torch.equal(pickle.loads(pickle.dumps(table)).neighbors, table.neighbors)


def test_a_failed_update_leaves_the_table_whole(monkeypatch):
    edges, new = torch.randint(20, (2, 40)), torch.randint(25, (2, 10))
    table = NeighborTable(edges, 4, 20)
    for bad, num_nodes in [(new.float(), None), (-new, None), (new.t(), None), (new[:, :0], 19)]:
        with pytest.raises(ValueError, match=r'edge_index|num_nodes'):
            table.add_edges(bad, num_nodes)

    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_kernels, 'fill_rows', interrupt)
        table.add_edges(new, 25)
    assert torch.equal(table.neighbors, select_neighbors(edges, 4, 20))
    table.add_edges(new, 25)
    assert torch.equal(table.neighbors, select_neighbors(torch.cat([edges, new], 1), 4, 25))
