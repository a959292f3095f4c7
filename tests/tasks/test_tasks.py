"""Losses and scores, on values worked out by hand."""

import math

import pytest
import torch
from torch.testing import assert_close

from pyg_node2grids.tasks import Classes, MultiLabel, evaluate

# The mean (0.75, 0.25), squared and normalised, is the target (0.9, 0.1).
VIEWS = torch.tensor([[[0.9, 0.1]], [[0.6, 0.4]]])


def test_disagreement():
    assert Classes(2).disagreement(VIEWS.log(), 0.5).tolist() == pytest.approx([0.09])
    assert MultiLabel(1).disagreement(VIEWS[..., :1].logit(), 0.5).tolist() == pytest.approx(
        [0.045]
    )


def test_the_target_of_consistency_gets_no_gradient():
    # The first view is on the target. The second has 2 * (0.6 - 0.9) * 0.6 * 0.4.
    logits = VIEWS.log().requires_grad_()
    Classes(2).disagreement(logits, 0.5).sum().backward()
    assert_close(logits.grad, torch.tensor([[[0, 0]], [[-0.144, 0.144]]]))


def test_label_smoothing():
    logits, y = torch.tensor([[0.75, 0.25]] * 2).log(), torch.tensor([0, -1])
    expected = -0.9 * math.log(0.75) - 0.1 * math.log(0.25)
    assert Classes(2).loss(logits, y, 0.2).tolist() == pytest.approx([expected, 0])


def test_unknown_labels_count_for_nothing():
    task, logits, y = MultiLabel(3), torch.tensor([[0.0, 5.0, 1.0]]), torch.tensor([[1, -1, 1]])
    assert task.loss(logits, y).tolist() == pytest.approx([math.log(2) + math.log1p(math.exp(-1))])
    assert evaluate('f1_micro', task, logits, y) == pytest.approx(2 / 3)
