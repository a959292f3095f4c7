"""From DataFrames to a `Data` or a `HeteroData`."""
