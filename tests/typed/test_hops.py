"""One step along a relation, against values worked out by hand."""

import math

import pytest
import torch
from torch import tensor

from pyg_node2grids.encoding.relations import hops
from pyg_node2grids.encoding.relations.hops import Bags, History, Queries, SortedLinks
from pyg_node2grids.graph import Edges

# Node 0 has the sources 3, 1, 2 and 1 at the times 5, 1, 5 and 9. Node 1 has none, and node 2 one.
LINKS = Edges(tensor([3, 1, 2, 1, 0]), tensor([0, 0, 0, 0, 2]), 3, time=tensor([5, 1, 5, 9, 2]))
VALUES = tensor([[1.0], [2.0], [4.0], [8.0]])


def test_a_history_reads_up_to_its_time():
    queries = Queries(tensor([0, 0, 0, 1, 2, -1]), tensor([0, 5, 9, 9, 9, 9]))
    hop = History(SortedLinks(LINKS), queries)
    assert hop.count.tolist() == [0, 3, 4, 0, 1, 0]
    assert hop.latest(1).tolist() == [0, 2, 1, 0, 1, 0]  # The two at time 5 stay together.
    assert hop.within(4).tolist() == [0, 2, 1, 0, 0, 0]  # One that is 4 old is outside.
    means = hop.means(VALUES[hop.onward.nodes], [hop.latest(1), hop.count])[..., 0]
    torch.testing.assert_close(means.t(), tensor([[0, 6, 2, 0, 1, 0], [0, 14 / 3, 4, 0, 1, 0]]))
    entries, slots = hop.slots(2)
    assert hops.take(hop.onward.nodes, slots, -1)[:3].tolist() == [[-1, -1], [3, 2], [1, 3]]
    assert hop.ages(entries)[[2, 4]].tolist() == [[0, 4], [7, math.inf]]


def test_a_history_holds_no_later_link():
    hop = History(SortedLinks(LINKS), Queries(tensor([0]), tensor([4])))
    assert (hop.onward.nodes.tolist(), hop.onward.times.tolist()) == ([1], [1])


def test_a_join_passes_its_time_on():
    hop = Bags(SortedLinks(LINKS), Queries(tensor([0, 0, 1]), tensor([3, 20, 20])), most=1)
    assert (hop.onward.nodes.tolist(), hop.onward.times.tolist()) == ([1, 1], [3, 20])
    assert hop.mean(tensor([[5.0], [7.0]])).tolist() == [[5], [7], [0]]


def test_bags_weigh_their_links_and_rank_by_degree():
    links = Edges(
        tensor([1, 2, 3, 2]), tensor([0, 0, 0, 1]), 3, weight=tensor([1.0, 1.0, 2.0, 5.0])
    )
    hop = Bags(SortedLinks(links, links.source.bincount()), Queries(tensor([1, 0, 1, 2])))
    assert hop.mean(VALUES[hop.onward.nodes]).tolist() == [[4], [5.5], [4], [0]]
    assert hops.take(hop.onward.nodes, hop.slots(3)[1], -1)[:2].tolist() == [[2, -1, -1], [2, 1, 3]]


def test_columns_are_summed_alike_in_groups(monkeypatch):
    values = torch.randn(4, 7)
    hop = History(SortedLinks(LINKS), Queries(tensor([0]), tensor([9])))
    monkeypatch.setattr(hops, 'GROUP_ELEMENTS', 1)
    torch.testing.assert_close(hop.mean(values[hop.onward.nodes])[0], values[[3, 1, 2, 1]].mean(0))


def test_a_block_that_would_not_fit_is_refused():
    with pytest.raises(MemoryError, match='fewer nodes'):
        hops.allocate((2**31, 2**12), torch.half)
