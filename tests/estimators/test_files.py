import itertools
import signal

import pytest
import torch
from helpers import REPO, assert_same_weights, classifier, finish, python, small_task
from torch.testing import assert_close
from torch_geometric.data import Data

from pyg_node2grids import GridDataset, Node2GridsClassifier
from pyg_node2grids.training.step import Step

RUN = {'epochs': 6, 'batch_size': 40, 'consistency': 1, 'neighbor_dropout': 0.1, 'batch_norm': True}


@pytest.fixture
def path(tmp_path):
    return tmp_path / 'model.pt'


def test_round_trip(path, device):
    data = small_task()
    clf = classifier(device=device, **RUN).fit(data)
    clf.save(path)
    assert torch.load(path, weights_only=True)['version'] == 5
    loaded = Node2GridsClassifier.load(path, device='cpu')
    assert (loaded.settings, loaded.history) == (clf.settings, clf.history)
    assert_close(loaded.predict_proba(data), clf.predict_proba(data))


def saved_data():
    """A transformed graph, kept as a dict, as PyG's `pre_transform` caches do."""
    return Data.from_dict(torch.load(REPO / 'tests/fixtures/data_v1.pt', weights_only=True))


def test_files_of_format_1():
    """These files must open in every release. Never write them again: add new ones."""
    folder = REPO / 'tests/fixtures'
    expected = torch.load(folder / 'expected_v1.pt', weights_only=True)
    data = saved_data()
    assert_close(torch.cat([item.grid for item in GridDataset(data)]), expected['grid'])
    for name in ('model_v1.pt', 'checkpoint_v1.pt'):
        assert_close(
            Node2GridsClassifier.load(folder / name).predict_proba(data), expected['proba']
        )


def test_checkpoint_of_format_1_resumes(path):
    path.write_bytes((REPO / 'tests/fixtures/checkpoint_v1.pt').read_bytes())
    data = saved_data()
    saved = Node2GridsClassifier.load(path)
    clf = Node2GridsClassifier(progress=False, device='cpu', **saved.settings | {'epochs': 5})
    assert clf.fit(data, checkpoint=path).history[:-2] == saved.history


def test_a_failed_save_leaves_the_earlier_file(path, monkeypatch):
    clf = classifier().fit(small_task())
    clf.save(path)
    before = path.read_bytes()

    def fill_the_disk(content, file):
        file.write(b'half')
        raise OSError('No space left on device')

    monkeypatch.setattr(torch, 'save', fill_the_disk)
    with pytest.raises(OSError, match='No space'):
        clf.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def flip_a_weight(path):
    raw = bytearray(path.read_bytes())
    raw[len(raw) // 2] ^= 1
    path.write_bytes(raw)


@pytest.mark.parametrize(
    ('damage', 'message'),
    [
        (lambda p: p.write_bytes(p.read_bytes()[:-100]), 'damaged'),
        (lambda p: p.write_bytes(b''), 'damaged'),
        (flip_a_weight, 'damaged'),
        (lambda p: torch.save(Data(), p), 'not a Node2Grids model'),
        (lambda p: torch.save(torch.nn.ReLU(), p), 'not a Node2Grids model'),
        (lambda p: torch.save(torch.load(p) | {'version': 6}, p), 'version 6'),
        (lambda p: torch.save(torch.load(p) | {'members': []}, p), 'checksum'),
    ],
)
def test_bad_files(path, damage, message):
    classifier().fit(small_task()).save(path)
    damage(path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=rf'model\.pt.*{message}'):
        Node2GridsClassifier.load(path)
    with pytest.raises(ValueError, match=r'model\.pt'):
        classifier().fit(small_task(), checkpoint=path)
    assert path.read_bytes() == before


@pytest.mark.parametrize('optimizer', ['adam', 'nadam', 'rmsprop'])
def test_ctrl_c_keeps_the_best_and_resumes(path, monkeypatch, optimizer):
    data, update, run = small_task(), Step.update, RUN | {'optimizer': optimizer}
    steps = itertools.count()

    def interrupt(self, rates):
        update(self, rates)
        if next(steps) == 10:  # Within the fourth epoch.
            raise KeyboardInterrupt

    clf = classifier(**run)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Step, 'update', interrupt)
        clf.fit(data, checkpoint=path)
    assert_same_weights(clf, classifier(**run | {'epochs': 3}).fit(data))
    assert_same_weights(clf, Node2GridsClassifier.load(path, device='cpu'))

    resumed, straight = classifier(**run, seed=None).fit(data, checkpoint=path), classifier(**run)
    assert resumed.history == straight.fit(data).history
    assert_same_weights(resumed, straight)


def test_killed_while_writing(path):
    script = f"""
import os, signal, torch
from helpers import classifier, small_task

def save(content, file, real=torch.save):
    if len(content['members'][0]['history']) == 3:
        file.write(b'half')
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    real(content, file)

torch.save = save
classifier(**{RUN}).fit(small_task(), checkpoint={str(path)!r})
"""
    finish(python('-c', script), expected=-signal.SIGKILL)
    assert len(Node2GridsClassifier.load(path).history) == 2
    resumed = classifier(**RUN).fit(small_task(), checkpoint=path)
    assert resumed.history == classifier(**RUN).fit(small_task()).history


def test_the_checkpoint_of_another_run_is_refused(path):
    classifier().fit(small_task(), checkpoint=path)
    before, rescaled = path.read_bytes(), small_task()
    rescaled.x *= 2
    for clf, data, name in [
        (classifier(lr=0.1), small_task(), 'lr'),
        (classifier(seed=1), small_task(), 'seed'),
        (classifier(), small_task(1), 'data'),
        (classifier(), rescaled, 'data'),
    ]:
        with pytest.raises(ValueError, match=f"differs in .'{name}'"):
            clf.fit(data, checkpoint=path)
    assert path.read_bytes() == before


def test_a_loaded_estimator_keeps_its_seed(tmp_path):
    data = small_task()
    clf = classifier(seed=7).fit(data)
    clf.save(tmp_path / 'model.pt')
    assert_same_weights(type(clf).load(tmp_path / 'model.pt', device='cpu').fit(data), clf)


@pytest.mark.parametrize('name', ['class', "('class',)", 'schema'])
def test_no_name_of_a_column_is_taken_for_a_tag(name, tmp_path):
    pd, data = pytest.importorskip('pandas'), small_task()
    data.x = pd.DataFrame(data.x.numpy()).rename(columns=str).rename(columns={'0': name})
    clf = classifier().fit(data)
    clf.save(tmp_path / 'model.pt')
    loaded = type(clf).load(tmp_path / 'model.pt', device='cpu')
    assert torch.equal(loaded.predict_proba(data), clf.predict_proba(data))
