"""From a table of nodes and a table of edges to a `Data`, and the kinds of columns."""
