"""Each form of `gather_conv` against a sum that is written out."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import random_graph
from torch import nn
from torch.testing import assert_close

from pyg_node2grids import GridLoader, Node2GridsNet, Node2GridsTransform, devices
from pyg_node2grids.encoding.grids import Grids
from pyg_node2grids.features import DenseFeatures, as_features, cost
from pyg_node2grids.nn.conv import CardTerm, Readout, gather_conv

CASES = {
    'relu': {'act': nn.ReLU(), 'keep': True},
    'odd shapes': {'act': nn.ReLU(), 'n': 5, 'f': 131, 'k': 7, 'taps': 3, 'channels': 70},
    'one of each': {'act': nn.ELU(), 'n': 1, 'f': 1, 'k': 1, 'taps': 1, 'channels': 1},
    'more slots than a tile has rows': {'act': nn.ReLU6(), 'n': 2, 'k': 70},
    'padded': {'act': nn.SiLU(), 'padding': 11, 'fusions': 'own'},
    'pooled': {'act': nn.ReLU(), 'groups': 1},
    'pooled by hop': {'act': nn.GELU(), 'groups': 2, 'fusions': None, 'own': True, 'cards': 19},
    'pooled sum': {'act': nn.Identity(), 'groups': 1, 'fusions': None, 'own': True, 'taps': 1},
    'tanh': {'act': nn.Tanh(), 'keep': True, 'fusions': None},
    'leaky': {'act': nn.LeakyReLU()},
    'another slope': {'act': nn.LeakyReLU(0.3)},
    'softmax': {'act': nn.Softmax(-1)},
}


def make(device, act, n=19, f=5, k=6, taps=2, channels=7, p=0.0, **options):
    """The arguments of `gather_conv`, and the tensors that get gradients."""
    with torch.device(device):
        x = torch.randn(30, f)
        ids = torch.randint(-9, 30, (n, k)).clamp(min=-1).int()
        ids[1:2], ids[2:, 0] = -1, 29  # A grid with no slot filled, and a hub.
        fusions, own, positions = options.get('fusions', 1), options.get('own'), k - taps + 1
        grids = Grids(
            DenseFeatures(F.pad(x, (0, options['padding'])), f)
            if 'padding' in options
            else as_features(x),
            torch.randint(30, (n,)),
            ids,
            fusions and torch.rand(n if fusions == 'own' else 1, 2),
            2.0 * (torch.rand(n, k + 1) < 0.5) if options.get('keep') else None,
        )
        weight, bias = (
            torch.randn(channels, f, taps) / f**0.5,
            torch.randn((n,) * bool(own) + (channels,)),
        )
        gain, cards = torch.randn(n if own else 1, options.get('groups', 1), positions), []
        if size := options.get('cards'):
            for width in (size - 3, 3):
                cards.append(
                    CardTerm(torch.rand(n, positions, width), torch.randn(channels, width) / 4)
                )
    learned = [t.requires_grad_() for t in (weight, bias, gain, *(part.weight for part in cards))]
    return (grids, weight, bias, Readout(act, p, gain, 'groups' in options), cards), learned


def written_out(grids, weight, bias, readout, cards, mask=1):
    x, ids = grids.x.dense().double(), grids.slots
    keep = x.new_ones(len(ids), ids.size(1) + 1) if grids.keep is None else grids.keep
    grid = x[ids] * ((ids >= 0) * keep[:, 1:])[..., None]
    if grids.fusion is not None:
        theta, empty = grids.fusion[:, :1, None], grids.fusion[:, 1:, None]
        center = (x[grids.centers] * keep[:, :1])[:, None]
        grid = torch.where(ids[..., None] >= 0, theta * center + (1 - theta) * grid, empty * center)
    h = F.conv1d(grid.transpose(1, 2), weight.double()).transpose(1, 2) + bias.unsqueeze(-2)
    h = readout.act(h + sum(part.values @ part.weight.t() for part in cards)) * mask
    h = readout.gain[..., None] * h[:, None]  # [n, groups, positions, channels]
    return h.sum(2) if readout.pool else h[:, 0]


def check(arguments, learned, mask=1, tolerance=1e-4):
    torch.manual_seed(1)
    results = gather_conv(*arguments), written_out(*arguments, mask)
    grad = torch.randn_like(results[1])
    found = [
        (out.double(), *torch.autograd.grad(out, learned, grad.to(out.dtype))) for out in results
    ]
    assert_close(*found, atol=tolerance, rtol=tolerance)
    return results[0]


@pytest.fixture
def launches(gpu, monkeypatch):
    """The number of grids in each launch of the kernel."""
    from pyg_node2grids.nn import _launch

    sizes, convolve = [], _launch._convolve
    monkeypatch.setattr(_launch, '_convolve', lambda *a: sizes.append(len(a[1])) or convolve(*a))
    return sizes


@pytest.mark.parametrize('projects_first', [True, False])
@pytest.mark.parametrize('case', CASES)
def test_cpu_forms(case, projects_first, monkeypatch):
    monkeypatch.setattr(cost, 'projects_first', lambda *_: projects_first)
    check(*make('cpu', **CASES[case]))


@pytest.mark.parametrize('case', CASES)
def test_kernel(case, gpu, launches):
    out = check(*make(gpu, **CASES[case]))
    assert launches[-1] == len(out)


@pytest.mark.parametrize('case', ['odd shapes', 'padded', 'pooled by hop'])
def test_kernel_with_dropout(case, gpu):
    arguments, learned = make(gpu, **CASES[case], p=0.25)
    grids, weight, bias, readout, _ = arguments
    torch.manual_seed(1)  # As in `check`. With these weights, the output is the mask.
    ones = Readout(nn.Identity(), 0.25, torch.ones_like(readout.gain[:1, :1]), False)
    mask = gather_conv(grids, 0 * weight, 0 * bias + 1, ones).detach()
    assert mask.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (mask == 0).float().mean() == pytest.approx(0.25, abs=0.05)
    check(arguments, learned, mask)


def test_dropout_has_no_pattern(gpu):
    (grids, weight, bias, readout, _), _ = make(gpu, nn.Identity(), n=64, k=9, channels=64, p=0.5)
    readout = replace(readout, gain=torch.ones_like(readout.gain))
    a, b = (gather_conv(grids, 0 * weight, 0 * bias + 1, readout).detach() - 1 for _ in range(2))
    for other in (1, b, a.roll(1, 0), a.roll(1, 1), a.roll(1, 2)):
        assert abs((a * other).mean()) < 0.02  # 3.6 standard deviations.


def test_kernel_under_autocast(gpu):
    dtype = torch.bfloat16 if gpu == 'cuda' else torch.half  # The interpreter lacks bfloat16.
    arguments, learned = make(gpu, **CASES['padded'])
    with torch.autocast(gpu, dtype):
        assert check(arguments, learned, tolerance=0.1).dtype == dtype


def test_offsets_past_two_to_the_31(gpu):
    if gpu == 'cuda' and torch.cuda.mem_get_info()[0] < 6e9:
        pytest.skip('needs 6 GB on the GPU')
    (grids, *rest), _ = make(gpu, nn.ReLU(), f=16)
    x = torch.empty(2**27 + 30, 16, dtype=torch.half, device=gpu)  # Mostly never touched.
    x[-30:] = grids.x.dense()
    ids = grids.slots
    far = torch.where(ids < 0, ids, ids + 2**27)
    near = Grids(as_features(x[-30:].clone()), grids.centers, grids.slots, grids.fusion)
    outs = [
        gather_conv(each, *rest)
        for each in (near, Grids(as_features(x), grids.centers + 2**27, far, grids.fusion))
    ]
    assert_close(*((out, torch.autograd.grad(out.sum(), rest[0])) for out in outs))


def test_gradient_of_a_gradient(gpu):
    arguments, (weight, *_) = make(gpu, nn.Tanh())
    outs = gather_conv(*arguments), written_out(*arguments)
    first = (torch.autograd.grad(out.sum(), weight, create_graph=True)[0] for out in outs)
    second = (torch.autograd.grad(grad.square().sum(), weight) for grad in first)
    assert_close(*second, atol=1e-3, rtol=1e-3)


def test_a_users_own_loop_runs_the_kernel(gpu, launches):
    data, model = (
        random_graph().to(gpu),
        Node2GridsNet(5, 8, 3, k=4, conv_channels=6).to(gpu).eval(),
    )
    table = Node2GridsTransform(4, materialize=False)(data)
    expected = model(Node2GridsTransform(4)(data))
    (batch,) = GridLoader(table, 30, materialize=False)
    for arguments in ((table,), (batch,), (data.x, data.edge_index)):
        launches.clear()
        assert_close(model(*arguments), expected)
        assert launches[-1] == 30
    launches.clear()
    model(data.x.requires_grad_(), data.edge_index).sum().backward()
    assert data.x.grad.any() and not launches


@pytest.mark.parametrize('fault', ['cannot be built', 'wrong output', 'wrong gradient'])
def test_a_faulty_kernel_is_given_up_with_one_warning(gpu, fault, monkeypatch):
    from pyg_node2grids.nn import _launch

    def fail(*_):
        raise RuntimeError('out of resource: shared memory')

    backward = _launch.backward
    name, faulty, cause = {
        'cannot be built': ('_convolve', fail, 'shared memory'),
        'wrong output': ('_convolve', lambda _, out, *rest: out.fill_(1), 'output differs'),
        'wrong gradient': ('backward', lambda *a: [2 * g for g in backward(*a)], "of 'weight'"),
    }[fault]
    monkeypatch.setattr(devices, '_passed', set())
    monkeypatch.setattr(_launch, name, faulty)
    with pytest.warns(UserWarning, match=f'Triton convolution.*{cause}') as warned:
        for case in ('relu', 'pooled'):
            check(*make(gpu, **CASES[case]))
    assert len(warned) == 1


@pytest.mark.parametrize('case', ['relu', 'pooled by hop', 'more slots than a tile has rows'])
def test_the_check_reaches_a_second_round_of_the_weight_gradient(gpu, case, monkeypatch):
    from pyg_node2grids.nn import _kernels, _launch

    rounds, wrap = [], _launch.wrap_triton

    class Spy:
        def __getitem__(self, programs):
            def launch(*args, **sizes):
                tiles = -(-len(args[1]) // (sizes['ROWS'] // sizes['PP']))
                rounds.append(tiles / programs[1])
                wrap(_kernels.weight_gradient)[programs](*args, **sizes)

            return launch

    monkeypatch.setattr(devices, '_passed', set())
    monkeypatch.setattr(
        _launch, 'wrap_triton', lambda k: Spy() if k is _kernels.weight_gradient else wrap(k)
    )
    arguments, _ = make(gpu, **CASES[case])
    with torch.no_grad():
        gather_conv(*arguments)
    assert rounds == []  # A prediction compiles no gradient.
    gather_conv(*arguments)
    assert rounds == [2]
