import numpy as np
import pytest
import torch
from helpers import classifier, small_task
from torch.testing import assert_close

from pyg_node2grids import devices
from pyg_node2grids.encoding.grids import Grids
from pyg_node2grids.features import ScaledFeatures, as_features, matrix
from pyg_node2grids.features.columns import cheaper_form
from pyg_node2grids.features.scaling import Scaler
from pyg_node2grids.training.batcher import place


@pytest.mark.parametrize(('density', 'is_sparse'), [(0.01, True), (0.2, False)])
def test_mostly_zeros_become_sparse_at_any_size(density, is_sparse, monkeypatch):
    monkeypatch.setattr(matrix, 'LARGE_BYTES', 100)
    monkeypatch.setattr(matrix, 'CHUNK_ELEMENTS', {'cpu': 1000})
    x = torch.randn(99, 200) * (torch.rand(99, 200) < density)
    found = cheaper_form(as_features(x))
    assert found.is_sparse == is_sparse and torch.equal(found.dense(), x)


def test_a_large_dense_x_trains_as_the_same_values_stored_sparse(monkeypatch):
    monkeypatch.setattr(matrix, 'LARGE_BYTES', 1000)
    monkeypatch.setattr(Grids, 'dense', None)
    dense, sparse = small_task(), small_task()
    dense.x = (torch.rand(300, 400) < 0.02).float()
    sparse.x = dense.x.to_sparse_csr()
    found = (classifier().fit(data).predict_proba(data) for data in (dense, sparse))
    assert_close(*found, atol=0, rtol=0)


def test_prediction_projects_each_row_of_a_large_x_once(tmp_path, monkeypatch):
    data = small_task(num_features=500)
    clf = classifier(net='paper').fit(data)
    expected, project, rows = clf.predict_proba(data), ScaledFeatures.project, []
    np.save(tmp_path / 'x.npy', data.x.numpy())
    data.x = np.load(tmp_path / 'x.npy', mmap_mode='r')
    monkeypatch.setattr('pyg_node2grids.training.batcher.CPU_PASS_ELEMENTS', 1)  # Two passes.
    monkeypatch.setattr(
        ScaledFeatures, 'project', lambda x, w: rows.append(x.num_rows) or project(x, w)
    )
    assert_close(clf.predict_proba(data), expected)
    assert rows == [300]


@pytest.mark.parametrize('sparse', [False, True])
def test_on_a_gpu_rows_are_scaled_rounded_and_padded(sparse, gpu):
    x = torch.tensor([[3.0, 0, -4], [0, 0, 0]])
    features = as_features(x.to_sparse() if sparse else x)
    placed = place(
        ScaledFeatures(features, Scaler(norm=2), torch.float),
        devices.resolve(gpu),
        torch.bfloat16,
        reads=100,
    )
    expected = torch.zeros(2, 16, dtype=torch.bfloat16)
    expected[0, 0], expected[0, 2] = 0.6, -0.8
    assert placed.width == 3 and placed.stored.device.type == gpu
    assert_close(placed.stored.cpu(), expected, atol=0, rtol=0)
