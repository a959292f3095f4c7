"""From a `Graph` to the blocks that a net reads. `encoder.py` is the way in."""
