import pytest
import torch

from pyg_node2grids import memory


@pytest.mark.parametrize(
    ('own', 'limits'),
    [
        ('0::/slurm/job/step', {'slurm/job/memory.max': 10**9, 'slurm/job/step/memory.max': 'max'}),
        ('5:cpu:/x\n4:memory:/slurm/job', {'memory/slurm/job/memory.limit_in_bytes': 10**9}),
        ('4:memory:/docker/abc', {'memory/memory.limit_in_bytes': 10**9}),
    ],
)
def test_limits_of_control_groups(own, limits, tmp_path, monkeypatch):
    for name, text in {'own': own, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f'{text}\n')
    monkeypatch.setattr(memory, 'OWN_CGROUPS', tmp_path / 'own')
    monkeypatch.setattr(memory, 'CGROUPS', tmp_path)
    assert list(memory._cgroup_limits()) == [10**9]
    with pytest.raises(MemoryError, match=r'needs 1\.0 GB'):
        memory.check_memory('It', 10**9, torch.device('cpu'), '')
