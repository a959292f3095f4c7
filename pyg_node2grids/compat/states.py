"""Completes the stored state of a small object with what earlier releases did not store."""

import numpy as np
import torch

from ..graph.edges import FLOWS
from ..typing import Stored


def upgrade_table(state: Stored) -> Stored:
    """Returns the current state of a `NeighborTable`, from its file or its pickle."""
    if 'flows' in state:
        return state
    if 'keys' not in state:  # Releases 0.1.0 and 0.2.0 pickled a set of edges.
        state = state | {'keys': torch.from_numpy(np.concatenate(state['_edges'].runs))}
    weights = state.get('weights')
    if weights is None:  # Before format 3, the keys were in no order.
        state = state | {'keys': state['keys'].sort().values}
    # Before format 4, a table did not know its flow, and served a model of either.
    flows = FLOWS if state.get('flow') is None else (state['flow'],)
    lacking = {'weights': None, 'given_weights': (1.0, 1.0), 'is_weighed': weights is not None}
    return lacking | state | {'flows': flows}


def upgrade_transform(state: Stored) -> Stored:
    """Returns the current state of a pickled `Node2GridsTransform`."""
    return {'rank': 'degree', 'work_dir': None} | state


def upgrade_bound(state: Stored) -> Stored:
    """Returns the current state of a pickled result of `bind`."""
    return {'node_type': None, 'nodes_': torch.arange(0)} | state
