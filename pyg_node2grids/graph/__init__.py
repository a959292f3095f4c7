"""Turns what users give into a `Graph`, and holds all checks of a graph."""

from .edges import LOW, Edges, as_edges
from .graph import Graph, check_graph, read_graph
from .labels import Split, known_labels, read_split
from .nodes import Nodes
from .relations import Relation
