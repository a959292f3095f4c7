"""`GridEncoder` and `GridNet` in a user's hands."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import classifier, regressor, small_task
from torch.testing import assert_close
from torch.utils.data import ConcatDataset
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader

from pyg_node2grids import (
    GridDataset,
    GridEncoder,
    GridLoader,
    GridNet,
    Node2GridsNet,
    Node2GridsTransform,
)
from pyg_node2grids.datasets import simulated_graph


@pytest.fixture
def data():
    return small_task()


@pytest.fixture
def encoder(data):
    return GridEncoder(k=6).fit(data)


@pytest.fixture
def model(encoder):
    return GridNet(encoder.channels, 16, 3).eval()


def accuracy(logits, data):
    return float((logits.argmax(1).cpu() == data.y)[data.test_mask].float().mean())


@pytest.mark.parametrize('reads', ['the batch', 'its grid'])
def test_a_plain_loop_is_as_good_as_the_estimator(reads, device):
    data = simulated_graph(2000, num_features=10, num_train=1000)
    encoder = GridEncoder(k=6).fit(data)
    model = GridNet(encoder.channels, hidden_channels=128, out_channels=3).to(device)
    optimizer, encoded = torch.optim.AdamW(model.parameters(), 0.003), encoder(data)
    for _ in range(20):
        for batch in GridLoader(encoded, 384, shuffle=True, input_nodes='train_mask'):
            batch = batch.to(device)
            optimizer.zero_grad()
            F.cross_entropy(
                model(batch if reads == 'the batch' else batch.grid), batch.y
            ).backward()
            optimizer.step()
    expected = accuracy(classifier(epochs=20).fit(data).predict_proba(data), data)
    assert accuracy(model.eval()(encoded.to(device)), data) > expected - 0.02 > 0.8


def test_they_are_what_the_estimators_use(data, kind):
    clf = classifier(**kind).fit(data)
    assert type(clf.encoder) is GridEncoder
    assert_close(clf.model(clf.encoder(data)).softmax(1), clf.predict_proba(data))
    if kind.get('net') in ('context', 'mean'):
        assert type(clf.model) is GridNet


@pytest.mark.parametrize('make', [classifier, regressor])
def test_the_defaults_are_the_estimators(make, data):
    data.y = data.y if make is classifier else data.x[:, 0].exp()
    estimator, encoder = make(net='context').fit(data), GridEncoder(k=6).fit(data)
    assert encoder.channels == estimator.encoder.channels
    settings = estimator.settings
    model = GridNet(encoder.channels, settings['hidden_channels'], estimator.model.out_channels)
    net = estimator._fitted.net
    model.load_state_dict(net.state_dict())
    assert_close(model.eval()(encoder(data)), net(estimator.transform(data)))
    for name in ('dropout', 'conv_dropout', 'node_dropout', 'label_dropout', 'theta', 'heads'):
        assert getattr(model, name) == settings[name]


@pytest.mark.parametrize('workers', [0, 1])
def test_every_loader_gives_the_same_logits(data, encoder, model, workers):
    encoded = encoder(data)
    expected, dataset = model(encoded), GridDataset(encoded)
    halves = ConcatDataset([GridDataset(encoded, range(i, i + 150)) for i in (0, 150)])
    loaders = [GridLoader(encoded, 128, materialize=False, num_workers=workers)]
    for make in (GridLoader, DataLoader):
        loaders += [make(part, 128, num_workers=workers) for part in (dataset, halves)]
    for loader in loaders:
        batches = [batch.to('cpu') for batch in loader]
        assert_close(torch.cat([model(batch) for batch in batches]), expected)
        assert_close(torch.cat([model(batch.grid) for batch in batches]), expected)
        assert_close(torch.cat([batch.y for batch in batches]), data.y)


@pytest.mark.parametrize('is_sparse', [False, True])
def test_several_graphs(is_sparse):
    graphs = [small_task(seed, num_features=60) for seed in range(2)]
    for graph in graphs:
        graph.x = (graph.x > 1.8).float() if is_sparse else graph.x
    encoder = GridEncoder(k=6).fit(graphs)
    model, encoded = GridNet(encoder.channels, 16, 3).eval(), encoder(graphs)
    assert encoded[0].grid_x.is_sparse_csr == is_sparse and encoded[0].x is graphs[0].x
    expected = torch.cat([model(graph) for graph in encoded])
    assert_close(model(Batch.from_data_list(encoded)), expected)
    assert_close(model(encoder(Batch.from_data_list(graphs))), expected)
    assert_close(model(next(iter(GridLoader(encoded, 600)))), expected)


def test_a_memory_mapped_x_stays_on_disk(data, encoder, model, tmp_path):
    expected = model(encoder(data))
    np.save(tmp_path / 'x.npy', data.x.numpy())
    data.x = np.load(tmp_path / 'x.npy', mmap_mode='r')
    encoded = GridEncoder(k=6).fit(data)(data)
    assert not torch.is_tensor(encoded.grid_x)
    assert_close(torch.cat([model(batch) for batch in GridLoader(encoded, 128)]), expected)


def test_saving(data, encoder, model, tmp_path):
    expected = model(encoder(data))
    saved = {'encoder': encoder.state_dict(), 'model': model.state_dict()}
    torch.save(
        saved | {'graph': encoder(data).to_dict(), 'c': encoder.channels}, tmp_path / 'own.pt'
    )
    saved, loaded = torch.load(tmp_path / 'own.pt', weights_only=True), GridEncoder()
    loaded.load_state_dict(saved['encoder'])
    assert loaded.channels == saved['c'] == encoder.channels
    net = GridNet(loaded.channels, 16, 3).eval()
    net.load_state_dict(saved['model'])
    for encoded in (
        loaded(data),
        pickle.loads(pickle.dumps(encoder))(data),
        Data(**saved['graph']),
    ):
        assert_close(net(encoded), expected, atol=0, rtol=0)
    # As a `pre_transform`, another fit must look different to PyG.
    assert repr(loaded) == repr(encoder) != repr(GridEncoder(k=6).fit(small_task(1)))


@pytest.mark.parametrize(
    ('y', 'task', 'width'),
    [
        (lambda d: d.y, 'auto', 4),
        (lambda d: np.array(['a', 'b', 'c'])[d.y], 'auto', 4),
        (lambda d: (d.x[:, :5] > 0).float(), 'auto', 6),
        (lambda d: d.x.sum(1), 'auto', 2),
        (lambda d: d.y.float(), 'classification', 4),
        (lambda d: d.y, 'regression', 2),
        (lambda d: None, 'auto', 0),
    ],
)
def test_the_labels_follow_the_task(y, task, width, data):
    data.y = y(data)
    channels = GridEncoder(task=task).fit(data).channels
    assert (channels['labels'].labels if 'labels' in channels else 0) == width


def test_only_training_adds_noise(data, encoder):
    quiet = dict.fromkeys(['dropout', 'conv_dropout', 'node_dropout', 'label_dropout'], 0.0)
    model, encoded = (
        GridNet(encoder.channels, 16, 3, **quiet | {'label_dropout': 1.0}),
        encoder(data),
    )
    unlabelled = encoder(Data(x=data.x, edge_index=data.edge_index))
    grid = next(iter(GridLoader(encoded, 300))).grid
    for given in (encoded, grid):
        assert_close(model.train()(given), model.eval()(unlabelled))
        assert not torch.allclose(model.eval()(given), model(unlabelled))


def test_export(data, encoder, model):
    grid, shapes = next(iter(GridLoader(encoder(data), 300))).grid, ({0: torch.export.Dim('n')},)
    program = torch.export.export(model, (grid[:4],), dynamic_shapes=shapes)
    assert_close(program.module()(grid), model(encoder(data)))


def test_lightning(data, encoder, tmp_path):
    lightning = pytest.importorskip('lightning')

    class Module(lightning.LightningModule):
        def __init__(self, channels):
            super().__init__()
            self.save_hyperparameters()
            self.net = GridNet(channels, 32, 3)

        def training_step(self, batch):
            loss = F.cross_entropy(self.net(batch), batch.y)
            self.log('loss', loss, on_epoch=True, batch_size=batch.batch_size)
            return loss

        def predict_step(self, batch):
            return self.net(batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.003)

    encoded = encoder(data)
    trainer = lightning.Trainer(max_epochs=10, devices=1, logger=False, default_root_dir=tmp_path)
    trainer.fit(Module(encoder.channels), GridLoader(encoded, 32, True, input_nodes='train_mask'))
    module = Module.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert accuracy(torch.cat(trainer.predict(module, GridLoader(encoded, 128))), data) > 0.7


def test_the_transform_has_a_functional_name(data):
    from torch.utils.data.datapipes.iter import IterableWrapper

    (found,) = IterableWrapper([data]).node2grids(k=3, theta=0.25)
    assert_close(found.grid, Node2GridsTransform(3, 0.25)(data).grid)


def test_mistakes_are_named(data, encoder, model):
    with_nan = copy.copy(data).update({'x': data.x.index_fill(0, torch.tensor([7]), torch.nan)})
    cases = [
        (lambda: GridEncoder()(data), RuntimeError, "call 'fit'"),
        (lambda: GridEncoder(k=0), ValueError, "'k' must be"),
        (lambda: GridEncoder().fit(HeteroData()), ValueError, 'No node type'),
        (lambda: GridEncoder().fit(with_nan), ValueError, 'row 7'),
        (lambda: encoder(with_nan), ValueError, 'row 7'),
        (lambda: encoder(small_task(num_features=11)), ValueError, '11 features'),
        (lambda: encoder.load_state_dict(model.state_dict()), ValueError, "of a 'GridEncoder'"),
        (lambda: GridNet(10, 16, 3), TypeError, "fitted 'GridEncoder'"),
        (lambda: model(data), ValueError, 'has no grid'),
        (lambda: model(data.x, data.edge_index), TypeError, r'model\(encoder\(data\)\)'),
        (lambda: model(GridEncoder(k=5).fit(data)(data)), ValueError, "'slots' of 6 rows"),
        (lambda: model(encoder(data).subgraph(data.train_mask)), ValueError, 'stale'),
        (lambda: Node2GridsNet(10, 8, 3, k=6)(encoder(data)), ValueError, "'GridNet' reads"),
    ]
    for call, error, message in cases:
        with pytest.raises(error, match=message):
            call()
