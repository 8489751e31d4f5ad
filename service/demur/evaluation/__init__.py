"""Measure a bundle of any task on familiar and foreign images, and write the report."""
