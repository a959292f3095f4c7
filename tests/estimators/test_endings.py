"""However `fit` or a save ends, nothing is lost."""

import errno
import itertools
import os
import stat

import pytest
import torch
from helpers import REPO, assert_same_weights, classifier, small_task
from torch.testing import assert_close

from pyg_node2grids import NeighborTable, Node2GridsClassifier, files
from pyg_node2grids.training.loop import Trainer


def raising_at(count, error, function):
    calls = itertools.count(1)

    def wrapped(*args, **kwargs):
        if next(calls) == count:
            raise error
        return function(*args, **kwargs)

    return wrapped


@pytest.mark.parametrize('error', [KeyboardInterrupt(), OSError(errno.ENOSPC, 'No space left')])
@pytest.mark.parametrize(('owner', 'name'), [(os, 'fsync'), (torch, 'save'), (os, 'replace')])
def test_a_failed_checkpoint(error, owner, name, tmp_path, monkeypatch):
    data, clf, path = small_task(), classifier(epochs=9), tmp_path / 'run.pt'
    monkeypatch.setattr(owner, name, raising_at(5, error, getattr(owner, name)))
    with pytest.raises(type(error)) as raised:
        clf.fit(data, checkpoint=path)
    assert raised.value is error and list(tmp_path.iterdir()) == [path]
    assert (len(clf.history), len(Node2GridsClassifier.load(path).history)) == (5, 4)
    assert_same_weights(clf, classifier(epochs=5).fit(data))


@pytest.mark.parametrize('validates', [True, False])
def test_a_loss_that_turns_nan(validates, monkeypatch):
    data, clf, train = small_task(), classifier(epochs=9, net='context'), Trainer._train
    data.val_mask = data.val_mask if validates else None
    expected = classifier(epochs=4, net='context').fit(data)

    def poisoned(trainer, epoch):
        train(trainer, epoch)
        if epoch == 5:
            trainer.step.averaged.lin2.weight.data.fill_(torch.nan)

    monkeypatch.setattr(Trainer, '_train', poisoned)
    with pytest.raises(FloatingPointError, match='epoch 5'):
        clf.fit(data)
    assert clf.history == expected.history
    assert_same_weights(clf, expected)


def test_callbacks():
    data, seen = small_task(), []
    expected = classifier(epochs=3, net='context').fit(data)
    stopped, failed = (classifier(epochs=9, net='context') for _ in range(2))
    stopped.fit(data, callback=lambda entry: seen.append(entry) or entry['epoch'] == 3)
    with pytest.raises(ZeroDivisionError):
        failed.fit(data, callback=raising_at(3, ZeroDivisionError(), lambda entry: entry.clear()))
    for clf in (stopped, failed):
        assert seen == clf.history == expected.history
        assert_same_weights(clf, expected)


def test_a_bad_checkpoint_path_is_refused_before_the_data_is_read(tmp_path):
    (tmp_path / 'file').touch()
    os.mkfifo(tmp_path / 'pipe')
    for name in ('file/run.pt', '.', 'pipe'):
        with pytest.raises(OSError, match='cannot be written'):
            classifier().fit(None, checkpoint=tmp_path / name)


def test_saving_respects_the_home_folder_modes_links_and_pipes(tmp_path, monkeypatch):
    monkeypatch.setenv('HOME', str(tmp_path))
    monkeypatch.chdir(tmp_path)
    clf, path = classifier(epochs=1).fit(small_task()), tmp_path / 'model.pt'
    path.touch(0o600)
    (tmp_path / 'link').symlink_to(path)
    clf.save('~/link')
    assert Node2GridsClassifier.load('~/model.pt').history == clf.history
    os.mkfifo(tmp_path / 'pipe')
    with pytest.raises(OSError, match='not a regular file'):
        clf.save('pipe')
    modes = {p.name: stat.filemode(p.lstat().st_mode) for p in tmp_path.iterdir()}
    assert (modes.pop('model.pt'), modes.pop('link')[0], modes.pop('pipe')[0], modes) == (
        '-rw-------',
        'l',
        'p',
        {},
    )


def test_any_flipped_bit_gives_an_error_or_the_same_content(tmp_path):
    path = tmp_path / 'table.pt'
    NeighborTable(torch.tensor([[0, 1], [1, 2]]), 2).save(path)
    whole, expected = path.read_bytes(), files.checksum(files.read(path, 'table'))
    for at in range(len(whole)):
        for bit in {0x10, 1 << at % 8}:
            path.write_bytes(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :])
            try:
                assert files.checksum(files.read(path, 'table')) == expected
            except ValueError as error:
                assert 'table.pt' in str(error)


def test_damage_to_a_file_of_format_1(tmp_path):
    source, path = REPO / 'tests/fixtures/presets_v1/default_model.pt', tmp_path / 'model.pt'
    raw = bytearray(source.read_bytes())
    raw[raw.rindex(b'PK\x01\x02', 0, raw.rindex(b'/data/0')) + 38] ^= 0x10
    path.write_bytes(raw)
    with pytest.raises(ValueError, match='damaged'):
        Node2GridsClassifier.load(path)
    for spoil in (
        lambda saved: saved['weights']['lin2.bias'].fill_(torch.nan),
        lambda saved: saved['scaler'].update(scale=torch.ones(1)),
    ):
        spoil(saved := torch.load(source))
        torch.save(saved, path)
        with pytest.raises(ValueError, match='whole model'):
            Node2GridsClassifier.load(path)


def test_a_table_is_no_model(tmp_path):
    NeighborTable(torch.tensor([[0], [1]]), 2).save(tmp_path / 'table.pt')
    with pytest.raises(ValueError, match='holds a table, not a model'):
        Node2GridsClassifier.load(tmp_path / 'table.pt')


@pytest.mark.parametrize('which', [0, 1])
@pytest.mark.parametrize('key', ['x', 'edge_index', 'y'])
def test_a_checkpoint_notices_one_changed_value(key, which, tmp_path):
    graphs, path = [small_task(avg_degree=20), small_task(1, avg_degree=20)], tmp_path / 'run.pt'
    classifier(epochs=1).fit(*graphs, checkpoint=path)
    graph = graphs[which]
    at = {'x': (299, 9), 'edge_index': (0, -1), 'y': graph.train_mask.nonzero()[-1]}[key]
    graph[key][at] = (graph[key][at] + 1) % 3
    with pytest.raises(ValueError, match=r"differs in \['data'\]"):
        classifier().fit(*graphs, checkpoint=path)


def test_warm_start_goes_on_from_the_weights_and_the_scaling(kind, tmp_path):
    old, new = small_task(), small_task(1)
    new.x = new.x + 1
    classifier(**kind).fit(old).save(tmp_path / 'model.pt')
    clf = Node2GridsClassifier.load(tmp_path / 'model.pt', device='cpu')
    before = clf.embed(old) if kind.get('preset') != 'best' else None
    clf.progress = False
    clf.set_params(lr=0, epochs=1).fit(new, warm_start=True)
    if before is not None:
        assert_close(clf.embed(old), before)
    first = clf.history[0]['val_loss']
    clf.set_params(lr=0.01, epochs=20).fit(new, warm_start=True)
    assert min(entry['val_loss'] for entry in clf.history) < first
    with pytest.raises(ValueError, match=r"\['k'\] cannot change"):
        clf.set_params(k=5).fit(new, warm_start=True)
    with pytest.raises(ValueError, match='does not know'):
        clf.set_params(k=6).fit(small_task(num_classes=4), warm_start=True)
