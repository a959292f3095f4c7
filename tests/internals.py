"""The helpers that need internal names. Tests of public behaviour do not import them."""

import torch
from helpers import classifier

from pyg_node2grids.encoding import PLAIN
from pyg_node2grids.estimators.fit import prepare
from pyg_node2grids.tasks import classification
from pyg_node2grids.training.group import Group


def prepared(clf, data):
    """All that `fit` does before it trains."""
    return prepare(
        clf._call, classification, data, None, None, clf.device, Group(clf.device, False)
    )


def trainer(data, preset='default', **kwargs):
    """The loop of `fit`, before its first epoch."""
    return prepared(classifier(preset, **kwargs), data).next_trainer()


def typed_blocks(encoder, data, nodes=None):
    """The blocks of relations of some nodes, by name, each as `[n, rows, width]`."""
    graph = encoder.read(data)
    nodes = torch.arange(graph.num_nodes) if nodes is None else torch.as_tensor(nodes)
    blocks = encoder.encode(graph, nodes).batch().blocks
    return {name: block.whole.float() for name, block in blocks.items() if name not in PLAIN}
