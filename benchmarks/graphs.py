"""The graphs of the suite: their files, splits and metrics.

A graph is an `.npz` file with `edge_index` and `y` (-1 where unknown). Its features are `x`, which
may have no columns, or the CSR arrays `x_indptr`, `x_indices`, `x_data` and `x_shape`. A published
split is `train_mask`, `val_mask` and `test_mask`, of shape `[N, splits]`.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import r2_score, roc_auc_score
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import index_to_mask, remove_self_loops, to_undirected

from pyg_node2grids import Node2GridsClassifier, Node2GridsRegressor

# The presets were chosen on the validation nodes of these,
TWELVE = (
    *('cora', 'citeseer', 'pubmed', 'amazon-photo', 'amazon-computers', 'facebook-pages'),
    *('blogcatalog-attributed', 'twitch-de', 'fb100-amherst41', 'squirrel-filtered'),
    *('minesweeper', 'airports-usa'),
)
# and these had no part in any choice.
HELD_OUT = ('anomaly-reddit', 'deezer-europe', 'lastfm-asia-nofeatures', 'com-dblp')

PUBLISHED_SPLIT = ('cora', 'citeseer', 'pubmed', 'minesweeper', 'squirrel-filtered')
BINARY_BY_ACCURACY = ('fb100-amherst41', 'deezer-europe')
MASKS = ('train_mask', 'val_mask', 'test_mask')


def load_graph(folder: Path, name: str, split: int) -> Data:
    """The graph, undirected and without loops. Sparse features stay sparse."""
    file = np.load(folder / f'{name}.npz')
    y = torch.from_numpy(file['y'])
    y = y.float() if y.is_floating_point() else y.long()
    edge_index = remove_self_loops(torch.from_numpy(file['edge_index']).long())[0]
    data = Data(edge_index=to_undirected(edge_index, num_nodes=len(y)), y=y, num_nodes=len(y))
    if 'x' not in file:
        arrays = (torch.from_numpy(file[f'x_{key}']) for key in ('indptr', 'indices', 'data'))
        data.x = torch.sparse_csr_tensor(*arrays, tuple(file['x_shape'])).float()
    elif file['x'].shape[1] > 0:
        data.x = torch.from_numpy(file['x']).float()

    if name in PUBLISHED_SPLIT:
        masks = [torch.from_numpy(file[key][:, split % file[key].shape[1]]) for key in MASKS]
    else:
        order = torch.from_numpy(np.random.RandomState(split).permutation(len(y)))
        order = order if y.is_floating_point() else order[y[order] >= 0]
        ends = (0.1, 0.2) if name.startswith('amazon') else (0.5, 0.75)
        parts = order.tensor_split([int(len(order) * end) for end in ends])
        masks = [index_to_mask(part, len(y)) for part in parts]
    return data.update(dict(zip(MASKS, masks, strict=True)))


def metric_of(name: str, y: Tensor) -> str:
    if y.is_floating_point():
        return 'r2'
    return 'roc_auc' if y.max() == 1 and name not in BINARY_BY_ACCURACY else 'accuracy'


def percent(metric: str, proba: Tensor, y: Tensor) -> float:
    if metric == 'r2':
        return round(100 * float(r2_score(y.cpu(), proba.cpu())), 2)
    if metric == 'roc_auc':
        return round(100 * float(roc_auc_score(y.cpu(), proba[:, 1].cpu())), 2)
    return round(100 * float((proba.argmax(1) == y).double().mean()), 2)


def val_and_test(metric: str, outputs: Tensor, data: Data) -> dict[str, float]:
    masks = {'val': data.val_mask, 'test': data.test_mask}
    return {key: percent(metric, outputs[mask], data.y[mask]) for key, mask in masks.items()}


def fit_predict(
    data: Data, device: str, seed: int, metric: str, later: Data | None = None, **settings: Any
) -> Tensor:
    """The probabilities or value of every node of `data`, or of a `later` graph."""
    kind = Node2GridsRegressor if metric == 'r2' else Node2GridsClassifier
    estimator = kind(seed=seed, device=device, progress=False, metric=metric, **settings)
    estimator.fit(data)
    predict = estimator.predict if metric == 'r2' else estimator.predict_proba
    return predict(data if later is None else later)
