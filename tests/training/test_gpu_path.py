"""`fit` and `predict` as they run on a GPU. See the `gpu` fixture for how they run without one."""

import itertools

import pytest
import torch
from helpers import QUIET, assert_same_weights, classifier
from internals import trainer
from torch.testing import assert_close

from pyg_node2grids import Node2GridsRegressor, compiled, devices, select_neighbors
from pyg_node2grids.datasets import simulated_graph
from pyg_node2grids.encoding.grids import Grids
from pyg_node2grids.estimators.recipes import IGNORED_BY_NET
from pyg_node2grids.features import cost, sums
from pyg_node2grids.selection import select
from pyg_node2grids.training import replay
from pyg_node2grids.training.step import Step

SMALL = {'k': 3, 'conv_channels': 8, 'hidden_channels': 8, 'epochs': 2, 'consistency_nodes': 5}
NOISY = dict.fromkeys(QUIET, 0.25) | {'consistency': 1, 'schedule': 'cosine', 'batch_size': 8}
WHOLE = QUIET | {'consistency': 0, 'batch_size': 21}  # The order of the nodes changes nothing.


@pytest.fixture
def data():
    return simulated_graph(60, num_features=7, num_train=21, avg_degree=2)


@pytest.fixture
def on_the_cpu(data):
    """Name this before `gpu`."""
    clf = classifier(**SMALL | WHOLE | {'epochs': 4}).fit(data)
    return clf, clf.predict_proba(data)


@pytest.mark.parametrize('x', ['dense', 'sparse', 'streamed'])
def test_equals_the_cpu(on_the_cpu, gpu, data, x, monkeypatch):
    if x == 'dense':
        monkeypatch.setattr(Grids, 'dense', write_no_large_grid(Grids.dense))
    prepare_x(x, data, monkeypatch)
    clf = classifier(device=gpu, **SMALL | WHOLE | {'epochs': 4}).fit(data)
    assert_close(clf.history, on_the_cpu[0].history, atol=1e-4, rtol=0)
    assert_close(clf.predict_proba(data), on_the_cpu[1], atol=1e-4, rtol=0)


def write_no_large_grid(dense):
    def checked(grids):
        assert grids.x.dtype == torch.double, "Only the twin of a kernel's check writes grids"
        return dense(grids)

    return checked


def prepare_x(kind, data, monkeypatch):
    if kind == 'sparse':
        data.x = data.x.to_sparse()
        monkeypatch.setattr(cost, 'stores_dense', lambda *_: False)
        monkeypatch.setattr(cost, 'stays_sparse_on_gpu', lambda x: True)
    elif kind == 'streamed':
        monkeypatch.setattr('pyg_node2grids.training.batcher.place', lambda x, *_: x.x)


@pytest.mark.parametrize(
    ('x', 'options'),
    [
        ('dense', {'optimizer': 'adamw', 'act': 'relu', 'attention_decay': 0.1}),
        (
            'dense',
            {
                'optimizer': 'nadam',
                'batch_norm': True,
                'net': 'paper',
                'share_slots': True,
                'labels': 3,
            },
        ),
        ('sparse', {'optimizer': 'rmsprop', 'scaling': 'l2', 'lr': 1e-4}),
        ('streamed', {'act': 'softmax', 'heads': 0}),
        ('dense', {'net': 'mean', 'class_weight': 'balanced'}),
        ('sparse', {'net': 'mean', 'scaling': 'l2'}),
        ('dense', {'depth': 1, 'kind': Node2GridsRegressor}),
        ('dense', {'net': 'paper'}),
    ],
    ids=str,
)
def test_replayed_steps_equal_eager_ones(gpu, data, x, options, monkeypatch):
    """A step that read a value back, or froze a rate or its noise, could not pass."""
    prepare_x(x, data, monkeypatch)
    options = SMALL | NOISY | options
    for name in IGNORED_BY_NET[options.get('net', 'context')]:
        options.pop(name, None)
    if options.pop('labels', 0):
        data.y = (data.x[:, :3] > 0).float()
    replayed, eager = (trainer(data, device=gpu, **options) for _ in range(2))
    eager.accumulate, eager.update = eager.step.accumulate, eager.step.update
    for run in (replayed, eager) * 2:
        run.run_epoch()
    assert replayed.accumulate.replay is not None and replayed.update.replay is not None
    assert_close(replayed.history, eager.history, atol=1e-4, rtol=0)
    assert_close(replayed.step.tensors(), eager.step.tensors(), atol=1e-4, rtol=1e-4)


def test_every_node_counts_once_in_passes_of_one_shape(gpu, data, monkeypatch):
    monkeypatch.setattr('pyg_node2grids.training.batcher.Batcher.pass_size', lambda *_: 3)
    run, seen = trainer(data, device=gpu, **SMALL | WHOLE | {'batch_size': 8}), []
    run.accumulate = lambda weights, rows: seen.append(rows)
    run.run_epoch()
    rows = torch.stack(seen).cpu()
    assert rows.shape == (9, 3) and sorted(rows[rows >= 0].tolist()) == list(range(21))
    assert (rows.view(3, 9) >= 0).sum(1).tolist() == [8, 8, 5]


@pytest.mark.parametrize('fault', ['cannot be built', 'disagrees'])
def test_a_graph_that_fails_is_given_up_with_one_warning(gpu, data, fault, monkeypatch):
    options = SMALL | NOISY | {'device': gpu, 'epochs': 1, 'act': 'relu'}
    expected = classifier(**options).fit(data)

    def capture(work, generator):
        work()
        if fault == 'cannot be built':
            raise RuntimeError('operation not permitted when stream is capturing')
        return lambda: None

    monkeypatch.setattr(replay, 'capture', capture)
    with pytest.warns(UserWarning, match='CUDA graph.*(not permitted|differs)') as warned:
        fits = [classifier(**options).fit(data) for _ in range(2)]
    assert sum('CUDA' in str(w.message) for w in warned) == len(devices.fallbacks) == 1
    for clf in fits:
        assert_same_weights(clf, expected, 1e-4)


def failing_after(count, function):
    calls = itertools.count()

    def call(*args):
        if next(calls) >= count:
            raise RuntimeError('launch failure')
        return function(*args)

    return call


@pytest.mark.parametrize('path', ['forward', 'backward', 'replay'])
def test_fit_goes_on_when_a_fast_path_fails_midway(gpu, data, path, monkeypatch):
    from pyg_node2grids.nn import _launch

    options = SMALL | WHOLE | {'device': gpu, 'epochs': 5, 'cuda_graph': path == 'replay'}
    expected, capture = classifier(**options).fit(data), replay.capture
    if path == 'replay':
        monkeypatch.setattr(replay, 'capture', lambda *args: failing_after(2, capture(*args)))
    else:
        monkeypatch.setattr(_launch, path, failing_after(3, getattr(_launch, path)))
    with pytest.warns(UserWarning, match='slower form.*launch failure'):
        assert_same_weights(classifier(**options).fit(data), expected, 1e-4)


@pytest.mark.parametrize('count', [0, 3])
@pytest.mark.parametrize('loop', ['read_out', 'read_out_gradients', 'gather_cards'])
def test_fit_goes_on_when_a_compiled_loop_fails(data, loop, count, monkeypatch):
    from pyg_node2grids.compiled import loops

    monkeypatch.setattr(compiled, 'MIN_ELEMENTS', 0)
    options = SMALL | WHOLE | {'epochs': 5}
    expected = classifier(**options).fit(data)
    monkeypatch.setattr(loops, loop, failing_after(count, getattr(loops, loop)))
    monkeypatch.setattr(compiled, '_module', compiled._module.__wrapped__)
    with pytest.warns(UserWarning, match='slower form.*launch failure'):
        assert_same_weights(classifier(**options).fit(data), expected, 1e-4)


def test_one_switch_turns_all_fast_paths_off(gpu, data, monkeypatch):
    from pyg_node2grids.nn import _launch

    options = SMALL | WHOLE | {'device': gpu, 'epochs': 3}
    expected = classifier(**options).fit(data)
    monkeypatch.setenv('NODE2GRIDS_FAST_PATHS', '0')
    monkeypatch.setattr(compiled, 'MIN_ELEMENTS', 0)
    for module, name in [(_launch, 'forward'), (replay, 'capture'), (select, '_import')]:
        monkeypatch.delattr(module, name)
    assert_same_weights(classifier(**options | {'backend': 'auto'}).fit(data), expected, 1e-4)
    monkeypatch.setattr('pyg_node2grids.devices.is_gpu', lambda device: False)
    assert compiled.load(2**20) is None
    assert select.choose_backend(devices.CPU, 10**8, 4) == 'torch'


def test_a_step_that_waits_for_the_host_is_noticed(gpu, data, monkeypatch):
    update = Step.update
    monkeypatch.setattr(Step, 'update', lambda self, rates: update(self, rates * bool(rates[0])))
    with pytest.warns(UserWarning, match='CUDA graph'):
        classifier(device=gpu, **SMALL | WHOLE).fit(data)


def test_a_checkpoint_moves_between_devices(on_the_cpu, gpu, data, tmp_path):
    for device, callback in (('cpu', lambda entry: True), (gpu, None)):
        clf = classifier(device=device, **SMALL | WHOLE | {'epochs': 4})
        clf.fit(data, checkpoint=tmp_path / 'run.pt', callback=callback)
    assert_close(clf.history, on_the_cpu[0].history, atol=1e-4, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs CUDA')
def test_cuda_data_on_the_cpu_while_the_gpu_is_busy(on_the_cpu, data):
    busy, data = torch.randn(8192, 8192, device='cuda'), data.clone().cuda()
    for _ in range(20):
        busy @ busy
    clf = classifier(**SMALL | WHOLE | {'epochs': 4}).fit(data)
    assert_close(clf.history, on_the_cpu[0].history, atol=1e-4, rtol=0)


def test_the_capture_can_be_turned_off(gpu, data, monkeypatch):
    options = SMALL | NOISY | {'device': gpu, 'epochs': 1}
    expected = classifier(**options).fit(data)
    monkeypatch.delattr(replay, 'capture')
    assert_same_weights(classifier(cuda_graph=False, **options).fit(data), expected, 1e-4)


@pytest.mark.parametrize('views', [1, 2])
def test_sparse_features_are_sorted_once(gpu, data, views, monkeypatch):
    prepare_x('sparse', data, monkeypatch)
    options = SMALL | NOISY | {'scaling': 'l2', 'views': views, 'cuda_graph': False}
    run, sizes, group = trainer(data, device=gpu, **options), [], sums._group
    monkeypatch.setattr(sums, '_group', lambda i, size: sizes.append(size) or group(i, size))
    run.run_epoch()
    assert sizes.count(data.x.size(1)) == 1  # For three steps of two layers.


@pytest.mark.parametrize(('capability', 'runs'), [((7, 5), False), ((8, 0), True)])
def test_no_kernel_runs_before_ampere(capability, runs, monkeypatch):
    device = torch.device('cuda', 0)
    monkeypatch.setattr(torch.cuda, 'get_device_capability', lambda _: capability)
    monkeypatch.setattr(select, '_has_torch_sparse', lambda: False)
    monkeypatch.setattr(select, '_has_triton', lambda: True)
    monkeypatch.setattr(select, 'free_memory', lambda _: 2**40)
    assert devices.runs_kernels(device) == runs
    assert select.choose_backend(device, 100, 4) == ('triton' if runs else 'torch')


def test_a_failed_product_of_torch_sparse_falls_back(data, monkeypatch):
    def fail(*_):
        raise RuntimeError('insufficient resources')

    expected = select_neighbors(data.edge_index, 3)
    monkeypatch.setattr('pyg_node2grids.devices.is_gpu', lambda device: True)
    monkeypatch.setattr(select, '_has_torch_sparse', lambda: True)
    monkeypatch.setattr(select, '_has_triton', lambda: False)
    monkeypatch.setattr(devices, '_passed', {('Selection with torch_sparse', devices.CPU, 3)})
    monkeypatch.setattr(select._torch_sparse, 'select', fail)
    with pytest.warns(UserWarning, match='torch_sparse.*insufficient resources'):
        assert torch.equal(select_neighbors(data.edge_index, 3), expected)
