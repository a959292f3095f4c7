"""Further forms of the suite's graphs: ogbn-arxiv as published, and splits with few labels.

They are kept apart from graphs.py, whose hash keys the stored rows of the peers.
"""

from pathlib import Path

import numpy as np
import torch
from graphs import MASKS, load_graph
from torch_geometric.data import Data
from torch_geometric.utils import index_to_mask

ARXIV = 'ogbn-arxiv-nofeatures'
DIRECTED_ARXIV = f'{ARXIV}-directed'  # This is the same file, with its citations as they are given.
NUM_VAL = 500


def load_suite_graph(folder: Path, name: str, split: int) -> Data:
    """Returns the graph as `load_graph` does, but ogbn-arxiv with its published split by year."""
    if name not in (ARXIV, DIRECTED_ARXIV):
        return load_graph(folder, name, split)
    data = load_graph(folder, ARXIV, split)
    file = np.load(folder / f'{ARXIV}.npz')
    if name == DIRECTED_ARXIV:
        data.edge_index = torch.from_numpy(file['edge_index']).long()
    return data.update({key: torch.from_numpy(file[key][:, 0]) for key in MASKS})


def with_labels(data: Data, per_class: int, seed: int) -> Data:
    """Gives `data` a random split with `per_class` training labels a class on average.

    At most half of the labelled nodes train, `NUM_VAL` validate, and the rest are the test.
    """
    order = torch.randperm(data.num_nodes, generator=torch.Generator().manual_seed(seed))
    order = order[data.y[order] >= 0]
    num_classes = int(data.y.max()) + 1
    num_train = min(per_class * num_classes, len(order) // 2)
    parts = order.tensor_split([num_train, num_train + NUM_VAL])
    masks = [index_to_mask(part, data.num_nodes) for part in parts]
    return data.update(dict(zip(MASKS, masks, strict=True)))
