"""From a database to a graph and its examples, and the source of blocks that reads it."""
