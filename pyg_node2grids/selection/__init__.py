"""From a graph to the slots of its nodes."""

from .adjacency import Slots
from .select import Selection, select_neighbors, select_slots
from .table import NeighborTable
