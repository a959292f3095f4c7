"""Turns a database into a graph with examples, and holds the source of blocks that reads it."""
