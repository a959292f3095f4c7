"""Gradient boosting on a node's features, the means of its neighbours' and its degree."""

import torch
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import degree, to_torch_csr_tensor


def boosted(data: Data, seed: int) -> Tensor:
    """Every node's probabilities or value. Validation stops the training."""
    x = data.x.to_dense()
    count = degree(data.edge_index[1], data.num_nodes)[:, None]
    sums = to_torch_csr_tensor(data.edge_index, size=data.num_nodes) @ x
    x = torch.cat([x, sums / count.clamp(min=1), count], 1)
    train, val = data.train_mask, data.val_mask
    is_real = data.y.is_floating_point()
    trees = (HistGradientBoostingRegressor if is_real else HistGradientBoostingClassifier)(
        learning_rate=0.05,
        max_iter=1000,
        early_stopping=True,
        n_iter_no_change=30,
        scoring='r2' if is_real else 'roc_auc',
        random_state=seed,
    )
    trees.fit(x[train], data.y[train], X_val=x[val], y_val=data.y[val])
    return torch.from_numpy(trees.predict(x) if is_real else trees.predict_proba(x))
