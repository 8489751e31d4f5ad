"""Give each image one class, and a probability for every class."""
