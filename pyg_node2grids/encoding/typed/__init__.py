"""The sources of blocks that read types, directions, edge features and times."""
