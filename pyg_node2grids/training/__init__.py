"""From batches of grids to trained weights. Nothing here knows a graph."""
