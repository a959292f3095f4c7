import os

import pytest
import torch
from helpers import DEVICES, HAS_SPARSE

# TF32 would exceed the tolerances of the parity tests.
torch.backends.cudnn.allow_tf32 = False
os.environ['MPLBACKEND'] = 'Agg'


def pytest_addoption(parser):
    parser.addoption('--require-torch-sparse', action='store_true', help='fail, not skip, without')


def pytest_configure(config):
    config.addinivalue_line('markers', 'torch_sparse: needs torch_sparse and torch_scatter')
    if config.getoption('--require-torch-sparse') and not HAS_SPARSE:
        raise pytest.UsageError('torch_sparse does not import, so its tests would be skipped')


def pytest_runtest_setup(item):
    if item.get_closest_marker('torch_sparse') and not HAS_SPARSE:
        pytest.skip('torch_sparse is not installed')


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(
    params=['torch', 'numba', pytest.param('torch_sparse', marks=pytest.mark.torch_sparse)]
)
def backend(request):
    return request.param


@pytest.fixture(scope='module')
def root():
    """A folder that already holds the real data sets, so that nothing is downloaded."""
    folder = os.environ.get('NODE2GRIDS_DATA')
    if not folder:
        pytest.skip('NODE2GRIDS_DATA does not name a folder of real data sets')
    for name in ('Cora', 'CiteSeer', 'PubMed', 'Photo', 'Computers', 'PPI'):
        assert os.path.isdir(os.path.join(folder, name, 'raw')), f'{folder} lacks {name}'
    return os.path.abspath(folder)
