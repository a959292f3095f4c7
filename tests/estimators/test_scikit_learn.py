"""Metrics, class weights, calibration, and scikit-learn's own tools."""

import pickle

import numpy as np
import pytest
import torch
from helpers import classifier, regressor, small_task
from sklearn import metrics
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.utils import estimator_checks
from sklearn.utils.validation import check_is_fitted
from torch.testing import assert_close

from pyg_node2grids import Node2GridsClassifier
from pyg_node2grids.datasets import simulated_graph
from pyg_node2grids.tasks import Classes, MultiLabel

X = np.arange(300)[:, None]


def test_parameters():
    clf = Node2GridsClassifier('best', seed=np.int64(1), k=4, class_weight={0: 2})
    assert (
        repr(clone(clf))
        == "Node2GridsClassifier(preset='best', seed=np.int64(1), k=4, class_weight={0: 2})"
    )
    assert clf.set_params(preset='paper/cora', lr=0.5) is clf and not hasattr(clf, 'classes_')
    assert [clf.settings[name] for name in ('k', 'lr', 'optimizer')] == [4, 0.5, 'rmsprop']
    with pytest.raises(ValueError, match="Unknown setting 'rate'"):
        clf.set_params(lr=0.1, rate=1)
    assert clf.get_params()['lr'] == 0.5

    data = small_task()
    fitted = classifier().fit(data)
    expected = fitted.predict_proba(data)
    assert clone(fitted).history == [] and fitted.classes_.tolist() == [0, 1, 2]
    assert_close(fitted.set_params(k=3).predict_proba(data), expected)


@pytest.mark.parametrize(
    ('metric', 'expected'),
    [
        ('accuracy', lambda y, p: metrics.accuracy_score(y, p.argmax(1))),
        ('roc_auc', lambda y, p: metrics.roc_auc_score(y, p[:, 1])),
        ('average_precision', lambda y, p: metrics.average_precision_score(y, p[:, 1])),
        ('f1_macro', lambda y, p: metrics.f1_score(y, p.argmax(1), average='macro')),
        (metrics.roc_auc_score, lambda y, p: metrics.roc_auc_score(y, p[:, 1])),
        (metrics.matthews_corrcoef, lambda y, p: metrics.matthews_corrcoef(y, p.argmax(1))),
        (metrics.make_scorer(metrics.recall_score), lambda y, p: p.argmax(1)[y == 1].mean()),
        (
            lambda y, p: p[np.arange(len(y)), y].mean(),
            lambda y, p: p[np.arange(len(y)), y].mean(),
        ),
    ],
)
def test_the_metric_chooses_the_epoch_and_is_the_score(metric, expected, tmp_path):
    data = small_task(num_classes=2)
    clf = classifier(net='context', metric=metric, epochs=8, calibrate=False).fit(
        data, checkpoint=tmp_path / 'run.pt'
    )
    score = expected(data.y[data.val_mask].numpy(), clf.predict_proba(data, data.val_mask).numpy())
    assert max(entry['val_score'] for entry in clf.history) == pytest.approx(score)
    assert clf.score(data, data.val_mask) == pytest.approx(score)
    assert Node2GridsClassifier.load(tmp_path / 'run.pt').score(
        data, 'val_mask', metric
    ) == pytest.approx(score)


@pytest.mark.parametrize('average', ['micro', 'macro'])
def test_multi_label_scores_skip_unknown_entries(average):
    data = small_task()
    data.y = (data.x[:, :3] > 0).long()
    clf = classifier().fit(data)
    data.y[:100], data.train_mask[:100] = -1, False
    expected = metrics.f1_score(data.y[100:], clf.predict(data)[100:], average=average)
    assert clf.score(data, range(300), f'f1_{average}') == pytest.approx(expected)


def test_a_metric_that_cannot_be_taken():
    data = small_task(num_classes=2)
    data.val_mask &= data.y == 0
    with pytest.raises(ValueError, match=r"'roc_auc'.*lack a class"), pytest.warns():
        classifier(metric='roc_auc').fit(data)


def test_class_weights_by_hand():
    task, y = Classes(3, ('a', 'b', 'c')), torch.tensor([0, 0, 0, 1])
    weight = task.with_prior(y).class_weights('balanced')
    assert_close(weight, torch.tensor([2 / 3, 2, 0]))
    assert_close(task.with_prior(y).class_weights({'b': 5}), torch.tensor([0.5, 2.5, 0.5]))
    assert_close(task.loss(torch.zeros(4, 3), y, weight=weight), np.log(3) * weight[y])
    assert_close(
        MultiLabel(1).with_prior(y[:, None]).class_weights('balanced'), torch.tensor([3.0])
    )
    with pytest.raises(ValueError, match=r"names \[1\], but the classes are \['a'"):
        task.class_weights({1: 2})


@pytest.fixture(scope='module')
def rare():
    data, generator = (
        simulated_graph(6000, num_features=8, num_train=2000),
        torch.Generator().manual_seed(0),
    )
    data.y = (torch.rand(6000, generator=generator) < (0.5 * data.x[:, 0] - 3.2).sigmoid()).long()
    return data


@pytest.mark.parametrize('validates', [True, False])
@pytest.mark.parametrize('preset', ['default', 'paper/cora'])
def test_probabilities_are_calibrated(rare, preset, validates):
    data = rare.clone()
    data.val_mask = data.val_mask if validates else None
    rate = classifier(preset, epochs=12).fit(data).predict_proba(data, data.test_mask)[:, 1].mean()
    assert abs(rate - data.y[data.test_mask].float().mean()) < 0.02


def test_a_rare_class_is_found_with_weights_and_missed_with_a_warning(rare):
    with pytest.warns(UserWarning, match=r'never predicts the classes \[1\]'):
        classifier(epochs=12).fit(rare)
    clf = classifier(epochs=12, class_weight='balanced').fit(rare)
    assert clf.score(rare, 'test_mask', 'recall') > 0.5 and clf.score(rare, 'test_mask') > 0.56


@pytest.mark.parametrize('names', [['ok', 'bad'], ['fine', 'spam']])
def test_of_two_names_the_rarer_is_positive(rare, names):
    data = rare.clone().update({'y': np.array(names)[rare.y]})
    clf = classifier(epochs=1).fit(data)
    proba = clf.predict_proba(data)[:, clf.classes_.tolist().index(names[1])]
    expected = metrics.average_precision_score(rare.y, proba)
    assert clf.score(data, range(data.num_nodes), 'average_precision') == pytest.approx(
        expected, abs=1e-4
    )


def test_cross_validation_reads_only_the_labels_of_each_fold():
    data = small_task()
    bound, names = classifier(epochs=15).bind(data), np.array(['ant', 'bee', 'cat'])[data.y]
    assert is_classifier(bound) and 'y' not in bound.graph
    assert cross_val_score(bound, X, names, cv=3, error_score='raise').min() > 0.75

    bound.fit(X[:200], names[:200])
    assert bound.score(X[200:], names[200:]) == (bound.predict(X[200:]) == names[200:]).mean()
    graph = bound.graph_.clone()
    assert not (graph.train_mask | graph.val_mask)[
        200:
    ].any() and graph.val_mask.sum() == pytest.approx(40, abs=2)
    expected = classifier(epochs=15).fit(graph).predict_proba(graph, [7, 250])
    assert_close(
        pickle.loads(pickle.dumps(bound)).predict_proba([[7], [250]]),
        expected.double().numpy(),
        atol=1e-4,
        rtol=0,
    )


def test_no_folds_labels_leak():
    data = simulated_graph(1500, num_features=5, avg_degree=4)
    data.y = torch.randint(2, (1500,))
    scores = cross_val_score(
        classifier(epochs=10).bind(data), np.arange(1500)[:, None], data.y, cv=3, scoring='roc_auc'
    )
    assert scores.mean() == pytest.approx(0.5, abs=0.05)


def test_search_in_two_processes_and_calibration():
    data = small_task(num_classes=2)
    bound, y = classifier(net='context', epochs=10).bind(data), 2 * data.y.numpy() - 1
    search = GridSearchCV(bound, {'lr': [0, 0.01]}, cv=2, n_jobs=2, error_score='raise').fit(X, y)
    assert search.best_params_ == {'lr': 0.01} and search.score(X, y) > 0.8
    calibrated = CalibratedClassifierCV(bound, cv=2).fit(X[:200], y[:200])
    assert calibrated.score(X[200:], y[200:]) > 0.8


def test_a_bound_regressor():
    data = small_task()
    y = 100 * data.x[:, 0] + data.x[:, 1] - 900
    scores = cross_val_score(regressor(epochs=30).bind(data), X, y.numpy(), cv=2)
    assert scores.min() > 0.6


def test_optuna_prunes_through_the_callback():
    optuna, data = pytest.importorskip('optuna'), small_task()

    def objective(trial):
        def report(entry):
            trial.report(entry['val_score'], entry['epoch'])
            if trial.should_prune():
                raise optuna.TrialPruned

        return classifier().fit(data, callback=report).score(data, 'val_mask')

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(lower=2, n_warmup_steps=2))
    study.optimize(objective, n_trials=1)
    assert study.trials[0].state.name == 'PRUNED' and list(study.trials[0].intermediate_values) == [
        1,
        2,
    ]


def test_the_protocol_without_bind():
    clf = classifier()
    assert is_classifier(clf) and is_regressor(regressor()) and not is_regressor(clf)
    with pytest.raises(NotFittedError):
        check_is_fitted(clf)
    check_is_fitted(clf.fit(small_task()))
    with pytest.raises(ValueError, match=r"'from_pandas'.*estimator\.bind\(data\)"):
        cross_val_score(clf, X, X[:, 0] % 2, cv=2)
    frame = pytest.importorskip('pandas').DataFrame({'a': [1, 2]})
    with pytest.raises(TypeError, match="'from_pandas'"):
        clf.fit(frame, [0, 1])


# The others pass matrices of features, where a bound estimator takes one column of node ids.
@pytest.mark.parametrize(
    'check',
    [
        'check_estimator_cloneable',
        'check_estimator_repr',
        'check_estimator_tags_renamed',
        'check_valid_tag_types',
        'check_mixin_order',
        'check_get_params_invariance',
        'check_set_params',
        'check_estimators_unfitted',
    ],
)
@pytest.mark.parametrize('make', [classifier, regressor])
def test_scikit_learns_own_checks(make, check):
    getattr(estimator_checks, check)('Bound', make().bind(small_task()))


@pytest.mark.parametrize('scoring', ['roc_auc', 'average_precision', 'f1_macro'])
def test_a_bound_estimator_with_two_labels(scoring):
    data = small_task()
    y = (data.x[:, :2] > 0).long().numpy()
    bound = classifier().bind(data).fit(X, y)
    scorer = metrics.get_scorer(scoring)
    outputs = bound.predict(X) if scoring == 'f1_macro' else bound.predict_proba(X)
    assert scorer(bound, X, y) == scorer._score_func(y, outputs, average='macro')


def test_each_inductive_fold_with_gaps_equals_a_fresh_fit():
    data = small_task()
    data.x[::3, 0] = torch.nan
    clf = classifier(inductive=True, missing='mean')
    bound = clf.bind(data).fit(X[:150], data.y[:150])
    found = bound.fit(X[150:], data.y[150:]).predict_proba(X)
    assert (found == clf.bind(data).fit(X[150:], data.y[150:]).predict_proba(X)).all()
