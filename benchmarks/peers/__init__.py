"""The models that Node2Grids is compared with."""
