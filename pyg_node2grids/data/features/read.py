"""The one reader of `x`."""

from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.typing import SparseTensor

from ...typing import Matrix
from ..arrays import as_array, as_tensor, is_frame, is_scipy
from ..checks import HETERO, node_attributes
from ..ids import aligned
from .mapped import of_array
from .matrix import DenseFeatures, Features, SparseFeatures, concatenate

NO_FEATURES = (
    "The paper's grid needs features. The estimators' default preset needs none, or add some "
    "with 'T.LocalDegreeProfile()' or 'T.OneHotDegree(max_degree)'"
)
HOMOGENEOUS = (
    "'to_homogeneous()' drops 'x', or pads it with NaN, unless every node type has a matrix 'x': "
    "pass the 'HeteroData' itself, or give each type one first."
)


def features_of(graph: Data) -> Features:
    if graph.x is None:
        hint = lost_features(graph, graph.num_nodes if 'num_nodes' in graph else -1)
        raise ValueError(f"The graph has no node features 'x'. {hint or NO_FEATURES}")
    x = as_features(aligned('x', graph.x, graph))
    if 'num_nodes' in graph and graph.num_nodes != x.num_rows:
        raise ValueError(f"'x' has {x.num_rows} rows, but there are {graph.num_nodes} nodes")
    return x


def lost_features(graph: Data, num_nodes: int) -> str | None:
    """Where the features of a graph without `x` seem to have gone."""
    if 'node_type' in graph:
        return f"{HOMOGENEOUS} To go on without features, delete 'data.node_type'"
    if others := node_attributes(graph, num_nodes):
        return (
            f"If {others} are features, stack them into 'data.x', or pass 'group_node_attrs' to "
            "'from_networkx'"
        )
    return None


def as_features(x: Matrix) -> Features:
    """Wraps a user's `x`. A dense one is not copied."""
    if x is None:
        raise ValueError(f"There are no node features 'x'. {NO_FEATURES}")
    if isinstance(x, Features):
        return x
    if isinstance(x, dict):
        raise TypeError(HETERO)
    if isinstance(x, list) and x and all(getattr(part, 'ndim', 0) == 2 for part in x):
        return concatenate([as_features(part) for part in x])  # PyG batches arrays into a list.
    if isinstance(x, SparseTensor):
        x = x.to_torch_sparse_coo_tensor()
    if not (is_scipy(x) or isinstance(x, Tensor)):
        x = _numbers(x)
    is_sparse = is_scipy(x) or (isinstance(x, Tensor) and x.layout != torch.strided)
    if x.ndim not in ((2,) if is_sparse else (1, 2)) or 0 in x.shape[1:]:
        raise ValueError(f"'x' must have shape [num_nodes, num_features] (got {list(x.shape)})")
    if isinstance(x, Tensor) and x.is_complex():
        raise TypeError(f"'x' must hold real numbers (got {x.dtype})")
    if is_scipy(x):
        x = x.tocsr(copy=not getattr(x, 'has_canonical_format', False))
        x.sum_duplicates()
        ptr, col, value = (as_tensor('x', t) for t in (x.indptr, x.indices, x.data))
        return SparseFeatures(ptr.long(), col.long(), value, x.shape[1])
    if is_sparse:
        return SparseFeatures.from_tensor(x)
    return of_array(x) if isinstance(x, np.ndarray) else DenseFeatures(as_tensor('x', x))


def _numbers(x: Matrix) -> np.ndarray:
    if not hasattr(x, '__len__') or isinstance(x, str):
        raise TypeError(f"'x' must be a tensor or a NumPy array (got '{type(x).__name__}')")
    array = as_array(x)
    if array.dtype.kind in 'biuf':
        return array
    if is_frame(x):
        found: Any = [name for name, c in x.items() if as_array(c).dtype.kind not in 'biuf']
    else:
        found = next((item for item in array.flat if not isinstance(item, Number)), array.dtype)
    raise TypeError(
        f"'x' must hold numbers, which {found!r:.80} does not. 'from_pandas' encodes text and dates"
    )
