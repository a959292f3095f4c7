"""Builds a `Data` from a table of nodes and a table of edges, and infers the kinds of columns."""
