"""The helpers that need internal names. Tests of public behaviour do not import them."""

import torch
from helpers import classifier

from pyg_node2grids.databases.streams.fitting import fit_database
from pyg_node2grids.databases.streams.history import RowsAsOf
from pyg_node2grids.encoding import PLAIN
from pyg_node2grids.estimators.preparation import prepare, read_training
from pyg_node2grids.tasks import classification
from pyg_node2grids.training.group import Group


def prepared(clf, data, is_distributed=False):
    """All that `fit` does before it trains."""
    split = read_training(clf._call.lead, data, None, None, None, classification)
    return prepare(clf._call, split, clf.device, Group(clf.device, is_distributed))


def trainer(data, preset='default', **kwargs):
    """The loop of `fit`, before its first epoch."""
    return prepared(classifier(preset, **kwargs), data).next_trainer()


def typed_blocks(encoder, data, nodes=None):
    """The blocks of relations of some nodes, by name, each as `[n, rows, width]`."""
    graph = encoder.read(data)
    nodes = torch.arange(graph.num_nodes) if nodes is None else torch.as_tensor(nodes)
    blocks = encoder.encode(graph, nodes).batch().blocks
    return {name: block.whole.float() for name, block in blocks.items() if name not in PLAIN}


def columns_of(encoder, data, columns):
    """The values of any `columns` for all examples, by the rules of a fitted encoder."""
    graph = encoder.read(data)
    request = encoder.request(graph, torch.arange(graph.num_nodes))
    training = request.nodes.numpy()
    db = fit_database(request, training, graph.times.asked.at.max())
    return dict(RowsAsOf(db, db.target, training, db.asked, are_examples=True).make(columns))


def kept_names(estimator):
    return estimator.encoder.sources[0].names(estimator.encoder.settings.node_type or 'node')
