import pytest
import torch
from helpers import classifier

from pyg_node2grids.graph.edges import as_edges
from pyg_node2grids.selection import select


@pytest.mark.parametrize(('forked', 'expected'), [(False, 'cuda'), (True, 'cpu')])
def test_a_forked_child_stays_on_the_cpu(forked, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: True)
    monkeypatch.setattr(torch.cuda, '_is_in_bad_fork', lambda: forked)
    monkeypatch.setattr(torch.cuda, 'current_device', lambda: 0)
    monkeypatch.setattr(torch.cuda, 'device_count', lambda: 1)
    monkeypatch.setattr(select, 'free_memory', lambda device: 2**40)
    edges = as_edges(torch.zeros(2, select.LARGE_GRAPH_EDGES, dtype=torch.long))
    assert select.selection_device(edges).type == classifier(device=None).device.type == expected


def test_selection_asks_its_own_gpu_for_memory(monkeypatch):
    monkeypatch.setattr(select, 'free_memory', lambda device: 2**40 * (device.index == 3))
    edges = as_edges(torch.zeros(2, select.LARGE_GRAPH_EDGES, dtype=torch.long))
    found = [select.selection_device(edges, torch.device('cuda', i)) for i in (3, 0)]
    assert found == [torch.device('cuda', 3), torch.device('cpu')]
