"""From what users give to a `Graph`. All checks of input are here."""
