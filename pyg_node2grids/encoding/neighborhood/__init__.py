"""The source of blocks for a `Data` without times: slots, their cards, and means over two hops."""
