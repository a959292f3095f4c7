"""Every metric of scikit-learn has scikit-learn's value."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, classifier, regressor, small_task
from sklearn import metrics
from sklearn.neural_network import MLPClassifier

from pyg_node2grids.tasks import Classes, Labels, MultiLabel, evaluate, regression
from pyg_node2grids.tasks.metrics import sign_of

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


def rmse(y_true, y_pred):
    return np.sqrt(((y_true - y_pred) ** 2).mean())


def pinball(y_true, y_pred, share):
    return np.maximum(share * (y_true - y_pred), (share - 1) * (y_true - y_pred)).mean()


def logloss(y_true, y_score):
    return -(y_true * np.log(y_score) + (1 - y_true) * np.log(1 - y_score)).mean()


def f1(y_true, y_pred):
    """This is undefined if no 1 is found."""
    hits = int((y_true * y_pred).sum())
    precision, recall = hits / int(y_pred.sum()), hits / int(y_true.sum())
    return 2 * precision * recall / (precision + recall)


def share_within_error(y_true, y_pred):
    return (abs(y_true - y_pred) < 0.5).mean()


class Cost:
    """This works only on the rows that it has amounts for."""

    def __call__(self, y_true, y_pred):
        return (np.arange(1, 61) * (y_true != y_pred)).sum()


LOSSES_OF_VALUES = [
    rmse,
    lambda a, b: abs(a - b).mean(),
    lambda a, b: np.median(abs(a - b)),
    lambda a, b: abs(a - b).max(),
    lambda a, b: (abs(a - b) / (1 + a)).mean(),
    lambda a, b: abs(a.sum() - b.sum()),
    lambda a, b: rmse(np.log1p(a), np.log1p(b)) - 100,
    lambda a, b: -metrics.r2_score(a, b),
    partial(pinball, share=1.0),
    partial(pinball, share=0.0),
    metrics.max_error,
    metrics.mean_squared_log_error,
    partial(metrics.mean_pinball_loss, alpha=0.9),
]
SCORES_OF_VALUES = [
    share_within_error,
    lambda a, b: -rmse(a, b),
    lambda a, b: np.corrcoef(a.ravel(), b.ravel())[0, 1],
    metrics.d2_absolute_error_score,
    metrics.make_scorer(rmse, greater_is_better=False),
    'neg_mean_absolute_error',
]


@pytest.mark.parametrize('loss', ['squared_error', 'absolute_error', 'poisson'])
@pytest.mark.parametrize('shape', [(60,), (60, 2)])
def test_losses_of_values_are_told_from_scores(loss, shape):
    labels = Labels(torch.arange(60), torch.randint(9, shape).float())
    task = regression([labels], loss)
    y = task.encode(labels)
    assert {sign_of(metric, task, y) for metric in LOSSES_OF_VALUES} == {-1}
    assert {sign_of(metric, task, y) for metric in SCORES_OF_VALUES} == {1}


def test_losses_of_classes_are_told_from_scores():
    y = (torch.arange(60) % 30 == 0).long()
    losses = [logloss, Cost(), lambda y_true, y_pred: 1 - f1(y_true, y_pred), metrics.log_loss]
    losses += [metrics.zero_one_loss, lambda y, p: -p[np.arange(len(y)), y].mean()]
    scores = [f1, metrics.roc_auc_score, metrics.matthews_corrcoef, lambda *_: 0.0]
    assert {sign_of(metric, Classes(2), y) for metric in losses} == {-1}
    assert {sign_of(metric, Classes(2), y) for metric in scores} == {1}
    assert sign_of(logloss, Classes(2), y[:1]) == -1

    labels = torch.randint(2, (60, 4), dtype=torch.int8)
    for metric, sign in ((logloss, -1), (metrics.hamming_loss, -1), (f1, 1)):
        assert sign_of(metric, MultiLabel(4), labels) == sign


def test_ones_own_loss_chooses_the_epoch_with_its_lowest_value():
    data = small_task()
    named = regressor(metric='neg_root_mean_squared_error', epochs=8).fit(data)
    found = regressor(metric=rmse, epochs=8).fit(data)
    assert_same_weights(found, named)
    assert found.score(data) == pytest.approx(named.score(data))
    assert found.score(data, metric=rmse) == pytest.approx(-named.score(data))
