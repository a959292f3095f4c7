"""The net, and its first layer."""

from .net import Node2GridsNet

__all__ = ['Node2GridsNet']
