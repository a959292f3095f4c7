"""Node2Grids for PyTorch Geometric: node classification without message passing."""

from .estimators import Node2GridsClassifier
from .grid import to_grid
from .loader import GridDataset, GridLoader
from .nn import Node2GridsNet
from .selection import NeighborTable, select_neighbors
from .transform import Node2GridsTransform

__version__ = '0.1.0'

__all__ = [
    'GridDataset',
    'GridLoader',
    'NeighborTable',
    'Node2GridsClassifier',
    'Node2GridsNet',
    'Node2GridsTransform',
    'select_neighbors',
    'to_grid',
]
