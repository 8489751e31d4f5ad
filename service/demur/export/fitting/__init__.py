"""Fit and tune what a bundle knows of its images."""
