"""The types of the arguments that users pass. `graph/` turns such arguments into tensors."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import Dataset
from torch_geometric.data import Data, HeteroData

Graphs = Data | HeteroData | Sequence[Data | HeteroData] | Dataset[Data | HeteroData]
NodeSet = Tensor | ArrayLike | Collection[Hashable] | str  # Ids, names, a mask, or a mask's name.
Matrix = Any  # A dense or sparse matrix of torch, torch_sparse, NumPy, SciPy or pandas.
Name = str | int | float | bool  # The name of a class, or of a column of `y`.
Metric = str | Callable[..., float]
ClassWeight = str | Mapping[Any, float]
Stored = dict[str, Any]  # Tensors and Python's own types, nested, as a file holds them.
Store = Any  # The attributes of one type of node or edge in one graph, by their names.
