"""Labels and edge weights as tables really have them."""

import numpy as np
import pytest
import torch
from helpers import small_task
from torch.testing import assert_close
from torch_geometric.data import Data
from typed_helpers import classifier, regressor

from pyg_node2grids import GridEncoder, from_pandas, split_nodes

pd = pytest.importorskip('pandas')
pytestmark = pytest.mark.filterwarnings('error::UserWarning:pyg_node2grids')


def graph(labels, dtype=None, **columns):
    """With the three classes named `labels`."""
    data = small_task()
    y = pd.Series(np.array(labels)[data.y], dtype=dtype)
    nodes = pd.DataFrame(data.x.numpy()).assign(y=y, **columns)
    found = from_pandas(
        nodes, pd.DataFrame(data.edge_index.t(), columns=['source', 'target']), y='y'
    )
    return found.update({'train_mask': data.train_mask, 'val_mask': data.val_mask})


@pytest.mark.parametrize('labels', [[1, 2, 3], [-1, 0, 1], [404, 200, 7]])
def test_classes_are_matched_by_value(labels):
    data = graph(labels, 'category')
    clf = classifier(epochs=10).fit(data)
    assert_close(clf.predict_proba(graph(labels)), clf.predict_proba(data))
    assert clf.score(graph(labels), 'train_mask') == clf.score(data, 'train_mask')


def test_a_class_of_minus_one():
    with pytest.raises(ValueError, match=r"labels are \[-1\].*astype\('category'\)"):
        classifier(epochs=10).fit(graph([-1, 0, 1]))
    regressor().fit(graph([-1, 0, 1]))


def test_known_labels_of_one_class_are_not_read():
    data = small_task()
    clf = classifier(epochs=10, net='context').fit(data)
    without = clf.predict_proba(Data(x=data.x, edge_index=data.edge_index))
    data.train_mask &= data.y == 2
    assert torch.equal(clf.predict_proba(data), without)
    data.train_mask[data.train_mask.nonzero()[2:]] = False  # Two alike are no surprise.
    assert not torch.equal(clf.predict_proba(data), without)


@pytest.mark.parametrize(
    'copy', [lambda y: y * y + 0.5, lambda y: np.array(['low', 'mid', 'top'])[y]]
)
def test_a_copy_of_the_classes_is_refused(copy):
    data = graph([0, 1, 2], leak=copy(small_task().y.numpy()))
    for learner in (classifier(), classifier(net='paper'), GridEncoder()):
        with pytest.raises(ValueError, match=r"\['leak'\] are a copy.*Drop.*known before"):
            learner.fit(data)


def test_a_copy_of_the_values_is_refused_and_their_difference_is_learned():
    data = small_task()
    data.y = 1e4 * data.x[:, 3] + data.x[:, 4]
    with pytest.raises(ValueError, match=r"\['x\[3\]'\] are a copy.*difference"):
        regressor().fit(data)
    data.y = (data.y - 1e4 * data.x[:, 3]) + 0.1 * torch.randn(300)
    assert regressor(epochs=40).fit(data).score(data) > 0.5


def test_a_copy_of_one_of_several_labels_is_refused():
    data = small_task()
    data.y = torch.randint(2, (300, 3))
    data.x[:, 2] = 1 - data.y[:, 1]
    with pytest.raises(ValueError, match=r"\['x\[2\]'\] are a copy"):
        classifier().fit(data)


def test_a_copy_of_a_rare_class_is_refused():
    y = torch.zeros(20_000, dtype=torch.long)
    y[1:9] = 1
    data = Data(x=y[:, None] * 7.0, y=y, edge_index=torch.tensor([[0], [1]]), train_mask=y >= 0)
    with pytest.raises(ValueError, match=r"\['x\[0\]'\] are a copy"):
        GridEncoder().fit(data)


@pytest.mark.parametrize('kind', ['class', 'label', 'outlier'])
def test_a_few_nodes_that_stand_out_make_no_copy(kind):
    data = small_task()
    is_odd = torch.zeros(300, dtype=torch.long)
    is_odd[data.train_mask.nonzero()[:3]] = 1
    data.x[:, 0] = is_odd
    labels = torch.stack([is_odd, data.y % 2], dim=1)
    data.y = {'class': is_odd, 'label': labels, 'outlier': data.y + 1e6 * is_odd}[kind]
    assert len(GridEncoder().fit(data)(data).grid_offset) == 300


def test_a_model_goes_on_though_a_feature_has_become_a_copy():
    data = small_task()
    clf = classifier().fit(data)
    data.x[:, 0] = data.y
    assert len(clf.fit(data, warm_start=True).predict(data)) == 300


@pytest.mark.parametrize('dtype', [torch.float, torch.long])
def test_a_target_that_is_mostly_zero_is_split_in_shares(dtype):
    y = torch.cat([torch.zeros(1850), 1 + torch.randperm(150)]).to(dtype)
    data = split_nodes(Data(y=y, num_nodes=2000), seed=0)
    parts = [y[data[f'{name}_mask']] for name in ('train', 'val', 'test')]
    assert [int(part.count_nonzero()) for part in parts] == [90, 30, 30]
    assert [int((part > 100).sum()) for part in parts] == [30, 10, 10]


def test_negative_integers_are_not_left_out():
    with pytest.raises(ValueError, match=r'negative integers.*floats'):
        split_nodes(Data(y=torch.arange(-50, 50), num_nodes=100))
    split_nodes(Data(y=torch.arange(100) % 3 - 1, num_nodes=100))


@pytest.mark.parametrize('inductive', [False, True])
@pytest.mark.parametrize(
    ('spoil', 'message'),
    [
        (lambda w: w.index_fill(0, torch.arange(0, len(w), 2), -1), r'at least 0 \(got -1.0'),
        (lambda w: w * torch.nan, r'finite and at least 0 \(got nan'),
        (lambda w: w[:5], 'must have shape'),
    ],
)
def test_invalid_edge_weights_are_named(spoil, message, inductive):
    data = small_task()
    data.edge_weight = spoil(torch.rand(data.num_edges))
    with pytest.raises(ValueError, match=f"'edge_weight'.*{message}"):
        classifier(epochs=10, inductive=inductive).fit(data)


def test_weights_under_another_name():
    data = small_task()
    data.weight = torch.rand(data.num_edges)
    with pytest.raises(ValueError, match=r"'weight' may hold.*'edge_weight'"):
        classifier(epochs=10).fit(data)
    edges = pd.DataFrame({'source': [0, 1], 'target': [1, 2], 'weight': [1, 2]})
    with pytest.raises(ValueError, match="Pass weight='weight'"):
        from_pandas(pd.DataFrame({'a': [1, 1, 1]}), edges)
