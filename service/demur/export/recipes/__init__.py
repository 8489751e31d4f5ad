"""For each task, the steps from a network to a bundle."""
