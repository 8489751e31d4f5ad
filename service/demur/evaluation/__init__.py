"""Measure a bundle beside plain softmax, and write the report."""
