"""The metrics that are worked out on the device, against scikit-learn."""

import pytest
import torch
from sklearn import metrics as theirs

from pyg_node2grids.tasks import Classes, MultiLabel, Regression, metrics, scorers


@pytest.fixture(autouse=True)
def no_scorer(monkeypatch):
    monkeypatch.delattr(scorers, 'score')


def test_accuracy():
    logits, y = torch.randn(99, 4), torch.randint(4, (99,))
    expected = theirs.accuracy_score(y, logits.argmax(1))
    assert metrics.evaluate('accuracy', Classes(4), logits, y) == expected


def test_the_area_under_the_curve_with_ties():
    logits, y = torch.randint(3, (99, 2)).float(), torch.randint(2, (99,))
    expected = theirs.roc_auc_score(y, logits.double().softmax(1)[:, 1])
    assert metrics.evaluate('roc_auc', Classes(2), logits, y) == pytest.approx(expected)


def test_micro_f1_leaves_out_unknown_labels():
    logits, y = torch.randn(99, 5), torch.randint(-1, 2, (99, 5))
    expected = theirs.f1_score(y[y >= 0], logits[y >= 0] > 0)
    assert metrics.evaluate('f1_micro', MultiLabel(5), logits, y) == pytest.approx(expected)


def test_r2_is_the_mean_over_columns_with_gaps():
    outputs, y = torch.randn(2, 99, 2)
    y[:40, 1] = torch.nan
    scores = theirs.r2_score(y[:, 0], outputs[:, 0]), theirs.r2_score(y[40:, 1], outputs[40:, 1])
    task = Regression(2, mean=(5, 7), spread=(2, 3))
    assert metrics.evaluate('r2', task, outputs, y) == pytest.approx(sum(scores) / 2, rel=1e-5)
