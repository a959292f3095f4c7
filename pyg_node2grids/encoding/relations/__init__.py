"""The source of blocks that reads types, directions, edge features and times."""
