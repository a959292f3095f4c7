"""From a graph to its neighbour table."""

from .select import select_neighbors
from .slots import Slots
from .table import NeighborTable

__all__ = ['NeighborTable', 'Slots', 'select_neighbors']
