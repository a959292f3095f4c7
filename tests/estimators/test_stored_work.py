"""Checkpoints, pickles and files outlive interruptions, and changes of the code."""

import copy
import enum
import io
import pickle
import shutil

import joblib
import numpy as np
import pytest
import torch
from helpers import REPO, assert_same_weights, classifier, regressor, small_task
from sklearn.metrics import matthews_corrcoef
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.serialization import config
from torch_geometric.data import Data

from pyg_node2grids import GridEncoder, Node2GridsClassifier, files
from pyg_node2grids.encoding.neighborhood import fitting
from pyg_node2grids.estimators import presets
from pyg_node2grids.files import TAG

BEST = {'preset': 'best', 'epochs': 3, 'consistency_nodes': 16}


@pytest.fixture
def path(tmp_path):
    return tmp_path / 'run.pt'


def stop_at(epoch):
    return lambda entry: entry['epoch'] == epoch


@pytest.fixture
def change_the_code(monkeypatch):
    """Gives every preset another rate and width, and finds other components."""

    def change():
        table = copy.deepcopy(presets.all_presets())
        for recipes in table['default'].values():
            recipes[0] |= {'lr': 0.5, 'dropout': 0.9, 'label_dropout': 0.7}
        monkeypatch.setattr(presets, 'all_presets', lambda: table)
        components = fitting.leading_components
        monkeypatch.setattr(fitting, 'leading_components', lambda *args: -components(*args))

    return change


@pytest.mark.parametrize('options', [{'epochs': 5}, BEST], ids=['default', 'best'])
def test_a_checkpoint_resumes_with_its_own_settings_and_encoder(options, path, change_the_code):
    data = small_task(num_features=80)
    expected = classifier(**options).fit(data)
    classifier(**options).fit(data, checkpoint=path, callback=stop_at(2))
    change_the_code()
    assert classifier(**options).fit(data).history != expected.history
    resumed = classifier(**options).fit(data, checkpoint=path)
    assert (resumed.history, resumed.settings) == (expected.history, expected.settings)
    assert_close(resumed.predict_proba(data), expected.predict_proba(data), atol=0, rtol=0)


def assert_close_but_for_calibration(*probabilities):
    """A run that is finished today gets today's factor on its logits."""
    logits = [each.log() - each.log().mean(1, keepdim=True) for each in probabilities]
    assert_close(*(each / each.std() for each in logits), atol=1e-3, rtol=0)


def test_so_does_a_released_one(path, change_the_code):
    folder = REPO / 'tests/fixtures/release_2'
    run = torch.load(folder / 'expected.pt')['runs']['context']
    data = Data.from_dict(torch.load(folder / 'graphs.pt')['classes'])
    change_the_code()
    shutil.copy(folder / 'context_unfinished.pt', path)
    clf = Node2GridsClassifier(**run['call']).fit(data, checkpoint=path)
    assert_close_but_for_calibration(clf.predict_proba(data), run['answers'])


def test_a_call_that_differs_is_still_refused(path):
    data = small_task()
    classifier(lr=0.1).fit(data, checkpoint=path, callback=stop_at(1))
    for clf, name in [
        (classifier(), 'lr'),
        (classifier(lr=0.1, dropout=0.1), 'dropout'),
        (classifier('best', lr=0.1), 'preset'),
        (regressor(lr=0.1), 'task'),
    ]:
        with pytest.raises(ValueError, match=f"differs in .*'{name}'"):
            clf.fit(data, checkpoint=path)
    with pytest.raises(ValueError, match=r"differs in \['data'\].*11 features"):
        classifier(lr=0.1).fit(small_task(num_features=11), checkpoint=path)


@pytest.mark.parametrize('is_warm_again', [True, False])
@pytest.mark.parametrize('options', [{'epochs': 4}, BEST], ids=['default', 'best'])
def test_an_interrupted_warm_start_resumes(options, is_warm_again, path):
    old, new = small_task(), small_task(1)
    new.x = 3 * new.x + 5  # Scaling that was fitted again would not suit the old weights.
    first = classifier(**options).fit(old)
    expected = copy.deepcopy(first).fit(new, warm_start=True)
    first.fit(new, warm_start=True, checkpoint=path, callback=stop_at(2))
    resumed = first if is_warm_again else classifier(**options)
    resumed.fit(new, warm_start=is_warm_again, checkpoint=path)
    assert resumed.history == expected.history
    assert_close(resumed.predict_proba(new), expected.predict_proba(new), atol=0, rtol=0)


def test_so_does_one_of_the_release(path):
    folder = REPO / 'tests/fixtures/release_2'
    expected = torch.load(folder / 'expected.pt')
    data = Data.from_dict(torch.load(folder / 'graphs.pt')['shifted'])
    shutil.copy(folder / 'warm_unfinished.pt', path)
    clf = Node2GridsClassifier(**expected['runs']['context']['call']).fit(data, checkpoint=path)
    assert_close_but_for_calibration(clf.predict_proba(data), expected['warm']['answers'])


def test_ctrl_c_in_a_warm_start_keeps_the_nets_not_yet_reached():
    data = small_task()
    clf = classifier(**BEST).fit(data)
    before = clf._fitted.members

    def interrupt(entry):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        clf.fit(data, warm_start=True, callback=interrupt)
    after = clf._fitted.members
    assert len(after) == len(before) > 1 and len(clf.history) == 1
    for old, new in zip(before[1:], after[1:], strict=True):
        assert new.score == old.score
        assert_close(new.net.state_dict(), old.net.state_dict(), atol=0, rtol=0)


def test_a_warm_start_on_a_finished_checkpoint_is_refused(path):
    data = small_task()
    clf = classifier(net='context').fit(data, checkpoint=path)
    with pytest.raises(ValueError, match=r'finished run.*another path'):
        clf.fit(data, checkpoint=path, warm_start=True)
    assert len(clf.set_params(epochs=6).fit(data, checkpoint=path, warm_start=True).history) == 6


def names_in(pickled):
    """The package's own classes and functions that a pickle needs."""
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith('pyg_node2grids'):
                names.add(name)
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickled)).load()
    return names


def test_a_pickle_names_no_internal_class(kind):
    data = small_task()
    clf = classifier(**kind).fit(data)
    bound = clf.bind(data).fit(np.arange(200), data.y[:200])
    assert names_in(pickle.dumps(clf)) == {'Node2GridsClassifier'}
    assert names_in(pickle.dumps(clf.encoder)) == {'GridEncoder'}
    assert names_in(pickle.dumps(clf._fitted.members[0].net)) <= {
        'GridNet',
        'Channels',
        'Node2GridsNet',
    }
    assert names_in(pickle.dumps(bound)) == {'Node2GridsClassifier', 'BoundClassifier'}


def test_a_pickle_keeps_what_a_file_cannot(tmp_path):
    data = small_task()
    clf = classifier(metric=matthews_corrcoef, backend='torch').fit(data)
    clf.note = 'mine'
    joblib.dump(clf, tmp_path / 'model')
    loaded = joblib.load(tmp_path / 'model')
    assert (loaded.get_params(), loaded.settings) == (clf.get_params(), clf.settings)
    assert (loaded.score(data), loaded.note) == (clf.score(data), 'mine')
    assert copy.deepcopy(clf.set_params(lr=0.5)).settings['lr'] == 0.5


class Preset(str, enum.Enum):  # noqa: UP042 (Python 3.10 has no StrEnum)
    DEFAULT = 'default'


@pytest.mark.parametrize('preset', [np.str_('default'), Preset.DEFAULT], ids=type)
def test_whatever_save_writes_load_opens(preset, path):
    clf = classifier(preset, act=np.str_('relu'), lr=np.float32(0.5)).fit(small_task())
    with config.patch({'save.compute_crc32': False, 'load.mmap': True}):
        clf.save(path)
        assert_same_weights(Node2GridsClassifier.load(path, device='cpu'), clf)
    assert type(torch.load(path, weights_only=True)['params']['preset']) is str


def test_a_released_file_with_a_numpy_string_opens(path):
    content = files.read(REPO / 'tests/fixtures/format_2/context_model.pt', 'model')
    content['params']['preset'] = np.str_('default')
    torch.save(content | {'checksum': files.checksum(content)}, path)
    assert Node2GridsClassifier.load(path).history == content['members'][0]['history']


def test_the_keys_of_the_format(path):
    """A change here needs a new format version, and a migration."""
    regressor(missing='mean').fit(small_task(), checkpoint=path)
    saved = torch.load(path, weights_only=True)
    parts = saved['encoder']
    (source,), degrees = parts['sources'], 'degree_mean degree_spread'
    expected = [
        (saved, 'format version members mix encoder lacks_metric params seed training checksum'),
        (saved['members'][0], 'settings weights history score'),
        (saved['training'], 'call recipes num_finished seed weights data step'),
        (saved['training']['step'], 'model averaged moments class_shares'),
        (parts, 'version settings fusion task sources needs profiles trained'),
        (
            source,
            f'class columns channels is_weighted {degrees} counts_words is_directed picks_cards',
        ),
        (source['columns'], 'class schema gaps tails center scaler basis offset'),
        (source['columns']['gaps'], 'class mean flagged'),
        (parts['task'], 'class out_channels names prior mean spread is_vector is_double loss_name'),
    ]
    found = [' '.join('class' if key == TAG else key for key in part) for part, _ in expected]
    assert found == [keys for _, keys in expected]
    assert set(GridEncoder().fit(small_task()).state_dict()) == set(parts)


def test_a_pickled_net_keeps_what_its_user_did_to_it():
    data = small_task()
    clf = classifier().fit(data)
    net, grid = copy.deepcopy(clf.model), clf.transform(data).grid
    net.lin1.requires_grad_(False)
    net.dropout = 0.9
    optimizer = torch.optim.SGD(net.lin2.parameters())
    again, its_optimizer = pickle.loads(pickle.dumps((net, optimizer)))
    assert its_optimizer.param_groups[0]['params'][0] is again.lin2.weight
    assert (again.lin1.weight.requires_grad, again.dropout, again.training) == (False, 0.9, False)
    assert_close(again(grid), net(grid))

    prune.l1_unstructured(net.center.conv, 'weight', 0.5)
    net.lin2 = torch.nn.Identity()
    assert_close(pickle.loads(pickle.dumps(net))(grid), net(grid))
