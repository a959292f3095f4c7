"""What users have gives the result of clean data, or a message that names the cause."""

import copy
import pickle
import threading
import warnings

import numpy as np
import pytest
import scipy.sparse
import torch
from helpers import random_graph, small_task
from torch.testing import assert_close
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.datasets import PPI, Amazon, Planetoid
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import Compose, RandomNodeSplit
from torch_geometric.utils import to_scipy_sparse_matrix
from typed_helpers import classifier, regressor

from pyg_node2grids import (
    GridLoader,
    NeighborTable,
    Node2GridsClassifier,
    Node2GridsNet,
    Node2GridsTransform,
    select_neighbors,
    to_grid,
)
from pyg_node2grids.datasets import simulated_graph
from pyg_node2grids.features import as_features

pd = pytest.importorskip('pandas')
NAMES = np.array(['ant', 'bee', 'cat'])


def changed(data, **values):
    data = copy.copy(data)
    for key, value in values.items():
        data[key] = value
    return data


def directed_task():
    data = small_task()
    data.x[:, 0], data.edge_index = data.x[:, 0] > 0, data.edge_index[:, ::2]
    return data


def adjacency(data):
    return to_scipy_sparse_matrix(data.edge_index, num_nodes=300)


FORMS = {
    'SciPy x': lambda d: {'x': scipy.sparse.csc_array(d.x.numpy())},
    'SciPy matrix x': lambda d: {'x': scipy.sparse.coo_matrix(d.x.numpy())},
    'frame x': lambda d: {'x': pd.DataFrame(d.x.numpy()).astype({0: bool})},
    'nullable x': lambda d: {'x': pd.DataFrame(d.x.numpy()).astype({0: 'boolean', 1: 'Float64'})},
    'object x': lambda d: {'x': pd.DataFrame(d.x.numpy()).astype({0: bool}).to_numpy()},
    'big-endian x': lambda d: {'x': d.x.numpy().astype('>f4')},
    'list x': lambda d: {'x': d.x.tolist()},
    'NumPy edges': lambda d: {'edge_index': d.edge_index.numpy()[:, ::-1]},
    'uint32 edges': lambda d: {'edge_index': d.edge_index.to(torch.uint32)},
    'uint64 edges': lambda d: {'edge_index': d.edge_index.numpy().astype(np.uint64)},
    'frame edges': lambda d: {'edge_index': pd.DataFrame(d.edge_index.t().numpy())},
    'SciPy edges': lambda d: {'edge_index': adjacency(d).tocsr()},
    'SciPy adj_t': lambda d: {'edge_index': None, 'adj_t': adjacency(d).T},
    'equal weights': lambda d: {'edge_weight': torch.full((d.num_edges,), 2.0)},
    'Series y': lambda d: {'y': pd.Series(d.y.numpy(), index=range(300, 0, -1))},
    'nullable y': lambda d: {'y': pd.Series(d.y.numpy(), dtype='Int8').mask(d.test_mask.numpy())},
    'uint16 y': lambda d: {'y': d.y.numpy().astype(np.uint16)},
    'string y': lambda d: {'y': NAMES[d.y]},
    'list y': lambda d: {
        'y': [None if t else str(n) for n, t in zip(NAMES[d.y], d.test_mask, strict=True)]
    },
    'categorical y': lambda d: {'y': pd.Series(NAMES[d.y], dtype='category')},
    'Series mask': lambda d: {'train_mask': pd.Series(d.train_mask.numpy(), dtype='boolean')},
    'uint32 ids': lambda d: {'train_mask': d.train_mask.nonzero().view(-1).numpy().astype('u4')},
}


@pytest.fixture(scope='module')
def clean():
    data = directed_task()
    return data, classifier().fit(data).predict_proba(data)


@pytest.mark.filterwarnings('error:.*(edge weights|labels are used)')
@pytest.mark.parametrize('form', FORMS)
def test_every_form_at_every_entry_point(form, clean):
    data, expected = clean
    other = changed(data, **FORMS[form](data))
    assert_close(classifier().fit(other).predict_proba(other), expected, atol=1e-4, rtol=0)

    table, model = select_neighbors(data.edge_index, 4, 300), Node2GridsNet(10, 8, 3, k=4).eval()
    grid, close = to_grid(data.x, table), {'check_dtype': False, 'atol': 1e-5, 'rtol': 0}
    for materialize in (True, False):
        transformed = Node2GridsTransform(4, materialize=materialize)(other)
        (batch,) = GridLoader(transformed, 300, input_nodes='train_mask')
        assert_close(
            (batch.grid, batch.y), (grid[data.train_mask], data.y[data.train_mask]), **close
        )
    assert_close(to_grid(other.x, table.numpy()), grid, **close)
    if 'edge_index' in other:
        assert_close(model(other.x, other.edge_index), model(grid), **close)
        assert torch.equal(NeighborTable(other.edge_index, 4, 300).neighbors, table)


def test_string_labels(tmp_path):
    data = small_task()
    named = changed(data, y=np.where(data.test_mask, 'held out', NAMES[data.y]))
    classifier().fit(named).save(tmp_path / 'model.pt')
    clf = Node2GridsClassifier.load(tmp_path / 'model.pt')
    assert clf.classes_.tolist() == NAMES.tolist()
    assert clf.score(named, 'val_mask') == clf.score(data, 'val_mask') > 0.5
    # A graph that lacks the first class still means the same by the others.
    mask = data.train_mask & (data.y > 0)
    assert_close(*(clf.predict_proba(changed(graph, train_mask=mask)) for graph in (named, data)))


@pytest.mark.parametrize(
    'change',
    [
        lambda x: torch.cat([x[:, :2], torch.full((300, 1), 1.7e9), x[:, 2:]], 1),
        lambda x: x * torch.logspace(-30, 20, x.size(1)),
        lambda x: x.double() + 1.7e9,
    ],
    ids=['constant column', 'units', 'offset'],
)
@pytest.mark.parametrize('width', [10, 70])
def test_units_and_constant_columns_change_nothing(change, width, kind):
    data = small_task(num_features=width)
    other = changed(data, x=change(data.x))
    found = [classifier(**kind).fit(graph).predict_proba(graph) for graph in (data, other)]
    assert_close(*found, atol=5e-3, rtol=0)


def test_measurements_beside_one_hot_columns_are_standardised():
    data = small_task()
    data.x = torch.cat([1e3 + data.x[:, :3], torch.eye(60)[torch.randint(60, (300,))]], 1)
    x = classifier(net='paper').fit(data).transform(data).x[:, :3]
    assert_close(x.mean(0), torch.zeros(3), atol=1e-4, rtol=0)


@pytest.mark.parametrize('view', [lambda a: a[::-1], lambda a: a[5:, ::2], np.asarray])
@pytest.mark.parametrize('dtype', ['<f4', '>f4', '<u2'])
def test_views_of_a_file_are_not_copied(view, dtype, tmp_path):
    values = np.arange(40_000).reshape(-1, 4).astype(dtype)
    np.save(tmp_path / 'x.npy', values)
    pickled = pickle.dumps(as_features(view(np.load(tmp_path / 'x.npy', mmap_mode='r'))))
    assert len(pickled) < 1000
    assert (
        pickle.loads(pickled).take(torch.tensor([7, 0])).dense().tolist()
        == view(values)[[7, 0]].tolist()
    )


def test_a_batch_of_graphs_with_numpy_features():
    graphs, model = [random_graph(9, 20), random_graph(5, 9)], Node2GridsNet(5, 8, 3, k=4).eval()
    transform = Node2GridsTransform(4, materialize=False)
    batch = Batch.from_data_list([transform(changed(g, x=g.x.numpy())) for g in graphs])
    assert_close(model(batch), torch.cat([model(g.x, g.edge_index) for g in graphs]))


@pytest.mark.parametrize(
    'convert',
    [
        torch.Tensor.long,
        torch.Tensor.float,
        lambda m: m.int().tolist(),
        lambda m: m.long()[:, None],
    ],
)
def test_a_mask_of_numbers_is_refused(convert):
    data = small_task()
    clf, mask, table = (
        classifier(epochs=1).fit(data),
        convert(data.test_mask),
        NeighborTable(data.edge_index, 2, 300),
    )
    for call in (
        lambda: clf.predict(data, mask),
        lambda: clf.score(data, mask),
        lambda: clf.fit(changed(data, val_mask=mask)),
        lambda: GridLoader(Node2GridsTransform(2)(data), input_nodes=mask),
        lambda: select_neighbors(data.edge_index, 2, 300, nodes=mask),
        lambda: table[mask],
    ):
        with pytest.raises(ValueError, match=r'\.bool\(\)'):
            call()
    assert torch.equal(clf.predict(data, [0, 1]), clf.predict(data)[:2])


@pytest.mark.parametrize(
    'key', ['test_mask', 'train_idx', 'idx_train', 'valid_index', 'is_test', 'split']
)
def test_a_split_under_another_name_is_refused(key):
    data = small_task()
    bare = Data(x=data.x, edge_index=data.edge_index, y=data.y)
    other = changed(bare, **{key: data.test_mask})
    for arguments in [([other, other],), (other, bare), (other,)]:
        with pytest.raises(ValueError, match=f"{key}.*'train_mask'"):
            classifier().fit(*arguments)
    if 'train' not in key:
        with pytest.raises(ValueError, match=f"{key}.*'val_mask'"):
            classifier().fit(bare, other)


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (lambda d: {'val_mask': None, 'valid_mask': d.val_mask}, "valid_mask.*'val_mask'"),
        (lambda d: {'val_mask': d.train_mask}, "'train_mask' and 'val_mask' overlap in 101"),
        (lambda d: {'test_mask': ~d.val_mask}, "'train_mask' and 'test_mask' overlap in 101"),
        (lambda d: {'test_mask': d.val_mask}, "'val_mask' and 'test_mask' overlap"),
        (lambda d: {'y': torch.arange(300) % 186 * 3}, 'Node2GridsRegressor'),
        (lambda d: {'edge_weight': torch.randn(d.num_edges)}, 'must be finite and at least 0'),
        (lambda d: {'x': None, 'age': d.x[:, 0]}, r"\['age'\] are features"),
    ],
)
def test_what_may_be_a_mistake_is_refused(change, message):
    data = small_task()
    with pytest.raises(ValueError, match=message):
        classifier(epochs=1).fit(changed(data, **change(data)))


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (lambda d: {'y': 2 * (d.y > 0) - 1}, 'Only one class'),
        (lambda d: {'y': d.x[:, :3].sign()}, 'Only one class'),
        (lambda d: {'y': d.x[:, 0]}, 'Node2GridsRegressor'),
        (
            lambda d: {
                'y': None,
                'club': d.y,
                'train_mask': None,
                'val_mask': None,
                'test_mask': None,
            },
            r"\['club'\]",
        ),
        (lambda d: {'y': [1, 'a'] * 150}, 'mixes labels'),
        (
            lambda d: {'x': pd.DataFrame({'age': d.y, 'city': NAMES[d.y]})},
            r"\['city'\].*from_pandas",
        ),
        (lambda d: {'edge_index': d.edge_index.t().numpy()}, 'transpose'),
        (lambda d: {'edge_index': d.edge_index.float()}, 'integer node ids'),
    ],
)
def test_what_is_ambiguous_is_refused(change, message):
    data = small_task()
    with pytest.raises((ValueError, TypeError), match=message):
        classifier().fit(changed(data, **change(data)))


def test_other_containers_are_refused_with_the_cure():
    with pytest.raises(TypeError, match=r'loader\.dataset'):
        classifier().fit(DataLoader([small_task()] * 2))
    labelled = {'x': torch.ones(3, 2), 'y': torch.arange(3), 'train_mask': torch.ones(3).bool()}
    for other in ({'num_nodes': 2}, {'x': torch.ones(2)}):
        hetero = HeteroData(a=labelled, b=other)
        hetero['a', 'b'].edge_index = torch.tensor([[0], [1]])
        with pytest.raises(ValueError, match=r'to_homogeneous.*every node type'):
            classifier().fit(hetero.to_homogeneous())
    with pytest.raises(ValueError, match='to_homogeneous'):
        Node2GridsTransform()(hetero.to_homogeneous())
    with pytest.raises(ValueError, match="leave out 'collate_fn'"):
        GridLoader(Node2GridsTransform(2)(small_task()), collate_fn=list)


def test_known_labels_that_cannot_be_read_stop_a_prediction():
    data = small_task()
    clf = classifier().fit(data)
    with pytest.raises(ValueError, match=r"one row for each.*delete 'y'"):
        clf.predict(changed(data, y=data.y[:200]))
    expected = clf.predict_proba(changed(data, y=None))
    with pytest.warns(UserWarning, match='does not know'):
        assert_close(clf.predict_proba(changed(data, y=data.y + 3)), expected)


@pytest.mark.parametrize('junk', ['no', [1], 2.5j])
def test_the_type_of_every_setting_is_checked(junk):
    for name in [*Node2GridsClassifier().settings, 'seed', 'progress']:
        if junk == 'no' and name in ('node_type', 'time_attr'):  # Any name can be right.
            continue
        with pytest.raises(ValueError, match=f"'{name}' must"):
            Node2GridsClassifier(**{name: junk})
    for make, names in (
        (Node2GridsTransform, ['materialize', 'second_hop']),
        (
            lambda **kwargs: Node2GridsNet(1, 1, 1, **kwargs),
            ['cached', 'batch_norm', 'share_slots'],
        ),
    ):
        for name in names:
            with pytest.raises(ValueError, match=f"'{name}' must be True or False"):
                make(**{name: junk})


def test_fits_in_threads_equal_fits_alone(kind):
    data, found, state = simulated_graph(600, num_features=70), {}, torch.get_rng_state()

    def fit(seed):
        return classifier(seed=seed, **kind).fit(data).history

    threads = [threading.Thread(target=lambda s=s: found.update({s: fit(s)})) for s in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert found == {seed: fit(seed) for seed in range(2)}
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize('name', ['CiteSeer', 'Photo', 'PPI'])
def test_no_warning_on_the_usual_data_sets(root, name):
    if name == 'PPI':
        arguments, options = (
            [PPI(f'{root}/PPI', split) for split in ('train', 'val')],
            {'epochs': 1},
        )
    elif name == 'Photo':
        arguments, options = [RandomNodeSplit(num_test=0.8)(Amazon(root, name)[0])], {'epochs': 20}
    else:
        arguments, options = [Planetoid(root, name)[0]], {'epochs': 60}
    with warnings.catch_warnings():
        warnings.simplefilter('error', UserWarning)
        clf = Node2GridsClassifier(seed=0, progress=False, **options).fit(*arguments)
        assert clf.score(arguments[-1]) > 0.4


@pytest.mark.parametrize('y', [1, torch.tensor(1), torch.tensor([1]), torch.ones(1, 3)], ids=str)
@pytest.mark.parametrize('is_batch', [False, True])
def test_labels_of_whole_graphs(y, is_batch):
    graphs = [random_graph(size).update({'y': y}) for size in (5, 9, 7)]
    data = Batch.from_data_list(graphs) if is_batch else graphs
    transformed = Compose([Node2GridsTransform()])(data)
    for call in (classifier().fit, regressor().fit, lambda _: GridLoader(transformed)):
        with pytest.raises(ValueError, match=r'labels whole graphs.*global_mean_pool'):
            call(data)


def test_too_few_labels_are_not_those_of_graphs():
    data = small_task()
    with pytest.raises(ValueError, match=r'each of 300 nodes \(got shape \[299\]\)$'):
        classifier().fit(data.update({'y': data.y[1:]}))
