"""Measure a classifier beside plain softmax, against an older bundle, and as it was served."""
