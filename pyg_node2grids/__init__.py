"""Node2Grids for PyTorch Geometric: node classification without message passing."""

from .estimators import Node2GridsClassifier, Node2GridsRegressor
from .grid import to_grid
from .loader import GridDataset, GridLoader
from .nn import Node2GridsNet
from .selection import NeighborTable, select_neighbors
from .splitting import split_nodes
from .tables import from_pandas
from .transform import Node2GridsTransform

__version__ = '0.2.0'

__all__ = [
    'GridDataset',
    'GridLoader',
    'NeighborTable',
    'Node2GridsClassifier',
    'Node2GridsNet',
    'Node2GridsRegressor',
    'Node2GridsTransform',
    'from_pandas',
    'select_neighbors',
    'split_nodes',
    'to_grid',
]
