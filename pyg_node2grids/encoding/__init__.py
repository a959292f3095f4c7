"""Turns a `Graph` into the blocks that a net reads. `encoder.py` is the entry point."""

from .blocks import PLAIN, Block, Channels
from .encoder import GridEncoder
from .grids import Fusion, Grids
from .request import EncoderSettings
