import pytest
import torch
from helpers import classifier, oracle, plain_grid, random_graph, small_task

from pyg_node2grids import Node2GridsNet, Node2GridsTransform
from pyg_node2grids.plot import plot_attention, plot_grid, plot_history

pyplot = pytest.importorskip('matplotlib.pyplot')


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close('all')


def test_attention_and_history():
    clf = classifier().fit(small_task())
    bars = plot_attention(clf.model).axes[0].patches
    factors = (1 + clf.model.attention.mean(0)).tolist()
    assert [bar.get_y() + bar.get_height() for bar in bars] == pytest.approx(factors)
    curve = plot_history(clf.history).axes[1].lines[0]
    assert list(curve.get_ydata()) == [entry['val_score'] for entry in clf.history]
    assert len(plot_history([{'epoch': 1, 'loss': 0.5}]).axes) == 1
    with pytest.raises(ValueError, match='heads=0'):
        plot_attention(Node2GridsNet(2, 2, 2, heads=0))


@pytest.mark.parametrize('num_edges', [0, 60, 600])
def test_grid(num_edges):
    data = random_graph(num_edges=num_edges)
    table = oracle(data.edge_index, 6, 30)
    for node in range(3):
        left, right = plot_grid(data, node, Node2GridsTransform(6)).axes
        drawn = torch.tensor(right.images[0].get_array().data)
        torch.testing.assert_close(drawn, plain_grid(data.x, table, 0.4)[node])
        assert len(left.texts) == (table[node] >= 0).sum()
