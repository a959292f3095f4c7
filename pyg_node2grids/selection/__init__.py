"""From a graph to its neighbour table."""

from .select import Selection, select_neighbors
from .slots import Slots
from .table import NeighborTable

__all__ = ['NeighborTable', 'Selection', 'Slots', 'select_neighbors']
