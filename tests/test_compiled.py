"""Each compiled loop against the plain form that it stands in for, on odd shapes."""

import errno
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import QUIET, classifier, oracle, plain_grid, plain_net, random_graph, small_task
from torch import nn
from torch.testing import assert_close

from pyg_node2grids import GridEncoder, GridLoader, Node2GridsClassifier, Node2GridsNet, compiled
from pyg_node2grids.datasets import simulated_graph
from pyg_node2grids.encoding.grids import Grids
from pyg_node2grids.features import as_features, weighted_sums
from pyg_node2grids.features.statistics import column_statistics
from pyg_node2grids.graph.edges import as_edges
from pyg_node2grids.nn.conv import Readout, try_readout
from pyg_node2grids.nn.noise import drop_features, dropout
from pyg_node2grids.selection import adjacency


@pytest.fixture
def both(monkeypatch):
    """Returns the plain and the compiled result of some work, which must run the loops `names`."""
    module = compiled._module()

    def run(work, *names):
        loaded = set()

        class Recorder:
            def __getattr__(self, name):
                loaded.add(name)
                return getattr(module, name)

        monkeypatch.setattr(compiled, '_module', Recorder)
        monkeypatch.setattr(compiled, 'MIN_ELEMENTS', math.inf)
        plain = work()
        assert not loaded
        monkeypatch.setattr(compiled, 'MIN_ELEMENTS', 0)
        fast = work()
        assert loaded >= set(names)
        return plain, fast

    return run


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(compiled, 'MIN_ELEMENTS', 0)


@pytest.mark.parametrize('shape', [(1, 1, 1, 1), (19, 7, 37, 2), (3, 70, 64, 3)], ids=str)
@pytest.mark.parametrize('is_shared', [False, True])
def test_the_pool_and_its_gradients(always, shape, is_shared):
    n, k, channels, pools = shape
    z = 4 * torch.randn(n, k, channels)
    bias = torch.randn(channels) if is_shared else torch.randn(n, channels)
    gain = torch.randn(1 if is_shared else n, pools, k).clamp(min=0)
    inputs = [t.requires_grad_() for t in (z, bias, gain)]
    out = try_readout(z, bias, Readout(nn.GELU(), 0.0, gain, True))
    expected = gain @ F.gelu(z + bias.unsqueeze(-2))
    grad = torch.randn_like(out)

    def derivatives(result):
        first = torch.autograd.grad(result, inputs, grad, retain_graph=True)
        (slope,) = torch.autograd.grad(result, z, grad, create_graph=True)
        return result, first, torch.autograd.grad(slope.square().sum(), bias)

    assert_close(derivatives(out), derivatives(expected), atol=1e-4, rtol=1e-4)


def test_gelu_at_every_size(always):
    z = torch.cat([torch.linspace(-9, 9, 1001), torch.tensor([-1e30, 1e30, math.nan])])
    z = z.view(1, 1, -1).requires_grad_()
    out = try_readout(z, torch.zeros(z.size(2)), Readout(nn.GELU(), 0.0, torch.ones(1, 1, 1), True))
    expected = F.gelu(z.double())
    found = [(t.float(), *torch.autograd.grad(t.sum(), z)) for t in (out, expected)]
    assert_close(*found, atol=2e-6, rtol=2e-6, equal_nan=True)


@pytest.mark.parametrize('shape', [(1, 1, 1), (19, 7, 37), (3, 70, 64)], ids=str)
def test_tanh_times_the_gain_and_its_gradients(always, shape):
    z, bias = 2 * torch.randn(shape), torch.randn(shape[2])
    gain = torch.randn(1, 1, shape[1])
    gain[..., 1::3] = 0
    inputs = [t.requires_grad_() for t in (z, bias, gain)]
    out = try_readout(z, bias, Readout(nn.Tanh(), 0.0, gain, False))
    expected = (z + bias).tanh() * gain.view(-1, 1)
    grad = torch.randn_like(out)

    def derivatives(result):
        first = torch.autograd.grad(result, inputs, grad, retain_graph=True)
        (slope,) = torch.autograd.grad(result, z, grad, create_graph=True)
        return result, first, torch.autograd.grad(slope.square().sum(), bias)

    assert_close(derivatives(out), derivatives(expected), atol=1e-4, rtol=1e-4)


def test_tanh_at_every_size(always):
    z = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-math.inf, 1e30, 1e-9, math.nan])])
    z = z.view(1, 1, -1).requires_grad_()
    readout = Readout(nn.Tanh(), 0.0, torch.ones(1, 1, 1), False)
    outs = try_readout(z, torch.zeros(z.size(2)), readout), z.double().tanh()
    found = [(t.float(), *torch.autograd.grad(t.sum(), z)) for t in outs]
    assert_close(*found, atol=1e-6, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ('act', 'rate', 'pool'),
    [
        (nn.ReLU(), 0.0, True),
        (nn.GELU('tanh'), 0.0, True),
        (nn.GELU(), 0.0, False),
        (nn.Tanh(), 0.0, True),
        (nn.Tanh(), 0.5, False),
    ],
    ids=str,
)
def test_another_readout_takes_the_plain_form(always, act, rate, pool):
    readout = Readout(act, rate, torch.ones(1, 1, 2), pool)
    assert try_readout(torch.ones(1, 2, 3), torch.ones(3), readout) is None


def bag_of_words():
    """Returns a graph whose dense `x` is mostly zeros, with one empty row."""
    data = random_graph(61, 150, 301)
    data.x *= torch.rand(61, 301) < 0.03
    data.x[7] = 0
    return data


@pytest.mark.parametrize('learns_x', [False, True])
@pytest.mark.parametrize('rank', ['degree', 'walk'])
def test_a_step_on_a_whole_graph(both, learns_x, rank):
    data, are_sparse = bag_of_words(), []
    model = Node2GridsNet(301, 8, 3, k=5, conv_channels=7, feature_dropout=0.0, rank=rank)
    model.conv.register_forward_pre_hook(lambda _, args: are_sparse.append(args[0].x.is_sparse))
    data.x.requires_grad_(learns_x)
    inputs = [t for t in (data.x, *model.parameters()) if t.requires_grad]

    def step():
        logits = model(data.x, data.edge_index)
        return logits, torch.autograd.grad(F.cross_entropy(logits, data.y), inputs)

    assert_close(*both(step, 'read_out', 'read_out_gradients'))
    assert are_sparse == [False, not learns_x]


def test_a_whole_graph_is_read_anew_in_each_call(always):
    """Writes through NumPy leave no trace in a tensor's version, so no cache could see them."""
    data, model = bag_of_words(), Node2GridsNet(301, 8, 3, k=5).eval()
    for _ in range(2):
        grid = plain_grid(data.x, oracle(data.edge_index, 5, 61), 0.4)
        assert_close(model(data.x, data.edge_index), plain_net(model, grid))
        data.x.numpy()[7, :9] = 5
        data.edge_index.numpy()[1, :20] = 7


@pytest.mark.parametrize('learns_weights', [False, True])
def test_the_gradients_of_weighted_sums(both, learns_weights):
    rows = torch.randn(9, 37, requires_grad=True)
    index = torch.randint(9, (11, 5), dtype=torch.int32)
    weight = torch.randn(11, 5, requires_grad=learns_weights)
    inputs = (rows, weight) if learns_weights else (rows,)
    grad = torch.randn(11, 37)
    expected = torch.autograd.grad((rows[index] * weight[..., None]).sum(1), inputs, grad)
    for found in both(
        lambda: torch.autograd.grad(weighted_sums(rows, index, weight), inputs, grad),
        'sum_gradients',
    ):
        assert_close(found, expected)


def test_dropout_has_its_mask_in_its_gradient_and_no_pattern(always):
    x = torch.randn(333, 101).t().requires_grad_()
    out = dropout(x, 0.5)
    (mask,) = torch.autograd.grad(out.sum(), x)
    assert mask.unique().tolist() == [0, 2]
    assert torch.equal(out, x * mask)
    signs = mask - 1
    for other in (1, dropout(torch.ones_like(x), 0.5) - 1, signs.roll(1, 0), signs.roll(1, 1)):
        assert abs((signs * other).mean()) < 0.02  # 3.6 standard deviations.


@pytest.mark.parametrize('is_sparse', [False, True])
def test_dropped_features_are_those_of_each_grid(both, is_sparse):
    x = (1 + torch.rand(23, 301)) * (torch.rand(23, 301) < 0.5)
    x[4] = 0
    slots = torch.randint(-5, 23, (7, 3)).clamp(min=-1).int()
    features = as_features(x.to_sparse_csr() if is_sparse else x)
    grids = Grids(features, torch.arange(7).repeat(2), slots.repeat(2, 1))
    clean = grids.with_center().dense()
    loop = 'drop_sparse_rows' if is_sparse else 'drop_dense_rows'
    for noisy in both(lambda: drop_features(grids, 0.25, 2).with_center().dense(), loop):
        assert_close(noisy, clean * (noisy != 0) / 0.75)
        assert (noisy != 0).sum() / (clean != 0).sum() == pytest.approx(0.75, abs=0.03)
        first, second = (noisy != 0).chunk(2)
        assert (first & second).sum() / first.sum() == pytest.approx(0.75, abs=0.03)


def graph_with_a_hub():
    """Directed, with loops and duplicates, and with more neighbours of node 0 than are read."""
    data = small_task()
    star = torch.stack([torch.arange(300), torch.zeros(300, dtype=torch.long)])
    others = torch.randint(300, (2, 400))
    data.edge_index = torch.cat([data.edge_index, star, star.flip(0), others, others], dim=1)
    return data


@pytest.mark.parametrize('dtype', [torch.int32, torch.long])
def test_the_adjacency(both, dtype, monkeypatch):
    monkeypatch.setattr(adjacency, 'CHUNK_SIZE', 500)
    edges = as_edges(graph_with_a_hub().edge_index.to(dtype), 303)
    plain, fast = both(lambda: adjacency.Adjacency(edges), 'read_keys')
    assert_close((fast.degree, *fast.whole), (plain.degree, *plain.whole))


@pytest.mark.parametrize('case', ['classes', 'values', 'weights', 'no labels', 'no cards'])
def test_the_encoded_grids(both, case, monkeypatch):
    data = graph_with_a_hub()
    if case == 'values':
        data.y = torch.randn(300)
    if case == 'weights':
        data.edge_weight = torch.rand(data.num_edges)
    options = {'use_labels': case != 'no labels', 'card_channels': 0 if case == 'no cards' else 5}
    encoder = GridEncoder(k=7, **options).fit(data)

    def grids():
        return next(iter(GridLoader(encoder(data), 300))).grid

    plain, fast = both(grids, 'gather_cards', *[] if case == 'weights' else ['read_keys'])
    assert_close(fast, plain)
    monkeypatch.setattr(adjacency, 'CHUNK_SIZE', 512)  # Now the rows are read in several parts.
    assert_close(grids(), plain)


def test_the_entries_under_two_masks(both, monkeypatch):
    monkeypatch.setattr(adjacency, 'PART_ROWS', 100)
    matrix = adjacency.Adjacency(as_edges(graph_with_a_hub().edge_index, 300)).whole
    rows, cols = torch.rand(2, 300) < 0.5
    of_rows = [range(matrix.ptr[i], matrix.ptr[i + 1]) for i in rows.nonzero()]
    expected = [at for entries in of_rows for at in entries if cols[matrix.col[at]]]
    for found in both(lambda: matrix.entries_under(rows, cols), 'mark_entries'):
        assert found.tolist() == expected


def test_finding_entries_and_the_sum_of_hashes(both):
    edges = as_edges(graph_with_a_hub().edge_index, 300)
    rows, wanted = adjacency.Adjacency(edges).whole, torch.randint(-1, 300, (2, 5000)).abs_()
    wanted[0, :9] = -1
    plain, fast = both(lambda: rows.find(*wanted), 'find_entries')
    assert torch.equal(plain, fast) and torch.equal(
        rows.col[fast[fast >= 0]], wanted[1, fast >= 0].int()
    )
    assert (fast[:9] < 0).all() and (fast >= 0).any()
    assert len(set(both(edges.hash_sum, 'sum_hashes'))) == 1


def test_a_nodes_own_label_leaves_no_trace_on_its_cards(always):
    data = graph_with_a_hub()
    data.y = torch.randn(300)
    data.edge_weight = torch.rand(data.num_edges)
    encoder = GridEncoder(k=7).fit(data)
    node = int(data.train_mask.nonzero()[1])
    found = []
    for value in (-2.3, 1.7):
        data.y[node] = value
        found.append(next(iter(GridLoader(encoder(data), input_nodes=[node]))).grid)
    assert torch.equal(*found)


def test_the_statistics_of_columns(both):
    x = torch.randn(1001, 13).clamp(min=0)
    x[:, 2] += 1e6
    x[:, 3] = 7
    assert_close(*both(lambda: column_statistics(as_features(x)), 'add_rows'))
    for value in (math.nan, math.inf, -math.inf):
        x[500, 5] = value
        assert not column_statistics(as_features(x)).is_finite


@pytest.mark.parametrize('net', ['context', 'mean'])
def test_a_whole_fit(both, net):
    data = small_task(num_features=200)
    data.x = (data.x > 1.5).float()
    options = QUIET | {'net': net, 'consistency': 0, 'lr': 1e-3}
    found = both(
        lambda: classifier(**options).fit(data).predict_proba(data), 'sum_gradients', 'gather_cards'
    )
    assert_close(*found, atol=1e-3, rtol=0)


def test_a_small_job_compiles_nothing(monkeypatch):
    monkeypatch.delattr(compiled, '_module')
    data = simulated_graph(200, num_train=120)
    clf = Node2GridsClassifier(seed=0, device='cpu', progress=False, net='context').fit(data)
    assert clf.score(data, 'test_mask') > 0.7


@pytest.mark.parametrize('fault', ['empty index', 'full disk'])
def test_a_loop_runs_without_its_cache(fault, tmp_path, monkeypatch):
    from numba.core import caching, config

    from pyg_node2grids.compiled.jit import jit

    def add_one(value):
        return value + 1

    monkeypatch.setattr(config, 'CACHE_DIR', str(tmp_path))
    if fault == 'full disk':
        full = mock.Mock(side_effect=OSError(errno.ENOSPC, 'No space left on device'))
        monkeypatch.setattr(caching.IndexDataCacheFile, '_open_for_write', full)
    else:
        jit(add_one)(1)
        (index,) = tmp_path.rglob('*.nbi')
        index.write_bytes(b'')
    assert jit(add_one)(1) == 2

    again = jit(add_one)
    assert again(1) == 2 and len(again.stats.cache_hits) == (fault == 'empty index')
