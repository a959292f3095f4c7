"""The source of blocks that reads the types, the directions and the features of edges."""
