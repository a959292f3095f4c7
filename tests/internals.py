"""The helpers that need internal names. Tests of public behaviour do not import them."""

import torch
from helpers import classifier

from pyg_node2grids.encoding.dense import PLAIN
from pyg_node2grids.estimators.run import Run
from pyg_node2grids.training.group import Group


def trainer(data, preset='default', **kwargs):
    """The loop of `fit`, before its first epoch."""
    clf = classifier(preset, **kwargs)
    return Run(clf, data, None, Group(clf.device, False)).next_trainer()


def typed_blocks(encoder, data, nodes=None):
    """The typed blocks of some nodes, by name, each as `[n, rows, width]`."""
    graph = encoder._read(data)
    nodes = torch.arange(graph.num_nodes) if nodes is None else torch.as_tensor(nodes)
    blocks = encoder._encode(graph, nodes).batch().blocks
    return {name: block.whole.float() for name, block in blocks.items() if name not in PLAIN}
