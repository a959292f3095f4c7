"""Files that release 0.1.0 wrote, with the calls that wrote them. Never write them again."""

import pickle

import pytest
import torch
from helpers import REPO, todays_call
from torch.testing import assert_close
from torch_geometric.data import Data

from pyg_node2grids import Node2GridsClassifier

FOLDER = REPO / 'tests/fixtures/presets_v1'
EXPECTED = torch.load(FOLDER / 'expected.pt', weights_only=True)
# These ran without noise and in one batch, so the release's next epochs are known too.
QUIET = [name for name in EXPECTED if name.endswith('_quiet')]
NOISY = [name for name in EXPECTED if name not in QUIET]


@pytest.fixture
def data():
    return Data.from_dict(torch.load(FOLDER / 'data.pt', weights_only=True))


def resume(name, data, folder):
    (path := folder / 'run.pt').write_bytes((FOLDER / f'{name}_checkpoint.pt').read_bytes())
    return Node2GridsClassifier(**todays_call(EXPECTED[name]['call']) | {'epochs': 8}).fit(
        data, checkpoint=path
    )


@pytest.mark.parametrize('kind', ['model', 'checkpoint'])
@pytest.mark.parametrize('name', NOISY)
def test_predictions(name, kind, data, device):
    clf = Node2GridsClassifier.load(FOLDER / f'{name}_{kind}.pt', device=device)
    assert_close(clf.predict_proba(data), EXPECTED[name]['proba'])
    assert clf.history == EXPECTED[name]['history']


@pytest.mark.parametrize('name', NOISY)
def test_a_checkpoint_resumes_under_the_call_that_wrote_it(name, data, tmp_path):
    history = resume(name, data, tmp_path).history
    assert len(history) == 8 and history[:4] == EXPECTED[name]['history']


@pytest.mark.parametrize('name', QUIET)
def test_a_checkpoint_goes_on_as_it_did_in_the_release(name, data, tmp_path):
    clf = resume(name, data, tmp_path)
    losses = ([entry['loss'] for entry in h] for h in (clf.history, EXPECTED[name]['history']))
    assert_close(*losses, atol=1e-5, rtol=0)
    # The bias before a batch norm has only rounding errors for a gradient, which Adam follows.
    tolerance = 1e-2 if clf.settings['batch_norm'] else 1e-5
    assert_close(clf.predict_proba(data), EXPECTED[name]['proba'], atol=tolerance, rtol=0)


def test_a_pickled_net(data):
    saved = torch.load(FOLDER / 'pickled_net.pt', weights_only=False)
    assert_close(saved['net'](data.x, data.edge_index), saved['logits'])


@pytest.mark.parametrize('name', ['default', 'tuned_ppi'])
def test_a_pickled_classifier(name, data):
    saved = torch.load(FOLDER / 'pickled_classifiers.pt', weights_only=False)[name]
    for clf in (saved['fitted'], pickle.loads(pickle.dumps(saved['fitted']))):
        assert type(clf) is Node2GridsClassifier
        assert_close(clf.predict_proba(data), saved['proba'])
        assert clf.history == saved['history']
    for clf in (saved['fitted'], saved['unfitted']):
        assert (clf.seed, clf.progress) == (3, False)
        assert clf.settings.items() >= saved['settings'].items()
    assert saved['unfitted'].history == []
    assert len(saved['unfitted'].fit(data).history) == 4
