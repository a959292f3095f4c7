import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import classifier, oracle, plain_grid, plain_net, random_graph, small_task
from torch.testing import assert_close
from torch_geometric.data import HeteroData
from torch_geometric.loader import DataLoader

from pyg_node2grids import Node2GridsNet, Node2GridsTransform
from pyg_node2grids.features import cost


def net(in_channels=5, hidden_channels=8, **kwargs):
    kwargs = {'k': 5, 'conv_channels': 7, 'dropout': 0.0} | kwargs
    return Node2GridsNet(in_channels, hidden_channels, 3, **kwargs)


@pytest.mark.parametrize('projects_first', [True, False])
@pytest.mark.parametrize(
    ('fill', 'options'),
    [
        ('fuse', {}),
        ('zero', {'kernel_size': 1, 'act': 'softmax', 'hidden_channels': 40}),
        ('center', {'kernel_size': 5, 'act': None, 'heads': 0}),
        ('zero', {'kernel_size': 3, 'act': 'relu', 'share_slots': True}),
    ],
)
def test_logits_and_gradients_equal_conv1d(projects_first, fill, options, device, monkeypatch):
    monkeypatch.setattr(cost, 'projects_first', lambda *_: projects_first)
    data, model = random_graph(31, 45), net(**options).to(device, torch.double)
    table = oracle(data.edge_index, 5, 31).to(device)
    data = data.to(device)
    data.x = data.x.double().requires_grad_()
    inputs = [data.x, *(p for p in model.parameters() if p.requires_grad)]

    def results(logits):
        return logits, torch.autograd.grad(F.cross_entropy(logits, data.y), inputs)

    expected = results(plain_net(model, plain_grid(data.x, table, 0.4, fill)))
    for materialize in (True, False):
        transformed = Node2GridsTransform(5, materialize=materialize, fill=fill)(data)
        assert_close(results(model(transformed)), expected)
    assert_close(results(model(Node2GridsTransform(5, fill=fill)(data).grid)), expected)
    if fill == 'fuse':
        assert_close(results(model(data.x, data.edge_index)), expected)


@pytest.mark.parametrize('layout', [torch.sparse_coo, torch.sparse_csr])
def test_sparse_x(layout, device):
    data, model = random_graph().to(device), net().to(device)
    x = data.x.relu()
    outs = [model(form, data.edge_index) for form in (x, x.to_sparse(layout=layout))]
    assert_close(*outs)
    assert_close(*(torch.autograd.grad(out.square().sum(), model.conv.weight) for out in outs))


def test_wide_features_build_no_grid(monkeypatch):
    monkeypatch.setattr('pyg_node2grids.encoding.grids.Grids.dense', None)
    data = random_graph(num_features=3000)
    expected = plain_grid(data.x, oracle(data.edge_index, 5, 30), 0.4)
    model = net(3000).eval()
    assert_close(model(data.x, data.edge_index), plain_net(model, expected))


@pytest.mark.parametrize('materialize', [True, False])
def test_batches_of_graphs(materialize):
    graphs, model = [random_graph(n, n) for n in (3, 9, 1)], net()
    transform = Node2GridsTransform(5, materialize=materialize)
    (batch,) = DataLoader([transform(graph) for graph in graphs], 3)
    assert_close(model(batch), torch.cat([model(g.x, g.edge_index) for g in graphs]))


@pytest.mark.parametrize(
    'dtype', [torch.double, torch.half, torch.bfloat16, torch.long, torch.bool]
)
def test_types_of_x(dtype):
    data, model = random_graph(), net()
    expected = model((data.x > 0).float(), data.edge_index)
    data.x = (data.x > 0).to(dtype)
    assert_close(model(data.x, data.edge_index), expected, atol=0.02, rtol=0)
    assert_close(model(Node2GridsTransform(5)(data)), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize('width', [5, 500])
def test_autocast_and_reduced_weights(width, device):
    data, model = random_graph(num_features=width).to(device), net(width).to(device).eval()
    expected = model(data.x, data.edge_index)
    with torch.autocast(device, torch.bfloat16):
        out = model(data.x, data.edge_index)
    out.sum().backward()
    assert model.conv.weight.grad.any()
    assert (out != out.bfloat16()).float().mean() > 0.9  # The logits keep all digits, so none tie.
    assert_close(out, expected, atol=0.05, rtol=0.05)
    assert_close(model.bfloat16()(data.x, data.edge_index).float(), out, atol=0.05, rtol=0.05)


def test_attention_penalty():
    model = net(heads=4, kernel_size=2)
    assert model.attention.shape == (4, 4)
    model.attention_penalty().backward()
    assert model.attention.grad.any()
    assert_close(model.attention.grad, 2 * model.attention)
    assert net(heads=0).attention_penalty() == 0


@pytest.mark.parametrize('option', ['dropout', 'conv_dropout'])
def test_dropout_only_in_training(option):
    model, grid = net(**{option: 0.5}), torch.randn(9, 5, 5)
    assert not torch.allclose(model(grid), plain_net(model, grid))
    assert_close(model.eval()(grid), plain_net(model, grid))


def test_batch_norm_takes_one_node():
    assert net(batch_norm=True)(torch.randn(1, 5, 5)).isfinite().all()


def test_embed():
    data, model = random_graph(), net()
    embeddings = model.embed(data.x, data.edge_index)
    assert embeddings.shape == (30, 8)
    assert_close(model.lin2(embeddings), model(data.x, data.edge_index))


@pytest.mark.parametrize('clone', [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_lazy_copy_and_reset(clone):
    data, model = random_graph(), clone(net(-1))
    model.reset_parameters()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    before = model(data.x, data.edge_index)
    before.sum().backward()
    weight = model.conv.weight.clone()
    optimizer.step()
    assert model.in_channels == 5 and not torch.equal(model.conv.weight, weight)

    loaded = net(-1)
    loaded.load_state_dict(model.state_dict())
    for other in (clone(model), loaded):
        assert_close(other(data.x, data.edge_index), model(data.x, data.edge_index))
    model.reset_parameters()
    assert not any(map(torch.equal, model.parameters(), loaded.parameters()))


def test_cached(monkeypatch):
    data, model = random_graph(), net(cached=True)
    first, other = model(data.x, data.edge_index), data.edge_index.flip(0)
    with monkeypatch.context() as patch:  # The same edges in another order need no selection.
        patch.delattr('pyg_node2grids.nn.net.select_slots')
        assert torch.equal(model(data.x, data.edge_index.flip(1)), first)
    for x, edges in ((data.x, other), (data.x[:5], other[:, :0])):
        expected = plain_net(model, plain_grid(x, oracle(edges, 5, len(x)), 0.4))
        assert_close(model(x, edges), expected)


OPTIONS = [
    {'second_hop': False},
    {'fill': 'zero'},
    {'fill': 'center'},
    {'flow': 'target_to_source'},
    {'rank': 'walk'},
    {'rank': 'walk', 'second_hop': False, 'fill': 'zero', 'flow': 'target_to_source'},
]


@pytest.mark.parametrize('cached', [False, True])
@pytest.mark.parametrize('options', OPTIONS, ids=str)
def test_the_options_are_those_of_the_transform(options, cached):
    data, model = random_graph(), net(cached=cached, **options)
    data.edge_weight = torch.rand(50) if 'rank' in options else None
    expected = plain_net(model, Node2GridsTransform(5, **options)(data).grid)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(each(data.x, data.edge_index, data.edge_weight), expected)


def test_both_flows():
    data, model = random_graph(), net(flow='both')
    slots = oracle(torch.cat([data.edge_index, data.edge_index.flip(0)], dim=1), 5, 30)
    assert_close(model(data.x, data.edge_index), plain_net(model, plain_grid(data.x, slots, 0.4)))


@pytest.mark.parametrize('options', OPTIONS, ids=str)
def test_the_cache_follows_a_changed_option(options):
    data, model = random_graph(), net(cached=True)
    model(data.x, data.edge_index)
    vars(model).update(options)
    expected = plain_net(model, Node2GridsTransform(5, **options)(data).grid)
    assert_close(model(data.x, data.edge_index), expected)


@pytest.mark.parametrize('options', [*OPTIONS, {'flow': 'both'}, {'rank': 'auto'}], ids=str)
def test_an_estimators_net_has_its_options(options):
    data = small_task()
    data.edge_index = data.edge_index[:, ::3]
    clf = classifier(net='paper', scaling='none', **options).fit(data)
    for each in (clf, pickle.loads(pickle.dumps(clf))):
        assert_close(each.model(data.x, data.edge_index).softmax(1), clf.predict_proba(data))


@pytest.mark.parametrize('is_whole', [False, True])
def test_an_old_pickle_keeps_the_options_that_its_estimator_set(is_whole):
    data, model = random_graph(), net(**OPTIONS[-1])
    state = dict(vars(model)) if is_whole else model.__getstate__()
    for name in OPTIONS[-1]:
        del state[name]
        state.get('arguments', {}).pop(name, None)
    state |= {'_fill': 'zero', '_selection': (5, False, 'target_to_source', 'auto', 'walk')}
    old = Node2GridsNet.__new__(Node2GridsNet)
    old.__setstate__(state)
    for each in (old, pickle.loads(pickle.dumps(old))):
        assert {name: getattr(each, name) for name in OPTIONS[-1]} == OPTIONS[-1]
        assert_close(each(data.x, data.edge_index), model(data.x, data.edge_index))


def test_batch_is_ignored():
    graphs, model = [random_graph(n, n) for n in (3, 9, 1)], net()
    (data,) = DataLoader(graphs, 3)
    for call in (model, model.embed):
        expected = torch.cat([call(graph.x, graph.edge_index) for graph in graphs])
        assert_close(call(data.x, data.edge_index, batch=data.batch), expected)
        assert_close(call(x=data.x, edge_index=data.edge_index, batch=None), expected)


def test_another_transform_is_no_matter_to_a_net():
    data, model, other = random_graph(), net().eval(), Node2GridsTransform(5, theta=0.7)
    other(data)
    assert_close(model(Node2GridsTransform(5)(data).grid), model(data.x, data.edge_index))


def test_bad_input():
    data, model = random_graph(), net()
    cases = {
        'k=4 slots.*k=5': (torch.ones(2, 4, 5),),
        '6 features.*5': (torch.ones(2, 5, 6),),
        'model.x, edge_index': (data.x,),
        'force_reload=True': (data,),
        'T.LocalDegreeProfile': (None, data.edge_index),
    }
    for message, arguments in cases.items():
        with pytest.raises(ValueError, match=message):
            model(*arguments)
    for arguments in [(HeteroData(),), ({'a': data.x}, {('a', 'to', 'a'): data.edge_index})]:
        with pytest.raises(TypeError, match='to_homogeneous'):
            model(*arguments)
    options = [{'kernel_size': 6}, {'act': 'swoosh'}, {'heads': -1}, {'dropout': 2}]
    for option in [*options, {'rank': 'auto'}, {'fill': ''}, {'flow': ''}, {'second_hop': 'no'}]:
        with pytest.raises(ValueError, match=f"'{next(iter(option))}' must be"):
            net(**option)


@pytest.mark.parametrize('name', ['conv', 'act', 'lin1', 'norm', 'lin2'])
def test_hooks_see_each_layer(name, gpu):
    data, model, seen = random_graph(), net(5, 4, batch_norm=True).eval(), []
    grid = plain_grid(data.x, oracle(data.edge_index, 5, 30), 0.4)
    conv = F.conv1d(grid.transpose(1, 2), model.conv.weight, model.conv.bias).transpose(1, 2)
    lin1 = model.lin1((conv.tanh() * (1 + model.attention.mean(0))[:, None] / 4).flatten(1))
    norm = lin1 / (1 + 1e-5) ** 0.5
    outputs = {'conv': conv, 'act': conv.tanh(), 'lin1': lin1, 'norm': norm}
    expected = outputs.get(name, model.lin2(norm.relu()))
    model.get_submodule(name).register_forward_hook(lambda _, args, out: seen.append(out.cpu()))
    model.to(gpu)(data.x.to(gpu), data.edge_index.to(gpu))
    assert_close(seen, [expected])


@pytest.mark.parametrize('options', [{}, {'act': 'tanh'}, {'share_slots': True}])
def test_weights_without_the_marker_give_their_earlier_logits(options):
    grid, new = torch.randn(4, 5, 5), net(**options).eval()
    old = {name.removeprefix('slot_'): torch.randn_like(t) for name, t in new.named_parameters()}
    h = F.conv1d(grid.transpose(1, 2), old['conv.weight'], old['conv.bias']).transpose(1, 2)
    h = (torch.tanh if 'act' in options else F.elu)(h) * (1 + old['attention'].mean(0))[:, None]
    h = h.mean(1) if 'share_slots' in options else h.flatten(1)
    h = F.linear(h, old['lin1.weight'], old['lin1.bias']).relu()
    expected = F.linear(h, old['lin2.weight'], old['lin2.bias'])

    model, again = torch.nn.Sequential(net(**options)).eval(), net(**options).eval()
    model.load_state_dict({f'0.{name}': t for name, t in old.items()})
    again.load_state_dict(model[0].state_dict())
    for each in (model, again, pickle.loads(pickle.dumps(again)), copy.deepcopy(again)):
        assert_close(each(grid), expected)
    again.load_state_dict(new.state_dict())
    assert_close(again(grid), new(grid))


@pytest.mark.parametrize('detach', [False, True])
def test_parameters_without_buffers_are_refused_or_give_the_same_net(detach):
    grid, first, second = torch.randn(4, 5, 5), net().eval(), net().eval()
    given = {name: t.detach().clone() if detach else t for name, t in first.named_parameters()}
    with pytest.raises(RuntimeError, match=r'Missing.*positions'):
        second.load_state_dict(given)
    second.load_state_dict(given, strict=False)
    assert_close(second(grid), first(grid))


@pytest.mark.parametrize(('width', 'rate'), [(200, 0), (320, 0.2), (2000, 0.5)])
def test_wide_features_get_dropout_in_training(width, rate):
    model, seen = net(width), []
    model.conv.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(torch.ones(40, 5, width))
    model.eval()(torch.ones(40, 5, width))
    assert [float((x == 0).float().mean()) for x in seen] == pytest.approx([rate, 0], abs=0.01)
