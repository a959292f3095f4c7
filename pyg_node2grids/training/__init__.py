"""From the user's graphs to trained weights: prepare, feed, step and loop."""
