"""The nets, and their first layer."""

from .context_net import ContextNet, MeanNet, UnfusedNet
from .net import Node2GridsNet

__all__ = ['ContextNet', 'MeanNet', 'Node2GridsNet', 'UnfusedNet']
