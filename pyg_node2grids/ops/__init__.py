"""The operations of the net that have more than one form."""

from ._dropout import dropout
from .conv import gather_conv
from .plain import Finish, Notes, convolve

__all__ = ['Finish', 'Notes', 'convolve', 'dropout', 'gather_conv']
