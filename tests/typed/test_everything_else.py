"""Files, checkpoints, loops of one's own, export, explanations, `bind` and the GPU's step."""

import datetime
import pickle

import numpy as np
import pytest
import torch
from helpers import QUIET
from sklearn.model_selection import TimeSeriesSplit, cross_val_score
from torch_geometric.loader import DataLoader
from typed_helpers import CITES, IN, assert_equal, classifier, papers, shop, shop_graph

from pyg_node2grids import GridDataset, GridEncoder, GridLoader, GridNet, Node2GridsClassifier
from pyg_node2grids.encoding import request
from pyg_node2grids.plot import plot_explanation


@pytest.fixture(params=['types', 'times'])
def case(request):
    """A graph, the store of its labels, and arguments for it."""
    if request.param == 'types':
        data = papers(120)
        return data, data['paper'], {}
    pytest.importorskip('pandas')
    data = shop_graph(shop(15, 200), gap='30D')
    return data, data['examples'], {'label_delay': datetime.timedelta(days=30)}


@pytest.mark.parametrize('preset', ['default', 'best'])
def test_files_and_pickles(case, preset, tmp_path):
    data, _, options = case
    clf = classifier(preset, epochs=2, **options).fit(data)
    clf.save(tmp_path / 'model.pt')
    for other in (
        Node2GridsClassifier.load(tmp_path / 'model.pt', device='cpu'),
        pickle.loads(pickle.dumps(clf)),
    ):
        assert_equal(other.predict_proba(data), clf.predict_proba(data))
    assert clf.embed(data, [1, 2]).shape == (2, clf.model.hidden_channels)


def test_checkpoints_and_warm_starts(case, tmp_path):
    data, _, options = case
    path = tmp_path / 'run.pt'
    classifier(epochs=2, **options).fit(data, checkpoint=path)
    resumed = classifier(**options).fit(data, checkpoint=path)
    assert_equal(resumed.predict_proba(data), classifier(**options).fit(data).predict_proba(data))
    assert (
        resumed.fit(data, warm_start=True).history[0]['loss'] < resumed.fit(data).history[0]['loss']
    )
    data.node_stores[1].x[0, 0] += 1
    with pytest.raises(ValueError, match=r"differs in \['data'\]"):
        classifier(**options).fit(data, checkpoint=path)


def test_every_input_of_the_net_gives_the_same_logits(case):
    data, _, options = case
    clf = classifier(**options).fit(data)
    expected = clf.predict_proba(data)
    encoder = GridEncoder()
    encoder.load_state_dict(clf.encoder.state_dict())
    encoded = encoder(data)
    grid = clf.transform(data).grid
    assert list(grid) == list(encoder.channels) and 'grid_x' not in data.keys()  # noqa: SIM118
    batch = next(iter(DataLoader(GridDataset(encoded), 1000)))
    for given in (encoded, grid, batch, batch.grid, next(iter(GridLoader([encoded], 1000)))):
        torch.testing.assert_close(clf.model(given).softmax(1), expected)

    size = torch.export.Dim('n')
    few = clf.transform(data, nodes=[4, 5, 6]).grid
    exported = torch.export.export(
        clf.model, (few,), dynamic_shapes=({name: {0: size} for name in few},)
    )
    torch.testing.assert_close(exported.module()(grid).softmax(1), expected)


def test_a_loop_of_ones_own():
    data = papers(600)
    encoder = GridEncoder().fit(data)
    encoded = encoder(data)
    model = GridNet(encoder.channels, 64, 2)
    optimizer = torch.optim.AdamW(model.parameters(), 0.006)
    for _ in range(20):
        for batch in GridLoader(encoded, 128, shuffle=True, input_nodes='train_mask'):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), batch.y).backward()
            optimizer.step()
    is_right = model.eval()(encoded).argmax(1) == data['paper'].y
    assert is_right[data['paper'].test_mask].float().mean() > 0.8


def test_the_block_that_tells_the_class_has_the_largest_effect():
    pytest.importorskip('matplotlib')
    data = papers(1500)
    del data[IN], data[CITES]
    clf = classifier(epochs=40).fit(data)
    odds = clf.model(clf.encoder(data)).detach().diff()[:, 0]
    high, low = int(odds.argmax()), int(odds.argmin())
    effects = [clf.explain(data, node, target=1).block_effects for node in (high, low)]
    assert list(effects[0]) == list(clf.encoder.channels)
    assert max(effects[0], key=effects[0].get).startswith('author: ')
    difference = sum(effects[0].values()) - sum(effects[1].values())
    assert difference == pytest.approx(float(odds[high] - odds[low]), rel=0.15)
    (ax,) = plot_explanation(clf.explain(data, high), top=3).axes
    assert ax.get_yticklabels()[0].get_text().startswith('author: ')


def test_bind(case):
    data, store, options = case
    X, y = np.arange(len(store.y))[:, None], store.y.numpy().copy()
    store.y = 1 - store.y  # They are not read.
    bound = classifier(**options).bind(data)
    folds = TimeSeriesSplit(2, gap=15, test_size=30) if 'time' in store else 2
    assert (cross_val_score(bound, X, y, cv=folds, error_score='raise') > 0.3).all()
    bound = pickle.loads(pickle.dumps(bound.fit(X, y)))
    fitted = bound.graph_[store._key]
    assert fitted.y.tolist() == y.tolist() and bound.predict(X).shape == y.shape
    if 'time' in store:
        assert store.time[fitted.train_mask].max() < store.time[fitted.val_mask].min()
        assert fitted.val_mask.float().mean() == pytest.approx(0.2, abs=0.05)


@pytest.fixture
def on_the_cpu(case):
    options = (
        case[2] | QUIET | {'batch_size': 500, 'conv_channels': 8, 'hidden_channels': 8, 'epochs': 3}
    )
    return options, classifier(**options).fit(case[0]).predict_proba(case[0])


def test_the_gpus_step_equals_the_cpus(case, on_the_cpu, gpu):
    options, expected = on_the_cpu
    found = classifier(device=gpu, **options).fit(case[0]).predict_proba(case[0])
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_a_long_preparation_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(request, 'PROGRESS_DELAY', 0)
    classifier(epochs=1).fit(papers())
    assert capsys.readouterr().err == ''
    classifier(epochs=1, progress=True).fit(papers())
    assert 'Encoding' in capsys.readouterr().err


def test_no_nodes(case):
    data, _, options = case
    assert classifier(epochs=1, **options).fit(data).predict_proba(data, []).shape == (0, 2)


@pytest.mark.parametrize('off', [{'summaries': False}, {'card_channels': 0}, {'use_labels': False}])
def test_each_kind_of_block_can_be_turned_off(off):
    data = papers()
    clf = classifier(epochs=1, **off).fit(data)
    kinds = {name.rpartition(': ')[2] for name in clf.encoder.channels}
    gone = {'summaries': 'means', 'card_channels': 'slots', 'use_labels': 'labels'}[next(iter(off))]
    assert {'means', 'slots', 'labels'} - kinds == {gone}
    assert clf.predict_proba(data).isfinite().all()
