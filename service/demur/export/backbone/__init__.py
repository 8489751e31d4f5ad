"""Turn a network into the graphs that a bundle runs."""
