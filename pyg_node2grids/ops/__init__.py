"""The operations of the net that have more than one form."""

from ._dropout import dropout
from .conv import gather_conv
from .plain import Cards, Readout, convolve

__all__ = ['Cards', 'Readout', 'convolve', 'dropout', 'gather_conv']
