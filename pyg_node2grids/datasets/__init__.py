"""The graphs of the command line, the examples and the benchmarks."""

from .products import load_products
from .simulated import simulated_graph

__all__ = ['load_products', 'simulated_graph']
