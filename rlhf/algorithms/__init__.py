"""One short file an algorithm, over the loops that they share."""
