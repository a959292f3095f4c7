"""The cards and the scales of a small graph, on values worked out by hand."""

import math

import pytest
import torch
from helpers import small_task
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from pyg_node2grids import GridEncoder, GridLoader

LOG_3 = math.log(3)


@pytest.fixture
def tree():
    """0 - 1, and 1 - 2, 1 - 3, 1 - 4. The label of node 4 is not known."""
    return Data(
        x=torch.tensor([[1.0], [2.0], [4.0], [8.0], [16.0]]),
        edge_index=to_undirected(torch.tensor([[0, 1, 1, 1], [1, 2, 3, 4]])),
        y=torch.tensor([0, 1, 0, 1, 0]),
        train_mask=torch.tensor([True, True, True, True, False]),
    )


def blocks_of(data, **options):
    encoded = GridEncoder(**options).fit(data)(data)
    return next(iter(GridLoader(encoded, data.num_nodes, materialize=False))).grid.blocks


def test_the_labels_on_a_card_leave_out_the_centre(tree):
    labels = blocks_of(tree, k=5)['slots'].labels
    assert_close(
        labels[0],
        torch.tensor(
            [
                [0, 1, 1, LOG_3 / 2, LOG_3 / 2, LOG_3],  # Node 1, between the labels of 2 and 3.
                [1, 0, 1, 0, 0, 0],  # The second hop has no means.
                [0, 1, 1, 0, 0, 0],
                [0, 0, 0, 0, 0, 0],  # Node 4.
                [0, 0, 0, 0, 0, 0],  # An empty slot.
            ]
        ),
    )
    assert_close(labels[3, 0, 3:], torch.tensor([LOG_3, 0, LOG_3]))  # Nodes 0 and 2 remain.
    assert_close(labels[4, 0, 3:], math.log(4) * torch.tensor([2 / 3, 1 / 3, 1]))
    assert not labels[1, :, 3:].any()  # Node 1 is the only neighbour of each of its slots.


def test_the_columns_of_a_card(tree):
    blocks = blocks_of(tree, k=2, scaling='none')
    leaf, hub = -0.5, 2.0  # One of five standardised log degrees differs.
    assert_close(blocks['center'].columns[0], torch.tensor([[leaf, 1]]))
    assert_close(
        blocks['slots'].columns[0], torch.tensor([[hub, 2, leaf, 29 / 4], [leaf, 4, 0, 0]])
    )
    assert_close(blocks['summaries'].columns[0], torch.tensor([[hub, 2], [leaf, 29 / 4]]))


@pytest.mark.parametrize('is_sparse', [False, True])
def test_a_bag_of_words_keeps_its_size(is_sparse):
    data = small_task(num_features=200)
    words = 3 * (data.x > 2).float()
    data.x = words.to_sparse_csr() if is_sparse else words
    assert_close(blocks_of(data)['center'].columns[:, 0, 1], (words > 0).sum(1).log1p())


def test_a_card_holds_the_directions_of_most_variance():
    data = small_task(num_features=20)
    data.x = torch.randn(300, 20)
    data.x[:, 17] *= 30
    data.x[:, 11] *= 10
    columns = blocks_of(data, scaling='none', card_channels=3)['center'].columns[:, 0]
    correlation = torch.cat([columns[:, 1:], data.x[:, [17, 11]]], dim=1).t().corrcoef()
    assert correlation.diagonal(2).min() > 0.99


def test_the_scales_standardise_columns_and_never_shift_labels():
    data = small_task()
    channels = GridEncoder().fit(data).channels
    blocks = blocks_of(data)

    center = blocks['center'].columns[data.train_mask, 0]
    scaled = (center - torch.tensor(channels['center'].shift)) * torch.tensor(
        channels['center'].scale
    )
    assert_close(scaled.mean(0), torch.zeros(8))
    variance = scaled.var(0, correction=0)
    assert [float(variance[0]), float(variance[1:].sum())] == pytest.approx([1, 1], rel=1e-4)

    # Zeros must go on meaning "no labels".
    assert channels['labels'].shift == ()
    assert channels['slots'].shift[: channels['slots'].labels] == (0.0,) * 8
