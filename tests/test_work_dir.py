"""`work_dir`: the same grids as in memory, from files that are kept, shared, and safe to trust."""

import errno
import itertools
import os
import pickle
import shutil
import signal
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from filelock import FileLock, Timeout
from helpers import classifier, finish, python, regressor
from torch.testing import assert_close
from typed_helpers import papers

from pyg_node2grids import Node2GridsClassifier, Node2GridsTransform, workspace
from pyg_node2grids.datasets import simulated_graph
from pyg_node2grids.encoding import encoder as encoders
from pyg_node2grids.encoding.neighborhood import hops, labels, means
from pyg_node2grids.features import as_features
from pyg_node2grids.features.statistics import digest, stored_statistics
from pyg_node2grids.graph import edges as edge_lists
from pyg_node2grids.selection import adjacency, stored

SMALL = [
    (stored, 'PIECE_EDGES', 1000),
    (stored, 'SAMPLES', 8),
    (stored, 'MAX_AROUND', 50),
    (adjacency, 'CHUNK_SIZE', 700),
    (hops, 'FEW_NODES', 0),
    (labels, 'GROUP_ELEMENTS', 1),
    (labels, 'ELEMENTS_PER_NODE', 1),
    (means, 'HALVED_BEYOND', (0, 100)),
    (workspace, 'PIECE_ROWS', 250),
    (encoders, 'PART_NODES', 70),
    (workspace, 'SMALL_BYTES', 64),
]


def make_pieces_small(patch=setattr):
    for module, name, value in SMALL:
        patch(module, name, value)


@pytest.fixture
def small_pieces(monkeypatch):
    make_pieces_small(monkeypatch.setattr)


def graph(kind='plain'):
    """Few nodes are labelled. It has a hub, loops, repeated edges, and nodes without edges."""
    torch.manual_seed(0)
    data = simulated_graph(600, num_features=20)
    draws = torch.rand(600)
    data.train_mask, data.val_mask, data.test_mask = draws < 0.12, draws > 0.94, None
    star = torch.stack([torch.arange(500), torch.full((500,), 9)])
    edges = torch.cat([data.edge_index, star, star[:, :99], torch.randint(600, (2, 300))], dim=1)
    edges = edges[:, ((edges % 50) != 49).all(0)]
    edges = edges if 'directed' in kind else torch.cat([edges, edges.flip(0)], dim=1)
    data.edge_index = edges[:, torch.randperm(edges.size(1))]
    if 'weighted' in kind:
        data.edge_weight = torch.randint(4, (data.num_edges,)) / 2
    if 'values' in kind:
        data.y = data.x[:, :2] * 3 + 1
        data.x = data.x + torch.randn(600, 20)
    return data


def mapped(data, folder):
    data = data.clone()
    for name in {'x', 'edge_index', 'edge_weight'} & set(data.keys()):
        values = data[name].int() if name == 'edge_index' else data[name]
        np.save(folder / f'{name}.npy', values.numpy())
        data[name] = np.load(folder / f'{name}.npy', mmap_mode='r')
    return data


def kept(folder):
    return {path.name: path.stat().st_ino for path in folder.iterdir() if path.is_file()}


def kinds_in(folder):
    return {name.split('-')[0] for name in kept(folder)}


@pytest.mark.parametrize(
    ('kind', 'settings'),
    [
        ('plain', {'net': 'context'}),
        ('plain', {}),
        ('plain', {'net': 'paper'}),
        ('plain', {'net': 'context', 'summaries': False, 'second_hop': False}),
        ('weighted', {'net': 'context'}),
        ('directed', {'net': 'context', 'card_channels': 12}),
        ('directed', {'net': 'context', 'flow': 'target_to_source'}),
        ('directed weighted values', {}),
        ('values', {}),
    ],
)
def test_files_give_what_memory_gives(kind, settings, tmp_path, monkeypatch):
    data, make = graph(kind), regressor if 'values' in kind else classifier
    model, nodes = make(epochs=2, **settings).fit(data), torch.arange(0, 600, 7)

    def results(model, data):
        answer = getattr(model, 'predict_proba', model.predict)
        grids = [model.transform(data, nodes=some).grid for some in (nodes, nodes[:1])]
        return *grids, answer(data), answer(data, nodes), answer(data, nodes[:0])

    expected = results(model, data)
    make_pieces_small(monkeypatch.setattr)
    assert_close(results(model, data), expected)
    on_disk = mapped(data, tmp_path)
    assert_close(results(model.set_params(work_dir=tmp_path / 'work'), on_disk), expected)
    anew = make(epochs=2, work_dir=tmp_path / 'new', **settings).fit(on_disk)
    assert_close(results(anew, on_disk), expected, atol=2e-3, rtol=0)
    assert {'rows'} <= kinds_in(tmp_path / 'new') <= {'statistics', 'rows', 'columns', 'means'}


@pytest.mark.parametrize('options', [{}, {'rank': 'walk'}, {'flow': 'target_to_source'}])
def test_the_transform_selects_from_files(options, tmp_path, small_pieces):
    data = graph('directed weighted' if 'rank' in options else 'directed')
    in_memory = Node2GridsTransform(5, materialize=False, **options)
    in_files = Node2GridsTransform(5, materialize=False, work_dir=tmp_path / 'work', **options)
    found = pickle.loads(pickle.dumps(in_files))(mapped(data, tmp_path))
    assert torch.equal(found.grid_offset, in_memory(data).grid_offset)
    assert repr(in_files) == repr(in_memory) and kinds_in(tmp_path / 'work') == {'rows'}


def test_a_graph_whose_edges_are_mostly_loops(tmp_path, small_pieces):
    data = graph()
    data.edge_index = torch.cat([torch.arange(600).repeat(2, 9), data.edge_index], dim=1)
    transforms = (Node2GridsTransform(materialize=False, work_dir=f) for f in (None, tmp_path))
    assert torch.equal(*(transform(data).grid_offset for transform in transforms))


def test_a_graph_without_edges(tmp_path, small_pieces):
    data = graph()
    data.edge_index = data.edge_index[:, :0]
    found = (classifier(work_dir=each).fit(data).predict_proba(data) for each in (None, tmp_path))
    assert_close(*found)


def test_files_are_kept_by_their_inputs_and_hold_no_label(tmp_path, small_pieces):
    data, work = graph(), tmp_path / 'work'
    clf = classifier(net='context', work_dir=work).fit(mapped(data, tmp_path))
    files = kept(work)
    assert kinds_in(work) == {'statistics', 'rows', 'columns', 'means'}

    data.edge_index, data.y = data.edge_index.int(), (data.y + 1) % 3
    clf.predict(data)
    classifier(net='context', work_dir=work, seed=5).fit(data)
    assert kept(work) == files

    for name, at in (('x', (3, 3)), ('edge_index', (0, 3))):
        data[name][at] += 1
        expected = clf.set_params(work_dir=None).predict_proba(data)
        assert_close(clf.set_params(work_dir=work).predict_proba(data), expected)
        assert len(kept(work)) > len(files)
        files = kept(work)
    shutil.rmtree(work)
    assert_close(clf.predict_proba(data), expected)


@pytest.mark.parametrize('form', [torch.Tensor.half, torch.Tensor.to_sparse_csr, torch.Tensor.long])
def test_statistics_from_pieces_are_those_of_all_rows(form, tmp_path, small_pieces):
    values = (torch.randn(600, 5) * 9 + torch.arange(600)[:, None] / 30).relu().round()
    x, folder = as_features(form(values)), workspace.choose_workspace(tmp_path, 0, False)
    spread, mean = torch.std_mean(values.double(), dim=0, correction=0)
    expected = 600, values.count_nonzero(0), mean, spread, *values.aminmax(dim=0)
    for _ in ('made', 'kept'):
        assert_close(tuple(stored_statistics(x, digest(x), folder)), expected, check_dtype=False)
    assert len(kept(tmp_path)) == 3


def test_kept_statistics_hide_no_nan(tmp_path, small_pieces):
    data = graph()
    classifier(work_dir=tmp_path).fit(data)
    data.x[555, 2] = torch.nan
    for _ in ('made', 'kept'):
        with pytest.raises(ValueError, match='row 555'):
            classifier(work_dir=tmp_path).fit(data)


def test_a_piece_is_locked_and_unnamed_until_it_is_on_the_disk(tmp_path, monkeypatch):
    has_moved_on, seen = threading.Event(), []

    def fsync(file):
        if os.fstat(file).st_size == 8:  # This is the first piece.
            has_moved_on.wait(30)
            with pytest.raises(Timeout):
                FileLock(tmp_path / 'locks' / 'work-key-0').acquire(timeout=0)
            seen.append((has_moved_on.is_set(), (tmp_path / 'work-key-0').exists()))

    def make(i):
        if i == 1:
            has_moved_on.set()
        return [torch.arange(i + 1)]

    monkeypatch.setattr(os, 'fsync', fsync)
    pieces = workspace.choose_workspace(tmp_path, 0, False).pieces('work-key', 2, make, torch.long)
    assert [piece.tolist() for piece in pieces] == [[0], [0, 1]] and seen == [(True, False)]
    assert set(kept(tmp_path)) == {'work-key-0', 'work-key-1'}


def test_the_folder_is_no_part_of_a_model_or_a_checkpoint(tmp_path, small_pieces):
    data, path = graph('directed'), tmp_path / 'run.pt'
    classifier(net='context', epochs=1, work_dir=tmp_path / 'secret').fit(data, checkpoint=path)
    assert b'secret' not in path.read_bytes()
    assert len(classifier(net='context', epochs=2).fit(data, checkpoint=path).history) == 2
    Node2GridsClassifier.load(path, work_dir=tmp_path / 'other').predict(data)
    assert 'means' in kinds_in(tmp_path / 'other')


def test_what_cannot_use_a_folder_is_refused(tmp_path):
    with pytest.raises(ValueError, match='stay in memory'):
        classifier(work_dir=tmp_path).fit(papers())
    with pytest.raises(TypeError, match='work_dir'):
        classifier(work_dir=True)


def test_too_little_disk_is_refused_before_the_work(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, 'disk_usage', lambda path: SimpleNamespace(free=1000))
    with pytest.raises(OSError, match=r'needs [\d.]+ GB of disk'):
        classifier(work_dir=tmp_path).fit(graph())
    assert not kept(tmp_path)


@pytest.mark.parametrize('share', [0.1, 0.5, 0.8, 0.99])
def test_a_full_disk_keeps_only_whole_pieces(share, tmp_path, small_pieces, monkeypatch):
    data, written = graph(), []
    monkeypatch.setattr(os, 'fsync', written.append)
    expected = classifier(net='context', work_dir=tmp_path / 'whole').fit(data)
    count, calls = len(written), itertools.count()

    def fsync(file):
        if next(calls) == int(share * count):
            raise OSError(errno.ENOSPC, 'No space left on device')

    monkeypatch.setattr(os, 'fsync', fsync)
    clf = classifier(net='context', work_dir=tmp_path)
    with pytest.raises(OSError, match='No space'):
        clf.fit(data)
    assert kept(tmp_path) and not list(tmp_path.glob('*.tmp'))
    assert torch.equal(clf.fit(data).predict_proba(data), expected.predict_proba(data))
    assert next(calls) == count + 1  # Only the piece that failed was made twice.


def test_without_enough_memory_the_files_are_temporary(tmp_path, small_pieces, monkeypatch):
    data = graph()
    expected = classifier(net='context').fit(data).predict_proba(data)
    opened, temporary = [], workspace.tempfile.TemporaryFile
    monkeypatch.setattr(workspace, 'free_memory', lambda device: 0)
    monkeypatch.setattr(workspace.tempfile, 'gettempdir', lambda: str(tmp_path))
    monkeypatch.setattr(
        workspace.tempfile, 'TemporaryFile', lambda dir: opened.append(dir) or temporary(dir=dir)
    )

    def mount(kind):
        mounts = [
            SimpleNamespace(mountpoint=str(tmp_path), fstype=kind),
            SimpleNamespace(mountpoint='/', fstype='tmpfs'),
        ]
        monkeypatch.setattr(workspace.psutil, 'disk_partitions', lambda all: mounts)

    mount('ext4')
    assert_close(
        classifier(net='context').fit(data).predict_proba(data), expected, atol=2e-3, rtol=0
    )
    assert set(opened) == {tmp_path} and not list(tmp_path.iterdir())
    mount('tmpfs')
    with pytest.raises(MemoryError, match='work_dir'):
        classifier().fit(data)


@pytest.mark.parametrize('is_symmetric', [True, False])
def test_symmetry_with_repeated_edges_in_several_parts(is_symmetric, monkeypatch):
    monkeypatch.setattr(edge_lists.Edges.split, '__defaults__', (500,))
    edges = graph().edge_index
    last = edges[:, :1] if is_symmetric else torch.tensor([[49], [3]])
    assert edge_lists.as_edges(torch.cat([edges, last], dim=1)).is_symmetric() == is_symmetric


def test_a_run_that_was_killed_goes_on(tmp_path, small_pieces):
    finish(python(__file__, tmp_path), -signal.SIGKILL)
    (unfinished,) = tmp_path.glob('means-*.tmp')
    whole = {name: inode for name, inode in kept(tmp_path).items() if name != unfinished.name}
    found = [classifier(net='context', work_dir=each).fit(graph()) for each in (tmp_path, None)]
    assert_close(*(clf.predict_proba(graph()) for clf in found), atol=2e-3, rtol=0)
    assert whole.items() < kept(tmp_path).items() and not unfinished.exists()


def fit_until_killed(folder):
    def first_means(self, values):
        yield values[:5]
        os.kill(os.getpid(), signal.SIGKILL)

    hops.Hops.first_means = first_means
    classifier(net='context', work_dir=folder).fit(graph())


if __name__ == '__main__':
    make_pieces_small()
    fit_until_killed(sys.argv[1])
