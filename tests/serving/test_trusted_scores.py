"""Scores of untrained rows only, by date; the named columns for other learners; short reasons."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import small_task
from served import CHURN, DAY, END, graph, served, shop
from sklearn.metrics import average_precision_score, roc_auc_score
from torch_geometric.data import Data
from typed_helpers import classifier, regressor

from pyg_node2grids import from_pandas, split_nodes

pd = pytest.importorskip('pandas')


def auc(clf, data, mask):
    return roc_auc_score(data['examples'].y[mask], clf.predict_proba(data, mask)[:, 1])


@pytest.mark.parametrize('by', ['time', 'class'])
def test_a_refit_has_no_test_left(by, tmp_path):
    data = split_nodes(served()[1], by=by, seed=0)
    clf = classifier(epochs=1).fit(data)
    assert clf.score(data) == pytest.approx(auc(clf, data, data['examples'].test_mask))

    everything = split_nodes(data, val=0, test=0, by=by)
    for refit in (classifier(epochs=1).fit(everything), clf.fit(everything, warm_start=True)):
        refit.save(tmp_path / 'model.pt')
        refit = type(clf).load(tmp_path / 'model.pt')
        for call in (refit.score, refit.report):
            with pytest.raises(ValueError, match='trained on all'):
                call(data)
        mask = everything['examples'].train_mask
        assert refit.score(everything, 'train_mask') == pytest.approx(auc(refit, everything, mask))


def test_of_a_later_database_only_labels_count_that_training_has_not_touched():
    clf = classifier(epochs=1).fit(split_nodes(served()[1], val=0, test=0))
    later = graph(shop(days=640), replace(CHURN, at=END + 100 * DAY))
    store = later['examples']
    is_new = torch.tensor(store.node_names.get_level_values(1) >= END) & (store.y >= 0)
    assert clf.score(later, store.y >= 0) == pytest.approx(auc(clf, later, is_new), abs=1e-4)
    dates = clf.report(later, store.y >= 0, by='time').index.unique('time')
    assert dates.tolist() == [END + days * DAY for days in (10, 40, 70)]


def test_another_graph_of_the_same_period_is_scored():
    def timed(seed):
        generator = torch.Generator().manual_seed(seed)
        x, time = torch.randn(300, 2, generator=generator), torch.rand(300, generator=generator)
        edges = torch.randint(300, (2, 900), generator=generator)
        return Data(x=x, y=(x[:, 0] > 0).long(), time=time, edge_index=edges)

    clf = classifier(epochs=9).fit(split_nodes(timed(0), val=0, test=0))
    assert clf.score(timed(1)) > 0.8
    with pytest.raises(ValueError, match='trained on all'):
        clf.score(timed(0))


def test_a_report_by_date_names_its_class():
    _, data, clf = served()
    report, store = clf.report(data, by='time'), data['examples']
    times = store.node_names.get_level_values(1)
    assert report.index.unique('time').tolist() == times[store.test_mask.numpy()].unique().tolist()
    for time in report.index.unique('time'):
        mask = torch.tensor(times == time)
        assert report.roc_auc[time, 'model'] == pytest.approx(auc(clf, data, mask))
        assert report['count'][time, 'constant'] == mask.sum()

    whole = clf.report(data)
    positive = whole.attrs['positive']
    is_positive = clf.classes_[store.y[store.test_mask]] == positive
    expected = average_precision_score(is_positive, clf.predict_frame(data, 'test_mask')[positive])
    assert whole.average_precision['model'] == pytest.approx(expected, abs=1e-4)
    assert repr(positive) in str(whole).splitlines()[0]
    with pytest.raises(ValueError, match='times'):
        classifier(epochs=1).fit(small_task()).report(small_task(), by='time')


def test_the_feature_frame_is_in_the_users_units():
    tables = served()[0]
    data = graph(tables, replace(CHURN, aggregate='sum', column='amount'))
    model = regressor(epochs=1).fit(data)
    frame = model.feature_frame(data, 'latest_mask').droplevel(-1)
    assert frame.columns.is_unique and frame.columns.str.fullmatch(r'\w+').all()
    orders = tables['orders']
    assert frame.number_of_orders.tolist() == orders.groupby('customer').size().tolist()
    last = orders[orders.placed >= END - 30 * DAY].groupby('customer').amount.sum()
    np.testing.assert_allclose(frame.last_label, last.reindex(frame.index, fill_value=0), atol=0.01)
    assert len(model.feature_frame(data, torch.arange(0))) == 0

    reasons = model.reasons(data, 'latest_mask', top=None)
    counts = reasons.value[reasons.column == 'number of orders']
    assert counts.tolist() == frame.number_of_orders.tolist()
    assert reasons.column.str.len().median() < 50


def test_the_feature_frame_of_a_plain_graph():
    data = small_task()
    frame = classifier(epochs=1).fit(data).feature_frame(data, [3, 1])
    np.testing.assert_allclose(frame.x_2, data.x[[3, 1], 2], rtol=1e-5)


def test_reasons_list_only_the_words_that_a_row_has():
    rng, words = np.random.default_rng(0), [f'w{i}x' for i in range(300)]
    nodes = pd.DataFrame({'title': [' '.join(rng.choice(words, 5)) for _ in range(600)]})
    nodes['y'] = nodes.title.str.contains('w1')
    edges = pd.DataFrame({'source': [0], 'target': [1]})
    data = split_nodes(from_pandas(nodes, edges, y='y'), seed=0)
    clf = classifier(epochs=3).fit(copy.copy(data))
    reasons = clf.reasons(data, [7], top=None)
    listed = reasons.column[reasons.column.str.fullmatch(r'title has \w+')].str.split().str[-1]
    assert set(listed) == set(nodes.title[7].split())
    assert reasons.effect[reasons.column == 'words that title lacks'].item() != 0
    assert len(reasons) < 40
    assert reasons.effect.sum() == pytest.approx(clf.reasons(data, [7], top=10**6).effect.sum())


def test_long_names_do_not_overprint():
    pytest.importorskip('matplotlib').use('Agg')
    from pyg_node2grids.plot import plot_explanation

    names = [f'{i} {"long name " * 15}' for i in range(10)]
    figure = plot_explanation(pd.DataFrame({'column': names, 'effect': range(1, 11)}, [0] * 10))
    figure.canvas.draw()
    boxes = [label.get_window_extent() for label in figure.axes[0].get_yticklabels()]
    assert len(boxes) == 10 and not any(box.count_overlaps(boxes) > 1 for box in boxes)
