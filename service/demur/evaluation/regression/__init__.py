"""Measure a regression's errors, its intervals and its flag."""
