"""Assumed density filtering: a graph in which each tensor has a mean and a variance.

Values are taken to be independent Gaussians. Each rule gives the two moments of an operator's
output under that assumption, exactly unless it says otherwise.
"""
