import numpy as np
import pytest
import torch
from helpers import classifier, small_task
from torch.profiler import profile
from torch.testing import assert_close

from pyg_node2grids import GridLoader, Node2GridsTransform
from pyg_node2grids.datasets import simulated_graph
from pyg_node2grids.training.batcher import prefetch


def mapped(x, path):
    np.save(path, x.numpy())
    return np.load(path, mmap_mode='r')


@pytest.mark.parametrize('dtype', [torch.float, torch.half])
@pytest.mark.parametrize('method', ['auto', 'l2'])
def test_mapped_equals_in_memory(tmp_path, dtype, method, device):
    data = small_task()
    data.x = data.x.to(dtype)
    options = {'scaling': method, 'device': device, 'act': 'elu', 'feature_dropout': 0}
    expected = classifier(**options).fit(data).predict_proba(data)
    data.x = mapped(data.x, tmp_path / 'x.npy')
    clf = classifier(**options).fit(data)
    assert_close(clf.predict_proba(data), expected, atol=1e-3, rtol=0)
    assert_close(clf.predict_proba([data, data]), expected.repeat(2, 1), atol=1e-3, rtol=0)


def test_mapped_is_never_copied_whole(tmp_path):
    data = simulated_graph(20_000, num_features=500, num_train=100)
    data.x = mapped(data.x.half(), tmp_path / 'x.npy')
    with profile(profile_memory=True) as record:
        clf = classifier(net='mean', linear=True, epochs=1, consistency=1, consistency_nodes=10)
        clf.fit(data).predict(data, range(99))
        next(iter(GridLoader(Node2GridsTransform(6, materialize=False)(data), 64)))
    largest = max(event.self_cpu_memory_usage for event in record.events())
    assert 0 < largest < data.x.nbytes / 2


def test_prefetch_keeps_the_order_and_passes_errors_on():
    assert list(prefetch(iter(range(10)))) == list(range(10))
    with pytest.raises(ZeroDivisionError):
        list(prefetch(1 / i for i in (2, 1, 0)))
