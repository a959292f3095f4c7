"""One step along a relation, against values worked out beforehand."""

import pytest
import torch
from torch import tensor

from pyg_node2grids.encoding.relations import hops
from pyg_node2grids.encoding.relations.hops import Hop, SortedLinks
from pyg_node2grids.graph import Edges

LINKS = Edges(tensor([1, 2, 3, 2]), tensor([0, 0, 0, 1]), 3, weight=tensor([1.0, 1.0, 2.0, 5.0]))


def test_a_hop_weighs_its_links_and_ranks_by_degree():
    hop = Hop(SortedLinks(LINKS, LINKS.source.bincount()), tensor([1, 0, 1, 2]))
    values = tensor([[1.0], [2.0], [4.0], [8.0]])
    assert hop.mean(values[hop.ends]).tolist() == [[4], [5.5], [4], [0]]
    assert hops.take(hop.ends, hop.slots(3)[1], -1)[:2].tolist() == [[2, -1, -1], [2, 1, 3]]


def test_columns_are_summed_alike_in_groups(monkeypatch):
    values = torch.randn(4, 7)
    hop = Hop(SortedLinks(LINKS, None), tensor([0]))
    monkeypatch.setattr(hops, 'GROUP_ELEMENTS', 1)
    torch.testing.assert_close(hop.mean(values[hop.ends])[0], values[[1, 2, 3, 3]].mean(0))


def test_a_block_that_would_not_fit_is_refused():
    with pytest.raises(MemoryError, match='fewer nodes'):
        hops.allocate((2**31, 2**12), torch.half)
