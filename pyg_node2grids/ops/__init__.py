"""The operations of the net that have more than one form."""

from ._dropout import drop_rows, dropout, loops_for_rows
from .conv import gather_conv, project_centers
from .plain import Cards, Readout, convolve

__all__ = [
    'Cards',
    'Readout',
    'convolve',
    'drop_rows',
    'dropout',
    'gather_conv',
    'loops_for_rows',
    'project_centers',
]
