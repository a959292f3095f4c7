"""What `fit`, `score` and a stored model do when they are told nothing."""

import copy

import numba
import pytest
import torch
from helpers import classifier, small_task
from sklearn.metrics import cohen_kappa_score
from torch.testing import assert_close
from typed_helpers import IN, papers

from pyg_node2grids import GridEncoder, GridLoader, NeighborTable, Node2GridsClassifier
from pyg_node2grids.compiled.jit import exact_jit
from pyg_node2grids.datasets import simulated_graph

LIMIT = 1


def test_score_takes_the_test_nodes():
    data = small_task()
    clf = classifier().fit(data)
    assert clf.score(data) == clf.score(data, 'test_mask') != clf.score(data, range(300))
    del data.test_mask
    with pytest.raises(ValueError, match="which 'nodes'"):
        clf.score(data)


def test_one_hot_labels_are_classes():
    data = small_task()
    expected = classifier().fit(data)
    rows = copy.copy(data).update({'y': torch.eye(3)[data.y]})
    clf = classifier().fit(rows)
    assert torch.equal(clf.predict(rows), torch.eye(3).long()[expected.predict(data)])
    assert clf.score(rows) == expected.score(data)


def test_a_file_does_not_swap_a_function_for_another_metric(tmp_path):
    data = small_task()
    clf = classifier(metric=cohen_kappa_score).fit(data)
    clf.save(tmp_path / 'model.pt')
    loaded = Node2GridsClassifier.load(tmp_path / 'model.pt')
    with pytest.raises(ValueError, match="'metric' was a function"):
        loaded.score(data)
    assert loaded.score(data, metric=cohen_kappa_score) == copy.deepcopy(clf).score(data)


def test_without_validation_it_stops_before_it_overfits():
    data = simulated_graph(1500, num_features=10, num_train=600)
    data.x, data.y, data.val_mask = torch.randn(1500, 200), torch.randint(2, (1500,)), None
    seen = []
    clf = classifier(epochs='auto', net='context').fit(data, callback=seen.append)
    assert seen == clf.history and 'val_loss' not in seen[0]
    assert -clf.score(data, metric='neg_log_loss') < 0.72  # A constant has 0.69.


def test_weights_must_come_back_but_may_be_equal():
    data = small_task()
    data.edge_weight = torch.rand(data.num_edges)
    clf = classifier().fit(data)
    data.edge_weight = torch.ones(data.num_edges)
    equal = clf.predict_proba(data)
    data.edge_weight = torch.full((data.num_edges,), 3.0)
    assert_close(clf.predict_proba(data), equal)
    del data.edge_weight
    with pytest.raises(ValueError, match=r"trained with \['edge_weight'\]"):
        clf.predict(data)
    data.edge_index = data.edge_index[:, :0]
    without = clf.predict_proba(data)
    data.edge_weight = torch.ones(0)
    assert_close(clf.predict_proba(data), without)


def test_a_table_has_the_edges_of_the_graph_and_is_read_by_the_models_flow():
    data = small_task()
    data.edge_index = data.edge_index[:, ::3]
    clf = classifier(flow='target_to_source').fit(data)
    for flow in ('source_to_target', 'target_to_source'):
        table = NeighborTable(data.edge_index, 6, 300, flow=flow)
        assert_close(clf.predict_proba(data, table=table), clf.predict_proba(data))
    table.add_edges([[0, 0, 0], [297, 298, 299]])
    with pytest.raises(ValueError, match='edges that the graph lacks'):
        clf.predict(data, table=table)


def test_nodes_without_features_must_keep_their_rows():
    data = papers()
    clf = classifier(epochs=30).fit(data)
    assert clf.score(papers(seed=1)) > 0.7  # Other papers may have other venues.
    paper, venue = data[IN].edge_index
    data[IN].edge_index = torch.stack([paper, (venue + 1) % 5])
    with pytest.raises(ValueError, match='number them anew'):
        clf.predict(data)


def test_features_under_another_name_on_any_type():
    data = papers()
    data['author'].feat = data['author'].pop('x')
    with pytest.raises(ValueError, match=r"In 'author'.*\['feat'\] are features"):
        classifier().fit(data)


def test_a_training_mask_that_was_cut_after_encoding():
    encoded = GridEncoder().fit(small_task())(small_task())
    encoded.train_mask = encoded.train_mask & (torch.arange(300) < 150)
    with pytest.raises(ValueError, match='Encode the graph again'):
        GridLoader(encoded, input_nodes='train_mask')


def test_autocast_on_a_typed_graph():
    data = papers()
    clf = classifier(autocast=True).fit(data)
    in_float32 = clf.model(clf.transform(data).grid).softmax(1)
    assert_close(clf.predict_proba(data), in_float32, atol=0.03, rtol=0)


def limit():
    return LIMIT


def test_a_loop_is_compiled_again_when_a_constant_changes(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, 'CACHE_DIR', str(tmp_path))
    for value in (1, 7):
        monkeypatch.setitem(globals(), 'LIMIT', value)
        assert exact_jit(limit)() == value
