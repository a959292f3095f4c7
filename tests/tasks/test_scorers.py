"""Every metric of scikit-learn has scikit-learn's value."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import classifier, regressor, small_task
from sklearn import metrics
from sklearn.neural_network import MLPClassifier

from pyg_node2grids.tasks import Classes, MultiLabel, evaluate

pytestmark = pytest.mark.filterwarnings('ignore')


@pytest.mark.parametrize('shape', [(2,), (4,), (2, 'labels'), (3, 'labels')], ids=str)
def test_every_name_and_scorer(shape):
    rng, width = np.random.default_rng(0), shape[0]
    x = rng.normal(size=(200, width))
    noisy = x + rng.normal(size=x.shape)
    y = noisy.argmax(1) if len(shape) == 1 else (noisy > 0.3).astype(int)
    theirs = MLPClassifier((8,), 'tanh', max_iter=100, learning_rate_init=0.01, random_state=0).fit(
        x, y
    )
    task = Classes(width) if y.ndim == 1 else MultiLabel(width)
    logits = task.logits(torch.tensor(theirs.predict_proba(x)))
    if y.ndim == 2 and width == 2:  # scikit-learn takes its own model for a binary one.
        theirs.classes_, theirs._label_binarizer.classes_ = np.tile([0, 1], (2, 1)), np.arange(2)

    checked = 0
    for name in metrics.get_scorer_names():
        scorer = metrics.get_scorer(name)
        try:
            expected = scorer(theirs, x, y)
        except (ValueError, TypeError):
            continue
        for metric in (name, scorer):
            assert evaluate(metric, task, logits, torch.tensor(y)) == pytest.approx(expected), name
        checked += 1
    assert checked > 25


def test_multi_label_accuracy_takes_the_rows_without_gaps():
    logits = torch.tensor([[1.0, 1], [1, -1], [1, 1], [1, 1]])
    y = torch.tensor([[1, 1], [1, 1], [0, 1], [1, -1]])
    assert evaluate('accuracy', MultiLabel(2), logits, y) == pytest.approx(1 / 3)


@pytest.mark.parametrize(('first', 'second', 'positive'), [(1, 2, 1), (200, 404, 404)])
def test_two_classes_with_any_ids(first, second, positive):
    data = small_task(num_classes=2)
    data.y = torch.tensor([first, second])[data.y]
    clf = classifier(metric='roc_auc', epochs=20).fit(data)
    proba = clf.predict_proba(data)[:, [first, second]].double()
    proba /= proba.sum(1, keepdim=True)
    of_positive = proba[:, int(positive == second)]
    expected = {
        'roc_auc': metrics.roc_auc_score(data.y, proba[:, 1]),
        'neg_log_loss': -metrics.log_loss(data.y, proba),
        'average_precision': metrics.average_precision_score(data.y == positive, of_positive),
        'f1': metrics.f1_score(data.y, clf.predict(data), pos_label=positive),
    }
    assert {name: clf.score(data, range(300), name) for name in expected} == pytest.approx(
        expected, abs=1e-4
    )


def test_a_class_that_is_absent():
    logits, y = torch.randn(99, 4), torch.randint(3, (99,))
    task = Classes(4, prior=(0.25,) * 4)
    proba, among_present = logits.double().softmax(1), logits[:, :3].double().softmax(1)
    expected = {
        'neg_log_loss': -metrics.log_loss(y, proba, labels=range(4)),
        'roc_auc': metrics.roc_auc_score(y, among_present, multi_class='ovr'),
        'average_precision': metrics.average_precision_score(y, among_present),
    }
    assert {name: evaluate(name, task, logits, y) for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize('names', [('fraud', 'ok'), (1, 2), (2, 1)])
@pytest.mark.parametrize('positive', [0, 1])
def test_a_scorer_sees_the_users_labels(names, positive):
    logits, y, task = torch.randn(99, 2), torch.randint(2, (99,)), Classes(2, names, (0.5, 0.5))
    label = {'pos_label': names[positive]}
    expected = metrics.recall_score(y, logits.argmax(1), pos_label=positive)
    for metric in (
        metrics.make_scorer(metrics.recall_score, **label),
        partial(metrics.recall_score, **label),
    ):
        assert evaluate(metric, task, logits, y) == expected
    scorer = metrics.make_scorer(
        metrics.average_precision_score, response_method='predict_proba', **label
    )
    expected = metrics.average_precision_score(y == positive, logits.softmax(1)[:, positive])
    assert evaluate(scorer, task, logits, y) == pytest.approx(expected)


def test_a_loss_as_the_metric():
    logits, y = torch.randn(99, 3), torch.randint(3, (99,))
    expected = float(torch.nn.functional.cross_entropy(logits, y))
    assert evaluate(metrics.log_loss, Classes(3), logits, y) == pytest.approx(expected)
    data = small_task()
    named = regressor(metric='neg_mean_absolute_error').fit(data)
    for metric in (metrics.mean_absolute_error, metrics.make_scorer(metrics.mean_absolute_error)):
        found = regressor(metric=metric).fit(data)
        assert found.history == named.history and found.score(data) == named.score(data) < 0

    def my_error(true, predicted):
        return 0.0

    with pytest.raises(ValueError, match=r"named like a loss.*'neg_my_error'"):
        regressor(metric=my_error).fit(data)
