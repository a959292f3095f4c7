"""The paper's net, the net over blocks, and the forms of their first layer."""

from .base import Net
from .grid_net import GridNet
from .net import Node2GridsNet
