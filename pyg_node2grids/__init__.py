"""Node2Grids for PyTorch Geometric: node classification without message passing."""

from .compat import pickles, timed  # noqa: F401  Old files name the classes of both.
from .databases.forecast import Forecast
from .databases.linked import from_tables
from .databases.reading import read_tables
from .encoding.encoder import GridEncoder
from .estimators import Node2GridsClassifier, Node2GridsRegressor
from .graph.splitting import split_nodes
from .loader import GridDataset, GridLoader
from .nn import GridNet, Node2GridsNet
from .selection import NeighborTable, select_neighbors
from .tables.description import describe_tables
from .tables.frames import from_pandas
from .transform import Node2GridsTransform, to_grid

pickles.register()

__version__ = '0.5.0'

__all__ = [
    'Forecast',
    'GridDataset',
    'GridEncoder',
    'GridLoader',
    'GridNet',
    'NeighborTable',
    'Node2GridsClassifier',
    'Node2GridsNet',
    'Node2GridsRegressor',
    'Node2GridsTransform',
    'describe_tables',
    'from_pandas',
    'from_tables',
    'read_tables',
    'select_neighbors',
    'split_nodes',
    'to_grid',
]
