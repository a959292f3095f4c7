import copy

import pytest
import torch
from helpers import classifier, regressor, small_task
from torch_geometric.data import Data
from torch_geometric.explain import Explanation
from torch_geometric.utils import to_undirected

from pyg_node2grids import split_nodes
from pyg_node2grids.plot import plot_explanation


@pytest.fixture(scope='module')
def planted():
    """A node is positive if a neighbour has feature 2."""
    generator = torch.Generator().manual_seed(0)
    edge_index = to_undirected(torch.randint(1500, (2, 3000), generator=generator))
    x = torch.randn(1500, 5, generator=generator)
    x[:, 2] = torch.rand(1500, generator=generator) < 0.1
    count = torch.zeros(1500).index_add(0, edge_index[1], x[edge_index[0], 2])
    return split_nodes(Data(x=x, edge_index=edge_index, y=(count > 0).long()), seed=0), count


@pytest.mark.parametrize('options', [{}, {'k': 1}, {'net': 'paper', 'second_hop': False}], ids=str)
def test_finds_the_planted_cause(planted, options):
    data, count = planted
    clf = classifier(epochs=40, **options).fit(data)
    nodes = ((count == 1) & (clf.predict(data) == 1) & data.test_mask).nonzero().view(-1)[:10]
    hits = 0
    for node in nodes:
        explanation = clf.explain(data, node)
        assert isinstance(explanation, Explanation) and explanation.validate()
        source = data.edge_index[
            0, (data.edge_index[1] == node) & (data.x[data.edge_index[0], 2] == 1)
        ]
        strongest = data.edge_index[:, explanation.edge_mask.argmax()].tolist()
        hits += explanation.node_mask.argmax() == 5 * source + 2 and strongest == [source, node]
    assert hits >= 9


def test_the_effects_add_up_to_the_change_in_the_prediction(planted, kind):
    data, count = planted
    data = copy.copy(data).update({'y': 100 * count})
    model, node = regressor(scaling='none', **kind).fit(data), int(count.argmax())
    explanation = model.explain(data, node)
    blank = Data(x=torch.zeros(1500, 5), edge_index=data.edge_index)
    change = float(model.predict(data, [node]) - model.predict(blank, [node]))
    assert float(explanation.node_mask.sum() + explanation.label_mask.sum()) == pytest.approx(
        change, rel=0.03, abs=0.01
    )
    assert explanation.label_mask[node] == 0


def test_the_plot(planted):
    pytest.importorskip('matplotlib')
    data, count = planted
    clf = classifier(epochs=20).fit(data)
    figure = plot_explanation(clf.explain(data, int(count.argmax()), target=1), top=3)
    assert figure.axes[1].get_yticklabels()[0].get_text() == 'x[2]'
    with pytest.raises(ValueError, match=r"'target' must be one of \[0, 1\]"):
        clf.explain(data, 0, target=2)


def test_pygs_threshold_keeps_the_largest_sizes():
    data = small_task()
    explanation = classifier(epochs=10).fit(data).explain(data, 7, target=int(data.y[7] + 1) % 3)
    signed = explanation.node_mask
    explanation.node_mask = signed.abs()
    kept = explanation.threshold('topk', 5).node_mask > 0
    assert signed[kept].min() < 0 and signed[kept].abs().min() > signed[~kept].abs().max()
    assert explanation.get_explanation_subgraph().num_nodes == signed.any(1).sum()
