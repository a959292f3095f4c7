import pytest
import torch
import torch.nn.functional as F
from helpers import classifier, small_task

from pyg_node2grids import devices


def join_control_groups(own, files, tmp_path, monkeypatch):
    for name, text in {'own': own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f'{text}\n')
    monkeypatch.setattr(devices, 'OWN_CGROUPS', tmp_path / 'own')
    monkeypatch.setattr(devices, 'CGROUPS', tmp_path)


@pytest.mark.parametrize(
    ('own', 'limits'),
    [
        ('0::/slurm/job/step', {'slurm/job/memory.max': 10**9, 'slurm/job/step/memory.max': 'max'}),
        ('5:cpu:/x\n4:memory:/slurm/job', {'memory/slurm/job/memory.limit_in_bytes': 10**9}),
        ('4:memory:/docker/abc', {'memory/memory.limit_in_bytes': 10**9}),
    ],
)
def test_limits_of_control_groups(own, limits, tmp_path, monkeypatch):
    join_control_groups(own, limits, tmp_path, monkeypatch)
    with pytest.raises(MemoryError, match=r'needs 1\.0 GB'):
        devices.check_memory('It', 10**9, torch.device('cpu'), '')


@pytest.mark.parametrize(
    ('own', 'files'),
    [
        (
            '0::/job',
            {
                'job/memory.max': 1000,
                'job/memory.current': 900,
                'job/memory.stat': 'anon 5\ninactive_file 200',
            },
        ),
        ('4:memory:/', {'memory/memory.limit_in_bytes': 1000, 'memory/memory.usage_in_bytes': 700}),
    ],
)
def test_what_other_processes_use_is_not_free(own, files, tmp_path, monkeypatch):
    join_control_groups(own, files, tmp_path, monkeypatch)
    assert devices.free_memory(torch.device('cpu')) == 300


def test_a_result_that_cannot_fit_is_refused_first(monkeypatch):
    data = small_task()
    data.y[0] = 29_999
    data.train_mask[0], data.val_mask[0], data.test_mask[0] = True, False, False
    clf = classifier(epochs=1, hidden_channels=4).fit(data)
    monkeypatch.setattr(devices, 'free_memory', lambda device: 2**26)
    with pytest.raises(MemoryError, match=r"shape \[300, 30,000\].*fewer 'nodes'"):
        clf.predict(data)
    assert clf.predict(data, [1, 2]).shape == (2,)


def test_an_explanation_that_cannot_fit_is_refused_first(monkeypatch):
    data = small_task()
    data.x = F.pad(data.x, (0, 20_000)).to_sparse()
    clf = classifier(epochs=1, summaries=False).fit(data)
    monkeypatch.setattr(devices, 'free_memory', lambda device: 2**26)
    with pytest.raises(MemoryError, match=r"'node_mask' of shape \[300, 20010\]"):
        clf.explain(data, 0)
