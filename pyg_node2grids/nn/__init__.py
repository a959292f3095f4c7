"""The paper's net, and the net over blocks."""

from .base import Net
from .grid_net import GridNet
from .net import Node2GridsNet

__all__ = ['GridNet', 'Net', 'Node2GridsNet']
