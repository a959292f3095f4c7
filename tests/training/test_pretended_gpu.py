"""Every public call keeps each tensor on the right device, wherever the model and the graph are."""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from helpers import classifier, regressor, small_task
from pretended_gpu import pretended_gpu
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from torch_geometric.data import Data
from typed_helpers import papers, shop, shop_graph

from pyg_node2grids import (
    GridDataset,
    GridEncoder,
    GridLoader,
    GridNet,
    NeighborTable,
    Node2GridsNet,
    Node2GridsTransform,
    select_neighbors,
    split_nodes,
    to_grid,
)
from pyg_node2grids.estimators import direction

pytest.importorskip('pandas')
pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason='The other tests use the real one'
)


def amounts():
    tables = shop(30, 400)
    examples = tables['examples']
    examples['last'] = examples.index % 17
    examples['dear'] = 3.0 * examples['last'] + examples.dear
    return shop_graph(tables)


def changed(**attributes):
    data = small_task(num_train=200)
    return data.update({name: make(data) for name, make in attributes.items()})


def bag(data):
    return (torch.rand(300, 40) < 0.1).float()


GRAPHS = {
    'plain': (classifier, changed, {}),
    'few labels': (classifier, lambda: small_task(num_train=30), {}),
    'paper': (classifier, changed, {'net': 'paper'}),
    'blend': (classifier, changed, {'preset': 'best', 'consistency_nodes': 32}),
    'words': (classifier, lambda: changed(x=bag), {'inductive': True}),
    'labels': (classifier, lambda: changed(y=lambda data: (data.x[:, :3].sin() > 0).float()), {}),
    'weights': (classifier, lambda: changed(edge_weight=lambda d: torch.rand(d.num_edges)), {}),
    'directed': (classifier, lambda: changed(edge_index=lambda d: d.edge_index[:, ::3]), {}),
    'edges': (regressor, lambda: changed(edge_attr=lambda d: torch.rand(d.num_edges, 2)), {}),
    'typed': (classifier, papers, {}),
    'timed': (regressor, amounts, {'k': 'auto'}),
}
NODES = [3, 8]
places = pytest.mark.parametrize('place', ['cpu', 'cuda'])


@pytest.mark.parametrize('size', [0, 2])
def test_it_refuses_to_mix_devices(size):
    with pretended_gpu(), pytest.raises(AssertionError, match='mixes devices'):
        torch.ones(size) + torch.ones(size, device='cuda')


@places
def test_the_choice_of_a_direction(place):
    edge_index, x = torch.randint(600, (2, 1800)), torch.randn(600, 2)
    y = (torch.zeros(600).index_add(0, edge_index[1], x[edge_index[0], 0]) > 0).long()
    data = split_nodes(Data(x, edge_index, y=y), seed=0)
    with pretended_gpu(), mock.patch.object(direction, '_leads', wraps=direction._leads) as leads:
        classifier(device='cuda').fit(data.to(place))
    sizes = [len(call.args[0]) for call in leads.call_args_list]
    assert sizes == [120, 120]  # The linear members were compared, and then the nets.


def answers(estimator, data):
    """What each public method gives, on the host."""
    explanation, some = estimator.explain(data, 3), estimator.transform(data, nodes=NODES)
    found = {
        'predict': getattr(estimator, 'predict_proba', estimator.predict)(data),
        'embed': estimator.embed(data, NODES),
        'frame': estimator.predict_frame(data, NODES).select_dtypes('number').to_numpy(),
        'score': estimator.score(data),
        'report': estimator.report(data).to_numpy(),
        'reasons': np.sort(estimator.reasons(data, NODES, top=None).effect.to_numpy()),
        'explain': [explanation.block_effects, explanation.get('node_mask')],
        'some': [estimator.model(some), estimator.model(some.grid)],
        'whole': estimator.model(estimator.transform(data)),
        'lazy': estimator.model(estimator.transform(data, materialize=False)),
        'encoded': estimator.model(estimator.encoder(data)),
        'batch': estimator.model(next(iter(GridLoader(estimator.encoder(data), 5)))),
    }
    return tree_map_only(torch.Tensor, lambda t: t.detach().cpu(), found)


@places
@pytest.mark.parametrize('name', GRAPHS)
def test_an_estimator_answers_as_on_the_host(name, place, tmp_path):
    make, build, options = GRAPHS[name]
    data = build()
    with pretended_gpu():
        moved = copy.copy(data).to(place)
        model = make(device='cuda', epochs=1, backend='torch', **options)
        model.fit(moved, checkpoint=tmp_path / 'run.pt').set_params(epochs=2)
        model.fit(moved, checkpoint=tmp_path / 'run.pt').fit(moved, warm_start=True)
        assert model.predict(moved).device.type == model.embed(moved).device.type == place
        assert next(model.model.parameters()).is_cuda
        found, pickled = answers(model, moved), pickle.dumps(model)
        model.save(tmp_path / 'model.pt')
        assert type(model).load(tmp_path / 'model.pt').predict(moved).device.type == place
    on_host = type(model).load(tmp_path / 'model.pt', device='cpu')
    assert_close(found, answers(on_host, data), atol=2e-3, rtol=2e-3, equal_nan=True)
    assert_close(pickle.loads(pickled).embed(data), on_host.embed(data))


@places
def test_a_table_sample_weights_and_scikit_learn(place):
    data, ids = small_task(num_train=200), np.arange(300)[:, None]
    with pretended_gpu():
        moved = split_nodes(copy.copy(data).to(place))
        clf = classifier(device='cuda', epochs=1, backend='torch', class_weight='balanced')
        clf.fit(moved, sample_weight=torch.rand(300, device=place))
        table = NeighborTable(moved.edge_index[:, 5:], 6, 300)
        table.add_edges(moved.edge_index[:, :6])
        table.remove_edges(moved.edge_index[:, :1])
        table.add_edges(moved.edge_index[:, :1])
        assert table.neighbors.device.type == table[NODES].device.type == place
        found = clf.predict_proba(moved, NODES, table=table)
        assert_close(found.cpu(), clf.predict_proba(moved, NODES).cpu())
        bound = clf.bind(moved).fit(ids, data.y.numpy())
        assert bound.score(ids, data.y.numpy()) == np.mean(bound.predict(ids) == data.y.numpy())


@places
@pytest.mark.parametrize('materialize', [True, False])
def test_the_papers_method(place, materialize):
    data, net = small_task(), Node2GridsNet(10, 8, 3, k=4).eval()
    expected = net(data.x, data.edge_index)
    with pretended_gpu():
        moved, net = copy.copy(data).to(place), net.to('cuda')
        transformed = Node2GridsTransform(4, materialize=materialize, device='cuda')(moved)
        inputs = [
            transformed,
            to_grid(moved.x, select_neighbors(moved.edge_index, 4, 300)),
            next(iter(GridLoader(GridDataset(transformed), 300))),
            next(iter(GridLoader(transformed, 300, materialize=False))),
        ]
        for found in [net(moved.x, moved.edge_index), *map(net, inputs)]:
            assert_close(found.cpu(), expected, atol=1e-5, rtol=1e-4)


@places
@pytest.mark.parametrize('build', [small_task, papers, amounts])
def test_an_own_loop(build, place):
    data = build()
    with pretended_gpu():
        moved = copy.copy(data).to(place)
        encoder = GridEncoder(4, backend='torch').fit(moved)
        net = GridNet(encoder.channels, 8, 3).to('cuda')
        net(next(iter(GridLoader(encoder(moved), 8, shuffle=True)))).sum().backward()
        found, pickled = net.eval()(encoder(moved)).cpu(), pickle.dumps(encoder)
        net.cpu()
    assert_close(net(pickle.loads(pickled)(data)), found, atol=1e-3, rtol=1e-3)


def test_graphs_of_which_one_lacks_a_relation():
    one = T.ToUndirected()(papers(60))
    other = copy.copy(one)
    del other['rev_writes'], other['writes']
    with pretended_gpu():
        graphs = [copy.copy(graph).to('cuda') for graph in (one, other)]
        assert classifier(device='cuda', epochs=1).fit(graphs).predict(graphs).shape == (120,)
