"""Episodes of several turns, with tools and text environments."""
