import importlib
import os
import warnings
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():  # Triton reads this when it is imported, which PyG may do.
    os.environ['TRITON_INTERPRET'] = '1'

import fake_gpu
from helpers import DEVICES, HAS_SPARSE, MODELS, RUNS_KERNELS

# TF32 would exceed the tolerances of the parity tests.
torch.backends.cudnn.allow_tf32 = False
os.environ['MPLBACKEND'] = 'Agg'


def pytest_addoption(parser):
    parser.addoption('--require-torch-sparse', action='store_true', help='fail, not skip, without')


def pytest_configure(config):
    config.addinivalue_line('markers', 'triton: needs Triton')
    config.addinivalue_line('markers', 'torch_sparse: needs torch_sparse and torch_scatter')
    if config.getoption('--require-torch-sparse') and not HAS_SPARSE:
        raise pytest.UsageError('torch_sparse does not import, so its tests would be skipped')


def pytest_runtest_setup(item):
    if item.get_closest_marker('torch_sparse') and not HAS_SPARSE:
        pytest.skip('torch_sparse is not installed')
    if item.get_closest_marker('triton') and not RUNS_KERNELS:
        pytest.skip('No Triton kernel can run here')


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    """A fast path that gives up fails the test, unless the test expects its warning."""
    monkeypatch.setattr('pyg_node2grids.devices.fallbacks', {})
    with warnings.catch_warnings():
        warnings.filterwarnings('error', '.*so a slower form runs instead')
        yield


@pytest.fixture
def gpu(monkeypatch):
    """The GPU. Without one, the CPU takes its path: fixed shapes, kernels and replayed steps."""
    if torch.cuda.is_available():
        return 'cuda'
    if not RUNS_KERNELS:
        pytest.skip('No Triton kernel can run here')
    monkeypatch.setattr('pyg_node2grids.devices.is_gpu', lambda device: True)
    monkeypatch.setattr('pyg_node2grids.training.replay.capture', fake_gpu.capture)
    for name in ('nadam', 'rmsprop'):
        module = importlib.import_module(f'torch.optim.{name}')
        monkeypatch.setattr(module, '_get_capturable_supported_devices', lambda **_: ['cpu'])
    return 'cpu'


@pytest.fixture(params=MODELS.values(), ids=list(MODELS))
def kind(request):
    """Arguments of an estimator, for each kind of model."""
    return request.param


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(
    params=['torch', 'numba', pytest.param('torch_sparse', marks=pytest.mark.torch_sparse)]
)
def backend(request):
    return request.param


@pytest.fixture(scope='session')
def root(tmp_path_factory):
    """The real data sets' raw files, linked into a folder where only this process writes."""
    folder = os.environ.get('NODE2GRIDS_DATA')
    if not folder:
        pytest.skip('NODE2GRIDS_DATA does not name a folder of real data sets')
    links = tmp_path_factory.mktemp('data')
    for name in ('Cora', 'CiteSeer', 'PubMed', 'Photo', 'Computers', 'PPI', 'PROTEINS'):
        raw = Path(folder, name, 'raw').resolve()
        assert raw.is_dir(), f'{folder} lacks {name}'
        (links / name).mkdir()
        (links / name / 'raw').symlink_to(raw)
    return str(links)
