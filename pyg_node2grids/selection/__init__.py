"""From a graph to its neighbour table."""

from .select import select_neighbors
from .table import NeighborTable

__all__ = ['NeighborTable', 'select_neighbors']
