"""From what users give to a `Graph`. All checks of a graph are here."""
