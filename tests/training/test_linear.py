"""Ridge regression, stacking and calibration, each against its definition."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge, RidgeCV
from torch.testing import assert_close

from pyg_node2grids.tasks import Classes
from pyg_node2grids.training.calibration import calibration, unsmoothing
from pyg_node2grids.training.ridge import PENALTIES, fit_ridge
from pyg_node2grids.training.stacking import Objective
from pyg_node2grids.training.step import Examples

TASK = Classes(out_channels=3, names=None, prior=(1 / 3,) * 3)


def drawn(n):
    """True logits, and labels that are drawn from them."""
    logits = 2 * torch.randn(n, 3)
    return logits, torch.multinomial(logits.softmax(1), 1).view(-1)


@pytest.mark.parametrize(('n', 'd'), [(40, 5), (30, 80), (400, 300)])
def test_ridge_is_scikit_learns_and_leaves_each_row_out(n, d):
    x, weight = torch.randn(n, d) + 1, torch.rand(n) + 0.5
    y, weight = x[:, :2] + torch.randn(n, 2), weight / weight.mean()
    fit = fit_ridge(x, y, weight)

    unit = float(weight @ (x - weight @ x / n).square().sum(1)) / n
    x, y, weight = (each.double().numpy() for each in (x, y, weight))
    expected = RidgeCV(unit * np.array(PENALTIES)).fit(x, y, weight)
    np.testing.assert_allclose(fit.coefficients, expected.coef_.T, atol=1e-4)
    without_first = Ridge(expected.alpha_).fit(x[1:], y[1:], weight[1:]).predict(x[:1])[0]
    np.testing.assert_allclose(fit.left_out[0] + weight @ y / n, without_first, atol=1e-3)


def test_stacking_finds_the_parts_of_the_truth_and_drops_the_rest():
    logits, y = drawn(5000)
    part = torch.randn(5000, 3)
    members = {'a': 4 * (logits - part), 'b': 4 / 3 * part, 'noise': torch.randn(5000, 3)}
    weights = Objective(TASK, y, None, None).select(members | {'wrong': -logits}, 'a')
    assert weights == pytest.approx({'a': 0.25, 'b': 0.75}, abs=0.03)


@pytest.mark.parametrize('first', [0, 1])
def test_stacking_listens_to_the_labels_that_weigh(first):
    logits, y = drawn(4000)
    is_early = torch.arange(4000) < 2000
    members = [logits.where(mask[:, None], -logits) for mask in (is_early, ~is_early)]
    weight = (is_early if first == 0 else ~is_early).float()
    weights, _ = Objective(TASK, y, 2 * weight, None).fit(members)
    assert weights[first] - weights[1 - first] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize('factor', [0.5, 2.0])
def test_calibration_finds_the_factor(factor):
    logits, y = drawn(5000)
    found = calibration(TASK, logits / factor, Examples(None, y, None))
    assert found == pytest.approx(factor, rel=0.08)


def test_a_factor_that_harms_one_period_is_not_taken():
    logits, y = drawn(4000)
    times = torch.randperm(4000)
    logits = logits * torch.where(times < 2000, 0.9, 3)[:, None]
    assert calibration(TASK, logits, Examples(None, y, None)) < 0.7
    assert calibration(TASK, logits, Examples(None, y, None, times)) == 1


def test_label_smoothing_is_undone_without_labels():
    true = drawn(2000)[0].softmax(1)
    smoothed = (0.7 * true + 0.1).log()
    found = (unsmoothing(TASK, smoothed, 0.3) * smoothed).softmax(1)
    assert F.mse_loss(found, true) < 0.1 * F.mse_loss(smoothed.softmax(1), true)
    assert_close(found.argmax(1), true.argmax(1))
