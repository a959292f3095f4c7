"""The default's `fit` and `predict` keep each tensor on the right device."""

import copy

import pytest
import torch
import torch_geometric.transforms as T
from helpers import classifier, regressor, small_task
from pretended_gpu import pretended_gpu
from torch.testing import assert_close
from typed_helpers import papers, shop, shop_graph

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason='The other tests use the real one'
)


def amounts():
    pytest.importorskip('pandas')
    tables = shop(30, 400)
    examples = tables['examples']
    examples['last'] = examples.index % 17
    examples['dear'] = 3.0 * examples['last'] + examples.dear
    return shop_graph(tables)


GRAPHS = {
    'plain': (classifier, lambda: small_task(num_train=200)),
    'few labels': (classifier, lambda: small_task(num_train=30)),
    'typed': (classifier, papers),
    'timed': (regressor, amounts),
}


def test_it_refuses_to_mix_devices():
    with pretended_gpu(), pytest.raises(AssertionError, match='mixes devices'):
        torch.ones(2) + torch.ones(2, device='cuda')


@pytest.mark.parametrize('place', ['cpu', 'cuda'])
@pytest.mark.parametrize('name', GRAPHS)
def test_fit_and_predict(name, place, tmp_path):
    make, build = GRAPHS[name]
    data = build()
    with pretended_gpu():
        moved = copy.copy(data).to(place)
        model = make(device='cuda', epochs=2, backend='torch').fit(moved)
        found = model.embed(moved)
        assert model.predict(moved).device.type == found.device.type == place
        assert next(model.model.parameters()).is_cuda
        found = found.cpu()
        model.save(tmp_path / 'model.pt')
    on_host = type(model).load(tmp_path / 'model.pt', device='cpu')
    assert_close(on_host.embed(data), found, atol=1e-3, rtol=1e-3)


def test_graphs_of_which_one_lacks_a_relation():
    one = T.ToUndirected()(papers(60))
    other = copy.copy(one)
    del other['rev_writes'], other['writes']
    with pretended_gpu():
        graphs = [copy.copy(graph).to('cuda') for graph in (one, other)]
        assert classifier(device='cuda', epochs=1).fit(graphs).predict(graphs).shape == (120,)
